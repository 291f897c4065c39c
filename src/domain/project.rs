//! A user's own files, which are stored once under the checksum of their archive.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// Of the unpacked files together.
pub const MAX_BYTES: u64 = 1 << 30;
/// Files, folders and links.
pub const MAX_ENTRIES: u64 = 100_000;
const LARGEST_NAMED: usize = 5;

/// The files that a command runs among, and where its sender says that they came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Project {
    pub id: String,
    pub commit: Option<String>,
    /// Whether the files differed from the commit.
    pub changed: Option<bool>,
}

impl Project {
    pub fn check(&self) -> Result<(), String> {
        check_id(&self.id)?;
        match &self.commit {
            Some(commit) if !(7..=64).contains(&commit.len()) || !is_hexadecimal(commit) => {
                Err("`commit` must be what `git rev-parse HEAD` prints".to_owned())
            }
            _ => Ok(()),
        }
    }
}

/// Whether `name` is one of `paths`, or lies in one. With no paths, every name does.
pub fn is_within(name: &str, paths: &[String]) -> bool {
    paths.is_empty() || paths.iter().any(|path| Path::new(name).starts_with(path))
}

/// An id becomes the name of a folder.
pub fn check_id(id: &str) -> Result<(), String> {
    if id.len() == 64 && is_hexadecimal(id) {
        return Ok(());
    }
    Err("a project's id is the SHA-256 of its archive, as 64 hexadecimal digits in lower case".to_owned())
}

fn is_hexadecimal(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// The refusal of files, given by size and name, that pass `limit` bytes.
pub fn too_large(mut files: Vec<(u64, String)>, limit: u64) -> String {
    let size = |bytes: u64| match bytes {
        ..1_048_576 => format!("{bytes} bytes"),
        1_048_576..1_073_741_824 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)).replace(".0 ", " "),
    };
    files.sort_by(|a, b| b.cmp(a));
    let largest: Vec<_> =
        files.iter().take(LARGEST_NAMED).map(|(bytes, name)| format!("{name} ({})", size(*bytes))).collect();
    format!(
        "a project may hold {}, and this holds more. Its largest files are {}. Name what the job does not need in \
         .taodignore, and send data with `taod upload`",
        size(limit),
        largest.join(", ")
    )
}

//! Turning an uploaded archive into dataset files.
//!
//! An upload is unpacked whole into a staging folder first, and moved into the dataset only if all of it was
//! sound. So a cut-off or refused archive leaves the dataset as it was.

mod assemble;
mod formats;
mod merge;
mod staging;
#[cfg(test)]
mod tests;

use std::{fmt::Display, fs::File, io, path::Path};

pub use assemble::{Piece, assemble, stem};
pub use merge::{check_merge, merge};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Of the unpacked files together.
    pub max_bytes: u64,
    /// Files, folders and links.
    pub max_entries: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unpacked {
    pub files: u64,
    pub bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum UnpackError {
    /// The archive is at fault.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    TooLarge(String),
    /// The server's disk is at fault.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Unpacks a zip or a tar (plain, gzip, bzip2 or xz) durably into `staging`, which is new or empty. On an
/// error the caller removes `staging`.
///
/// Litter from desktops is dropped, and so is a wrapping folder unless it has one of `expected_names`: those
/// that the dataset's layout has at its root. A name that ends in `*` matches by prefix.
pub fn unpack(
    archive: File,
    staging: &Path,
    limits: &Limits,
    expected_names: &[String],
) -> Result<Unpacked, UnpackError> {
    let mut staging = staging::Staging::create(staging, *limits)?;
    formats::read(archive, &mut staging)?;
    staging.finish(expected_names)
}

fn damaged(cause: impl Display) -> UnpackError {
    // The tar crate quotes a bad header, which can be any bytes at all.
    let cause: String = cause.to_string().chars().filter(|c| !c.is_control()).take(200).collect();
    UnpackError::Invalid(format!("the archive is cut off or corrupt ({cause}); make it again, or send it again"))
}

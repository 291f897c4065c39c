//! What a project holds.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::Path,
};

use serde::{Deserialize, Serialize};

use crate::sys::draft::Draft;

/// By path, so a folder comes before what it holds.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index(pub(super) BTreeMap<String, Item>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Item {
    Folder,
    Link(String),
    File { size: u64, mode: u32, crc32: u32 },
}

impl Index {
    /// Of an archive that was unpacked there, so that every name is text.
    pub(super) fn of(root: &Path) -> io::Result<Self> {
        let (mut items, mut folders) = (BTreeMap::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(root.join(&folder))? {
                let entry = entry?;
                let (path, metadata) = (format!("{folder}{}", entry.file_name().display()), entry.metadata()?);
                let item = if metadata.is_dir() {
                    folders.push(format!("{path}/"));
                    Item::Folder
                } else if metadata.is_symlink() {
                    Item::Link(fs::read_link(entry.path())?.display().to_string())
                } else {
                    Item::File { size: metadata.len(), mode: metadata.mode() & 0o777, crc32: crc32(&entry.path())? }
                };
                items.insert(path, item);
            }
        }
        Ok(Self(items))
    }

    pub(super) fn read(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }

    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        Draft::new(path, &mut &*serde_json::to_vec(self)?)?.replace()
    }

    /// The size of each file.
    pub fn sizes(&self) -> impl Iterator<Item = u64> {
        self.0.values().filter_map(|item| if let Item::File { size, .. } = item { Some(*size) } else { None })
    }
}

fn crc32(path: &Path) -> io::Result<u32> {
    let (mut file, mut hasher) = (BufReader::with_capacity(64 << 10, File::open(path)?), crc32fast::Hasher::new());
    while let chunk @ [_, ..] = file.fill_buf()? {
        let count = chunk.len();
        hasher.update(chunk);
        file.consume(count);
    }
    Ok(hasher.finalize())
}

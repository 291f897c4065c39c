//! Reading one version of a file that a job may write at any moment.
//!
//! The last bytes are held back until the file is known to have kept those that were sent, so a client gets one
//! version or a broken transfer. A file that has only grown, as logs and event files do, still holds its version.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
};

use crc32fast::Hasher;
use rustix::fs::{Stat, fstat};

use super::streaming::{Chunks, LARGE_CHUNK_BYTES, SMALL_CHUNK_BYTES};
use crate::domain::time::Timestamp;

/// The kind of the error for a file that changed while it was read.
pub const CHANGED: ErrorKind = ErrorKind::ResourceBusy;
const TAIL_BYTES: u64 = 4096;
/// File times are coarse, so a write this soon after the last may not show in them.
const COARSE_MICROS: i64 = 2_000_000;

/// What a file was when it was looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub inode: u64,
    pub size: u64,
    pub modified: Timestamp,
    /// Unlike `modified`, no program can set it back.
    changed: Timestamp,
    is_fresh: bool,
    /// A checksum of its last bytes, which tells a file that has grown from one that was written anew.
    tail: Option<u32>,
}

impl Version {
    /// Any change, growth too, ends this version.
    pub(super) fn from_stat(stat: &Stat) -> Self {
        let time = |seconds: i128, nanos: i128| {
            Timestamp((seconds * 1_000_000 + nanos / 1000).clamp(0, i64::MAX.into()) as i64)
        };
        let changed = time(stat.st_ctime.into(), stat.st_ctime_nsec.into());
        Self {
            inode: stat.st_ino,
            size: stat.st_size.try_into().unwrap_or(0),
            modified: time(stat.st_mtime.into(), stat.st_mtime_nsec.into()),
            changed,
            is_fresh: (Timestamp::now().0 - changed.0).abs() < COARSE_MICROS,
            tail: None,
        }
    }

    pub fn of(file: &File) -> io::Result<Self> {
        let version = Self::from_stat(&fstat(file)?);
        Ok(Self { tail: checksum(file, version.tail_range()).ok(), ..version })
    }

    /// Differs between versions.
    pub fn tag(&self) -> String {
        format!("{:x}.{:x}.{:x}.{:x}", self.inode, self.size, self.modified.0, self.changed.0)
    }

    fn tail_range(&self) -> Range<u64> {
        self.size.saturating_sub(TAIL_BYTES)..self.size
    }
}

pub(super) fn changed() -> io::Error {
    io::Error::new(CHANGED, "the file changed while it was being read")
}

fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(buffer, offset)
        .map_err(|error| if error.kind() == ErrorKind::UnexpectedEof { changed() } else { error })
}

fn checksum(file: &File, range: Range<u64>) -> io::Result<u32> {
    let (mut hasher, mut buffer) = (Hasher::new(), [0; SMALL_CHUNK_BYTES]);
    for offset in range.clone().step_by(buffer.len()) {
        let part = &mut buffer[..(range.end - offset).min(SMALL_CHUNK_BYTES as u64) as usize];
        read_at(file, part, offset)?;
        hasher.update(part);
    }
    Ok(hasher.finalize())
}

/// A range of a file, a chunk at a time. By itself it is for files that only grow.
pub struct FileChunks {
    file: File,
    range: Range<u64>,
}

impl FileChunks {
    pub fn new(file: File, range: Range<u64>) -> Self {
        Self { file, range }
    }
}

impl Chunks for FileChunks {
    fn read_chunk(&mut self, size: usize) -> io::Result<Option<Vec<u8>>> {
        if self.range.is_empty() {
            return Ok(None);
        }
        let wanted = (self.range.end - self.range.start).min(size as u64) as usize;
        let mut chunk = Vec::with_capacity(wanted);
        if rustix::io::pread(&self.file, rustix::buffer::spare_capacity(&mut chunk), self.range.start)? == 0 {
            return Err(changed());
        }
        chunk.truncate(wanted);
        self.range.start += chunk.len() as u64;
        Ok(Some(chunk))
    }
}

impl Iterator for FileChunks {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_chunk(LARGE_CHUNK_BYTES).transpose()
    }
}

/// A range of one version of a file.
pub struct VersionReader {
    rest: FileChunks,
    version: Version,
    start: u64,
    /// Of what has been read.
    checksum: Hasher,
}

impl VersionReader {
    pub fn new(file: File, version: Version, range: Range<u64>) -> Self {
        Self { start: range.start, rest: FileChunks::new(file, range), version, checksum: Hasher::new() }
    }

    pub(super) fn fill(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        read_at(&self.rest.file, buffer, self.rest.range.start)?;
        self.rest.range.start += buffer.len() as u64;
        self.note(buffer)
    }

    fn note(&mut self, read: &[u8]) -> io::Result<()> {
        self.checksum.update(read);
        if self.rest.range.is_empty() { self.check() } else { Ok(()) }
    }

    /// Fails unless all that has been read is of the version.
    pub(super) fn check(&self) -> io::Result<()> {
        let (file, was) = (&self.rest.file, &self.version);
        let now = Version::from_stat(&fstat(file)?);
        if now.tag() == was.tag() && !was.is_fresh {
            return Ok(());
        }
        let has_only_grown =
            || now.size > was.size && was.tail.is_some() && checksum(file, was.tail_range()).ok() == was.tail;
        // A new name, link or mode moves `changed` alone, as when a new version is renamed over this one.
        let holds = now.inode == was.inode
            && ((now.size, now.modified) == (was.size, was.modified) || has_only_grown())
            && checksum(file, self.start..self.rest.range.start)? == self.checksum.clone().finalize();
        if holds { Ok(()) } else { Err(changed()) }
    }
}

impl Chunks for VersionReader {
    fn read_chunk(&mut self, size: usize) -> io::Result<Option<Vec<u8>>> {
        self.rest.read_chunk(size)?.map(|chunk| self.note(&chunk).map(|()| chunk)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write, path::Path};

    use super::*;

    /// Reads `aaaa`, with a change after the first `before` bytes.
    fn read_around(before: usize, change: impl FnOnce(&Path)) -> Result<String, ErrorKind> {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("last.pt");
        fs::write(&path, "aaaa").unwrap();
        let file = File::open(&path).unwrap();
        let version = Version::of(&file).unwrap();
        let (mut reader, mut read) = (VersionReader::new(file, version, 0..4), vec![0; before]);
        reader.fill(&mut read).unwrap();
        change(&path);
        while let Some(chunk) = reader.read_chunk(1).map_err(|error| error.kind())? {
            read.extend(chunk);
        }
        Ok(String::from_utf8(read).unwrap())
    }

    #[test]
    fn a_file_that_is_written_anew_is_an_error() {
        for (before, new) in [(2, "bbbb"), (2, "bbbbbb"), (2, "b"), (0, "bbbbbb")] {
            assert_eq!(read_around(before, |path| fs::write(path, new).unwrap()), Err(CHANGED), "{before} {new}");
        }
        let with_the_old_time = |path: &Path| {
            let time = path.metadata().unwrap().modified().unwrap();
            fs::write(path, "bbbb").unwrap();
            File::open(path).unwrap().set_modified(time).unwrap();
        };
        assert_eq!(read_around(2, with_the_old_time), Err(CHANGED));
    }

    #[test]
    fn a_file_that_grows_is_replaced_or_is_deleted_is_read_as_it_was() {
        let changes: [fn(&Path); 3] = [
            |path| File::options().append(true).open(path).unwrap().write_all(b"bb").unwrap(),
            |path| {
                fs::write(path.with_extension("new"), "bbbb").unwrap();
                fs::rename(path.with_extension("new"), path).unwrap();
            },
            |path| fs::remove_file(path).unwrap(),
        ];
        for change in changes {
            assert_eq!(read_around(2, change).as_deref(), Ok("aaaa"));
        }
    }
}

//! A folder whose contents a job controls.
//!
//! A job can leave links, pipes and devices, and can swap a file for one at any moment. So paths are
//! resolved by the kernel beneath a directory handle, never checked and then opened, and only regular files
//! are read.

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    ops::Range,
    os::fd::AsRawFd,
    path::Path,
    sync::Arc,
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};

use crate::{
    domain::time::Timestamp,
    sys::{draft::Draft, files::if_present, names::check_relative_name},
};

#[derive(Clone, Debug)]
pub struct Folder(Arc<Dir>);

/// A regular file or a folder. Links and special files are never listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Relative to the listed folder.
    pub path: String,
    /// Zero for a folder.
    pub size: u64,
    pub is_dir: bool,
    pub modified: Timestamp,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = rustix::fs::open(path, flags, Mode::empty())?;
        Ok(Self(Arc::new(Dir::from_std_file(handle.into()))))
    }

    pub fn subfolder(&self, path: &str) -> io::Result<Self> {
        let handle = self.open_with(path, OFlags::DIRECTORY)?;
        Ok(Self(Arc::new(Dir::from_std_file(handle))))
    }

    /// Everything below the folder, sorted by path, so that a folder comes before its contents.
    pub fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries = self.list_top()?;
        let mut next = 0;
        while let Some(entry) = entries.get(next) {
            next += 1;
            if entry.is_dir {
                let prefix = format!("{}/", entry.path);
                match self.subfolder(&entry.path).and_then(|folder| folder.children(&prefix)) {
                    Ok(children) => entries.extend(children),
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => return Err(io::Error::new(error.kind(), format!("cannot list {prefix}: {error}"))),
                }
            }
        }
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    /// The folder's own entries, sorted by name.
    pub fn list_top(&self) -> io::Result<Vec<Entry>> {
        let mut entries = self.children("")?;
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    fn children(&self, prefix: &str) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for child in self.0.entries()? {
            let child = child?;
            // A name that is not UTF-8 could not be asked for in any request.
            let Ok(name) = child.file_name().into_string() else { continue };
            let metadata = match child.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                metadata => metadata?,
            };
            if metadata.is_file() || metadata.is_dir() {
                entries.push(Entry {
                    path: format!("{prefix}{name}"),
                    size: if metadata.is_dir() { 0 } else { metadata.len() },
                    is_dir: metadata.is_dir(),
                    modified: metadata.modified()?.into_std().into(),
                });
            }
        }
        Ok(entries)
    }

    /// Gives `NotFound` for whatever is not a regular file inside the folder.
    pub fn open_file(&self, path: &str) -> io::Result<File> {
        // Without NONBLOCK, opening a pipe would wait for a writer.
        let file = self.open_with(path, OFlags::NONBLOCK)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(not_found(path)) }
    }

    fn open_with(&self, path: &str, flags: OFlags) -> io::Result<File> {
        check_relative_name(path).map_err(|_| not_found(path))?;
        let flags = (flags | OFlags::NOFOLLOW).bits().cast_signed();
        match self.0.open_with(path, OpenOptions::new().read(true).custom_flags(flags)) {
            Ok(file) => Ok(file.into_std()),
            Err(error) => match Errno::from_io_error(&error) {
                // cap-std reports a way out of the folder with no error number.
                None | Some(Errno::LOOP | Errno::NOTDIR | Errno::NXIO | Errno::NAMETOOLONG) => Err(not_found(path)),
                Some(_) => Err(error),
            },
        }
    }

    /// Writes a file whole and durably, creating its folders. A link of that name is replaced, not followed.
    pub fn write(&self, path: &str, contents: &[u8]) -> io::Result<()> {
        self.write_from(path, &mut &*contents)
    }

    fn write_from(&self, path: &str, contents: &mut dyn Read) -> io::Result<()> {
        let (Self(parent), name) = self.make_parent(path)?;
        // This path leads to the open folder itself, whatever the job has put in its place since.
        let place = format!("/proc/self/fd/{}/{name}", parent.as_raw_fd());
        Draft::new(Path::new(&place), contents)?.replace()
    }

    /// Gives another folder's file a new name in this one, or a copy where the file system will not link it.
    pub fn link_from(&self, source: &Self, from: &str, to: &str) -> io::Result<()> {
        let mut file = source.open_file(from)?;
        let (Self(parent), name) = self.make_parent(to)?;
        match source.0.hard_link(from, &parent, name) {
            Ok(()) => Ok(rustix::fs::fsync(&*parent)?),
            Err(_) => self.write_from(to, &mut file),
        }
    }

    /// A link is removed, not followed.
    pub fn remove_file(&self, path: &str) -> io::Result<()> {
        if_present(self.0.remove_file(path)).map(drop)
    }

    fn make_parent<'a>(&self, path: &'a str) -> io::Result<(Self, &'a str)> {
        check_relative_name(path).map_err(|fault| io::Error::new(ErrorKind::InvalidInput, fault))?;
        Ok(match path.rsplit_once('/') {
            Some((parent, name)) => (self.0.create_dir_all(parent).and_then(|()| self.subfolder(parent))?, name),
            None => (self.clone(), path),
        })
    }
}

fn not_found(path: &str) -> io::Error {
    io::Error::new(ErrorKind::NotFound, format!("{path:?} is not a regular file or folder here"))
}

/// Large enough that system calls and thread hand-overs cost little; small enough for many downloads at once.
pub(super) const CHUNK_BYTES: usize = 1 << 20;

/// A range of a file, a chunk at a time. A file that ends early is an error.
pub struct FileChunks {
    file: File,
    range: Range<u64>,
}

impl FileChunks {
    pub fn new(file: File, range: Range<u64>) -> Self {
        Self { file, range }
    }
}

impl Iterator for FileChunks {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.range.is_empty() {
            return None;
        }
        let wanted = (self.range.end - self.range.start).min(CHUNK_BYTES as u64) as usize;
        let mut chunk = Vec::with_capacity(wanted);
        let read = rustix::io::pread(&self.file, rustix::buffer::spare_capacity(&mut chunk), self.range.start);
        chunk.truncate(wanted);
        self.range.start += chunk.len() as u64;
        Some(match read {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "a file shrank while it was being read")),
            Ok(_) => Ok(chunk),
            Err(error) => Err(error.into()),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    /// A results folder beside a file that must stay out of reach.
    fn results_with_traps() -> (tempfile::TempDir, Folder) {
        let root = tempfile::tempdir().unwrap();
        let results = root.path().join("results");
        fs::create_dir_all(results.join("train")).unwrap();
        fs::write(root.path().join("private"), "private").unwrap();
        fs::write(results.join("train/model.pth"), "weights").unwrap();
        symlink(root.path().join("private"), results.join("absolute")).unwrap();
        symlink("../private", results.join("relative")).unwrap();
        symlink("..", results.join("up")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, results.join("pipe"), Mode::RWXU).unwrap();
        let folder = Folder::open(&results).unwrap();
        (root, folder)
    }

    #[test]
    fn only_regular_files_and_folders_are_listed() {
        let (_root, folder) = results_with_traps();
        let listed: Vec<_> = folder.list().unwrap().into_iter().map(|entry| (entry.path, entry.size)).collect();
        assert_eq!(listed, [("train".to_owned(), 0), ("train/model.pth".to_owned(), 7)]);
    }

    #[test]
    fn only_regular_files_inside_can_be_opened() {
        let (_root, folder) = results_with_traps();
        assert_eq!(io::read_to_string(folder.open_file("train/model.pth").unwrap()).unwrap(), "weights");
        for path in ["absolute", "relative", "up/private", "../private", "pipe", "train", "train/model.pth/x", ""] {
            assert_eq!(folder.open_file(path).unwrap_err().kind(), ErrorKind::NotFound, "{path}");
        }
    }

    #[test]
    fn writing_never_goes_through_a_link() {
        let (root, folder) = results_with_traps();
        folder.write("relative", b"spec").unwrap();
        folder.write("new/deep/file", b"spec").unwrap();
        assert!(folder.write("up/private", b"spec").is_err());
        assert_eq!(fs::read_to_string(root.path().join("private")).unwrap(), "private");
        for path in ["relative", "new/deep/file"] {
            assert_eq!(io::read_to_string(folder.open_file(path).unwrap()).unwrap(), "spec");
        }
    }
}

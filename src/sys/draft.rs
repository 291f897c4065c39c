//! The one way to write a file whole or not at all: beside its place, and then renamed into it.

use std::{
    fs::{File, Permissions},
    io::{self, Read, Seek},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use tempfile::{Builder, NamedTempFile};

/// Removed if it is dropped before it has its place. A link in that place is replaced, not followed. Blocks.
pub struct Draft {
    file: NamedTempFile,
    place: PathBuf,
}

impl Draft {
    /// For its owner's eyes alone.
    pub fn private(place: &Path, contents: &[u8]) -> io::Result<Self> {
        Self::with_mode(place, 0o600, &mut &*contents)
    }

    /// With the permissions that the umask gives.
    pub fn new(place: &Path, contents: &mut dyn Read) -> io::Result<Self> {
        Self::with_mode(place, 0o666, contents)
    }

    fn with_mode(place: &Path, mode: u32, contents: &mut dyn Read) -> io::Result<Self> {
        let mut builder = Builder::new();
        let mut file =
            builder.suffix(".part").permissions(Permissions::from_mode(mode)).tempfile_in(folder_of(place))?;
        io::copy(contents, file.as_file_mut())?;
        Ok(Self { file, place: place.to_owned() })
    }

    /// Puts other contents in the room that it has taken, which a full disk cannot refuse.
    pub fn rewrite(mut self, contents: &[u8]) -> io::Result<Self> {
        let file = self.file.as_file_mut();
        file.rewind()?;
        io::Write::write_all(file, contents)?;
        file.set_len(contents.len() as u64)?;
        Ok(self)
    }

    /// Outlasts a power cut.
    pub fn replace(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.file.persist(&self.place)?;
        sync_parent(&self.place)
    }

    /// For what only informs, and is not worth two flushes.
    pub fn replace_unflushed(self) -> io::Result<()> {
        Ok(self.file.persist(self.place).map(drop)?)
    }

    /// As [`Self::replace`], but of several that race, the first stays. True for that one.
    pub fn create(self) -> io::Result<bool> {
        self.file.as_file().sync_all()?;
        match self.file.persist_noclobber(&self.place) {
            Ok(_) => sync_parent(&self.place).map(|()| true),
            Err(failed) if failed.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(failed) => Err(failed.error),
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes the name's coming or going outlast a power cut.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_placed_draft_leaves_a_file_and_only_the_first_creates_it() {
        let dir = tempfile::tempdir().unwrap();
        let place = dir.path().join("file");
        let draft = |text: &str| Draft::private(&place, text.as_bytes()).unwrap();
        drop(draft("dropped"));
        assert!(draft("first").create().unwrap() && !draft("second").create().unwrap());
        assert_eq!(fs::read_to_string(&place).unwrap(), "first");
        draft("room set aside").rewrite(b"last").unwrap().replace().unwrap();
        assert_eq!(fs::read_to_string(&place).unwrap(), "last");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}

//! Changing a dataset's files: one change at a time, and each wholly or not at all.
//!
//! An upload is committed by one rename, of its staged folder to `incoming` among the dataset's records. Whoever takes
//! the dataset's lock first finishes what lies there. So no upload is ever checked against half of another.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    UnpackError,
    merge::{Changes, Merge, is_folder, merge, removal},
    origins::Origins,
    upload::Staged,
};
use crate::sys::{
    draft::sync_parent,
    files::{FileLock, if_present, remove_tree},
};

const INCOMING: &str = "incoming";
/// Among the records, and in `incoming` as it will be.
const ORIGINS: &str = "origins";
/// In `incoming` until the pruning is done. Holds the path of the folder to prune.
const SYNCED: &str = "synced";

pub struct Destination {
    pub files: PathBuf,
    /// On the same file system.
    pub records: PathBuf,
    /// Files may be added, and none replaced.
    pub is_read_only: bool,
}

impl Destination {
    pub fn add(&self, staged: &Staged) -> Result<Changes, UnpackError> {
        let _lock = self.lock()?;
        let table = self.records.join(ORIGINS);
        let mut origins = Origins::read(&table, staged.origin.as_deref())?;
        let changes = staged.check(&self.files, &mut |path| Ok(origins.bring(path)))?;
        if self.is_read_only && changes.replaced.count > 0 {
            return Err(UnpackError::Conflict(format!(
                "the dataset is read_only; set `read_only` to false before replacing {}",
                changes.replaced
            )));
        }
        origins.write_next(&staged.dir.join(ORIGINS))?;
        if let Some(synced) = &staged.synced {
            let mut note = File::create(staged.dir.join(SYNCED))?;
            note.write_all(synced.as_os_str().as_bytes())?;
            note.sync_all()?;
        }
        File::open(&staged.dir)?.sync_all()?;
        let incoming = self.records.join(INCOMING);
        fs::rename(&staged.dir, &incoming)?;
        sync_parent(&incoming)?;
        self.finish_incoming()?;
        Ok(changes)
    }

    /// Moves a file or a folder to `trash`, with the folders that held nothing else: a trainer would take an empty one
    /// for a class. `None` if it is not there. No link is followed.
    pub fn remove(&self, path: &str, trash: &Path) -> io::Result<Option<Changes>> {
        let _lock = self.lock()?;
        let mut place = self.files.clone();
        for part in path.split('/') {
            if !is_folder(&place)? {
                return Ok(None);
            }
            place.push(part);
        }
        if if_present(place.symlink_metadata())?.is_none() {
            return Ok(None);
        }
        let changes = removal(&self.files, Path::new(path))?;
        let mut topmost = place.as_path();
        while let Some(folder) = topmost.parent().filter(|folder| *folder != self.files) {
            if fs::read_dir(folder)?.nth(1).is_some() {
                break;
            }
            topmost = folder;
        }
        fs::rename(topmost, trash)?;
        sync_parent(topmost)?;
        Ok(Some(changes))
    }

    /// Whether an upload has been committed and is not yet complete.
    pub fn has_incoming(&self) -> io::Result<bool> {
        self.records.join(INCOMING).try_exists()
    }

    /// Completes it, after a crash or a failure.
    pub fn recover(&self) -> io::Result<()> {
        self.lock().map(drop)
    }

    /// For an upload that can never be completed.
    pub fn abandon(&self) -> io::Result<()> {
        let _lock = FileLock::take(&self.records.join("lock"))?;
        remove_tree(&self.records.join(INCOMING))
    }

    /// For when all the files are replaced in another way.
    pub fn forget_origins(&self) -> io::Result<()> {
        if_present(fs::remove_file(self.records.join(ORIGINS))).map(drop)
    }

    fn lock(&self) -> io::Result<FileLock> {
        fs::create_dir_all(&self.records)?;
        let lock = FileLock::take(&self.records.join("lock"))?;
        self.finish_incoming().map(|()| lock)
    }

    fn finish_incoming(&self) -> io::Result<()> {
        let incoming = self.records.join(INCOMING);
        let (staged, note) = (incoming.join(Staged::FILES), incoming.join(SYNCED));
        if let Some(synced) = if_present(fs::read_to_string(&note))? {
            Merge { staged: &staged, target: &self.files, synced: Some(Path::new(&synced)) }.prune()?;
            fs::remove_file(&note)?;
            sync_parent(&note)?;
        }
        merge(&staged, &self.files)?;
        let table = self.records.join(ORIGINS);
        if if_present(fs::rename(incoming.join(ORIGINS), &table))?.is_some() {
            sync_parent(&table)?;
        }
        remove_tree(&incoming)
    }
}

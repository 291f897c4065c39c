//! Small file operations that the standard library lacks. They block, so async code goes through [`blocking`].

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

pub use super::tree::remove as remove_tree;

/// Turns "there is no such file" into `None`.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// True only if it is known not to exist.
pub fn is_gone(path: &Path) -> bool {
    matches!(if_present(super::nfs::afresh(path, fs::symlink_metadata)), Ok(None))
}

pub fn holds_files(dir: &Path) -> bool {
    fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some())
}

/// The shortest way from the link at `path` to `target`, both from one root: up through real folders, then down.
pub fn relative_link(path: &Path, target: &Path) -> PathBuf {
    let folder = path.parent().unwrap_or(Path::new(""));
    let shared = folder.iter().zip(target).take_while(|(a, b)| a == b).count();
    let up = folder.iter().skip(shared).map(|_| "..".as_ref());
    let text: PathBuf = up.chain(target.iter().skip(shared)).collect();
    if text.as_os_str().is_empty() { ".".into() } else { text }
}

/// An exclusive lock on a file, held until it is dropped.
pub struct FileLock(File);

impl FileLock {
    /// Waits for it. The file is made if need be.
    pub fn take(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.lock().map(|()| Self(file))
    }

    /// `None` while someone else holds it. The file is made if need be.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing alone would leave it locked while a child that was just forked still has the descriptor.
        let _ = self.0.unlock();
    }
}

/// Runs file work off the async threads: on a network file system any call can stall.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    super::tasks::off_thread(work).await?
}

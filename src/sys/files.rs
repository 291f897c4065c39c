//! Small file operations that the standard library lacks. All of them block.

use std::{fs, io, path::Path};

/// Turns "there is no such file" into `None`.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// True only if it is known not to exist.
pub fn is_gone(path: &Path) -> bool {
    matches!(if_present(path.symlink_metadata()), Ok(None))
}

pub fn remove_tree(path: &Path) -> io::Result<()> {
    if_present(fs::remove_dir_all(path)).map(drop)
}

pub fn holds_files(dir: &Path) -> bool {
    fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some())
}

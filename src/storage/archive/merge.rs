//! Moving staged files into a dataset. Uploads add up, and a later file replaces an earlier one.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use super::UnpackError;

/// Refuses a merge that would put a file in a folder's place, or the reverse.
pub fn check_merge(staging: &Path, dataset_dir: &Path) -> Result<(), UnpackError> {
    check_below(staging, dataset_dir, Path::new(""))
}

fn check_below(staging: &Path, dataset_dir: &Path, folder: &Path) -> Result<(), UnpackError> {
    for entry in fs::read_dir(staging.join(folder))? {
        let entry = entry?;
        let path = folder.join(entry.file_name());
        match (entry.file_type()?.is_dir(), is_folder(&dataset_dir.join(&path))?) {
            (true, Some(true)) => check_below(staging, dataset_dir, &path)?,
            (true, Some(false)) | (false, Some(true)) => {
                return Err(UnpackError::Invalid(format!(
                    "{path:?} is a folder in one upload and a file in another; rename it, or use a new dataset"
                )));
            }
            (false, Some(false)) | (_, None) => {}
        }
    }
    Ok(())
}

/// Moves everything durably, and removes `staging`. Every step is one rename, so after a crash a second run
/// finishes the work. Call [`check_merge`] first.
pub fn merge(staging: &Path, dataset_dir: &Path) -> io::Result<()> {
    if is_folder(staging)?.is_none() {
        return Ok(());
    }
    fs::create_dir_all(dataset_dir)?;
    move_contents(staging, dataset_dir)?;
    dataset_dir.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

fn move_contents(from: &Path, to: &Path) -> io::Result<()> {
    // Listed first: a folder that changes while it is read can skip entries on NFS.
    let names: Vec<_> = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    for name in names {
        let (source, target) = (from.join(&name), to.join(&name));
        if is_folder(&target)? == Some(true) && is_folder(&source)? == Some(true) {
            move_contents(&source, &target)?;
        } else {
            fs::rename(source, target)?;
        }
    }
    File::open(to)?.sync_all()?;
    fs::remove_dir(from)
}

/// `None` if nothing is there. A link is never a folder.
fn is_folder(path: &Path) -> io::Result<Option<bool>> {
    match fs::symlink_metadata(path) {
        Ok(metadata) => Ok(Some(metadata.is_dir())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

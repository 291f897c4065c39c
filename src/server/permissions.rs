//! Keeps other Unix accounts out of the data folder.
//!
//! Only its top folders are closed. That covers what earlier releases wrote, and no job can undo it by changing the
//! mode of its own results, which a umask could not promise. The data folder itself is left as it is, since it may be
//! a volume's root that the server does not own.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown},
    path::Path,
};

use crate::storage::Layout;

/// All that [`Layout`] names lies in these, but for a few files that are private themselves.
const TOP_FOLDERS: [&str; 6] = ["users", "jobs", "weights", "uploads", "pulls", "cache"];
const BACKUP_LOCK: &str = "backup.lock";

/// A file system that is full, or that has no modes, must not keep the server from starting.
pub fn close_data_folder(layout: &Layout, mode: u32) {
    for folder in TOP_FOLDERS.map(|name| layout.root().join(name)) {
        let made = DirBuilder::new().recursive(true).mode(mode).create(&folder);
        if let Err(error) = made.and_then(|()| set_mode(&folder, mode)) {
            tracing::warn!(folder = %folder.display(), %error, "cannot set `data_mode`; other accounts may read this");
        }
    }
    if let Err(error) = own_backup_lock(layout, mode) {
        tracing::warn!(%error, "cannot set up backup.lock in the data folder");
    }
}

/// Keeps the setgid bit, by which a site hands its group down.
pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let now = fs::metadata(path)?.mode();
    if now & 0o777 == mode { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(now & 0o7000 | mode)) }
}

/// Whoever can open the lock can hold up every upload, so only those who may write the data can.
fn own_backup_lock(layout: &Layout, mode: u32) -> io::Result<()> {
    let file = layout.root().join(BACKUP_LOCK);
    // The first release's `sudo taod backup` could leave one that is root's.
    if layout.backup_lock().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        fs::remove_file(&file)?;
    }
    layout.backup_lock()?;
    set_mode(&file, if mode & 0o020 == 0 { 0o600 } else { 0o660 })
}

/// A backup that root makes must not leave a lock that the server cannot open.
pub fn open_backup_lock(layout: &Layout) -> io::Result<File> {
    match File::create_new(layout.root().join(BACKUP_LOCK)) {
        Ok(lock) => {
            let server = fs::metadata(layout.marker())?;
            if lock.metadata()?.uid() == 0 {
                fchown(&lock, Some(server.uid()), Some(server.gid()))?;
            }
            Ok(lock)
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => layout.backup_lock(),
        Err(error) => Err(error),
    }
}

//! Removing a folder that a job has filled.
//!
//! The standard library recurses, and holds a descriptor for each level, so enough levels abort the process. It also
//! stops at a folder that is read-only. This holds one folder open, and climbs back through `..`, as `rm` does.

use std::{
    ffi::{CStr, CString},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, Mode, OFlags, chmod, fchmod, fstat, openat, unlinkat},
    io::{Errno, Result},
};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

struct Level {
    name: CString,
    /// Device and inode, by which it is known again on the way up.
    identity: (u64, u64),
    /// What could not simply be unlinked, which is mostly folders.
    left: Vec<CString>,
}

/// Removes whatever is at `path`, if anything. Follows no link. Past something that it cannot remove, it removes the
/// rest, and then gives the first error.
pub fn remove(path: &Path) -> io::Result<()> {
    let mut levels: Vec<Level> = Vec::new();
    let mut top = Some(CString::new(path.as_os_str().as_bytes())?);
    let (mut open, mut outcome) = (None::<OwnedFd>, Ok(()));
    loop {
        let step = if let Some(name) = top.take().or_else(|| levels.last_mut()?.left.pop()) {
            let parent = open.as_ref().map_or(CWD, AsFd::as_fd);
            match enter(parent, &name) {
                Ok((folder, level)) => {
                    open = Some(folder);
                    levels.push(level);
                    Ok(())
                }
                Err(Errno::NOTDIR | Errno::LOOP) => unlinkat(parent, &name, AtFlags::empty()),
                // Another user's folder can still go if it is empty.
                Err(error) => unlinkat(parent, &name, AtFlags::REMOVEDIR).map_err(|_| error),
            }
        } else if let Some((emptied, folder)) = levels.pop().zip(open.take()) {
            open = levels.last().map(|parent| climb(&folder, parent)).transpose()?;
            unlinkat(open.as_ref().map_or(CWD, AsFd::as_fd), &emptied.name, AtFlags::REMOVEDIR)
        } else {
            return Ok(outcome?);
        };
        if step != Err(Errno::NOENT) {
            outcome = outcome.and(step);
        }
    }
}

/// Opens a folder, and unlinks its files.
fn enter(parent: BorrowedFd, name: &CStr) -> Result<(OwnedFd, Level)> {
    let folder = match openat(parent, name, FOLDER, Mode::empty()) {
        Err(Errno::ACCESS) => {
            // By its handle, since a name could have become a link.
            let handle = openat(parent, name, FOLDER | OFlags::PATH, Mode::empty())?;
            chmod(format!("/proc/self/fd/{}", handle.as_raw_fd()), Mode::RWXU)?;
            openat(handle, c".", FOLDER, Mode::empty())?
        }
        opened => opened?,
    };
    let stat = fstat(&folder)?;
    if !Mode::from_raw_mode(stat.st_mode).contains(Mode::RWXU) {
        fchmod(&folder, Mode::RWXU)?;
    }
    let mut left = Vec::new();
    for entry in Dir::read_from(&folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if name != c"." && name != c".." && unlinkat(&folder, name, AtFlags::empty()).is_err() {
            left.push(name.to_owned());
        }
    }
    Ok((folder, Level { name: name.to_owned(), identity: (stat.st_dev, stat.st_ino), left }))
}

fn climb(folder: &OwnedFd, parent: &Level) -> io::Result<OwnedFd> {
    let above = openat(folder, c"..", FOLDER, Mode::empty())?;
    let stat = fstat(&above)?;
    if (stat.st_dev, stat.st_ino) != parent.identity {
        return Err(io::Error::other("a folder was moved while it was being removed"));
    }
    Ok(above)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn a_link_goes_and_what_it_leads_to_stays() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        for folder in ["kept", "tree/a/b", "tree/c"] {
            fs::create_dir_all(at(folder)).unwrap();
            fs::write(at(folder).join("file"), "").unwrap();
        }
        for link in ["link", "tree/a/link"] {
            symlink(at("kept"), at(link)).unwrap();
        }
        for name in ["link", "tree/c/file", "tree", "absent", "absent/below"] {
            remove(&at(name)).unwrap();
        }
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
        assert!(at("kept/file").exists());
    }
}

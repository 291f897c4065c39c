//! Network file systems: seeing at once what another host has written, and whether its locks can be trusted.
//!
//! An NFS client believes what it last heard of a folder for up to a minute: its listing, its files' sizes, and that
//! a name is not in it. Opening a file asks the server again, but only about a file that the client knows to exist.
//! On a local disk these calls change nothing. They block.

use std::{io, os::fd::AsFd, path::Path};

use rustix::{
    fs::{AtFlags, CWD, NFS_SUPER_MAGIC, StatxFlags, major, minor, stat, statfs, statx},
    io::Errno,
};

fn ask_server(dir: impl AsFd, path: &Path, flags: AtFlags) -> Result<(), Errno> {
    statx(dir, path, flags | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS).map(drop)
}

/// Brings a folder or file up to date, even one that was not there before. The caller's own call reports any fault.
pub fn refresh(path: &Path) {
    if ask_server(CWD, path, AtFlags::empty()) == Err(Errno::NOENT)
        && let Some(parent) = path.parent()
    {
        refresh(parent);
        let _ = ask_server(CWD, path, AtFlags::empty());
    }
}

/// As [`refresh`], for a name in an open folder, or with `""` for the folder itself. No link is followed.
pub fn refresh_at(dir: impl AsFd, name: &str) {
    let _ = ask_server(dir, name.as_ref(), AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW);
}

/// Makes a call on a path, and believes "there is no such file" only from the server.
pub fn afresh<'a, T>(path: &'a Path, call: impl Fn(&'a Path) -> io::Result<T>) -> io::Result<T> {
    match (call(path), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            refresh(parent);
            call(path)
        }
        (outcome, _) => outcome,
    }
}

pub fn holds(folder: &Path) -> bool {
    statfs(folder).is_ok_and(|it| it.f_type == NFS_SUPER_MAGIC)
}

/// Whether a lock in this NFS folder keeps other hosts out. With `nolock` or `local_lock` it does not.
pub fn locks_span_hosts(folder: &Path) -> io::Result<bool> {
    let device = stat(folder)?.st_dev;
    let device = format!("{}:{}", major(device), minor(device));
    let mounts = String::from_utf8_lossy(&std::fs::read("/proc/self/mountinfo")?).into_owned();
    let mut options = mounts.lines().filter(|mount| mount.split(' ').nth(2) == Some(&device));
    Ok(options.any(|mount| mount.split([' ', ',']).any(|option| option == "local_lock=none")))
}

#[cfg(test)]
pub mod tests {
    use std::{fs, path::PathBuf};

    use crate::sys::files::is_gone;

    /// A new folder, as two hosts see it. The suite `nfs` gives the mounts, and runs each test named `on_nfs`.
    pub fn two_hosts() -> [PathBuf; 2] {
        let (hosts, name) = (std::env::var("TAOD_TEST_NFS_HOSTS").unwrap(), uuid::Uuid::new_v4().to_string());
        let (here, there) = hosts.split_once(':').unwrap();
        let folders = [here, there].map(|host| PathBuf::from(host).join(&name));
        fs::create_dir(&folders[0]).unwrap();
        folders
    }

    #[test]
    #[ignore = "needs NFS"]
    fn on_nfs_what_another_host_has_made_is_not_gone() {
        let [here, there] = two_hosts();
        for path in ["a/b", "a/b/c/d"] {
            assert!(is_gone(&here.join(path)));
            fs::create_dir_all(there.join(path)).unwrap();
            assert!(!is_gone(&here.join(path)));
        }
    }
}

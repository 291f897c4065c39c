//! Whether the server has run out of disk or of file descriptors.

use std::{fs::File, io, path::Path};

/// Too little for a job's launch plan and records.
const LEAST_FREE_BYTES: u64 = 256 << 10;
/// More than any one step of a launch has open at once.
const SPARE_DESCRIPTORS: usize = 16;

/// False for a file system that keeps no count, as some FUSE mounts do not.
pub fn is_full(folder: &Path) -> bool {
    rustix::fs::statvfs(folder).is_ok_and(|disk| {
        let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
        let lacks_bytes = disk.f_blocks > 0 && blocks.saturating_mul(disk.f_frsize) < LEAST_FREE_BYTES;
        lacks_bytes || (disk.f_files > 0 && disk.f_ffree == 0)
    })
}

pub fn check_spare_descriptors() -> io::Result<()> {
    (0..SPARE_DESCRIPTORS).map(|_| File::open("/dev/null")).collect::<io::Result<Vec<_>>>().map(drop)
}

//! Walking a tar's entries.

use std::{
    cell::Cell,
    io::{self, BufReader, Read},
};

use tar::EntryType;

use super::{
    BUFFER_BYTES, SEND_INSTEAD,
    UnpackError::{self, Invalid},
    names::{self, Encoding},
    staging::{Member, Staging},
    unreadable,
};

/// By the first header's checksum, since old tars have no magic number. A block of zeros is an empty tar.
pub fn is_tar(start: &[u8]) -> bool {
    let Some(block) = start.get(..512) else { return false };
    let header = tar::Header::from_byte_slice(block);
    let mut recomputed = header.clone();
    recomputed.set_cksum();
    block.iter().all(|&byte| byte == 0) || header.cksum().is_ok_and(|sum| recomputed.cksum().ok() == Some(sum))
}

/// What may be read between one entry's data and the next's: at once, and on average. The tar crate holds long
/// names and extended headers in memory, and skips zeros for as long as they come.
const OVERHEAD_AT_ONCE: u64 = 16 << 20;
const OVERHEAD_PER_ENTRY: u64 = 16 << 10;
/// Some 10,000 holes. The tar crate's time grows with the square of their number.
const MAX_SPARSE_MAP: u64 = 256 << 10;

/// GNU's own kinds of entry, from `tar --label`, `--listed-incremental` and `--multi-volume`.
const LABEL: u8 = b'V';
const FOLDER_WITH_LISTING: u8 = b'D';
const CONTINUED_FILE: u8 = b'M';

struct Rationed<'a> {
    input: BufReader<&'a mut dyn Read>,
    allowance: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("its headers or padding are far too long"))?);
        Ok(count)
    }
}

pub fn read(input: &mut dyn Read, encoding: Option<Encoding>, staging: &mut Staging) -> Result<(), UnpackError> {
    let damaged = |error| unreadable("", &error);
    let mut start = Vec::new();
    input.take(512).read_to_end(&mut start).map_err(damaged)?;
    if !is_tar(&start) {
        return Err(Invalid(format!("the upload is compressed, but holds no tar archive; {SEND_INSTEAD}")));
    }
    // A label has no size, which the tar crate takes for damage.
    if tar::Header::from_byte_slice(&start).entry_type().as_byte() == LABEL {
        start.clear();
    }
    let mut input = start.chain(input);
    let allowance = Cell::new(OVERHEAD_AT_ONCE);
    let input = BufReader::with_capacity(BUFFER_BYTES, &mut input as &mut dyn Read);
    let mut archive = tar::Archive::new(Rationed { input, allowance: &allowance });
    // Read to the very end: that is where a compressor's checksum is.
    archive.set_ignore_zeros(true);
    let mut granted = OVERHEAD_AT_ONCE;
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let overhead_left = allowance.replace(u64::MAX);
        let name = names::of_tar(&entry.path_bytes(), encoding)?;
        let target = entry.link_name_bytes().map(|target| names::of_tar(&target, encoding)).transpose()?;
        let mode = entry.header().mode().unwrap_or(0o666);
        let size = entry.size();
        let refused = |why: &str| Err(Invalid(format!("{:?} {why}", names::shortened(&name))));
        let sparse = "is stored as a sparse file; pack it without `tar -S`, or with `bsdtar --no-read-sparse`";
        let member = match entry.header().entry_type() {
            EntryType::Directory => Member::Folder,
            EntryType::Regular if name.ends_with('/') => Member::Folder,
            EntryType::Regular if has_sparse_map(&mut entry).map_err(damaged)? => return refused(sparse),
            EntryType::GNUSparse if granted - overhead_left > MAX_SPARSE_MAP => return refused(sparse),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Member::File { mode },
            EntryType::Symlink => Member::Symlink(target.unwrap_or_default()),
            EntryType::Link => Member::HardLink(target.unwrap_or_default()),
            // `git archive` puts the commit id in one.
            EntryType::XGlobalHeader => Member::Ignored,
            EntryType::Char | EntryType::Block | EntryType::Fifo => {
                return refused("is a device or a pipe; leave it out of the archive");
            }
            other => match other.as_byte() {
                FOLDER_WITH_LISTING => {
                    staging.is_incremental = true;
                    Member::Folder
                }
                CONTINUED_FILE => return refused("begins in another volume; make one tar, without `--multi-volume`"),
                _ => return refused("is a kind of entry that only its own program knows; pack the files with GNU tar"),
            },
        };
        staging.add(&name, member, size, &mut entry)?;
        granted = OVERHEAD_AT_ONCE.min(overhead_left + OVERHEAD_PER_ENTRY);
        allowance.set(granted);
    }
    // Less than a block after the last entry is only that entry's padding.
    if granted - allowance.get() < 512 && !staging.rules.may_lack_end {
        return Err(super::damaged("it stops between two files, with no mark of its end"));
    }
    Ok(())
}

/// In the POSIX format, whose maps the tar crate does not apply.
fn has_sparse_map(entry: &mut tar::Entry<impl Read>) -> io::Result<bool> {
    let mut extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
    Ok(extensions.any(|extension| extension.key_bytes().starts_with(b"GNU.sparse.")))
}

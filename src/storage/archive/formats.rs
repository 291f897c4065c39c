//! Telling archive formats apart by content, and walking their entries.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
};

use tar::EntryType;

use super::{
    UnpackError::{self, Invalid},
    damaged,
    staging::{Member, Staging},
};

const BUFFER_BYTES: usize = 256 << 10;
/// Four times what `xz -9` needs.
const XZ_MEMORY_KIB: u32 = 256 << 10;
const SEND_INSTEAD: &str = "send a zip, or a tar (plain, gzip, bzip2 or xz)";

pub fn read(mut archive: File, staging: &mut Staging) -> Result<(), UnpackError> {
    archive.rewind()?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, archive);
    let unsupported = |format: &str| Err(Invalid(format!("the upload is a {format} archive; {SEND_INSTEAD}")));
    match input.fill_buf()? {
        [] => Err(Invalid(format!("the upload is empty; {SEND_INSTEAD}"))),
        // First, because a tar starts with a file's name, which can look like any of the others.
        start if is_tar(start) => read_tar(&mut input, staging),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => read_zip(input.into_inner(), staging),
        [0x1F, 0x8B, ..] => read_tar(&mut Gzip(Some(flate2::bufread::GzDecoder::new(input))), staging),
        [b'B', b'Z', b'h', ..] => read_tar(&mut bzip2::bufread::MultiBzDecoder::new(input), staging),
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => {
            read_tar(&mut lzma_rust2::XzReader::new_mem_limit(input, true, XZ_MEMORY_KIB), staging)
        }
        [0x28, 0xB5, 0x2F, 0xFD, ..] => unsupported("zstd"),
        [b'7', b'z', 0xBC, 0xAF, ..] => unsupported("7z"),
        [b'R', b'a', b'r', b'!', ..] => unsupported("rar"),
        _ => Err(Invalid(format!("the upload is not an archive; {SEND_INSTEAD}"))),
    }
}

/// By the first header's checksum, since old tars have no magic number. A block of zeros is an empty tar.
fn is_tar(start: &[u8]) -> bool {
    let Some(block) = start.get(..512) else { return false };
    let header = tar::Header::from_byte_slice(block);
    let mut recomputed = header.clone();
    recomputed.set_cksum();
    block.iter().all(|&byte| byte == 0) || header.cksum().is_ok_and(|sum| recomputed.cksum().ok() == Some(sum))
}

/// Reads every member of a gzip file. Unlike `MultiGzDecoder`, it allows the zeros that bsdtar pads one with.
struct Gzip(Option<flate2::bufread::GzDecoder<BufReader<File>>>);

impl Read for Gzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let more = member.get_mut().fill_buf()?.first().is_some_and(|&byte| byte != 0);
            self.0 = self.0.take().filter(|_| more).map(|ended| flate2::bufread::GzDecoder::new(ended.into_inner()));
        }
        Ok(0)
    }
}

/// What may be read between one entry's data and the next's: at once, and on average. The tar crate holds long
/// names and extended headers in memory, and skips zeros for as long as they come.
const OVERHEAD_AT_ONCE: u64 = 16 << 20;
const OVERHEAD_PER_ENTRY: u64 = 16 << 10;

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

fn read_tar(input: &mut dyn Read, staging: &mut Staging) -> Result<(), UnpackError> {
    let mut start = Vec::new();
    input.take(512).read_to_end(&mut start).map_err(damaged)?;
    if !is_tar(&start) {
        return Err(Invalid(format!("the upload is compressed, but holds no tar archive; {SEND_INSTEAD}")));
    }
    let mut input = start.chain(input);
    let allowance = Cell::new(OVERHEAD_AT_ONCE);
    let input = BufReader::with_capacity(BUFFER_BYTES, &mut input as &mut dyn Read);
    let mut archive = tar::Archive::new(Rationed { input, allowance: &allowance });
    // Read to the very end: that is where a compressor's checksum is.
    archive.set_ignore_zeros(true);
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let overhead_left = allowance.replace(u64::MAX);
        let name = tar_name(&entry.path_bytes());
        let target = entry.link_name_bytes().map(|target| tar_name(&target)).unwrap_or_default();
        let executable = entry.header().mode().is_ok_and(|mode| mode & 0o100 != 0);
        let size = entry.size();
        let member = match entry.header().entry_type() {
            EntryType::Directory => Member::Folder,
            EntryType::Regular if name.ends_with('/') => Member::Folder,
            EntryType::Regular if name.contains("GNUSparseFile.") => {
                return Err(Invalid(format!("{name:?} is stored as a sparse file; pack it as an ordinary one")));
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Member::File { executable },
            EntryType::Symlink => Member::Symlink(target),
            EntryType::Link => Member::HardLink(target),
            // `git archive` puts the commit id in one.
            EntryType::XGlobalHeader => Member::Ignored,
            _ => return Err(Invalid(format!("{name:?} is a device or a pipe; leave it out of the archive"))),
        };
        staging.add(&name, member, size, &mut entry)?;
        allowance.set(OVERHEAD_AT_ONCE.min(overhead_left + OVERHEAD_PER_ENTRY));
    }
    Ok(())
}

/// A tar does not say how its names are encoded. What is not UTF-8 is read as Latin-1, which keeps names apart.
fn tar_name(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), str::to_owned)
}

fn read_zip(input: File, staging: &mut Staging) -> Result<(), UnpackError> {
    let refused = |error| match error {
        zip::result::ZipError::Io(_) | zip::result::ZipError::InvalidArchive(_) => damaged(error),
        _ => Invalid(format!("the zip cannot be read ({error}); make it with deflate and no password, or send a tar")),
    };
    // A small buffer, because every entry starts with a seek.
    let mut archive = zip::ZipArchive::new(BufReader::new(input)).map_err(refused)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(refused)?;
        // macOS and Linux write UTF-8 names without saying so, and PowerShell writes backslashes.
        let name = match str::from_utf8(entry.name_raw()) {
            Ok(name) => name.replace('\\', "/"),
            Err(_) => entry.name().map_err(refused)?.replace('\\', "/"),
        };
        let mut size = entry.size();
        let member = if name.ends_with('/') {
            Member::Folder
        } else if entry.is_symlink() {
            let target = io::read_to_string((&mut entry).take(4096)).map_err(damaged)?;
            size = 0;
            Member::Symlink(target)
        } else {
            Member::File { executable: entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0) }
        };
        staging.add(&name, member, size, &mut entry)?;
    }
    Ok(())
}

//! Walking a zip's entries, with one of them in memory at a time.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
};

use zip::{
    ZipReadOptions,
    read::{ArchiveOffset, Config},
    result::ZipError,
    unstable::read::ZipIterable,
};

use super::{
    UnpackError::{self, Invalid},
    damaged,
    names::{self, Encoding},
    staging::{Member, Staging},
};

/// The end record lies within this many bytes of the file's end, with its comment and a zip64 locator.
const TAIL_BYTES: u64 = 66 << 10;
/// The zip crate holds a zip64 end record in memory, however long it says it is. A real one has 56 bytes.
const MAX_END_RECORD: u64 = 1 << 20;
const UTF8_FLAG: u16 = 1 << 11;

pub fn read(file: &File, encoding: Option<Encoding>, staging: &mut Staging) -> Result<(), UnpackError> {
    let refused = |error: ZipError| match &error {
        ZipError::Io(cause) if cause.kind() != io::ErrorKind::Unsupported => damaged(error),
        ZipError::InvalidArchive(_) => damaged(error),
        _ => Invalid(format!("the zip cannot be read ({error}); make it with deflate and no password, or send a tar")),
    };
    refuse_last_part(file)?;
    check_end_records(file)?;
    // Small buffers, because every entry starts with a seek.
    let reader = || BufReader::new(Cursor { file, at: 0 });
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = ZipIterable::try_new(reader(), config)
        .map_err(|error| if bytes_at(file, 0) == Some(*b"PK\x07\x08") { split() } else { refused(error) })?;
    let (mut contents, mut unclaimed) = (reader(), file.metadata()?.len());
    for entry in archive.files().map_err(refused)? {
        let entry = entry.map_err(refused)?;
        // Entries that share their bytes could have the file read over and over.
        unclaimed = unclaimed.checked_sub(entry.compressed_size()).ok_or_else(|| damaged("its entries overlap"))?;
        let encoding = encoding.filter(|_| entry.flags().as_u16() & UTF8_FLAG == 0);
        let name = names::of_zip(entry.name_raw(), encoding)?;
        let mut entry = entry.with_reader(&mut contents, ZipReadOptions::new()).map_err(refused)?;
        let mut size = entry.size();
        let member = if name.ends_with('/') {
            Member::Folder
        } else if entry.is_symlink() {
            let mut target = Vec::new();
            (&mut entry).take(4096).read_to_end(&mut target).map_err(damaged)?;
            size = 0;
            Member::Symlink(names::of_zip(&target, encoding)?)
        } else {
            Member::File { mode: entry.unix_mode().unwrap_or(0o666) }
        };
        staging.add(&name, member, size, &mut entry)?;
    }
    Ok(())
}

fn split() -> UnpackError {
    Invalid(
        "the upload is one part of a split zip; join the parts with `zip -s 0 NAME.zip --out whole.zip`, and send that"
            .to_owned(),
    )
}

/// The last part of a split zip begins with any bytes at all. Its end record has the part's number.
pub fn refuse_last_part(file: &File) -> Result<(), UnpackError> {
    let (_, tail) = tail(file)?;
    let record = tail.windows(22).rfind(|record| record.starts_with(b"PK\x05\x06"));
    // The highest number leaves it to the zip64 record.
    match record.map(|record| u16::from_le_bytes([record[4], record[5]])) {
        None | Some(0 | u16::MAX) => Ok(()),
        Some(_) => Err(split()),
    }
}

fn check_end_records(file: &File) -> Result<(), UnpackError> {
    let (start, tail) = tail(file)?;
    for (at, _) in (start..).zip(tail.windows(4)).filter(|(_, magic)| magic == b"PK\x06\x07") {
        let record = bytes_at(file, at + 8).map_or(at, u64::from_le_bytes);
        if at.saturating_sub(record) > MAX_END_RECORD && bytes_at(file, record) == Some(*b"PK\x06\x06") {
            return Err(damaged("its end record is far too long"));
        }
    }
    Ok(())
}

/// Where it starts, and its bytes.
fn tail(file: &File) -> io::Result<(u64, Vec<u8>)> {
    let (at, mut tail) = (file.metadata()?.len().saturating_sub(TAIL_BYTES), Vec::new());
    Cursor { file, at }.read_to_end(&mut tail)?;
    Ok((at, tail))
}

fn bytes_at<const N: usize>(file: &File, at: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
}

/// A position of its own in a file that is read at two places by turns.
struct Cursor<'a> {
    file: &'a File,
    at: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.at)?;
        self.at += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
            SeekFrom::End(by) => self.file.metadata()?.len().checked_add_signed(by),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}

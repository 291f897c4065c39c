//! A `.tar.gz` that is never written to disk, yet has a known size and can be read from any offset.
//!
//! The gzip stream holds stored (uncompressed) blocks, so every byte's place follows from the file list.
//! Checkpoints barely compress, and building real archives would double the disk that results take.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    folder::Folder,
    reading::{Version, VersionReader, changed},
    streaming::Chunks,
    walk::{Entry, Found},
};
use crate::{domain::time::Timestamp, sys::files::if_present};

const GZIP_HEADER: [u8; 10] = [0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 0xFF];
const GZIP_TRAILER_BYTES: u64 = 8;
/// The most that one stored block holds, and the bytes in front of it.
const STORED_BYTES: u64 = 0xFFFF;
const STORED_HEADER_BYTES: u64 = 5;
const TAR_BLOCK: u64 = 512;
/// A longer name goes in a GNU record of its own.
const TAR_NAME_BYTES: usize = 100;

/// The most that the note of what is left out names.
const MOST_NOTED: usize = 100;

/// An archive holds its list of members for as long as its client takes. All of them share this many bytes, beyond
/// a first step each.
static LISTS: Semaphore = Semaphore::const_new(256 << 20);
const LIST_STEP_BYTES: usize = 64 << 10;
/// The kind of the error for an archive that finds no room there.
pub const TOO_MANY_FILES: ErrorKind = ErrorKind::OutOfMemory;

/// Each member is the version that it was when it was added. If that has gone when it is read, the read fails.
#[derive(Debug, Default)]
pub struct Bundle {
    members: Vec<Member>,
    list_bytes: usize,
    permits: Vec<SemaphorePermit<'static>>,
}

#[derive(Debug)]
struct Member {
    name: String,
    size: u64,
    modified: Timestamp,
    source: Source,
    /// Where its header starts in the tar stream.
    start: u64,
}

#[derive(Debug)]
enum Source {
    Directory,
    /// Opened only while it is read, since a job may leave more files than a process can hold open.
    InFolder {
        folder: Folder,
        path: String,
        version: Version,
        is_executable: bool,
    },
    /// A file, and bytes that follow it.
    File(File, Vec<u8>),
    Bytes(Vec<u8>),
}

impl Bundle {
    /// Adds the selected paths of a folder under the name `top`, and beside that a note of any that cannot be
    /// served. A link is added as what it leads to. If files `may_grow`, each is opened now, to know it again later.
    pub fn add_folder(
        &mut self,
        folder: &Folder,
        top: &str,
        may_grow: bool,
        select: &dyn Fn(&str) -> bool,
    ) -> io::Result<()> {
        let (mut note, mut left_out) = (String::new(), 0);
        for found in folder.walk() {
            match found? {
                Found::Entry(entry) if select(&entry.path) => self.add_entry(folder, top, may_grow, entry)?,
                Found::Skipped(skipped) if select(&skipped.path) => {
                    left_out += 1;
                    if left_out <= MOST_NOTED {
                        note += &format!("{:?}: {}\n", skipped.path, skipped.message());
                    }
                }
                _ => {}
            }
        }
        if left_out > MOST_NOTED {
            note += &format!("and {} more, which the list of the job's files names\n", left_out - MOST_NOTED);
        }
        if left_out > 0 {
            self.add_bytes(&format!("{top}.left-out.txt"), note.into_bytes());
        }
        Ok(())
    }

    fn add_entry(&mut self, folder: &Folder, top: &str, may_grow: bool, entry: Entry) -> io::Result<()> {
        let Entry { path, is_dir, is_executable, mut version, .. } = entry;
        let name = [top, "/", &path, if is_dir { "/" } else { "" }].concat();
        self.list_bytes += size_of::<Member>() + name.len() + path.len();
        if self.list_bytes / LIST_STEP_BYTES > self.permits.len() {
            self.permits.push(LISTS.try_acquire_many(LIST_STEP_BYTES as u32).map_err(|_| TOO_MANY_FILES)?);
        }
        if is_dir {
            self.push(name, 0, version.modified, Source::Directory);
            return Ok(());
        }
        if may_grow {
            let Some(file) = if_present(folder.open_file(&path))? else { return Ok(()) };
            version = Version::of(&file)?;
        }
        let source = Source::InFolder { folder: folder.clone(), path, version, is_executable };
        self.push(name, version.size, version.modified, source);
        Ok(())
    }

    pub fn add_file(&mut self, name: &str, file: File, ending: Vec<u8>) -> io::Result<()> {
        let metadata = file.metadata()?;
        let size = metadata.len() + ending.len() as u64;
        self.push(name.to_owned(), size, metadata.modified()?.into(), Source::File(file, ending));
        Ok(())
    }

    pub fn add_bytes(&mut self, name: &str, bytes: Vec<u8>) {
        // Not the clock: the archive must be the same in every request.
        let modified = self.members.last().map_or(Timestamp(0), |member| member.modified);
        self.push(name.to_owned(), bytes.len() as u64, modified, Source::Bytes(bytes));
    }

    fn push(&mut self, name: String, size: u64, modified: Timestamp, source: Source) {
        let start = self.members_end();
        self.members.push(Member { name, size, modified, source, start });
    }

    /// The length of the `.tar.gz`.
    pub fn size(&self) -> u64 {
        GZIP_HEADER.len() as u64 + self.block_count() * STORED_HEADER_BYTES + self.tar_size() + GZIP_TRAILER_BYTES
    }

    /// Changes when a member does.
    pub fn version(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for member in &self.members {
            hasher.update(member.name.as_bytes());
            hasher.update(&member.size.to_le_bytes());
            hasher.update(&member.modified.0.to_le_bytes());
            if let Source::InFolder { version, .. } = &member.source {
                hasher.update(version.tag().as_bytes());
            }
        }
        hasher.finalize()
    }

    /// A range of the `.tar.gz`, a chunk at a time. The checksum at its end covers every member, so a range
    /// that reaches the end also reads what comes before the range.
    pub fn chunks(self, range: Range<u64>) -> impl Chunks {
        let range = range.start..range.end.min(self.size());
        let block = range.start.saturating_sub(GZIP_HEADER.len() as u64) / (STORED_HEADER_BYTES + STORED_BYTES);
        let first_block = block.min(self.block_count() - 1);
        let checksum = crc32fast::Hasher::new();
        Blocks { bundle: self, range, first_block, next_block: first_block, checksum, open: None }
    }

    fn members_end(&self) -> u64 {
        self.members.last().map_or(0, Member::end)
    }

    fn tar_size(&self) -> u64 {
        self.members_end() + 2 * TAR_BLOCK
    }

    fn block_count(&self) -> u64 {
        self.tar_size().div_ceil(STORED_BYTES)
    }

    /// Fills a zeroed buffer with the tar stream from `offset` on. `open` is the file that the last call left
    /// unfinished, and this one goes on with.
    fn read_tar(&self, offset: u64, buffer: &mut [u8], open: &mut Option<VersionReader>) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        let first = self.members.partition_point(|member| member.end() <= offset);
        for member in self.members[first..].iter().take_while(|member| member.start < end) {
            if let Some((skip, part)) = overlap(member.start..member.data_start(), offset, buffer) {
                part.copy_from_slice(&member.header()[skip as usize..][..part.len()]);
            }
            if let Some((skip, part)) = overlap(member.data_start()..member.data_start() + member.size, offset, buffer)
            {
                let named = |error: io::Error| io::Error::new(error.kind(), format!("{:?}: {error}", member.name));
                member.read(skip, part, open).map_err(named)?;
            }
        }
        Ok(())
    }
}

/// The part of `buffer`, which starts at `offset`, that lies in `span`; and how far into the span it starts.
fn overlap(span: Range<u64>, offset: u64, buffer: &mut [u8]) -> Option<(u64, &mut [u8])> {
    let (start, end) = (span.start.max(offset), span.end.min(offset + buffer.len() as u64));
    (start < end).then(|| (start - span.start, &mut buffer[(start - offset) as usize..(end - offset) as usize]))
}

impl Member {
    fn data_start(&self) -> u64 {
        let long_name = match self.name.len() {
            0..=TAR_NAME_BYTES => 0,
            length => TAR_BLOCK + (length as u64 + 1).next_multiple_of(TAR_BLOCK),
        };
        self.start + long_name + TAR_BLOCK
    }

    fn end(&self) -> u64 {
        self.data_start() + self.size.next_multiple_of(TAR_BLOCK)
    }

    fn header(&self) -> Vec<u8> {
        let name = self.name.as_bytes();
        let mut bytes = Vec::new();
        if name.len() > TAR_NAME_BYTES {
            bytes.extend(self.tar_block(b"././@LongLink", tar::EntryType::GNULongName, name.len() as u64 + 1));
            bytes.extend(name);
            bytes.resize((self.data_start() - self.start - TAR_BLOCK) as usize, 0);
        }
        let kind =
            if matches!(self.source, Source::Directory) { tar::EntryType::Directory } else { tar::EntryType::Regular };
        bytes.extend(self.tar_block(&name[..name.len().min(TAR_NAME_BYTES)], kind, self.size));
        bytes
    }

    fn tar_block(&self, name: &[u8], kind: tar::EntryType, size: u64) -> [u8; TAR_BLOCK as usize] {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name);
        header.set_entry_type(kind);
        header.set_size(size);
        let is_executable = matches!(self.source, Source::InFolder { is_executable: true, .. });
        header.set_mode(if kind.is_dir() || is_executable { 0o755 } else { 0o644 });
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(self.modified.utc().timestamp().try_into().unwrap_or(0));
        header.set_cksum();
        *header.as_bytes()
    }

    fn read(&self, offset: u64, buffer: &mut [u8], open: &mut Option<VersionReader>) -> io::Result<()> {
        match &self.source {
            Source::Directory => Err(ErrorKind::IsADirectory.into()),
            Source::InFolder { folder, path, version, .. } => {
                let mut reader = match open.take() {
                    Some(reader) => reader,
                    None => {
                        let file = if_present(folder.open_file(path))?.ok_or_else(changed)?;
                        VersionReader::new(file, *version, offset..self.size)
                    }
                };
                reader.fill(buffer)?;
                *open = (offset + (buffer.len() as u64) < self.size).then_some(reader);
                Ok(())
            }
            Source::File(file, ending) => {
                let length = self.size - ending.len() as u64;
                if let Some((skip, part)) = overlap(length..self.size, offset, buffer) {
                    part.copy_from_slice(&ending[skip as usize..][..part.len()]);
                }
                overlap(0..length, offset, buffer).map_or(Ok(()), |(skip, part)| file.read_exact_at(part, skip))
            }
            Source::Bytes(bytes) => {
                buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
                Ok(())
            }
        }
    }
}

struct Blocks {
    bundle: Bundle,
    /// What is still to be given.
    range: Range<u64>,
    first_block: u64,
    next_block: u64,
    /// Of the blocks from `first_block` up to `next_block`.
    checksum: crc32fast::Hasher,
    open: Option<VersionReader>,
}

impl Blocks {
    /// Builds the next few whole blocks, and cuts them to the range.
    fn build(&mut self, size: usize) -> io::Result<Vec<u8>> {
        let (tar_size, block_count) = (self.bundle.tar_size(), self.bundle.block_count());
        let blocks = (size / STORED_BYTES as usize).max(1);
        let last_block = block_count.min(self.next_block + blocks as u64);
        let mut chunk = Vec::with_capacity(blocks * (STORED_HEADER_BYTES + STORED_BYTES) as usize + 32);
        let chunk_start = if self.next_block == 0 {
            chunk.extend(GZIP_HEADER);
            0
        } else {
            GZIP_HEADER.len() as u64 + self.next_block * (STORED_HEADER_BYTES + STORED_BYTES)
        };
        let wanted = self.range.end - chunk_start;
        while self.next_block < last_block && (chunk.len() as u64) < wanted {
            let offset = self.next_block * STORED_BYTES;
            let length = (tar_size - offset).min(STORED_BYTES) as u16;
            self.next_block += 1;
            chunk.push(u8::from(self.next_block == block_count));
            chunk.extend(length.to_le_bytes());
            chunk.extend((!length).to_le_bytes());
            let data_start = chunk.len();
            chunk.resize(data_start + usize::from(length), 0);
            self.bundle.read_tar(offset, &mut chunk[data_start..], &mut self.open)?;
            self.checksum.update(&chunk[data_start..]);
        }
        if self.next_block == block_count && (chunk.len() as u64) < wanted {
            chunk.extend(self.whole_checksum()?.to_le_bytes());
            // gzip records the size modulo 2^32.
            chunk.extend((tar_size as u32).to_le_bytes());
        }
        chunk.truncate(wanted.try_into().unwrap_or(usize::MAX));
        chunk.drain(..(self.range.start - chunk_start) as usize);
        self.range.start += chunk.len() as u64;
        if self.range.is_empty() {
            self.open.as_ref().map_or(Ok(()), VersionReader::check)?;
        }
        Ok(chunk)
    }

    fn whole_checksum(&self) -> io::Result<u32> {
        let mut checksum = crc32fast::Hasher::new();
        let (mut block, mut open) = (vec![0; STORED_BYTES as usize], None);
        for skipped in 0..self.first_block {
            block.fill(0);
            self.bundle.read_tar(skipped * STORED_BYTES, &mut block, &mut open)?;
            checksum.update(&block);
        }
        open.as_ref().map_or(Ok(()), VersionReader::check)?;
        checksum.combine(&self.checksum);
        Ok(checksum.finalize())
    }
}

impl Chunks for Blocks {
    fn read_chunk(&mut self, size: usize) -> io::Result<Option<Vec<u8>>> {
        (!self.range.is_empty()).then(|| self.build(size)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Read, path::Path};

    use super::*;

    fn results() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("train")).unwrap();
        fs::write(root.path().join("train/model.pth"), weights()).unwrap();
        fs::write(root.path().join("é".repeat(90)), "long name").unwrap();
        fs::write(root.path().join("empty"), "").unwrap();
        fs::write(root.path().join("unwanted"), "x").unwrap();
        root
    }

    fn weights() -> Vec<u8> {
        (0..1_300_000u32).map(|n| (n % 251) as u8).collect()
    }

    fn bundle(root: &Path) -> Bundle {
        let mut bundle = Bundle::default();
        bundle.add_folder(&Folder::open(root).unwrap(), "job", true, &|path| path != "unwanted").unwrap();
        bundle.add_file("job/log.txt", File::open(root.join("unwanted")).unwrap(), b" EOF".to_vec()).unwrap();
        bundle.add_bytes("job/note", b"note".to_vec());
        bundle
    }

    fn read(bundle: Bundle, range: Range<u64>) -> Vec<u8> {
        drain(&mut bundle.chunks(range)).unwrap()
    }

    fn drain(chunks: &mut dyn Chunks) -> io::Result<Vec<u8>> {
        let mut sizes = [1 << 20, 1].into_iter().cycle();
        let read = std::iter::from_fn(|| chunks.read_chunk(sizes.next()?).transpose());
        Ok(read.collect::<io::Result<Vec<_>>>()?.concat())
    }

    fn members(archive: &[u8]) -> Vec<(String, Vec<u8>)> {
        let mut plain = Vec::new();
        flate2::read::GzDecoder::new(archive).read_to_end(&mut plain).unwrap();
        let mut archive = tar::Archive::new(&plain[..]);
        let members = archive.entries().unwrap().map(|entry| {
            let (mut entry, mut data) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut data).unwrap();
            (entry.path().unwrap().display().to_string(), data)
        });
        members.collect()
    }

    #[test]
    fn it_is_a_tar_gz_of_the_stated_size() {
        let root = results();
        let whole = read(bundle(root.path()), 0..u64::MAX);
        assert_eq!(whole.len() as u64, bundle(root.path()).size());
        let expected = [
            ("job/empty".to_owned(), vec![]),
            ("job/train/".to_owned(), vec![]),
            ("job/train/model.pth".to_owned(), weights()),
            (format!("job/{}", "é".repeat(90)), b"long name".to_vec()),
            ("job/log.txt".to_owned(), b"x EOF".to_vec()),
            ("job/note".to_owned(), b"note".to_vec()),
        ];
        assert!(members(&whole) == expected);
        assert_eq!(members(&read(Bundle::default(), 0..u64::MAX)), []);
    }

    #[test]
    fn any_range_matches_the_whole() {
        let root = results();
        let whole = read(bundle(root.path()), 0..u64::MAX);
        let size = whole.len();
        let cuts = [0, 3, 10, 12, 65_549, 65_550, 65_552, 1_200_000, size - 9, size - 8, size - 3, size];
        for (index, &start) in cuts.iter().enumerate() {
            for &end in &cuts[index..] {
                assert!(read(bundle(root.path()), start as u64..end as u64) == whole[start..end], "{start}..{end}");
            }
        }
    }

    #[test]
    fn a_file_that_has_changed_is_an_error_unless_it_has_only_grown() {
        let other = |size: usize| vec![7; size];
        let size = weights().len();
        for (new, is_renamed, is_served) in [
            (other(5), false, false),
            (other(size + 1), false, false),
            (other(size), true, false),
            ([weights(), other(5)].concat(), false, true),
        ] {
            for range in [0..u64::MAX, 500_000..600_000] {
                let root = results();
                let (bundle, path) = (bundle(root.path()), root.path().join("train/model.pth"));
                let written = if is_renamed { path.with_extension("new") } else { path.clone() };
                fs::write(&written, &new).unwrap();
                fs::rename(written, path).unwrap();
                assert_eq!(drain(&mut bundle.chunks(range)).is_ok(), is_served, "{} bytes", new.len());
            }
        }
    }
}

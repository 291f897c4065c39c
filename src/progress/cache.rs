//! Reading only what a status file has gained since it was last read.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use super::Progress;
use crate::domain::ids::JobId;

pub(super) const MAX_LINE_BYTES: u64 = 1024 * 1024;
/// Of a file that has gained more than this, only the end is read.
const MAX_READ_BYTES: u64 = 128 * 1024 * 1024;
const MAX_CACHE_BYTES: usize = 16 * 1024 * 1024;
const FINGERPRINT_BYTES: u64 = 512;

/// Forgets the jobs read longest ago; that costs only a second reading.
#[derive(Default)]
pub struct Cache {
    entries: Mutex<HashMap<JobId, Entry>>,
}

#[derive(Clone)]
struct Entry {
    progress: Arc<Progress>,
    offset: u64,
    /// Of the bytes just before `offset`, to notice a file that was written anew.
    fingerprint: u32,
    weight: usize,
    read_at: Instant,
}

impl Cache {
    /// Blocks.
    pub fn read(&self, job: JobId, file: File) -> io::Result<Arc<Progress>> {
        let length = file.metadata()?.len();
        let known = self.entries().get_mut(&job).map(|entry| {
            entry.read_at = Instant::now();
            entry.clone()
        });
        let (mut progress, offset) = match known {
            Some(entry) if fingerprint(&file, entry.offset).ok() == Some(entry.fingerprint) => {
                (entry.progress, entry.offset)
            }
            _ => (Arc::default(), 0),
        };
        if offset < length {
            let start = offset.max(length.saturating_sub(MAX_READ_BYTES));
            let offset = fold_lines(Arc::make_mut(&mut progress), &file, start, length)?;
            // A file cut short meanwhile is simply read afresh next time.
            if let Ok(fingerprint) = fingerprint(&file, offset) {
                let (progress, weight) = (progress.clone(), progress.weight());
                self.keep(job, Entry { progress, offset, fingerprint, weight, read_at: Instant::now() });
            }
        }
        Ok(progress)
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<JobId, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, job: JobId, entry: Entry) {
        let mut entries = self.entries();
        entries.insert(job, entry);
        let mut weight: usize = entries.values().map(|entry| entry.weight).sum();
        while weight > MAX_CACHE_BYTES
            && entries.len() > 1
            && let Some((&oldest, entry)) = entries.iter().min_by_key(|(_, entry)| entry.read_at)
        {
            weight -= entry.weight;
            entries.remove(&oldest);
        }
    }
}

/// Returns the offset of the first byte not taken in.
fn fold_lines(progress: &mut Progress, mut file: &File, mut offset: u64, end: u64) -> io::Result<u64> {
    file.seek(SeekFrom::Start(offset))?;
    let mut reader = BufReader::new(file.take(end - offset));
    let mut line = Vec::new();
    loop {
        line.clear();
        let length = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
        if length == MAX_LINE_BYTES && !line.ends_with(b"\n") {
            offset += length + reader.skip_until(b'\n')? as u64;
        // An object that parses is whole, even if its newline never comes.
        } else if progress.fold(&line) || line.ends_with(b"\n") {
            offset += length;
        } else {
            return Ok(offset);
        }
    }
}

fn fingerprint(file: &File, offset: u64) -> io::Result<u32> {
    let length = offset.min(FINGERPRINT_BYTES);
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset - length)?;
    Ok(crc32fast::hash(&bytes))
}

//! Reading only what a status file has gained since it was last read.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use rustix::io::Errno;

use super::Progress;
use crate::domain::ids::JobId;

pub(super) const MAX_LINE_BYTES: u64 = 1024 * 1024;
const MAX_CACHE_BYTES: usize = 64 * 1024 * 1024;
const FINGERPRINT_BYTES: u64 = 512;

/// Forgets the jobs read longest ago; that costs only a second reading.
#[derive(Default)]
pub struct Cache {
    entries: Mutex<HashMap<JobId, Entry>>,
}

struct Entry {
    /// Locked while the file is read, so that requests which come meanwhile share the one reading.
    reading: Arc<Mutex<Reading>>,
    weight: usize,
    read_at: Instant,
}

#[derive(Default)]
struct Reading {
    progress: Arc<Progress>,
    /// Of the first byte not taken in.
    offset: u64,
    /// `offset` is within a line that is too long to be a report.
    is_skipping: bool,
    /// Of the bytes just before `offset`, to notice a file that was written anew.
    fingerprint: Option<u32>,
    /// Where the job's later attempts began.
    resumes: Vec<u64>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cache {
    /// `resumes` are the offsets at which the job's later attempts began. Blocks.
    pub fn read(&self, job: JobId, file: File, resumes: &[u64]) -> io::Result<Arc<Progress>> {
        let shared = {
            let (mut entries, read_at) = (lock(&self.entries), Instant::now());
            let entry = entries.entry(job).or_insert_with(|| Entry { reading: Arc::default(), weight: 0, read_at });
            entry.read_at = read_at;
            entry.reading.clone()
        };
        let mut reading = lock(&shared);
        reading.learn_of(resumes);
        if reading.catch_up(&file)? {
            self.weigh(job, reading.progress.weight());
        }
        Ok(reading.progress.clone())
    }

    pub fn forget(&self, job: JobId) {
        lock(&self.entries).remove(&job);
    }

    fn weigh(&self, job: JobId, weight: usize) {
        let mut entries = lock(&self.entries);
        entries.entry(job).and_modify(|entry| (entry.weight, entry.read_at) = (weight, Instant::now()));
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

impl Reading {
    /// A caller may have read the job before its latest attempt, so this can hear of one late.
    fn learn_of(&mut self, resumes: &[u64]) {
        if let Some(&first_new) = resumes.get(self.resumes.len()) {
            self.fingerprint.take_if(|_| first_new < self.offset);
            resumes.clone_into(&mut self.resumes);
        }
    }

    /// Whether there may have been anything new.
    fn catch_up(&mut self, file: &File) -> io::Result<bool> {
        let end = file.metadata()?.len();
        // It is put back only at the end, so after a failure the file is read afresh.
        let known = self.fingerprint.take();
        if known.is_none() || known != fingerprint(file, self.offset).ok() {
            *self = Self { resumes: std::mem::take(&mut self.resumes), ..Self::default() };
        } else if self.offset >= end {
            self.fingerprint = known;
            return Ok(false);
        }
        while self.fold_lines(file, end)? {
            // A sparse file can claim any length, and its holes hold no line.
            self.offset = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(self.offset)) {
                Err(Errno::NXIO) => end,
                data => data?.min(end),
            };
        }
        self.fingerprint = fingerprint(file, self.offset).ok();
        Ok(true)
    }

    /// True if it has stopped within a line that is too long.
    fn fold_lines(&mut self, mut file: &File, end: u64) -> io::Result<bool> {
        file.seek(SeekFrom::Start(self.offset))?;
        let mut reader = BufReader::with_capacity(1 << 16, file.take(end - self.offset));
        let (progress, mut line) = (Arc::make_mut(&mut self.progress), Vec::new());
        loop {
            line.clear();
            let length = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
            let is_ended = line.ends_with(b"\n");
            if self.resumes.iter().any(|at| (self.offset..self.offset + length).contains(at)) {
                progress.resume();
            }
            if self.is_skipping || (length == MAX_LINE_BYTES && !is_ended) {
                (self.offset, self.is_skipping) = (self.offset + length, !is_ended);
                if !is_ended {
                    return Ok(length == MAX_LINE_BYTES);
                }
            // An object that parses is whole, even if its newline never comes.
            } else if progress.fold(&line) || is_ended {
                self.offset += length;
            } else {
                return Ok(false);
            }
        }
    }
}

fn fingerprint(file: &File, offset: u64) -> io::Result<u32> {
    let length = offset.min(FINGERPRINT_BYTES);
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset - length)?;
    Ok(crc32fast::hash(&bytes))
}

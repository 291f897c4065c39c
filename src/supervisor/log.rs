//! The job's log, and the pipe through which the program writes to it. Given the file itself, a program that opened
//! `/dev/stderr` would truncate it.
//!
//! A thread copies the pipe, so output flows while the supervisor waits on a container engine. On a full disk it stops
//! reading, which makes the program wait. What is in the pipe by then has room set aside, so the job can still end.

use std::{
    fs::{File, OpenOptions},
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags},
    fs::{FallocateFlags, Mode},
    io::Errno,
};

use crate::sys::processes::FileId;

const LONGEST_LINE: u64 = 2000;
/// What a pipe holds.
const CHUNK: u64 = 64 << 10;
const RETRY: Duration = Duration::from_millis(500);

pub struct Log {
    copier: Arc<Mutex<Copier>>,
    pipe: PipeWriter,
}

impl Log {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).append(true).open(path)?;
        let (output, pipe) = io::pipe()?;
        // For a program that changes its user and then opens /dev/stdout. The pipe has no other name.
        rustix::fs::fchmod(&pipe, Mode::from_raw_mode(0o622))?;
        rustix::io::ioctl_fionbio(&output, true)?;
        let (watched, shared) = (output.try_clone()?, pipe.try_clone()?);
        let mut copier = Copier { file, output, unwritten: Vec::new(), room: 0 };
        copier.set_room_aside();
        let log = Self { copier: Arc::new(Mutex::new(copier)), pipe };
        let copier = log.copier.clone();
        std::thread::Builder::new().spawn(move || {
            loop {
                let _ = rustix::event::poll(&mut [PollFd::new(&watched, PollFlags::IN)], None);
                // Node makes the pipe non-blocking for all who share it, and others then drop what does not fit.
                let _ = rustix::io::ioctl_fionbio(&shared, false);
                while !locked(&copier).copy_if_there_is_room() {
                    std::thread::sleep(RETRY);
                }
            }
        })?;
        Ok(log)
    }

    /// For a child's output.
    pub fn handle(&self) -> io::Result<PipeWriter> {
        self.pipe.try_clone()
    }

    pub fn pipe_id(&self) -> Option<FileId> {
        rustix::fs::fstat(&self.pipe).ok().map(FileId::from)
    }

    /// Adds a line of the service's own.
    pub fn note(&self, text: &str) {
        let mut copier = self.caught_up();
        let line_break = if matches!(copier.tail(1)[..], [] | [b'\n']) { "" } else { "\n" };
        copier.unwritten.extend(format!("{line_break}taod: {text}\n").bytes());
        copier.write();
    }

    /// Completes the log, once the job's processes are gone. It waits for no end of the pipe, which a process outside
    /// the job may hold.
    pub fn close(self) {
        let copier = self.caught_up();
        if let Ok(length) = copier.file.metadata().map(|log| log.len()) {
            // Gives back the room that was set aside.
            let _ = copier.file.set_len(length);
            if length > 0 {
                let _ = copier.file.sync_data();
            }
        }
        // Never unlocked, so the thread adds nothing to a log that is said to be complete.
        std::mem::forget(copier);
    }

    /// Not only at the very end, since a runtime may add lines of its own.
    pub fn lately_said(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.caught_up().tail(text.len() as u64 + LONGEST_LINE)).contains(text)
    }

    pub fn last_line(&self) -> String {
        let tail = self.caught_up().tail(LONGEST_LINE);
        String::from_utf8_lossy(&tail).trim_end().rsplit(['\n', '\r']).next().unwrap_or_default().to_owned()
    }

    fn caught_up(&self) -> MutexGuard<'_, Copier> {
        let mut copier = locked(&self.copier);
        let waiting = rustix::io::ioctl_fionread(&copier.output).unwrap_or(CHUNK);
        copier.copy(waiting);
        copier
    }
}

fn locked(copier: &Mutex<Copier>) -> MutexGuard<'_, Copier> {
    copier.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Copier {
    file: File,
    output: PipeReader,
    /// Read from the pipe, and not yet taken by the disk.
    unwritten: Vec<u8>,
    /// Bytes past the log's end that are already its own.
    room: u64,
}

impl Copier {
    fn copy_if_there_is_room(&mut self) -> bool {
        self.write() && self.set_room_aside() && self.copy(CHUNK)
    }

    /// For one chunk, and for what the pipe may hold after it.
    fn set_room_aside(&mut self) -> bool {
        if self.room >= 2 * CHUNK {
            return true;
        }
        let length = self.file.metadata().map_or(0, |log| log.len());
        // A file system that cannot do this is simply written to.
        let refused = rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, length, 3 * CHUNK);
        if matches!(refused, Err(Errno::NOSPC | Errno::DQUOT)) {
            return false;
        }
        self.room = 3 * CHUNK;
        true
    }

    fn copy(&mut self, most: u64) -> bool {
        // An empty pipe ends the read with an error, after what it did hold.
        let _ = (&self.output).take(most).read_to_end(&mut self.unwritten);
        self.write()
    }

    /// True once nothing is left unwritten.
    fn write(&mut self) -> bool {
        while !self.unwritten.is_empty() {
            let Ok(written @ 1..) = self.file.write(&self.unwritten) else { return false };
            self.unwritten.drain(..written);
            self.room = self.room.saturating_sub(written as u64);
        }
        true
    }

    fn tail(&self, most: u64) -> Vec<u8> {
        let length = self.file.metadata().map_or(0, |file| file.len());
        let mut bytes = vec![0; length.min(most) as usize];
        self.file.read_exact_at(&mut bytes, length.saturating_sub(most)).map_or(Vec::new(), |()| bytes)
    }
}

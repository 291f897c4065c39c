//! The job's log, as the supervisor uses it.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
};

const LONGEST_LINE: u64 = 2000;

pub struct Log(File);

impl Log {
    pub fn open(path: &Path) -> io::Result<Self> {
        OpenOptions::new().read(true).append(true).open(path).map(Self)
    }

    /// For a child's output.
    pub fn handle(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    /// Adds a line of the service's own.
    pub fn note(&self, text: &str) {
        let line_break = if matches!(self.tail(1)[..], [] | [b'\n']) { "" } else { "\n" };
        let _ = (&self.0).write_all(format!("{line_break}taod: {text}\n").as_bytes());
    }

    pub fn sync(&self) {
        if !self.0.metadata().is_ok_and(|log| log.len() == 0) {
            let _ = self.0.sync_data();
        }
    }

    /// Not only at the very end, since a runtime may add lines of its own.
    pub fn lately_said(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.tail(text.len() as u64 + LONGEST_LINE)).contains(text)
    }

    pub fn last_line(&self) -> String {
        let tail = self.tail(LONGEST_LINE);
        String::from_utf8_lossy(&tail).trim_end().rsplit(['\n', '\r']).next().unwrap_or_default().to_owned()
    }

    fn tail(&self, most: u64) -> Vec<u8> {
        let length = self.0.metadata().map_or(0, |file| file.len());
        let mut bytes = vec![0; length.min(most) as usize];
        self.0.read_exact_at(&mut bytes, length.saturating_sub(most)).map_or(Vec::new(), |()| bytes)
    }
}

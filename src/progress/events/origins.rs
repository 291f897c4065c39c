//! Which attempt wrote each event file.
//!
//! The files that are there are noted as each attempt is staged. The times inside them would not do: a cluster's
//! nodes, and the laptop that a project came from, have clocks of their own.

use std::{collections::BTreeMap, fs, io, path::Path};

use crate::{
    storage::{Finder, Folder},
    sys::{draft::Draft, files::if_present, nfs},
};

/// In place of an attempt's number, for a file that came with the job's own files.
pub const SENT: u32 = 0;
const MAX_NOTED: usize = 100_000;

/// TensorBoard's own rule.
pub(super) fn is_event_file(name: &str) -> bool {
    name.contains("tfevents")
}

#[derive(Default)]
pub(super) struct Origins {
    attempts: BTreeMap<String, u32>,
    /// Of the file that they came from, which only grows.
    bytes: u64,
}

impl Origins {
    /// Whether there was anything new. What cannot be read is tried again next time.
    pub(super) fn refresh(&mut self, notes: &Path) -> bool {
        let is_new = nfs::afresh(notes, fs::metadata).is_ok_and(|file| file.len() != self.bytes);
        is_new && Self::read(notes).map(|read| *self = read).is_ok()
    }

    fn read(notes: &Path) -> io::Result<Self> {
        let text = if_present(nfs::afresh(notes, fs::read))?.unwrap_or_default();
        Ok(Self { attempts: serde_json::from_slice(&text).unwrap_or_default(), bytes: text.len() as u64 })
    }

    /// A file that is not noted is the latest attempt's, which comes after all the others.
    pub(super) fn attempt(&self, path: &str) -> u32 {
        self.attempts.get(path).copied().unwrap_or(u32::MAX)
    }

    pub(super) fn weight(&self) -> usize {
        self.bytes as usize * 2
    }
}

/// Adds to `notes` that every event file which they do not yet name is that attempt's, or was [`SENT`]. Blocks.
pub fn note_origin(results: &Folder, notes: &Path, attempt: u32) -> io::Result<()> {
    let mut attempts = Origins::read(notes)?.attempts;
    let known = attempts.len();
    Finder::default().go_on(results, usize::MAX, is_event_file, &mut |path| {
        if attempts.len() < MAX_NOTED {
            attempts.entry(path).or_insert(attempt);
        }
    });
    if attempts.len() > known { Draft::new(notes, &mut &*serde_json::to_vec(&attempts)?)?.replace() } else { Ok(()) }
}

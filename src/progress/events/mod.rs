//! Curves from the TensorBoard event files anywhere in a job's results.
//!
//! Each file keeps its own curves, which are joined afresh after a change. So the outcome does not depend on when the
//! files were looked at, and every replica gives the same.

mod names;
mod origins;
mod record;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    path::Path,
    sync::Arc,
};

use self::{
    names::{Source, folder_of, names},
    origins::{Origins, is_event_file},
};
use super::{
    MAX_METRICS, MAX_NAME_BYTES,
    curve::{Curve, MAX_POINTS},
    fingerprint,
};
use crate::storage::{Finder, Folder};

pub use origins::{SENT, note_origin};

const MAX_FILES: usize = 50_000;
/// One for each tag of each file.
const MAX_PARTS: usize = 20_000;
/// Over all parts. Past it they are all thinned.
const MAX_VALUES: usize = 250_000;
const LEAST_POINTS: usize = 8;

/// How much one look may do. The next goes on where it stopped.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    names: usize,
    files: usize,
    bytes: u64,
}

impl Effort {
    pub(super) const BRIEF: Self = Self { names: 20_000, files: 1000, bytes: 4 << 20 };
    pub(super) const WHOLE: Self = Self { names: usize::MAX, files: usize::MAX, bytes: u64::MAX };
}

#[derive(Default)]
pub(super) struct Events {
    finder: Finder,
    origins: Origins,
    files: BTreeMap<String, EventFile>,
    /// The file at which the last look stopped.
    next: String,
    room: Room,
    pub curves: Arc<BTreeMap<String, Curve>>,
}

#[derive(Default)]
struct EventFile {
    /// Of the first record not taken in.
    offset: u64,
    fingerprint: u32,
    parts: BTreeMap<String, Curve>,
}

#[derive(Default)]
struct Room {
    parts: usize,
    /// How often the values that a part may keep have been halved.
    halvings: u32,
}

impl Room {
    fn points(&self) -> usize {
        (MAX_POINTS >> self.halvings).max(LEAST_POINTS)
    }
}

impl Events {
    /// Takes in what is new. `notes` is the file of [`note_origin`].
    pub(super) fn look(&mut self, results: &Folder, notes: &Path, mut effort: Effort) {
        let mut has_changed = self.origins.refresh(notes);
        if has_changed {
            self.files.retain(|path, _| self.origins.attempt(path) != SENT);
        }
        let known = self.files.len();
        self.finder.go_on(results, effort.names, is_event_file, &mut |path| {
            if self.files.len() < MAX_FILES && self.origins.attempt(&path) != SENT {
                self.files.entry(path).or_default();
            }
        });
        has_changed |= self.files.len() > known;
        loop {
            // A slice at a time, so that memory is bounded while a large file is read too.
            let allowed = effort.bytes.min(Effort::BRIEF.bytes);
            let mut bytes = allowed;
            has_changed |= self.read_files(results, &mut effort.files, &mut bytes);
            effort.bytes -= allowed - bytes;
            self.fit();
            if self.next.is_empty() || effort.bytes == 0 || effort.files == 0 {
                break;
            }
        }
        if has_changed {
            self.curves = Arc::new(self.join());
        }
    }

    /// Whether the last look left work for the next.
    pub(super) fn is_behind(&self) -> bool {
        !self.finder.is_done() || !self.next.is_empty()
    }

    /// Makes the next look begin with the first folder and the first file. What has been read is kept.
    pub(super) fn start_again(&mut self) {
        (self.finder, self.next) = Default::default();
    }

    fn read_files(&mut self, results: &Folder, files: &mut usize, bytes: &mut u64) -> bool {
        let (mut has_changed, mut gone) = (false, Vec::new());
        for (path, file) in self.files.range_mut(std::mem::take(&mut self.next)..) {
            if *files > 0 {
                *files -= 1;
                match file.catch_up(results, path, bytes, &mut self.room) {
                    Ok(is_new) => has_changed |= is_new,
                    Err(error) if error.kind() == ErrorKind::NotFound => gone.push(path.clone()),
                    Err(_) => {}
                }
                if *bytes > 0 {
                    continue;
                }
            }
            self.next.clone_from(path);
            break;
        }
        gone.iter().for_each(|path| drop(self.files.remove(path)));
        has_changed || !gone.is_empty()
    }

    fn parts(&self) -> impl Iterator<Item = (&String, &String, &Curve)> {
        self.files.iter().flat_map(|(path, file)| file.parts.iter().map(move |(tag, part)| (path, tag, part)))
    }

    fn fit(&mut self) {
        self.room.parts = self.parts().count();
        while self.room.points() > LEAST_POINTS && self.parts().map(|(.., part)| part.len()).sum::<usize>() > MAX_VALUES
        {
            self.room.halvings += 1;
            let parts = self.files.values_mut().flat_map(|file| file.parts.values_mut());
            parts.for_each(|part| part.thin_to(self.room.points()));
        }
    }

    fn join(&self) -> BTreeMap<String, Curve> {
        let source = |path, tag| Source { attempt: self.origins.attempt(path), folder: folder_of(path), tag };
        let (sources, parts): (Vec<_>, Vec<_>) =
            self.parts().map(|(path, tag, part)| (source(path, tag), part)).unzip();
        let names = names(&sources, &self.files.keys().map(|path| folder_of(path)).collect());
        // Of too many, those with the shortest names are kept: `val_loss` before each layer's gradient.
        let mut by_name = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for ((name, source), part) in names.into_iter().zip(sources).zip(parts) {
            by_name.entry((name.len(), name)).or_default().entry(source.attempt).or_default().push(part);
        }
        let kept = by_name.into_iter().take(MAX_METRICS);
        kept.map(|((_, name), attempts)| (name, Curve::join(attempts.into_values()))).collect()
    }

    /// Roughly the bytes that this takes in memory, apart from its joined curves.
    pub(super) fn weight(&self) -> usize {
        let parts: usize = self.parts().map(|(_, tag, part)| tag.len() + 200 + part.weight()).sum();
        let files: usize = self.files.keys().map(|path| path.len() + 200).sum();
        parts + files + self.origins.weight() + self.finder.weight()
    }
}

impl EventFile {
    /// Whether there may have been anything new.
    fn catch_up(&mut self, results: &Folder, path: &str, bytes: &mut u64, room: &mut Room) -> io::Result<bool> {
        let file = results.open_file(path)?;
        let end = file.metadata()?.len();
        let is_rewritten = fingerprint(&file, self.offset).ok() != Some(self.fingerprint);
        if is_rewritten {
            room.parts = room.parts.saturating_sub(self.parts.len());
            *self = Self::default();
        }
        let start = self.offset;
        // What was read before a failure counts, and the rest is tried again next time.
        let _ = record::read(&file, &mut self.offset, end, bytes, |record::Scalar { tag, step, value }| {
            // Lightning writes this for a run that has no such metric.
            let is_placeholder = tag == "hp_metric" && value == -1.0;
            if !self.parts.contains_key(tag) && room.parts < MAX_PARTS && tag.len() <= MAX_NAME_BYTES && !is_placeholder
            {
                room.parts += 1;
                self.parts.insert(tag.to_owned(), Curve::default());
            }
            if let Some(part) = self.parts.get_mut(tag) {
                part.add_step(step, value);
                part.thin_to(room.points());
            }
        });
        if self.offset > start {
            self.fingerprint = fingerprint(&file, self.offset).unwrap_or_default();
        }
        Ok(is_rewritten || self.offset > start)
    }
}

//! A project's files in a job's folder, among those that the job makes.
//!
//! Each copy is dated a day before the job was made, so whatever the job has written since is told apart by its time
//! alone. The date moves on a second with each attempt, or Python would trust bytecode from before an edit.

use std::{
    fs::File,
    io,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};

use super::index::{Index, Item};
use crate::{
    domain::{job::Job, time::Timestamp},
    storage::{Folder, Layout},
    sys::{files::if_present, nfs},
};

/// A file gets its name only when it is whole.
const UNFINISHED: &str = ".taod-copying";
const DAY: i64 = 24 * 3600;
const MICROS: i64 = 1_000_000;

pub struct WorkingCopy {
    results: Folder,
    /// Holds the index of the project that was last copied in full.
    record: PathBuf,
    /// In seconds since the epoch, one for each attempt.
    dates: RangeInclusive<i64>,
}

impl WorkingCopy {
    pub fn open(layout: &Layout, job: &Job) -> io::Result<Self> {
        let first = job.created_at.0 / MICROS - DAY;
        Ok(Self {
            results: Folder::open(&layout.results(job))?,
            record: layout.project_record(job.id),
            dates: first..=first + i64::from(job.status.attempts) + 1,
        })
    }

    /// Brings the folder in line with the project whose files are in `source`, but for the paths that are `taken`.
    /// Safe to repeat.
    ///
    /// What the job has written stays. Where the project has changed too, the job's file is kept under another name.
    pub fn update(&self, source: &Path, new: &Index, attempt: u32, taken: &dyn Fn(&str) -> bool) -> io::Result<()> {
        let (dir, old) = (self.results.dir(), self.recorded()?.unwrap_or_default());
        self.remove_untouched(&old, &|path, item| new.0.get(path) != Some(item))?;
        if_present(dir.remove_file(UNFINISHED))?;
        let date = UNIX_EPOCH + Duration::from_secs((self.dates.start() + i64::from(attempt)).unsigned_abs());
        // Folders that the job has replaced, as with a link to a dataset.
        let mut replaced: Vec<&str> = Vec::new();
        for (path, item) in &new.0 {
            if taken(path) || replaced.iter().any(|folder| Path::new(path).starts_with(folder)) {
                continue;
            }
            match (look(dir, path)?, item) {
                (None, _) => {}
                // A copy is made again even so, since a power cut may have emptied it.
                (Some(found), Item::File { .. }) if self.is_untouched(path, &found, item) => {}
                (Some(found), _) if self.is_untouched(path, &found, item) => continue,
                _ if old.0.get(path) == Some(item) => {
                    replaced.extend((*item == Item::Folder).then_some(path.as_str()));
                    continue;
                }
                _ => dir.rename(path, dir, format!("{path}.before-attempt-{attempt}"))?,
            }
            match item {
                Item::Folder => dir.create_dir(path)?,
                Item::Link(target) => dir.symlink(target, path)?,
                Item::File { mode, .. } => {
                    let copy =
                        dir.open_with(UNFINISHED, OpenOptions::new().write(true).create_new(true).mode(*mode))?;
                    let mut copy = copy.into_std();
                    io::copy(&mut File::open(source.join(path))?, &mut copy)?;
                    copy.set_modified(date)?;
                    dir.rename(UNFINISHED, dir, path)?;
                }
            }
        }
        if old == *new { Ok(()) } else { new.write(&self.record) }
    }

    /// Frees the room that the copies take. Another attempt gets them again.
    pub fn clear(&self) -> io::Result<()> {
        self.remove_untouched(&self.recorded()?.unwrap_or_default(), &|_, _| true)
    }

    /// The folder, whose walks pass over what is still as the project has it.
    pub fn without_project(self) -> io::Result<Folder> {
        if let Some(Index(items)) = self.recorded()? {
            self.results.hide(Box::new(move |path: &str, is_dir: bool, Timestamp(time): Timestamp| {
                let is_link = |folder: &Path| matches!(items.get(&*folder.to_string_lossy()), Some(Item::Link(_)));
                let is_sent = items.contains_key(path) || Path::new(path).ancestors().any(is_link);
                is_sent && (is_dir || (time % MICROS == 0 && self.dates.contains(&(time / MICROS))))
            }));
        }
        Ok(self.results)
    }

    fn recorded(&self) -> io::Result<Option<Index>> {
        if_present(nfs::afresh(&self.record, Index::read))
    }

    fn remove_untouched(&self, index: &Index, select: &dyn Fn(&str, &Item) -> bool) -> io::Result<()> {
        let dir = self.results.dir();
        for (path, item) in index.0.iter().rev().filter(|(path, item)| select(path, item)) {
            if *item == Item::Folder {
                // It stays if it holds anything.
                let _ = dir.remove_dir(path);
            } else if look(dir, path).ok().flatten().is_some_and(|found| self.is_untouched(path, &found, item)) {
                dir.remove_file(path)?;
            }
        }
        Ok(())
    }

    fn is_untouched(&self, path: &str, found: &Metadata, item: &Item) -> bool {
        match item {
            Item::Folder => found.is_dir(),
            Item::Link(target) => self.results.dir().read_link_contents(path).is_ok_and(|it| it == Path::new(target)),
            Item::File { .. } => found.is_file() && found.mtime_nsec() == 0 && self.dates.contains(&found.mtime()),
        }
    }
}

/// What is at the path now, even if another host has just written it.
fn look(dir: &Dir, path: &str) -> io::Result<Option<Metadata>> {
    nfs::refresh_at(dir, path);
    if_present(dir.symlink_metadata(path))
}

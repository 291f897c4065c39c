//! Moving staged files into a dataset, and finding out beforehand what that would change.

use std::{
    ffi::OsString,
    fmt,
    fs::{self, File, Metadata},
    io::{self, BufRead, BufReader},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{BUFFER_BYTES, UnpackError};
use crate::sys::{
    draft::sync_parent,
    files::{if_present, remove_tree},
};

const NAMES_KEPT: usize = 1000;
const NAMES_SHOWN: usize = 10;
/// Of one folder's entries, held while they are moved.
const BATCH: usize = 100_000;

/// How many files, and the first few in order of name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Names {
    pub count: u64,
    pub first: Vec<String>,
}

impl Names {
    fn add(&mut self, path: &Path) {
        let name = path.to_string_lossy().into_owned();
        self.count += 1;
        self.first.insert(self.first.partition_point(|earlier| *earlier < name), name);
        self.first.truncate(NAMES_KEPT);
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<_> = self.first.iter().take(NAMES_SHOWN).map(|name| format!("{name:?}")).collect();
        f.write_str(&shown.join(", "))?;
        match self.count - shown.len() as u64 {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// A file that comes again with the same bytes is none of these.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub added: u64,
    pub replaced: Names,
    pub removed: Names,
    /// Those that would be replaced, and may not be.
    #[serde(skip)]
    pub(super) refused: Names,
}

pub struct Merge<'a> {
    pub staged: &'a Path,
    pub target: &'a Path,
    /// The folder that is to hold nothing but what is staged; empty for the whole target.
    pub synced: Option<&'a Path>,
}

/// Is called for each staged file, and says whether it may replace one with other bytes.
type Judge<'a> = &'a mut dyn FnMut(&Path) -> io::Result<bool>;

impl Merge<'_> {
    /// Changes nothing. Refuses to put a file in a folder's place, or the reverse.
    pub fn check(&self, may_replace: Judge) -> Result<Changes, UnpackError> {
        let mut changes = Changes::default();
        self.check_below(Path::new(""), true, may_replace, &mut changes)?;
        self.each_stray(&mut |path| each_file(self.target, path, &mut |file| changes.removed.add(file)))?;
        Ok(changes)
    }

    fn check_below(
        &self,
        folder: &Path,
        is_in_target: bool,
        may_replace: Judge,
        changes: &mut Changes,
    ) -> Result<(), UnpackError> {
        for entry in fs::read_dir(self.staged.join(folder))? {
            let entry = entry?;
            let (path, is_folder) = (folder.join(entry.file_name()), entry.file_type()?.is_dir());
            let mut old = if is_in_target { about(&self.target.join(&path))? } else { None };
            if old.take_if(|old| old.is_dir() != is_folder).is_some()
                && !self.synced.is_some_and(|synced| folder.starts_with(synced))
            {
                return Err(UnpackError::Invalid(format!(
                    "{path:?} is a folder in one upload and a file in another; rename it, or delete the one that is there"
                )));
            }
            if is_folder {
                self.check_below(&path, old.is_some(), may_replace, changes)?;
                continue;
            }
            match (may_replace(&path)?, old) {
                (_, None) => changes.added += 1,
                (_, Some(old)) if are_alike(&entry.path(), &self.target.join(&path), &old)? => {}
                (true, Some(_)) => changes.replaced.add(&path),
                (false, Some(_)) => changes.refused.add(&path),
            }
        }
        Ok(())
    }

    /// Removes from the synced folder what is not staged, durably. Safe to repeat until [`merge`] has begun.
    pub fn prune(&self) -> io::Result<()> {
        // A folder that changes while it is read can skip entries on NFS.
        let mut is_changed = true;
        while std::mem::take(&mut is_changed) {
            self.each_stray(&mut |path| {
                is_changed = true;
                let path = self.target.join(path);
                if is_folder(&path)? { remove_tree(&path) } else { if_present(fs::remove_file(path)).map(drop) }
            })?;
        }
        if self.synced.is_some() {
            rustix::fs::syncfs(File::open(self.staged)?)?;
        }
        Ok(())
    }

    /// Each topmost file or folder in the synced folder that has no staged one of its kind.
    fn each_stray(&self, visit: &mut dyn FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
        self.synced.map_or(Ok(()), |synced| self.strays_below(synced, visit))
    }

    fn strays_below(&self, folder: &Path, visit: &mut dyn FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
        for entry in if_present(fs::read_dir(self.target.join(folder)))?.into_iter().flatten() {
            let entry = entry?;
            let path = folder.join(entry.file_name());
            match (entry.file_type()?.is_dir(), about(&self.staged.join(&path))?.map(|staged| staged.is_dir())) {
                (true, Some(true)) => self.strays_below(&path, visit)?,
                (false, Some(false)) => {}
                _ => visit(&path)?,
            }
        }
        Ok(())
    }
}

/// What deleting `path` of `root` would change.
pub fn removal(root: &Path, path: &Path) -> io::Result<Changes> {
    let mut changes = Changes::default();
    each_file(root, path, &mut |file| changes.removed.add(file))?;
    Ok(changes)
}

fn each_file(root: &Path, path: &Path, visit: &mut dyn FnMut(&Path)) -> io::Result<()> {
    if !is_folder(&root.join(path))? {
        visit(path);
        return Ok(());
    }
    fs::read_dir(root.join(path))?.try_for_each(|entry| each_file(root, &path.join(entry?.file_name()), visit))
}

pub(super) fn are_alike(new: &Path, old: &Path, about_old: &Metadata) -> io::Result<bool> {
    let about_new = fs::symlink_metadata(new)?;
    if about_new.file_type() != about_old.file_type() || about_new.len() != about_old.len() {
        return Ok(false);
    }
    if about_new.is_symlink() {
        return Ok(fs::read_link(new)? == fs::read_link(old)?);
    }
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(BUFFER_BYTES, file));
    let (mut new, mut old) = (open(new)?, open(old)?);
    loop {
        let (ours, theirs) = (new.fill_buf()?, old.fill_buf()?);
        let count = ours.len().min(theirs.len());
        if count == 0 || ours[..count] != theirs[..count] {
            return Ok(ours == theirs);
        }
        new.consume(count);
        old.consume(count);
    }
}

/// Moves everything durably, and removes `staged`. Every step is one rename, so after a crash a second run
/// finishes the work. Call [`Merge::check`] first.
pub fn merge(staged: &Path, target: &Path) -> io::Result<()> {
    if !is_folder(staged)? {
        return Ok(());
    }
    fs::create_dir_all(target)?;
    move_contents(staged, target)?;
    sync_parent(target)
}

fn move_contents(from: &Path, to: &Path) -> io::Result<()> {
    loop {
        // Listed first: a folder that changes while it is read can skip entries on NFS.
        let names = fs::read_dir(from)?.take(BATCH).map(|entry| Ok(entry?.file_name()));
        let names: Vec<OsString> = names.collect::<io::Result<_>>()?;
        if names.is_empty() {
            break;
        }
        for name in names {
            let (source, target) = (from.join(&name), to.join(&name));
            if is_folder(&target)? && is_folder(&source)? {
                move_contents(&source, &target)?;
            } else {
                fs::rename(source, target)?;
            }
        }
    }
    File::open(to)?.sync_all()?;
    fs::remove_dir(from)
}

/// A link is never a folder.
pub fn is_folder(path: &Path) -> io::Result<bool> {
    Ok(about(path)?.is_some_and(|metadata| metadata.is_dir()))
}

fn about(path: &Path) -> io::Result<Option<Metadata>> {
    if_present(fs::symlink_metadata(path))
}

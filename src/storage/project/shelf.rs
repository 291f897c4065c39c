//! One user's stored projects.
//!
//! A project's folder has the time at which it was last wanted. That time is set, and a project is removed, only
//! under the shelf's lock, so one that a submission has just found is still there when its job is stored.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::index::{Index, Item};
use crate::{
    domain::project::{MAX_BYTES, MAX_ENTRIES, too_large},
    storage::archive::{self, Limits, UnpackError},
    sys::{
        draft::sync_parent,
        files::{FileLock, if_present, remove_tree},
        nfs,
    },
};

const LOCK: &str = "lock";
const FILES: &str = "files";
const INDEX: &str = "index.json";
/// How long a project that no job uses is kept after it was last wanted.
const GRACE: Duration = Duration::from_secs(3600);

/// Every `id` has passed [`check_id`](crate::domain::project::check_id), or comes from [`Self::idle`].
pub struct Shelf(pub PathBuf);

impl Shelf {
    pub fn add(&self, id: &str, archive: File, limits: Limits) -> Result<(), UnpackError> {
        self.store(id, |files| {
            archive::unpack_project(archive, files, limits)?;
            Ok(Index::of(files)?)
        })
    }

    /// Stores, as `id`, the project `old` less what `is_replaced`, with the project `new` over it.
    pub fn combine(
        &self,
        id: &str,
        [old, new]: [&str; 2],
        is_replaced: &dyn Fn(&str) -> bool,
    ) -> Result<(), UnpackError> {
        self.store(id, |files| {
            let (Index(mut items), Index(newer)) = (self.index(old)?, self.index(new)?);
            // Nothing may lie beneath a file, or be made through a link.
            let is_leaf = |path: &Path| newer.get(&*path.to_string_lossy()).is_some_and(|it| *it != Item::Folder);
            items.retain(|path, _| !is_replaced(path) && !Path::new(path).ancestors().any(is_leaf));
            items.extend(newer.clone());
            check_size(&items)?;
            fs::create_dir_all(files)?;
            let handle = File::open(files)?;
            for (path, item) in &items {
                let source = self.files(if newer.contains_key(path) { new } else { old }).join(path);
                let place = files.join(path);
                match item {
                    Item::Folder => fs::create_dir(place)?,
                    Item::Link(target) => symlink(target, place)?,
                    Item::File { .. } => {
                        fs::hard_link(&source, &place).or_else(|_| fs::copy(source, &place).map(drop))?
                    }
                }
            }
            rustix::fs::syncfs(handle).map_err(io::Error::from)?;
            Ok(Index(items))
        })
    }

    /// Durably, and whole or not at all. `fill` makes the folder of files, and flushes it.
    fn store(&self, id: &str, fill: impl FnOnce(&Path) -> Result<Index, UnpackError>) -> Result<(), UnpackError> {
        if self.keep(id)? {
            return Ok(());
        }
        let draft = self.spare_name();
        let stored = fill(&draft.join(FILES)).and_then(|index| {
            index.write(&draft.join(INDEX))?;
            match fs::rename(&draft, self.0.join(id)) {
                // The same project may have come twice at once.
                Err(error) if !self.keep(id)? => Err(error.into()),
                _ => Ok(sync_parent(&draft)?),
            }
        });
        stored.and(remove_tree(&draft).map_err(Into::into))
    }

    /// Whether the project is there. If so, it stays for [`GRACE`] at least.
    pub fn keep(&self, id: &str) -> io::Result<bool> {
        let Some(_lock) = if_present(nfs::afresh(&self.0.join(LOCK), FileLock::take))? else { return Ok(false) };
        let folder = if_present(nfs::afresh(&self.0.join(id), File::open))?;
        folder.map_or(Ok(false), |folder| folder.set_modified(SystemTime::now()).map(|()| true))
    }

    pub fn index(&self, id: &str) -> io::Result<Index> {
        Index::read(&self.0.join(id).join(INDEX))
    }

    pub fn files(&self, id: &str) -> PathBuf {
        self.0.join(id).join(FILES)
    }

    /// The projects that nobody has wanted lately, and what a crash has left of others.
    pub fn idle(&self) -> io::Result<Vec<String>> {
        let mut idle = Vec::new();
        for entry in if_present(fs::read_dir(&self.0))?.into_iter().flatten() {
            let entry = entry?;
            if entry.file_name() != LOCK && is_idle(&entry.path())? {
                idle.extend(entry.file_name().into_string());
            }
        }
        Ok(idle)
    }

    pub fn remove_if_idle(&self, id: &str) -> io::Result<()> {
        let (lock, aside) = (FileLock::take(&self.0.join(LOCK))?, self.spare_name());
        if is_idle(&self.0.join(id))? {
            fs::rename(self.0.join(id), &aside)?;
            // Otherwise a power cut could bring back its name, with half of its files.
            sync_parent(&aside)?;
        }
        drop(lock);
        remove_tree(&aside)
    }

    fn spare_name(&self) -> PathBuf {
        self.0.join(format!("{}.part", uuid::Uuid::new_v4()))
    }
}

fn check_size(items: &BTreeMap<String, Item>) -> Result<(), UnpackError> {
    let size = |(path, item): (&String, &Item)| match item {
        Item::File { size, .. } => Some((*size, path.clone())),
        Item::Folder | Item::Link(_) => None,
    };
    let files: Vec<_> = items.iter().filter_map(size).collect();
    if files.iter().map(|(size, _)| size).sum::<u64>() > MAX_BYTES {
        return Err(UnpackError::TooLarge(too_large(files, MAX_BYTES)));
    }
    if items.len() as u64 > MAX_ENTRIES {
        return Err(UnpackError::TooLarge(format!("a project may hold {MAX_ENTRIES} files and folders; send fewer")));
    }
    Ok(())
}

fn is_idle(folder: &Path) -> io::Result<bool> {
    // Opened, since NFS then asks its server for the time.
    let wanted = if_present(File::open(folder).and_then(|folder| folder.metadata()?.modified()))?;
    Ok(wanted.is_some_and(|time| time.elapsed().is_ok_and(|age| age > GRACE)))
}

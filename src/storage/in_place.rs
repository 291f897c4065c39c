//! Datasets that are used where they lie, under the roots that the admin lists.

use std::{
    collections::HashSet,
    fs,
    path::{Component, Path, PathBuf},
};

pub struct Roots {
    roots: Vec<PathBuf>,
    /// The server's own folders, which may lie under a root and hold every user's files.
    private: [PathBuf; 2],
}

impl Roots {
    /// Resolved on each use, since a root may be mounted after the server starts.
    pub fn new(roots: &[PathBuf], private: [PathBuf; 2]) -> Self {
        let resolved = roots.iter().filter_map(|root| root.canonicalize().ok());
        Self { roots: resolved.chain(roots.iter().cloned()).collect(), private }
    }

    fn hold(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
            && !self.private.iter().any(|private| path.starts_with(private) || private.starts_with(path))
    }

    /// The folder, with its links resolved. Of a path outside the roots, it does not even tell whether it exists.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf, String> {
        if self.roots.is_empty() {
            return Err(format!(
                "{path:?} is taken for a folder on the server, which has no `dataset_roots`; name a workspace with a \
                 bucket, or ask an admin to list the folder there"
            ));
        }
        let is_plain = path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
        let nearest = path.ancestors().find_map(|part| Some((part, part.canonicalize().ok()?))).filter(|_| is_plain);
        match nearest {
            Some((part, real)) if part == path && self.hold(&real) && real.is_dir() && real.to_str().is_some() => {
                Ok(real)
            }
            Some((part, real)) if path.strip_prefix(part).is_ok_and(|rest| self.hold(&real.join(rest))) => {
                Err(format!("{path:?} is not a folder that the server can read"))
            }
            _ => Err(format!(
                "{path:?} is not under one of the server's `dataset_roots`, or it overlaps the server's own folders"
            )),
        }
    }

    /// Refuses a folder from which any chain of links leads out of the roots, or to nothing.
    pub fn check_links(&self, dir: &Path) -> Result<(), String> {
        let (mut seen, mut pending) = (HashSet::new(), vec![dir.to_owned()]);
        while let Some(folder) = pending.pop() {
            if !seen.insert(folder.clone()) {
                continue;
            }
            let unreadable = |error| format!("cannot read {folder:?}: {error}");
            for entry in fs::read_dir(&folder).map_err(unreadable)? {
                let entry = entry.map_err(unreadable)?;
                let (kind, path) = (entry.file_type().map_err(unreadable)?, entry.path());
                if kind.is_dir() {
                    pending.push(path);
                } else if kind.is_symlink() {
                    let Some(target) = path.canonicalize().ok().filter(|target| self.hold(target)) else {
                        return Err(format!("the link {path:?} leads out of `dataset_roots`, or to nothing"));
                    };
                    pending.extend(target.is_dir().then_some(target));
                }
            }
        }
        Ok(())
    }
}

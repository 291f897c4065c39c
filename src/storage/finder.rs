//! Looking for files by name in a [`Folder`] of any size, a little at a time.
//!
//! Unlike a walk, this sorts nothing, asks nothing about other files and follows no link, so each file is found once.

use std::{collections::VecDeque, io};

use rustix::fs::{AtFlags, Dir, FileType, OFlags, statat};

use super::folder::Folder;
use crate::sys::nfs;

const MAX_WAITING_FOLDERS: usize = 100_000;
const MAX_PATH_BYTES: usize = 1024;
/// Opening a folder takes about as long as listing this many names.
const NAMES_PER_OPENING: usize = 20;

#[derive(Default)]
pub struct Finder {
    /// Each folder's path, which is empty or ends in `/`, and where its listing goes on. Shallow ones come first.
    waiting: VecDeque<(String, i64)>,
}

impl Finder {
    /// Looks at about `names` more names, and starts again if the last call came to the end.
    /// A folder that cannot be read holds nothing.
    pub fn go_on(
        &mut self,
        root: &Folder,
        mut names: usize,
        is_wanted: fn(&str) -> bool,
        found: &mut dyn FnMut(String),
    ) {
        if self.is_done() {
            self.waiting.push_back((String::new(), 0));
        }
        while names > 0
            && let Some(folder) = self.waiting.pop_front()
        {
            let _ = self.list(root, folder, &mut names, is_wanted, found);
            names = names.saturating_sub(NAMES_PER_OPENING);
        }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Roughly the bytes that this takes in memory.
    pub fn weight(&self) -> usize {
        self.waiting.iter().map(|(path, _)| path.len() + 64).sum()
    }

    fn list(
        &mut self,
        root: &Folder,
        (prefix, position): (String, i64),
        names: &mut usize,
        is_wanted: fn(&str) -> bool,
        found: &mut dyn FnMut(String),
    ) -> io::Result<()> {
        let folder = root.open_real(&format!("{prefix}."), OFlags::DIRECTORY)?;
        nfs::refresh_at(&folder, "");
        let mut listing = Dir::read_from(&folder)?;
        listing.seek(position)?;
        for child in listing {
            let child = child?;
            let name = child.file_name().to_str().ok();
            if let Some(name) = name.filter(|name| !matches!(*name, "." | "..")) {
                let kind = match child.file_type() {
                    FileType::Unknown => statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
                        .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
                    kind => kind,
                };
                match kind {
                    _ if prefix.len() + name.len() > MAX_PATH_BYTES => {}
                    FileType::Directory if self.waiting.len() < MAX_WAITING_FOLDERS => {
                        self.waiting.push_back((format!("{prefix}{name}/"), 0));
                    }
                    FileType::RegularFile if is_wanted(name) => found(format!("{prefix}{name}")),
                    _ => {}
                }
            }
            *names -= 1;
            if *names == 0 {
                self.waiting.push_back((prefix, child.offset()));
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn each_file_is_found_once_in_steps_of_any_size_and_never_through_a_link() {
        let root = tempfile::tempdir().unwrap();
        let results = root.path().join("results");
        fs::create_dir_all(results.join("a/wanted")).unwrap();
        let mut wanted: Vec<_> = (0..50).map(|number| format!("a/wanted{number}")).collect();
        wanted.extend(["a/wanted/wanted".to_owned(), "wanted".to_owned()]);
        wanted.sort();
        for name in wanted.iter().map(String::as_str).chain(["other", "../wanted"]) {
            fs::write(results.join(name), "").unwrap();
        }
        for (name, text) in [("up", ".."), ("again", "a"), ("wanted-outside", "../wanted"), ("wanted-again", "wanted")]
        {
            symlink(text, results.join(name)).unwrap();
        }
        let (folder, mut finder) = (Folder::open(&results).unwrap(), Finder::default());
        for (names, least_calls) in [(1, 50), (7, 8), (usize::MAX, 1)] {
            let (mut found, mut calls) = (Vec::new(), 0);
            while calls == 0 || !finder.is_done() {
                finder.go_on(&folder, names, |name| name.starts_with("wanted"), &mut |path| found.push(path));
                calls += 1;
            }
            found.sort();
            assert_eq!(found, wanted);
            assert!(calls >= least_calls);
        }
    }
}

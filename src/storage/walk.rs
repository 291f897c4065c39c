//! Everything in a [`Folder`], in the order of its paths, without holding it all.
//!
//! Nothing that a job can leave fails a walk: what cannot be served is named, with the reason.

use std::{
    collections::BinaryHeap,
    ffi::OsStr,
    fs::File,
    io::{self, ErrorKind},
    os::unix::ffi::OsStrExt,
};

use rustix::fs::{Access, AtFlags, Dir, FileType, OFlags, Stat, accessat, readlinkat, statat};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    folder::{Folder, Target},
    reading::Version,
};
use crate::sys::{files::if_present, nfs};

const MAX_DEPTH: usize = 256;
/// Leaves room for a file's name within the 4,096 bytes of a path.
const MAX_FOLDER_PATH_BYTES: usize = 3800;

/// A folder is sorted a batch of names at a time, and read again for each. A batch grows with its folder, so that
/// there are few readings.
const BATCH: usize = 1 << 15;
const LARGEST_BATCH: usize = 1 << 18;
const READINGS: usize = 8;
/// What a walk gets while others, whose clients may have stalled, hold all of [`NAMES`].
const SMALL_BATCH: usize = 1 << 10;
static NAMES: Semaphore = Semaphore::const_new(1 << 20);

pub enum Found {
    Entry(Entry),
    Skipped(Skipped),
}

/// A file or a folder, or a link to one inside the walked folder.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Relative to the walked folder.
    pub path: String,
    pub is_dir: bool,
    pub is_executable: bool,
    pub version: Version,
    /// If it is a link, the path of what it leads to.
    pub link: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Skipped {
    pub path: String,
    pub reason: Reason,
    /// If it is a link, its text.
    pub link: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    OutsideLink,
    BrokenLink,
    /// To a folder that holds it, or from within a linked folder to another: following those need never end.
    RepeatingLink,
    Special,
    Unreadable,
    TooDeep,
    NotUtf8,
}

impl Skipped {
    pub fn message(&self) -> String {
        let to = self.link.as_deref().unwrap_or_default();
        match self.reason {
            Reason::OutsideLink => format!("it is a link to {to:?}, which leads out of the folder"),
            Reason::BrokenLink => format!("it is a link to {to:?}, where there is nothing"),
            Reason::RepeatingLink => format!("it is a link to the folder {to:?}, whose files are listed there"),
            Reason::Special => "it is a pipe, a socket or a device".to_owned(),
            Reason::Unreadable => "its permissions do not let the server read it".to_owned(),
            Reason::TooDeep => {
                format!("it lies over {MAX_DEPTH} folders or {MAX_FOLDER_PATH_BYTES} bytes of path deep")
            }
            Reason::NotUtf8 => "its name is not UTF-8".to_owned(),
        }
    }
}

impl Found {
    pub fn entry(self) -> Option<Entry> {
        if let Self::Entry(entry) = self { Some(entry) } else { None }
    }
}

pub struct Walk {
    folder: Folder,
    levels: Vec<Level>,
    /// The innermost level, if it is open.
    open: Option<File>,
    /// Nothing up to this position is given.
    start: Vec<u8>,
    position: Vec<u8>,
}

#[derive(Default)]
struct Level {
    /// Empty, or ending in `/`.
    prefix: String,
    /// The same place, by way of no link.
    real_prefix: String,
    /// Names yet to visit, the next one last. A folder's ends in `/`, which makes whole paths come out sorted.
    batch: Vec<Box<[u8]>>,
    /// Where the next batch starts, if there is one.
    rest: Option<Vec<u8>>,
    /// How many names the last reading found.
    size: usize,
    _permit: Option<SemaphorePermit<'static>>,
}

impl Walk {
    /// Goes on after the [`Self::position`] of an earlier walk, or from the start if that is empty.
    pub fn new(folder: Folder, position: Vec<u8>) -> Self {
        let mut walk = Self { folder, levels: Vec::new(), open: None, start: position.clone(), position };
        walk.push(String::new(), String::new());
        walk
    }

    pub fn position(&self) -> &[u8] {
        &self.position
    }

    fn push(&mut self, prefix: String, real_prefix: String) {
        let below = self.start.strip_prefix(prefix.as_bytes()).unwrap_or_default();
        let first = below.split_inclusive(|byte| *byte == b'/').next().unwrap_or_default();
        self.levels.push(Level { rest: Some(first.to_vec()), prefix, real_prefix, ..Level::default() });
        self.open = None;
    }

    fn open_level(&self, real_prefix: &str) -> io::Result<File> {
        // By way of `.`, which takes the right to look inside as well as the right to list.
        self.folder.open_real(&format!("{real_prefix}."), OFlags::DIRECTORY)
    }

    fn step(&mut self) -> io::Result<Option<Found>> {
        while let Some(mut level) = self.levels.pop() {
            let open = self.open.take();
            if level.batch.is_empty() && level.rest.is_none() {
                continue;
            }
            let dir = match open.map_or_else(|| self.open_level(&level.real_prefix), Ok) {
                Ok(dir) => dir,
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    let path = level.prefix.strip_suffix('/').unwrap_or(".").to_owned();
                    return Ok(Some(Found::Skipped(Skipped { path, reason: Reason::Unreadable, link: None })));
                }
                Err(error) => return Err(error),
            };
            if level.batch.is_empty() {
                self.read_batch(&dir, &mut level)?;
            }
            let Some(key) = level.batch.pop() else { continue };
            let position = [level.prefix.as_bytes(), &key].concat();
            let found = if_present(self.examine(&dir, &level, key.strip_suffix(b"/").unwrap_or(&key)))?;
            let inside = found.as_ref().and_then(|found| match found {
                Found::Entry(Entry { is_dir: true, path, link, .. }) => {
                    let own = format!("{}{}", level.real_prefix, &path[level.prefix.len()..]);
                    Some((format!("{path}/"), format!("{}/", link.as_ref().unwrap_or(&own))))
                }
                _ => None,
            });
            self.levels.push(level);
            self.open = Some(dir);
            if let Some((prefix, real_prefix)) = inside {
                self.push(prefix, real_prefix);
            }
            let is_hidden =
                matches!(&found, Some(Found::Entry(it)) if self.folder.hides(&it.path, it.is_dir, it.version.modified));
            if found.is_some() && !is_hidden && position > self.start {
                self.position = position;
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn read_batch(&self, dir: &File, level: &mut Level) -> io::Result<()> {
        let Some(first) = level.rest.take() else { return Ok(()) };
        level._permit = None;
        let wanted = (level.size / READINGS).clamp(BATCH, LARGEST_BATCH);
        let permit = NAMES.try_acquire_many(wanted as u32).ok();
        let most = if permit.is_some() { wanted } else { SMALL_BATCH };
        // One more than the batch, which is where the next starts.
        let mut least = BinaryHeap::<Box<[u8]>>::new();
        let mut key = Vec::new();
        level.size = 0;
        nfs::refresh_at(dir, "");
        for child in Dir::read_from(dir)? {
            let child = child?;
            let name = child.file_name().to_bytes();
            if name == b"." || name == b".." {
                continue;
            }
            level.size += 1;
            key.clear();
            key.extend_from_slice(name);
            key.push(b'/');
            // Whether it is a folder can be costly to learn, and outside the batch does not matter.
            if key < first || (least.len() > most && least.peek().is_some_and(|last| name > &**last)) {
                continue;
            }
            let is_dir = match child.file_type() {
                FileType::Symlink | FileType::Unknown => {
                    matches!(self.examine(dir, level, name), Ok(Found::Entry(Entry { is_dir: true, .. })))
                }
                kind => kind == FileType::Directory,
            };
            let key = if is_dir { &key[..] } else { name };
            if key >= &first[..] {
                least.push(key.into());
                if least.len() > most + 1 {
                    least.pop();
                }
            }
        }
        if least.len() > most {
            level.rest = least.pop().map(Vec::from);
        }
        level.batch = least.into_vec();
        level.batch.sort_unstable_by(|a, b| b.cmp(a));
        level._permit = permit.filter(|_| level.batch.len() > SMALL_BATCH);
        Ok(())
    }

    /// `NotFound` if it has gone since it was listed.
    fn examine(&self, dir: &File, level: &Level, name: &[u8]) -> io::Result<Found> {
        let path = format!("{}{}", level.prefix, String::from_utf8_lossy(name));
        let mut text = None;
        let found = match str::from_utf8(name) {
            Ok(name) => self.follow(dir, level, name, &mut text),
            // No request could ask for it.
            Err(_) => Ok(Err(Reason::NotUtf8)),
        };
        let reason = match found {
            Ok(Ok((stat, link))) => {
                let is_dir = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
                let (is_executable, version) = (!is_dir && stat.st_mode & 0o100 != 0, Version::from_stat(&stat));
                return Ok(Found::Entry(Entry { path, is_dir, is_executable, version, link }));
            }
            Ok(Err(reason)) => reason,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Reason::Unreadable,
            Err(error) => return Err(error),
        };
        Ok(Found::Skipped(Skipped { path, reason, link: text }))
    }

    /// What is to be served under a name, and its path if the name is a link. Puts a link's own words in `text`.
    fn follow(
        &self,
        dir: &File,
        level: &Level,
        name: &str,
        text: &mut Option<String>,
    ) -> io::Result<Result<(Stat, Option<String>), Reason>> {
        nfs::refresh_at(dir, name);
        let (mut stat, mut link) = (statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?, None);
        if FileType::from_raw_mode(stat.st_mode) == FileType::Symlink {
            let words = match readlinkat(dir, name, Vec::new()) {
                // It has just stopped being a link.
                Err(rustix::io::Errno::INVAL) => return Err(ErrorKind::NotFound.into()),
                words => words?,
            };
            *text = Some(OsStr::from_bytes(words.as_bytes()).to_string_lossy().into_owned());
            match self.folder.resolve(&level.real_prefix, name)? {
                Target::Outside => return Ok(Err(Reason::OutsideLink)),
                Target::Missing => return Ok(Err(Reason::BrokenLink)),
                Target::Inside(real) => {
                    stat = rustix::fs::fstat(self.folder.open_real(&real, OFlags::PATH)?)?;
                    link = Some(real);
                }
            }
        }
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let holds_it = |real: &String| real == "." || level.real_prefix.starts_with(&format!("{real}/"));
                if link.as_ref().is_some_and(|real| level.prefix != level.real_prefix || holds_it(real)) {
                    return Ok(Err(Reason::RepeatingLink));
                }
                let own = level.prefix.len().max(level.real_prefix.len()) + name.len();
                let longest = own.max(link.as_ref().map_or(0, String::len));
                if self.levels.len() >= MAX_DEPTH || longest > MAX_FOLDER_PATH_BYTES {
                    return Ok(Err(Reason::TooDeep));
                }
                accessat(dir, name, Access::READ_OK | Access::EXEC_OK, AtFlags::empty())?;
            }
            FileType::RegularFile if stat.st_mode & 0o444 == 0o444 => {}
            FileType::RegularFile => accessat(dir, name, Access::READ_OK, AtFlags::empty())?,
            _ => return Ok(Err(Reason::Special)),
        }
        Ok(Ok((stat, link)))
    }
}

impl Iterator for Walk {
    type Item = io::Result<Found>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().inspect_err(|_| self.levels.clear()).transpose()
    }
}

impl Folder {
    pub fn walk(&self) -> Walk {
        Walk::new(self.clone(), Vec::new())
    }

    /// What can be served. A folder comes before its contents.
    pub fn entries(&self) -> impl Iterator<Item = io::Result<Entry>> + Send + use<> {
        self.walk().filter_map(|found| found.map(Found::entry).transpose())
    }

    /// What a walk would find at one path.
    pub fn look_up(&self, path: &str) -> io::Result<Option<Found>> {
        let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
        let Target::Inside(real) = self.resolve("", parent)? else { return Ok(None) };
        let real_prefix = if real == "." { String::new() } else { format!("{real}/") };
        let level = Level { prefix: path[..path.len() - name.len()].to_owned(), real_prefix, ..Level::default() };
        let walk = self.walk();
        if_present(walk.open_level(&level.real_prefix).and_then(|dir| walk.examine(&dir, &level, name.as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    fn describe(found: io::Result<Found>) -> String {
        match found.unwrap() {
            Found::Entry(Entry { path, link: Some(link), .. }) => format!("{path} -> {link}"),
            Found::Entry(entry) => entry.path,
            Found::Skipped(skipped) => format!("{} {:?}", skipped.path, skipped.reason),
        }
    }

    #[test]
    fn all_that_a_job_can_leave_is_named_in_order_from_any_position() {
        let root = tempfile::tempdir().unwrap();
        let results = root.path().join("results");
        fs::create_dir_all(results.join("a/b")).unwrap();
        for name in [&b"a/b/f"[..], b"a.txt", b"a0", b"caf\xe9", b"../private"] {
            fs::write(results.join(OsStr::from_bytes(name)), "").unwrap();
        }
        let absolute = results.join("a/b/f");
        for (name, text) in [
            ("a/c", "b"),
            ("a/up", ".."),
            ("absolute", absolute.to_str().unwrap()),
            ("around", "../results/a0"),
            ("broken", "nothing"),
            ("circle", "circle"),
            ("linked", "a"),
            ("out", "../private"),
            ("through", "linked/c/../b/f"),
        ] {
            symlink(text, results.join(name)).unwrap();
        }
        rustix::fs::mkfifoat(rustix::fs::CWD, results.join("pipe"), rustix::fs::Mode::RWXU).unwrap();
        let expected = "a.txt, a, a/b, a/b/f, a/c -> a/b, a/c/f, a/up RepeatingLink, a0, absolute -> a/b/f, \
            around -> a0, broken BrokenLink, caf\u{fffd} NotUtf8, circle BrokenLink, linked -> a, linked/b, linked/b/f, \
            linked/c RepeatingLink, linked/up RepeatingLink, out OutsideLink, pipe Special, through -> a/b/f";
        let expected: Vec<_> = expected.split(", ").collect();
        let folder = Folder::open(&results).unwrap();
        let mut walk = folder.walk();
        for done in 0..=expected.len() {
            let rest: Vec<_> = Walk::new(folder.clone(), walk.position().to_vec()).map(describe).collect();
            assert_eq!(rest, expected[done..]);
            walk.next();
        }
    }

    #[test]
    fn a_folder_of_more_than_one_batch_comes_out_whole_and_sorted() {
        let root = tempfile::tempdir().unwrap();
        let mut names: Vec<_> = (0..BATCH + 2).map(|number| number.to_string()).collect();
        for name in &names {
            File::create(root.path().join(name)).unwrap();
        }
        names.sort();
        assert!(Folder::open(root.path()).unwrap().walk().map(describe).eq(names));
    }
}

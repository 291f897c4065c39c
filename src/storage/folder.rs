//! A folder whose contents a job controls.
//!
//! A job can leave links, pipes and devices, and can swap a file for one at any moment. So every path is opened by
//! the kernel beneath a directory handle, and only regular files are read. The kernel refuses an absolute link even
//! if it leads back inside, so links are first resolved here; a wrong answer to that still cannot lead outside.

use std::{
    fmt,
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};

use crate::{
    domain::time::Timestamp,
    sys::{
        draft::{Draft, sync_parent},
        files::{if_present, remove_tree},
        names::check_relative_name,
        nfs,
    },
};

/// As in Linux.
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug)]
pub struct Folder(Arc<Opened>);

struct Opened {
    dir: Dir,
    path: PathBuf,
    hidden: OnceLock<Hidden>,
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

/// Whether to pass over a path, given whether it is a folder and when it was modified.
type Hidden = Box<dyn Fn(&str, bool, Timestamp) -> bool + Send + Sync>;

/// Where a path leads.
pub(super) enum Target {
    /// By a path with no link in it; `.` for the folder itself.
    Inside(String),
    Outside,
    Missing,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        // PATH opens even a folder that may not be read, which a walk then says.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = nfs::afresh(path, |path| Ok(rustix::fs::open(path, flags, Mode::empty())?))?;
        Ok(Self::new(handle.into(), path.to_owned()))
    }

    fn new(handle: File, path: PathBuf) -> Self {
        Self(Arc::new(Opened { dir: Dir::from_std_file(handle), path, hidden: OnceLock::new() }))
    }

    pub(super) fn dir(&self) -> &Dir {
        &self.0.dir
    }

    /// Keeps entries out of this folder's walks. They can still be opened.
    pub(super) fn hide(&self, hidden: Hidden) {
        self.0.hidden.get_or_init(|| hidden);
    }

    pub(super) fn hides(&self, path: &str, is_dir: bool, modified: Timestamp) -> bool {
        self.0.hidden.get().is_some_and(|hidden| hidden(path, is_dir, modified))
    }

    pub fn subfolder(&self, path: &str) -> io::Result<Self> {
        Ok(Self::new(self.open_linked(path, OFlags::DIRECTORY)?, self.0.path.join(path)))
    }

    /// Gives `NotFound` for whatever is not a regular file inside the folder, or a link to one.
    pub fn open_file(&self, path: &str) -> io::Result<File> {
        // Without NONBLOCK, opening a pipe would wait for a writer.
        let file = self.open_linked(path, OFlags::NONBLOCK)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(not_found(path)) }
    }

    fn open_linked(&self, path: &str, flags: OFlags) -> io::Result<File> {
        check_relative_name(path).map_err(|_| not_found(path))?;
        match if_present(self.open_real(path, flags))? {
            Some(file) => Ok(file),
            None => self.open_real(&self.real_path(path)?, flags),
        }
    }

    pub(super) fn open_real(&self, path: &str, flags: OFlags) -> io::Result<File> {
        let flags = (flags | OFlags::NOFOLLOW).bits().cast_signed();
        let opened = self.0.dir.open_with(path, OpenOptions::new().read(true).custom_flags(flags));
        opened.map(cap_std::fs::File::into_std).map_err(|error| if is_no_way(&error) { not_found(path) } else { error })
    }

    fn real_path(&self, path: &str) -> io::Result<String> {
        if let Target::Inside(real) = self.resolve("", path)? { Ok(real) } else { Err(not_found(path)) }
    }

    /// Follows `path` from the subfolder `start`, which has no link in it. Looks at nothing outside the folder.
    pub(super) fn resolve(&self, start: &str, path: &str) -> io::Result<Target> {
        let mut place = self.0.path.join(start);
        let mut ahead: Vec<String> = path.rsplit('/').map(str::to_owned).collect();
        let mut links = 0;
        while let Some(part) = ahead.pop() {
            match part.as_str() {
                "" | "." => continue,
                ".." => {
                    place.pop();
                    continue;
                }
                part => place.push(part),
            }
            // The folders above this one are passed by name alone.
            if self.0.path.starts_with(&place) {
                continue;
            }
            let Ok(inside) = place.strip_prefix(&self.0.path) else { return Ok(Target::Outside) };
            let text = match self.read_link(inside) {
                Ok(text) => text,
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => continue,
                Err(error) if error.kind() == ErrorKind::NotFound || is_no_way(&error) => return Ok(Target::Missing),
                Err(error) => return Err(error),
            };
            links += 1;
            let text = self.by_own_path(text);
            let Some(words) = text.to_str().filter(|_| links <= MAX_LINKS) else { return Ok(Target::Missing) };
            place.pop();
            if text.is_absolute() {
                place = "/".into();
            }
            ahead.extend(words.rsplit('/').map(str::to_owned));
        }
        Ok(match place.strip_prefix(&self.0.path).ok().and_then(Path::to_str) {
            Some("") => Target::Inside(".".to_owned()),
            Some(inside) => Target::Inside(inside.to_owned()),
            None => Target::Outside,
        })
    }

    /// Every lookup that fails ends here, so this is where a name that another host has just made is found.
    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        if let Some(text) = if_present(self.0.dir.read_link_contents(path))? {
            return Ok(text);
        }
        let parent = path.parent().and_then(Path::to_str).filter(|parent| !parent.is_empty());
        nfs::refresh_at(self.open_real(parent.unwrap_or("."), OFlags::PATH)?, "");
        self.0.dir.read_link_contents(path)
    }

    /// A program that asks where it is gets another path than ours if there is a link above the folder.
    fn by_own_path(&self, link: PathBuf) -> PathBuf {
        let resolved = || fs::read_link(self.handle_path()).ok();
        let may_differ = link.is_absolute() && !link.starts_with(&self.0.path);
        let inside = may_differ.then(resolved).flatten().and_then(|resolved| link.strip_prefix(resolved).ok());
        inside.map(|inside| self.0.path.join(inside)).unwrap_or(link)
    }

    /// Leads to the open folder itself, whatever the job has put in its place since.
    fn handle_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.dir.as_raw_fd()).into()
    }

    /// Writes a file whole and durably, creating its folders. A link of that name is replaced, not followed.
    pub fn write(&self, path: &str, contents: &[u8]) -> io::Result<()> {
        self.write_from(path, &mut &*contents)
    }

    fn write_from(&self, path: &str, contents: &mut dyn Read) -> io::Result<()> {
        let (parent, name) = self.make_parent(path)?;
        Draft::new(&parent.handle_path().join(name), contents)?.replace()
    }

    /// Gives another folder's file a new name in this one, or a copy where the file system will not link it.
    pub fn link_from(&self, source: &Self, from: &str, to: &str) -> io::Result<()> {
        let mut file = source.open_file(from)?;
        let (parent, name) = self.make_parent(to)?;
        if source.0.dir.hard_link(source.real_path(from)?, &parent.0.dir, name).is_ok() {
            return sync_parent(&parent.handle_path().join(name));
        }
        self.write_from(to, &mut file)?;
        self.open_file(to)?.set_permissions(file.metadata()?.permissions())
    }

    pub fn symlink(&self, target: &Path, path: &str) -> io::Result<()> {
        let (parent, name) = self.make_parent(path)?;
        std::os::unix::fs::symlink(target, parent.handle_path().join(name))
    }

    /// Gives it another name in the same folder. A link is renamed, not followed.
    pub fn add_suffix(&self, path: &str, suffix: &str) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        parent.0.dir.rename(name, &parent.0.dir, format!("{name}{suffix}"))
    }

    /// A link is removed, not followed.
    pub fn remove_file(&self, path: &str) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        parent.0.dir.remove_file(name)?;
        sync_parent(&parent.handle_path().join(name))
    }

    pub fn remove_tree(&self, path: &str) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        remove_tree(&parent.handle_path().join(name))
    }

    fn parent<'a>(&self, path: &'a str) -> io::Result<(Self, &'a str)> {
        check_relative_name(path).map_err(|fault| io::Error::new(ErrorKind::InvalidInput, fault))?;
        Ok(match path.rsplit_once('/') {
            Some((parent, name)) => (self.subfolder(parent)?, name),
            None => (self.clone(), path),
        })
    }

    fn make_parent<'a>(&self, path: &'a str) -> io::Result<(Self, &'a str)> {
        if let Some(found) = if_present(self.parent(path))? {
            return Ok(found);
        }
        self.0.dir.create_dir_all(Path::new(path).parent().unwrap_or(Path::new(".")))?;
        self.parent(path)
    }
}

/// The path leads to nothing that may be opened. cap-std reports a way out of the folder with no error number.
fn is_no_way(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), None | Some(Errno::LOOP | Errno::NOTDIR | Errno::NXIO | Errno::NAMETOOLONG))
}

fn not_found(path: &str) -> io::Error {
    io::Error::new(ErrorKind::NotFound, format!("{path:?} is not a regular file or folder here"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A results folder beside a file that must stay out of reach.
    fn results_with_traps() -> (tempfile::TempDir, Folder) {
        let root = tempfile::tempdir().unwrap();
        let results = root.path().join("results");
        fs::create_dir_all(results.join("train")).unwrap();
        fs::write(root.path().join("private"), "private").unwrap();
        fs::write(results.join("train/model.pth"), "weights").unwrap();
        symlink(root.path().join("private"), results.join("absolute")).unwrap();
        symlink("../private", results.join("relative")).unwrap();
        symlink("..", results.join("up")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, results.join("pipe"), Mode::RWXU).unwrap();
        let folder = Folder::open(&results).unwrap();
        (root, folder)
    }

    #[test]
    fn an_absolute_link_that_stays_inside_is_followed_under_either_name_of_the_folder() {
        let (root, _) = results_with_traps();
        symlink(root.path(), root.path().join("alias")).unwrap();
        let folder = Folder::open(&root.path().join("alias/results")).unwrap();
        for (name, target) in [("by-alias", "alias/results/train"), ("by-real-path", "results/train")] {
            symlink(root.path().join(target), root.path().join("results").join(name)).unwrap();
            assert_eq!(io::read_to_string(folder.open_file(&format!("{name}/model.pth")).unwrap()).unwrap(), "weights");
        }
    }

    #[test]
    fn only_regular_files_inside_can_be_opened() {
        let (_root, folder) = results_with_traps();
        assert_eq!(io::read_to_string(folder.open_file("train/model.pth").unwrap()).unwrap(), "weights");
        for path in ["absolute", "relative", "up/private", "../private", "pipe", "train", "train/model.pth/x", ""] {
            assert_eq!(folder.open_file(path).unwrap_err().kind(), ErrorKind::NotFound, "{path}");
        }
    }

    #[test]
    fn writing_never_goes_through_a_link() {
        let (root, folder) = results_with_traps();
        folder.write("relative", b"spec").unwrap();
        folder.write("new/deep/file", b"spec").unwrap();
        assert!(folder.write("up/private", b"spec").is_err());
        assert_eq!(fs::read_to_string(root.path().join("private")).unwrap(), "private");
        for path in ["relative", "new/deep/file"] {
            assert_eq!(io::read_to_string(folder.open_file(path).unwrap()).unwrap(), "spec");
        }
    }
}

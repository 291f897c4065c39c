//! Writing an archive's entries into a staging folder, and tidying the result.
//!
//! No symbolic link exists there until every file is written, so nothing can be written through one. Each
//! link is then made in a form that climbs only real folders and descends from the root, so no chain of
//! links can lead out, in the staging folder or after a merge.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{OpenOptionsExt, symlink},
    path::{Path, PathBuf},
};

use super::{
    Limits,
    UnpackError::{self, Invalid, TooLarge},
    Unpacked, damaged,
};
use crate::sys::text;

const MAX_DEPTH: usize = 64;
pub const CLASS_LIST: &str = "classes.txt";
const MAX_CLASS_LIST_BYTES: u64 = 16 << 20;

pub enum Member {
    Folder,
    File {
        executable: bool,
    },
    /// To a path relative to the link.
    Symlink(String),
    /// To an earlier entry.
    HardLink(String),
    Ignored,
}

pub struct Staging {
    root: PathBuf,
    /// Opened before the first write, so that `syncfs` reports every failed one.
    handle: File,
    limits: Limits,
    entries: u64,
    bytes: u64,
    kept: Unpacked,
    folders: HashSet<String>,
    /// Each link, and its target as a path from the root.
    links: BTreeMap<String, String>,
    buffer: Vec<u8>,
}

impl Staging {
    pub fn create(root: &Path, limits: Limits) -> io::Result<Self> {
        fs::create_dir_all(root)?;
        Ok(Self {
            root: root.to_owned(),
            handle: File::open(root)?,
            limits,
            entries: 0,
            bytes: 0,
            kept: Unpacked::default(),
            folders: HashSet::new(),
            links: BTreeMap::new(),
            buffer: vec![0; 256 << 10],
        })
    }

    /// Reads `data` to its end, whether or not the entry is kept.
    pub fn add(&mut self, name: &str, member: Member, size: u64, data: &mut dyn Read) -> Result<(), UnpackError> {
        self.count(size)?;
        let file = match (&member, inner_path(name)) {
            (Member::Ignored, _) => None,
            (_, Err(refusal)) => return Err(refusal),
            (_, Ok(path)) if path.is_empty() || path.split('/').any(is_litter) => None,
            (_, Ok(path)) => self.place(&path, member)?,
        };
        match file {
            Some(mut file) => {
                self.kept.bytes += size;
                self.copy(name, size, data, &mut file)
            }
            None => self.copy(name, size, data, &mut io::sink()),
        }
    }

    fn count(&mut self, size: u64) -> Result<(), UnpackError> {
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(size);
        let excess = if self.entries > self.limits.max_entries {
            format!("{} entries", self.limits.max_entries)
        } else if self.bytes > self.limits.max_bytes {
            format!("{} bytes", self.limits.max_bytes)
        } else {
            return Ok(());
        };
        Err(TooLarge(format!(
            "the archive unpacks to more than {excess}, this server's limit; send it in parts, or ask the admin to raise the limit"
        )))
    }

    /// Makes the entry, and returns it if it is a file that is still to be filled.
    fn place(&mut self, path: &str, member: Member) -> Result<Option<File>, UnpackError> {
        let parent = path.rsplit_once('/').map_or("", |(parent, _)| parent);
        self.make_folders(parent)?;
        self.links.remove(path);
        let place = self.root.join(path);
        let file = match member {
            Member::Ignored => return Ok(None),
            Member::Folder => return self.make_folder(path).map(|()| None),
            Member::Symlink(target) => {
                self.links.insert(path.to_owned(), resolve(parent, &target).ok_or_else(|| link_leaves(path))?);
                return Ok(None);
            }
            Member::HardLink(target) => {
                let target = inner_path(&target).map_err(|_| link_leaves(path))?;
                let original = self.root.join(&target);
                if !original.is_file() {
                    return Err(Invalid(format!(
                        "{path:?} is a hard link to {target:?}, which is not a file in this archive"
                    )));
                }
                // GNU tar stores a file that it was given twice as a link to itself.
                if target == path {
                    return Ok(None);
                }
                replacing(&place, || fs::hard_link(&original, &place)).map(|()| None)
            }
            Member::File { executable } => {
                let mode = if executable { 0o777 } else { 0o666 };
                replacing(&place, || File::options().write(true).create_new(true).mode(mode).open(&place)).map(Some)
            }
        };
        self.kept.files += 1;
        file.map_err(|error| blame(path, error))
    }

    /// Archives need not list folders, and later parts of a split one do not.
    fn make_folders(&mut self, path: &str) -> Result<(), UnpackError> {
        if path.is_empty() || self.folders.contains(path) {
            return Ok(());
        }
        for end in path.match_indices('/').map(|(at, _)| at).chain([path.len()]) {
            if !self.folders.contains(&path[..end]) {
                self.count(0)?;
                self.make_folder(&path[..end])?;
            }
        }
        Ok(())
    }

    fn make_folder(&mut self, path: &str) -> Result<(), UnpackError> {
        if self.folders.insert(path.to_owned()) {
            fs::create_dir(self.root.join(path)).map_err(|error| blame(path, error))?;
        }
        Ok(())
    }

    fn copy(&mut self, name: &str, size: u64, data: &mut dyn Read, sink: &mut dyn Write) -> Result<(), UnpackError> {
        let mut left = size;
        loop {
            let count = data.read(&mut self.buffer).map_err(|error| damaged(format!("in {name:?}: {error}")))?;
            if count == 0 {
                return if left == 0 { Ok(()) } else { Err(damaged(format!("it ends inside {name:?}"))) };
            }
            left = left.checked_sub(count as u64).ok_or_else(|| damaged(format!("{name:?} is longer than stated")))?;
            sink.write_all(&self.buffer[..count])?;
        }
    }

    pub fn finish(self, expected_names: &[String]) -> Result<Unpacked, UnpackError> {
        for (path, target) in &self.links {
            let place = self.root.join(path);
            replacing(&place, || symlink(link_text(path, target), &place)).map_err(|error| blame(path, error))?;
        }
        if let Some(wrapper) = wrapper(&self.root, expected_names)? {
            if let Some((path, _)) = self.links.iter().find(|(_, target)| !Path::new(target).starts_with(&wrapper)) {
                return Err(link_leaves(path));
            }
            unwrap(&self.root, &wrapper)?;
        }
        tidy_class_list(&self.root.join(CLASS_LIST))?;
        // One flush of the file system costs far less than one for each of many small files.
        rustix::fs::syncfs(&self.handle).map_err(io::Error::from)?;
        Ok(self.kept)
    }
}

/// An entry's name without `./` and doubled slashes. Empty for the root itself.
fn inner_path(name: &str) -> Result<String, UnpackError> {
    let parts: Vec<&str> = name.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let has_drive = matches!(name.as_bytes(), [b'A'..=b'Z', b':', b'/', ..]);
    let fault = if (name.starts_with('/') && !parts.is_empty()) || has_drive || parts.contains(&"..") {
        "leads outside the dataset; make the archive from inside the dataset's folder"
    } else if parts.len() > MAX_DEPTH {
        "is more than 64 folders deep; move it higher"
    } else if name.contains('\0') {
        "holds a NUL character; rename it"
    } else {
        return Ok(parts.join("/"));
    };
    Err(Invalid(format!("the archive's entry {name:?} {fault}")))
}

/// What macOS, Windows and Jupyter leave among people's files. Trainers take these for images or classes.
pub fn is_litter(name: &str) -> bool {
    let known = ["__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"];
    name.starts_with("._") || known.iter().any(|litter| litter.eq_ignore_ascii_case(name))
}

/// Where a link in `folder` points, as a path from the root; `None` if that is outside.
fn resolve(folder: &str, target: &str) -> Option<String> {
    if target.starts_with('/') || target.contains('\0') {
        return None;
    }
    let mut parts = Vec::new();
    for part in folder.split('/').chain(target.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()?),
            name => parts.push(name),
        }
    }
    Some(parts.join("/"))
}

/// The shortest way from the link at `path` to `target`: up through real folders, then down.
fn link_text(path: &str, target: &str) -> PathBuf {
    let (folder, target) = (Path::new(path).parent().unwrap_or(Path::new("")), Path::new(target));
    let shared = folder.iter().zip(target).take_while(|(a, b)| a == b).count();
    let up = folder.iter().skip(shared).map(|_| "..".as_ref());
    let text: PathBuf = up.chain(target.iter().skip(shared)).collect();
    if text.as_os_str().is_empty() { ".".into() } else { text }
}

fn link_leaves(path: &str) -> UnpackError {
    Invalid(format!("the link {path:?} points outside the dataset; pack the file itself (`tar --dereference`)"))
}

/// A later entry replaces an earlier one of the same name.
fn replacing<T>(place: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match create() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => fs::remove_file(place).and_then(|()| create()),
        created => created,
    }
}

/// Tells the archive's faults from the disk's.
pub fn blame(path: &str, error: io::Error) -> UnpackError {
    match error.kind() {
        ErrorKind::AlreadyExists | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
            Invalid(format!("the archive has {path:?} both as a folder and as a file or link; rename one"))
        }
        ErrorKind::InvalidFilename => Invalid(format!("the name {path:?} is too long for a file; shorten it")),
        _ => error.into(),
    }
}

/// The folder that holds the dataset, if that is not the root: the first of a chain of lone folders that has an
/// expected name in it, or else the one outermost folder.
fn wrapper(root: &Path, expected_names: &[String]) -> io::Result<Option<PathBuf>> {
    let is_exact = |name: &str| expected_names.iter().any(|expected| expected == name);
    let is_expected = |name: &str| {
        is_exact(name)
            || expected_names
                .iter()
                .filter_map(|expected| expected.strip_suffix('*'))
                .any(|start| name.starts_with(start))
    };
    let mut inner = PathBuf::new();
    loop {
        let entries = children(&root.join(&inner))?;
        if let [(name, true)] = &entries[..] {
            // `images_2024/images_train/` is wrapped, though both names fit `images*`.
            let holds_layout = || {
                Ok::<_, io::Error>(
                    children(&root.join(&inner).join(name))?.iter().any(|(name, is_dir)| *is_dir && is_expected(name)),
                )
            };
            if !is_expected(name) || (!is_exact(name) && holds_layout()?) {
                inner.push(name);
                continue;
            }
        }
        let outermost = inner.iter().next().map(PathBuf::from);
        let found_layout = entries.iter().any(|(name, _)| is_expected(name));
        return Ok(outermost.map(|outermost| if found_layout { inner } else { outermost }));
    }
}

/// Each entry's name, and whether it is a real folder.
fn children(folder: &Path) -> io::Result<Vec<(String, bool)>> {
    let describe =
        |entry: fs::DirEntry| Ok((entry.file_name().to_string_lossy().into_owned(), entry.file_type()?.is_dir()));
    fs::read_dir(folder)?.map(|entry| describe(entry?)).collect()
}

fn unwrap(root: &Path, wrapper: &Path) -> io::Result<()> {
    // Out of the way first: the wrapper may hold something of its own name.
    let aside = root.join(uuid::Uuid::new_v4().to_string());
    fs::rename(root.join(wrapper), &aside)?;
    for emptied in wrapper.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
        fs::remove_dir(root.join(emptied))?;
    }
    for (name, _) in children(&aside)? {
        fs::rename(aside.join(&name), root.join(&name))?;
    }
    fs::remove_dir(aside)
}

/// Trainers read this file line by line, and take a byte-order mark or a blank line for part of a class's name.
pub fn tidy_class_list(path: &Path) -> Result<(), UnpackError> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() && metadata.len() <= MAX_CLASS_LIST_BYTES => {}
        _ => return Ok(()),
    }
    let text =
        text::decode(&fs::read(path)?).map_err(|fault| Invalid(format!("{CLASS_LIST} cannot be read: {fault}")))?;
    let tidy: String =
        text.lines().map(str::trim).filter(|line| !line.is_empty()).flat_map(|line| [line, "\n"]).collect();
    fs::remove_file(path)?;
    Ok(fs::write(path, tidy)?)
}

//! What `taod upload` sends: an archive as it is, or a folder as a tar.
//!
//! The tar is never stored. It is the same bytes each time it is made, which is what lets an upload resume.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

pub struct LocalFile {
    pub path: PathBuf,
    /// What it is called at the other end.
    pub name: PathBuf,
    pub size: u64,
    is_executable: bool,
}

/// The file at `path`, or those below it in order of name. Links are followed.
pub fn files_in(path: &Path, name: &Path, is_skipped: fn(&str) -> bool) -> Result<Vec<LocalFile>> {
    let mut files = Vec::new();
    // Each with the folders above it, by which a link that leads back up is known.
    let mut pending = vec![(path.to_owned(), name.to_owned(), Vec::new())];
    while let Some((path, name, mut above)) = pending.pop() {
        let unreadable = || format!("cannot read {}", path.display());
        let metadata = fs::metadata(&path).with_context(unreadable)?;
        if metadata.is_dir() {
            if above.contains(&(metadata.dev(), metadata.ino())) {
                bail!("{} is a link to a folder above it; remove it", path.display());
            }
            above.push((metadata.dev(), metadata.ino()));
            for entry in fs::read_dir(&path).with_context(unreadable)? {
                let child = entry.with_context(unreadable)?.file_name();
                if !is_skipped(&child.to_string_lossy()) {
                    pending.push((path.join(&child), name.join(&child), above.clone()));
                }
            }
        } else if metadata.is_file() {
            let is_executable = metadata.permissions().mode() & 0o100 != 0;
            files.push(LocalFile { path, name, size: metadata.len(), is_executable });
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

pub struct Source {
    files: Vec<LocalFile>,
    is_folder: bool,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        // The server takes a wrapping folder off again, unless its name is part of the layout, as `images_train` is.
        let files = files_in(path, Path::new(&own_name(path)), |name| name == ".git")?;
        if files.is_empty() {
            bail!("{} holds no files; give a folder with data, or a zip or tar archive", path.display());
        }
        Ok(Self { files, is_folder: path.is_dir() })
    }

    /// As [`Self::open`], but a file that is no archive goes into one, and what taod itself has made stays out.
    pub fn of_images(path: &Path) -> Result<Self> {
        let name = own_name(path);
        let files = files_in(path, Path::new(&name), |name| matches!(name, ".git" | "taod-data" | "taod-results"))?;
        if files.is_empty() {
            bail!("{} holds no files; give a folder with images, or a zip or tar archive", path.display());
        }
        Ok(Self { files, is_folder: path.is_dir() || !crate::sys::names::names_an_archive(&name) })
    }

    /// Without a tar's headers.
    pub fn rough_size(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    pub fn write_from(&self, offset: u64, out: &mut dyn Write) -> Result<()> {
        if let (false, [archive]) = (self.is_folder, &self.files[..]) {
            let copied = File::open(&archive.path).and_then(|mut file| {
                file.seek(SeekFrom::Start(offset))?;
                io::copy(&mut file, out)
            });
            return copied.map(drop).with_context(|| format!("cannot read {}", archive.path.display()));
        }
        let mut tar = tar::Builder::new(Skip { left: offset, out });
        for file in &self.files {
            let mut header = tar::Header::new_gnu();
            header.set_size(file.size);
            header.set_mode(if file.is_executable { 0o755 } else { 0o644 });
            let added = File::open(&file.path).and_then(|content| {
                let mut content = content.take(file.size);
                tar.append_data(&mut header, &file.name, &mut content)?;
                if content.limit() == 0 { Ok(()) } else { Err(io::Error::other("it has shrunk")) }
            });
            added.with_context(|| format!("cannot read {}", file.path.display()))?;
        }
        Ok(tar.finish()?)
    }
}

/// Also of `.` and `..`.
pub fn own_name(path: &Path) -> String {
    let name =
        path.file_name().map(ToOwned::to_owned).or_else(|| Some(path.canonicalize().ok()?.file_name()?.to_owned()));
    name.map_or("data".to_owned(), |name| name.to_string_lossy().into_owned())
}

struct Skip<'a> {
    left: u64,
    out: &'a mut dyn Write,
}

impl Write for Skip<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let skipped = self.left.min(bytes.len() as u64);
        self.left -= skipped;
        self.out.write_all(&bytes[skipped as usize..])?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

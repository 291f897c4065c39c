//! Which of the user's folders each file of a dataset last came from.
//!
//! The table is a file of 16-byte rows: a hash of the file's path, and one of the folder's name. So an upload holds 8
//! bytes for each file, however long the names are. A file with no row came from no known folder.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use sha2::{Digest, Sha256};

use crate::sys::files::if_present;

type Hash = [u8; 8];

fn hash(bytes: &[u8]) -> Hash {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|at| digest[at])
}

/// One upload's view of the table.
pub struct Origins<'a> {
    table: &'a Path,
    origin: Option<Hash>,
    /// The files that came from this upload's folder before, sorted.
    own: Vec<Hash>,
    brought: Vec<Hash>,
}

impl<'a> Origins<'a> {
    pub fn read(table: &'a Path, origin: Option<&str>) -> io::Result<Self> {
        let (origin, mut own) = (origin.map(|origin| hash(origin.as_bytes())), Vec::new());
        each_row(table, &mut |[file, folder]| {
            own.extend((origin == Some(folder)).then_some(file));
            Ok(())
        })?;
        own.sort_unstable();
        Ok(Self { table, origin, own, brought: Vec::new() })
    }

    /// Notes that the upload has this file, and says whether it came from the same folder last time.
    pub fn bring(&mut self, path: &Path) -> bool {
        let file = hash(path.as_os_str().as_bytes());
        self.brought.push(file);
        self.own.binary_search(&file).is_ok()
    }

    /// Writes the table as it will be after the upload, durably, to another file.
    pub fn write_next(mut self, next: &Path) -> io::Result<()> {
        self.brought.sort_unstable();
        let mut out = BufWriter::new(File::create(next)?);
        each_row(self.table, &mut |row| match self.brought.binary_search(&row[0]) {
            Ok(_) => Ok(()),
            Err(_) => out.write_all(row.as_flattened()),
        })?;
        if let Some(origin) = self.origin {
            self.brought.iter().try_for_each(|file| out.write_all([*file, origin].as_flattened()))?;
        }
        out.into_inner()?.sync_all()
    }
}

fn each_row(table: &Path, visit: &mut dyn FnMut([Hash; 2]) -> io::Result<()>) -> io::Result<()> {
    let Some(mut rows) = if_present(File::open(table))?.map(BufReader::new) else { return Ok(()) };
    while !rows.fill_buf()?.is_empty() {
        let mut row = [Hash::default(); 2];
        rows.read_exact(row.as_flattened_mut())?;
        visit(row)?;
    }
    Ok(())
}

//! Making one dataset of a bucket folder's files, in which archives stand for folders, as TAO's notebooks have it.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use super::{
    Limits, UnpackError, check_merge, merge,
    staging::{CLASS_LIST, blame, is_litter, tidy_class_list},
    unpack,
};
use crate::sys::names::check_relative_name;

/// A downloaded file, and the name that it has in the dataset.
pub struct Piece {
    pub name: String,
    pub file: PathBuf,
}

/// The name without its ending, if that is an archive's.
pub fn stem(name: &str) -> Option<&str> {
    let lower = name.to_ascii_lowercase();
    let endings = [".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip"];
    let stem = endings.iter().find_map(|ending| lower.strip_suffix(ending)).map(|stem| &name[..stem.len()]);
    stem.filter(|stem| check_relative_name(stem).is_ok())
}

/// Moves the pieces durably into `tree`, which is new. With `limits`, `a/b.tar.gz` becomes the folder `a/b`, unless
/// it lies at the top and holds some of `expected_names`, in which case it is unpacked there.
pub fn assemble(
    pieces: &[Piece],
    tree: &Path,
    limits: Option<Limits>,
    expected_names: &[String],
) -> Result<(), UnpackError> {
    fs::create_dir_all(tree)?;
    let handle = File::open(tree)?;
    let mut archives = Vec::new();
    // Plain files come first, while there is no link that one could be written through.
    for piece in pieces.iter().filter(|piece| !piece.name.split('/').any(is_litter)) {
        check_relative_name(&piece.name).map_err(UnpackError::Invalid)?;
        let place = tree.join(&piece.name);
        fs::create_dir_all(place.parent().unwrap_or(tree)).map_err(|error| blame(&piece.name, error))?;
        match stem(&piece.name).filter(|_| limits.is_some()) {
            Some(stem) => archives.push((piece, stem)),
            None => fs::rename(&piece.file, place).map_err(|error| blame(&piece.name, error))?,
        }
    }
    if let Some(mut limits) = limits {
        for (piece, stem) in archives {
            add_archive(&piece.file, stem, tree, &mut limits, expected_names).map_err(|error| match error {
                UnpackError::Io(_) => error,
                _ => UnpackError::Invalid(format!("{}: {error}", piece.name)),
            })?;
        }
        tidy_class_list(&tree.join(CLASS_LIST))?;
    }
    Ok(rustix::fs::syncfs(handle).map_err(std::io::Error::from)?)
}

fn add_archive(
    archive: &Path,
    stem: &str,
    tree: &Path,
    limits: &mut Limits,
    expected_names: &[String],
) -> Result<(), UnpackError> {
    let (parent, folder) = stem.rsplit_once('/').unwrap_or(("", stem));
    let mut kept = vec![folder.to_owned()];
    // `images_train` and `images_val` must stay apart even if each archive calls its folder `images`.
    if parent.is_empty() && !expected_names.contains(&kept[0]) {
        kept.extend_from_slice(expected_names);
    }
    let (unpacked, placed) = (tree.with_extension("unpacked"), tree.with_extension("placed"));
    let used = unpack(File::open(archive)?, &unpacked, limits, &kept)?;
    limits.max_bytes = limits.max_bytes.saturating_sub(used.bytes);
    limits.max_entries = limits.max_entries.saturating_sub(used.files);
    let holds_kept = kept.iter().any(|name| unpacked.join(name).symlink_metadata().is_ok());
    // Merged from the top, so that the check sees any link that an earlier archive left on the way down.
    let place: PathBuf = placed.join(if holds_kept { parent } else { stem }).components().collect();
    fs::create_dir_all(&place)?;
    fs::remove_dir(&place)?;
    fs::rename(unpacked, place)?;
    check_merge(&placed, tree)?;
    Ok(merge(&placed, tree)?)
}

//! Making one dataset of a bucket folder's files, in which archives stand for folders, as TAO's notebooks have it.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use super::{
    Rules, UnpackError,
    merge::{Merge, merge},
    staging::{blame, is_litter},
    unpack,
};
use crate::sys::names::{archive_stem, check_relative_name};

/// A downloaded file, and the name that it has in the dataset.
pub struct Piece {
    pub name: String,
    pub file: PathBuf,
}

/// Moves the pieces durably into `tree`, which is new. With `rules`, `a/b.tar.gz` becomes the folder `a/b`, unless
/// it lies at the top and holds some of their kept names, in which case it is unpacked there.
pub fn assemble(pieces: &[Piece], tree: &Path, rules: Option<Rules>) -> Result<(), UnpackError> {
    fs::create_dir_all(tree)?;
    let handle = File::open(tree)?;
    let mut archives = Vec::new();
    // Plain files come first, while there is no link that one could be written through.
    for piece in pieces.iter().filter(|piece| !piece.name.split('/').any(is_litter)) {
        check_relative_name(&piece.name).map_err(UnpackError::Invalid)?;
        let place = tree.join(&piece.name);
        fs::create_dir_all(place.parent().unwrap_or(tree)).map_err(|error| blame(&piece.name, error))?;
        match archive_stem(&piece.name).filter(|_| rules.is_some()) {
            Some(stem) => archives.push((piece, stem)),
            None => fs::rename(&piece.file, place).map_err(|error| blame(&piece.name, error))?,
        }
    }
    if let Some(mut rules) = rules {
        for (piece, stem) in archives {
            add_archive(&piece.file, stem, tree, &mut rules).map_err(|error| match error {
                UnpackError::Io(_) => error,
                _ => UnpackError::Invalid(format!("{}: {error}", piece.name)),
            })?;
        }
    }
    Ok(rustix::fs::syncfs(handle).map_err(std::io::Error::from)?)
}

fn add_archive(archive: &Path, stem: &str, tree: &Path, rules: &mut Rules) -> Result<(), UnpackError> {
    let (parent, folder) = stem.rsplit_once('/').unwrap_or(("", stem));
    let mut kept = vec![folder.to_owned()];
    // `images_train` and `images_val` must stay apart even if each archive calls its folder `images`.
    if parent.is_empty() && !rules.kept.contains(&kept[0]) {
        kept.extend_from_slice(&rules.kept);
    }
    let (unpacked, placed) = (tree.with_extension("unpacked"), tree.with_extension("placed"));
    let used = unpack(File::open(archive)?, &unpacked, &Rules { kept: kept.clone(), ..rules.clone() })?;
    let limits = &mut rules.limits;
    limits.max_bytes = limits.max_bytes.saturating_sub(used.bytes);
    limits.max_entries = limits.max_entries.saturating_sub(used.entries);
    let holds_kept = kept.iter().any(|name| unpacked.join(name).symlink_metadata().is_ok());
    // Merged from the top, so that the check sees any link that an earlier archive left on the way down.
    let place: PathBuf = placed.join(if holds_kept { parent } else { stem }).components().collect();
    fs::create_dir_all(&place)?;
    fs::remove_dir(&place)?;
    fs::rename(unpacked, place)?;
    let changes = Merge { staged: &placed, target: tree, synced: None }.check(&mut |_| Ok(false))?;
    if changes.refused.count > 0 {
        return Err(UnpackError::Invalid(format!(
            "it would replace files that came from other objects: {}; move it into a folder of its own",
            changes.refused
        )));
    }
    Ok(merge(&placed, tree)?)
}

//! What a user may ask of an upload, and an upload that has been unpacked to match.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    Rules,
    UnpackError::{self, Conflict, Invalid},
    merge::{Changes, Merge, merge, removal},
    names::Encoding,
    unpack,
};
use crate::sys::{
    draft::sync_parent,
    files::holds_files,
    names::{MAX_NAME_BYTES, check_relative_name},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UploadOptions {
    /// The folder that takes the files, in place of the top.
    pub into: Option<String>,
    pub replace: bool,
    /// Replaces, and removes what the upload lacks.
    pub sync: bool,
    pub encoding: Option<String>,
    /// The folder that the files come from, if the client knows more of it than the archive's wrapper says.
    pub from: Option<String>,
}

impl UploadOptions {
    pub fn replacing() -> Self {
        Self { replace: true, ..Self::default() }
    }

    /// Before any bytes are taken.
    pub fn check(&self) -> Result<(), UnpackError> {
        if let Some(into) =
            self.folder().filter(|into| into.len() > MAX_NAME_BYTES || check_relative_name(into).is_err())
        {
            let why = "must be a relative folder of at most 255 bytes, such as `val` or `extra/images`";
            return Err(Invalid(format!("`into` {why}, not {into:?}")));
        }
        self.encoding().map(drop)
    }

    /// A shell completes a folder's name with a slash.
    pub fn folder(&self) -> Option<&str> {
        self.into.as_deref().map(|into| into.trim_end_matches('/'))
    }

    fn encoding(&self) -> Result<Option<Encoding>, UnpackError> {
        Encoding::named(self.encoding.as_deref())
    }
}

/// An upload's files, on disk and laid out as they will be in their destination.
pub struct Staged {
    /// Holds [`Self::FILES`].
    pub(super) dir: PathBuf,
    /// The user's folder that they came from, if that is known.
    pub(super) origin: Option<String>,
    pub(super) synced: Option<PathBuf>,
    may_replace: bool,
}

impl Staged {
    pub(super) const FILES: &str = "files";

    /// Unpacks into `dir`, which is new. The caller removes it.
    pub fn archive(archive: File, dir: &Path, mut rules: Rules, options: &UploadOptions) -> Result<Self, UnpackError> {
        let (mut staged, place) = Self::new(dir, options)?;
        rules.encoding = options.encoding()?;
        // The names of the dataset's top mean nothing further down.
        if options.into.is_some() {
            rules.kept.clear();
        }
        let unpacked = unpack(archive, &place, &rules)?;
        if options.sync && removal(&place, Path::new(""))?.removed.count == 0 {
            return Err(Invalid("the archive holds no files, so `sync` would delete everything".to_owned()));
        }
        // An upload of `images_train` alone says nothing of `images_val`.
        if let (Some(synced), Some(folder)) = (&mut staged.synced, unpacked.kept_folder) {
            synced.push(folder);
        }
        staged.origin = options.from.clone().or(unpacked.wrapper);
        Ok(staged)
    }

    /// As [`Self::archive`], for one file, which is moved.
    pub fn file(file: &Path, name: &str, dir: &Path, options: &UploadOptions) -> Result<Self, UnpackError> {
        let (staged, place) = Self::new(dir, options)?;
        fs::create_dir_all(&place)?;
        File::open(file)?.sync_all()?;
        fs::rename(file, place.join(name))?;
        for folder in place.ancestors().take_while(|folder| *folder != dir) {
            File::open(folder)?.sync_all()?;
        }
        Ok(staged)
    }

    /// Also gives the folder for the files.
    fn new(dir: &Path, options: &UploadOptions) -> Result<(Self, PathBuf), UnpackError> {
        options.check()?;
        let mut place = dir.join(Self::FILES);
        place.extend(options.folder());
        let synced = options.sync.then(|| options.folder().unwrap_or_default().into());
        Ok((Self { dir: dir.to_owned(), origin: None, synced, may_replace: options.replace || options.sync }, place))
    }

    /// `is_own` is called for each file, and says whether the one in its place came from the same folder.
    pub(super) fn check(
        &self,
        target: &Path,
        is_own: &mut dyn FnMut(&Path) -> io::Result<bool>,
    ) -> Result<Changes, UnpackError> {
        let merge = Merge { staged: &self.dir.join(Self::FILES), target, synced: self.synced.as_deref() };
        let changes = merge.check(&mut |path| Ok(is_own(path)? || self.may_replace))?;
        if changes.refused.count == 0 {
            return Ok(changes);
        }
        Err(Conflict(format!(
            "the upload would replace files with other bytes: {}. Nothing was changed. To keep both, give it a folder \
             of its own with `--into FOLDER` (`?into=FOLDER`); to replace them, add `--replace` (`?replace=true`)",
            changes.refused
        )))
    }

    /// For a folder that keeps no records. A first delivery appears whole or not at all.
    pub fn move_to(self, target: &Path) -> Result<Changes, UnpackError> {
        let (changes, files) = (self.check(target, &mut |_| Ok(false))?, self.dir.join(Self::FILES));
        if holds_files(target) {
            Merge { staged: &files, target, synced: self.synced.as_deref() }.prune()?;
            merge(&files, target)?;
        } else {
            fs::create_dir_all(target.parent().unwrap_or(target))?;
            fs::rename(files, target)?;
            sync_parent(target)?;
        }
        Ok(changes)
    }
}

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
    merge::{Changes, Merge, is_folder, merge, removal},
    names::Encoding,
    unpack,
};
use crate::sys::{
    draft::sync_parent,
    files::holds_files,
    names::{MAX_NAME_BYTES, check_relative_name, names_an_archive},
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
    /// The folder or archive that the files come from, if the client knows more than the archive's wrapper says.
    pub from: Option<String>,
    /// TAO's notebooks split a tar, and leave the last part without its end.
    pub may_lack_end: bool,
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
    /// Where the wrapping folder would lie if it had been kept.
    stripped: Option<PathBuf>,
}

impl Staged {
    pub const FILES: &str = "files";

    /// Unpacks into `dir`, which is new. The caller removes it.
    pub fn archive(archive: File, dir: &Path, mut rules: Rules, options: &UploadOptions) -> Result<Self, UnpackError> {
        let (mut staged, place) = Self::new(dir, options)?;
        rules.encoding = options.encoding()?;
        (rules.may_repeat, rules.may_lack_end) = (staged.may_replace, options.may_lack_end);
        // The names of the dataset's top mean nothing further down.
        let top_names = if options.into.is_some() { std::mem::take(&mut rules.kept) } else { Vec::new() };
        let is_layout_folder = rules.is_layout_folder;
        if options.into.is_some() {
            rules.is_layout_folder = |_| false;
        }
        let mut unpacked = unpack(archive, &place, &rules)?;
        staged.origin = origin(options.from.as_deref(), unpacked.wrapper.as_deref());
        if rules.class_parents.iter().any(|parent| Some(&**parent) == options.folder()) && !has_folders(&place)? {
            // A folder of images is a class there, and its name is their label.
            if let Some(class) = unpacked.wrapper.take_if(|name| !top_names.contains(name) && !is_layout_folder(name)) {
                wrap(&place, &class)?;
                unpacked.kept_folder = Some(class);
            }
        }
        if options.sync && unpacked.is_incremental {
            let why =
                "an incremental tar leaves out what has not changed, and `sync` would delete that; send a plain one";
            return Err(Invalid(why.to_owned()));
        }
        if options.sync && removal(&place, Path::new(""))?.removed.count == 0 {
            return Err(Invalid("the archive holds no files, so `sync` would delete everything".to_owned()));
        }
        // An upload of `images_train` alone says nothing of `images_val`.
        if let (Some(synced), Some(folder)) = (&mut staged.synced, unpacked.kept_folder) {
            synced.push(folder);
        }
        staged.stripped = unpacked.wrapper.map(|name| Path::new(options.folder().unwrap_or_default()).join(name));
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

    /// Of flushed files that the caller has put in [`Self::FILES`] of `dir`.
    pub fn laid_out(dir: &Path) -> Result<Self, UnpackError> {
        let (staged, place) = Self::new(dir, &UploadOptions::replacing())?;
        let mut folders = vec![place];
        while let Some(folder) = folders.pop() {
            File::open(&folder)?.sync_all()?;
            folders.extend(fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()));
        }
        Ok(staged)
    }

    /// Also gives the folder for the files.
    fn new(dir: &Path, options: &UploadOptions) -> Result<(Self, PathBuf), UnpackError> {
        options.check()?;
        let mut place = dir.join(Self::FILES);
        place.extend(options.folder());
        let synced = options.sync.then(|| options.folder().unwrap_or_default().into());
        let may_replace = options.replace || options.sync;
        Ok((Self { dir: dir.to_owned(), origin: None, synced, may_replace, stripped: None }, place))
    }

    /// `is_own` is called for each file, and says whether the one in its place came from the same folder.
    pub(super) fn check(
        &self,
        target: &Path,
        is_own: &mut dyn FnMut(&Path) -> io::Result<bool>,
    ) -> Result<Changes, UnpackError> {
        let merge = Merge { staged: &self.dir.join(Self::FILES), target, synced: self.synced.as_deref() };
        if let Some(folder) = self.stripped.as_ref().filter(|_| self.synced.is_some())
            && is_folder(&target.join(folder))?
            && !is_folder(&merge.staged.join(folder))?
        {
            let folder = folder.display();
            return Err(Conflict(format!(
                "the upload holds only `{folder}`, which is also a folder that is there already. Nothing was changed. \
                 To sync that folder alone, add `--into {folder}` (`?into=`); to sync everything, wrap it in another"
            )));
        }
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

/// An archive's path tells two folders of one name apart. It is no folder itself, since scripts use one name again.
fn origin(from: Option<&str>, wrapper: Option<&str>) -> Option<String> {
    match from {
        Some(archive) if names_an_archive(archive) => wrapper.map(|wrapper| format!("{archive}/{wrapper}")),
        from => from.or(wrapper).map(str::to_owned),
    }
}

fn has_folders(dir: &Path) -> io::Result<bool> {
    fs::read_dir(dir)?.try_fold(false, |found, entry| Ok(found || entry?.file_type()?.is_dir()))
}

/// Moves all that `dir` holds into a new folder of it, durably.
fn wrap(dir: &Path, name: &str) -> io::Result<()> {
    let aside = dir.with_extension("wrapped");
    fs::rename(dir, &aside)?;
    fs::create_dir(dir)?;
    fs::rename(aside, dir.join(name))?;
    File::open(dir)?.sync_all()?;
    sync_parent(dir)
}

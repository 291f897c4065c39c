//! Pretrained weights on disk, and the catalogue's models that stand for them.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use uuid::Uuid;

use super::{Engine, Error, Result, checkpoints};
use crate::{
    catalog::{Pretrained, Weights},
    domain::{
        about::About,
        cause,
        failure::Finding,
        ids::{ModelId, UserId},
        model::{BuiltIn, Model},
        time::Timestamp,
    },
    storage::archive::{Changes, Staged, UploadOptions},
    sys::{files::FileLock, names::archive_stem},
};

fn as_model(release: &str, listed: Pretrained) -> Model {
    let Pretrained { id, name, network, ngc_path, version, variant, is_backbone } = listed;
    Model {
        id: ModelId(id),
        about: About {
            description: format!("{name}, {version}"),
            name,
            public: true,
            read_only: true,
            ..About::default()
        },
        built_in: Some(BuiltIn { ngc_path, version, variant, is_backbone }),
        ..Model::new(UserId(Uuid::nil()), network, release.to_owned(), Timestamp(0))
    }
}

impl Engine {
    /// The catalogue's pretrained models, which every user sees and nobody owns.
    pub fn built_in_models(&self, release: &str) -> Vec<Model> {
        self.catalog.pretrained(release).into_iter().map(|listed| as_model(release, listed)).collect()
    }

    /// Several releases may list one model. This takes `preferred`'s entry, or else the newest.
    pub fn built_in_model(&self, id: ModelId, preferred: Option<&str>) -> Option<Model> {
        // Stored models have random ids, so the lists need not be read for them.
        if id.0.get_version() != Some(uuid::Version::Sha1) {
            return None;
        }
        let mut releases = preferred.map(str::to_owned).into_iter().chain(self.catalog.releases_by_preference());
        releases.find_map(|release| {
            let listed = self.catalog.pretrained(&release).into_iter().find(|listed| listed.id == id.0)?;
            Some(as_model(&release, listed))
        })
    }

    /// A model's weights as they are on disk. In a dry run they may be yet to come. Blocks.
    pub fn weights(&self, id: ModelId, release: &str, dry_run: bool) -> std::result::Result<Weights, Finding> {
        let failed = |why: String| Finding::new(cause::WEIGHTS_FETCH, format!("pretrained model {id}: {why}"));
        let built_in = self.built_in_model(id, Some(release)).and_then(|model| model.built_in);
        let mut files =
            checkpoints::all(self.weights_dir(id, built_in.as_ref())).map_err(|error| failed(error.to_string()))?;
        let variant = built_in.as_ref().and_then(|built_in| built_in.variant.as_deref());
        if let Some(variant) = variant {
            let has = |name: &str, word| name.split(|c: char| !c.is_ascii_alphanumeric()).any(|part| part == word);
            files.names.retain(|name| variant.split(',').all(|word| has(name, word)));
        }
        if files.names.is_empty() && !dry_run {
            let named = variant.map(|variant| format!(" with `{variant}` in its name")).unwrap_or_default();
            return Err(failed(format!("{} holds no file{named}", files.dir.display())));
        }
        Ok(Weights { files, is_backbone: built_in.is_some_and(|built_in| built_in.is_backbone) })
    }

    pub fn weights_dir(&self, id: ModelId, built_in: Option<&BuiltIn>) -> PathBuf {
        built_in.map_or_else(
            || self.layout.uploaded_weights(id),
            |built_in| self.layout.fetched_weights(&built_in.ngc_path),
        )
    }

    pub fn weights_scratch(&self) -> io::Result<PathBuf> {
        let dir = self.layout.cache().join("arriving-weights");
        fs::create_dir_all(&dir).map(|()| dir)
    }

    /// [`Self::add_weights`], for what the server itself has copied. Blocks.
    pub fn place_weights(&self, received: &Path, name: &str, dir: &Path) -> Result<()> {
        self.stage_weights(received, name, &UploadOptions::replacing())?.move_to(dir)?;
        Ok(())
    }

    /// Moves a received file, or what it holds, into `dir`. A first delivery appears whole or not at all. Blocks.
    pub fn add_weights(&self, received: &Path, name: &str, dir: &Path, options: &UploadOptions) -> Result<Changes> {
        let staged = self.stage_weights(received, name, options)?;
        let _no_backup = self.layout.keep_backups_out()?;
        // Or two uploads could each find that they replace nothing.
        let _lock = FileLock::take(&self.weights_scratch()?.join("lock"))?;
        Ok(staged.move_to(dir)?)
    }

    fn stage_weights(&self, received: &Path, name: &str, options: &UploadOptions) -> Result<Staged> {
        let (file, staging) = (File::open(received)?, received.with_file_name("staging"));
        if file.metadata()?.len() == 0 {
            return Err(Error::Invalid(format!("`{name}` is empty")));
        }
        // Told by name, since a PyTorch checkpoint is itself a zip.
        Ok(if archive_stem(name).is_some() && !name.ends_with(".pth.tar") {
            Staged::archive(file, &staging, self.unpack_rules(None), options)?
        } else {
            Staged::file(received, name, &staging, options)?
        })
    }
}

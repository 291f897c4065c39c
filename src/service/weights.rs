//! Pretrained models: the catalogue's, and users' own with uploaded weights.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use uuid::Uuid;

use super::{Error, Result, Service, launch::files_in, require_admin, require_owner};
use crate::{
    catalog::{Pretrained, Weights},
    domain::{
        about::About,
        failure::Finding,
        ids::{ModelId, UserId},
        job::ActionTask,
        model::{BuiltIn, Model},
        time::Timestamp,
        user::Caller,
    },
    storage::archive,
    store::Session,
    sys::{files::holds_files, names::check_relative_name},
};

/// Told by name, since a PyTorch checkpoint is itself a zip.
const ARCHIVES: [&str; 4] = [".zip", ".tar", ".tar.gz", ".tgz"];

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

impl Service {
    /// The catalogue's pretrained models, which every user sees and nobody owns.
    pub fn built_in_models(&self, release: &str) -> Vec<Model> {
        self.catalog.pretrained(release).into_iter().map(|listed| as_model(release, listed)).collect()
    }

    /// Several releases may list one model. This takes `preferred`'s entry, or else the newest.
    pub(super) fn built_in_model(&self, id: ModelId, preferred: Option<&str>) -> Option<Model> {
        // Stored models have random ids, so the lists need not be read for them.
        if id.0.get_version() != Some(uuid::Version::Sha1) {
            return None;
        }
        let mut releases = preferred.map(str::to_owned).into_iter().chain(self.releases_newest_first());
        releases.find_map(|release| {
            let listed = self.catalog.pretrained(&release).into_iter().find(|listed| listed.id == id.0)?;
            Some(as_model(&release, listed))
        })
    }

    pub(super) async fn check_pretrained(&self, session: &mut Session, caller: &Caller, model: &Model) -> Result<()> {
        let network = self.network_of_model(model)?;
        for &id in &model.pretrained {
            let base = match self.built_in_model(id, Some(&model.release)) {
                Some(base) => base,
                None => super::models::visible(caller, id, session.model(id).await?)
                    .map_err(|error| error.in_field("pretrained"))?,
            };
            // Either may be spelt by an alias.
            if !self.network_of_model(&base).is_ok_and(|theirs| theirs.name == network.name) {
                return Err(Error::Invalid(format!(
                    "`pretrained`: model {id} holds weights for {}, not {}",
                    base.network, model.network
                )));
            }
        }
        Ok(())
    }

    /// A user's model may have been deleted or made private since it was chosen.
    pub(super) async fn check_weights(&self, caller: &Caller, task: &ActionTask) -> Result<()> {
        for &id in &task.pretrained {
            let base = self.model(caller, id).await.map_err(|error| error.in_field("pretrained"))?;
            if base.built_in.is_none() && !holds_files(&self.layout.uploaded_weights(id)) {
                return Err(Error::Invalid(format!(
                    "`pretrained`: model {id} has no weights; PUT them to /taod/v1/models/{id}/weights/NAME"
                )));
            }
        }
        Ok(())
    }

    /// A model's weights as they are on disk. In a rehearsal they may be yet to come. Blocks.
    pub(super) fn weights(&self, id: ModelId, release: &str, rehearsal: bool) -> std::result::Result<Weights, Finding> {
        let failed = |why: String| Finding::new("weights-fetch", format!("pretrained model {id}: {why}"));
        let built_in = self.built_in_model(id, Some(release)).and_then(|model| model.built_in);
        let mut files = files_in(self.weights_dir(id, built_in.as_ref())).map_err(|error| failed(error.to_string()))?;
        let variant = built_in.as_ref().and_then(|built_in| built_in.variant.as_deref());
        if let Some(variant) = variant {
            let has = |name: &str, word| name.split(|c: char| !c.is_ascii_alphanumeric()).any(|part| part == word);
            files.names.retain(|name| variant.split(',').all(|word| has(name, word)));
        }
        if files.names.is_empty() && !rehearsal {
            let named = variant.map(|variant| format!(" with `{variant}` in its name")).unwrap_or_default();
            return Err(failed(format!("{} holds no file{named}", files.dir.display())));
        }
        Ok(Weights { files, is_backbone: built_in.is_some_and(|built_in| built_in.is_backbone) })
    }

    fn weights_dir(&self, id: ModelId, built_in: Option<&BuiltIn>) -> PathBuf {
        built_in.map_or_else(
            || self.layout.uploaded_weights(id),
            |built_in| self.layout.fetched_weights(&built_in.ngc_path),
        )
    }

    /// Adds a file, or an archive's files, to a model's weights. For a built-in model that takes the place of the
    /// download. Gives the names of all its files.
    pub async fn upload_weights(
        self: &Arc<Self>,
        caller: &Caller,
        id: ModelId,
        name: String,
        body: BoxStream<'_, Result<Bytes>>,
    ) -> Result<Vec<String>> {
        let model = self.model(caller, id).await?;
        match model.built_in {
            Some(_) => require_admin(caller, "supply a built-in model's weights")?,
            None => require_owner(caller, model.owner, "model")?,
        }
        if !caller.user.is_trusted() {
            return Err(Error::Forbidden(
                "only trusted users may upload weights, since loading them can run code".to_owned(),
            ));
        }
        check_relative_name(&name).map_err(Error::Invalid)?;
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
            let message =
                format!("the name {name:?} goes on a trainer's command line; use letters, digits, `_`, `.` and `-`");
            return Err(Error::Invalid(message));
        }
        let scratch = tempfile::tempdir_in(self.weights_scratch()?)?;
        let received = scratch.path().join("received");
        self.receive(body, &received).await?;
        let dir = self.weights_dir(id, model.built_in.as_ref());
        self.blocking(move |service| {
            service.place_weights(&received, &name, &dir)?;
            drop(scratch);
            Ok(files_in(dir)?.names)
        })
        .await
    }

    pub(super) fn weights_scratch(&self) -> io::Result<PathBuf> {
        let dir = self.layout.cache().join("arriving-weights");
        fs::create_dir_all(&dir).map(|()| dir)
    }

    /// Moves a received file, or what it holds, into `dir`. A first delivery appears whole or not at all. Blocks.
    pub(super) fn place_weights(&self, received: &Path, name: &str, dir: &Path) -> Result<()> {
        let staging = received.with_file_name("staging");
        let file = File::open(received)?;
        if file.metadata()?.len() == 0 {
            return Err(Error::Invalid(format!("`{name}` is empty")));
        }
        if ARCHIVES.iter().any(|ending| name.ends_with(ending)) && !name.ends_with(".pth.tar") {
            let limits = &self.config.limits;
            let limits =
                archive::Limits { max_bytes: limits.max_unpacked_bytes, max_entries: limits.max_archive_entries };
            archive::unpack(file, &staging, &limits, &[])?;
        } else {
            file.sync_all()?;
            fs::create_dir(&staging)?;
            fs::rename(received, staging.join(name))?;
            File::open(&staging)?.sync_all()?;
        }
        if holds_files(dir) {
            archive::check_merge(&staging, dir)?;
            return Ok(archive::merge(&staging, dir)?);
        }
        let parent = dir.parent().unwrap_or(dir);
        fs::create_dir_all(parent)?;
        fs::rename(staging, dir)?;
        Ok(File::open(parent)?.sync_all()?)
    }
}

//! Pretrained models: the catalogue's, and users' own with uploaded weights.

use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::{
    Error, Result, Weights, models,
    rules::{require_admin, require_owner},
};
use crate::{
    domain::{ids::ModelId, job::ActionTask, model::Model},
    engine::launch::files_in,
    store::Session,
    sys::{files::holds_files, names::check_relative_name},
};

impl Weights<'_> {
    pub(super) async fn check_pretrained(&self, session: &mut Session, model: &Model) -> Result<()> {
        let network = self.engine.network_of_model(model)?;
        for &id in &model.pretrained {
            let base = match self.engine.built_in_model(id, Some(&model.release)) {
                Some(base) => base,
                None => models::visible(self.caller, id, session.model(id).await?)
                    .map_err(|error| error.in_field("pretrained"))?,
            };
            // Either may be spelt by an alias.
            if !self.engine.network_of_model(&base).is_ok_and(|theirs| theirs.name == network.name) {
                return Err(Error::Invalid(format!(
                    "`pretrained`: model {id} holds weights for {}, not {}",
                    base.network, model.network
                )));
            }
        }
        Ok(())
    }

    /// A user's model may have been deleted or made private since it was chosen.
    pub(super) async fn check_weights(&self, task: &ActionTask) -> Result<()> {
        for &id in &task.pretrained {
            let base = self.access.models().get(id).await.map_err(|error| error.in_field("pretrained"))?;
            if base.built_in.is_none() && !holds_files(&self.engine.layout.uploaded_weights(id)) {
                return Err(Error::Invalid(format!(
                    "`pretrained`: model {id} has no weights; PUT them to /taod/v1/models/{id}/weights/NAME"
                )));
            }
        }
        Ok(())
    }

    /// Adds a file, or an archive's files, to a model's weights. For a built-in model that takes the place of the
    /// download. Gives the names of all its files.
    pub async fn upload(&self, id: ModelId, name: String, body: BoxStream<'_, Result<Bytes>>) -> Result<Vec<String>> {
        let model = self.access.models().get(id).await?;
        match model.built_in {
            Some(_) => require_admin(self.caller, "supply a built-in model's weights")?,
            None => require_owner(self.caller, model.owner, "model")?,
        }
        if !self.caller.user.is_trusted() {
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
        let scratch = tempfile::tempdir_in(self.engine.weights_scratch()?)?;
        let received = scratch.path().join("received");
        self.access.uploads().receive(body, &received).await?;
        let dir = self.engine.weights_dir(id, model.built_in.as_ref());
        self.engine
            .blocking(move |engine| {
                engine.place_weights(&received, &name, &dir)?;
                drop(scratch);
                Ok(files_in(dir)?.names)
            })
            .await
    }
}

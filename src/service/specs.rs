//! What can be done to a model or a dataset, and with which parameters.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::{Error, Result, Service, require_owner};
use crate::{
    catalog::Network,
    domain::{
        dataset::{Dataset, PLAIN_FILES},
        ids::DatasetId,
        job::{ActionTask, Subject},
        model::Model,
        user::Caller,
    },
};

/// A job's subject, read from the store.
pub(super) enum Loaded {
    Model(Box<Model>),
    Dataset(Box<Dataset>),
}

impl Service {
    pub fn releases_newest_first(&self) -> Vec<String> {
        self.catalog.releases().iter().rev().map(ToString::to_string).collect()
    }

    /// By default as in the newest release that has it.
    pub fn network(&self, name: &str, release: Option<String>) -> std::result::Result<Arc<Network>, String> {
        let release = release.or_else(|| self.catalog.newest_release_with(name));
        let release = release.or_else(|| self.releases_newest_first().into_iter().next());
        self.catalog.network(&release.unwrap_or_default(), name)
    }

    /// By name: those of one release, or the newest of each.
    pub async fn networks(self: &Arc<Self>, release: Option<String>) -> Result<Vec<Arc<Network>>> {
        self.blocking(move |service| {
            let mut newest = BTreeMap::new();
            for release in release.map_or_else(|| service.releases_newest_first(), |release| vec![release]) {
                for network in service.catalog.networks(&release).map_err(Error::Invalid)? {
                    newest.entry(network.name.clone()).or_insert(network);
                }
            }
            Ok(newest.into_values().collect())
        })
        .await
    }

    pub fn network_of_model(&self, model: &Model) -> Result<Arc<Network>> {
        self.catalog.network(&model.release, &model.network).map_err(Error::Invalid)
    }

    pub fn network_of_dataset(&self, dataset: &Dataset) -> Result<Arc<Network>> {
        if dataset.kind == PLAIN_FILES {
            return Err(Error::Invalid(format!("a dataset of type {PLAIN_FILES} has no actions")));
        }
        self.catalog.dataset_type(&dataset.release, &dataset.kind).map_err(Error::Invalid)
    }

    pub(super) fn network_of_task(&self, task: &ActionTask) -> std::result::Result<Arc<Network>, String> {
        match task.target {
            Some(_) => self.catalog.dataset_type(&task.release, &task.network),
            None => self.catalog.network(&task.release, &task.network),
        }
    }

    pub(super) async fn load(&self, caller: &Caller, subject: Subject) -> Result<Loaded> {
        Ok(match subject {
            Subject::Model(id) => Loaded::Model(Box::new(self.model(caller, id).await?)),
            Subject::Dataset(id) => Loaded::Dataset(Box::new(self.dataset(caller, id).await?)),
        })
    }

    pub(super) async fn load_own(&self, caller: &Caller, subject: Subject) -> Result<Loaded> {
        let loaded = self.load(caller, subject).await?;
        match &loaded {
            Loaded::Model(model) => require_owner(caller, model.owner, "model")?,
            Loaded::Dataset(dataset) => require_owner(caller, dataset.owner, "dataset")?,
        }
        Ok(loaded)
    }

    fn network_of(&self, subject: &Loaded) -> Result<Arc<Network>> {
        match subject {
            Loaded::Model(model) => self.network_of_model(model),
            Loaded::Dataset(dataset) => self.network_of_dataset(dataset),
        }
    }

    /// The actions that the caller may run on a subject.
    pub async fn network_of_subject(&self, caller: &Caller, subject: Subject) -> Result<Arc<Network>> {
        self.network_of(&self.load_own(caller, subject).await?)
    }

    /// The classes of those datasets that the caller can see.
    pub async fn visible_classes(self: &Arc<Self>, caller: &Caller, ids: &[DatasetId]) -> Result<Vec<String>> {
        let mut datasets = Vec::new();
        for id in ids {
            match self.dataset(caller, *id).await {
                Err(Error::NotFound(_)) => {}
                dataset => datasets.push(dataset?),
            }
        }
        self.classes(datasets).await
    }

    /// An action's parameters and default spec, fitted to the classes of the subject's data.
    pub async fn schema(self: &Arc<Self>, caller: &Caller, subject: Subject, action: &str) -> Result<Value> {
        let loaded = self.load(caller, subject).await?;
        let network = self.network_of(&loaded)?;
        let action = network.action(action).map_err(Error::NotFound)?;
        let datasets = match loaded {
            Loaded::Model(model) => model.datasets.train,
            Loaded::Dataset(dataset) => vec![dataset.id],
        };
        Ok(action.schema(&self.visible_classes(caller, &datasets).await?))
    }

    pub async fn saved_spec(&self, caller: &Caller, subject: Subject, action: &str) -> Result<Option<Value>> {
        self.load_own(caller, subject).await?;
        Ok(self.store.read().saved_spec(subject.uuid(), action).await?)
    }

    /// Keeps a spec as it is given; it is checked when a job is submitted with it.
    pub async fn save_spec(&self, caller: &Caller, subject: Subject, action: &str, spec: &Value) -> Result<()> {
        self.network_of(&self.load_own(caller, subject).await?)?.action(action).map_err(Error::NotFound)?;
        if !spec.is_object() {
            return Err(Error::Invalid("a spec must be a JSON object".to_owned()));
        }
        if self.store.read().saved_spec(subject.uuid(), action).await?.as_ref() == Some(spec) {
            return Ok(());
        }
        let mut session = self.store.write().await?;
        session.save_spec(subject.uuid(), action, spec).await?;
        Ok(session.commit().await?)
    }
}

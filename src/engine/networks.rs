//! Finding a model's, a dataset's or a job's network in the catalogue.

use std::sync::Arc;

use super::{Engine, Error, Result};
use crate::{
    catalog::Network,
    domain::{
        dataset::{Dataset, PLAIN_FILES},
        job::ActionTask,
        model::Model,
    },
};

impl Engine {
    pub fn network(&self, name: &str, release: Option<String>) -> std::result::Result<Arc<Network>, String> {
        let release = release.or_else(|| self.catalog.default_release_with(name));
        let release = release.or_else(|| self.catalog.releases_by_preference().into_iter().next());
        self.catalog.network(&release.unwrap_or_default(), name)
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

    pub fn network_of_task(&self, task: &ActionTask) -> std::result::Result<Arc<Network>, String> {
        match task.target {
            Some(_) => self.catalog.dataset_type(&task.release, &task.network),
            None => self.catalog.network(&task.release, &task.network),
        }
    }
}

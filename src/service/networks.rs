//! The catalogue, which every user sees whole.

use std::{collections::BTreeMap, sync::Arc};

use super::{Error, Networks, Result};
use crate::{
    catalog::{Catalog, Network},
    domain::{dataset::Dataset, model::Model},
};

impl<'a> Networks<'a> {
    /// By name: those of one release, or each as in its default release.
    pub async fn list(&self, release: Option<String>) -> Result<Vec<Arc<Network>>> {
        self.engine
            .blocking(move |engine| {
                let mut by_name = BTreeMap::new();
                for release in release.map_or_else(|| engine.catalog.releases_by_preference(), |release| vec![release])
                {
                    for network in engine.catalog.networks(&release).map_err(Error::Invalid)? {
                        by_name.entry(network.name.clone()).or_insert(network);
                    }
                }
                Ok(by_name.into_values().collect())
            })
            .await
    }

    pub fn catalog(&self) -> &'a Catalog {
        &self.engine.catalog
    }

    /// Newest first.
    pub fn releases(&self) -> Vec<String> {
        self.engine.catalog.releases().into_iter().rev().collect()
    }

    pub fn get(&self, name: &str, release: Option<String>) -> std::result::Result<Arc<Network>, String> {
        self.engine.network(name, release)
    }

    pub fn of_model(&self, model: &Model) -> Result<Arc<Network>> {
        self.engine.network_of_model(model)
    }

    pub fn of_dataset(&self, dataset: &Dataset) -> Result<Arc<Network>> {
        self.engine.network_of_dataset(dataset)
    }

    pub fn pretrained(&self, release: &str) -> Vec<Model> {
        self.engine.built_in_models(release)
    }
}

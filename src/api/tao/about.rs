//! The fields that TAO's datasets and models have in common.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::call::Call;
use crate::{
    api::fields::{set, set_variables, variables},
    domain::{about::About, ids::UserId, time::Timestamp},
};

pub const DEFAULT_VERSION: &str = "1.0.0";

/// Stored and shown again; they change nothing.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = TaoLabels)]
pub struct Labels {
    pub version: Option<String>,
    pub logo: Option<String>,
    pub tags: Option<Vec<String>>,
    /// Shares nothing: organisations are only names here. `public` shares.
    pub shared: Option<bool>,
}

/// Keeps the fields of `labels` that are set, and leaves the others as they were.
pub fn store_labels(about: &mut About, labels: impl Serialize) {
    if let Value::Object(labels) = json!(labels) {
        about.labels.extend(labels.into_iter().filter(|(_, value)| !value.is_null()));
    }
}

/// A stored label, or the default that TAO shows.
pub fn label<T: serde::de::DeserializeOwned>(labels: &Map<String, Value>, name: &str, default: T) -> T {
    labels.get(name).and_then(|value| T::deserialize(value).ok()).unwrap_or(default)
}

/// A field that is absent or null keeps its value.
#[derive(Default, Deserialize, ToSchema)]
#[schema(as = TaoAboutFields)]
pub struct AboutFields {
    pub name: Option<String>,
    pub description: Option<String>,
    public: Option<bool>,
    read_only: Option<bool>,
    /// Given to each job.
    docker_env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    labels: Labels,
}

impl AboutFields {
    pub fn apply(self, about: &mut About) {
        set(&mut about.name, self.name);
        set(&mut about.description, self.description);
        set(&mut about.public, self.public);
        set(&mut about.read_only, self.read_only);
        set_variables(&mut about.env, self.docker_env_vars);
        store_labels(about, self.labels);
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoAbout)]
pub struct AboutView {
    pub name: String,
    pub description: String,
    user_id: UserId,
    created_on: String,
    last_modified: String,
    public: bool,
    read_only: bool,
    /// Only the owner is shown the values.
    docker_env_vars: BTreeMap<String, String>,
    pub version: String,
    logo: String,
    tags: Vec<String>,
    shared: bool,
}

impl AboutView {
    pub fn new(call: &Call, about: &About, owner: UserId, created: Timestamp, updated: Timestamp) -> Self {
        Self {
            name: about.name.clone(),
            description: about.description.clone(),
            user_id: owner,
            created_on: call.dialect.time(created),
            last_modified: call.dialect.time(updated),
            public: about.public,
            read_only: about.read_only,
            docker_env_vars: variables(&about.env, &call.caller, owner),
            version: label(&about.labels, "version", DEFAULT_VERSION.to_owned()),
            logo: label(&about.labels, "logo", String::new()),
            tags: label(&about.labels, "tags", Vec::new()),
            shared: label(&about.labels, "shared", false),
        }
    }
}

//! What a client can ask before it creates anything: the server's version, a type's formats, and a bucket's datasets.

use std::sync::Arc;

use axum::{extract::Request, response::Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::call::{Call, Result, invalid, ok};
use crate::{
    catalog::Role,
    service::{Error, Service},
};

/// The values of a dataset's `use_for`.
const INTENTS: [(&str, Role); 4] = [
    ("training", Role::Train),
    ("evaluation", Role::Eval),
    ("testing", Role::Inference),
    ("calibration", Role::Calibration),
];
/// The only folder of a bucket that NVIDIA's server searches.
const DATA_FOLDER: &str = "data";

#[derive(Serialize, ToSchema)]
#[schema(as = TaoVersion)]
pub struct Version {
    /// The TAO release of what this dialect creates.
    version: String,
    /// `taod` and its own version.
    branch: &'static str,
    /// Always `unknown`, as is `time`.
    sha: &'static str,
    time: &'static str,
}

fn version(release: &str) -> Result<Response> {
    let branch = concat!("taod ", env!("CARGO_PKG_VERSION"));
    ok(Version { version: release.to_owned(), branch, sha: "unknown", time: "unknown" })
}

pub async fn version_1(service: Arc<Service>, _: Request) -> Result<Response> {
    version(&service.tao_settings().releases.orgs)
}

pub async fn version_2(service: Arc<Service>, _: Request) -> Result<Response> {
    version(&service.tao_settings().releases.v2)
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoFormats)]
pub struct Formats {
    dataset_formats: Vec<String>,
    /// Always all of them: the model or the job says what a dataset is used for.
    accepted_dataset_intents: Vec<&'static str>,
}

pub async fn formats(call: Call) -> Result<Response> {
    let kind = call.networks().catalog().dataset_type(call.release(), call.required("dataset_type")?);
    let dataset_formats = kind.map_err(Error::NotFound)?.formats.clone();
    ok(Formats { dataset_formats, accepted_dataset_intents: INTENTS.map(|(name, _)| name).into() })
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoFoundDatasets)]
pub struct FoundDatasets {
    /// Each will do as a `cloud_file_path`, or as a job's dataset URI.
    dataset_paths: Vec<String>,
    /// The same, under their name in 6.26.3.
    dataset_uris: Vec<String>,
}

pub async fn datasets_in_workspace(call: Call) -> Result<Response> {
    let workspace = call.workspaces().get(call.id("workspace")?).await?;
    let kind =
        call.networks().catalog().dataset_type(call.release(), call.required("dataset_type")?).map_err(invalid)?;
    let role = |intent: &str| {
        let known = || INTENTS.map(|(name, _)| name).join(", ");
        let found = INTENTS.iter().find(|(name, _)| *name == intent).map(|(_, role)| *role);
        found.ok_or_else(|| invalid(format!("`dataset_intention` cannot be {intent:?}; use one of {}", known())))
    };
    let roles = call.values("dataset_intention").map(role).collect::<Result<Vec<_>>>()?;
    let found =
        call.workspaces().find_datasets(&workspace, DATA_FOLDER, &kind, call.value("dataset_format"), &roles).await?;
    let paths: Vec<_> = found.iter().map(|folder| format!("/{folder}")).collect();
    ok(FoundDatasets { dataset_uris: paths.clone(), dataset_paths: paths })
}

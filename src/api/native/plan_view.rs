//! A launch plan as the API shows it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::{domain::launch::Description, service::Plan};

/// How a job is launched, with its secrets hidden.
#[derive(Serialize, ToSchema)]
#[schema(as = Plan)]
pub struct PlanView {
    pool: String,
    gpus: u32,
    nodes: u32,
    /// In a dry run, an example of what the job could get.
    devices: Vec<String>,
    image: Option<String>,
    /// The spec file that the trainer reads.
    spec_text: Option<String>,
    /// `process`, `docker`, `apptainer` or `pod`.
    runtime: String,
    /// The whole command line, the runtime's own included.
    argv: Vec<String>,
    /// What the program sees.
    env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    batch_script: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest: Option<Value>,
}

impl From<Plan> for PlanView {
    fn from(Plan { pool, gpus, nodes, devices, image, spec_text, description }: Plan) -> Self {
        let Description { runtime, argv, env, batch_script, manifest } = description;
        Self { pool, gpus, nodes, devices, image, spec_text, runtime, argv, env, batch_script, manifest }
    }
}

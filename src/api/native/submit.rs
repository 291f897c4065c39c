//! Submitting a job.

use std::collections::BTreeMap;

use axum::{
    Json,
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use utoipa::{IntoParams, ToSchema};

use super::search_fields::SearchFields;
use super::values::{self, EnvValue, Span};
use super::{job_view::JobView, plan_view::PlanView, projects::ProjectField};
use crate::{
    api::extract::{Query, parse_json, read_text},
    domain::{
        ids::{DatasetId, JobId, ModelId},
        job::{CommandTask, Subject},
    },
    service::{Access, Error, JobRequest, Result, TaskRequest},
    store::Receipt,
};

const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

/// Exactly one of `model`, `dataset` and `command`; or an `action` alone, for the model of `after` or `from`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewJob {
    model: Option<ModelId>,
    dataset: Option<DatasetId>,
    /// With `model` or `dataset`.
    action: Option<String>,
    /// Merged over the action's defaults.
    #[schema(value_type = Option<Object>)]
    spec: Option<Map<String, Value>>,
    /// A spec file as written, in place of `spec`.
    spec_text: Option<String>,

    /// A program and its arguments; no shell reads them.
    #[schema(example = json!(["python", "train.py"]))]
    #[serde(default, deserialize_with = "values::command")]
    command: Option<Vec<String>>,
    image: Option<String>,
    /// Text files for the command's working folder, by relative name.
    files: Option<BTreeMap<String, String>>,
    project: Option<ProjectField>,
    /// The text of a pip requirements file. The command runs in a cached environment that has them.
    requirements: Option<String>,
    /// Each becomes the variable `TAOD_DATASET_<NAME>`.
    datasets: Option<BTreeMap<String, DatasetId>>,

    name: Option<String>,
    env: Option<BTreeMap<String, EnvValue>>,
    /// On each node. A command gets none unless it asks; an action takes the count from its spec.
    gpus: Option<u32>,
    nodes: Option<u32>,
    cpus: Option<u32>,
    memory_mb: Option<u64>,
    /// A GPU model or a MIG profile.
    gpu_type: Option<String>,
    pool: Option<String>,
    /// Higher goes first. Only admins may go above 0.
    priority: Option<i32>,
    /// For each attempt.
    time_limit: Option<Span>,
    /// Between TERM and KILL.
    stop_grace: Option<Span>,
    /// New attempts after faults of the infrastructure.
    retries: Option<u32>,
    /// A job that must succeed first, and whose results this one reads.
    after: Option<JobId>,
    /// In place of `after`, a job that has stopped in any way: its results as they are.
    from: Option<JobId>,
    search: Option<SearchFields>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// Check the request and show its launch plan; queue nothing.
    dry_run: Option<bool>,
}

/// Submit a job
#[utoipa::path(post, path = "/taod/v1/jobs", tag = "jobs", request_body = NewJob,
    params(Options, ("Idempotency-Key" = Option<String>, Header, description = "Makes a retry give the same job")),
    responses(
        (status = 201, description = "Queued, and on disk", body = JobView),
        (status = 200, description = "The launch plan of a dry run", body = PlanView)))]
pub async fn submit(
    access: Access,
    Query(options): Query<Options>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let text = read_text(body).await?;
    let new = parse_json::<NewJob>(&text)?.with_parents_model(&access).await?;
    queue(&access, new.into_request().map_err(Error::Invalid)?, &options, receipt(&headers, &text, "")?).await
}

pub async fn queue(
    access: &Access,
    request: JobRequest,
    options: &Options,
    receipt: Option<Receipt>,
) -> Result<Response> {
    if options.dry_run == Some(true) {
        return Ok(Json(PlanView::from(access.submissions().dry_run(request).await?)).into_response());
    }
    let job = access.submissions().submit(request, receipt).await?;
    let location = [(header::LOCATION, format!("/taod/v1/jobs/{}", job.id))];
    Ok((StatusCode::CREATED, location, Json(JobView::in_full(access, job).await?)).into_response())
}

/// `target` tells apart requests that have the same body.
pub fn receipt(headers: &HeaderMap, body: &str, target: &str) -> Result<Option<Receipt>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()));
    let refusal =
        || Error::Invalid(format!("Idempotency-Key must be 1 to {MAX_IDEMPOTENCY_KEY_BYTES} ASCII characters"));
    // A retry may be spaced or ordered differently.
    let mut request: Value = parse_json(body)?;
    request.sort_all_objects();
    Ok(Some(Receipt {
        key: key.ok_or_else(refusal)?.to_owned(),
        request_hash: hex::encode(Sha256::digest(format!("{target}{request}"))),
    }))
}

impl NewJob {
    async fn with_parents_model(mut self, access: &Access) -> Result<Self> {
        let parent = self.after.map(|job| ("after", job)).or(self.from.map(|job| ("from", job)));
        if let (None, None, None, Some((field, job))) = (self.model, self.dataset, &self.command, parent) {
            self.model = Some(access.submissions().model_of_parent(field, job).await?);
        }
        Ok(self)
    }

    fn into_request(mut self) -> std::result::Result<JobRequest, String> {
        if self.after.is_some() && self.from.is_some() {
            return Err("give `after` or `from`, not both".to_owned());
        }
        Ok(JobRequest {
            task: self.take_task()?,
            name: self.name,
            description: String::new(),
            env: self.env.into_iter().flatten().map(|(name, value)| (name, value.0.into())).collect(),
            gpus: self.gpus,
            nodes: self.nodes,
            cpus: self.cpus,
            memory_mb: self.memory_mb,
            gpu_type: self.gpu_type,
            pool: self.pool,
            priority: self.priority.unwrap_or(0),
            time_limit: self.time_limit.map(|span| span.0),
            silence_limit: None,
            most_epochs: None,
            has_blind_defaults: false,
            stop_grace: self.stop_grace.map(|span| span.0),
            retries: self.retries,
            after: self.after.or(self.from),
            takes_stopped_parent: self.from.is_some(),
            ignores_automl: false,
            search: self.search.map(Into::into),
        })
    }

    fn take_task(&mut self) -> std::result::Result<TaskRequest, String> {
        let refuse = |fields: &[(&str, bool)], belongs_with: &str| match fields.iter().find(|(_, given)| *given) {
            Some((field, _)) => Err(format!("`{field}` goes only with {belongs_with}")),
            None => Ok(()),
        };
        let subject = match (self.model, self.dataset, self.command.take()) {
            (Some(model), None, None) => Subject::Model(model),
            (None, Some(dataset), None) => Subject::Dataset(dataset),
            (None, None, Some(argv)) => {
                let of_actions = [
                    ("action", self.action.is_some()),
                    ("spec", self.spec.is_some()),
                    ("spec_text", self.spec_text.is_some()),
                ];
                refuse(&of_actions, "`model` or `dataset`")?;
                let (files, datasets) =
                    (self.files.take().unwrap_or_default(), self.datasets.take().unwrap_or_default());
                let (image, requirements) = (self.image.take(), self.requirements.take());
                let project = self.project.take().map(Into::into);
                return Ok(TaskRequest::Command(CommandTask { argv, image, files, datasets, project, requirements }));
            }
            _ => return Err("give exactly one of `model`, `dataset` and `command`".to_owned()),
        };
        let of_commands = [
            ("image", self.image.is_some()),
            ("files", self.files.is_some()),
            ("datasets", self.datasets.is_some()),
            ("project", self.project.is_some()),
            ("requirements", self.requirements.is_some()),
        ];
        refuse(&of_commands, "`command`")?;
        if self.spec.is_some() && self.spec_text.is_some() {
            return Err("give `spec` or `spec_text`, not both".to_owned());
        }
        let action = self.action.take().ok_or("`action` is missing; give one, such as \"train\"")?;
        Ok(TaskRequest::Action {
            subject,
            action,
            spec: self.spec.take().map(Value::Object),
            spec_text: self.spec_text.take(),
        })
    }
}

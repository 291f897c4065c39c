//! Resuming a job and rerunning it, with changes.

use std::collections::BTreeMap;

use axum::{Json, body::Body, http::HeaderMap, response::Response};
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{
    job_view::JobView,
    plan_view::PlanView,
    projects::ProjectField,
    search_fields::SearchFields,
    submit::{self, Options},
    values::{self, EnvValue, Span},
};
use crate::{
    api::extract::{JsonBody, Path, Query, parse_json, read_text},
    domain::{
        ids::{DatasetId, JobId, ModelId},
        job::Subject,
    },
    service::{Access, Error, JobChanges, Result, nullable},
};

/// The fields of a new job. One that is left out keeps its value. Null removes a limit, a parent, the image, the
/// requirements or the search, and as a value of `env`, `files` or `datasets` it removes that entry.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = JobChanges)]
pub struct ChangeFields {
    /// Merged over the job's spec, as to train for more epochs.
    #[schema(value_type = Option<Object>)]
    spec: Option<Map<String, Value>>,
    #[serde(default, deserialize_with = "values::command")]
    command: Option<Vec<String>>,
    #[serde(default, deserialize_with = "nullable")]
    image: Option<Option<String>>,
    /// In place of the job's project, and of its `files`.
    project: Option<ProjectField>,
    #[serde(default, deserialize_with = "nullable")]
    requirements: Option<Option<String>>,
    /// Merged over the job's.
    files: Option<BTreeMap<String, Option<String>>>,
    /// Merged over the job's.
    #[schema(value_type = Option<Object>)]
    env: Option<BTreeMap<String, Option<EnvValue>>>,
    gpus: Option<u32>,
    nodes: Option<u32>,
    #[serde(default, deserialize_with = "nullable")]
    cpus: Option<Option<u32>>,
    #[serde(default, deserialize_with = "nullable")]
    memory_mb: Option<Option<u64>>,
    #[serde(default, deserialize_with = "nullable")]
    gpu_type: Option<Option<String>>,
    #[serde(default, deserialize_with = "nullable")]
    time_limit: Option<Option<Span>>,
    stop_grace: Option<Span>,

    /// This and the following are for a rerun only.
    name: Option<String>,
    model: Option<ModelId>,
    dataset: Option<DatasetId>,
    /// With another action or network, the spec starts from the defaults again.
    action: Option<String>,
    spec_text: Option<String>,
    /// Merged over the job's.
    #[schema(value_type = Option<BTreeMap<String, Option<String>>>)]
    datasets: Option<BTreeMap<String, Option<DatasetId>>>,
    pool: Option<String>,
    priority: Option<i32>,
    retries: Option<u32>,
    #[serde(default, deserialize_with = "nullable")]
    after: Option<Option<JobId>>,
    #[serde(default, deserialize_with = "nullable")]
    from: Option<Option<JobId>>,
    /// Merged over the job's, as is its `space`.
    #[serde(default, deserialize_with = "nullable")]
    search: Option<Option<SearchFields>>,
}

impl ChangeFields {
    fn into_changes(self) -> Result<JobChanges> {
        let both = |fields: &str| Err(Error::Invalid(format!("give {fields}, not both")));
        if self.model.is_some() && self.dataset.is_some() {
            return both("`model` or `dataset`");
        }
        let (after, from) = (self.after.flatten(), self.from.flatten());
        if after.is_some() && from.is_some() {
            return both("`after` or `from`");
        }
        let env = self.env.into_iter().flatten().map(|(name, value)| (name, value.map(|value| value.0.into())));
        Ok(JobChanges {
            subject: self.model.map(Subject::Model).or(self.dataset.map(Subject::Dataset)),
            action: self.action,
            spec: self.spec.map(Value::Object),
            spec_text: self.spec_text,
            command: self.command,
            image: self.image,
            project_paths: self.project.iter().flat_map(|project| project.paths.clone()).collect(),
            project: self.project.map(Into::into),
            requirements: self.requirements,
            files: self.files.unwrap_or_default(),
            datasets: self.datasets.unwrap_or_default(),
            name: self.name,
            env: env.collect(),
            gpus: self.gpus,
            nodes: self.nodes,
            ignores_counts_in_spec: false,
            cpus: self.cpus,
            memory_mb: self.memory_mb,
            gpu_type: self.gpu_type,
            pool: self.pool,
            priority: self.priority,
            time_limit: self.time_limit.map(|limit| limit.map(|span| span.0)),
            silence_limit: None,
            stop_grace: self.stop_grace.map(|span| span.0),
            retries: self.retries,
            after: self.after.or(self.from).map(|_| after.or(from)),
            takes_stopped_parent: from.is_some(),
            search: self.search.map(|search| search.map(Into::into)),
        })
    }
}

/// Queue a paused or ended job again, from its last checkpoint and with any changes
#[utoipa::path(post, path = "/taod/v1/jobs/{id}/resume", tag = "jobs", params(("id" = JobId, Path)),
    request_body = Option<ChangeFields>, responses((status = 200, body = JobView)))]
pub async fn resume(
    access: Access,
    Path(id): Path<JobId>,
    JsonBody(fields): JsonBody<ChangeFields>,
) -> Result<Json<JobView>> {
    let job = access.jobs().resume(id, fields.into_changes()?).await?;
    JobView::in_full(&access, job).await.map(Json)
}

/// Submit a new job with this one's request and files, and any changes
#[utoipa::path(post, path = "/taod/v1/jobs/{id}/rerun", tag = "jobs", request_body = Option<ChangeFields>,
    params(("id" = JobId, Path), Options,
        ("Idempotency-Key" = Option<String>, Header, description = "Makes a retry give the same job")),
    responses(
        (status = 201, description = "Queued, and on disk", body = JobView),
        (status = 200, description = "The launch plan of a dry run", body = PlanView)))]
pub async fn rerun(
    access: Access,
    Path(id): Path<JobId>,
    Query(options): Query<Options>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let text = read_text(body).await?;
    let request = access.jobs().rerun_request(id, parse_json::<ChangeFields>(&text)?.into_changes()?).await?;
    submit::queue(&access, request, &options, submit::receipt(&headers, &text, &id.to_string())?).await
}

//! Spec schemas, and the specs that clients up to 5.2 save before they submit.

use axum::{http::StatusCode, response::Response};
use serde_json::{Value, json};

use super::call::{Call, Refusal, Result, created, invalid, ok, parse_id};
use crate::{
    domain::{
        job::{Job, Subject},
        spec_path,
    },
    service::Error,
};

fn action(call: &Call) -> &str {
    call.segment("action").unwrap_or_default()
}

pub async fn schema(call: Call) -> Result<Response> {
    ok(call.specs().schema(call.subject()?, action(&call)).await?)
}

/// Its action's, with the job's own spec in place of the defaults.
pub async fn schema_of_job(call: Call) -> Result<Response> {
    with_own_spec(&call, &call.job().await?).await
}

async fn with_own_spec(call: &Call, job: &Job) -> Result<Response> {
    let (subject, action) = job.subject.zip(job.action.as_ref()).ok_or_else(|| invalid("a command has no spec"))?;
    let mut schema = call.specs().schema(subject, action).await?;
    schema["default"] = Value::clone(&*call.jobs().spec(job).await?);
    ok(schema)
}

/// For a model that would start from the one in the path.
pub async fn schema_of_base(call: Call) -> Result<Response> {
    let base = call.models().get(call.id("model")?).await?;
    network_schema(&call, &base.network, action(&call)).await
}

/// From 5.2, with no model.
pub async fn schema_of_network(call: Call) -> Result<Response> {
    network_schema(&call, call.required("network")?, action(&call)).await
}

async fn network_schema(call: &Call, name: &str, action: &str) -> Result<Response> {
    let catalog = call.networks().catalog();
    let network = catalog.network(&call.release_with(name), name);
    let network =
        network.or_else(|unknown| catalog.dataset_type(call.release(), name).or(Err(unknown))).map_err(invalid)?;
    let action = network.action(action).map_err(Error::NotFound)?;
    let datasets: Vec<_> =
        call.values("train_datasets").map(|id| parse_id("train_datasets", id)).collect::<Result<_>>()?;
    ok(call.specs().schema_for(action, &datasets).await?)
}

/// Version 2.
pub async fn schema_by_query(call: Call) -> Result<Response> {
    let action = call.value("action").unwrap_or("train");
    let subject = match (call.value("base_experiment_id"), call.value("job_id"), call.value("network_arch")) {
        (Some(id), ..) => {
            let base = call.models().get(parse_id("base_experiment_id", id)?).await?;
            return network_schema(&call, &base.network, action).await;
        }
        (None, Some(id), _) => match call.jobs().get(parse_id("job_id", id)?).await {
            // The 6.26.3 command line sends a dataset's id here.
            Err(Error::NotFound(_)) => Subject::Dataset(parse_id("job_id", id)?),
            Ok(job) if job.action.as_deref() == Some(action) => return with_own_spec(&call, &job).await,
            job => job?.subject.ok_or_else(|| invalid("`job_id`: the job is a command, which has no spec"))?,
        },
        (None, None, Some(network)) => return network_schema(&call, network, action).await,
        (None, None, None) => return Err(invalid("the query needs `network_arch`, `base_experiment_id` or `job_id`")),
    };
    ok(call.specs().schema(subject, action).await?)
}

pub async fn show(call: Call) -> Result<Response> {
    let spec = call.specs().saved(call.subject()?, action(&call)).await?;
    ok(spec.ok_or_else(|| Refusal(StatusCode::NOT_FOUND, "Spec not found".to_owned()))?)
}

pub async fn save(mut call: Call) -> Result<Response> {
    let spec: Value = call.json().await?;
    call.specs().save(call.subject()?, action(&call), &spec).await?;
    created(spec)
}

/// TAO replaces a model's spec, but merges into a dataset's.
pub async fn update(mut call: Call) -> Result<Response> {
    let (subject, sent): (_, Value) = (call.subject()?, call.json().await?);
    let saved = call.specs().saved(subject, action(&call)).await?;
    let mut spec = saved.filter(|_| matches!(subject, Subject::Dataset(_))).unwrap_or_else(|| json!({}));
    spec_path::merge(&mut spec, &sent);
    call.specs().save(subject, action(&call), &spec).await?;
    ok(spec)
}

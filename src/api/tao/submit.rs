//! TAO's three ways of creating jobs.

use std::{num::NonZeroU32, time::Duration};

use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    call::{Call, Result, created, invalid, parse, read_object},
    dataset_uris::DatasetUris,
    job_view::JobView,
    models::ModelFields,
    placement::Placement,
};
use crate::{
    api::fields::set,
    domain::{
        ids::{DatasetId, JobId, WorkspaceId},
        job::{Job, Subject},
        model::Model,
    },
    service::{JobRequest, TaskRequest},
};

/// The label of a model that version 2 made behind a job.
pub const MADE_FOR_A_JOB: &str = "made_for_a_job";
const MAX_CHAIN: usize = 100;

/// Clients send `{}` or null for no spec.
pub fn given(spec: Option<Value>) -> Option<Value> {
    spec.filter(|spec| spec.as_object().is_none_or(|members| !members.is_empty()))
}

/// As in TAO, it is the time since the job last reported, and 0 stands for none given.
pub fn silence_limit(timeout_minutes: Option<f64>) -> Result<Option<Duration>> {
    let limit = |minutes: f64| {
        Duration::try_from_secs_f64(minutes * 60.0).map_err(|_| {
            invalid(format!("`timeout_minutes` cannot be {minutes:?}; give a number of minutes, or 0 for no limit"))
        })
    };
    timeout_minutes.filter(|minutes| *minutes != 0.0).map(limit).transpose()
}

/// TAO answers an unknown parent with 404.
async fn parent(call: &Call, id: Option<JobId>) -> Result<Option<Job>> {
    match id {
        Some(id) => Ok(Some(call.jobs().get(id).await?)),
        None => Ok(None),
    }
}

fn action_request(subject: Subject, action: &str, spec: Option<Value>) -> JobRequest {
    let task = TaskRequest::Action { subject, action: action.to_owned(), spec, spec_text: None };
    JobRequest { has_blind_defaults: true, ..task.into() }
}

#[derive(Deserialize, ToSchema)]
#[schema(as = TaoNewChain)]
pub struct NewChain {
    /// The parent, which may belong to any of your models or datasets.
    job: Option<JobId>,
    /// Each runs with its saved spec, or else the defaults, after the latest earlier one whose output it can take.
    actions: Vec<String>,
    /// Replaces the first action's saved spec.
    #[schema(value_type = Option<Object>)]
    specs: Option<Value>,
    #[serde(flatten)]
    placement: Placement,
}

/// Up to 5.2. All of the jobs are queued, or none.
pub async fn chain(mut call: Call) -> Result<Response> {
    let subject = call.subject()?;
    let network = call.specs().network_of_subject(subject).await?;
    let new: NewChain = call.json().await?;
    if !(1..=MAX_CHAIN).contains(&new.actions.len()) {
        return Err(invalid(format!(
            "`actions` must name from 1 to {MAX_CHAIN} of: {}",
            network.action_names().join(", ")
        )));
    }
    parent(&call, new.job).await?;
    let inline = given(new.specs);
    let mut drafts = Vec::new();
    let mut earlier: Vec<(&str, JobId)> = Vec::new();
    for name in &new.actions {
        let action = network.action(name).map_err(invalid)?;
        let spec = match &inline {
            Some(spec) if drafts.is_empty() => Some(spec.clone()),
            _ => call.specs().saved(subject, name).await?,
        };
        let mut request = action_request(subject, name, spec);
        let follows = action.follows();
        request.after =
            earlier.iter().rev().find(|(action, _)| follows.contains(action)).map(|(_, id)| *id).or(new.job);
        new.placement.apply(&call, &mut request)?;
        let draft = call.submissions().draft(request, &drafts).await?;
        earlier.push((&action.name, draft.job.id));
        drafts.push(draft);
    }
    if let Some(spec) = &inline {
        call.specs().save(subject, &new.actions[0], spec).await?;
    }
    created(call.submissions().submit_drafts(drafts).await?.iter().map(|job| job.id).collect::<Vec<_>>())
}

#[derive(Deserialize, ToSchema)]
#[schema(as = TaoNewJob)]
pub struct NewJob {
    action: String,
    /// Merged over the action's defaults.
    #[schema(value_type = Option<Object>)]
    specs: Option<Value>,
    /// It may belong to any of your models or datasets.
    parent_job_id: Option<JobId>,
    name: Option<String>,
    description: Option<String>,
    /// The job fails once it has logged and reported nothing for this long. By default there is no limit.
    timeout_minutes: Option<f64>,
    /// A training runs no more epochs than this.
    #[schema(value_type = Option<u32>, minimum = 1)]
    early_stop_epoch: Option<NonZeroU32>,
    #[serde(flatten)]
    placement: Placement,
}

impl NewJob {
    fn request(self, call: &Call, subject: Subject) -> Result<JobRequest> {
        let mut request = JobRequest {
            name: self.name,
            description: self.description.unwrap_or_default(),
            after: self.parent_job_id,
            silence_limit: silence_limit(self.timeout_minutes)?,
            most_epochs: self.early_stop_epoch.map(NonZeroU32::get),
            ..action_request(subject, &self.action, given(self.specs))
        };
        self.placement.apply(call, &mut request)?;
        Ok(request)
    }

    async fn submit(self, call: &Call, subject: Subject) -> Result<Job> {
        Ok(call.submissions().submit(self.request(call, subject)?, None).await?)
    }
}

/// From 5.3 to 6.25.10.
pub async fn single(mut call: Call) -> Result<Response> {
    let subject = call.subject()?;
    call.specs().network_of_subject(subject).await?;
    let new: NewJob = call.json().await?;
    parent(&call, new.parent_job_id).await?;
    created(new.submit(&call, subject).await?.id)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = TaoJobKind)]
enum JobKind {
    Experiment,
    Dataset,
}

/// A job of kind `experiment` also takes every field of a model. Those left out are taken from its parent's.
#[derive(Deserialize, ToSchema)]
#[schema(as = TaoNewFlatJob)]
pub struct NewFlatJob {
    kind: JobKind,
    /// For kind `dataset`.
    dataset_id: Option<DatasetId>,
    workspace: Option<WorkspaceId>,
    #[serde(flatten)]
    uris: DatasetUris,
    #[serde(flatten)]
    job: NewJob,
}

/// Version 2, where a job brings its own model. An equal job that exists is never returned in its place.
pub async fn flat(mut call: Call) -> Result<Response> {
    let body = read_object(call.take_body()).await?;
    let new: NewFlatJob = parse(&body)?;
    let parent = parent(&call, new.job.parent_job_id).await?;
    let job = match new.kind {
        JobKind::Dataset => {
            let dataset = match new.dataset_id {
                Some(id) => id,
                None => new.uris.subject(&call, new.workspace).await?,
            };
            new.job.submit(&call, Subject::Dataset(dataset)).await?
        }
        JobKind::Experiment => {
            let model = model_for_job(&call, parse(&body)?, &new, parent).await?;
            let request = new.job.request(&call, Subject::Model(model.id))?;
            call.submissions().submit_with_model(model, request).await?
        }
    };
    created(JobView::whole(&call, job).await?)
}

async fn model_for_job(call: &Call, mut fields: ModelFields, job: &NewFlatJob, parent: Option<Job>) -> Result<Model> {
    let parent = match parent.and_then(|job| job.model()) {
        Some(model) => Some(call.models().get(model).await?),
        None => None,
    };
    let parent = parent.filter(|parent| fields.network_arch.as_ref().is_none_or(|network| *network == parent.network));
    if let Some(parent) = &parent {
        fields.network_arch = Some(parent.network.clone());
        fields.release.get_or_insert_with(|| parent.release.clone());
        fields.workspace = fields.workspace.or(parent.workspace);
    }
    let new = fields.new_model(call)?;
    let network = call
        .networks()
        .catalog()
        .network(new.release.as_deref().unwrap_or(call.release()), &new.network)
        .map_err(invalid)?;
    let named = job.uris.for_model(call, &network, fields.workspace).await?;
    // The command-line notebook for classification gives one of its inferences only the evaluation set.
    let spare_inference = named.eval.filter(|_| job.job.action == "inference");
    let edit = |model: &mut Model| {
        if let Some(parent) = parent {
            model.has_borrowed_key = parent.key_shown_to(model.owner).is_none();
            model.datasets = parent.datasets;
            model.metric = parent.metric;
            model.checkpoint = parent.checkpoint;
            model.encryption_key = parent.encryption_key;
        }
        let datasets = &mut model.datasets;
        set(&mut datasets.train, Some(named.train).filter(|train| !train.is_empty()));
        datasets.eval = named.eval.or(datasets.eval);
        datasets.inference = named.inference.or(datasets.inference).or(spare_inference);
        datasets.calibration = named.calibration.or(datasets.calibration);
        model.about.labels.insert(MADE_FOR_A_JOB.to_owned(), true.into());
        fields.apply(model)
    };
    Ok(call.models().unsaved(new, edit)?)
}

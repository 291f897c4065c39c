//! A model as TAO shows it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{
    Dialect,
    about::{AboutView, label},
    automl::AutomlView,
    call::{Call, Result},
    job_view::{self, JobStatus, Jobs},
    listing::{Listed, Paged},
    selection::Facets,
};
use crate::{
    api::long_list::Items,
    domain::{
        filter::Part,
        ids::{DatasetId, ModelId, WorkspaceId},
        job::Subject,
        model::{BuiltIn, CheckpointMethod, Model},
        secret::HIDDEN,
    },
    service::{self, JobReport},
};

const VISION: &str = "vision";

/// Which of a parent's checkpoints a child job gets.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = TaoCheckpointChoice)]
pub enum CheckpointChoice {
    BestModel,
    LatestModel,
    FromEpochNumber,
}

impl From<CheckpointChoice> for CheckpointMethod {
    fn from(choice: CheckpointChoice) -> Self {
        match choice {
            CheckpointChoice::BestModel => Self::Best,
            CheckpointChoice::LatestModel => Self::Latest,
            CheckpointChoice::FromEpochNumber => Self::Epoch,
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoModel)]
pub struct ModelView {
    id: ModelId,
    pub network_arch: String,
    /// Not in TAO: the release whose images and specs are used.
    release: String,
    #[serde(flatten)]
    about: AboutView,
    /// Notebooks know a pretrained model by the absence of this field. Only the owner is shown the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    encryption_key: Option<String>,
    /// Never null: notebooks call `endswith` on it.
    ngc_path: String,
    additional_id_info: Option<String>,
    is_ptm_backbone: bool,
    /// Always `vision`.
    #[serde(rename = "type")]
    kind: &'static str,
    workspace: Option<WorkspaceId>,
    dataset_type: String,
    dataset_formats: Vec<String>,
    actions: Vec<String>,
    train_datasets: Vec<DatasetId>,
    eval_dataset: Option<DatasetId>,
    inference_dataset: Option<DatasetId>,
    calibration_dataset: Option<DatasetId>,
    /// Up to 5.2.
    #[serde(skip_serializing_if = "Option::is_none")]
    ptm: Option<Vec<ModelId>>,
    /// From 5.3 to 6.25.10.
    #[serde(skip_serializing_if = "Option::is_none")]
    base_experiment: Option<Vec<ModelId>>,
    /// From 5.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    base_experiment_ids: Option<Vec<ModelId>>,
    metric: Option<String>,
    #[serde(flatten)]
    automl: AutomlView,
    checkpoint_choose_method: CheckpointChoice,
    /// By `<method>_<job id>`.
    checkpoint_epoch_number: BTreeMap<String, i64>,
    tensorboard_enabled: bool,
    #[schema(value_type = Object)]
    model_params: Map<String, Value>,
    /// Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    jobs: Option<Jobs>,
    /// Of its jobs together; from 5.5, and left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<JobStatus>,
}

impl ModelView {
    pub fn new(call: &Call, model: &Model) -> Self {
        let network = call.networks().of_model(model).ok();
        let labels = &model.about.labels;
        let key = model.key_shown_to(call.caller.user.id).unwrap_or(HIDDEN);
        let pretrained_in = |dialects: &[Dialect]| dialects.contains(&call.dialect).then(|| model.pretrained.clone());
        let chosen =
            model.checkpoint.epochs.iter().map(|(job, epoch)| (format!("from_epoch_number_{job}"), (*epoch).into()));
        let mut view = Self {
            id: model.id,
            network_arch: model.network.clone(),
            release: model.release.clone(),
            about: AboutView::new(call, &model.about, model.owner, model.created_at, model.updated_at),
            encryption_key: (model.built_in.is_none() && !model.published).then(|| key.to_owned()),
            ngc_path: label(labels, "ngc_path", String::new()),
            additional_id_info: None,
            is_ptm_backbone: label(labels, "is_ptm_backbone", true),
            kind: VISION,
            workspace: model.workspace,
            dataset_type: network.as_ref().map(|network| network.dataset_type.clone()).unwrap_or_default(),
            dataset_formats: network.as_ref().map(|network| network.formats.clone()).unwrap_or_default(),
            actions: network.as_ref().map(|network| network.action_names()).unwrap_or_default(),
            train_datasets: model.datasets.train.clone(),
            eval_dataset: model.datasets.eval,
            inference_dataset: model.datasets.inference,
            calibration_dataset: model.datasets.calibration,
            ptm: pretrained_in(&[Dialect::User]),
            base_experiment: pretrained_in(&[Dialect::Users, Dialect::Orgs]),
            base_experiment_ids: pretrained_in(&[Dialect::Orgs, Dialect::V2]),
            metric: model.metric.clone(),
            automl: AutomlView::new(call.dialect, &model.automl),
            checkpoint_choose_method: match model.checkpoint.method {
                CheckpointMethod::Best => CheckpointChoice::BestModel,
                CheckpointMethod::Latest => CheckpointChoice::LatestModel,
                CheckpointMethod::Epoch => CheckpointChoice::FromEpochNumber,
            },
            checkpoint_epoch_number: chosen.collect(),
            tensorboard_enabled: label(labels, "tensorboard_enabled", false),
            model_params: label(labels, "model_params", Map::new()),
            jobs: None,
            status: None,
        };
        if let Some(BuiltIn { ngc_path, version, variant, is_backbone }) = model.built_in.clone() {
            view.about.version = version;
            view = Self { ngc_path, additional_id_info: variant, is_ptm_backbone: is_backbone, ..view };
        }
        view
    }

    pub async fn with_jobs(call: &Call, model: &Model) -> Result<Self> {
        let reports = job_view::reports_of(call, Subject::Model(model.id)).await?;
        let mut view = Self::new(call, model).with_reports(call, &reports);
        let Ok(network) = call.networks().of_model(model) else { return Ok(view) };
        for JobReport { job, progress, .. } in &reports {
            let Some((progress, latest)) = progress.as_ref().and_then(|all| Some((all, all.whole_epoch()?))) else {
                continue;
            };
            let best =
                model.checkpoint.best_epoch(progress, model.metric.as_deref(), &network).map_or(latest, i64::from);
            view.checkpoint_epoch_number
                .extend([(format!("best_model_{}", job.id), best), (format!("latest_model_{}", job.id), latest)]);
        }
        Ok(view)
    }

    pub fn with_reports(mut self, call: &Call, reports: &[JobReport]) -> Self {
        let statuses: Vec<_> = reports.iter().map(|report| JobStatus::of(call.dialect, &report.job)).collect();
        self.status = (call.dialect >= Dialect::Orgs).then(|| JobStatus::together(&statuses));
        self.jobs = Some(Jobs::new(call, reports));
        self
    }
}

impl Listed for Model {
    fn facets(&self, _: Dialect) -> Facets<'_> {
        let about = Facets::new(self.id.0, &self.about, self.owner, self.created_at, self.updated_at);
        Facets {
            version: self.built_in.as_ref().map_or(about.version, |built_in| &built_in.version),
            data_type: Some(VISION),
            network_arch: Some(&self.network),
            ..about
        }
    }

    async fn show(call: &Call, models: Vec<Self>) -> service::Result<Items> {
        Items::of(models.iter().map(|model| ModelView::new(call, model)))
    }
}

impl Paged for Model {
    async fn read(call: &Call, part: Part<'_>) -> service::Result<Vec<Self>> {
        call.lists().models(part).await
    }
}

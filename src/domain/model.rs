//! Models: a network, the data to train it on, and the jobs that follow. TAO also calls one an experiment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    about::About,
    ids::{DatasetId, JobId, ModelId, UserId, WorkspaceId},
    search::{Automl, Goal},
    secret::Secret,
    time::Timestamp,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub id: ModelId,
    pub owner: UserId,
    pub about: About,
    /// As its creator spelt it, which may be an alias.
    pub network: String,
    /// Fixed at creation, because spec defaults must fit the image.
    pub release: String,
    pub encryption_key: Secret,
    /// The key was taken from another user's model, so its jobs get it and nobody is shown it.
    #[serde(default)]
    pub has_borrowed_key: bool,
    pub datasets: ModelDatasets,
    /// Models whose weights training starts from.
    pub pretrained: Vec<ModelId>,
    /// Picks the best epoch; the network's main metric if unset.
    pub metric: Option<String>,
    pub checkpoint: CheckpointChoice,
    /// Gets the results and the log of each job, if it has a bucket.
    pub workspace: Option<WorkspaceId>,
    /// Set for the catalogue's pretrained models, which are never stored.
    #[serde(skip)]
    pub built_in: Option<BuiltIn>,
    #[serde(default)]
    pub automl: Automl,
    /// It holds a copy of the checkpoint of the job with the same id.
    #[serde(default)]
    pub published: bool,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

impl Model {
    pub fn new(owner: UserId, network: String, release: String, now: Timestamp) -> Self {
        Self {
            id: ModelId::random(),
            owner,
            about: About::default(),
            network,
            release,
            encryption_key: DEFAULT_ENCRYPTION_KEY.to_owned().into(),
            has_borrowed_key: false,
            datasets: ModelDatasets::default(),
            pretrained: Vec::new(),
            metric: None,
            checkpoint: CheckpointChoice::default(),
            workspace: None,
            built_in: None,
            automl: Automl::default(),
            published: false,
            created_at: now,
            updated_at: now,
        }
    }

    /// Only its owner is shown it.
    pub fn key_shown_to(&self, user: UserId) -> Option<&str> {
        (user == self.owner && !self.has_borrowed_key).then(|| self.encryption_key.expose())
    }

    pub fn set_key(&mut self, key: Option<String>) {
        if let Some(key) = key {
            (self.encryption_key, self.has_borrowed_key) = (key.into(), false);
        }
    }

    pub fn goal(&self) -> Option<Goal> {
        self.checkpoint.goal_for(self.metric.as_deref())
    }

    /// For the metric that it has now.
    pub fn set_goal(&mut self, goal: Option<Goal>) {
        self.checkpoint.set_goal(self.metric.clone(), goal);
    }
}

/// Where one of the catalogue's pretrained models comes from.
#[derive(Clone, Debug, Serialize, utoipa::ToSchema)]
pub struct BuiltIn {
    /// `org[/team]/model:version`.
    pub ngc_path: String,
    pub version: String,
    /// Comma-separated words that pick some of the download's files; TAO's `additional_id_info`.
    pub variant: Option<String>,
    /// Weights for the backbone alone, not the whole network.
    pub is_backbone: bool,
}

/// What TAO's trainers use when given no key.
pub const DEFAULT_ENCRYPTION_KEY: &str = "tlt_encode";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelDatasets {
    pub train: Vec<DatasetId>,
    pub eval: Option<DatasetId>,
    pub inference: Option<DatasetId>,
    pub calibration: Option<DatasetId>,
}

impl ModelDatasets {
    /// The datasets that say which classes the model has.
    pub fn with_classes(&self) -> Vec<DatasetId> {
        if self.train.is_empty() { self.eval.into_iter().collect() } else { self.train.clone() }
    }

    pub fn remove(&mut self, id: DatasetId) {
        self.train.retain(|used| *used != id);
        for single in [&mut self.eval, &mut self.inference, &mut self.calibration] {
            single.take_if(|used| *used == id);
        }
    }

    /// Each dataset with the name of the field that holds it.
    pub fn by_field(&self) -> impl Iterator<Item = (&'static str, DatasetId)> + '_ {
        let single = [
            ("eval_dataset", self.eval),
            ("inference_dataset", self.inference),
            ("calibration_dataset", self.calibration),
        ];
        let train = self.train.iter().map(|id| ("train_datasets", *id));
        train.chain(single.into_iter().filter_map(|(field, id)| Some((field, id?))))
    }
}

/// Which of a parent's checkpoints a child job gets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointChoice {
    pub method: CheckpointMethod,
    /// For [`CheckpointMethod::Epoch`], by parent job.
    pub epochs: BTreeMap<JobId, u32>,
    /// With the metric that it was given for, so that it cannot be taken for another's.
    #[serde(default)]
    goal: Option<(Option<String>, Goal)>,
}

impl CheckpointChoice {
    pub fn set_goal(&mut self, metric: Option<String>, goal: Option<Goal>) {
        self.goal = goal.map(|goal| (metric, goal));
    }

    pub fn goal_for(&self, metric: Option<&str>) -> Option<Goal> {
        self.goal.as_ref().filter(|(own, _)| own.as_deref() == metric).map(|(_, goal)| *goal)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointMethod {
    #[default]
    Best,
    Latest,
    Epoch,
}

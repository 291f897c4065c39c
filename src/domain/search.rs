//! What is stored of a search and its trials. `automl` has the algorithms that work on it.

use std::{cmp::Ordering, collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{failure::Failure, ids::JobId, resources::Resources, spec_path};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Search {
    pub searcher: Searcher,
    /// The metric's name, then any other that a trainer may report it under. Empty for a grid that ranks nothing.
    pub metrics: Vec<String>,
    pub parallel: Option<u32>,
    pub keep_checkpoints: bool,
    /// Where a network's spec keeps its epochs.
    pub keys: Keys,
    /// As the spec has them.
    pub epochs: Option<u32>,
    /// Each trial's. The search itself holds nothing.
    pub resources: Resources,
    #[serde(rename = "story")]
    pub log_tail: LogTail,
}

/// The newest lines of a search's log and their place in it. They are committed with the step that they tell of,
/// so that after a crash they can be written again, and still appear once.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogTail {
    pub offset: u64,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredTrial {
    pub search: JobId,
    /// From 0.
    pub number: usize,
    pub trial: Trial,
    /// How long it is to have trained after its latest run, if the search decides that.
    pub epochs: Option<u32>,
    pub best_epoch: Option<u32>,
    pub failure: Option<Failure>,
}

/// Where a train spec keeps the settings that every network has under its own name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Keys {
    pub epochs: Option<String>,
    pub batch_size: Option<String>,
    pub learning_rate: Option<String>,
    /// Epochs between checkpoints or validations; a short trial must lower them to get any.
    pub intervals: Vec<String>,
}

impl Keys {
    /// A training must validate at least once, and one whose length was `chosen` must save its last epoch.
    pub fn set_epochs(&self, spec: &mut Value, chosen: Option<u32>) {
        let Some(key) = &self.epochs else { return };
        if let Some(epochs) = chosen {
            spec_path::set(spec, key, epochs.into());
        }
        let Some(epochs) = spec_path::get(spec, key).and_then(Value::as_u64) else { return };
        for key in &self.intervals {
            let Some(interval) = spec_path::get(spec, key).and_then(Value::as_u64) else { continue };
            let fits = |interval: &u64| chosen.is_none() || epochs.is_multiple_of(*interval);
            if let Some(interval) = (1..=interval.min(epochs)).rev().find(fits) {
                spec_path::set(spec, key, interval.into());
            }
        }
    }

    pub fn limit_epochs(&self, spec: &mut Value, most: u32) -> Result<(), String> {
        let epochs = self.epochs.as_ref().and_then(|key| spec_path::get(spec, key)?.as_u64());
        let epochs =
            epochs.ok_or("this training does not count epochs, so it cannot stop at one; shorten it in its spec")?;
        if epochs > most.into() {
            self.set_epochs(spec, Some(most));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Searcher {
    pub algorithm: Algorithm,
    pub goal: Goal,
    /// Lowered to the number of trials once the space is used up.
    pub max_trials: usize,
    pub seed: u64,
    pub ladder: Ladder,
    pub space: Space,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    Bayesian,
    Hyperband,
    Asha,
    Random,
    Grid,
}

impl Algorithm {
    pub const ALL: [Self; 5] = [Self::Bayesian, Self::Hyperband, Self::Asha, Self::Random, Self::Grid];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bayesian => "bayesian",
            Self::Hyperband => "hyperband",
            Self::Asha => "asha",
            Self::Random => "random",
            Self::Grid => "grid",
        }
    }

    /// Whether the search sets each trial's number of epochs.
    pub fn promotes(self) -> bool {
        matches!(self, Self::Hyperband | Self::Asha)
    }
}

impl FromStr for Algorithm {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|algorithm| algorithm.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| format!("unknown search algorithm `{name}`; use {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// All that a searcher knows of a trial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub params: Params,
    pub state: TrialState,
    /// The metric after each run: the first, and one more for each promotion.
    pub results: Vec<f64>,
}

impl Trial {
    /// The latest result, unless the trial has failed.
    pub fn value(&self) -> Option<f64> {
        self.results.last().copied().filter(|_| self.state != TrialState::Failed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TrialState {
    /// Its result is still to come; its job may be queued or paused.
    Running,
    Finished,
    Failed,
}

/// Which way a metric is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Min,
    Max,
}

impl Goal {
    /// The value as something to minimise.
    pub fn loss(self, value: f64) -> f64 {
        match self {
            Self::Min => value,
            Self::Max => -value,
        }
    }

    /// Sorts the better value first.
    pub fn rank(self, a: f64, b: f64) -> Ordering {
        self.loss(a).total_cmp(&self.loss(b))
    }
}

/// The rungs that trials climb, each `reduction_factor` times as many epochs as the one below.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ladder {
    /// The top rung, in units of `epoch_multiplier` epochs.
    pub max_epochs: u32,
    pub reduction_factor: u32,
    pub epoch_multiplier: u32,
}

/// One trial's values, by parameter name.
pub type Params = Map<String, Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Space {
    pub dimensions: Vec<Dimension>,
    /// Pairs of parameters of which the first must stay below the second.
    pub orderings: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dimension {
    pub name: String,
    pub domain: Domain,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Domain {
    /// Both ends are included. With a `step`, only multiples of it.
    Range { min: f64, max: f64, log: bool, step: Option<f64> },
    /// A weight is an option's relative chance in a random draw.
    Options { options: Vec<Value>, weights: Vec<f64> },
}

/// A model's standing order to search whenever it is trained, which is how TAO's clients ask for AutoML.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Automl {
    pub enabled: bool,
    pub algorithm: Option<Algorithm>,
    /// The number of trials for `bayesian` and `random`.
    pub max_recommendations: Option<u32>,
    /// The number of trials for any algorithm.
    pub max_trials: Option<u32>,
    pub parallel: Option<u32>,
    pub max_epochs: Option<u32>,
    pub reduction_factor: Option<u32>,
    pub epoch_multiplier: Option<u32>,
    pub keep_checkpoints: bool,
    /// Searched in place of the network's default parameters.
    pub parameters: Vec<String>,
    pub add: Vec<String>,
    pub remove: Vec<String>,
    /// Lets `parameters` and `add` name those that the catalogue marks as not to be searched.
    pub allow_disabled: bool,
    /// In place of the catalogue's ranges.
    pub ranges: BTreeMap<String, SearchRange>,
}

/// Either `min` and `max`, or `options`. For a network's parameter, the catalogue supplies what is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SearchRange {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<bool>,
    /// Only multiples of this; a whole number gives integers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub options: Option<Vec<Value>>,
    /// Each option's relative chance in a random draw.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<Vec<f64>>,
    /// Another parameter of the space that this one stays below.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub below: Option<String>,
}

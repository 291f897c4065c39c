//! A search's settings as this API takes and shows them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};
use utoipa::ToSchema;

use super::metrics_view::plain;
use crate::{
    automl::SearchRequest,
    domain::search::{Algorithm, Automl, Goal, SearchRange},
};

/// Makes a job into a search, whose trials are copies of that job with other values.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SearchRequest)]
pub struct SearchFields {
    /// `bayesian` (the default), `hyperband`, `asha`, `random` or `grid`.
    algorithm: Option<String>,
    /// The name of one of a trial's curves. A model's own metric, or its network's, by default. A grid needs none.
    metric: Option<String>,
    /// Needed unless the metric is the network's main one, or has the name of a usual measure.
    goal: Option<Goal>,
    max_trials: Option<u32>,
    /// The most trials at once. By default, as many as the pool will start.
    parallel: Option<u32>,
    seed: Option<u64>,
    /// By parameter. A network has a default space.
    space: Option<BTreeMap<String, RangeFields>>,
    /// For `hyperband` and `asha`: how long the best trials train, in units of `epoch_multiplier` epochs.
    max_epochs: Option<u32>,
    /// For `hyperband` and `asha`: one trial in this many is promoted.
    reduction_factor: Option<u32>,
    epoch_multiplier: Option<u32>,
    /// Whether trials that lost keep their checkpoints. By default a command's do and a network's do only in a grid.
    keep_checkpoints: Option<bool>,
}

/// A model's standing order to search whenever it is trained, which is how TAO's clients ask for AutoML.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Automl)]
pub struct AutomlFields {
    enabled: bool,
    algorithm: Option<Algorithm>,
    /// The number of trials for `bayesian` and `random`.
    max_recommendations: Option<u32>,
    /// The number of trials for any algorithm.
    max_trials: Option<u32>,
    parallel: Option<u32>,
    max_epochs: Option<u32>,
    reduction_factor: Option<u32>,
    epoch_multiplier: Option<u32>,
    keep_checkpoints: bool,
    /// Searched in place of the network's default parameters.
    parameters: Vec<String>,
    add: Vec<String>,
    remove: Vec<String>,
    /// Lets `parameters` and `add` name those that the catalogue marks as not to be searched.
    allow_disabled: bool,
    /// In place of the catalogue's ranges.
    ranges: BTreeMap<String, RangeFields>,
}

/// Either `min` and `max`, or `options`. For a network's parameter, the catalogue supplies what is left out.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SearchRange)]
pub struct RangeFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    min: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    log: Option<bool>,
    /// Only multiples of this; a whole number gives integers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    step: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    options: Option<Vec<Value>>,
    /// Each option's relative chance in a random draw.
    #[serde(skip_serializing_if = "Option::is_none")]
    weights: Option<Vec<f64>>,
    /// Another parameter of the space that this one stays below.
    #[serde(skip_serializing_if = "Option::is_none")]
    below: Option<String>,
}

/// A space's ranges, to or from this API's form.
pub fn ranges<A, B: From<A>>(space: BTreeMap<String, A>) -> BTreeMap<String, B> {
    space.into_iter().map(|(name, range)| (name, range.into())).collect()
}

impl From<SearchFields> for SearchRequest {
    fn from(from: SearchFields) -> Self {
        Self {
            algorithm: from.algorithm,
            metric: from.metric,
            goal: from.goal,
            max_trials: from.max_trials,
            parallel: from.parallel,
            seed: from.seed,
            space: from.space.map(ranges),
            max_epochs: from.max_epochs,
            reduction_factor: from.reduction_factor,
            epoch_multiplier: from.epoch_multiplier,
            keep_checkpoints: from.keep_checkpoints,
        }
    }
}

impl From<AutomlFields> for Automl {
    fn from(from: AutomlFields) -> Self {
        Self {
            enabled: from.enabled,
            algorithm: from.algorithm,
            max_recommendations: from.max_recommendations,
            max_trials: from.max_trials,
            parallel: from.parallel,
            max_epochs: from.max_epochs,
            reduction_factor: from.reduction_factor,
            epoch_multiplier: from.epoch_multiplier,
            keep_checkpoints: from.keep_checkpoints,
            parameters: from.parameters,
            add: from.add,
            remove: from.remove,
            allow_disabled: from.allow_disabled,
            ranges: ranges(from.ranges),
        }
    }
}

impl From<Automl> for AutomlFields {
    fn from(from: Automl) -> Self {
        Self {
            enabled: from.enabled,
            algorithm: from.algorithm,
            max_recommendations: from.max_recommendations,
            max_trials: from.max_trials,
            parallel: from.parallel,
            max_epochs: from.max_epochs,
            reduction_factor: from.reduction_factor,
            epoch_multiplier: from.epoch_multiplier,
            keep_checkpoints: from.keep_checkpoints,
            parameters: from.parameters,
            add: from.add,
            remove: from.remove,
            allow_disabled: from.allow_disabled,
            ranges: ranges(from.ranges),
        }
    }
}

impl From<RangeFields> for SearchRange {
    fn from(from: RangeFields) -> Self {
        Self {
            min: from.min,
            max: from.max,
            log: from.log,
            step: from.step.and_then(|step| step.as_f64()),
            options: from.options,
            weights: from.weights,
            below: from.below,
        }
    }
}

impl From<SearchRange> for RangeFields {
    fn from(from: SearchRange) -> Self {
        Self {
            min: from.min,
            max: from.max,
            log: from.log,
            step: from.step.map(plain),
            options: from.options,
            weights: from.weights,
            below: from.below,
        }
    }
}

//! A search as a user asks for it, and the checks that turn it into one that can run.

use std::collections::BTreeMap;

use super::ranges::Spec;
use crate::domain::{
    resources::Resources,
    search::{Algorithm, Automl, Dimension, Domain, Goal, Ladder, LogTail, Search, SearchRange, Searcher, Space},
};

pub const DEFAULT_TRIALS: u32 = 20;
pub const DEFAULT_LADDER: Ladder = Ladder { max_epochs: 27, reduction_factor: 3, epoch_multiplier: 1 };
/// Where a command's trial finds its values.
pub const PARAMS_FILE: &str = "params.json";
/// The key there that says how long to train, when the search decides that.
pub const EPOCHS_PARAM: &str = "epochs";

const MAX_TRIALS: u32 = 2000;
const MAX_DIMENSIONS: usize = 64;
const MAX_OPTIONS: usize = 256;
const MAX_SPACE_BYTES: usize = 64 * 1024;
const MAX_NAME_BYTES: usize = 200;

/// Makes a job into a search, whose trials are copies of that job with other values.
#[derive(Clone, Debug, Default)]
#[cfg_attr(test, derive(serde::Deserialize))]
pub struct SearchRequest {
    pub algorithm: Option<String>,
    pub metric: Option<String>,
    pub goal: Option<Goal>,
    pub max_trials: Option<u32>,
    pub parallel: Option<u32>,
    pub seed: Option<u64>,
    pub space: Option<BTreeMap<String, SearchRange>>,
    pub max_epochs: Option<u32>,
    pub reduction_factor: Option<u32>,
    pub epoch_multiplier: Option<u32>,
    pub keep_checkpoints: Option<bool>,
}

impl SearchRange {
    pub(super) fn domain(&self) -> Result<Domain, String> {
        match self {
            Self { options: Some(options), .. } if options.len() > MAX_OPTIONS => {
                Err(format!("it may have at most {MAX_OPTIONS} options"))
            }
            Self { step: Some(step), .. } if *step <= 0.0 => Err("`step` must be above 0".to_owned()),
            Self { options: Some(options), min: None, max: None, log: None, step: None, weights, .. } => {
                Domain::options(options.clone(), weights.clone())
            }
            Self { options: None, weights: None, min: Some(min), max: Some(max), log, step, .. } => {
                Domain::range(*min, *max, log.unwrap_or(false), *step)
            }
            _ => Err("give either `min` and `max`, or `options`".to_owned()),
        }
    }
}

impl From<&Domain> for SearchRange {
    fn from(domain: &Domain) -> Self {
        match domain.clone() {
            // A step can leave one value, which as a range would be refused.
            Domain::Range { min, max, .. } if min == max => {
                Self { options: Some(vec![domain.value(0.0)]), ..Self::default() }
            }
            Domain::Range { min, max, log, step } => {
                Self { min: Some(min), max: Some(max), log: Some(log), step, ..Self::default() }
            }
            Domain::Options { options, weights } => {
                let are_even = weights.iter().all(|weight| *weight == weights[0]);
                Self { options: Some(options), weights: (!are_even).then_some(weights), ..Self::default() }
            }
        }
    }
}

impl Search {
    /// With what the catalogue supplied.
    pub fn ranges(&self) -> BTreeMap<String, SearchRange> {
        let Space { dimensions, orderings } = &self.searcher.space;
        let ranges = dimensions.iter().map(|Dimension { name, domain }| {
            let below = orderings.iter().find(|(low, _)| low == name).map(|(_, high)| high.clone());
            (name.clone(), SearchRange { below, ..domain.into() })
        });
        ranges.collect()
    }
}

impl From<&Search> for SearchRequest {
    fn from(search: &Search) -> Self {
        let Searcher { algorithm, goal, max_trials, seed, ladder, .. } = search.searcher;
        Self {
            algorithm: Some(algorithm.name().to_owned()),
            metric: search.metrics.first().cloned(),
            goal: search.metrics.first().map(|_| goal),
            max_trials: max_trials.try_into().ok(),
            parallel: search.parallel,
            seed: Some(seed),
            space: Some(search.ranges()),
            max_epochs: Some(ladder.max_epochs),
            reduction_factor: Some(ladder.reduction_factor),
            epoch_multiplier: Some(ladder.epoch_multiplier),
            keep_checkpoints: Some(search.keep_checkpoints),
        }
    }
}

impl SearchRequest {
    /// These changes laid over the settings of an `old` search, less what only followed from a setting that changes.
    pub fn over(self, old: &Search) -> Self {
        let (searcher, mut kept) = (&old.searcher, Self::from(old));
        let algorithm = self.algorithm.as_deref();
        let is_other_algorithm = algorithm.is_some_and(|name| name.parse::<Algorithm>() != Ok(searcher.algorithm));
        if is_other_algorithm {
            (kept.max_epochs, kept.keep_checkpoints) = (None, None);
        }
        if is_other_algorithm || searcher.space.grid_size(MAX_TRIALS as usize) == Ok(searcher.max_trials) {
            kept.max_trials = None;
        }
        if self.metric.is_some() && self.metric != kept.metric {
            kept.goal = None;
        }
        Self {
            algorithm: self.algorithm.or(kept.algorithm),
            metric: self.metric.or(kept.metric),
            goal: self.goal.or(kept.goal),
            max_trials: self.max_trials.or(kept.max_trials),
            parallel: self.parallel.or(kept.parallel),
            seed: self.seed.or(kept.seed),
            space: Some(kept.space.into_iter().chain(self.space).flatten().collect()),
            max_epochs: self.max_epochs.or(kept.max_epochs),
            reduction_factor: self.reduction_factor.or(kept.reduction_factor),
            epoch_multiplier: self.epoch_multiplier.or(kept.epoch_multiplier),
            keep_checkpoints: self.keep_checkpoints.or(kept.keep_checkpoints),
        }
    }

    pub fn is_grid(&self) -> bool {
        self.algorithm.as_deref().is_some_and(|name| name.parse() == Ok(Algorithm::Grid))
    }

    /// `spec` is `None` for a command. `resources` are each trial's.
    pub fn resolve(self, spec: Option<&Spec>, resources: Resources, spare_seed: u64) -> Result<Search, String> {
        let algorithm = self.algorithm.as_deref().map_or(Ok(Algorithm::Bayesian), str::parse)?;
        let ladder = self.ladder(algorithm, spec)?;
        let space = self.space(spec, algorithm.promotes().then(|| ladder.epochs(0)));
        let is_grid = algorithm == Algorithm::Grid;
        let usual_trials = match algorithm {
            Algorithm::Grid => space.as_ref().map_err(String::clone)?.grid_size(MAX_TRIALS as usize)?,
            Algorithm::Bayesian | Algorithm::Random => DEFAULT_TRIALS as usize,
            Algorithm::Hyperband => ladder.full_round(),
            Algorithm::Asha => ladder.max_epochs.max(DEFAULT_TRIALS) as usize,
        };
        let max_trials = within("max_trials", self.max_trials, 1, MAX_TRIALS)?;
        let max_trials = max_trials.map_or(usual_trials.min(MAX_TRIALS as usize), |count| count as usize);
        let max_trials = if is_grid { max_trials.min(usual_trials) } else { max_trials };
        let (metrics, goal) = match (spec, &self.metric) {
            (_, Some(metric)) if metric.trim().is_empty() || metric.len() > MAX_NAME_BYTES => {
                return Err(format!("`metric` must be a name of 1 to {MAX_NAME_BYTES} bytes"));
            }
            (_, None) if is_grid && self.goal.is_none() && !spec.is_some_and(Spec::has_usual_metric) => {
                (Vec::new(), Goal::Min)
            }
            (Some(spec), metric) => spec.metrics(metric.as_deref(), self.goal)?,
            (None, Some(metric)) => (vec![metric.clone()], Goal::for_metric(metric, self.goal, None)?),
            (None, None) => {
                return Err("give a `metric`, as the command names it in status.json or to TensorBoard".to_owned());
            }
        };
        let seed = self.seed.unwrap_or(spare_seed);
        let searcher = Searcher { algorithm, goal, max_trials, seed, ladder, space: space? };
        if searcher.space.draw(&mut searcher.rng(0)).is_none() {
            let pairs: Vec<_> = searcher.space.orderings.iter().map(|(a, b)| format!("`{a}` below `{b}`")).collect();
            return Err(format!("the space is empty: its ranges leave no room for {}", pairs.join(" and ")));
        }
        Ok(Search {
            searcher,
            metrics,
            parallel: within("parallel", self.parallel, 1, MAX_TRIALS)?,
            keep_checkpoints: self.keep_checkpoints.unwrap_or(spec.is_none() || is_grid),
            keys: spec.map(|spec| spec.network.keys.clone()).unwrap_or_default(),
            epochs: spec.and_then(Spec::epochs),
            resources,
            log_tail: LogTail::default(),
        })
    }

    fn ladder(&self, algorithm: Algorithm, spec: Option<&Spec>) -> Result<Ladder, String> {
        let own_epochs = match spec.filter(|_| algorithm.promotes()) {
            Some(spec) if !spec.takes_epochs() => {
                let name = algorithm.name();
                return Err(format!("{name} needs a number of epochs to set, and this job has none; use bayesian"));
            }
            spec => spec.and_then(Spec::epochs),
        };
        let epoch_multiplier = within("epoch_multiplier", self.epoch_multiplier, 1, 10_000)?.unwrap_or(1);
        let usual_epochs = own_epochs.map_or(DEFAULT_LADDER.max_epochs, |epochs| epochs / epoch_multiplier);
        Ok(Ladder {
            max_epochs: within("max_epochs", self.max_epochs, 1, 100_000)?.unwrap_or(usual_epochs.clamp(1, 100_000)),
            reduction_factor: within("reduction_factor", self.reduction_factor, 2, 100)?
                .unwrap_or(DEFAULT_LADDER.reduction_factor),
            epoch_multiplier,
        })
    }

    /// `fewest_epochs` is set when the search decides how long trials train.
    fn space(&self, spec: Option<&Spec>, fewest_epochs: Option<u32>) -> Result<Space, String> {
        let ranges = self.space.clone().or(spec.map(Spec::default_space)).unwrap_or_default();
        if ranges.len() > MAX_DIMENSIONS || serde_json::to_vec(&ranges).map_or(0, |json| json.len()) > MAX_SPACE_BYTES {
            return Err(format!("`space` may have at most {MAX_DIMENSIONS} parameters and {MAX_SPACE_BYTES} bytes"));
        }
        let epochs_name = spec.map_or(Some(EPOCHS_PARAM), |spec| spec.network.keys.epochs.as_deref());
        let mut space = Space::default();
        for (name, range) in &ranges {
            let domain = match spec {
                _ if name.is_empty() || name.contains(char::is_control) => Err("that is not a name".to_owned()),
                _ if fewest_epochs.is_some() && epochs_name == Some(name) => Err("this algorithm sets it".to_owned()),
                Some(spec) => spec.domain(name, range, &ranges, fewest_epochs),
                None => range.domain().map(Some),
            };
            let domain = domain.map_err(|why| format!("cannot search `{name}`: {why}"))?;
            space.dimensions.extend(domain.map(|domain| Dimension { name: name.clone(), domain }));
            if let Some(other) = &range.below {
                if !ranges.contains_key(other) {
                    return Err(format!("`{name}` is to stay below `{other}`, which is not in the space"));
                }
                space.orderings.push((name.clone(), other.clone()));
            }
        }
        space.orderings.extend(spec.into_iter().flat_map(Spec::orderings));
        let is_searched = |name: &String| space.dimensions.iter().any(|dimension| dimension.name == *name);
        space.orderings.retain(|(low, high)| is_searched(low) && is_searched(high));
        if space.dimensions.is_empty() {
            return Err("there is nothing to search; name at least one parameter and its range".to_owned());
        }
        Ok(space)
    }
}

fn within(field: &str, value: Option<u32>, least: u32, most: u32) -> Result<Option<u32>, String> {
    match value {
        Some(value) if !(least..=most).contains(&value) => {
            Err(format!("`{field}` must be from {least} to {most}, not {value}"))
        }
        _ => Ok(value),
    }
}

impl Automl {
    pub fn request(&self, spec: &Spec) -> Result<SearchRequest, String> {
        let mut space = if self.parameters.is_empty() { spec.default_space() } else { BTreeMap::new() };
        for name in self.parameters.iter().chain(&self.add) {
            if spec.parameter(name)?.search == Some(false) && !self.allow_disabled {
                return Err(format!(
                    "`{name}` is marked as not to be searched; set `override_automl_disabled_params` to search it"
                ));
            }
            space.entry(name.clone()).or_default();
        }
        for (name, range) in &self.ranges {
            spec.parameter(name)?;
            space.entry(name.clone()).and_modify(|usual| *usual = range.clone());
        }
        for name in &self.remove {
            spec.parameter(name)?;
            space.remove(name);
        }
        let is_counted = matches!(self.algorithm, None | Some(Algorithm::Bayesian | Algorithm::Random));
        Ok(SearchRequest {
            algorithm: self.algorithm.map(|algorithm| algorithm.name().to_owned()),
            max_trials: self.max_trials.or(self.max_recommendations.filter(|_| is_counted)),
            parallel: self.parallel,
            space: Some(space),
            max_epochs: self.max_epochs.or(Some(DEFAULT_LADDER.max_epochs)),
            reduction_factor: self.reduction_factor,
            epoch_multiplier: self.epoch_multiplier,
            keep_checkpoints: Some(self.keep_checkpoints),
            ..SearchRequest::default()
        })
    }
}

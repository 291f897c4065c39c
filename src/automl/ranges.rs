//! What to search in a network's spec, from what the catalogue knows of each parameter.
//!
//! NVIDIA's limits say what is legal, not what is worth trying: most learning rates run from 0 to 1 or to infinity.
//! Such a range is centred on the spec's own value instead.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::goals::metric_name;
use crate::{
    catalog::{Action, Kind, Network, Parameter, is_training},
    domain::{
        search::{Domain, Goal, SearchRange},
        spec_path,
    },
};

/// A range whose ends differ by this factor is searched on a log scale.
const LOG_RATIO: f64 = 100.0;
/// Trainers each have their own name for what TAO's clients call `loss`.
const LOSSES: [&str; 4] = ["loss", "val_loss", "validation_loss", "train_loss"];

/// The job that a search varies.
pub struct Spec<'a> {
    pub network: &'a Network,
    pub action: &'a Action,
    pub values: &'a Value,
    /// The model's own choice.
    pub metric: Option<&'a str>,
    /// The model's word on that metric.
    pub goal: Option<Goal>,
}

impl Spec<'_> {
    pub fn parameter(&self, name: &str) -> Result<&Parameter, String> {
        let shown = || self.action.parameters().iter().filter(|parameter| parameter.kind != Kind::Hidden);
        shown().find(|parameter| parameter.path == name).ok_or_else(|| {
            let nearest = spec_path::nearest(name, shown().map(|parameter| parameter.path.as_str()));
            let hint = nearest.map(|nearest| format!("; the nearest is `{nearest}`")).unwrap_or_default();
            format!("{} has no parameter `{name}`{hint}", self.action)
        })
    }

    /// Whether the job is sure to report a metric that trials can be ranked by, though the search names none.
    pub(super) fn has_usual_metric(&self) -> bool {
        self.network.automl && is_training(&self.action.name)
    }

    /// The names that a trial may report the metric under, in order of preference, and which way it is better.
    pub(super) fn metrics(&self, asked: Option<&str>, goal: Option<Goal>) -> Result<(Vec<String>, Goal), String> {
        let name = metric_name(asked.or(self.metric), self.network);
        let goal = goal.or(self.goal.filter(|_| name == metric_name(self.metric, self.network)));
        let names = if name == "loss" { LOSSES.map(str::to_owned).into() } else { vec![name.to_owned()] };
        Ok((names, Goal::for_metric(name, goal, Some(self.network))?))
    }

    /// Also where their number is left to follow from the data.
    pub(super) fn takes_epochs(&self) -> bool {
        let is_training = crate::catalog::is_training(&self.action.name);
        let key = self.network.keys.epochs.as_ref().filter(|_| is_training);
        self.epochs().is_some() || key.is_some_and(|key| self.action.parameter(key).is_some())
    }

    pub(super) fn epochs(&self) -> Option<u32> {
        spec_path::get(self.values, self.network.keys.epochs.as_ref()?)?.as_u64()?.try_into().ok()
    }

    /// Leaves out a parameter whose section the spec lacks, such as that of an optimiser which is not in use.
    pub(super) fn default_space(&self) -> BTreeMap<String, SearchRange> {
        let applies = |parameter: &&Parameter| {
            let section = parameter.path.rsplit_once('.').map(|(section, _)| spec_path::get(self.values, section));
            let is_epochs = self.network.keys.epochs.as_ref() == Some(&parameter.path);
            parameter.search == Some(true) && parameter.kind != Kind::Hidden && section != Some(None) && !is_epochs
        };
        self.action.parameters().iter().filter(applies).map(|found| (found.path.clone(), Default::default())).collect()
    }

    /// `None` for one of the default parameters that has no sensible range in this spec.
    pub(super) fn domain(
        &self,
        name: &str,
        asked: &SearchRange,
        searched: &BTreeMap<String, SearchRange>,
        fewest_epochs: Option<u32>,
    ) -> Result<Option<Domain>, String> {
        let parameter = self.parameter(name)?;
        let has_ends = asked.min.is_some() || asked.max.is_some();
        if asked.options.is_some() {
            return asked.domain().map(Some);
        }
        if matches!(parameter.kind, Kind::Integer | Kind::OrderedInt)
            && asked.step.is_some_and(|step| step.fract() != 0.0)
        {
            return Err("it is an integer, so its `step` must be a whole number".to_owned());
        }
        let mut usual = self.usual_range(parameter);
        if usual.options.is_some() && !has_ends {
            return SearchRange { weights: asked.weights.clone().or(usual.weights), ..usual }.domain().map(Some);
        }
        for (low, high) in self.orderings() {
            let other = if low == name { &high } else { &low };
            let is_epochs = self.network.keys.epochs.as_ref() == Some(other);
            let fixed = fewest_epochs.filter(|_| is_epochs).map(f64::from).or_else(|| self.number(other));
            let Some(fixed) = fixed.filter(|_| !searched.contains_key(other)) else { continue };
            let margin = if usual.step.is_some() { 1.0 } else { fixed.abs() / 1000.0 };
            if low == name {
                usual.max = usual.max.map(|max| max.min(fixed - margin));
            } else if high == name {
                usual.min = usual.min.map(|min| min.max(fixed + margin));
            }
        }
        let (min, max) = (asked.min.or(usual.min), asked.max.or(usual.max));
        let is_wide = min.zip(max).is_some_and(|(min, max)| min > 0.0 && max >= min * LOG_RATIO);
        let log = asked.log.unwrap_or(is_wide || (usual.log == Some(true) && min > Some(0.0)));
        let range = SearchRange { min, max, log: Some(log), step: asked.step.or(usual.step), ..asked.clone() };
        match range.domain() {
            Err(_) if parameter.search == Some(true) && *asked == SearchRange::default() => Ok(None),
            domain => domain.map(Some),
        }
    }

    fn value(&self, name: &str) -> Option<&Value> {
        spec_path::get(self.values, name).filter(|value| !value.is_null())
    }

    fn number(&self, name: &str) -> Option<f64> {
        self.value(name)?.as_f64()
    }

    /// The catalogue's range, made finite. Empty where there is nothing to go by.
    pub fn usual_range(&self, parameter: &Parameter) -> SearchRange {
        let listed = |options: Vec<Value>| SearchRange {
            weights: Some(parameter.weights.clone()).filter(|weights| weights.len() == options.len()),
            options: Some(options),
            ..SearchRange::default()
        };
        let value = self.value(&parameter.path);
        match parameter.kind {
            _ if !parameter.options().is_empty() => listed(parameter.options().to_vec()),
            Kind::Boolean => listed(vec![json!(false), json!(true)]),
            Kind::Array => self.lists(parameter).map(listed).unwrap_or_default(),
            Kind::Integer | Kind::OrderedInt => {
                let range = integers(parameter, value.and_then(Value::as_f64));
                if parameter.condition.as_deref().is_none_or(|condition| condition.replace(' ', "") != "^2") {
                    return range;
                }
                let is_in_range = |power: &u32| (range.min..=range.max).contains(&Some(f64::from(*power)));
                listed((0..31).map(|exponent| 1 << exponent).filter(is_in_range).map(Value::from).collect())
            }
            Kind::Number => reals(parameter, value.and_then(Value::as_f64)),
            Kind::Any if value.is_some_and(Value::is_number) => reals(parameter, value.and_then(Value::as_f64)),
            _ => SearchRange::default(),
        }
    }

    /// A few whole lists to choose from, for each of NVIDIA's kinds of list.
    fn lists(&self, parameter: &Parameter) -> Option<Vec<Value>> {
        let own = || self.value(&parameter.path)?.as_array()?.iter().map(Value::as_u64).collect::<Option<Vec<u64>>>();
        let mut lists: Vec<Vec<u64>> = match parameter.list_kind.as_deref()? {
            // Blocks to freeze.
            "list_1_backbone" => (0..4).map(|count| (0..count).collect()).collect(),
            // Epochs at which the learning rate drops: the same pattern, ending earlier or later in the run.
            "list_2" => {
                let (steps, epochs) = (own()?, f64::from(self.epochs()?));
                let last = *steps.last().filter(|last| **last > 0)? as f64;
                let ending_at = |share: f64| {
                    let moved = steps.iter().map(|step| (*step as f64 / last * share * epochs).max(1.0) as u64);
                    moved.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
                };
                [0.5, 0.7, 0.9].map(ending_at).into()
            }
            // A square kernel, whose side is odd.
            "list_3" => (3..=*own()?.first()?.min(&63)).step_by(4).map(|side| vec![side, side]).collect(),
            _ => return None,
        };
        lists.dedup();
        Some(lists.into_iter().map(Value::from).collect()).filter(|lists: &Vec<_>| !lists.is_empty())
    }

    /// Pairs of numbers of which the first must stay below the second. The catalogue seldom says which is which,
    /// but its defaults show it.
    pub(super) fn orderings(&self) -> Vec<(String, String)> {
        let parameters = self.action.parameters();
        let ordering = |parameter: &Parameter| {
            let condition = parameter.condition.as_deref().unwrap_or_default();
            let name = parameter.depends_on.as_deref().or(condition.strip_prefix('<'))?;
            let name = name.trim_start_matches(['<', '>', '=', ' ']);
            let by_ending = || parameters.iter().find(|other| other.path.ends_with(&format!(".{name}")));
            let other = parameters.iter().find(|other| other.path == name).or_else(by_ending)?;
            let (own, theirs) = (parameter.default.as_ref()?.as_f64()?, other.default.as_ref()?.as_f64()?);
            let pair = (parameter.path.clone(), other.path.clone());
            Some(if own > theirs || condition.starts_with("> depends") { (pair.1, pair.0) } else { pair })
        };
        parameters.iter().filter_map(ordering).collect()
    }
}

/// The catalogue's ends in order; a few of NVIDIA's are the wrong way round.
fn limits(parameter: &Parameter) -> (Option<f64>, Option<f64>) {
    match (parameter.min(), parameter.max()) {
        (Some(min), Some(max)) if min > max => (Some(max), Some(min)),
        limits => limits,
    }
}

fn integers(parameter: &Parameter, value: Option<f64>) -> SearchRange {
    let multiple = parameter.condition.as_deref().and_then(|text| text.strip_prefix('/')?.trim().parse().ok());
    let (min, max) = match (limits(parameter), value.filter(|value| *value > 0.0)) {
        ((Some(min), Some(max)), _) => (Some(min), Some(max)),
        ((min, max), Some(value)) => {
            (Some((value / 2.0).max(min.unwrap_or(1.0))), Some((value * 2.0).min(max.unwrap_or(f64::INFINITY))))
        }
        (limits, None) => limits,
    };
    SearchRange { min, max, step: multiple.or(Some(1.0)), ..SearchRange::default() }
}

fn reals(parameter: &Parameter, value: Option<f64>) -> SearchRange {
    let name = parameter.path.rsplit('.').next().unwrap_or_default();
    let is_rate =
        name.split('_').any(|word| word == "lr") || name.contains("learning_rate") || name.contains("weight_d");
    let is_average = ["momentum", "beta", "decay"].iter().any(|word| name.contains(word));
    let (floor, ceiling) = limits(parameter);
    let (min, max, log) = match (floor, ceiling, value.filter(|value| *value > 0.0)) {
        (Some(min), Some(max), _) if min > 0.0 && !(is_average && min < 1e-6 && max > 0.9) => (min, max, false),
        // A running average's weight matters by its distance from 1.
        (.., Some(value)) if is_average && (0.5..1.0).contains(&value) => {
            ((1.0 - (1.0 - value) * 3.0).max(value / 2.0), 1.0 - (1.0 - value) / 5.0, false)
        }
        (.., Some(value)) if is_rate || value < ceiling.unwrap_or(1.0) / 20.0 => (value / 10.0, value * 10.0, true),
        (.., None) if is_rate => (1e-6, 1e-2, true),
        // Trainers refuse the very ends of many such ranges.
        (min, Some(max), _) => {
            let min = min.unwrap_or(0.0);
            (min + (max - min) / 1000.0, max - (max - min) / 1000.0, false)
        }
        (_, None, Some(value)) => (value / 2.0, value * 2.0, false),
        (min, None, None) => return SearchRange { min, ..SearchRange::default() },
    };
    let (min, max) = (min.max(floor.unwrap_or(min)), max.min(ceiling.unwrap_or(max)));
    SearchRange { min: Some(min), max: Some(max), log: Some(log), ..SearchRange::default() }
}

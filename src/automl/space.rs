//! The values that a search may try, and their places in the unit cube where the searchers work.

use std::collections::HashSet;

use rand::RngExt;
use serde_json::Value;

use super::Rng;
use crate::domain::search::{Dimension, Domain, Params, Space};

/// Integers beyond this do not survive a trip through a float.
const LARGEST_INTEGER: f64 = 9e15;
/// A multiple of a fractional step is rounded to 15 digits, so that three times 0.1 is 0.3.
const MOST_FRACTIONAL_STEPS: f64 = 1e12;
/// Bounds the walk through a space whose orderings rule out nearly all of it.
const MAX_COMBINATIONS: usize = 100_000;

impl Domain {
    pub fn range(min: f64, max: f64, log: bool, step: Option<f64>) -> Result<Self, String> {
        if min >= max {
            return Err(format!("its range is empty: min {min} is not below max {max}"));
        }
        if !(max - min).is_finite() || (step.is_some() && min.abs().max(max.abs()) > LARGEST_INTEGER) {
            return Err("its range is too wide".into());
        }
        if log && min <= 0.0 {
            return Err(format!("a log scale needs a min above 0, not {min}"));
        }
        let Some(unit) = step else { return Ok(Self::Range { min, max, log, step }) };
        if unit.fract() != 0.0 && min.abs().max(max.abs()) / unit > MOST_FRACTIONAL_STEPS {
            return Err(format!("a step of {unit} is too fine for its range; leave `step` out"));
        }
        let nearest = |end: f64| (end / unit).round();
        let first = multiple(nearest(min) + f64::from(multiple(nearest(min), unit) < min), unit);
        let last = multiple(nearest(max) - f64::from(multiple(nearest(max), unit) > max), unit);
        if first <= last {
            Ok(Self::Range { min: first, max: last, log, step })
        } else {
            Err(format!("its range is empty: no multiple of {unit} lies between {min} and {max}"))
        }
    }

    pub fn options(options: Vec<Value>, weights: Option<Vec<f64>>) -> Result<Self, String> {
        let weights = weights.unwrap_or_else(|| vec![1.0; options.len()]);
        if weights.len() != options.len() {
            return Err(format!("it has {} options but {} weights", options.len(), weights.len()));
        }
        if weights.iter().any(|weight| *weight < 0.0) || !weights.iter().sum::<f64>().is_finite() {
            return Err("its weights must be finite and not negative".into());
        }
        let (options, weights): (Vec<_>, Vec<_>) = options.into_iter().zip(weights).filter(|(_, w)| *w > 0.0).unzip();
        if options.is_empty() {
            return Err("its list of options is empty".into());
        }
        Ok(Self::Options { options, weights })
    }

    /// The value at `position`, from 0 to 1.
    pub fn value(&self, position: f64) -> Value {
        match self {
            Self::Range { min, max, log, step } => {
                let (from, to) = scaled_ends(*min, *max, *log, *step);
                let scaled = from + position * (to - from);
                let value = if *log { scaled.exp() } else { scaled };
                match *step {
                    Some(step) => stepped(multiple((value / step).round(), step).clamp(*min, *max), step),
                    None => Value::from(shorten(value, if *log { value } else { max - min }).clamp(*min, *max)),
                }
            }
            Self::Options { options, weights } => {
                let mut left = position * weights.iter().sum::<f64>();
                let passed = weights.iter().take_while(|weight| {
                    left -= **weight;
                    left >= 0.0
                });
                options.get(passed.count()).or(options.last()).cloned().unwrap_or_default()
            }
        }
    }

    /// Its values in order, if they can be counted.
    fn nth(&self, index: usize) -> Option<Value> {
        match self {
            Self::Range { min, max, step, .. } => {
                let step = (*step)?;
                let value = multiple((min / step).round() + index as f64, step);
                (value <= *max).then(|| stepped(value, step))
            }
            Self::Options { options, .. } => options.get(index).cloned(),
        }
    }

    /// How many values it has, if they can be counted.
    fn count(&self) -> Option<f64> {
        match self {
            Self::Range { min, max, step, .. } => step.map(|step| ((max - min) / step).round() + 1.0),
            Self::Options { options, .. } => Some(options.len() as f64),
        }
    }

    /// The middle of the span of positions that give `value`.
    fn position(&self, value: &Value) -> f64 {
        match self {
            Self::Range { min, max, log, step } => {
                let (from, to) = scaled_ends(*min, *max, *log, *step);
                let value = value.as_f64().unwrap_or(*min);
                let position = (if *log { value.ln() } else { value } - from) / (to - from);
                if position.is_finite() { position } else { 0.5 }
            }
            Self::Options { options, weights } => {
                let index = options.iter().position(|option| option == value).unwrap_or(0);
                (weights[..index].iter().sum::<f64>() + weights[index] / 2.0) / weights.iter().sum::<f64>()
            }
        }
    }

    /// Whether near positions mean alike values.
    pub fn is_ordered(&self) -> bool {
        match self {
            Self::Range { .. } => true,
            Self::Options { options, .. } => {
                options.iter().all(Value::is_number) && options.is_sorted_by_key(Value::as_f64)
            }
        }
    }
}

fn multiple(count: f64, step: f64) -> f64 {
    // Adding 0 turns -0 into 0, which would otherwise be a second value.
    let value = count * step + 0.0;
    if step.fract() == 0.0 { value } else { format!("{value:.14e}").parse().unwrap_or(value) }
}

fn stepped(value: f64, step: f64) -> Value {
    if step.fract() == 0.0 { Value::from(value as i64) } else { Value::from(value) }
}

/// A stepped range reaches half a step past each end, so that the ends are as likely as their neighbours.
fn scaled_ends(min: f64, max: f64, log: bool, step: Option<f64>) -> (f64, f64) {
    let margin = step.map_or(0.0, |step| step / 2.0);
    let (from, to) = (min - margin, max + margin);
    if log { (from.ln(), to.ln()) } else { (from, to) }
}

/// Rounds to about a millionth of `scale`, so that values are fit to read and the same after any JSON parser.
fn shorten(value: f64, scale: f64) -> f64 {
    let digits = (6.0 + (value.abs() / scale).log10()).clamp(0.0, 14.0) as usize;
    format!("{value:.digits$e}").parse().unwrap_or(value)
}

impl Space {
    pub fn params(&self, point: &[f64]) -> Params {
        self.dimensions.iter().zip(point).map(|(dim, at)| (dim.name.clone(), dim.domain.value(*at))).collect()
    }

    pub(super) fn point(&self, params: &Params) -> Vec<f64> {
        self.dimensions.iter().map(|dim| dim.domain.position(params.get(&dim.name).unwrap_or(&Value::Null))).collect()
    }

    /// Moves each discrete coordinate to where its value's other trials lie.
    pub(super) fn snap(&self, point: &mut [f64]) {
        for (Dimension { domain, .. }, at) in self.dimensions.iter().zip(point) {
            if !matches!(domain, Domain::Range { step: None, .. }) {
                *at = domain.position(&domain.value(*at));
            }
        }
    }

    pub(super) fn allows(&self, point: &[f64]) -> bool {
        let value = |name: &str| {
            let (dimension, at) = self.dimensions.iter().zip(point).find(|(dimension, _)| dimension.name == name)?;
            dimension.domain.value(*at).as_f64()
        };
        self.keeps_orderings(&value)
    }

    fn keeps_orderings(&self, value: &dyn Fn(&str) -> Option<f64>) -> bool {
        self.orderings.iter().all(|(low, high)| value(low).zip(value(high)).is_none_or(|(low, high)| low < high))
    }

    /// Every choice of values that keeps the orderings. None if a range has no step.
    pub(super) fn combinations(&self) -> impl Iterator<Item = Params> {
        let following = |indices: &Vec<usize>| {
            let has_more = |(dim, index): (&Dimension, &usize)| dim.domain.nth(index + 1).is_some();
            let turning = self.dimensions.iter().zip(indices).position(has_more)?;
            let mut next = indices.clone();
            next[..turning].fill(0);
            next[turning] += 1;
            Some(next)
        };
        let params = |indices: Vec<usize>| -> Option<Params> {
            self.dimensions.iter().zip(indices).map(|(dim, at)| Some((dim.name.clone(), dim.domain.nth(at)?))).collect()
        };
        let all = std::iter::successors(Some(vec![0; self.dimensions.len()]), following).take(MAX_COMBINATIONS);
        all.map_while(params).filter(|params| self.keeps_orderings(&|name| params.get(name)?.as_f64()))
    }

    /// How many trials a grid over the space has, which may be at `most` that many.
    pub(super) fn grid_size(&self, most: usize) -> Result<usize, String> {
        let mut all = 1.0;
        for Dimension { name, domain } in &self.dimensions {
            let endless = || format!("a grid cannot try every value of `{name}`; give it `options`, or a `step`");
            all *= domain.count().ok_or_else(endless)?;
        }
        let distinct = (all <= MAX_COMBINATIONS as f64).then(|| self.combinations().collect::<HashSet<_>>().len());
        distinct.filter(|size| *size <= most).ok_or_else(|| {
            format!("the grid has {all} combinations, and may have {most}; give fewer values, or use `random`")
        })
    }

    /// A random point that keeps the orderings, unless they leave next to no room.
    pub(super) fn draw(&self, rng: &mut Rng) -> Option<Vec<f64>> {
        let points = std::iter::repeat_with(|| self.dimensions.iter().map(|_| rng.random()).collect::<Vec<f64>>());
        let mut point = points.take(2000).find(|point| self.allows(point))?;
        self.snap(&mut point);
        Some(point)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn empty_ranges_are_refused() {
        assert!(Domain::range(1.0, 1.0, false, None).unwrap_err().contains("empty"));
        assert!(Domain::range(33.0, 63.0, false, Some(32.0)).unwrap_err().contains("multiple of 32"));
        assert!(Domain::range(0.0, 1.0, true, None).unwrap_err().contains("log"));
        assert!(Domain::range(f64::MIN, f64::MAX, false, None).unwrap_err().contains("wide"));
        assert!(Domain::options(vec![json!(1)], Some(vec![0.0])).unwrap_err().contains("empty"));
    }

    #[test]
    fn positions_spread_by_scale_step_and_weight() {
        assert_eq!(Domain::range(1e-5, 1e-1, true, None).unwrap().value(0.5), json!(1e-3));
        let sizes = Domain::range(20.0, 100.0, false, Some(32.0)).unwrap();
        assert_eq!([0.0, 0.33, 0.34, 0.67, 1.0].map(|at| sizes.value(at)), [32, 32, 64, 96, 96].map(Value::from));
        let kinds = Domain::options(vec![json!("a"), json!("b")], Some(vec![1.0, 3.0])).unwrap();
        assert_eq!([0.0, 0.24, 0.26, 1.0].map(|at| kinds.value(at)), ["a", "a", "b", "b"].map(Value::from));
    }

    #[test]
    fn a_fractional_step_gives_short_decimals_and_both_ends() {
        let tenths = Domain::range(0.1, 0.3, false, Some(0.1)).unwrap();
        assert_eq!([0.0, 0.5, 1.0].map(|at| tenths.value(at)), [0.1, 0.2, 0.3].map(Value::from));
        assert_eq!([2, 3].map(|index| tenths.nth(index)), [Some(json!(0.3)), None]);
        assert_eq!(Domain::range(-1.0, 1.0, false, Some(0.5)).unwrap().value(0.45).to_string(), "0.0");
        assert!(Domain::range(0.0, 1.0, false, Some(1e-300)).unwrap_err().contains("too fine"));
    }

    proptest! {
        #[test]
        fn a_value_is_in_range_and_is_found_again_at_its_position(
            min in 1e-9..1e3, width in 8.0..1e6, log: bool, step in prop::option::of((1..32u32).prop_map(|quarters| f64::from(quarters) / 4.0)), at in 0.0..=1.0,
        ) {
            let domain = Domain::range(min, min + width, log, step).unwrap();
            let value = domain.value(at);
            prop_assert!((min..=min + width).contains(&value.as_f64().unwrap()));
            let again = domain.value(domain.position(&value));
            prop_assert!((again.as_f64().unwrap() - value.as_f64().unwrap()).abs() <= width * 1e-4);
        }
    }
}

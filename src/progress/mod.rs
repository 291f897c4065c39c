//! A job's progress and curves, folded from the `status.json` that its program appends to.
//!
//! The file is TAO's: one JSON object per line. A program may write anything there, so whatever is not
//! understood is passed over and everything kept has a bound.

mod cache;
mod curve;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::domain::search::Goal;

pub use cache::Cache;
pub use curve::{Axis, Curve, Point};

const MAX_METRICS: usize = 256;
const MAX_CATEGORY_VALUES: usize = 20_000;
const MAX_NAME_BYTES: usize = 200;
const MAX_TEXT_BYTES: usize = 8 * 1024;

/// Each scalar is the last one that the program reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, utoipa::ToSchema)]
pub struct Progress {
    /// The program's own word, such as `RUNNING` or `SUCCESS`.
    pub status: Option<String>,
    pub message: Option<String>,
    pub date: Option<String>,
    pub time: Option<String>,
    /// Some trainers count from 0 and some from 1.
    pub epoch: Option<i64>,
    pub max_epoch: Option<i64>,
    pub step: Option<i64>,
    pub max_step: Option<i64>,
    pub cur_iter: Option<i64>,
    pub eta: Option<String>,
    pub time_per_epoch: Option<String>,
    pub time_per_iter: Option<String>,
    /// Curves by metric.
    pub kpi: BTreeMap<String, Curve>,
    pub graphical: BTreeMap<String, Curve>,
    /// The latest values by metric and class.
    pub categorical: BTreeMap<String, BTreeMap<String, f64>>,
}

impl Progress {
    /// The curve of this name, whichever section reported it.
    pub fn curve(&self, metric: &str) -> Option<&Curve> {
        self.kpi.get(metric).or_else(|| self.graphical.get(metric))
    }

    /// The first epoch at which the metric had its best value.
    pub fn best_epoch(&self, metric: &str, goal: Goal) -> Option<i64> {
        let curve = self.curve(metric).filter(|curve| curve.axis != Axis::Line)?;
        curve.best(goal).map(|point| point.x).filter(|epoch| *epoch >= 0)
    }

    /// Takes in one line; false if it is not a JSON object.
    pub fn fold(&mut self, line: &[u8]) -> bool {
        let Some(line) = parse(line) else { return false };
        for (key, field) in [
            ("status", &mut self.status),
            ("message", &mut self.message),
            ("date", &mut self.date),
            ("time", &mut self.time),
            ("eta", &mut self.eta),
            ("time_per_epoch", &mut self.time_per_epoch),
            ("time_per_iter", &mut self.time_per_iter),
        ] {
            if let Some(text) = line.get(key).and_then(text) {
                *field = Some(text);
            }
        }
        let count = |key: &str| line.get(key).and_then(number).filter(|n| (0.0..1e15).contains(n)).map(|n| n as i64);
        for (key, field) in [
            ("epoch", &mut self.epoch),
            ("max_epoch", &mut self.max_epoch),
            ("step", &mut self.step),
            ("max_step", &mut self.max_step),
            ("cur_iter", &mut self.cur_iter),
        ] {
            *field = count(key).or(*field);
        }

        let (axis, x, is_stated) = match (self.epoch, self.cur_iter.or(self.step)) {
            (Some(epoch), _) => (Axis::Epoch, epoch, count("epoch").is_some()),
            (None, Some(step)) => (Axis::Step, step, count("cur_iter").or(count("step")).is_some()),
            (None, None) => (Axis::Line, 0, false),
        };
        // OpenMMLab's trainers repeat the last validation's results on each training line.
        let repeats_kpi = line.get("mode").is_some_and(|mode| mode == "train");
        for (section, curves) in [("kpi", &mut self.kpi), ("graphical", &mut self.graphical)] {
            if section == "kpi" && repeats_kpi {
                continue;
            }
            for (metric, value) in entries(line.get(section)) {
                if let Some(value) = number(value)
                    && (curves.len() < MAX_METRICS || curves.contains_key(metric))
                {
                    curves.entry(metric.clone()).or_default().add(axis, Point { x, value }, is_stated);
                }
            }
        }
        for (metric, classes) in entries(line.get("categorical")) {
            self.record_classes(metric, classes);
        }
        true
    }

    fn record_classes(&mut self, metric: &str, classes: &Value) {
        self.categorical.remove(metric);
        let room = MAX_CATEGORY_VALUES - self.categorical.values().map(BTreeMap::len).sum::<usize>();
        let values: BTreeMap<_, _> = entries(Some(classes))
            .filter_map(|(class, value)| Some((class.clone(), number(value).filter(|value| value.is_finite())?)))
            .take(room)
            .collect();
        if !values.is_empty() && self.categorical.len() < MAX_METRICS {
            self.categorical.insert(metric.to_owned(), values);
        }
    }

    /// Roughly the bytes that this takes in memory.
    fn weight(&self) -> usize {
        let curves = self.kpi.values().chain(self.graphical.values());
        let points: usize = curves.map(|curve| MAX_NAME_BYTES + curve.points.capacity() * size_of::<Point>()).sum();
        let classes: usize = self.categorical.values().map(|classes| classes.len() * 100).sum();
        MAX_TEXT_BYTES + points + classes
    }
}

fn entries(section: Option<&Value>) -> impl Iterator<Item = (&String, &Value)> {
    section.and_then(Value::as_object).into_iter().flatten().filter(|(name, _)| name.len() <= MAX_NAME_BYTES)
}

/// TensorFlow 1 trainers write numbers as text, and some wrap them as `{"value": ...}`.
fn number(value: &Value) -> Option<f64> {
    match value {
        Value::String(text) => text.trim().parse().ok(),
        Value::Object(wrapper) => number(wrapper.get("value")?),
        other => other.as_f64(),
    }
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

fn parse(line: &[u8]) -> Option<Map<String, Value>> {
    let line = String::from_utf8_lossy(line);
    let line = line.trim_start_matches('\u{feff}');
    serde_json::from_str(line).or_else(|_| serde_json::from_str(&quote_non_finite(line))).ok()
}

/// Python writes `NaN` and `Infinity` bare, which is not JSON.
fn quote_non_finite(line: &str) -> String {
    let mut out = String::with_capacity(line.len());
    let (mut rest, mut in_string, mut escaped) = (line, false, false);
    while let Some(next) = rest.chars().next() {
        if !in_string && let Some(word) = ["NaN", "Infinity", "-Infinity"].iter().find(|word| rest.starts_with(**word))
        {
            out.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        out.push(next);
        rest = &rest[next.len_utf8()..];
    }
    out
}

//! One metric's values over a run.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::domain::search::Goal;

pub(super) const MAX_POINTS: usize = 2000;
/// The place of a value from before the first epoch or step.
const BEFORE_TRAINING: f64 = -1.0;

/// A long curve is thinned, keeping its ends and extremes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Curve {
    pub axis: Axis,
    /// In the order of their reports, which is also that of their places.
    samples: Vec<Sample>,
    /// The last sample came from a line that did not say where it belongs.
    #[serde(skip)]
    last_is_guess: bool,
    /// The program has started again, and has not yet said where it is.
    #[serde(skip)]
    is_restarted: bool,
    /// The same, for a new attempt of a program that does not announce its start.
    #[serde(skip)]
    is_resumed: bool,
}

/// What `x` counts: the epoch if the program reports one, else the step, else the metric's own lines from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Axis {
    #[default]
    Line,
    Step,
    Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub x: f64,
    pub value: f64,
}

/// Where in the run a line was written.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub axis: Axis,
    pub at: f64,
    /// The line's own, which orders the reports of one epoch.
    pub step: Option<i64>,
    /// The line itself gave `at`, rather than an earlier one.
    pub is_stated: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(into = "StoredSample", try_from = "StoredSample")]
struct Sample {
    at: f64,
    step: Option<i64>,
    /// Counts the curve's reports, with those that thinning has taken out.
    number: u64,
    value: f64,
}

/// The value is text because JSON has no NaN.
#[derive(Serialize, Deserialize)]
struct StoredSample(f64, String);

impl From<Sample> for StoredSample {
    fn from(sample: Sample) -> Self {
        Self(sample.at, format!("{:e}", sample.value))
    }
}

impl TryFrom<StoredSample> for Sample {
    type Error = std::num::ParseFloatError;

    fn try_from(StoredSample(at, value): StoredSample) -> Result<Self, Self::Error> {
        Ok(Self { at, step: None, number: 0, value: value.parse()? })
    }
}

impl Sample {
    fn has(&self, value: f64) -> bool {
        self.value.total_cmp(&value).is_eq()
    }

    fn against(&self, place: Place) -> Ordering {
        let steps = self.step.zip(place.step).map_or(Ordering::Equal, |(own, other)| own.cmp(&other));
        self.at.total_cmp(&place.at).then(steps)
    }

    /// Epoch 1.5 is halfway through the one that ends as 2.
    fn epoch(&self) -> i64 {
        self.at.ceil() as i64
    }
}

impl Curve {
    /// The last value reported, which may be NaN or infinite.
    pub fn latest(&self) -> Option<f64> {
        self.samples.last().map(|sample| sample.value)
    }

    /// Every value, finite or not, in order of `x`. Several from one place are spread over the way to the next.
    pub fn points(&self) -> Vec<Point> {
        let groups: Vec<_> = self.samples.chunk_by(|a, b| a.at == b.at).collect();
        let (mut points, mut width) = (Vec::with_capacity(self.samples.len()), 1.0);
        for (index, group) in groups.iter().enumerate() {
            let (first, last) = (group[0], group[group.len() - 1]);
            width = groups.get(index + 1).map_or(width, |next| (next[0].at - first.at).min(1.0));
            let spacing = width / (last.number - first.number + 1) as f64;
            let x = |sample: &Sample| first.at + (sample.number - first.number) as f64 * spacing;
            points.extend(group.iter().map(|sample| Point { x: x(sample), value: sample.value }));
        }
        points
    }

    /// The best finite value, and the epoch or step at which it was first reported, if the run counts either.
    pub fn best(&self, goal: Goal) -> Option<(f64, Option<i64>)> {
        let best = self.best_sample(goal)?;
        Some((best.value, (self.axis != Axis::Line && best.at >= 0.0).then(|| best.epoch())))
    }

    /// The earliest among equals, since trainers repeat a value until they next validate.
    fn best_sample(&self, goal: Goal) -> Option<&Sample> {
        let is_untrained = |sample: &Sample| sample.at < 0.0;
        let finite = self.samples.iter().filter(|sample| sample.value.is_finite());
        finite.min_by(|a, b| is_untrained(a).cmp(&is_untrained(b)).then(goal.rank(a.value, b.value)))
    }

    /// As TAO files them: each epoch's last value if it is finite. A run that counts nothing has one, at -1.
    pub fn by_epoch(&self) -> Vec<(i64, f64)> {
        let epoch = |sample: &Sample| if self.axis == Axis::Line { -1 } else { sample.epoch() };
        let last = self.samples.chunk_by(|a, b| epoch(a) == epoch(b)).filter_map(<[Sample]>::last);
        last.filter(|sample| sample.value.is_finite()).map(|sample| (epoch(sample), sample.value)).collect()
    }

    pub(super) fn restart(&mut self) {
        self.is_restarted = true;
    }

    pub(super) fn resume(&mut self) {
        self.is_resumed = true;
    }

    pub(super) fn add(&mut self, mut place: Place, value: f64) {
        if place.axis != self.axis {
            // Steps that were reported before any epoch are part of the training.
            let at = if self.axis == Axis::Step { (place.at.ceil() - 1.0).max(0.0) } else { BEFORE_TRAINING };
            self.samples.iter_mut().for_each(|sample| (sample.at, sample.step) = (at, None));
            self.axis = place.axis;
        }
        if self.axis != Axis::Line {
            self.make_way(place, value);
            // Within one run, as in the folds of a cross-validation, nothing is abandoned.
            if let Some(last) = self.samples.last().filter(|last| last.against(place).is_gt()) {
                (place.at, place.step) = (last.at, last.step);
            }
            // Trainers repeat their last results on each line.
            if self.samples.last().is_some_and(|last| last.at == place.at && last.has(value)) {
                return;
            }
        }
        let number = self.samples.last().map_or(0, |last| last.number + 1);
        let at = if self.axis == Axis::Line { number as f64 } else { place.at };
        self.samples.push(Sample { at, step: place.step, number, value });
        self.last_is_guess = !place.is_stated;
        self.thin_to(MAX_POINTS);
    }

    /// For an event file, in which every value has its step and none is a repeat.
    pub(super) fn add_step(&mut self, step: i64, value: f64) {
        let (number, furthest) = self.samples.last().map_or((0, BEFORE_TRAINING), |last| (last.number + 1, last.at));
        self.axis = Axis::Step;
        self.samples.push(Sample { at: furthest.max(step as f64), step: None, number, value });
    }

    /// One curve by step from each attempt's parts. An attempt replaces the earlier ones from its first step on.
    pub(super) fn join<'a>(attempts: impl Iterator<Item = Vec<&'a Self>>) -> Self {
        let mut all: Vec<Sample> = Vec::new();
        for parts in attempts {
            let mut own: Vec<_> = parts.iter().flat_map(|part| &part.samples).copied().collect();
            own.sort_by(|a, b| a.at.total_cmp(&b.at));
            all.truncate(all.partition_point(|sample| own.first().is_none_or(|first| sample.at < first.at)));
            all.append(&mut own);
        }
        if !all.is_sorted_by(|a, b| a.number < b.number) {
            all.iter_mut().zip(0..).for_each(|(sample, number)| sample.number = number);
        }
        // A writer that is given no step writes 0.
        let has_no_steps = all.len() > 1 && all.iter().all(|sample| sample.at == 0.0);
        if has_no_steps {
            all.iter_mut().for_each(|sample| sample.at = sample.number as f64);
        }
        let mut curve =
            Self { axis: if has_no_steps { Axis::Line } else { Axis::Step }, samples: all, ..Self::default() };
        curve.thin_to(MAX_POINTS);
        curve
    }

    pub(super) fn len(&self) -> usize {
        self.samples.len()
    }

    /// The furthest step, if it runs by step.
    pub(super) fn last_step(&self) -> Option<i64> {
        self.samples.last().filter(|_| self.axis == Axis::Step).map(|last| last.at as i64)
    }

    /// Takes out the samples that a report at this place supersedes.
    fn make_way(&mut self, place: Place, value: f64) {
        // Lightning trainers report a validation first and name its epoch on the next line.
        if place.is_stated && std::mem::take(&mut self.last_is_guess) {
            self.samples.pop_if(|last| last.has(value));
        }
        // A run that resumes from an earlier checkpoint has abandoned what came after it.
        let goes_back = self.samples.last().is_some_and(|last| last.against(place).is_gt());
        if (goes_back && (self.is_resumed || self.is_restarted)) || (self.is_restarted && place.is_stated) {
            while self.samples.pop_if(|last| last.against(place).is_ge()).is_some() {}
            (self.is_restarted, self.last_is_guess) = (false, false);
        }
        self.is_resumed &= !place.is_stated;
        // An epoch's first lines may only have repeated the result of the one before.
        if let [.., before, last] = self.samples[..]
            && place.is_stated
            && (last.at == place.at && before.at < last.at && before.has(last.value))
        {
            self.samples.pop();
        }
    }

    /// Keeps one sample in each of many equal spans, so that early and late parts stay equally dense.
    pub(super) fn thin_to(&mut self, most: usize) {
        if self.samples.len() <= most {
            return;
        }
        let reports = self.samples.last().map_or(0, |last| last.number);
        let width = (reports / (most as u64 / 2)).next_power_of_two() * 2;
        let (landmarks, mut previous_span) = (self.landmarks(), None);
        self.samples.retain(|sample| {
            let span = Some(sample.number / width);
            std::mem::replace(&mut previous_span, span) != span || landmarks.contains(&sample.number)
        });
        self.samples.shrink_to(most);
    }

    /// The numbers of the samples that no thinning may take: the last, the extremes, and where it first diverged.
    fn landmarks(&self) -> Vec<u64> {
        let diverged = self.samples.iter().find(|sample| !sample.value.is_finite());
        let kept = [self.samples.last(), self.best_sample(Goal::Min), self.best_sample(Goal::Max), diverged];
        kept.into_iter().flatten().map(|sample| sample.number).collect()
    }

    /// With its landmarks, and the last values of at most `epochs` evenly spaced epochs.
    pub(super) fn outline(&self, epochs: usize) -> Self {
        let ends: Vec<_> = self.samples.chunk_by(|a, b| a.epoch() == b.epoch()).filter_map(<[Sample]>::last).collect();
        let mut kept = self.landmarks();
        kept.extend(ends.iter().step_by(ends.len().div_ceil(epochs).max(1)).map(|sample| sample.number));
        let samples = self.samples.iter().filter(|sample| kept.contains(&sample.number)).copied().collect();
        Self { axis: self.axis, samples, ..Self::default() }
    }

    /// The bytes that its samples take in memory.
    pub(super) fn weight(&self) -> usize {
        self.samples.capacity() * size_of::<Sample>()
    }
}

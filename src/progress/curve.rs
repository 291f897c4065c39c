//! One metric's values over a run.

use serde::Serialize;

use crate::domain::search::Goal;

pub(super) const MAX_POINTS: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, utoipa::ToSchema)]
pub struct Curve {
    pub axis: Axis,
    /// Finite values in order of `x`. A long curve is thinned, keeping its ends and extremes.
    pub points: Vec<Point>,
    /// The last value reported; null if that was NaN or infinite.
    pub latest: Option<f64>,
    /// The last point came from a line that did not say where it belongs.
    #[serde(skip)]
    last_is_guess: bool,
}

/// What `x` counts: the epoch if the program reports one, else the step, else the metric's own lines from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Axis {
    #[default]
    Line,
    Step,
    Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, utoipa::ToSchema)]
pub struct Point {
    /// -1 for a value from before the first epoch or step.
    pub x: i64,
    pub value: f64,
}

impl Curve {
    /// The earliest of the best points, since trainers repeat a value until they next validate.
    pub fn best(&self, goal: Goal) -> Option<Point> {
        let trained = self.points.iter().filter(|point| point.x >= 0);
        trained.min_by(|a, b| goal.rank(a.value, b.value)).or(self.points.first()).copied()
    }

    /// The points as TAO files them: a run that counts nothing has only its last value, at -1.
    pub fn by_epoch(&self) -> Vec<Point> {
        match self.axis {
            Axis::Line => self.points.last().map(|last| Point { x: -1, value: last.value }).into_iter().collect(),
            Axis::Step | Axis::Epoch => self.points.clone(),
        }
    }

    /// `is_stated` says that the line itself gave `x`, rather than an earlier one.
    pub(super) fn add(&mut self, axis: Axis, mut point: Point, is_stated: bool) {
        self.latest = Some(point.value).filter(|value| value.is_finite());
        if self.latest.is_none() {
            return;
        }
        if axis != self.axis {
            self.points = self.points.last().map(|last| Point { x: -1, value: last.value }).into_iter().collect();
            self.axis = axis;
        }
        if axis == Axis::Line {
            point.x = self.points.last().map_or(0, |last| last.x + 1);
        }
        // Lightning trainers report a validation first and name its epoch on the next line.
        if is_stated && self.last_is_guess {
            self.points.pop_if(|last| last.value == point.value);
        }
        self.last_is_guess = false;
        match self.points.binary_search_by_key(&point.x, |point| point.x) {
            Ok(index) if is_stated => self.points[index] = point,
            Ok(_) => {}
            Err(index) => {
                self.last_is_guess = !is_stated && index == self.points.len();
                self.points.insert(index, point);
            }
        }
        if self.points.len() > MAX_POINTS {
            self.thin();
        }
    }

    /// Keeps one point in each of many equal spans, so that early and late parts stay equally dense.
    fn thin(&mut self) {
        let (Some(first), Some(last)) = (self.points.first().copied(), self.points.last().copied()) else { return };
        let kept = [Some(last), self.best(Goal::Min), self.best(Goal::Max)];
        let width = ((last.x - first.x) as u64 / (MAX_POINTS as u64 / 2)).next_power_of_two() as i64 * 2;
        let mut previous_span = None;
        self.points.retain(|point| {
            let span = Some(point.x.div_euclid(width));
            std::mem::replace(&mut previous_span, span) != span || kept.contains(&Some(*point))
        });
    }
}

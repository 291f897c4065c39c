//! Bayesian optimisation: try next where a Gaussian process expects the most improvement.

use rand::{RngExt, seq::SliceRandom};

use super::{
    Rng,
    gaussian::{Process, log_expected_improvement},
};
use crate::domain::search::{Searcher, Space, Trial, TrialState};

/// A fit takes time cubic in this.
const MAX_OBSERVATIONS: usize = 120;
const RANDOM_CANDIDATES: usize = 400;
const CLIMBS: usize = 4;
const CLIMB_STEPS: usize = 120;

/// `None` when there is too little to go on, or nothing untried was found.
pub fn suggest(searcher: &Searcher, trials: &[Trial], rng: &mut Rng) -> Option<Vec<f64>> {
    let space = &searcher.space;
    let opening = (2 * space.dimensions.len()).clamp(4, 10).min((searcher.max_trials / 3).max(3));
    let tried: Vec<Vec<f64>> = trials.iter().map(|trial| space.point(&trial.params)).collect();
    let is_new = |point: &[f64]| space.allows(point) && !tried.iter().any(|known| is_same(known, point));
    if trials.len() < opening {
        return Some(opening_point(searcher, opening, trials.len())).filter(|point| is_new(point));
    }

    let observations = observations(searcher, trials, &tried)?;
    let mut process = fit(space, &observations)?;
    // Taking each trial in flight at its predicted value leaves nothing to gain beside it.
    let in_flight = tried.iter().zip(trials).filter(|(_, trial)| trial.state == TrialState::Running);
    let in_flight: Vec<&Vec<f64>> = in_flight.map(|(point, _)| point).rev().take(MAX_OBSERVATIONS).collect();
    for point in &in_flight {
        process.observe(point, process.predict(point).0);
    }
    let known = observations.iter().map(|(point, _)| point).chain(in_flight);
    let best = known.map(|point| process.predict(point).0).fold(f64::INFINITY, f64::min);
    let score = |point: &[f64]| match is_new(point) {
        true => log_expected_improvement(best, process.predict(point)),
        false => f64::NEG_INFINITY,
    };

    let draws = std::iter::from_fn(|| space.draw(rng)).take(RANDOM_CANDIDATES);
    let mut starts: Vec<_> = draws.map(|point| (score(&point), point)).collect();
    starts.sort_by(|a, b| b.0.total_cmp(&a.0));
    starts.truncate(CLIMBS);
    // Random draws seldom land near the best trial when there are many dimensions.
    starts.push((f64::NEG_INFINITY, observations[0].0.clone()));
    let peaks = starts.into_iter().map(|start| climb(space, start, &score, rng));
    peaks.filter(|(score, _)| score.is_finite()).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, point)| point)
}

fn is_same(a: &[f64], b: &[f64]) -> bool {
    a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-6)
}

/// One row of a Latin hypercube that follows from the seed alone.
fn opening_point(searcher: &Searcher, rows: usize, row: usize) -> Vec<f64> {
    let mut rng = searcher.rng(usize::MAX);
    let mut coordinate = || {
        let mut strata: Vec<f64> = (0..rows).map(|i| (i as f64 + rng.random::<f64>()) / rows as f64).collect();
        strata.shuffle(&mut rng);
        strata[row]
    };
    let mut point: Vec<f64> = searcher.space.dimensions.iter().map(|_| coordinate()).collect();
    searcher.space.snap(&mut point);
    point
}

/// Ended trials with their losses, best first. A failed one counts as the worst, which steers away from it.
fn observations(searcher: &Searcher, trials: &[Trial], points: &[Vec<f64>]) -> Option<Vec<(Vec<f64>, f64)>> {
    let loss = |trial: &Trial| trial.value().map(|value| searcher.goal.loss(value).clamp(-1e100, 1e100));
    let worst = trials.iter().filter_map(loss).reduce(f64::max)?;
    let ended = points.iter().zip(trials).filter(|(_, trial)| trial.state != TrialState::Running);
    let mut seen: Vec<_> = ended.map(|(point, trial)| (point.clone(), loss(trial).unwrap_or(worst))).collect();
    seen.sort_by(|a, b| a.1.total_cmp(&b.1));
    if seen.len() > MAX_OBSERVATIONS {
        let rest = seen.split_off(MAX_OBSERVATIONS / 2);
        let stride = rest.len().div_ceil(MAX_OBSERVATIONS / 2);
        seen.extend(rest.into_iter().step_by(stride));
    }
    Some(seen)
}

/// Models the losses as they are, or with the worse half squeezed if that explains them better. One diverged run
/// would otherwise flatten the differences between all the good ones. `None` if the losses are all alike.
fn fit(space: &Space, observations: &[(Vec<f64>, f64)]) -> Option<Process> {
    let ordered: Vec<bool> = space.dimensions.iter().map(|dimension| dimension.domain.is_ordered()).collect();
    let count = observations.len() as f64;
    let (lowest, median) = (observations[0].1, observations[(observations.len() - 1) / 2].1);
    let fit_squeezed = |scale: Option<f64>| {
        // Likelihoods compare only after allowing for how much each view has shrunk the losses.
        let mut log_shrinkage = 0.0;
        let mut seen = observations.to_vec();
        for (_, loss) in seen.iter_mut().filter(|(_, loss)| *loss > median) {
            if let Some(scale) = scale {
                let squeezed = ((*loss - median) / scale).ln_1p();
                log_shrinkage += squeezed;
                *loss = median + scale * squeezed;
            }
        }
        let mean = seen.iter().map(|(_, loss)| loss).sum::<f64>() / count;
        let deviation = (seen.iter().map(|(_, loss)| (loss - mean).powi(2)).sum::<f64>() / count).sqrt();
        (deviation > 1e-12 * mean.abs()).then(|| {
            seen.iter_mut().for_each(|(_, loss)| *loss = (*loss - mean) / deviation);
            let process = Process::fit(&ordered, &seen);
            (process.log_likelihood() - log_shrinkage - count * deviation.ln(), process)
        })
    };
    let scale = Some(4.0 * (median - lowest)).filter(|scale| *scale > 1e-100);
    let fits = [fit_squeezed(None), scale.and_then(|scale| fit_squeezed(Some(scale)))];
    fits.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, process)| process)
}

/// Random steps that lengthen after a gain and shorten after a miss.
fn climb(space: &Space, mut peak: (f64, Vec<f64>), score: &dyn Fn(&[f64]) -> f64, rng: &mut Rng) -> (f64, Vec<f64>) {
    let mut reach: f64 = 0.1;
    for _ in 0..CLIMB_STEPS {
        let mut point = peak.1.clone();
        // A jump along one axis is what changes an option.
        if rng.random_bool(0.1) {
            let axis = rng.random_range(0..point.len());
            point[axis] = rng.random();
        } else {
            point.iter_mut().for_each(|at| *at = (*at + rng.random_range(-reach..reach)).clamp(0.0, 1.0));
        }
        space.snap(&mut point);
        let height = score(&point);
        reach = (reach * if height > peak.0 { 1.4 } else { 0.92 }).min(0.5);
        if height > peak.0 {
            peak = (height, point);
        }
    }
    peak
}

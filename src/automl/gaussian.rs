//! Gaussian-process regression on the unit cube: a Matérn 5/2 kernel with a length scale for each dimension.
//!
//! The method is that of Rasmussen and Williams, "Gaussian Processes for Machine Learning", chapters 2 and 5.

const FIT_ROUNDS: usize = 30;

/// A normal prior on a setting's logarithm, and the bounds of that logarithm. With a few dozen trials the
/// likelihood alone would often pick an absurd kernel.
struct Prior {
    mean: f64,
    deviation: f64,
    bounds: (f64, f64),
}

const LENGTH: Prior = Prior { mean: -0.9, deviation: 0.8, bounds: (-4.0, 3.0) };
const SIGNAL: Prior = Prior { mean: 0.0, deviation: 1.5, bounds: (-3.0, 5.0) };
const NOISE: Prior = Prior { mean: -9.0, deviation: 4.0, bounds: (-16.0, 0.0) };

#[derive(Clone)]
struct Kernel {
    /// Along an unordered dimension any two different places are equally far apart.
    ordered: Vec<bool>,
    inverse_lengths: Vec<f64>,
    signal: f64,
    noise: f64,
}

impl Kernel {
    /// From the logarithms of the length scales, the signal's variance and the noise's variance.
    fn new(ordered: &[bool], logs: &[f64]) -> Self {
        let (lengths, variances) = logs.split_at(ordered.len());
        let inverse_lengths = lengths.iter().map(|log| (-log).exp()).collect();
        Self { ordered: ordered.to_vec(), inverse_lengths, signal: variances[0].exp(), noise: variances[1].exp() }
    }

    fn squared_gap(&self, a: &[f64], b: &[f64], axis: usize) -> f64 {
        let gap = if self.ordered[axis] || a[axis] == b[axis] { a[axis] - b[axis] } else { 0.5 };
        let scaled = gap * self.inverse_lengths[axis];
        scaled * scaled
    }

    fn distance(&self, a: &[f64], b: &[f64]) -> f64 {
        (5.0 * (0..a.len()).map(|axis| self.squared_gap(a, b, axis)).sum::<f64>()).sqrt()
    }

    fn covariance(&self, distance: f64) -> f64 {
        self.signal * (1.0 + distance + distance * distance / 3.0) * (-distance).exp()
    }
}

pub struct Process {
    kernel: Kernel,
    points: Vec<Vec<f64>>,
    /// Rows of the covariance's lower Cholesky factor, L.
    factor: Vec<Vec<f64>>,
    /// The observed values multiplied by the inverse of L.
    whitened: Vec<f64>,
}

impl Process {
    /// Fits the most probable kernel to values that have mean 0 and variance 1.
    pub fn fit(ordered: &[bool], observations: &[(Vec<f64>, f64)]) -> Self {
        let priors: Vec<&Prior> = ordered.iter().map(|_| &LENGTH).chain([&SIGNAL, &NOISE]).collect();
        let mut logs: Vec<f64> = priors.iter().map(|prior| prior.mean).collect();
        // Resilient propagation uses only the gradient's sign, so there is no learning rate to get wrong.
        let mut steps = vec![(0.3, 0.0); logs.len()];
        for _ in 0..FIT_ROUNDS {
            let gradient = Self::with(Kernel::new(ordered, &logs), observations).likelihood_gradient();
            for (((log, (size, direction)), prior), slope) in logs.iter_mut().zip(&mut steps).zip(&priors).zip(gradient)
            {
                let uphill = (slope - (*log - prior.mean) / prior.deviation.powi(2)).signum();
                *size = if uphill * *direction < 0.0 { *size * 0.5 } else { f64::min(*size * 1.2, 1.0) };
                *direction = uphill;
                *log = (*log + uphill * *size).clamp(prior.bounds.0, prior.bounds.1);
            }
        }
        Self::with(Kernel::new(ordered, &logs), observations)
    }

    fn with(kernel: Kernel, observations: &[(Vec<f64>, f64)]) -> Self {
        let mut process = Self { kernel, points: Vec::new(), factor: Vec::new(), whitened: Vec::new() };
        for (point, value) in observations {
            process.observe(point, *value);
        }
        process
    }

    /// Adds one observation, keeping the kernel.
    pub fn observe(&mut self, point: &[f64], value: f64) {
        let mut row = self.project(point);
        let pivot = ((self.kernel.signal - dot(&row, &row)).max(0.0) + self.kernel.noise).sqrt();
        self.whitened.push((value - dot(&row, &self.whitened)) / pivot);
        row.push(pivot);
        self.factor.push(row);
        self.points.push(point.to_vec());
    }

    /// The mean and standard deviation of the underlying function.
    pub fn predict(&self, point: &[f64]) -> (f64, f64) {
        let row = self.project(point);
        (dot(&row, &self.whitened), (self.kernel.signal - dot(&row, &row)).max(1e-12).sqrt())
    }

    fn project(&self, point: &[f64]) -> Vec<f64> {
        self.solve(self.points.iter().map(|known| self.kernel.covariance(self.kernel.distance(known, point))).collect())
    }

    /// Multiplies by the inverse of L.
    fn solve(&self, mut vector: Vec<f64>) -> Vec<f64> {
        for (i, row) in self.factor.iter().enumerate() {
            vector[i] = (vector[i] - dot(&row[..i], &vector)) / row[i];
        }
        vector
    }

    /// Of the observations, leaving out a term that depends only on their number.
    pub fn log_likelihood(&self) -> f64 {
        let log_determinant: f64 = self.factor.iter().enumerate().map(|(i, row)| row[i].ln()).sum();
        -dot(&self.whitened, &self.whitened) / 2.0 - log_determinant
    }

    /// Of the log likelihood, by the logarithms that make the kernel.
    fn likelihood_gradient(&self) -> Vec<f64> {
        let (kernel, count, axes) = (&self.kernel, self.points.len(), self.kernel.ordered.len());
        let columns: Vec<_> = (0..count).map(|i| self.solve((0..count).map(|j| f64::from(i == j)).collect())).collect();
        let weights: Vec<f64> = columns.iter().map(|column| dot(column, &self.whitened)).collect();
        let mut gradient = vec![0.0; axes + 2];
        for (i, a) in self.points.iter().enumerate() {
            let surprise = |j: usize| weights[i] * weights[j] - dot(&columns[i][i..], &columns[j][i..]);
            gradient[axes] += surprise(i) * kernel.signal / 2.0;
            gradient[axes + 1] += surprise(i) * kernel.noise / 2.0;
            for (j, b) in self.points[..i].iter().enumerate() {
                let (surprise, distance) = (surprise(j), kernel.distance(a, b));
                gradient[axes] += surprise * kernel.covariance(distance);
                let slope = surprise * kernel.signal * 5.0 / 3.0 * (1.0 + distance) * (-distance).exp();
                for (axis, sum) in gradient[..axes].iter_mut().enumerate() {
                    *sum += slope * kernel.squared_gap(a, b, axis);
                }
            }
        }
        gradient
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The logarithm of how far below `best` a normal value is expected to fall. The improvement itself underflows
/// over most of the space, leaving nothing to climb.
pub fn log_expected_improvement(best: f64, (mean, deviation): (f64, f64)) -> f64 {
    let z = (best - mean) / deviation;
    let log_density = -z * z / 2.0 - std::f64::consts::TAU.ln() / 2.0;
    let below = log_density + tail_shortfall(z.abs()).ln();
    deviation.ln() + if z > 0.0 { (z + below.exp()).ln() } else { below }
}

/// 1 - x M(x), where M is Mills' ratio: a polynomial near 0 (Abramowitz and Stegun, 26.2.17), Laplace's continued
/// fraction beyond.
fn tail_shortfall(x: f64) -> f64 {
    if x < 3.0 {
        let t = 1.0 / (1.0 + 0.231_641_9 * x);
        let terms = [1.330_274_429, -1.821_255_978, 1.781_477_937, -0.356_563_782, 0.319_381_530];
        return 1.0 - x * terms.iter().fold(0.0, |sum, term| (sum + term) * t);
    }
    let rest = (1..=12).rev().fold(0.0, |rest, k| f64::from(k) / (x + rest));
    rest / (x + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wave() -> Vec<(Vec<f64>, f64)> {
        let points = (0..16).map(|i| vec![f64::from(i) / 15.0, f64::from(i * 7 % 16) / 15.0]);
        points.map(|point| (point.clone(), (6.0 * point[0]).sin())).collect()
    }

    #[test]
    fn a_fit_predicts_between_its_points_and_ignores_an_idle_dimension() {
        let process = Process::fit(&[true, true], &wave());
        let (mean, deviation) = process.predict(&[0.3, 0.9]);
        assert!((mean - 1.8f64.sin()).abs() < 0.05 && deviation < 0.2, "{mean} {deviation}");
        assert!(process.kernel.inverse_lengths[0] > 4.0 * process.kernel.inverse_lengths[1]);
    }

    #[test]
    fn the_gradient_agrees_with_finite_differences() {
        let process = |logs: &[f64]| Process::with(Kernel::new(&[true, false], logs), &wave());
        let likelihood = |logs: &[f64]| process(logs).log_likelihood();
        let logs = [-1.0, 0.5, 0.2, -3.0];
        for (axis, slope) in process(&logs).likelihood_gradient().into_iter().enumerate() {
            let mut moved = logs;
            moved[axis] += 1e-6;
            assert!((slope - (likelihood(&moved) - likelihood(&logs)) / 1e-6).abs() < 1e-3, "axis {axis}");
        }
    }

    #[test]
    fn expected_improvement_matches_the_normal_distribution() {
        for (z, expected) in [(1.0, 1.083_315_5), (0.0, 0.398_942_3), (-2.0, 8.490_703e-3), (-5.0, 5.346_166e-8)] {
            assert!((log_expected_improvement(z, (0.0, 1.0)).exp() / expected - 1.0).abs() < 1e-3, "z = {z}");
        }
        assert!(log_expected_improvement(0.0, (100.0, 1e-6)).is_finite());
    }
}

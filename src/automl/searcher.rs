//! What to try next: a pure function of the settings and the trials so far.

use std::collections::HashSet;

use rand::SeedableRng;

use super::{Rng, bayesian, halving};
use crate::domain::search::{Algorithm, Params, Searcher, Trial, TrialState};

#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// `epochs` is `None` where the job's own number stands.
    Start {
        params: Params,
        epochs: Option<u32>,
    },
    /// Resume this trial until it has trained `epochs` in all.
    Promote {
        trial: usize,
        epochs: u32,
    },
    /// Every choice of values has been tried, so `max_trials` is to become the number of trials.
    UsedUp,
    Wait,
    Done,
}

impl Searcher {
    pub fn next(&self, trials: &[Trial]) -> Next {
        let promotion = match self.algorithm {
            Algorithm::Hyperband => halving::hyperband(self, trials),
            Algorithm::Asha => halving::asha(self, trials),
            Algorithm::Bayesian | Algorithm::Random | Algorithm::Grid => None,
        };
        if let Some((trial, rung)) = promotion {
            Next::Promote { trial, epochs: self.ladder.epochs(rung) }
        } else if trials.len() < self.max_trials {
            let epochs = self.first_epochs(trials.len());
            self.suggest(trials).map_or(Next::UsedUp, |params| Next::Start { params, epochs })
        } else if trials.iter().any(|trial| trial.state == TrialState::Running) {
            Next::Wait
        } else {
            Next::Done
        }
    }

    /// The index of the trial with the best result; the earliest among equals.
    pub fn best<'a>(&self, trials: impl IntoIterator<Item = &'a Trial>) -> Option<usize> {
        let valued = trials.into_iter().enumerate().filter_map(|(index, trial)| Some((index, trial.value()?)));
        valued.min_by(|a, b| self.goal.rank(a.1, b.1)).map(|(index, _)| index)
    }

    fn first_epochs(&self, trial: usize) -> Option<u32> {
        match self.algorithm {
            Algorithm::Hyperband => Some(self.ladder.epochs(self.ladder.first_rung(trial))),
            Algorithm::Asha => Some(self.ladder.epochs(0)),
            Algorithm::Bayesian | Algorithm::Random | Algorithm::Grid => None,
        }
    }

    /// Values that no trial has had: the model's choice, or else a draw, or else any that draws are unlikely to find.
    /// A grid draws nothing, and so takes them in order.
    fn suggest(&self, trials: &[Trial]) -> Option<Params> {
        let mut rng = self.rng(trials.len());
        let modelled = (self.algorithm == Algorithm::Bayesian).then(|| bayesian::suggest(self, trials, &mut rng));
        let tries = if self.algorithm == Algorithm::Grid { 0 } else { 200 };
        let draws = std::iter::from_fn(|| self.space.draw(&mut rng)).take(tries);
        let likely = modelled.flatten().into_iter().chain(draws).map(|point| self.space.params(&point));
        let tried: HashSet<_> = trials.iter().map(|trial| &trial.params).collect();
        likely.chain(self.space.combinations()).find(|params| !tried.contains(params))
    }

    /// A stream of its own for each trial, so that nothing need be remembered between them.
    pub(super) fn rng(&self, stream: usize) -> Rng {
        Rng::seed_from_u64(self.seed ^ (stream as u64).wrapping_mul(0xd134_2543_de82_ef95))
    }
}

#[cfg(test)]
mod tests;

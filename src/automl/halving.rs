//! Hyperband and ASHA: train many trials a little, and promote the best to train for longer.
//!
//! Hyperband is from Li et al., 2018, and its asynchronous form from Li et al., 2020.

use crate::domain::search::{Ladder, Searcher, Trial, TrialState};

/// Hyperband's trials that start together on one rung and compete only with each other.
struct Bracket {
    trials: std::ops::Range<usize>,
    first_rung: usize,
}

impl Ladder {
    pub fn top(&self) -> usize {
        self.max_epochs.ilog(self.reduction_factor) as usize
    }

    pub fn epochs(&self, rung: usize) -> u32 {
        let units = f64::from(self.max_epochs) / f64::from(self.reduction_factor).powi((self.top() - rung) as i32);
        (units.round() as u32).saturating_mul(self.epoch_multiplier)
    }

    /// How many trials Hyperband needs to run each of its brackets once.
    pub fn full_round(&self) -> usize {
        (0..=self.top()).map(|first_rung| self.bracket_size(first_rung)).sum()
    }

    fn bracket_size(&self, first_rung: usize) -> usize {
        let promotions = self.top() - first_rung;
        ((self.top() + 1) * (self.reduction_factor as usize).pow(promotions as u32)).div_ceil(promotions + 1)
    }

    /// Brackets repeat, and the last is cut short, to make `max_trials`.
    fn brackets(&self, max_trials: usize) -> impl Iterator<Item = Bracket> {
        (0..=self.top()).cycle().scan(0, move |start, first_rung| {
            let trials = *start..max_trials.min(*start + self.bracket_size(first_rung));
            *start = trials.end;
            (!trials.is_empty()).then_some(Bracket { trials, first_rung })
        })
    }

    pub(super) fn first_rung(&self, trial: usize) -> usize {
        self.brackets(trial + 1).last().map_or(0, |bracket| bracket.first_rung)
    }

    /// The epochs that all trials train, if none fails.
    pub(super) fn hyperband_epochs(&self, max_trials: usize) -> u64 {
        self.brackets(max_trials).map(|bracket| self.halving_epochs(bracket.trials.len(), bracket.first_rung)).sum()
    }

    pub(super) fn halving_epochs(&self, mut trials: usize, first_rung: usize) -> u64 {
        let (mut total, mut trained) = (0, 0);
        for epochs in (first_rung..=self.top()).map(|rung| u64::from(self.epochs(rung))) {
            total += trials as u64 * (epochs - trained);
            (trials, trained) = (self.survivors(trials).max(1), epochs);
        }
        total
    }

    fn survivors(&self, count: usize) -> usize {
        count / self.reduction_factor as usize
    }
}

/// A trial to promote and its new rung, once every trial of its bracket has finished the rung below.
pub fn hyperband(searcher: &Searcher, trials: &[Trial]) -> Option<(usize, usize)> {
    let ladder = &searcher.ladder;
    for bracket in ladder.brackets(searcher.max_trials).take_while(|bracket| bracket.trials.end <= trials.len()) {
        let members = || bracket.trials.clone().map(|index| (index, &trials[index]));
        let mut places = bracket.trials.len();
        for climbed in 0..ladder.top() - bracket.first_rung {
            if members().any(|(_, trial)| trial.state == TrialState::Running && trial.results.len() == climbed) {
                break;
            }
            places = ladder.survivors(places).max(1);
            if let Some(index) = next_in_line(searcher, members(), climbed, places) {
                return Some((index, bracket.first_rung + climbed + 1));
            }
        }
    }
    None
}

/// A trial to promote and its new rung: one that is among the best so far on its own, however few have finished.
pub fn asha(searcher: &Searcher, trials: &[Trial]) -> Option<(usize, usize)> {
    let is_drained = trials.len() >= searcher.max_trials && trials.iter().all(|t| t.state != TrialState::Running);
    let promotion = |fewest_places: usize| {
        (0..searcher.ladder.top()).rev().find_map(|rung| {
            let finished = trials.iter().filter(|trial| trial.results.len() > rung).count();
            let places = searcher.ladder.survivors(finished).max(fewest_places);
            Some((next_in_line(searcher, trials.iter().enumerate(), rung, places)?, rung + 1))
        })
    };
    // With few trials no rung has enough to promote by right, yet a search should end with a fully trained model.
    promotion(0).or_else(|| promotion(1).filter(|_| is_drained))
}

/// The best trial, of the first `places` by their result number `climbed`, that has gone no further. One that has
/// failed since gives up its place.
fn next_in_line<'a>(
    searcher: &Searcher,
    trials: impl Iterator<Item = (usize, &'a Trial)>,
    climbed: usize,
    places: usize,
) -> Option<usize> {
    let mut ranked: Vec<_> =
        trials.filter(|(_, trial)| trial.state != TrialState::Failed && trial.results.len() > climbed).collect();
    ranked.sort_by(|(_, a), (_, b)| searcher.goal.rank(a.results[climbed], b.results[climbed]));
    let waiting = |trial: &Trial| trial.state == TrialState::Finished && trial.results.len() == climbed + 1;
    ranked.into_iter().take(places).find(|(_, trial)| waiting(trial)).map(|(index, _)| index)
}

//! Searchers driven by a pretend runner.

use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::domain::search::{Dimension, Domain, *};

fn searcher(algorithm: Algorithm, max_trials: usize, seed: u64) -> Searcher {
    let unit = |name: &str| Dimension { name: name.into(), domain: Domain::range(0.0, 1.0, false, None).unwrap() };
    let space = Space { dimensions: vec![unit("x"), unit("y")], orderings: Vec::new() };
    let ladder = Ladder { max_epochs: 27, reduction_factor: 3, epoch_multiplier: 1 };
    Searcher { algorithm, goal: Goal::Min, max_trials, seed, ladder, space }
}

fn number(params: &Params, name: &str) -> f64 {
    params[name].as_f64().unwrap()
}

fn bowl(params: &Params) -> Option<f64> {
    Some((number(params, "x") - 0.3).powi(2) + (number(params, "y") - 0.7).powi(2))
}

/// The trials, and how many runs there were of each number of epochs. An objective of `None` is a failure.
fn run(
    searcher: &Searcher,
    parallel: usize,
    objective: impl Fn(&Params) -> Option<f64>,
) -> (Vec<Trial>, Vec<(u32, usize)>) {
    let (mut trials, mut running, mut runs) = (Vec::new(), VecDeque::new(), BTreeMap::new());
    let mut searcher = searcher.clone();
    loop {
        match if running.len() < parallel { searcher.next(&trials) } else { Next::Wait } {
            Next::Start { params, epochs } => {
                running.push_back((trials.len(), epochs.unwrap_or(0)));
                trials.push(Trial { params, state: TrialState::Running, results: Vec::new() });
            }
            Next::Promote { trial, epochs } => {
                assert_eq!(trials[trial].state, TrialState::Finished);
                trials[trial].state = TrialState::Running;
                running.push_back((trial, epochs));
            }
            Next::UsedUp => searcher.max_trials = trials.len(),
            Next::Wait => {
                let (index, epochs) = running.pop_front().expect("a searcher waits only for a running trial");
                *runs.entry(epochs).or_default() += 1;
                let value = objective(&trials[index].params);
                trials[index].results.extend(value);
                trials[index].state = if value.is_some() { TrialState::Finished } else { TrialState::Failed };
            }
            Next::Done => return (trials, runs.into_iter().collect()),
        }
    }
}

fn best(searcher: &Searcher, trials: &[Trial]) -> Trial {
    trials[searcher.best(trials).unwrap()].clone()
}

#[test]
fn bayesian_closes_in_on_an_optimum_alone_or_in_parallel() {
    for (parallel, seed) in [(1, 1), (4, 2)] {
        let searcher = Searcher { goal: Goal::Max, ..searcher(Algorithm::Bayesian, 24, seed) };
        let (trials, _) = run(&searcher, parallel, |params| bowl(params).map(|loss| 1.0 - loss));
        assert!(best(&searcher, &trials).results[0] > 0.9995, "{:?}", best(&searcher, &trials));
    }
}

#[test]
fn bayesian_keeps_away_from_trials_in_flight() {
    let (mut trials, _) = run(&searcher(Algorithm::Bayesian, 5, 3), 1, bowl);
    for _ in 0..2 {
        let Next::Start { params, .. } = searcher(Algorithm::Bayesian, 12, 3).next(&trials) else { panic!() };
        trials.push(Trial { params, state: TrialState::Running, results: Vec::new() });
    }
    let gap = |name| number(&trials[5].params, name) - number(&trials[6].params, name);
    assert!(gap("x").hypot(gap("y")) > 0.05);
}

#[test]
fn bayesian_copes_with_failures_outliers_and_options() {
    let mut searcher = searcher(Algorithm::Bayesian, 30, 4);
    let domain = Domain::options(vec![json!("a"), json!("b"), json!("c")], None).unwrap();
    searcher.space.dimensions.push(Dimension { name: "kind".into(), domain });
    let (trials, _) = run(&searcher, 2, |params| match params {
        _ if number(params, "x") > 0.85 => None,
        _ if number(params, "y") < 0.1 => Some(1e300),
        _ => bowl(params).map(|loss| loss + f64::from(params["kind"] != "b")),
    });
    assert!(best(&searcher, &trials).results[0] < 0.1, "{:?}", best(&searcher, &trials));
}

#[test]
fn the_same_record_gives_the_same_next_trial() {
    for algorithm in [Algorithm::Bayesian, Algorithm::Random] {
        let (trials, _) = run(&searcher(algorithm, 8, 5), 1, bowl);
        let expected = Next::Start { params: trials[7].params.clone(), epochs: None };
        assert_eq!(searcher(algorithm, 8, 5).next(&trials[..7]), expected);
        assert_ne!(searcher(algorithm, 8, 6).next(&trials[..7]), expected);
    }
}

#[test]
fn no_values_are_tried_twice_and_a_search_ends_when_all_have_been() {
    for algorithm in Algorithm::ALL {
        let mut searcher = searcher(algorithm, 49, 7);
        // An option that is given twice, and one that no draw would find.
        let options = Domain::options([1, 1, 2, 3].map(|x| json!(x)).into(), Some(vec![1.0, 1.0, 1.0, 1e-12]));
        searcher.space.dimensions[0].domain = options.unwrap();
        searcher.space.dimensions[1].domain = Domain::range(2.5, 3.5, false, Some(0.5)).unwrap();
        searcher.space.orderings.push(("x".into(), "y".into()));
        let (trials, runs) = run(&searcher, 2, bowl);
        let distinct: HashSet<_> = trials.iter().map(|trial| &trial.params).collect();
        assert_eq!((trials.len(), distinct.len()), (7, 7));
        assert_eq!(runs.last().unwrap().0, if algorithm.promotes() { 27 } else { 0 });
    }
}

#[test]
fn hyperband_runs_the_published_schedule() {
    let searcher = searcher(Algorithm::Hyperband, 49, 8);
    assert_eq!(searcher.ladder.full_round(), 49);
    assert_eq!(searcher.ladder.hyperband_epochs(49), 81 + 78 + 90 + 108);
    for parallel in [1, 5, 100] {
        let (trials, runs) = run(&searcher, parallel, bowl);
        assert_eq!(runs, [(1, 27), (3, 9 + 12), (9, 3 + 4 + 6), (27, 1 + 1 + 2 + 4)]);
        assert_eq!(best(&searcher, &trials[..27]).results.len(), 4);
    }
}

#[test]
fn asha_promotes_before_a_rung_is_full() {
    let searcher = searcher(Algorithm::Asha, 20, 9);
    let trial = |value| Trial { params: Params::new(), state: TrialState::Finished, results: vec![value] };
    assert!(matches!(searcher.next(&[trial(2.0), trial(1.0)]), Next::Start { epochs: Some(1), .. }));
    assert_eq!(searcher.next(&[trial(2.0), trial(1.0), trial(3.0)]), Next::Promote { trial: 1, epochs: 3 });
}

#[test]
fn other_algorithms_are_refused_with_ours() {
    assert_eq!("HyperBand".parse(), Ok(Algorithm::Hyperband));
    assert!("bohb".parse::<Algorithm>().unwrap_err().ends_with("`bohb`; use bayesian, hyperband, asha, random, grid"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn halving_ends_with_its_best_trial_fully_trained_and_orderings_kept(
        is_asha: bool, max_trials in 1..40usize, max_epochs in 1..30u32, reduction_factor in 2..5u32,
        parallel in 1..8usize, seed: u64,
    ) {
        let mut searcher = searcher(if is_asha { Algorithm::Asha } else { Algorithm::Hyperband }, max_trials, seed);
        searcher.ladder = Ladder { max_epochs, reduction_factor, epoch_multiplier: 2 };
        searcher.space.orderings.push(("x".into(), "y".into()));
        let (trials, runs) = run(&searcher, parallel, |params| bowl(params).filter(|_| number(params, "y") < 0.9));
        prop_assert_eq!(trials.len(), max_trials);
        prop_assert!(trials.iter().all(|trial| number(&trial.params, "x") < number(&trial.params, "y")));
        if let Some(index) = searcher.best(&trials) {
            let first_rung = if is_asha { 0 } else { searcher.ladder.first_rung(index) };
            prop_assert_eq!(first_rung + trials[index].results.len() - 1, searcher.ladder.top());
            prop_assert_eq!(runs.last().unwrap().0, 2 * max_epochs);
        }
    }
}

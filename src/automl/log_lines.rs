//! The lines of a search's log.

use std::fmt::Write;

use crate::domain::{
    ids::JobId,
    search::{Algorithm, Domain, Goal, Params, Search, StoredTrial},
};

pub fn opening(search: &Search) -> String {
    let searcher = &search.searcher;
    let way = if searcher.goal == Goal::Min { "lowest" } else { "highest" };
    let aim = search.metrics.first().map(|metric| format!(" for the {way} {metric}")).unwrap_or_default();
    let length = match searcher.algorithm {
        Algorithm::Grid => format!("{} trials", searcher.max_trials),
        _ => format!("at most {} trials, seed {}", searcher.max_trials, searcher.seed),
    };
    let mut text = format!("{} search{aim}: {length}\n", searcher.algorithm.name());
    for dimension in &searcher.space.dimensions {
        let range = match &dimension.domain {
            Domain::Range { min, max, log, step } => {
                let steps = step.map(|step| format!(" in steps of {step}")).unwrap_or_default();
                format!("{} to {}{steps}{}", brief(*min), brief(*max), if *log { ", log scale" } else { "" })
            }
            Domain::Options { options, .. } => format!("one of {}", serde_json::Value::from(options.clone())),
        };
        let _ = writeln!(text, "  {}: {range}", dimension.name);
    }
    text
}

pub fn started(stored: &StoredTrial, job: JobId) -> String {
    let length = stored.epochs.map(|epochs| format!(", to epoch {epochs}")).unwrap_or_default();
    format!("trial {} is job {job}: {}{length}\n", stored.number, values(&stored.trial.params))
}

pub fn used_up(trials: usize) -> String {
    format!("the space is used up: there are no other values to try after trial {}\n", trials.saturating_sub(1))
}

pub fn promoted(stored: &StoredTrial, epochs: u32) -> String {
    format!("trial {} is promoted, and resumes to epoch {epochs}\n", stored.number)
}

pub fn ended(search: &Search, stored: &StoredTrial, best: Option<&StoredTrial>) -> String {
    let outcome = match &stored.failure {
        Some(failure) if failure.cause == "none" => format!("failed: {}", failure.evidence),
        Some(failure) => format!("failed ({}): {}", failure.cause, failure.evidence),
        None if search.metrics.is_empty() => "succeeded".to_owned(),
        None => format!("gave {}", result(search, stored)),
    };
    let best = best.map(|best| format!("; best so far: trial {} with {}", best.number, result(search, best)));
    format!("trial {} {outcome}{}\n", stored.number, best.unwrap_or_default())
}

/// `how` is what became of the search, such as "finished".
pub fn closing(search: &Search, how: &str, best: Option<&StoredTrial>) -> String {
    let best = best.map(|best| {
        format!("best: trial {} with {} at {}\n", best.number, result(search, best), values(&best.trial.params))
    });
    format!("the search {how}\n{}", best.unwrap_or_default())
}

fn result(search: &Search, stored: &StoredTrial) -> String {
    format!("{} {}", search.metric(), stored.trial.value().map(brief).unwrap_or_default())
}

fn values(params: &Params) -> String {
    params.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

/// Six significant digits.
fn brief(value: f64) -> String {
    let rounded: f64 = format!("{value:.5e}").parse().unwrap_or(value);
    format!("{rounded:?}").trim_end_matches(".0").to_owned()
}

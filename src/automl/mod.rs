//! Hyperparameter search, without I/O: what may be tried, what to try next, and what a trial's report means.
//!
//! A searcher keeps no state of its own. Each decision follows from the seed and the trials on record, so a
//! restarted server simply goes on, and there is no snapshot to migrate.

mod bayesian;
mod gaussian;
mod halving;
mod ranges;
mod record;
mod request;
mod searcher;
mod space;
pub mod story;
#[cfg(test)]
mod tests;

pub use ranges::Spec;
pub use record::{Search, Story, TrialRecord};
pub use request::{Automl, DEFAULT_LADDER, DEFAULT_TRIALS, PARAMS_FILE, SearchRange, SearchRequest};
pub use searcher::{Algorithm, Next, Trial, TrialState};
pub use space::{Domain, Params};

/// Named, because the standard generator may change between releases and a seed should keep its meaning.
type Rng = rand::rngs::Xoshiro256PlusPlus;

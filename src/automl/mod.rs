//! Hyperparameter search, without I/O: what may be tried, what to try next, and what a trial's report means.
//!
//! A searcher keeps no state of its own. Each decision follows from the seed and the trials on record, so a
//! restarted server simply goes on, and there is no snapshot to migrate.

mod bayesian;
mod gaussian;
mod goals;
mod halving;
pub mod log_lines;
mod ranges;
mod request;
mod search;
mod searcher;
mod space;
#[cfg(test)]
mod tests;

pub use ranges::Spec;
pub use request::{DEFAULT_LADDER, DEFAULT_TRIALS, PARAMS_FILE, SearchRequest};
pub use searcher::Next;

/// Named, because the standard generator may change between releases and a seed should keep its meaning.
type Rng = rand::rngs::Xoshiro256PlusPlus;

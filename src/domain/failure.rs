//! Why a job failed.

use serde::{Deserialize, Serialize};

/// Why a job failed, and what to change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// A name from an open set, such as `cuda-oom`; `none` when no rule matched.
    pub cause: String,
    /// The log line, or the executor's report, that shows it.
    pub evidence: String,
    /// What to change.
    pub remedy: String,
}

/// A cause known for certain, from an executor or the service itself. It outranks anything in the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub cause: String,
    pub evidence: String,
}

impl Finding {
    pub fn new(cause: &str, evidence: impl Into<String>) -> Self {
        Self { cause: cause.to_owned(), evidence: evidence.into() }
    }
}

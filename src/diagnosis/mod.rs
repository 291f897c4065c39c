//! Why a job failed, read from its log.
//!
//! The log passes once through [`text`] (bytes to clean lines), [`shape`] (what sort of line each is), [`rules`]
//! (which cause its words name) and [`scan`] (which of the errors ended the job). A wrong cause sends the user the
//! wrong way, so in doubt the answer is `none`.

mod remedy;
mod rules;
mod scan;
mod shape;
#[cfg(test)]
mod tests;
mod text;

use std::{
    io::BufRead,
    path::Path,
    sync::{LazyLock, OnceLock},
};

use anyhow::Context;

use self::{rules::Rules, scan::Scan, shape::Shapes};
use crate::domain::{
    cause,
    failure::{Failure, Finding},
};

/// The cause when no rule matched.
pub const NO_CAUSE: &str = "none";

/// Whether the fault is the infrastructure's, so that the same job may well succeed next time.
pub fn is_retryable(cause: &str) -> bool {
    matches!(
        cause,
        cause::EVICTED
            | cause::GPU_HARDWARE_FAULT
            | cause::LOST
            | "port-in-use"
            | "slurm-node-fail"
            | "slurm-preempted"
            | "slurm-unreachable"
    )
}

/// What is known of the attempt beside its log.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints<'a> {
    pub exit_code: Option<i32>,
    /// Outranks the log. With the cause `none`, it is only evidence for when no rule matches.
    pub finding: Option<&'a Finding>,
    pub gpus: Option<u32>,
    /// The profile of the MIG slice that the attempt ran on.
    pub slice: Option<&'a str>,
    /// The spec as it ran, so that a remedy can name its keys.
    pub spec: Option<&'a serde_json::Value>,
    pub pool: Option<&'a str>,
}

pub struct Diagnoser {
    /// Compiled at the first failure, since an idle server should not pay for them.
    rules: OnceLock<Rules>,
}

static SHAPES: LazyLock<Shapes> = LazyLock::new(Shapes::new);

impl Diagnoser {
    /// A site's rules are checked now, and tried before the built-in ones.
    pub fn load(site_rules: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = site_rules else { return Ok(Self { rules: OnceLock::new() }) };
        let read = || Rules::with_site(&std::fs::read_to_string(path)?);
        let rules = read().with_context(|| format!("cannot use the failure rules in {}", path.display()))?;
        Ok(Self { rules: rules.into() })
    }

    /// Blocks while it reads the log. If reading fails, the part read so far is judged.
    pub fn diagnose(&self, mut log: impl BufRead, hints: &Hints) -> Failure {
        let rules = self.rules.get_or_init(Rules::built_in);
        let (cause, evidence) = match hints.finding {
            Some(finding) if finding.cause != NO_CAUSE => (finding.cause.as_str(), finding.evidence.clone()),
            finding => {
                let mut scan = Scan::new(rules, &SHAPES);
                let read = text::for_each_line(&mut log, &mut |line| scan.read(line));
                scan.culprit(hints.exit_code).unwrap_or_else(|| {
                    let evidence = (finding.map(|finding| finding.evidence.clone()))
                        .or_else(|| read.err().map(|error| format!("the log could not be read: {error}")))
                        .or_else(|| scan.last_words());
                    (NO_CAUSE, evidence.unwrap_or_else(|| "the log is empty".to_owned()))
                })
            }
        };
        remedy::advise(rules, cause, evidence, hints)
    }
}

//! Where jobs run: the local machine, Slurm or Kubernetes.
//!
//! An attempt's row is committed before `start`, and every backend name derives from its id. So each call is
//! idempotent, an executor keeps nothing in memory that it cannot find again, and recovery after a crash is just
//! the scheduler's first pass. "Could not ask" is an error, never an observation.

pub mod gpus;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
pub mod local;
pub mod slurm;

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::sync::Notify;

use crate::domain::{
    failure::Finding,
    ids::InstallationId,
    launch::{AttemptRef, Description, Ending, Launch, Surroundings},
    program::Program,
    resources::{Capacity, Resources},
    time::Timestamp,
};

#[async_trait]
pub trait Executor: Send + Sync {
    /// What the pool has. Called on every pass and submission, so a costly answer is cached inside.
    async fn capacity(&self) -> Result<Capacity, Unreachable>;

    /// Launches the attempt unless it has ever been launched or stopped, by this server or any other.
    async fn start(&self, launch: &Launch) -> Result<(), StartError>;

    /// One observation for each attempt, in order. `Ended` means the processes are gone and the log is complete.
    async fn observe(&self, attempts: &[AttemptRef]) -> Result<Vec<Observation>, Unreachable>;

    /// Asks the attempt to end, without waiting; repeated until it has. One that never started never will,
    /// and is observed as `Ended`.
    async fn stop(&self, attempt: &AttemptRef) -> Result<(), Unreachable>;

    /// Removes what the backend holds, once the outcome is stored. A late `start` must still do nothing.
    async fn cleanup(&self, attempt: &AttemptRef) -> Result<(), Unreachable>;

    /// Refuses, with the reason and what would work, a job that this pool can never run. A backend that
    /// cannot be asked refuses nothing.
    async fn admit(&self, program: &Program, resources: &Resources) -> Result<(), String>;

    /// What `start` would do, with no side effect. The caller has already hidden the launch's secrets.
    fn describe(&self, launch: &Launch) -> Result<Description, String>;

    /// What a program with this image, or with none, would run in.
    fn surroundings(&self, image: Option<&str>) -> Surroundings;

    /// How soon to observe live attempts again when nothing wakes the scheduler.
    fn poll_interval(&self) -> Duration;
}

/// What every executor is built from, beside its pool's own settings.
#[derive(Clone, Debug)]
pub struct Site {
    pub installation: InstallationId,
    pub pool: String,
    /// Absolute. Jobs see the parts that they may at this same path.
    pub data_dir: PathBuf,
    /// Wakes the pool's scheduler; a hint with no payload.
    pub wake: Arc<Notify>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// The backend is sure that it has never run this attempt and does not hold it.
    NotStarted,
    /// Waiting in the backend's own queue, with its reason as a sentence.
    Pending(String),
    /// Placed, and doing what this says before the program starts.
    Preparing(String),
    Running {
        since: Timestamp,
    },
    Ended(Ending),
}

/// The backend could not be asked. Nothing follows about any attempt.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

#[derive(Debug)]
pub enum StartError {
    /// It did not start, and trying again would not help.
    Rejected(Finding),
    /// It may or may not have started; the next `observe` tells.
    Unreachable(Unreachable),
}

//! Where jobs run: the local machine, Slurm or Kubernetes.
//!
//! An attempt's row is committed before `start`, and every backend name derives from its id. So each call is
//! idempotent, an executor keeps nothing in memory that it cannot find again, and recovery after a crash is just
//! the scheduler's first pass. "Could not ask" is an error, never an observation.

pub mod gpus;
#[cfg(feature = "kubernetes")]
pub mod kubernetes;
pub mod local;
pub mod runtime;
pub mod slurm;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::domain::{
    failure::Finding,
    ids::{AttemptId, InstallationId, JobId},
    program::{GpuView, Program},
    resources::{Device, Resources},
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

/// Enough to find an attempt again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptRef {
    pub id: AttemptId,
    pub job: JobId,
    /// The attempt's own folder, outside the results; it exists and stays until the job is deleted.
    pub dir: PathBuf,
    /// The job's log, which exists; attempts append to it.
    pub log: PathBuf,
    /// The log's length when this attempt was created.
    pub log_offset: u64,
    pub nodes: u32,
}

/// One attempt, ready to run.
///
/// `program.env` holds everything but what the executor alone knows and adds: `CUDA_VISIBLE_DEVICES`,
/// `TAOD_NODE_RANK`, `MASTER_ADDR`, `MASTER_PORT`, `PATH`, `HOME`, `USER` and the like.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub attempt: AttemptRef,
    /// The user's own text.
    pub job_name: String,
    pub program: Program,
    pub resources: Resources,
    /// Empty where the backend picks the devices.
    pub devices: Vec<Device>,
    /// The working folder, which exists and is writable.
    pub results_dir: PathBuf,
    /// Whatever else the job may see. Each exists.
    pub mounts: Vec<Mount>,
    /// Between TERM and KILL.
    pub stop_grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub path: PathBuf,
    pub kind: MountKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountKind {
    /// Read-only, and may be copied to a node's scratch disk.
    Dataset,
    ReadOnly,
    Writable,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Capacity {
    /// The scheduler hands out these devices itself.
    Host {
        devices: Vec<Device>,
        /// Ids of devices that a process outside this service is using.
        used_outside: Vec<String>,
        max_cpu_jobs: u32,
    },
    /// The backend places the work; the scheduler decides the order in which it is handed over.
    Cluster {
        /// How many attempts the backend may hold pending at once: without GPUs, and again for each `gpu_type`.
        max_pending: u32,
        /// GPUs by type, as far as they are known; the name of an untyped GPU is `gpu`.
        gpus: BTreeMap<String, u32>,
    },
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    /// 128 + N after signal N. `None` if the program never ran or its end was not seen.
    pub exit_code: Option<i32>,
    /// What the executor itself knows went wrong. It fails the attempt whatever the exit code.
    pub finding: Option<Finding>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Timestamp,
}

impl Ending {
    /// Of an attempt that was begun, but whose folder holds no trace of that.
    pub fn records_deleted() -> Self {
        let finding = Finding::new("lost", "the job's records were deleted from the data folder while it ran");
        Self { exit_code: None, finding: Some(finding), started_at: None, ended_at: Timestamp::now() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Surroundings {
    /// The program sees only its own files and processes, so an untrusted user may choose it.
    pub confined: bool,
    pub gpu_view: GpuView,
}

/// The executor's part of a launch plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Description {
    /// `process`, `docker`, `apptainer` or `pod`.
    pub runtime: String,
    /// The whole command line, the runtime's own included.
    pub argv: Vec<String>,
    /// What the program sees.
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_script: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest: Option<serde_json::Value>,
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

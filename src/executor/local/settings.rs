//! A local pool's table in the configuration.

use serde::Deserialize;

use crate::executor::gpus::Listed;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub runtime: Choice,
    /// The runtime's program, where it is not the usual one on `PATH`.
    pub runtime_program: Option<String>,
    /// Added to `docker create` or `apptainer exec`.
    pub runtime_args: Vec<String>,
    /// `None` discovers them.
    pub gpus: Option<Vec<Listed>>,
    /// Hand out a GPU however much an outside process is using it.
    pub share_busy_gpus: bool,
    pub max_cpu_jobs: Option<u32>,
    /// More of the server's variables to give to every job.
    pub pass_env: Vec<String>,
    pub network: Option<String>,
    pub shm_size_mb: Option<u64>,
    /// Apptainer only; on unless set.
    pub contain: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    #[default]
    Auto,
    #[serde(alias = "podman")]
    Docker,
    #[serde(alias = "singularity")]
    Apptainer,
    Process,
}

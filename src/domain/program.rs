//! What a job runs, said without reference to where it runs or what it runs in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// Never passed through a shell unquoted. May hold the model's encryption key.
    pub argv: Vec<String>,
    /// `None` is a plain process.
    pub image: Option<String>,
    /// No user chose the image, so a host that has the program itself and no runtime can do without it.
    pub image_is_default: bool,
    /// Reaches the program alone, never `docker`, `apptainer` or `sbatch`. Values may be secret.
    pub env: BTreeMap<String, String>,
    /// Variable to set, and the executor's own variable that it copies on each node, such as
    /// `NODE_RANK` from `TAOD_NODE_RANK`.
    pub env_copies: BTreeMap<String, String>,
    pub tasks: Tasks,
    /// The program downloads packages or weights, so a plain process gets the host's proxy, certificate,
    /// package-index, Hugging Face and cache-folder settings.
    pub uses_host_downloads: bool,
}

/// How many copies of the program are started. Exactly one layer starts ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tasks {
    /// The program starts its own ranks, if it has any.
    #[default]
    OnePerNode,
    /// The executor starts MPI ranks, each of which sees all the GPUs of its node.
    OnePerGpu,
}

/// How a program finds its GPUs. Several trainers overwrite `CUDA_VISIBLE_DEVICES`, so their command line
/// depends on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuView {
    /// Only the job's GPUs exist, numbered from 0: Docker and Kubernetes.
    Isolated,
    /// All the host's GPUs are visible, and the job's are known before launch.
    Assigned,
    /// Other GPUs may be visible, and only `CUDA_VISIBLE_DEVICES` at run time names the job's: Slurm.
    Inherited,
}

//! What a job asks for, and the devices that a pool can give.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

/// `gpus`, `cpus` and `memory_mb` are per node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub gpus: u32,
    pub nodes: u32,
    pub cpus: Option<u32>,
    pub memory_mb: Option<u64>,
    /// A GPU model or MIG profile; see [`Device::is_of_type`].
    pub gpu_type: Option<String>,
    /// For one attempt, counted from its start.
    pub time_limit: Option<Duration>,
}

impl Resources {
    pub fn total_gpus(&self) -> u32 {
        self.gpus.saturating_mul(self.nodes)
    }
}

/// A whole GPU or one MIG slice. A MIG parent is never a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// As `CUDA_VISIBLE_DEVICES` takes it: a UUID, or an index if the configuration gave one.
    pub id: String,
    /// The GPU model, or the slice's profile.
    pub kind: Option<String>,
    /// Position in PCI order, for trainers that can only name a GPU by index. A slice has none.
    pub index: Option<u32>,
}

impl Device {
    pub fn is_slice(&self) -> bool {
        self.id.starts_with("MIG-")
    }

    /// On one host. A pool may name by its index a GPU that another names by its UUID.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.id == other.id || (self.index.is_some() && self.index == other.index)
    }

    /// A slice matches its exact profile. A GPU matches whole words of its model: `a100`, but not `a10`,
    /// picks an "NVIDIA A100-SXM4-80GB".
    pub fn is_of_type(&self, wanted: &str) -> bool {
        let Some(kind) = &self.kind else { return false };
        if self.is_slice() {
            return kind.eq_ignore_ascii_case(wanted);
        }
        let words = |text: &str| format!(" {} ", text.to_lowercase().replace(['-', '_'], " "));
        words(kind).contains(&words(wanted))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Capacity {
    /// The scheduler hands out these devices itself.
    Host {
        devices: Vec<Device>,
        /// Ids of devices that a process outside this service is using.
        used_outside: Vec<String>,
        /// What is using each of those, in words for an admin.
        #[serde(default)]
        outside_processes: BTreeMap<String, String>,
        /// Why some GPUs are missing, such as a driver that does not answer.
        #[serde(default)]
        fault: Option<String>,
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

impl Capacity {
    pub fn fault(&self) -> Option<&str> {
        if let Self::Host { fault, .. } = self { fault.as_deref() } else { None }
    }
}

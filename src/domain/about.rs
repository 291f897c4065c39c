//! What datasets and models have in common: the parts that their owner writes freely.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::secret::Secret;

pub type Environment = BTreeMap<String, Secret>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct About {
    pub name: String,
    pub description: String,
    /// Every user can see it and build on it.
    pub public: bool,
    /// Guards against deletion.
    pub read_only: bool,
    /// Given to each of its jobs.
    pub env: Environment,
    /// Fields that a dialect stores and echoes, and that mean nothing to the service.
    pub labels: Map<String, Value>,
}

const MAX_NAME_CHARS: usize = 256;

pub fn check_name(field: &str, name: &str) -> Result<(), String> {
    if name.chars().count() > MAX_NAME_CHARS {
        return Err(format!("`{field}` is longer than {MAX_NAME_CHARS} characters; shorten it"));
    }
    if name.contains('\0') {
        return Err(format!("`{field}` holds a NUL character; remove it"));
    }
    Ok(())
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Refuses names that would change a job's devices, rendezvous or runtime.
pub fn check_environment(env: &Environment) -> Result<(), String> {
    const PREFIXES: [&str; 4] = ["TAOD_", "NVIDIA_", "APPTAINER", "SINGULARITY"];
    const NAMES: [&str; 4] = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT"];
    for (name, value) in env {
        if !is_variable_name(name) {
            return Err(format!("`env` name {name:?} is not valid; use letters, digits and _, and no digit first"));
        }
        if NAMES.contains(&name.as_str()) || PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            return Err(format!(
                "`env` may not set {name}: the server sets a job's devices, rendezvous and runtime; remove it"
            ));
        }
        if value.expose().contains('\0') {
            return Err(format!("`env` value of {name} holds a NUL character; remove it"));
        }
    }
    Ok(())
}

//! A Kubernetes pool's table in the configuration.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Without it: `KUBECONFIG`, `~/.kube/config`, then the service account of the server's own pod.
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// The PersistentVolumeClaim whose root is the data folder.
    pub claim: Option<String>,
    /// Where every node has the data folder.
    pub host_path: Option<PathBuf>,
    /// For jobs that name no image.
    pub image: Option<String>,
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secrets: Vec<String>,
    pub service_account: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Map<String, Value>>,
    /// Put on Jobs and their pods.
    pub labels: BTreeMap<String, String>,
    /// Merged over the pod template of every Job.
    pub pod_template: Map<String, Value>,
    pub max_gpus_per_node: Option<u32>,
    pub max_pending: Option<u32>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl Settings {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        match (&self.claim, &self.host_path) {
            (Some(_), None) => {}
            (None, Some(path)) => ensure!(path.is_absolute(), "`host_path` must be an absolute path"),
            _ => bail!("set exactly one of `claim` and `host_path`, to say where pods find the data folder"),
        }
        if let Some(namespace) = &self.namespace {
            let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
            ensure!(
                (1..=63).contains(&namespace.len()) && namespace.chars().all(allowed),
                "`namespace` must be 1 to 63 lower-case letters, digits and hyphens, not {namespace:?}"
            );
        }
        for (key, value) in &self.pod_template {
            ensure!(
                matches!(key.as_str(), "metadata" | "spec") && value.is_object(),
                "`pod_template` takes the tables `metadata` and `spec`, not `{key}`"
            );
        }
        ensure!(self.max_pending != Some(0), "`max_pending` must be at least 1");
        Ok(())
    }

    pub(super) fn volume_name(&self) -> String {
        self.claim.clone().or(self.host_path.as_ref().map(|path| path.display().to_string())).unwrap_or_default()
    }

    pub(super) fn data_volume(&self, name: &str) -> Value {
        match &self.claim {
            Some(claim) => json!({"name": name, "persistentVolumeClaim": {"claimName": claim}}),
            None => json!({"name": name, "hostPath": {"path": self.host_path, "type": "Directory"}}),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_setting_is_named() {
        for (table, complaint) in [
            ("", "exactly one of `claim` and `host_path`"),
            ("claim = 'a'\nhost_path = '/a'", "exactly one of"),
            ("host_path = 'data'", "absolute"),
            ("claim = 'a'\nnamespace = 'a/../b'", "`namespace`"),
            ("claim = 'a'\npod_template.containers = []", "not `containers`"),
            ("claim = 'a'\nmax_pending = 0", "`max_pending`"),
        ] {
            let error = toml::from_str::<Settings>(table).unwrap().check().unwrap_err().to_string();
            assert!(error.contains(complaint), "{table}: {error}");
        }
    }
}

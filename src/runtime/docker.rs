//! Command lines for Docker, and for Podman where the two differ.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{FINISHED_IN_CONTAINER, SCRIPT_IN_CONTAINER, finished_path, image_of, path_text, visible_folders};
use crate::domain::{ids::AttemptId, launch::Launch};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Engine {
    pub program: String,
    pub is_podman: bool,
    /// The engine runs as the server's user, whom it maps to root in a container.
    pub rootless: bool,
    pub uid: u32,
    pub gid: u32,
    /// The server's supplementary groups, by which it may read a site's datasets.
    pub groups: Vec<u32>,
    /// A container there gets every GPU or none.
    pub is_under_wsl: bool,
    pub uses_selinux: bool,
    /// Asking for unlimited locked memory fails the start where the host does not allow it.
    pub may_lock_memory: bool,
    /// The engine refuses a limit above this.
    pub cores: u32,
    pub shm_size_mb: u64,
    /// `None` is the engine's own bridge.
    pub network: Option<String>,
    pub extra_args: Vec<String>,
}

pub fn container_name(attempt: AttemptId) -> String {
    format!("taod-{attempt}")
}

/// The name as Docker takes it, so that one job request serves both runtimes.
pub fn reference(image: &str) -> &str {
    image.strip_prefix("docker://").unwrap_or(image)
}

impl Engine {
    /// Creates the container, which is then started apart: that tells the engine's failures from the program's.
    pub(super) fn create(&self, launch: &Launch, script: &Path) -> Result<Vec<String>, String> {
        let mut argv = vec![self.program.clone(), "create".to_owned(), "--init".to_owned()];
        let mut flag = |name: &str, value: &str| argv.extend([name.to_owned(), value.to_owned()]);
        flag("--name", &container_name(launch.attempt.id));
        flag("--label", &format!("taod.job={}", launch.attempt.job));
        // The supervisor writes the log, so the engine need not keep a second copy.
        flag("--log-driver", "none");
        flag("--security-opt", "no-new-privileges");
        match (self.rootless, self.is_podman) {
            (true, false) => flag("--user", "0:0"),
            (rootless, _) => {
                flag("--user", &format!("{}:{}", self.uid, self.gid));
                if rootless {
                    flag("--userns", "keep-id");
                }
            }
        }
        match (self.rootless, self.is_podman) {
            (false, _) => self.groups.iter().for_each(|group| flag("--group-add", &group.to_string())),
            (true, true) if !self.groups.is_empty() => flag("--group-add", "keep-groups"),
            // Rootless Docker cannot pass them on.
            (true, _) => {}
        }
        if self.uses_selinux {
            // The other way to the GPUs and the folders is to relabel them, which would change users' own data.
            flag("--security-opt", "label=disable");
        }
        flag("--shm-size", &format!("{}m", self.shm_size_mb));
        if self.may_lock_memory {
            flag("--ulimit", "memlock=-1");
        }
        if let Some(network) = &self.network {
            flag("--network", network);
        }
        if let Some(cpus) = launch.resources.cpus {
            flag("--cpus", &cpus.min(self.cores).to_string());
        }
        if let Some(megabytes) = launch.resources.memory_mb {
            flag("--memory", &format!("{megabytes}m"));
            flag("--memory-swap", &format!("{megabytes}m"));
        }

        let devices: Vec<&str> = launch.devices.iter().map(|device| device.id.as_str()).collect();
        if devices.is_empty() {
            // NVIDIA's images ask for every GPU, and get them where `nvidia` is the engine's default runtime.
            flag("--env", "NVIDIA_VISIBLE_DEVICES=void");
        } else if self.is_under_wsl {
            // CUDA_VISIBLE_DEVICES then names the job's own.
            if self.is_podman { flag("--device", "nvidia.com/gpu=all") } else { flag("--gpus", "all") }
        } else if self.is_podman {
            devices.iter().for_each(|id| flag("--device", &format!("nvidia.com/gpu={id}")));
        } else {
            flag("--gpus", &csv_field(&format!("device={}", devices.join(","))));
        }

        for (folder, writable) in visible_folders(launch) {
            flag("--mount", &bind(path_text(folder)?, path_text(folder)?, writable));
        }
        flag("--mount", &bind(path_text(script)?, SCRIPT_IN_CONTAINER, false));
        flag("--mount", &bind(path_text(&finished_path(script))?, FINISHED_IN_CONTAINER, true));
        flag("--workdir", path_text(&launch.results_dir)?);
        flag("--entrypoint", "/bin/sh");
        argv.extend(self.extra_args.iter().cloned());
        argv.extend([reference(image_of(launch)?), SCRIPT_IN_CONTAINER].map(str::to_owned));
        argv.extend(launch.program.argv.iter().cloned());
        Ok(argv)
    }
}

fn bind(source: &str, target: &str, writable: bool) -> String {
    let (source, target) = (csv_field(&format!("source={source}")), csv_field(&format!("target={target}")));
    format!("type=bind,{source},{target}{}", if writable { "" } else { ",readonly" })
}

/// Docker reads `--mount` and `--gpus` as a line of CSV.
fn csv_field(text: &str) -> String {
    if text.contains([',', '"', '\n']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.to_owned() }
}

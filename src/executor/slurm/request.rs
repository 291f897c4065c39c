//! What a job asks of Slurm, with the pool's defaults filled in.

use std::time::Duration;

use super::settings::{Settings, is_slurm_name};
use crate::{
    domain::{program::Tasks, resources::Resources},
    executor::gpus::names_a_slice,
};

/// Counts are per node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub nodes: u32,
    pub tasks: u32,
    pub cpus_per_task: u32,
    pub gpus: u32,
    pub gpu_type: Option<String>,
    pub memory_mb: Option<u64>,
    pub minutes: Option<u64>,
}

impl Request {
    pub fn new(settings: &Settings, tasks: Tasks, resources: &Resources) -> Result<Self, String> {
        let gpus = resources.gpus;
        let gpu_type = resources.gpu_type.as_ref().or(settings.gres_type.as_ref()).filter(|_| gpus > 0).cloned();
        if let Some(name) = &gpu_type {
            if !is_slurm_name(name) {
                return Err(format!("`gpu_type` {name:?} is not a GPU type as Slurm names them, such as \"a100\""));
            }
            if names_a_slice(name) && resources.total_gpus() > 1 {
                return Err(format!(
                    "`{name}` is a MIG slice, and a trainer cannot span slices; ask for one slice, or for whole GPUs"
                ));
            }
        }
        let tasks = match tasks {
            Tasks::OnePerNode => 1,
            Tasks::OnePerGpu => gpus.max(1),
        };
        let cpus = resources.cpus.unwrap_or_else(|| settings.cpus_per_gpu.unwrap_or(1).saturating_mul(gpus));
        let memory_for_gpus = settings.memory_mb_per_gpu.map(|each| each.saturating_mul(gpus.into()));
        let time_limit = resources.time_limit.or(settings.time_limit.map(Duration::from_secs));
        Ok(Self {
            nodes: resources.nodes,
            tasks,
            cpus_per_task: cpus.div_ceil(tasks).max(1),
            gpus,
            gpu_type,
            // To Slurm, zero memory means all of it and zero minutes means no limit.
            memory_mb: resources.memory_mb.or(memory_for_gpus).filter(|megabytes| *megabytes > 0),
            minutes: time_limit.map(|limit| limit.as_secs().div_ceil(60).max(1)),
        })
    }

    pub fn cpus(&self) -> u32 {
        self.tasks.saturating_mul(self.cpus_per_task)
    }

    /// A trainer cannot span MIG slices.
    pub fn needs_whole_gpus(&self) -> bool {
        self.gpus.saturating_mul(self.nodes) > 1
    }

    /// The options of `sbatch` that decide whether and where the job can run, one for each `#SBATCH` line.
    pub fn directives(&self, settings: &Settings) -> Vec<String> {
        let kind = self.gpu_type.as_ref().map(|name| format!(":{name}")).unwrap_or_default();
        let options = [
            ("partition", settings.partition.clone()),
            ("account", settings.account.clone()),
            ("qos", settings.qos.clone()),
            ("nodes", Some(self.nodes.to_string())),
            ("ntasks-per-node", Some(self.tasks.to_string())),
            ("cpus-per-task", Some(self.cpus_per_task.to_string())),
            // By node, not by task: a rank picks its GPU by its local rank, so it must see them all.
            ("gres", (self.gpus > 0).then(|| format!("{}{kind}:{}", settings.gres_name, self.gpus))),
            ("mem", self.memory_mb.map(|megabytes| format!("{megabytes}M"))),
            ("time", self.minutes.map(|minutes| minutes.to_string())),
        ];
        let own = options.into_iter().filter_map(|(option, value)| Some(format!("--{option}={}", value?)));
        own.chain(settings.sbatch_args.iter().cloned()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resources(gpus: u32, gpu_type: Option<&str>) -> Resources {
        Resources { gpus, nodes: 2, cpus: None, memory_mb: None, gpu_type: gpu_type.map(Into::into), time_limit: None }
    }

    #[test]
    fn a_pools_defaults_scale_with_the_gpus_and_yield_to_the_job() {
        let settings: Settings =
            toml::from_str("gres_type = 'a100'\ncpus_per_gpu = 6\nmemory_mb_per_gpu = 1000\ntime_limit = 3600")
                .unwrap();
        let directives =
            |tasks, resources| Request::new(&settings, tasks, &resources).unwrap().directives(&settings).join(" ");
        assert_eq!(
            directives(Tasks::OnePerGpu, resources(4, None)),
            "--nodes=2 --ntasks-per-node=4 --cpus-per-task=6 --gres=gpu:a100:4 --mem=4000M --time=60"
        );
        let own = Resources { cpus: Some(5), time_limit: Some(Duration::from_secs(61)), ..resources(2, Some("h100")) };
        assert_eq!(
            directives(Tasks::OnePerNode, own),
            "--nodes=2 --ntasks-per-node=1 --cpus-per-task=5 --gres=gpu:h100:2 --mem=2000M --time=2"
        );
        assert_eq!(
            directives(Tasks::OnePerNode, resources(0, None)),
            "--nodes=2 --ntasks-per-node=1 --cpus-per-task=1 --time=60"
        );
    }

    #[test]
    fn a_gpu_type_can_neither_add_a_line_nor_span_slices() {
        let refusal = |name| Request::new(&Settings::default(), Tasks::OnePerNode, &resources(1, Some(name)));
        assert!(refusal("a100\nid").unwrap_err().contains("`gpu_type`"));
        assert!(refusal("a100:8,gpu").unwrap_err().contains("`gpu_type`"));
        assert!(refusal("a100_1g.10gb").unwrap_err().contains("MIG slice"));
    }
}

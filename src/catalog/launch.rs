//! The command line of each launch family.
//!
//! Two rules shape it. Exactly one layer starts ranks, since Open MPI refuses to start inside itself. And a program
//! that overwrites `CUDA_VISIBLE_DEVICES` is told its devices in the way that it does obey, or two jobs on one host
//! would both train on GPU 0.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    Action, Context,
    definition::{Entrypoint, Family, SpecFormat},
    fill::Filler,
    render,
    script::{self, Starter},
};
use crate::domain::{
    program::{GpuView, Program, Tasks},
    spec_path,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invocation {
    pub program: Program,
    /// Names and contents, to be written into the results folder before each attempt.
    pub files: Vec<(String, String)>,
    /// The spec as the program reads it. It may hold the model's encryption key.
    pub spec_text: Option<String>,
}

impl Action {
    pub fn launch(&self, context: &Context) -> Result<Invocation, String> {
        let filler = Filler::new(self, context)?;
        let on_engine = filler.is_on_engine() && self.engine_image.is_some();
        if on_engine && context.resources.total_gpus() > 1 {
            return Err(format!("{self} runs a TensorRT engine on one GPU; ask for 1"));
        }
        let family = if on_engine { Family::Tensorrt } else { self.definition.family };
        let mut launch = Launch {
            action: self,
            context,
            family,
            scripts: if family == Family::Tensorrt {
                self.definition.engine_scripts.as_deref()
            } else {
                filler.scripts()
            },
            script: None,
            gpus: context.resources.gpus.max(1),
            nodes: context.resources.nodes,
            program: Program {
                argv: self.command.clone(),
                image: if on_engine { self.engine_image.clone() } else { self.image.clone() },
                ..Program::default()
            },
            settings: BTreeMap::new(),
            late_arguments: Vec::new(),
            guard: None,
        };
        let mut spec = filler.spec()?;
        let user_text = context.spec_text.map(|text| filler.text(text)).transpose()?;
        launch.add_arguments(&filler, &spec, user_text.as_deref())?;
        launch.add_family()?;
        let spec_text = match (self.definition.spec, user_text) {
            (SpecFormat::Flags | SpecFormat::None | SpecFormat::Arguments, _) => None,
            (_, Some(text)) => {
                launch.override_text()?;
                Some(text)
            }
            (format, None) => {
                launch.write_settings(&mut spec)?;
                Some(match (format, launch.family) {
                    (SpecFormat::Protobuf, _) => render::protobuf(spec)?,
                    (SpecFormat::Toml, _) => render::toml(spec)?,
                    // JSON is YAML too, and is all that the bundled trainer reads.
                    (_, Family::Bundled) => format!("{spec:#}\n"),
                    _ => render::yaml(&spec)?,
                })
            }
        };
        let mut names = vec![self.spec_file().to_owned()];
        if launch.has_spec_per_node() {
            names.extend((0..launch.nodes).map(|rank| format!("node{rank}.yaml")));
        }
        let specs = spec_text.iter().flat_map(|text| names.iter().map(|name| (name.clone(), text.clone())));
        let files = specs.chain(filler.class_lists()).collect();
        Ok(Invocation { program: launch.finish(), files, spec_text })
    }

    pub(super) fn spec_file(&self) -> &str {
        let definition = &self.definition;
        definition.spec_file.as_deref().unwrap_or(match (definition.spec, definition.family) {
            (SpecFormat::Protobuf, _) | (SpecFormat::Text, Family::Tf1) => "spec.txt",
            (SpecFormat::Toml, _) => "spec.toml",
            _ => "spec.yaml",
        })
    }
}

/// The job's devices as a program that sees all the host's must name them.
enum HostIds {
    /// The job's devices are all that it sees, or are not chosen yet.
    FromZero,
    Known(Vec<u32>),
    /// Only the node knows, from `CUDA_VISIBLE_DEVICES`.
    AtRunTime,
    /// A MIG slice, or a GPU known only by UUID.
    Unnumbered,
}

struct Launch<'a> {
    action: &'a Action,
    context: &'a Context<'a>,
    family: Family,
    /// The package of the action's script, if its entrypoint runs only on the host's first GPUs.
    scripts: Option<&'a str>,
    /// The module that runs in the entrypoint's place.
    script: Option<(Starter, String)>,
    /// Ranks per node, so 1 for a job with no GPU.
    gpus: u32,
    nodes: u32,
    program: Program,
    /// Spec keys that say which devices to use.
    settings: BTreeMap<String, Value>,
    /// Shell words that are expanded on the node. Never a user's text.
    late_arguments: Vec<String>,
    /// A shell command that runs on the node first.
    guard: Option<String>,
}

impl Launch<'_> {
    fn add_arguments(&mut self, filler: &Filler, spec: &Value, user_text: Option<&str>) -> Result<(), String> {
        let action = self.action;
        let mut flags = filler.flags()?;
        if action.definition.spec == SpecFormat::Flags {
            for (name, value) in spec.as_object().into_iter().flatten() {
                flags.entry(name).or_insert_with(|| value.clone());
            }
        }
        if self.takes_spec_as_e() && !self.has_spec_per_node() {
            let file = self.context.results.path(action.spec_file());
            if self.family != Family::Bundled {
                render::check_plain(&format!("the path `{file}`"), &file)?;
            }
            self.push(&["-e", &file]);
        }
        self.program.argv.extend(render::flags(&flags)?);
        if action.definition.spec == SpecFormat::Arguments {
            for word in user_text.unwrap_or_default().split_whitespace() {
                render::check_plain(&format!("the argument `{word}`"), word)?;
                self.push(&[word]);
            }
        }
        Ok(())
    }

    /// A program whose flags do not name its spec file takes it as `-e FILE`.
    fn takes_spec_as_e(&self) -> bool {
        let definition = &self.action.definition;
        matches!(definition.spec, SpecFormat::Yaml | SpecFormat::Protobuf | SpecFormat::Text)
            && !definition.flags.values().chain(definition.engine_flags.values()).any(|template| template == "{spec}")
    }

    /// On several nodes, release 6's PyTorch entrypoint rewrites the spec file that it is given.
    fn has_spec_per_node(&self) -> bool {
        self.nodes > 1 && self.action.definition.entrypoint == Entrypoint::V6 && self.family != Family::Tf2
    }

    fn add_family(&mut self) -> Result<(), String> {
        if self.family == Family::Bundled {
            self.bundled();
            return Ok(());
        }
        self.set_env("TELEMETRY_OPT_OUT", "yes");
        // Some images raise this until NCCL pins 2 GiB of host memory, which WSL2 and small hosts cannot give.
        self.set_env("NCCL_WORK_FIFO_DEPTH", "65536");
        self.use_ids(&(0..self.gpus).collect::<Vec<_>>());
        if let Some(package) = self.scripts.filter(|_| self.nodes == 1 && !self.has_first_gpus()) {
            self.run_script(&format!("{package}.{}", self.action.sub_command()));
            return Ok(());
        }
        let has_gpu_flags = self.action.definition.entrypoint == Entrypoint::V5_0;
        let overwrites_devices = self.action.definition.overwrites_devices;
        match self.family {
            Family::Tf1 | Family::Tf2 if self.nodes > 1 => self.mpi_ranks(has_gpu_flags),
            Family::Tf1 | Family::Tf2 if has_gpu_flags => return self.tensorflow_on_one_node(),
            Family::Tf2 if !overwrites_devices && matches!(self.host_ids(), HostIds::Unnumbered) => {
                self.push(&["multi_node=True"]);
            }
            Family::Tensorrt if has_gpu_flags => return self.pin_by_flag(),
            Family::Data if has_gpu_flags && overwrites_devices => return self.pin_by_list(),
            Family::Data if has_gpu_flags => {}
            Family::Tf1 | Family::Tf2 | Family::Tensorrt | Family::Data => return self.pin_by_spec(),
            Family::Torchrun | Family::Lightning => return self.pytorch(has_gpu_flags),
            Family::Conversational => {
                self.hide_slurm();
                if self.action.takes_several_gpus() {
                    self.push(&["-g", &self.gpus.to_string()]);
                }
            }
            Family::CosmosRl => self.cosmos_rl(),
            Family::Plain | Family::Bundled => {}
        }
        Ok(())
    }

    /// It writes its status file to the folder that these two variables make up.
    fn cosmos_rl(&mut self) {
        let results = self.context.results.dir.to_string_lossy();
        let (parent, name) = results.rsplit_once('/').unwrap_or_default();
        self.set_env("TAO_API_RESULTS_DIR", &format!("{parent}/"));
        self.set_env("TAO_API_JOB_ID", name);
        self.program.argv.extend(self.action.definition.module.clone());
    }

    fn bundled(&mut self) {
        let bootstrap = self.context.trainer_dir.join("bootstrap.py").to_string_lossy().into_owned();
        self.program.argv.splice(..1, [self.context.python.unwrap_or("python3").to_owned(), bootstrap]);
        self.program.uses_host_downloads = true;
        if let Some(python) = self.context.python {
            self.set_env("TAOD_PYTHON", python);
        }
    }

    fn has_first_gpus(&self) -> bool {
        match self.host_ids() {
            HostIds::FromZero => true,
            HostIds::Known(ids) => ids.into_iter().eq(0..self.gpus),
            HostIds::AtRunTime | HostIds::Unnumbered => false,
        }
    }

    /// The script keeps the devices that it is given, and numbers them from 0.
    fn run_script(&mut self, module: &str) {
        let definition = &self.action.definition;
        let starter = match self.family {
            Family::Tf1 | Family::Tf2 if definition.overwrites_devices && self.nodes == 1 => Starter::KeepingDevices,
            Family::Torchrun => Starter::Torchrun(self.gpus),
            Family::Data if self.gpus > 1 => Starter::Torchrun(self.gpus),
            _ => Starter::Python,
        };
        self.script = Some((starter, module.to_owned()));
        // What the entrypoint would have set.
        match self.family {
            Family::Tf1 => self.set_env("TF_KERAS", "1"),
            Family::Tf2 if definition.entrypoint == Entrypoint::V6 => self.set_env("TF_USE_LEGACY_KERAS", "1"),
            Family::Torchrun | Family::Data => {
                self.set_env("TAO_VISIBLE_DEVICES", &listed(0..self.gpus));
                self.copy_env("PET_MASTER_PORT", "MASTER_PORT");
                self.hide_slurm();
            }
            _ => {}
        }
    }

    /// The executor starts a rank for each GPU, so the entrypoint is told of one GPU and starts no `mpirun`. Its
    /// multi-node switch does no more than stop it from pinning every rank to GPU 0.
    fn mpi_ranks(&mut self, has_gpu_flags: bool) {
        self.program.tasks = Tasks::OnePerGpu;
        // What the entrypoint's own `mpirun` would have set.
        self.set_env("OMPI_MCA_pml", "ob1");
        self.set_env("OMPI_MCA_btl", "^openib");
        self.settings.clear();
        self.settings.extend(self.action.count_settings(&[0], self.nodes));
        match &self.action.definition.module {
            // These entrypoints use up the rank, or cut down its devices, merely by importing their other actions.
            Some(module) if self.family == Family::Tf2 => self.run_script(module),
            Some(module) => {
                let python = ["python", "-m", module].map(str::to_owned);
                self.program.argv.splice(..self.action.command.len(), python);
                if let Some(position) = self.program.argv.iter().position(|argument| argument == "--use_amp") {
                    self.program.argv.remove(position);
                    self.set_env("TF_ENABLE_AUTO_MIXED_PRECISION", "1");
                }
                self.set_env("TF_KERAS", "1");
            }
            None if has_gpu_flags => self.push(&["--gpus", "1", "--multi-node"]),
            None => self.push(&["num_gpus=1", "multi_node=True"]),
        }
    }

    fn tensorflow_on_one_node(&mut self) -> Result<(), String> {
        if self.action.takes_several_gpus() {
            self.push(&["--gpus", &self.gpus.to_string()]);
        }
        if self.action.definition.overwrites_devices {
            return self.pin_by_flag();
        }
        let site_arguments = if self.gpus > 1 { self.context.mpirun_args } else { &[] };
        // Left with the devices that it was given, this trainer keeps only the first for all its ranks.
        let must_be_numbered = self.gpus > 1 && self.action.command[0] == "mask_rcnn";
        let can_be_numbered = matches!(self.host_ids(), HostIds::FromZero | HostIds::Known(_));
        let has_gpu = self.context.resources.gpus > 0;
        if (must_be_numbered || (has_gpu && can_be_numbered && site_arguments.is_empty())) && self.pin_by_flag().is_ok()
        {
            return Ok(());
        }
        // With this switch the entrypoint leaves the devices alone and adds our arguments to its `mpirun`, in place
        // of defaults that name InfiniBand cards which most hosts lack.
        let arguments: Vec<_> = ["-x", "PATH"].into_iter().chain(site_arguments.iter().map(String::as_str)).collect();
        self.push(&["--multi-node", &format!("--mpirun-arg={}", arguments.join(" "))]);
        Ok(())
    }

    fn pytorch(&mut self, has_gpu_flags: bool) -> Result<(), String> {
        let is_torchrun = self.family == Family::Torchrun;
        self.hide_slurm();
        if is_torchrun {
            // Otherwise every job on a host wants port 29500.
            self.copy_env("PET_MASTER_PORT", "MASTER_PORT");
            if has_gpu_flags && self.action.takes_several_gpus() {
                self.push(&["--gpus", &self.gpus.to_string()]);
            }
        }
        if self.nodes > 1 {
            self.copy_env("NODE_RANK", "TAOD_NODE_RANK");
            if is_torchrun {
                self.copy_env("PET_NODE_RANK", "TAOD_NODE_RANK");
                self.copy_env("PET_MASTER_ADDR", "MASTER_ADDR");
            }
        }
        if self.has_spec_per_node() {
            // NVIDIA's world size counts nodes, not ranks.
            self.set_env("WORLD_SIZE", &self.nodes.to_string());
            self.set_env("NUM_GPU_PER_NODE", &self.gpus.to_string());
            self.late_arguments.push("-e \"$TAOD_RESULTS_DIR/node$TAOD_NODE_RANK.yaml\"".to_owned());
            if is_torchrun && matches!(self.host_ids(), HostIds::AtRunTime) {
                let ids = listed(0..self.gpus);
                self.guard = Some(format!(
                    "[ \"$CUDA_VISIBLE_DEVICES\" = {ids} ] || {{ echo \"On several nodes this trainer always takes GPUs \
                     {ids}, but the job has $CUDA_VISIBLE_DEVICES. Ask for whole nodes.\" >&2; exit 1; }}"
                ));
            }
        } else if (is_torchrun && !has_gpu_flags) || self.action.definition.overwrites_devices {
            self.pin_by_spec()?;
        }
        Ok(())
    }

    /// Lightning takes any other Slurm job for one that has started a task for each GPU.
    fn hide_slurm(&mut self) {
        if self.context.gpu_view == GpuView::Inherited {
            self.set_env("SLURM_JOB_NAME", "bash");
        }
    }

    fn host_ids(&self) -> HostIds {
        let devices = self.context.devices;
        match self.context.gpu_view {
            GpuView::Inherited if self.context.resources.gpus > 0 => HostIds::AtRunTime,
            GpuView::Assigned if !devices.is_empty() => {
                let indices = devices.iter().map(|device| device.index.or_else(|| device.id.parse().ok()));
                indices.collect::<Option<_>>().map_or(HostIds::Unnumbered, HostIds::Known)
            }
            _ => HostIds::FromZero,
        }
    }

    fn pin_by_flag(&mut self) -> Result<(), String> {
        match self.host_ids() {
            HostIds::FromZero => {}
            HostIds::Known(ids) => {
                self.set_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
                self.push(&["--gpu_index"]);
                self.program.argv.extend(ids.iter().map(u32::to_string));
            }
            HostIds::AtRunTime => {
                self.require_numbers();
                self.late_arguments.push("--gpu_index $(echo \"$CUDA_VISIBLE_DEVICES\" | tr , ' ')".to_owned());
            }
            HostIds::Unnumbered => return Err(self.unnumbered()),
        }
        Ok(())
    }

    /// This entrypoint overrides the spec's GPU keys with its flags.
    fn pin_by_list(&mut self) -> Result<(), String> {
        match self.host_ids() {
            HostIds::FromZero => self.push(&["--num_gpus", &self.gpus.to_string()]),
            HostIds::Known(ids) => {
                self.set_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
                self.push(&["--gpu_ids", &format!("[{}]", listed(ids))]);
            }
            HostIds::AtRunTime => {
                self.require_numbers();
                self.late_arguments.push("--gpu_ids \"[$CUDA_VISIBLE_DEVICES]\"".to_owned());
            }
            HostIds::Unnumbered => return Err(self.unnumbered()),
        }
        Ok(())
    }

    fn pin_by_spec(&mut self) -> Result<(), String> {
        match self.host_ids() {
            HostIds::FromZero => {}
            HostIds::Known(ids) => {
                self.set_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
                self.use_ids(&ids);
            }
            HostIds::AtRunTime => {
                let lists =
                    self.action.id_list_keys().into_iter().map(|key| format!("\"{key}=[$CUDA_VISIBLE_DEVICES]\""));
                let ids = self.action.id_keys().into_iter().map(|key| format!("\"{key}=$CUDA_VISIBLE_DEVICES\""));
                self.late_arguments.extend(lists.chain(ids));
                self.require_numbers();
            }
            HostIds::Unnumbered => return Err(self.unnumbered()),
        }
        Ok(())
    }

    /// Slurm names a MIG slice by its UUID, which the batch script turns into a number wherever that is safe.
    fn require_numbers(&mut self) {
        let guard = "case $CUDA_VISIBLE_DEVICES in *[!0-9,]*) echo \"This trainer names its GPU by index, but the job \
                     has $CUDA_VISIBLE_DEVICES. Ask for a whole GPU with gpu_type.\" >&2; exit 1;; esac";
        self.guard = Some(guard.to_owned());
    }

    fn unnumbered(&self) -> String {
        format!(
            "{} names its GPU by index, which a MIG slice or a GPU listed only by UUID does not have; ask for a whole \
             GPU with `gpu_type`, or use a pool that runs Docker",
            self.action
        )
    }

    fn use_ids(&mut self, ids: &[u32]) {
        self.settings.extend(self.action.count_settings(ids, self.nodes));
        // A negative id asks for the CPU.
        let is_on_gpu =
            |key: &String| spec_path::get(self.context.spec, key).and_then(Value::as_i64).is_none_or(|id| id >= 0);
        self.settings.extend(self.action.id_keys().into_iter().filter(is_on_gpu).map(|key| (key, ids[0].into())));
    }

    fn write_settings(&self, spec: &mut Value) -> Result<(), String> {
        for (key, value) in &self.settings {
            spec_path::set(spec, key, value.clone());
        }
        // In a spec, TAO's API uses this key for what is really a flag.
        spec_path::remove(spec, "gpus");
        if self.action.mentions("key") && self.context.encryption_key.contains("${") {
            return Err("the model's `encryption_key` holds `${`, which the trainer would expand".to_owned());
        }
        Ok(())
    }

    /// A user's file stays as written. What the server must decide is passed as Hydra overrides, which beat it.
    fn override_text(&mut self) -> Result<(), String> {
        if self.action.definition.spec != SpecFormat::Yaml || !self.takes_spec_as_e() {
            return Ok(());
        }
        if matches!(self.family, Family::Plain | Family::Bundled) {
            return Ok(());
        }
        let results = self.context.results.dir.to_string_lossy();
        render::check_plain(&format!("the path `{results}`"), &results)?;
        let is_given = |key: &str| {
            let is_for_key = |argument: &String| argument.trim_start_matches('"').starts_with(&format!("{key}="));
            key == "gpus" || self.program.argv.iter().chain(&self.late_arguments).any(is_for_key)
        };
        let settings = self.settings.iter().filter(|(key, _)| !is_given(key));
        let overrides: Vec<_> = settings.map(|(key, value)| format!("{key}={value}")).collect();
        // Directly after the spec file, since `--gpu_index` would take whatever follows it for its own.
        let position = self.action.command.len() + 2;
        self.program.argv.splice(position..position, [format!("results_dir={results}")].into_iter().chain(overrides));
        Ok(())
    }

    /// Wraps the command in a shell only if part of it is known on the node alone. The command itself is passed as
    /// the shell's arguments, so nothing in it is interpreted.
    fn finish(mut self) -> Program {
        if let Some((starter, module)) = &self.script {
            self.program.argv = script::command(*starter, module, &self.program.argv[self.action.command.len()..]);
        }
        if !self.late_arguments.is_empty() {
            let guard = self.guard.map(|guard| guard + "; ").unwrap_or_default();
            let script = format!("{guard}exec \"$@\" {}", self.late_arguments.join(" "));
            self.program.argv.splice(..0, ["sh".to_owned(), "-c".to_owned(), script, "sh".to_owned()]);
        }
        self.program
    }

    fn push(&mut self, arguments: &[&str]) {
        self.program.argv.extend(arguments.iter().map(|argument| (*argument).to_owned()));
    }

    fn set_env(&mut self, name: &str, value: &str) {
        self.program.env.insert(name.to_owned(), value.to_owned());
    }

    fn copy_env(&mut self, name: &str, from: &str) {
        self.program.env_copies.insert(name.to_owned(), from.to_owned());
    }
}

fn listed(ids: impl IntoIterator<Item = u32>) -> String {
    ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(",")
}

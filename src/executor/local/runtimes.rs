//! Which runtime a local pool's settings come to on this machine.

use std::{fs, path::Path, time::Duration};

use rustix::process::{Resource, getegid, geteuid, getgroups, getrlimit};

use super::settings::{Choice, Settings};
use crate::{
    runtime::{
        Runtime,
        apptainer::{self, Isolation},
        docker,
    },
    sys::tools::{self, Variables},
};

const PROBE_PATIENCE: Duration = Duration::from_secs(20);
const DOCKER_PROGRAMS: [&str; 2] = ["docker", "podman"];
const APPTAINER_PROGRAMS: [&str; 2] = ["apptainer", "singularity"];

/// What jobs with an image run in, or why `auto` found nothing and what to do about it.
pub type Found = Result<Runtime, String>;

impl Settings {
    /// A runtime that was asked for by name is kept even if it is missing or down. Blocks.
    pub(super) fn find_runtime(&self, data_dir: &Path, env: &Variables) -> anyhow::Result<Found> {
        let installed = |names: [&'static str; 2]| names.into_iter().filter(|name| tools::is_installed(name, env));
        let named = |names: [&'static str; 2]| {
            self.runtime_program.as_deref().or_else(|| installed(names).next()).unwrap_or(names[0])
        };
        match self.runtime {
            Choice::Process => Ok(Ok(Runtime::Process)),
            Choice::Apptainer => self.apptainer(named(APPTAINER_PROGRAMS), data_dir).map(Ok),
            Choice::Docker => {
                let program = named(DOCKER_PROGRAMS);
                let info =
                    engine_info(program, env).inspect_err(|error| tracing::warn!(%error, "Docker does not answer"));
                Ok(Ok(self.docker(program, &info.unwrap_or_default())))
            }
            Choice::Auto => {
                anyhow::ensure!(self.runtime_program.is_none(), "`runtime_program` needs `runtime` to be set too");
                let mut advice = "install Docker, Podman or Apptainer on the server".to_owned();
                for program in installed(DOCKER_PROGRAMS) {
                    match engine_info(program, env) {
                        Ok(info) => return Ok(Ok(self.docker(program, &info))),
                        Err(error) => advice = format!("start {program}, or let the server's user use it ({error})"),
                    }
                }
                let apptainer = installed(APPTAINER_PROGRAMS).next().map(|name| self.apptainer(name, data_dir));
                Ok(apptainer.transpose()?.ok_or(advice))
            }
        }
    }

    fn docker(&self, program: &str, info: &str) -> Runtime {
        // A `docker` command may be Podman's stand-in for it.
        let is_podman = program.ends_with("podman") || info.contains("buildahVersion");
        let rootless = if is_podman { !geteuid().is_root() } else { info.contains("name=rootless") };
        let memory = rustix::system::sysinfo();
        let memory_mb = (u128::from(memory.totalram) * u128::from(memory.mem_unit)) >> 20;
        Runtime::Docker(docker::Engine {
            program: program.to_owned(),
            is_podman,
            rootless,
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            groups: (getgroups().unwrap_or_default().into_iter())
                .filter(|group| *group != getegid())
                .map(|group| group.as_raw())
                .collect(),
            // The engine's kernel is what counts, but an engine that is down does not name it.
            is_under_wsl: info.contains("-microsoft-standard") || Path::new("/dev/dxg").exists(),
            uses_selinux: ["name=selinux", r#""selinuxEnabled":true"#].iter().any(|sign| info.contains(sign)),
            may_lock_memory: getrlimit(Resource::Memlock).maximum.is_none() || (!rootless && root_may_raise_limits()),
            cores: cores(),
            // As much as the host's own /dev/shm. Only what a job writes there takes memory.
            shm_size_mb: self.shm_size_mb.unwrap_or((memory_mb / 2).try_into().unwrap_or(u64::MAX)),
            network: self.network.clone(),
            extra_args: self.runtime_args.clone(),
        })
    }

    fn apptainer(&self, program: &str, data_dir: &Path) -> anyhow::Result<Runtime> {
        let isolation = match (self.contain.unwrap_or(true), self.network.as_deref()) {
            (true, None | Some("none")) => Isolation::Contained { host_network: false },
            (true, Some("host")) => Isolation::Contained { host_network: true },
            (false, None | Some("host")) => Isolation::Open { keep_environment: false },
            _ => anyhow::bail!("with Apptainer, `network` is \"host\", or \"none\" while `contain` is on"),
        };
        let (program, cache) = (program.to_owned(), apptainer::cache_dir(data_dir));
        Ok(Runtime::Apptainer(apptainer::Engine { program, cache, isolation, extra_args: self.runtime_args.clone() }))
    }
}

/// Docker's client exits 0 from a formatted `info` even with no engine, so `version` is asked first.
fn engine_info(program: &str, env: &Variables) -> Result<String, String> {
    tools::ask(tools::command(&[program, "version"], env), PROBE_PATIENCE)?;
    tools::ask(tools::command(&[program, "info", "--format", "{{json .}}"], env), PROBE_PATIENCE)
}

/// False inside most containers and in a user namespace, where even root lacks `CAP_SYS_RESOURCE`.
fn root_may_raise_limits() -> bool {
    const CAP_SYS_RESOURCE: u64 = 1 << 24;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let bounds = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapBnd:")?.trim(), 16).ok());
    let users = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    bounds.is_some_and(|bounds| bounds & CAP_SYS_RESOURCE != 0) && users.split_whitespace().eq(["0", "0", "4294967295"])
}

pub(super) fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().try_into().unwrap_or(u32::MAX))
}

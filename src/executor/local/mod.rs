//! Runs jobs on the server's own machine, each under a supervisor that outlives the server.

mod admit;
mod attempts;
mod settings;

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::{io::AsyncReadExt, net::unix::pipe};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Executor, Observation, Site, StartError, Unreachable,
    gpus::{Inventory, Snapshot},
};
use crate::{
    domain::{
        cause,
        failure::Finding,
        ids::AttemptId,
        launch::{AttemptRef, Description, Launch, Surroundings},
        program::{Program, Tasks},
        resources::{Capacity, Resources},
    },
    runtime::{self, Runtime, environment},
    supervisor::{self, Plan, records::Claim},
    sys::tools::{self, Variables},
};

pub use self::settings::Settings;

/// How long `start` waits for a supervisor to report; only a stalled disk takes this long.
const START_PATIENCE: Duration = Duration::from_secs(30);
/// Stands in a dry run for the port that the supervisor would pick.
const EXAMPLE_PORT: u16 = 20000;

pub struct Local {
    site: Site,
    runtime: Runtime,
    max_cpu_jobs: u32,
    pass_env: Vec<String>,
    server_env: Variables,
    tool_env: Variables,
    gpus: Arc<Mutex<Inventory>>,
    live: Mutex<HashMap<AttemptId, Live>>,
    /// A supervisor does not say when its preparation ends, so the scheduler then looks more often.
    any_preparing: AtomicBool,
}

/// What is remembered of a live attempt. The next observation finds it again after a restart.
#[derive(Default)]
struct Live {
    devices: Vec<String>,
    /// Wakes the scheduler when the supervisor ends.
    watcher: Option<AbortOnDropHandle<()>>,
}

impl Local {
    /// Blocks while it looks for the runtime and the GPUs.
    pub fn new(settings: Settings, site: Site) -> anyhow::Result<Self> {
        let server_env = environment::of_server();
        let tool_env = environment::for_container_tool(&server_env);
        let runtime = settings.find_runtime(&site.data_dir, &tool_env)?;
        tracing::info!(pool = site.pool, runtime = runtime.name(), "chose the runtime for jobs with an image");
        let gpus = Inventory::new(settings.gpus, !settings.share_busy_gpus, server_env.clone())?;
        Ok(Self {
            site,
            runtime,
            max_cpu_jobs: settings.max_cpu_jobs.unwrap_or_else(settings::cores),
            pass_env: settings.pass_env,
            server_env,
            tool_env,
            gpus: Arc::new(Mutex::new(gpus)),
            live: Mutex::default(),
            any_preparing: AtomicBool::new(false),
        })
    }

    fn runtime_for(&self, image: Option<&str>) -> &Runtime {
        if image.is_some() { &self.runtime } else { &Runtime::Process }
    }

    fn plan(&self, launch: &Launch) -> Plan {
        let runtime = self.runtime_for(launch.program.image.as_deref()).clone();
        let (inherited, tool_env) = if runtime == Runtime::Process {
            let downloads = launch.program.uses_host_downloads;
            (environment::for_process(&self.server_env, downloads, &self.pass_env), Variables::new())
        } else {
            (environment::passed_on(&self.server_env, &self.pass_env), self.tool_env.clone())
        };
        Plan { launch: launch.clone(), runtime, inherited, tool_env }
    }

    async fn gpus(&self) -> Result<Snapshot, Unreachable> {
        if let Some(snapshot) = self.gpus.try_lock().ok().and_then(|gpus| gpus.fresh_snapshot()) {
            return Ok(snapshot);
        }
        let gpus = self.gpus.clone();
        blocking(move || Ok(locked(&gpus).snapshot())).await
    }

    /// Starts a supervisor and returns what it complained of, if anything.
    async fn spawn_supervisor(&self, launch: &Launch) -> io::Result<String> {
        let mut child = tokio::process::Command::from(supervisor::command(&self.plan(launch))?).spawn()?;
        let errors = child.stderr.take();
        let wake = self.site.wake.clone();
        // Not held in `live`, where a second start's short-lived supervisor would displace the real one's watcher.
        tokio::spawn(async move {
            let _ = child.wait().await;
            wake.notify_one();
        });
        let mut complaint = String::new();
        if let Some(errors) = errors {
            tokio::time::timeout(START_PATIENCE, errors.take(4096).read_to_string(&mut complaint)).await??;
        }
        Ok(complaint.trim().to_owned())
    }

    /// Notes what a live attempt holds, and watches its supervisor, which may be an earlier server's child.
    fn track(&self, attempt: AttemptId, claim: Claim) {
        let mut live = locked(&self.live);
        let live = live.entry(attempt).or_default();
        live.devices = claim.devices;
        if live.watcher.is_some() {
            return;
        }
        let Some(supervisor) = claim.supervisor else { return };
        let wake = self.site.wake.clone();
        let pidfd = supervisor.find().and_then(|process| process.pidfd());
        // With no pidfd it has just ended, which deserves another look, or the kernel is old and the tick must do.
        live.watcher = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            // A pipe's receiver is tokio's one safe way to wait on any descriptor; it is never read.
            if let Some(Ok(pidfd)) = pidfd.map(pipe::Receiver::from_owned_fd_unchecked) {
                let _ = pidfd.readable().await;
            }
            wake.notify_one();
        })));
    }

    async fn forget(&self, attempt: AttemptId) -> Result<(), Unreachable> {
        let devices = locked(&self.live).remove(&attempt).map(|live| live.devices).unwrap_or_default();
        if devices.is_empty() {
            return Ok(());
        }
        let gpus = self.gpus.clone();
        blocking(move || {
            locked(&gpus).forget_use(&devices);
            Ok(())
        })
        .await
    }

    fn check_runtime(&self, image: &str) -> Result<(), String> {
        let program = match &self.runtime {
            Runtime::Process => return Ok(()),
            Runtime::Docker(_) if image.starts_with('/') => {
                return Err(format!("pool `{}` uses Docker, which cannot run the file {image}", self.site.pool));
            }
            Runtime::Docker(engine) => &engine.program,
            Runtime::Apptainer(engine) => &engine.program,
        };
        if !tools::is_installed(program, &self.tool_env) {
            return Err(format!(
                "pool `{}` runs images with `{program}`, which the server cannot find; install it, or change the \
                 pool's `runtime`",
                self.site.pool
            ));
        }
        runtime::check_image(image).map(drop)
    }
}

#[async_trait]
impl Executor for Local {
    async fn capacity(&self) -> Result<Capacity, Unreachable> {
        let Snapshot { devices, busy: mut used_outside, .. } = self.gpus().await?;
        // Told apart by device, not by pid: in a container, nvidia-smi's pids are not the server's.
        let live = locked(&self.live);
        used_outside.retain(|id| !live.values().any(|live| live.devices.contains(id)));
        Ok(Capacity::Host { devices, used_outside, max_cpu_jobs: self.max_cpu_jobs })
    }

    async fn start(&self, launch: &Launch) -> Result<(), StartError> {
        let devices = launch.devices.iter().map(|device| device.id.clone()).collect();
        locked(&self.live).entry(launch.attempt.id).or_default().devices = devices;
        let reason = match self.spawn_supervisor(launch).await {
            Ok(complaint) if complaint.is_empty() => return Ok(()),
            Err(error) if matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) => {
                return Err(StartError::Unreachable(Unreachable(format!("cannot start a supervisor: {error}"))));
            }
            Ok(complaint) => complaint,
            Err(error) => error.to_string(),
        };
        // An earlier start may be running the attempt, and then this failure must not release its GPUs.
        if supervisor::records::Records::of(&launch.attempt.dir).supervisor_lives().unwrap_or(false) {
            return Ok(());
        }
        locked(&self.live).remove(&launch.attempt.id);
        Err(StartError::Rejected(Finding::new(cause::LAUNCH_REJECTED, format!("cannot start a supervisor: {reason}"))))
    }

    async fn observe(&self, attempts: &[AttemptRef]) -> Result<Vec<Observation>, Unreachable> {
        let (asked, env) = (attempts.to_vec(), self.tool_env.clone());
        let found: Vec<_> = blocking(move || asked.iter().map(|one| attempts::observe(one, &env)).collect()).await?;
        let mut observations = Vec::with_capacity(found.len());
        for (attempt, (observation, claim)) in attempts.iter().zip(found) {
            match claim {
                Some(claim) => self.track(attempt.id, claim),
                None => self.forget(attempt.id).await?,
            }
            observations.push(observation);
        }
        let any_preparing = observations.iter().any(|observation| matches!(observation, Observation::Preparing(_)));
        self.any_preparing.store(any_preparing, Ordering::Relaxed);
        Ok(observations)
    }

    async fn stop(&self, attempt: &AttemptRef) -> Result<(), Unreachable> {
        let attempt = attempt.clone();
        if blocking(move || attempts::stop(&attempt)).await? {
            self.site.wake.notify_one();
        }
        Ok(())
    }

    async fn cleanup(&self, attempt: &AttemptRef) -> Result<(), Unreachable> {
        let (attempt, env, runtime) = (attempt.clone(), self.tool_env.clone(), self.runtime.clone());
        blocking(move || attempts::cleanup(&attempt, &runtime, &env)).await
    }

    async fn admit(&self, program: &Program, resources: &Resources) -> Result<(), String> {
        if let Ok(gpus) = self.gpus().await {
            admit::check(&self.site.pool, resources, &gpus, self.max_cpu_jobs)?;
        }
        if program.tasks == Tasks::OnePerGpu && resources.gpus > 1 {
            return Err(format!("pool `{}` cannot start one task for each GPU; use a Slurm pool", self.site.pool));
        }
        program.image.as_deref().map_or(Ok(()), |image| self.check_runtime(image))
    }

    fn describe(&self, launch: &Launch) -> Result<Description, String> {
        let Plan { runtime, mut inherited, .. } = self.plan(launch);
        // The server's own values, such as an index's password, are not the submitter's to read.
        for (_, value) in inherited.iter_mut().filter(|(name, _)| *name != "PATH") {
            *value = crate::domain::secret::HIDDEN.to_owned();
        }
        runtime.describe(launch, &inherited, EXAMPLE_PORT)
    }

    fn surroundings(&self, image: Option<&str>) -> Surroundings {
        self.runtime_for(image).surroundings()
    }

    fn poll_interval(&self) -> Duration {
        Duration::from_millis(if self.any_preparing.load(Ordering::Relaxed) { 250 } else { 2000 })
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T, Unreachable> {
    let outcome = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into()));
    outcome.map_err(|error| Unreachable(error.to_string()))
}

/// What these mutexes guard is only a cache, still usable after a panic.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;

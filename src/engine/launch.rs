//! Gathers a job's inputs and turns them into a launch.
//!
//! One path serves the real launch, the check at submission and the dry run, so a plan shows what will happen.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Engine, Error, Pool, Result, search};
use crate::{
    automl::PARAMS_FILE,
    catalog::{self, Ancestor, Context, DatasetInput, Files, Invocation, Network, Role},
    domain::{
        cause,
        dataset::Dataset,
        failure::Finding,
        ids::{AttemptId, DatasetId},
        job::{ActionTask, Attempt, CommandTask, Job, Task, Work},
        launch::{Description, Launch, Mount, MountKind},
        model::CheckpointMethod,
        program::Program,
        resources::{Capacity, Device, Resources},
        secret::HIDDEN,
        source::dataset_unavailable,
    },
    storage::Folder,
    sys::{
        draft,
        files::{if_present, is_gone},
    },
};

/// A job sees the results of this many generations before it.
const MAX_ANCESTORS: usize = 16;
/// Unlike [`HIDDEN`], fit for a trainer's command line.
const HIDDEN_KEY: &str = "hidden";

/// How a job is launched, with its secrets hidden.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Plan {
    pub pool: String,
    pub gpus: u32,
    pub nodes: u32,
    /// In a dry run, an example of what the job could get.
    pub devices: Vec<String>,
    pub image: Option<String>,
    /// The spec file that the trainer reads.
    pub spec_text: Option<String>,
    #[serde(flatten)]
    pub description: Description,
}

/// A job that has passed every check and is not yet stored.
#[derive(Clone, Debug)]
pub struct Draft {
    pub job: Job,
    pub work: Work,
}

pub struct Built {
    pub launch: Launch,
    files: Vec<(String, String)>,
    spec_text: Option<String>,
}

impl Built {
    fn plan(self, pool: &Pool) -> std::result::Result<Plan, String> {
        let description = pool.executor.describe(&self.launch)?;
        let Launch { program, resources, devices, .. } = self.launch;
        Ok(Plan {
            pool: pool.name.clone(),
            gpus: resources.gpus,
            nodes: resources.nodes,
            devices: devices.into_iter().map(|device| device.id).collect(),
            image: program.image,
            spec_text: self.spec_text,
            description,
        })
    }
}

/// Everything that a launch needs from the store.
struct Inputs {
    pool: Pool,
    job: Job,
    attempt: Attempt,
    datasets: BTreeMap<DatasetId, Dataset>,
    /// Parent first.
    ancestors: Vec<(Job, Work)>,
}

/// Why the job cannot be launched.
type Refusable<T> = std::result::Result<T, Finding>;

fn rejected(why: impl ToString) -> Finding {
    Finding::new(cause::LAUNCH_REJECTED, why.to_string())
}

impl Engine {
    /// The plan of a job that has had no attempt; for a search, that of its first trial.
    pub async fn first_plan(self: &Arc<Self>, job: Job, work: &Work) -> Result<Plan> {
        let pool = self.pool_for(Some(&job.pool))?;
        let mut work = without_secrets(work);
        if let Some(search) = &job.search {
            work = search::first_work(search, &work);
        }
        self.dry_launch(pool, &search::as_launched(job), &work, &[]).await?.plan(pool).map_err(Error::Invalid)
    }

    /// Builds the launch as it would be, with nothing written.
    pub async fn dry_launch(self: &Arc<Self>, pool: &Pool, job: &Job, work: &Work, earlier: &[Draft]) -> Result<Built> {
        let attempt = Attempt {
            id: AttemptId::random(),
            job: job.id,
            number: job.status.attempts + 1,
            nodes: job.resources.nodes,
            devices: example_devices(pool.executor.capacity().await.ok(), &job.resources),
            log_offset: 0,
            status_offset: 0,
        };
        let inputs = self.inputs(pool, job, work, attempt, earlier).await?;
        let work = work.clone();
        self.blocking(move |engine| {
            let built = engine.check_layouts(&inputs, &work).and_then(|()| engine.build(&inputs, &work, true));
            built.map_err(|finding| Error::Invalid(finding.evidence))
        })
        .await
    }

    /// Builds the launch and puts its folders and files in place. Safe to repeat.
    pub async fn prepare_launch(
        self: &Arc<Self>,
        pool: &Pool,
        job: &Job,
        attempt: &Attempt,
    ) -> Result<Refusable<Launch>> {
        let work = self.store.read().work(job.id).await?.ok_or_else(|| Error::missing("job", job.id))?;
        let inputs = self.inputs(pool, job, &work, attempt.clone(), &[]).await?;
        self.blocking(move |engine| Ok(engine.stage(&inputs, &work))).await
    }

    /// Notes where the log and the status file end, so that the new attempt is judged by its own lines alone.
    pub async fn next_attempt(self: &Arc<Self>, job: &Job, devices: Vec<Device>) -> Result<Attempt> {
        let job = job.clone();
        self.blocking(move |engine| {
            let log_offset = if_present(fs::metadata(engine.layout.log(job.id)))?.map_or(0, |log| log.len());
            let status = engine.open_status_file(&job).and_then(|file| file.metadata().ok());
            Ok(Attempt {
                id: AttemptId::random(),
                job: job.id,
                number: job.status.attempts + 1,
                nodes: job.resources.nodes,
                devices,
                log_offset,
                status_offset: status.map_or(0, |status| status.len()),
            })
        })
        .await
    }

    async fn inputs(&self, pool: &Pool, job: &Job, work: &Work, attempt: Attempt, earlier: &[Draft]) -> Result<Inputs> {
        let mut session = self.store.read();
        let mut datasets = BTreeMap::new();
        for id in work.task.datasets() {
            datasets.insert(id, session.dataset(id).await?.ok_or_else(|| Error::missing("dataset", id))?);
        }
        let mut ancestors: Vec<(Job, Work)> = Vec::new();
        while let Some(id) = ancestors.last().map_or(job.parent, |(job, _)| job.parent) {
            let ancestor = match earlier.iter().find(|draft| draft.job.id == id) {
                Some(draft) => Some((draft.job.clone(), draft.work.clone())),
                None => match session.job(id).await? {
                    Some(job) => search::work_for_children(&mut session, &job).await?.map(|work| (job, work)),
                    None => None,
                },
            };
            match ancestor {
                Some(ancestor) if ancestors.len() < MAX_ANCESTORS => ancestors.push(ancestor),
                _ => break,
            }
        }
        Ok(Inputs { pool: pool.clone(), job: job.clone(), attempt, datasets, ancestors })
    }

    fn stage(&self, inputs: &Inputs, work: &Work) -> Refusable<Launch> {
        let unwritable = |error: io::Error| {
            let full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            Finding::new(
                if full { cause::DISK_FULL } else { cause::STAGING_FAILED },
                format!("cannot write the job's files: {error}"),
            )
        };
        self.layout.create_attempt(&self.layout.attempt_ref(&inputs.attempt)).map_err(unwritable)?;
        if let Some((parent, _)) = inputs.ancestors.first().filter(|(parent, _)| is_gone(&self.layout.results(parent)))
        {
            let evidence = format!("job {} holds this job's input, and its results have been deleted", parent.id);
            return Err(Finding::new(cause::PARENT_FAILED, evidence));
        }
        self.check_layouts(inputs, work)?;
        let Built { launch, files, .. } = self.build(inputs, work, false)?;
        let plan = self.build(inputs, &without_secrets(work), false)?.plan(&inputs.pool).map_err(rejected)?;
        let write = || {
            for folder in launch.mounts.iter().map(|mount| &mount.path).chain([&launch.results_dir]) {
                fs::create_dir_all(folder)?;
            }
            let results = Folder::open(&launch.results_dir)?;
            for (name, text) in &files {
                // A command may have edited its own files in an earlier attempt.
                let is_ours =
                    matches!(work.task, Task::Action(_)) || (inputs.job.trial.is_some() && name == PARAMS_FILE);
                if is_ours || results.open_file(name).is_err() {
                    results.write(name, text.as_bytes())?;
                }
            }
            draft::Draft::new(&self.layout.plan(inputs.job.id), &mut &*serde_json::to_vec(&plan)?)?.replace_unflushed()
        };
        write().map_err(unwritable)?;
        Ok(launch)
    }

    /// A dataset that is still arriving is checked at launch.
    fn check_layouts(&self, inputs: &Inputs, work: &Work) -> Refusable<()> {
        for dataset in inputs.datasets.values() {
            self.check_source(dataset).map_err(|why| dataset_unavailable(dataset.id, &why))?;
            if dataset.filled && !dataset.arriving && is_gone(&self.layout.dataset(dataset)) {
                let evidence = format!("dataset {}: its folder has been deleted; upload or pull it again", dataset.id);
                return Err(Finding::new(cause::DATASET_NOT_FOUND, evidence));
            }
        }
        let task = match &work.task {
            Task::Action(task) if task.spec_text.is_none() => task,
            Task::Action(_) | Task::Command(_) => return Ok(()),
        };
        for (role, dataset) in inputs.datasets_by_role(task).filter(|(_, dataset)| !dataset.arriving) {
            catalog::layout::check(&dataset.kind, &dataset.format, role, &self.layout.dataset(dataset))
                .map_err(|why| Finding::new(cause::DATASET_NOT_FOUND, format!("dataset {}: {why}", dataset.id)))?;
        }
        Ok(())
    }

    fn build(&self, inputs: &Inputs, work: &Work, dry_run: bool) -> Refusable<Built> {
        let Inputs { job, attempt, .. } = inputs;
        let results_dir = self.layout.results(job);
        let mut mounts = self.mounts(inputs);
        let Invocation { mut program, files, spec_text } = match &work.task {
            Task::Command(task) => self.command(inputs, task),
            Task::Action(task) => self.action(inputs, task, dry_run, &mut mounts)?,
        };
        for (name, value) in &work.env {
            // A trainer's launch depends on the catalogue's variables; its NCCL settings are only defaults.
            if name.starts_with("NCCL_") || !program.env.contains_key(name) {
                program.env.insert(name.clone(), value.expose().to_owned());
            }
        }
        let own = [
            ("TAOD_JOB_ID", job.id.to_string()),
            ("TAOD_ATTEMPT", attempt.number.to_string()),
            ("TAOD_RESULTS_DIR", text(&results_dir)),
            ("TAOD_GPUS", job.resources.gpus.to_string()),
            ("TAOD_NODES", job.resources.nodes.to_string()),
        ];
        let parent =
            inputs.ancestors.first().map(|(parent, _)| ("TAOD_PARENT_DIR", text(&self.layout.results(parent))));
        program.env.extend(own.into_iter().chain(parent).map(|(name, value)| (name.to_owned(), value)));
        let launch = Launch {
            attempt: self.layout.attempt_ref(attempt),
            job_name: job.name.clone(),
            program,
            resources: job.resources.clone(),
            devices: attempt.devices.clone(),
            results_dir,
            mounts,
            stop_grace: work.stop_grace,
        };
        Ok(Built { launch, files, spec_text })
    }

    fn mounts(&self, inputs: &Inputs) -> Vec<Mount> {
        let mut mounts = Vec::new();
        for dataset in inputs.datasets.values() {
            mounts.push(Mount { path: self.layout.dataset(dataset), kind: MountKind::Dataset });
            let derived = self.layout.derived(dataset);
            if inputs.job.dataset() == Some(dataset.id) {
                mounts.push(Mount { path: derived, kind: MountKind::Writable });
            } else if derived.exists() {
                mounts.push(Mount { path: derived, kind: MountKind::Dataset });
            }
        }
        let results = inputs.ancestors.iter().map(|(job, _)| self.layout.results(job));
        mounts.extend(results.map(|path| Mount { path, kind: MountKind::ReadOnly }));
        mounts
    }

    fn command(&self, inputs: &Inputs, task: &CommandTask) -> Invocation {
        let variable = |(name, id): (&String, _)| {
            Some((CommandTask::dataset_variable(name), text(&self.layout.dataset(inputs.datasets.get(id)?))))
        };
        let env = task.datasets.iter().filter_map(variable).collect();
        Invocation {
            program: Program { argv: task.argv.clone(), image: task.image.clone(), env, ..Program::default() },
            files: task.files.clone().into_iter().collect(),
            spec_text: None,
        }
    }

    fn action(
        &self,
        inputs: &Inputs,
        task: &ActionTask,
        dry_run: bool,
        mounts: &mut Vec<Mount>,
    ) -> Refusable<Invocation> {
        let network = self.network_of_task(task).map_err(rejected)?;
        let action = network.action(&task.action).map_err(rejected)?;
        let ancestors = self.ancestors(inputs, task, &network).map_err(rejected)?;
        let datasets: Vec<_> = inputs.datasets_by_role(task).map(|(role, set)| self.dataset_input(role, set)).collect();
        let trainer_dir = catalog::trainer::install(&self.layout.cache()).map_err(rejected)?;
        let pretrained = task.pretrained.iter().map(|id| self.weights(*id, &task.release, dry_run));
        let pretrained = pretrained.collect::<Refusable<Vec<_>>>()?;
        mounts.extend(
            pretrained.iter().map(|weights| Mount { path: weights.files.dir.clone(), kind: MountKind::ReadOnly }),
        );
        let context = Context {
            spec: &task.spec,
            spec_text: task.spec_text.as_deref(),
            resources: &inputs.job.resources,
            gpu_view: inputs.pool.executor.surroundings(action.image.as_deref()).gpu_view,
            devices: &inputs.attempt.devices,
            encryption_key: task.encryption_key.expose(),
            results: &files_in(self.layout.results(&inputs.job)).map_err(rejected)?,
            ancestors: &ancestors,
            ancestors_pending: dry_run,
            pretrained: &pretrained,
            datasets: &datasets,
            trainer_dir: &trainer_dir,
            python: self.config.python.as_deref(),
            mpirun_args: &inputs.pool.config.mpirun_args,
        };
        let invocation = action.launch(&context).map_err(rejected)?;
        if invocation.program.argv.iter().any(|argument| Path::new(argument).starts_with(&trainer_dir)) {
            mounts.push(Mount { path: trainer_dir, kind: MountKind::ReadOnly });
        }
        Ok(invocation)
    }

    /// The unbroken line of catalogue jobs above this one. A command's results are never taken for a checkpoint.
    fn ancestors(&self, inputs: &Inputs, task: &ActionTask, network: &Network) -> io::Result<Vec<Ancestor>> {
        let mut ancestors = Vec::new();
        for (job, work) in &inputs.ancestors {
            let Task::Action(theirs) = &work.task else { break };
            ancestors.push(Ancestor {
                action: theirs.action.clone(),
                files: files_in(self.layout.results(job))?,
                spec: theirs.spec.clone(),
                epoch: self.chosen_epoch(job, task, network),
            });
        }
        Ok(ancestors)
    }

    /// `None` means the latest.
    fn chosen_epoch(&self, ancestor: &Job, task: &ActionTask, network: &Network) -> Option<u32> {
        match task.checkpoint.method {
            CheckpointMethod::Latest => None,
            CheckpointMethod::Epoch => task.checkpoint.epochs.get(&ancestor.id).copied(),
            CheckpointMethod::Best => self.best_epoch(ancestor, task.metric.as_deref(), network),
        }
    }

    fn dataset_input(&self, role: Role, dataset: &Dataset) -> DatasetInput {
        let dir = self.layout.dataset(dataset);
        let (format, entries) = (dataset.format.clone(), catalog::layout::entries(&dir));
        DatasetInput { role, format, dir, derived: self.layout.derived(dataset), entries }
    }
}

impl Inputs {
    fn datasets_by_role<'a>(&'a self, task: &'a ActionTask) -> impl Iterator<Item = (Role, &'a Dataset)> {
        let sets = &task.datasets;
        let single = [
            (Role::Eval, sets.eval),
            (Role::Inference, sets.inference),
            (Role::Calibration, sets.calibration),
            (Role::Own, task.target),
        ];
        let all = sets.train.iter().map(|id| (Role::Train, Some(*id))).chain(single);
        all.filter_map(|(role, id)| Some((role, self.datasets.get(&id?)?)))
    }
}

/// The data folder's path is checked to be UTF-8 at start-up.
fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub fn files_in(dir: PathBuf) -> io::Result<Files> {
    let entries = if_present(Folder::open(&dir))?.map(|folder| folder.list()).transpose()?.unwrap_or_default();
    Ok(Files { dir, names: entries.into_iter().filter(|entry| !entry.is_dir).map(|entry| entry.path).collect() })
}

pub fn without_secrets(work: &Work) -> Work {
    let mut work = work.clone();
    work.env.values_mut().for_each(|value| *value = HIDDEN.to_owned().into());
    if let Task::Action(task) = &mut work.task {
        task.encryption_key = HIDDEN_KEY.to_owned().into();
    }
    work
}

/// What the job would get on an idle host.
fn example_devices(capacity: Option<Capacity>, resources: &Resources) -> Vec<Device> {
    let Some(Capacity::Host { mut devices, .. }) = capacity else { return Vec::new() };
    devices.retain(|device| resources.gpu_type.as_deref().is_none_or(|wanted| device.is_of_type(wanted)));
    devices.sort_by_key(Device::is_slice);
    devices.truncate(resources.gpus as usize);
    devices
}

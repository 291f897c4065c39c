//! Jobs on a Slurm cluster, through its ordinary commands and a shared data folder.
//!
//! Two sources tell how an attempt stands. The batch script's records in the attempt's folder say what ran and
//! how it ended; they outlive Slurm's memory. Slurm's queue says whether anything of the job is left, and why
//! Slurm ended it. `sbatch` cannot be made idempotent, so the script is: only the job that wins the claim runs.

mod controller;
mod folder;
mod outcome;
mod partition;
mod queue;
mod request;
mod script;
mod settings;
mod shell;

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use async_trait::async_trait;

use self::{
    controller::{CommandError, Controller},
    folder::{Claim, Folder, Records, Stop, Submission},
    partition::Partition,
    queue::{Listing, SlurmId, SlurmJob},
    request::Request,
    script::Script,
};
use super::{Executor, Observation, Site, StartError, Traits, Trouble, Unreachable, on_disk};
use crate::{
    domain::{
        cause,
        failure::Finding,
        ids::AttemptId,
        launch::{AttemptRef, Description, Ending, Launch, Surroundings},
        program::{GpuView, Program, Tasks},
        resources::{Capacity, Resources},
        time::Timestamp,
    },
    logs,
    runtime::{self, apptainer, environment},
    sys::tools::Variables,
};

pub use self::settings::{Runtime, Settings};

/// How often logs are merged, and the least time between two readings of the queue.
const TICK: Duration = Duration::from_secs(1);
/// How long what Slurm says about its partitions, and about a request, is believed.
const FACTS_LIFETIME: Duration = Duration::from_secs(60);
/// How long a job may take to tidy up after its grace, before it is canceled outright.
const TIDY_TIME: Duration = Duration::from_secs(30);
/// How long a shared file system may hide an exit record, whatever we ask of it. NFS's caches last a minute.
const RECORD_PATIENCE: Duration = Duration::from_secs(90);
/// A submission does not wait longer for Slurm's opinion.
const ADMIT_PATIENCE: Duration = Duration::from_secs(3);

pub struct Slurm {
    settings: Settings,
    image_cache: PathBuf,
    controller: Controller,
    memory: Mutex<Memory>,
}

/// The error says that Slurm has no such partition.
type Partitions = Result<Arc<[Partition]>, String>;

/// Answers that need not be asked for again yet.
#[derive(Default)]
struct Memory {
    partitions: Option<(Instant, Partitions)>,
    listed_at: Option<Instant>,
    listing: Listing,
    /// A job has been submitted or canceled since the listing.
    is_outdated: bool,
    /// Sets of directives that `sbatch --test-only` has passed.
    admitted: HashMap<Vec<String>, Instant>,
    /// Since when an attempt's exit record has been overdue.
    overdue: HashMap<AttemptId, Instant>,
}

impl Slurm {
    pub fn new(settings: Settings, site: Site) -> anyhow::Result<Self> {
        settings.check()?;
        script::directive_path(&site.data_dir).map_err(anyhow::Error::msg)?;
        Ok(Self {
            image_cache: settings.image_cache.clone().unwrap_or_else(|| apptainer::cache_dir(&site.data_dir)),
            controller: Controller::new(&settings),
            memory: Mutex::default(),
            settings,
        })
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn script<'a>(&'a self, launch: &'a Launch) -> Script<'a> {
        Script { settings: &self.settings, image_cache: &self.image_cache, launch }
    }

    async fn partitions(&self) -> Result<Partitions, Unreachable> {
        let known = self.memory().partitions.clone();
        if let Some((_, Ok(partitions))) =
            known.filter(|(at, _)| at.elapsed() < FACTS_LIFETIME && !self.controller.is_down())
        {
            return Ok(Ok(partitions));
        }
        let partitions = partition::parse(&self.controller.ask(partition::SINFO).await?, &self.settings).map(Arc::from);
        self.memory().partitions = Some((Instant::now(), partitions.clone()));
        Ok(partitions)
    }

    /// Lets Slurm apply what `sinfo` does not show: accounts, QoS, features and submit plugins.
    async fn ask_opinion(&self, request: &Request, partitions: &[Partition]) -> Result<(), String> {
        let fitting = || partitions.iter().filter(|partition| partition.check(request).is_ok());
        let directives = request.directives(&self.settings);
        self.memory().admitted.retain(|_, at| at.elapsed() < FACTS_LIFETIME);
        if self.memory().admitted.contains_key(&directives) {
            return Ok(());
        }
        let lines: String = directives.iter().map(|option| format!("#SBATCH {option}\n")).collect();
        let script = format!("#!/bin/sh\n{lines}");
        match self.controller.try_out(&script).await {
            // It says this of nodes that are only down for now, too.
            Err(CommandError::Refused(why))
                if !why.contains("node configuration") || fitting().all(Partition::is_all_in_service) =>
            {
                let mut refusal = format!("Slurm refuses a job with `{}`: {why}", directives.join(" "));
                if self.settings.partition.is_none() && !fitting().any(|partition| partition.is_default) {
                    let names: Vec<_> = fitting().map(|partition| partition.name.as_str()).collect();
                    refusal += &format!(". The pool names no `partition`; the job would fit {}", names.join(", "));
                }
                return Err(refusal);
            }
            // It passes a job with too long a time. One that was sent elsewhere may have several partitions to go to.
            Ok(Some(chosen)) if self.settings.partition.is_none() => {
                let unrouted = partitions.iter().find(|partition| partition.is_default && partition.name == chosen);
                unrouted.map_or(Ok(()), |partition| partition.check(request))?;
            }
            _ => {}
        }
        self.memory().admitted.insert(directives, Instant::now());
        Ok(())
    }

    /// Each attempt's jobs. That an attempt has none, or none that is live, always comes from a query made now.
    async fn jobs_of(&self, attempts: &[(AttemptId, &Records)]) -> Result<Vec<Vec<SlurmJob>>, Unreachable> {
        let pick =
            |listing: &Listing| attempts.iter().map(|(id, _)| listing.get(id).cloned().unwrap_or_default()).collect();
        let age = {
            let memory = self.memory();
            let age = memory.listed_at.map_or(Duration::MAX, |at| at.elapsed());
            let is_live = |id| memory.listing.get(id).is_some_and(|jobs| jobs.iter().any(|job| !job.is_over()));
            let is_changing =
                memory.is_outdated || attempts.iter().any(|(_, records)| records.is_about_to_end(Timestamp::now()));
            let lifetime = if is_changing { TICK } else { Duration::from_secs(self.settings.poll_seconds) };
            let suffices = age < lifetime && !self.controller.is_down() && attempts.iter().all(|(id, _)| is_live(id));
            if suffices || attempts.is_empty() {
                return Ok(pick(&memory.listing));
            }
            age
        };
        tokio::time::sleep(TICK.saturating_sub(age)).await;
        let listing = queue::parse(&self.controller.ask(queue::SQUEUE).await?);
        let jobs = pick(&listing);
        let mut memory = self.memory();
        (memory.listing, memory.listed_at, memory.is_outdated) = (listing, Some(Instant::now()), false);
        Ok(jobs)
    }

    /// Asks the accounting database, where there is one, about jobs that left neither a listing nor a record.
    async fn recall(&self, ids: &[SlurmId]) -> Listing {
        if ids.is_empty() {
            return Listing::new();
        }
        let ids = ids.iter().map(SlurmId::to_string).collect::<Vec<_>>().join(",");
        self.controller
            .run(&[queue::SACCT, &[&ids]].concat(), "")
            .await
            .map(|output| queue::parse(&output))
            .unwrap_or_default()
    }

    async fn scancel(&self, options: &[&str], ids: &[SlurmId]) -> Result<(), Unreachable> {
        let ids: Vec<String> = ids.iter().map(SlurmId::to_string).collect();
        let argv: Vec<&str> =
            ["scancel"].iter().chain(options).copied().chain(ids.iter().map(String::as_str)).collect();
        self.memory().is_outdated = true;
        match self.controller.run(&argv, "").await {
            // It refuses a job that has just ended.
            Ok(_) | Err(CommandError::Refused(_)) => Ok(()),
            Err(CommandError::Unanswered(error)) => Err(error),
        }
    }

    async fn submit(&self, launch: &Launch) -> Result<Result<(), String>, Trouble> {
        let attempt = &launch.attempt;
        let files = match self.script(launch).files(&download_settings()) {
            Ok(files) => files,
            Err(why) => return Ok(Err(why)),
        };
        let submission = Submission { id: None, stop_grace: launch.stop_grace };
        in_folder(attempt, move |folder| {
            files.iter().try_for_each(|(name, content)| folder.write(name, content))?;
            folder.note_submission(submission)
        })
        .await?;
        let script = attempt.dir.join(folder::SCRIPT);
        let id = match self.controller.run(&["sbatch", "--parsable", &script.to_string_lossy()], "").await {
            Ok(output) => queue::parse_submitted(&output)
                .ok_or_else(|| Unreachable(format!("`sbatch` printed no job id: {:?}", output.trim())))?,
            Err(CommandError::Refused(why)) => return Ok(Err(why)),
            Err(CommandError::Unanswered(error)) => return Err(error.into()),
        };
        {
            let mut memory = self.memory();
            memory.listing.entry(attempt.id).or_default().push(SlurmJob::submitted(id));
            memory.is_outdated = true;
        }
        in_folder(attempt, move |folder| folder.note_submission(Submission { id: Some(id), ..submission })).await?;
        Ok(Ok(()))
    }

    /// A submission is noted before it is made, so Slurm's having a job with no such note means that someone has
    /// deleted the records.
    async fn end_without_records(&self, attempt: &AttemptRef, jobs: &[SlurmJob]) -> Result<Observation, Trouble> {
        // Unless another server has submitted it since they were read.
        if in_folder(attempt, Folder::records).await?.submission.is_some() {
            return Ok(Observation::NoAnswerYet);
        }
        let live: Vec<_> = jobs.iter().filter(|job| !job.is_over()).map(|job| job.id).collect();
        if live.is_empty() {
            return Ok(Observation::Ended(Ending::records_deleted()));
        }
        self.scancel(&[], &live).await?;
        Ok(Observation::Unknown("ending a job whose records were deleted".to_owned()))
    }

    /// Goes on waiting even if Slurm forgets the job meanwhile.
    fn awaits_record(&self, attempt: AttemptId, records: &Records, jobs: &[SlurmJob]) -> bool {
        let mut memory = self.memory();
        if outcome::lacks_its_record(records, jobs) {
            memory.overdue.entry(attempt).or_insert_with(Instant::now);
        }
        records.exit.is_none() && memory.overdue.get(&attempt).is_some_and(|since| since.elapsed() < RECORD_PATIENCE)
    }

    /// For an attempt of which Slurm holds nothing live. `None` if it turns out to have only just started.
    async fn conclude(
        &self,
        attempt: &AttemptRef,
        seen: Option<Claim>,
        jobs: Vec<SlurmJob>,
    ) -> Result<Option<Observation>, Trouble> {
        if self.awaits_record(attempt.id, &in_folder(attempt, Folder::records).await?, &jobs) {
            let why = "Slurm has ended the job; waiting for its exit record to show in the data folder";
            return Ok(Some(Observation::Unknown(why.to_owned())));
        }
        let copy = attempt.clone();
        in_folder(attempt, move |folder| {
            // A claim taken since the listing may be that of a late second submission, which is running now.
            let claim = folder.bar()?;
            if matches!(claim, Claim::Job(id) if seen.is_none() && !jobs.iter().any(|job| job.id == id)) {
                return Ok(None);
            }
            let records = folder.records()?;
            let job = jobs.iter().find(|job| Some(job.id) == records.slurm_id()).or(jobs.first());
            let ending = outcome::ending(&records, job, &folder.slurm_output()?, Timestamp::now());
            logs::merge(&copy, &folder.node_logs(copy.nodes), true)?;
            Ok(Some(Observation::Ended(ending)))
        })
        .await
    }
}

#[async_trait]
impl Executor for Slurm {
    async fn capacity(&self) -> Result<Capacity, Unreachable> {
        let partitions = self.partitions().await?.map_err(Unreachable)?;
        // Partitions may share nodes, so their GPUs do not add up.
        let mut gpus = BTreeMap::new();
        for (kind, count) in partitions.iter().flat_map(Partition::gpus) {
            let most: &mut u32 = gpus.entry(kind).or_default();
            *most = count.max(*most);
        }
        Ok(Capacity::Cluster { max_pending: self.settings.max_pending, gpus })
    }

    async fn start(&self, launch: &Launch) -> Result<(), StartError> {
        let attempt = &launch.attempt;
        let records = in_folder(attempt, Folder::records).await?;
        if records.claim.is_some() || records.slurm_id().is_some() {
            return Ok(());
        }
        // An earlier sbatch whose answer was lost may have been accepted all the same.
        if !records.is_untouched() && self.jobs_of(&[(attempt.id, &records)]).await?.iter().any(|jobs| !jobs.is_empty())
        {
            return Ok(());
        }
        let Err(why) = self.submit(launch).await? else { return Ok(()) };
        let finding = Finding::new(cause::SLURM_REJECTED, why);
        let refusal = in_folder(attempt, move |folder| match folder.bar()? {
            Claim::Nobody => folder.note_finding(&finding).map(|()| Some(finding)),
            Claim::Job(_) => Ok(None),
        });
        refusal.await?.map_or(Ok(()), |finding| Err(StartError::Rejected(finding)))
    }

    async fn observe(&self, attempts: &[AttemptRef]) -> Result<Vec<Observation>, Unreachable> {
        // Read before the query, so that a job which these records know of is in the listing unless it is over.
        let (mut readable, mut all_records, mut observations) = (Vec::new(), Vec::new(), HashMap::new());
        for attempt in attempts {
            let copy = attempt.clone();
            let read = move |folder: &Folder| {
                let records = folder.records()?;
                if matches!(records.claim, Some(Claim::Job(_)))
                    && let Err(error) = logs::merge(&copy, &folder.node_logs(copy.nodes), false)
                {
                    tracing::warn!(job = %copy.job, %error, "cannot extend the job's log");
                }
                Ok(records)
            };
            match in_folder(attempt, read).await {
                Ok(records) => {
                    readable.push(attempt);
                    all_records.push(records);
                }
                Err(trouble) => _ = observations.insert(attempt.id, trouble.into_observation()?),
            }
        }
        let known: Vec<_> = readable.iter().map(|attempt| attempt.id).zip(&all_records).collect();
        let all_jobs = self.jobs_of(&known).await?;
        let both = || all_records.iter().zip(&all_jobs);

        let surplus: Vec<SlurmId> = both().flat_map(|(records, jobs)| outcome::surplus(records, jobs)).collect();
        if !surplus.is_empty() {
            self.scancel(&[], &surplus).await?;
        }
        let forgotten =
            both().filter(|(records, jobs)| jobs.is_empty() && records.exit.is_none() && records.stop.is_none());
        let mut recalled =
            self.recall(&forgotten.filter_map(|(records, _)| records.slurm_id()).collect::<Vec<_>>()).await;

        for (attempt, (records, jobs)) in readable.into_iter().zip(both()) {
            let observation = match outcome::while_live(records, jobs) {
                _ if records.submission.is_none() && !jobs.is_empty() => {
                    Some(self.end_without_records(attempt, jobs).await.or_else(Trouble::into_observation)?)
                }
                Some(live) => Some(live),
                None => {
                    let jobs = recalled.remove(&attempt.id).filter(|_| jobs.is_empty()).unwrap_or_else(|| jobs.clone());
                    self.conclude(attempt, records.claim, jobs)
                        .await
                        .or_else(|trouble| trouble.into_observation().map(Some))?
                }
            };
            observations
                .insert(attempt.id, observation.unwrap_or_else(|| Observation::Preparing("starting".to_owned())));
        }
        Ok(attempts
            .iter()
            .map(|attempt| observations.remove(&attempt.id).unwrap_or(Observation::NoAnswerYet))
            .collect())
    }

    /// First a signal to the steps alone, so that the script lives to give the job's own grace and to tidy up.
    async fn stop(&self, attempt: &AttemptRef) -> Result<(), Trouble> {
        let (claim, records) = in_folder(attempt, |folder| {
            let records = folder.records()?;
            if records.stop.is_none() {
                folder.note_stop(Stop::Wanted)?;
            }
            Ok((folder.bar()?, records))
        })
        .await?;
        // `observe` cancels what is still pending.
        let Claim::Job(id) = claim else { return Ok(()) };
        let patience = records.submission.map_or(Duration::ZERO, |submission| submission.stop_grace) + TIDY_TIME;
        let done = match records.stop {
            None | Some(Stop::Wanted) => {
                self.scancel(&[records.stop_option()], &[id]).await?;
                Stop::Signalled(Timestamp::now())
            }
            Some(Stop::Signalled(at)) if Timestamp::now().since(at) > patience => {
                self.scancel(&[], &[id]).await?;
                Stop::Canceled
            }
            Some(Stop::Signalled(_) | Stop::Canceled) => return Ok(()),
        };
        in_folder(attempt, move |folder| folder.note_stop(done)).await
    }

    async fn cleanup(&self, attempt: &AttemptRef) -> Result<(), Trouble> {
        self.memory().overdue.remove(&attempt.id);
        let nodes = attempt.nodes;
        in_folder(attempt, move |folder| match folder.bar() {
            // The job has been deleted.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.and_then(|_| folder.remove_leftovers(nodes)),
        })
        .await
    }

    async fn admit(&self, program: &Program, resources: &Resources) -> Result<(), String> {
        program.image.as_deref().map(runtime::check_image).transpose()?;
        runtime::start_script(&program.env, &program.env_copies)?;
        if program.tasks == Tasks::OnePerGpu && self.surroundings(program.image.as_deref()).confined {
            return Err("MPI ranks cannot reach Slurm from a contained image; use one node, or a pool without \
                        `contain`"
                .to_owned());
        }
        let request = Request::new(&self.settings, program.tasks, resources)?;
        let known = self.memory().partitions.clone().filter(|_| !self.controller.is_down());
        let Some((_, partitions)) = known else { return Ok(()) };
        let partitions = partitions?;
        let refusals: Vec<String> = partitions.iter().filter_map(|one| one.check(&request).err()).collect();
        if refusals.len() == partitions.len() {
            return Err(refusals.join(". Also, "));
        }
        let opinion = tokio::time::timeout(ADMIT_PATIENCE, self.ask_opinion(&request, &partitions)).await;
        opinion.unwrap_or_else(|_| {
            self.controller.note_silence();
            Ok(())
        })
    }

    fn describe(&self, launch: &Launch) -> Result<Description, String> {
        self.script(launch).describe()
    }

    fn surroundings(&self, image: Option<&str>) -> Surroundings {
        let in_container = image.is_some() && self.settings.runtime == Runtime::Apptainer;
        Surroundings { confined: in_container && self.settings.contain, gpu_view: GpuView::Inherited }
    }

    fn poll_interval(&self) -> Duration {
        TICK
    }

    fn traits(&self) -> Traits {
        Traits::CLUSTER
    }
}

/// Runs a command where Slurm's own are run, and returns its output.
pub async fn run_beside_slurm(settings: &Settings, argv: &[&str]) -> Result<String, Unreachable> {
    Controller::new(settings).ask(argv).await
}

/// The server's proxy, certificate, package-index and cache settings. The rest of its session is another host's.
fn download_settings() -> Variables {
    let server = environment::of_server();
    let session = environment::for_process(&server, false, &[]);
    let mut settings = environment::for_process(&server, true, &[]);
    settings.retain(|name, _| !session.contains_key(name));
    settings
}

async fn in_folder<T: Send + 'static>(
    attempt: &AttemptRef,
    work: impl FnOnce(&Folder) -> io::Result<T> + Send + 'static,
) -> Result<T, Trouble> {
    on_disk(attempt, |attempt| work(&Folder(attempt.dir.clone()))).await
}

//! Searches: a parent job that holds nothing, and trials that are ordinary jobs.
//!
//! The parent goes through the usual lifecycle, with its loop (see [`conduct`]) in the place of an executor. Its
//! one "attempt" has no row, so no pool sees it.

mod conduct;
mod results;
mod step;

use std::sync::Arc;

use serde_json::Value;

use super::{Error, Result, Service};
use crate::{
    automl::{Next, PARAMS_FILE, SearchRequest, Spec},
    catalog::Submission,
    domain::{
        ids::JobId,
        job::{ActionTask, Job, Task, Work},
        lifecycle::{Desired, Input, State},
        resources::Resources,
        search::{Automl, Domain, Search, StoredTrial},
        spec_path,
        time::Timestamp,
        user::Caller,
    },
    store::Session,
};

/// A search as it stands.
#[derive(Clone, Debug)]
pub struct SearchReport {
    pub search: Search,
    /// In order of their numbers, like `jobs`.
    pub records: Vec<StoredTrial>,
    pub jobs: Vec<Job>,
}

impl SearchReport {
    /// `None` if the job is not a search.
    pub(super) async fn read(session: &mut Session, job: &Job) -> Result<Option<Self>> {
        let Some(search) = &job.search else { return Ok(None) };
        let (jobs, records) = session.trials(job.id).await?.into_iter().unzip();
        Ok(Some(Self { search: Search::clone(search), records, jobs }))
    }

    pub fn trials(&self) -> impl DoubleEndedIterator<Item = (&Job, &StoredTrial)> {
        self.jobs.iter().zip(&self.records)
    }

    pub fn best(&self) -> Option<(&Job, &StoredTrial)> {
        self.search.best(&self.records).map(|record| (&self.jobs[record.number], record))
    }
}

impl Service {
    /// The search that a job is to be, if its request or its model asks for one.
    pub(super) fn search_for(
        &self,
        caller: &Caller,
        (job, work): (&Job, &Work),
        request: Option<SearchRequest>,
        standing: Option<Automl>,
        parent: Option<&Job>,
    ) -> Result<Option<Search>> {
        let standing = standing.filter(|automl| automl.enabled && job.action.as_deref() == Some("train"));
        if request.is_none() && standing.is_none() {
            return Ok(None);
        }
        let spare_seed = rand::random::<u32>().into();
        let search = match &work.task {
            Task::Command(command) if command.files.contains_key(PARAMS_FILE) => {
                Err(format!("each trial gets its own {PARAMS_FILE}; take that name out of `files`"))
            }
            Task::Command(_) => request.unwrap_or_default().resolve(None, job.resources.clone(), spare_seed),
            Task::Action(task) => self.with_spec(task, |spec| {
                let request = match (request, standing) {
                    (None, Some(automl)) => automl.request(spec)?,
                    (request, _) => request.unwrap_or_default(),
                };
                let search = request.resolve(Some(spec), job.resources.clone(), spare_seed)?;
                check_values(caller, spec, &search, parent).map(|()| search)
            }),
        };
        search.map(Some).map_err(|why| Error::Invalid(format!("search: {why}")))
    }

    fn with_spec(
        &self,
        task: &ActionTask,
        resolve: impl FnOnce(&Spec) -> std::result::Result<Search, String>,
    ) -> std::result::Result<Search, String> {
        if task.target.is_some() {
            return Err("a dataset's action cannot be searched, since its trials would share one output".to_owned());
        }
        if task.spec_text.is_some() {
            return Err("values cannot be set in `spec_text`; give `spec`".to_owned());
        }
        let network = self.network_of_task(task)?;
        if !network.automl {
            return Err(format!("{} does not support AutoML", network.name));
        }
        let action = network.action(&task.action)?;
        resolve(&Spec { network: &network, action, values: &task.spec, metric: task.metric.as_deref() })
    }

    /// A trial runs again only as its search sees fit, except that a user may resume one that they paused.
    pub(super) async fn check_trial_may_resume(&self, job: &Job) -> Result<()> {
        let Some(place) = job.trial else { return Ok(()) };
        let search = self.store.read().job(place.search).await?;
        if job.status.state == State::Paused && search.is_some_and(|search| search.status.desired == Desired::Run) {
            return Ok(());
        }
        Err(Error::Conflict(format!("job {} is a trial; resume its search, job {}", job.id, place.search)))
    }
}

/// Each option and each end of each range must be a value that the caller could have put in the spec.
fn check_values(
    caller: &Caller,
    spec: &Spec,
    search: &Search,
    parent: Option<&Job>,
) -> std::result::Result<(), String> {
    for dimension in &search.searcher.space.dimensions {
        let (name, domain) = (&dimension.name, &dimension.domain);
        let values = match domain {
            Domain::Range { .. } => vec![domain.value(0.0), domain.value(1.0)],
            Domain::Options { options, .. } => options.clone(),
        };
        for value in values {
            let mut changed = spec.values.clone();
            spec_path::set(&mut changed, name, value.clone());
            let prepared = spec.action.prepare(&Submission {
                spec: &changed,
                spec_text: None,
                gpus: Some(search.resources.gpus),
                nodes: Some(search.resources.nodes),
                pool_has_gpus: true,
                trusted: caller.user.is_trusted(),
                classes: &[],
                parent_action: parent.and_then(|parent| parent.action.as_deref()),
            });
            let prepared = prepared.map_err(|why| format!("cannot try {value} for `{name}`: {why}"))?;
            let is_same = |kept: &Value| *kept == value || (kept.is_number() && kept.as_f64() == value.as_f64());
            if !spec_path::get(&prepared.spec, name).is_some_and(is_same) {
                return Err(format!("cannot try {value} for `{name}`: the server would not pass it on as it is"));
            }
        }
    }
    Ok(())
}

/// What the first trial will run, for checks and dry runs.
pub(super) fn first_work(search: &Search, work: &Work) -> Work {
    match search.searcher.next(&[]) {
        Next::Start { params, epochs } => Work { task: search.task_for(&work.task, &params, epochs), ..work.clone() },
        Next::Promote { .. } | Next::Wait | Next::Done => work.clone(),
    }
}

/// Turns a job that has passed its checks into the parent of trials like it.
pub(super) fn into_parent(job: Job, search: Search) -> Job {
    Job {
        resources: Resources { gpus: 0, nodes: 1, cpus: None, memory_mb: None, gpu_type: None, time_limit: None },
        status_files: job.status_files.iter().map(|name| format!("{}/{name}", results::BEST)).collect(),
        search: Some(Arc::new(search)),
        ..job
    }
}

/// A search's job as its trials have it; any other job as it is.
pub(super) fn as_launched(mut job: Job) -> Job {
    if let Some(search) = job.search.take() {
        job.resources = search.resources.clone();
        job.status_files =
            job.status_files.iter().filter_map(|name| Some(name.split_once('/')?.1.to_owned())).collect();
    }
    job
}

/// Passes a cancel or a pause on to the trials. The search must be locked.
pub(super) async fn stop_trials(session: &mut Session, search: JobId, input: &Input) -> Result<()> {
    for (job, _) in session.trials(search).await?.iter().filter(|(job, _)| !job.status.state.has_ended()) {
        steer_trial(session, job.id, input.clone()).await?;
    }
    Ok(())
}

/// Does nothing to a trial that is past being told this.
async fn steer_trial(session: &mut Session, id: JobId, input: Input) -> Result<()> {
    if let Some(mut job) = session.lock_job(id).await?
        && let Ok(Some(change)) = job.status.apply(input, Timestamp::now())
    {
        session.change_job(&mut job, change).await?;
    }
    Ok(())
}

/// The work whose results a later job gets from this one, which for a search is its best trial's.
pub(super) async fn work_for_children(session: &mut Session, job: &Job) -> Result<Option<Work>> {
    let report = SearchReport::read(session, job).await?;
    let best = report.as_ref().and_then(SearchReport::best);
    Ok(session.work(best.map_or(job.id, |(trial, _)| trial.id)).await?)
}

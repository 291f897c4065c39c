//! Searches: a parent job that holds nothing, and trials that are ordinary jobs.
//!
//! The parent goes through the usual lifecycle, with `workers::search` in the place of an executor. Its one
//! "attempt" has no row, so no pool sees it.

use std::sync::Arc;

use super::Result;
use crate::{
    automl::Next,
    domain::{
        job::{Job, Task, Work},
        resources::Resources,
        search::{Search, StoredTrial},
    },
    store::Session,
};

/// The folder of the best trial's files, as NVIDIA's notebooks name it.
pub const BEST: &str = "best_model";

/// A search as it stands.
#[derive(Clone, Debug)]
pub struct SearchReport {
    pub search: Search,
    /// In order of their numbers, like `jobs`.
    pub stored_trials: Vec<StoredTrial>,
    pub jobs: Vec<Job>,
}

impl SearchReport {
    /// `None` if the job is not a search.
    pub async fn read(session: &mut Session, job: &Job) -> Result<Option<Self>> {
        let Some(search) = &job.search else { return Ok(None) };
        let (jobs, stored_trials) = session.trials(job.id).await?.into_iter().unzip();
        Ok(Some(Self { search: Search::clone(search), stored_trials, jobs }))
    }

    pub fn trials(&self) -> impl DoubleEndedIterator<Item = (&Job, &StoredTrial)> {
        self.jobs.iter().zip(&self.stored_trials)
    }

    pub fn best(&self) -> Option<(&Job, &StoredTrial)> {
        self.search.best(&self.stored_trials).map(|stored| (&self.jobs[stored.number], stored))
    }
}

/// What the first trial will run, for checks and dry runs.
pub fn first_work(search: &Search, work: &Work) -> Work {
    match search.searcher.next(&[]) {
        Next::Start { params, epochs } => Work { task: search.task_for(&work.task, &params, epochs), ..work.clone() },
        Next::Promote { .. } | Next::UsedUp | Next::Wait | Next::Done => work.clone(),
    }
}

/// What is stored of a trial's work. A command's `files` stay with the search, and the store adds them on reading.
pub fn trial_work(search: &Search, work: &Work, stored: &StoredTrial) -> Work {
    let mut work = work.clone();
    if let Task::Command(command) = &mut work.task {
        command.files.clear();
    }
    Work { task: search.task_for(&work.task, &stored.trial.params, stored.epochs), ..work }
}

/// Turns a job that has passed its checks into the parent of trials like it.
pub fn into_parent(job: Job, search: Search) -> Job {
    Job {
        resources: Resources { gpus: 0, nodes: 1, cpus: None, memory_mb: None, gpu_type: None, time_limit: None },
        status_files: job.status_files.iter().map(|name| format!("{}/{name}", BEST)).collect(),
        search: Some(Arc::new(search)),
        ..job
    }
}

/// A search's job as its trials have it; any other job as it is.
pub fn as_launched(mut job: Job) -> Job {
    if let Some(search) = job.search.take() {
        job.resources = search.resources.clone();
        job.status_files =
            job.status_files.iter().filter_map(|name| Some(name.split_once('/')?.1.to_owned())).collect();
    }
    job
}

/// The work whose results a later job gets from this one, which for a search is its best trial's.
pub async fn work_for_children(session: &mut Session, job: &Job) -> Result<Option<Work>> {
    let report = SearchReport::read(session, job).await?;
    let best = report.as_ref().and_then(SearchReport::best);
    Ok(session.work(best.map_or(job.id, |(trial, _)| trial.id)).await?)
}

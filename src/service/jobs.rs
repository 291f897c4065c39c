//! Reading jobs, and what a user may do to one that exists.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::sync::broadcast::error::RecvError;

use super::{Error, JobRequest, Result, Service, TaskRequest, launch::without_secrets, scope, search};
use crate::{
    domain::{
        filter::JobFilter,
        ids::JobId,
        job::{Event, Job, Subject, Task, TrialPlace, Work},
        lifecycle::{Delivery, Input},
        spec_path,
        time::Timestamp,
        user::Caller,
    },
    store::Session,
};

/// Covers a notification that was lost between replicas.
const RECHECK: Duration = Duration::from_secs(10);

fn visible(caller: &Caller, id: JobId, job: Option<Job>) -> Result<Job> {
    job.filter(|job| caller.user.acts_for(job.owner)).ok_or_else(|| Error::missing("job", id))
}

impl Service {
    pub async fn job(&self, caller: &Caller, id: JobId) -> Result<Job> {
        visible(caller, id, self.store.read().job(id).await?)
    }

    /// Newest first.
    pub async fn jobs(&self, caller: &Caller, filter: JobFilter) -> Result<Vec<Job>> {
        if filter.owner.is_some_and(|owner| !caller.user.acts_for(owner)) {
            return Ok(Vec::new());
        }
        let filter = JobFilter { owner: filter.owner.or(scope(caller)), ..filter };
        Ok(self.store.read().jobs(&filter).await?)
    }

    /// With its secrets hidden from all but its owner.
    pub async fn work(&self, caller: &Caller, job: &Job) -> Result<Work> {
        let work = self.stored_work(job.id).await?;
        Ok(if caller.user.id == job.owner { work } else { without_secrets(&work) })
    }

    /// Empty for a command.
    pub async fn spec(&self, job: &Job) -> Result<Arc<Value>> {
        self.store.read().spec(job.id).await?.ok_or_else(|| Error::missing("job", job.id))
    }

    pub(super) async fn stored_work(&self, id: JobId) -> Result<Work> {
        self.store.read().work(id).await?.ok_or_else(|| Error::missing("job", id))
    }

    pub async fn events(&self, caller: &Caller, id: JobId) -> Result<Vec<Event>> {
        self.job(caller, id).await?;
        Ok(self.store.read().events(id).await?)
    }

    /// The job as soon as it has ended, or as it is when the patience runs out.
    pub async fn await_job(&self, caller: &Caller, id: JobId, patience: Duration) -> Result<Job> {
        let job = self.job(caller, id).await?;
        if job.status.state.has_ended() || patience.is_zero() {
            return Ok(job);
        }
        self.shutdown.run_until_cancelled(tokio::time::timeout(patience, self.job_ends(id))).await;
        self.job(caller, id).await
    }

    /// Returns once the job has ended or is gone. Outlasts a database that is down.
    pub(super) async fn job_ends(&self, id: JobId) {
        let mut changes = self.store.changes().jobs();
        loop {
            if self.store.read().job(id).await.is_ok_and(|job| job.is_none_or(|job| job.status.state.has_ended())) {
                return;
            }
            let changed = async {
                while match changes.recv().await {
                    Ok(changed) => changed != id,
                    Err(RecvError::Lagged(_) | RecvError::Closed) => false,
                } {}
            };
            let _ = tokio::time::timeout(RECHECK, changed).await;
        }
    }

    /// Answers at once; a job that was running is `stopping` until its processes are gone.
    pub async fn cancel_job(&self, caller: &Caller, id: JobId) -> Result<Job> {
        self.steer(self.store.write().await?, caller, id, Input::Cancel).await
    }

    pub async fn pause_job(&self, caller: &Caller, id: JobId) -> Result<Job> {
        self.steer(self.store.write().await?, caller, id, Input::Pause).await
    }

    /// Queues a paused or ended job for another attempt on the same results, with `spec` merged over its own.
    /// If only its delivery failed and no `spec` is given, only that is done again.
    pub async fn resume_job(self: &Arc<Self>, caller: &Caller, id: JobId, spec: Option<Value>) -> Result<Job> {
        let job = search::as_launched(self.job(caller, id).await?);
        job.status.apply(Input::Resume, Timestamp::now()).map_err(Error::Conflict)?;
        if job.status.delivery == Some(Delivery::Failed) && spec.is_none() && !job.status.expired {
            return self.steer(self.store.write().await?, caller, id, Input::Redeliver).await;
        }
        self.check_trial_may_resume(&job).await?;
        let pool = self.pool_for(Some(&job.pool))?;
        let mut work = self.stored_work(id).await?;
        if let Some(spec) = spec {
            let Task::Action(task) = &mut work.task else {
                return Err(Error::Invalid("`spec`: a command has no spec".to_owned()));
            };
            let parent = match job.parent {
                Some(parent) => self.store.read().job(parent).await?,
                None => None,
            };
            spec_path::merge(&mut task.spec, &spec);
            // A checkpoint belongs to the shape that wrote it.
            let (gpus, nodes) = (Some(job.resources.gpus), Some(job.resources.nodes));
            self.prepare(caller, pool, task, gpus, nodes, parent.as_ref()).await?;
        }
        // What was public at submission may not be now.
        for dataset in work.task.datasets() {
            self.dataset(caller, dataset).await?;
        }
        if let Task::Action(task) = &work.task {
            self.check_weights(caller, task).await?;
        }
        self.admit(caller, pool, &job, &work, &[]).await?;

        let mut session = self.store.write().await?;
        self.room_in_queue(&mut session, job.owner).await?.check()?;
        session.lock_job(id).await?;
        for dataset in work.task.datasets() {
            session.lock_dataset(dataset).await?.ok_or_else(|| Error::missing("dataset", dataset))?;
        }
        session.replace_work(id, &work).await?;
        self.steer(session, caller, id, Input::Resume).await
    }

    async fn steer(&self, mut session: Session, caller: &Caller, id: JobId, input: Input) -> Result<Job> {
        let mut job = visible(caller, id, session.lock_job(id).await?)?;
        if let Some(change) = job.status.apply(input.clone(), Timestamp::now()).map_err(Error::Conflict)? {
            session.change_job(&mut job, change).await?;
            if job.search.is_some() && matches!(input, Input::Cancel | Input::Pause) {
                search::stop_trials(&mut session, id, &input).await?;
            }
            session.commit().await?;
        }
        Ok(job)
    }

    pub async fn describe_job(
        &self,
        caller: &Caller,
        id: JobId,
        name: Option<String>,
        description: Option<String>,
    ) -> Result<Job> {
        let mut session = self.store.write().await?;
        let job = visible(caller, id, session.lock_job(id).await?)?;
        let job = Job { name: name.unwrap_or(job.name), description: description.unwrap_or(job.description), ..job };
        crate::domain::about::check_name("name", &job.name).map_err(Error::Invalid)?;
        session.describe_job(&job).await?;
        session.commit().await?;
        Ok(job)
    }

    /// A request that would run the same work again as a new job.
    pub async fn request_like(&self, caller: &Caller, job: &Job) -> Result<JobRequest> {
        let Work { task, env, stop_grace } = self.stored_work(job.id).await?;
        let task = match (task, job.subject) {
            (Task::Action(task), Some(subject)) => {
                let spec = task.spec_text.is_none().then_some(task.spec);
                TaskRequest::Action { subject, action: task.action, spec, spec_text: task.spec_text }
            }
            (Task::Action(_), None) => return Err(Error::missing("model or dataset of job", job.id)),
            // The copy would be the caller's, and with it the owner's secrets and the caller's rights.
            (Task::Command(_), _) if caller.user.id != job.owner => {
                return Err(Error::Forbidden("only its owner may retry a command; resume it instead".to_owned()));
            }
            (Task::Command(command), _) => TaskRequest::Command(command),
        };
        let resources = search::as_launched(job.clone()).resources;
        Ok(JobRequest {
            name: Some(job.name.clone()),
            description: job.description.clone(),
            env,
            gpus: Some(resources.gpus),
            nodes: Some(resources.nodes),
            cpus: resources.cpus,
            memory_mb: resources.memory_mb,
            gpu_type: resources.gpu_type,
            pool: Some(job.pool.clone()),
            time_limit: resources.time_limit,
            stop_grace: Some(stop_grace),
            retries: Some(job.retries),
            after: job.parent,
            search: job.search.as_deref().map(Into::into),
            ..task.into()
        })
    }

    /// Deletes its results and its log.
    pub async fn delete_job(self: &Arc<Self>, caller: &Caller, id: JobId) -> Result<Job> {
        let mut session = self.store.write().await?;
        let job = visible(caller, id, session.lock_job(id).await?)?;
        if let Some(TrialPlace { search, .. }) = job.trial {
            return Err(Error::Conflict(format!("job {id} is a trial; delete its search, job {search}")));
        }
        let mut folders = Vec::new();
        if job.search.is_some() && job.status.state.is_at_rest() {
            folders =
                self.delete_matching(&mut session, JobFilter { search: Some(id), ..JobFilter::default() }).await?;
        }
        folders.extend(self.delete_locked_job(&mut session, &job).await?);
        self.commit_deletion(session, folders).await?;
        Ok(job)
    }

    /// Gives the folders to remove. The subject must be locked.
    pub(super) async fn delete_jobs_of(&self, session: &mut Session, subject: Subject) -> Result<Vec<PathBuf>> {
        self.delete_matching(session, JobFilter { subject: Some(subject), ..JobFilter::default() }).await
    }

    async fn delete_matching(&self, session: &mut Session, filter: JobFilter) -> Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        // Newest first, which is children before their parents.
        for listed in session.jobs(&filter).await? {
            if let Some(job) = session.lock_job(listed.id).await? {
                folders.extend(self.delete_locked_job(session, &job).await?);
            }
        }
        Ok(folders)
    }

    async fn delete_locked_job(&self, session: &mut Session, job: &Job) -> Result<Vec<PathBuf>> {
        if !job.status.state.is_at_rest() {
            return Err(Error::Conflict(format!("job {} is {}; cancel it first", job.id, job.status.state.name())));
        }
        if let Some(child) = session.unended_child(job.id).await? {
            return Err(Error::Conflict(format!("job {child} needs the results of job {}; cancel it first", job.id)));
        }
        session.delete_job(job.id).await?;
        Ok(vec![self.layout.results(job), self.layout.job_folder(job.id)])
    }
}

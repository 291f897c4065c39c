//! Every write that a pool's scheduler makes, each under its fence.

use std::sync::Arc;

use crate::{
    domain::{
        failure::{Failure, Finding},
        ids::{AttemptId, JobId},
        job::{Attempt, Job},
        lifecycle::{Input, Outcome, Sighting, State},
        resources::Device,
        time::Timestamp,
    },
    executor::Ending,
    service::{Pool, Result, Service, deliver_first},
    store::{Drain, Fence, PoolReport, Session},
};

pub struct Recorder<'a> {
    pub service: &'a Arc<Service>,
    pub pool: &'a Pool,
    pub fence: Fence,
}

/// The job as changed, or `None` if a user got there first.
async fn apply(session: &mut Session, job: JobId, input: Input) -> Result<Option<Job>> {
    let Some(mut job) = session.lock_job(job).await? else { return Ok(None) };
    let Ok(Some(change)) = job.status.apply(input, Timestamp::now()) else { return Ok(None) };
    let change = deliver_first(session, &job, change).await?;
    session.change_job(&mut job, change).await?;
    Ok(Some(job))
}

impl Recorder<'_> {
    async fn write(&self) -> Result<Session> {
        Ok(self.service.store.write_fenced(&self.fence).await?)
    }

    pub async fn report(&self, report: &PoolReport) -> Result<()> {
        let mut session = self.write().await?;
        session.save_pool_report(&self.pool.name, report).await?;
        Ok(session.commit().await?)
    }

    /// Creates an attempt for each job that still wants one.
    pub async fn dispatched(&self, starts: Vec<(JobId, Vec<Device>)>, placed: bool) -> Result<Vec<(Job, Attempt)>> {
        let mut planned = Vec::new();
        for (id, devices) in starts {
            let Some(job) = self.service.store.job(id).await? else { continue };
            let attempt = self.service.next_attempt(&job, devices).await?;
            planned.push((job, attempt));
        }
        if planned.is_empty() {
            return Ok(Vec::new());
        }
        let mut session = self.write().await?;
        let mut dispatched = Vec::new();
        for (seen, attempt) in planned {
            if !self.fits_quota(&mut session, &seen).await? {
                continue;
            }
            // A pause and a resume since then may have changed what it asks for.
            let unchanged =
                session.lock_job(attempt.job).await?.is_some_and(|job| job.status.updated_at == seen.status.updated_at);
            if !unchanged || session.job_awaits_upload(attempt.job).await? {
                continue;
            }
            let devices = attempt.devices.iter().map(|device| device.id.clone()).collect();
            let input = Input::Dispatch { attempt: attempt.id, devices, placed };
            if let Some(job) = apply(&mut session, attempt.job, input).await? {
                session.insert_attempt(&job, &attempt, &self.service.identity.host).await?;
                dispatched.push((job, attempt));
            }
        }
        session.commit().await?;
        Ok(dispatched)
    }

    /// Under the user's lock, because another pool may be spending the same quota at this moment.
    async fn fits_quota(&self, session: &mut Session, job: &Job) -> Result<bool> {
        let wanted = job.resources.total_gpus();
        if wanted == 0 {
            return Ok(true);
        }
        let own_limit = session.user(job.owner).await?.and_then(|user| user.max_gpus);
        let Some(limit) = own_limit.or(self.service.config.limits.max_gpus_per_user) else { return Ok(true) };
        session.lock_user(job.owner).await?;
        let in_use = session.gpus_in_use().await?.get(&job.owner).copied().unwrap_or(0);
        Ok(in_use.saturating_add(wanted) <= limit)
    }

    pub async fn abandoned(&self, job: JobId, finding: Finding) -> Result<()> {
        let failure = self.service.explain_unstarted(job, finding).await?;
        let mut session = self.write().await?;
        apply(&mut session, job, Input::Abandon(failure)).await?;
        Ok(session.commit().await?)
    }

    pub async fn halted(&self, attempt: &Attempt, failure: Failure) -> Result<()> {
        let mut session = self.write().await?;
        apply(&mut session, attempt.job, Input::Halt(attempt.id, failure)).await?;
        Ok(session.commit().await?)
    }

    pub async fn saw(&self, job: &Job, attempt: &Attempt, sighting: Sighting) -> Result<()> {
        let input = Input::Seen(attempt.id, sighting.clone());
        if !matches!(job.status.apply(input.clone(), Timestamp::now()), Ok(Some(_))) {
            return Ok(());
        }
        let mut session = self.write().await?;
        if apply(&mut session, job.id, input).await?.is_some()
            && let Sighting::Running(since) = sighting
        {
            self.started(&mut session, job, attempt, since).await?;
        }
        Ok(session.commit().await?)
    }

    async fn started(&self, session: &mut Session, job: &Job, attempt: &Attempt, at: Timestamp) -> Result<()> {
        if session.mark_attempt_started(attempt.id, at).await? {
            self.service.metrics.job_waited(&job.pool, at.since(job.status.queued_at));
        }
        Ok(())
    }

    pub async fn ended(&self, job: &Job, attempt: &Attempt, ending: Ending) -> Result<()> {
        let Ending { exit_code, started_at, ended_at, .. } = ending;
        let judgement = self.service.judge(job, attempt, ending).await?;
        let failure = judgement.failure;
        let outcome = Outcome { exit_code, failure: failure.clone(), retry: judgement.retry, started_at, ended_at };

        let mut session = self.write().await?;
        let Some(after) = apply(&mut session, job.id, Input::Seen(attempt.id, Sighting::Ended(outcome))).await? else {
            return Ok(());
        };
        if let Some(at) = started_at {
            self.started(&mut session, job, attempt, at).await?;
        }
        let state = if after.status.is_delivering() { State::Succeeded } else { after.status.state };
        let outcome = failure.as_ref().or(after.status.failure.as_ref()).map_or(state.name(), |failure| &failure.cause);
        session.end_attempt(attempt.id, ended_at, outcome).await?;
        if let Some(failure) = failure.as_ref().filter(|_| judgement.gpus_are_faulty) {
            for device in &attempt.devices {
                let reason = format!("job {} showed a hardware fault: {}", job.id, failure.evidence);
                session.drain(&job.pool, &Drain { device: Some(device.id.clone()), reason }).await?;
            }
        }
        session.commit().await?;
        tracing::info!(job = %job.id, attempt = attempt.number, outcome, "attempt ended");
        Ok(())
    }

    pub async fn cleaned(&self, attempts: &[AttemptId]) -> Result<()> {
        if attempts.is_empty() {
            return Ok(());
        }
        let mut session = self.write().await?;
        for id in attempts {
            session.mark_attempt_cleaned(*id).await?;
        }
        Ok(session.commit().await?)
    }
}

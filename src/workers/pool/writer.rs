//! Every write that a pool's scheduler makes, each under its fence.

use std::sync::Arc;

use crate::{
    domain::{
        failure::{Failure, Finding},
        ids::{AttemptId, JobId},
        job::{Attempt, Job},
        launch::Ending,
        lifecycle::{AttemptState, Input, Outcome, State},
        resources::Device,
        time::Timestamp,
    },
    engine::{Engine, Pool, Result, transition, verdict::Verdict},
    store::{Drain, Fence, Fenced, PoolReport},
};

#[derive(Clone)]
pub struct Writer {
    pub engine: Arc<Engine>,
    pub pool: Pool,
    pub fence: Fence,
}

/// What was seen of an attempt.
pub struct Update {
    job: Job,
    attempt: Attempt,
    seen: AttemptState,
    gpus_are_faulty: bool,
}

impl Update {
    /// `None` if the record says so already.
    pub fn of_life(job: Job, attempt: Attempt, seen: AttemptState) -> Option<Self> {
        let is_new = matches!(job.status.apply(Input::Seen(attempt.id, seen.clone()), Timestamp::now()), Ok(Some(_)));
        is_new.then_some(Self { job, attempt, seen, gpus_are_faulty: false })
    }

    pub fn of_end(job: Job, attempt: Attempt, ending: &Ending, verdict: Verdict) -> Self {
        let (&Ending { exit_code, started_at, ended_at, .. }, Verdict { failure, retry, gpus_are_faulty }) =
            (ending, verdict);
        let seen = AttemptState::Ended(Outcome { exit_code, failure, retry, started_at, ended_at });
        Self { job, attempt, seen, gpus_are_faulty }
    }
}

impl Writer {
    async fn write(&self) -> Result<Fenced> {
        Ok(self.engine.store.write_fenced(&self.fence).await?)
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
            let Some(job) = self.engine.store.read().job(id).await? else { continue };
            let attempt = self.engine.next_attempt(&job, devices).await?;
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
            let locked = session.lock_job(attempt.job).await?;
            let Some(job) = locked.filter(|job| job.status.updated_at == seen.status.updated_at) else { continue };
            if session.job_awaits_upload(attempt.job).await? {
                continue;
            }
            let devices = attempt.devices.iter().map(|device| device.id.clone()).collect();
            let input = Input::Dispatch { attempt: attempt.id, devices, placed };
            if let Some(job) = transition::apply(&mut session, job.id, input).await?.changed() {
                session.insert_attempt(&job, &attempt, &self.engine.identity.host).await?;
                dispatched.push((job, attempt));
            }
        }
        session.commit().await?;
        Ok(dispatched)
    }

    /// Under the user's lock, because another pool may be spending the same quota at this moment.
    async fn fits_quota(&self, session: &mut Fenced, job: &Job) -> Result<bool> {
        let wanted = job.resources.total_gpus();
        if wanted == 0 {
            return Ok(true);
        }
        let own_limit = session.user(job.owner).await?.and_then(|user| user.max_gpus);
        let Some(limit) = own_limit.or(self.engine.config.limits.max_gpus_per_user) else { return Ok(true) };
        session.lock_user(job.owner).await?;
        let in_use = session.gpus_in_use().await?.get(&job.owner).copied().unwrap_or(0);
        Ok(in_use.saturating_add(wanted) <= limit)
    }

    pub async fn abandoned(&self, job: JobId, finding: Finding) -> Result<()> {
        let failure = self.engine.explain_unstarted(job, finding).await?;
        let mut session = self.write().await?;
        transition::apply(&mut session, job, Input::Abandon(failure)).await?;
        Ok(session.commit().await?)
    }

    pub async fn halted(&self, attempt: &Attempt, failure: Failure) -> Result<()> {
        let mut session = self.write().await?;
        transition::apply(&mut session, attempt.job, Input::Halt(attempt.id, failure)).await?;
        Ok(session.commit().await?)
    }

    /// In one transaction. Gives how many jobs it changed.
    pub async fn saw(&self, news: Vec<Update>) -> Result<usize> {
        if news.is_empty() {
            return Ok(0);
        }
        let mut session = self.write().await?;
        let (mut changed, mut ended) = (0, Vec::new());
        for news in &news {
            let Update { job, attempt, seen, .. } = news;
            let Some(after) =
                transition::apply(&mut session, job.id, Input::Seen(attempt.id, seen.clone())).await?.changed()
            else {
                continue;
            };
            changed += 1;
            match seen {
                AttemptState::Pending(_) | AttemptState::Preparing(_) => {}
                AttemptState::Running(since) => self.started(&mut session, job, attempt, *since).await?,
                AttemptState::Ended(outcome) => {
                    ended.push((attempt, self.ended(&mut session, news, outcome, &after).await?))
                }
            }
        }
        session.commit().await?;
        for (attempt, outcome) in ended {
            tracing::info!(job = %attempt.job, attempt = attempt.number, outcome, "attempt ended");
        }
        Ok(changed)
    }

    async fn started(&self, session: &mut Fenced, job: &Job, attempt: &Attempt, at: Timestamp) -> Result<()> {
        if session.mark_attempt_started(attempt.id, at).await? {
            self.engine.metrics.job_waited(&job.pool, at.since(job.status.queued_at));
        }
        Ok(())
    }

    /// Gives the cause of its failure, or the state that its job took.
    async fn ended(&self, session: &mut Fenced, news: &Update, outcome: &Outcome, after: &Job) -> Result<String> {
        let (Update { job, attempt, .. }, Outcome { failure, started_at, ended_at, .. }) = (news, outcome);
        if let Some(at) = started_at {
            self.started(session, job, attempt, *at).await?;
        }
        let state = if after.status.is_delivering() { State::Succeeded } else { after.status.state };
        let name = failure.as_ref().or(after.status.failure.as_ref()).map_or(state.name(), |failure| &failure.cause);
        session.end_attempt(attempt.id, *ended_at, name).await?;
        if let Some(failure) = failure.as_ref().filter(|_| news.gpus_are_faulty) {
            for device in &attempt.devices {
                let reason = format!("job {} showed a hardware fault: {}", job.id, failure.evidence);
                session.drain(&job.pool, &Drain { device: Some(device.id.clone()), reason }).await?;
            }
        }
        Ok(name.to_owned())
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

//! One pool's loop: look at what runs, record it, and start what can start.
//!
//! Intent is committed before it is acted on, and the loop remembers nothing that matters. So the first pass after
//! a crash or a takeover is the same as any other.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};

use super::{queue::Lot, record::Recorder};
use crate::{
    domain::{
        failure::Finding,
        ids::AttemptId,
        job::{Attempt, Job},
        lifecycle::{Desired, Sighting},
        time::Timestamp,
    },
    executor::{Capacity, Ending, Observation, StartError, Unreachable},
    service::{Error, Pool, Result, Service},
    storage::shortage,
    store::{Fence, OpenAttempt, PoolReport},
};

/// With nothing queued or running, only the pool's health can change.
const IDLE_TICK: Duration = Duration::from_secs(30);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(15);
const STARTS_AT_ONCE: usize = 4;
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(1);

pub struct Reconciler<'a> {
    service: &'a Arc<Service>,
    pool: &'a Pool,
    recorder: Recorder<'a>,
    /// As last stored.
    report: Option<PoolReport>,
    /// A cluster is not asked before this, unless there is news; however busy the queue is.
    next_look: Instant,
    failed_looks: u32,
    told_to_stop: HashSet<AttemptId>,
}

impl<'a> Reconciler<'a> {
    pub fn new(service: &'a Arc<Service>, pool: &'a Pool, fence: Fence) -> Self {
        let recorder = Recorder { service, pool, fence };
        let (next_look, told_to_stop) = (Instant::now(), HashSet::new());
        Self { service, pool, recorder, report: None, next_look, failed_looks: 0, told_to_stop }
    }

    pub async fn run(mut self) {
        let mut changes = self.service.store.changes().count();
        let mut last_error = None;
        loop {
            changes.mark_unchanged();
            let wake_at = match self.pass().await {
                Ok(busy) => {
                    last_error = None;
                    if busy { self.next_look } else { Instant::now() + IDLE_TICK }
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if last_error.as_ref() != Some(&error) {
                        tracing::warn!(pool = self.pool.name, error, "scheduling pass failed; retrying");
                    }
                    last_error = Some(error);
                    tokio::time::sleep(RETRY_AFTER_ERROR).await;
                    continue;
                }
            };
            tokio::select! {
                () = self.pool.wake.notified() => self.next_look = Instant::now(),
                _ = changes.changed() => {}
                () = sleep_until(wake_at) => {}
            }
        }
    }

    /// Whether anything is left to watch.
    async fn pass(&mut self) -> Result<bool> {
        let open = self.service.store.read().await?.open_attempts(&self.pool.name).await?;
        let stopping: HashSet<_> =
            open.iter().filter(|open| open.job.status.desired != Desired::Run).map(|open| open.attempt.id).collect();
        // Looking at this machine costs nothing.
        let on_host =
            matches!(self.report, Some(PoolReport { capacity: Some(Capacity::Host { .. }), problem: None, .. }));
        let look = on_host || Instant::now() >= self.next_look || !stopping.is_subset(&self.told_to_stop);
        let mut busy = !open.is_empty();
        if look {
            self.told_to_stop = stopping;
            let seen = self.look(open).await?;
            self.report(seen).await?;
        }
        busy |= self.dispatch().await?;
        if look && self.failed_looks == 0 {
            busy |= self.clean().await?;
        }
        Ok(busy || !look || self.failed_looks > 0)
    }

    async fn look(&mut self, open: Vec<OpenAttempt>) -> Result<std::result::Result<Capacity, Unreachable>> {
        let executor = &self.pool.executor;
        let attempts: Vec<_> = open.iter().map(|open| self.service.layout.attempt_ref(&open.attempt)).collect();
        let observed = async {
            for attempt in attempts.iter().filter(|attempt| self.told_to_stop.contains(&attempt.id)) {
                self.service.layout.create_attempt(attempt).map_err(|error| Unreachable(error.to_string()))?;
                executor.stop(attempt).await?;
            }
            if attempts.is_empty() { Ok(Vec::new()) } else { executor.observe(&attempts).await }
        };
        let observations = match observed.await {
            Ok(observations) => observations,
            Err(unreachable) => return Ok(Err(unreachable)),
        };
        let mut unstarted = Vec::new();
        for (OpenAttempt { attempt, job, started_at }, observation) in open.into_iter().zip(observations) {
            match observation {
                // Its claim is gone, so nothing else would keep it from running twice.
                Observation::NotStarted if started_at.is_some() => {
                    self.recorder.ended(&job, &attempt, Ending::records_deleted()).await?
                }
                Observation::NotStarted if job.status.desired == Desired::Run => unstarted.push((job, attempt)),
                Observation::NotStarted => {}
                Observation::Pending(reason) => self.recorder.saw(&job, &attempt, Sighting::Pending(reason)).await?,
                Observation::Preparing(step) => self.recorder.saw(&job, &attempt, Sighting::Preparing(step)).await?,
                Observation::Running { since } => {
                    self.recorder.saw(&job, &attempt, Sighting::Running(since)).await?;
                    if let Some(failure) = self.service.log_overrun(&attempt) {
                        self.recorder.halted(&attempt, failure).await?;
                    }
                }
                Observation::Ended(ending) => self.recorder.ended(&job, &attempt, ending).await?,
            }
        }
        Ok(match self.start(unstarted).await? {
            Some(unreachable) => Err(unreachable),
            // The queue waits, since every job that was started now would fail.
            None if shortage::is_full(self.service.layout.root()) => Err(Unreachable(
                "the server's data folder is full; delete jobs or datasets, or free some space".to_owned(),
            )),
            None => executor.capacity().await,
        })
    }

    async fn report(&mut self, seen: std::result::Result<Capacity, Unreachable>) -> Result<()> {
        self.failed_looks = if seen.is_ok() { 0 } else { self.failed_looks + 1 };
        let interval = self.pool.executor.poll_interval();
        let backed_off = interval.saturating_mul(1 << self.failed_looks.min(8)).min(LONGEST_BACK_OFF);
        self.next_look = Instant::now() + backed_off.max(interval);

        let stored = match self.report.clone() {
            Some(report) => report,
            None => self.service.store.read().await?.pool_report(&self.pool.name).await?,
        };
        let (capacity, problem) = match seen {
            Ok(capacity) => (Some(capacity), None),
            Err(Unreachable(problem)) => (stored.capacity.clone(), Some(problem)),
        };
        let report = PoolReport { host: self.service.identity.host.clone(), capacity, problem };
        if report != stored {
            if let Some(problem) = &report.problem {
                tracing::warn!(pool = self.pool.name, problem, "pool is unreachable");
            }
            self.recorder.report(&report).await?;
        }
        self.report = Some(report);
        Ok(())
    }

    /// Whether anything was queued.
    async fn dispatch(&mut self) -> Result<bool> {
        let reading = self.service.read_queue(self.pool).await?;
        let any_queued = !reading.lots.is_empty();
        let mut starts = Vec::new();
        for (job, lot) in &reading.lots {
            match lot {
                Lot::Start(devices) => starts.push((*job, devices.clone())),
                Lot::Abandon(finding) => self.recorder.abandoned(*job, finding.clone()).await?,
                Lot::Wait { .. } => {}
            }
        }
        let placed = matches!(self.report, Some(PoolReport { capacity: Some(Capacity::Host { .. }), .. }));
        let dispatched = self.recorder.dispatched(starts, placed).await?;
        if let Some(unreachable) = self.start(dispatched).await? {
            self.report(Err(unreachable)).await?;
        }
        Ok(any_queued)
    }

    /// Gives up once the backend cannot be reached; a later look finds the rest not started.
    async fn start(&self, attempts: Vec<(Job, Attempt)>) -> Result<Option<Unreachable>> {
        for batch in attempts.chunks(STARTS_AT_ONCE) {
            let mut starts = Vec::new();
            for (job, attempt) in batch {
                starts.push(self.start_one(job, attempt));
            }
            for outcome in join_all(starts).await {
                if let Some(unreachable) = outcome? {
                    return Ok(Some(unreachable));
                }
            }
        }
        Ok(None)
    }

    async fn start_one(&self, job: &Job, attempt: &Attempt) -> Result<Option<Unreachable>> {
        let prepared = self.service.prepare_launch(self.pool, job, attempt).await;
        // A server that stalled may just have made a deleted job's folders anew, without the claim that was in them.
        self.service.store.check_fence(&self.recorder.fence).await?;
        let finding = match prepared {
            Ok(Ok(launch)) => match self.pool.executor.start(&launch).await {
                Ok(()) => return Ok(None),
                Err(StartError::Unreachable(unreachable)) => return Ok(Some(unreachable)),
                Err(StartError::Rejected(finding)) => finding,
            },
            Ok(Err(finding)) => finding,
            Err(error @ Error::Unavailable(_)) => return Err(error),
            // One job's trouble must not stop the pool.
            Err(error) => Finding::new("launch-rejected", format!("{error:#}")),
        };
        let ending = Ending { exit_code: None, finding: Some(finding), started_at: None, ended_at: Timestamp::now() };
        self.recorder.ended(job, attempt, ending).await.map(|()| None)
    }

    /// Whether any is left for later.
    async fn clean(&self) -> Result<bool> {
        let attempts = self.service.store.read().await?.attempts_to_clean(&self.pool.name).await?;
        let mut cleaned = Vec::new();
        for attempt in &attempts {
            match self.pool.executor.cleanup(&self.service.layout.attempt_ref(attempt)).await {
                Ok(()) => cleaned.push(attempt.id),
                Err(error) => tracing::warn!(job = %attempt.job, %error, "cannot clean up yet"),
            }
        }
        self.recorder.cleaned(&cleaned).await?;
        Ok(cleaned.len() < attempts.len())
    }
}

//! One pool's loop: look at what runs, record it, and start what can start.
//!
//! Intent is committed before it is acted on, and the loop remembers nothing that matters. So the first pass after
//! a crash or a takeover is the same as any other.

use std::{
    collections::{HashMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    starts::{Started, Starts},
    writer::{Update, Writer},
};
use crate::{
    config::Backend,
    domain::{
        ids::AttemptId,
        job::{Attempt, Job},
        launch::Ending,
        lifecycle::{AttemptState, Desired},
        resources::Capacity,
    },
    engine::{Engine, Pool, Result, verdict::Verdict},
    executor::{Observation, Unreachable},
    queue::NextStep,
    store::{Fence, OpenAttempt, PoolReport},
    sys::shortage,
};

/// With nothing queued or running, only the pool's health can change.
const IDLE_TICK: Duration = Duration::from_secs(30);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(15);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(1);
/// After a pass that found nothing to do, so that a flood of submissions is not slowed by a pass for each.
const LONGEST_REST: Duration = Duration::from_millis(50);
/// After a start. A job that ends sooner is recorded once instead of twice.
const FIRST_LOOK: Duration = Duration::from_millis(20);
/// A log that takes longer to read is left to it, and holds up no other job.
const JUDGING_PATIENCE: Duration = Duration::from_millis(500);
/// While jobs are being started, which matters more.
const CLEANING_INTERVAL: Duration = Duration::from_millis(250);

pub struct Reconciler<'a> {
    engine: &'a Arc<Engine>,
    pool: &'a Pool,
    writer: Writer,
    starts: Starts,
    /// As last stored.
    report: Option<PoolReport>,
    /// A cluster is not asked before this, unless there is news; however busy the queue is.
    next_look: Instant,
    failed_looks: u32,
    told_to_stop: HashSet<AttemptId>,
    judging: HashMap<AttemptId, AbortOnDropHandle<Result<Verdict>>>,
    /// The changes that the latest pass made and took into account itself.
    own_changes: usize,
    next_cleaning: Instant,
}

impl<'a> Reconciler<'a> {
    pub fn new(engine: &'a Arc<Engine>, pool: &'a Pool, fence: Fence) -> Self {
        Self {
            engine,
            pool,
            writer: Writer { engine: engine.clone(), pool: pool.clone(), fence },
            starts: Starts::default(),
            report: None,
            next_look: Instant::now(),
            failed_looks: 0,
            told_to_stop: HashSet::new(),
            judging: HashMap::new(),
            own_changes: 0,
            next_cleaning: Instant::now(),
        }
    }

    pub async fn run(mut self) {
        let mut changes = self.engine.store.changes().count();
        let (mut last_error, mut started) = (None, Ok(None));
        loop {
            let (began, seen) = (Instant::now(), *changes.borrow());
            let busy = match self.pass(std::mem::replace(&mut started, Ok(None))).await {
                Ok(busy) => busy,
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
            last_error = None;
            let seen = seen + self.own_changes as u64;
            let rested = (self.own_changes == 0).then(|| Instant::now() + LONGEST_REST.min(began.elapsed() * 8));
            let changed = async {
                let _ = changes.wait_for(|count| *count > seen).await;
                if let Some(rested) = rested.filter(|rested| *rested > Instant::now()) {
                    sleep_until(rested).await;
                }
            };
            started = self.wait(if busy { self.next_look } else { Instant::now() + IDLE_TICK }, changed).await;
        }
    }

    /// Until the next pass is due.
    async fn wait(&mut self, mut until: Instant, changed: impl Future<Output = ()>) -> Started {
        let mut changed = pin!(changed);
        loop {
            tokio::select! {
                () = self.pool.wake.notified() => {
                    self.next_look = Instant::now();
                    break;
                }
                () = &mut changed => break,
                () = sleep_until(until) => break,
                started = self.starts.next() => match started {
                    Ok(None) => until = until.min(Instant::now() + FIRST_LOOK),
                    trouble => return trouble,
                },
            }
        }
        Ok(None)
    }

    /// Whether anything is left to watch. `started` is how a start has ended since the last pass.
    async fn pass(&mut self, mut started: Started) -> Result<bool> {
        self.own_changes = 0;
        loop {
            if let Some(unreachable) = started? {
                // Trying again at once would spin.
                self.report(Err(unreachable)).await?;
                tokio::time::sleep(RETRY_AFTER_ERROR).await;
            }
            let Some(next) = self.starts.next().now_or_never() else { break };
            started = next;
        }
        let mut open = self.engine.store.read().open_attempts(&self.pool.name).await?;
        let mut busy = !open.is_empty();
        open.retain(|open| !self.starts.contains(open.attempt.id));
        let stopping: HashSet<_> =
            open.iter().filter(|open| open.job.status.desired != Desired::Run).map(|open| open.attempt.id).collect();
        // Looking at this machine costs nothing.
        let on_host =
            matches!(self.report, Some(PoolReport { capacity: Some(Capacity::Host { .. }), problem: None, .. }));
        let look = on_host || Instant::now() >= self.next_look || !stopping.is_subset(&self.told_to_stop);
        if look {
            self.told_to_stop = stopping;
            let seen = self.look(open).await?;
            self.report(seen).await?;
        }
        busy |= self.dispatch().await?;
        if on_host && self.own_changes > 0 && Instant::now() < self.next_cleaning {
            self.next_look = self.next_look.min(self.next_cleaning);
            return Ok(true);
        }
        if look && self.failed_looks == 0 {
            self.next_cleaning = Instant::now() + CLEANING_INTERVAL;
            busy |= self.clean().await?;
        }
        Ok(busy || !look || self.failed_looks > 0)
    }

    async fn look(&mut self, open: Vec<OpenAttempt>) -> Result<std::result::Result<Capacity, Unreachable>> {
        let executor = &self.pool.executor;
        let attempts: Vec<_> = open.iter().map(|open| self.engine.layout.attempt_ref(&open.attempt)).collect();
        let observed = async {
            for attempt in attempts.iter().filter(|attempt| self.told_to_stop.contains(&attempt.id)) {
                self.engine.layout.create_attempt(attempt).map_err(|error| Unreachable(error.to_string()))?;
                executor.stop(attempt).await?;
            }
            if attempts.is_empty() { Ok(Vec::new()) } else { executor.observe(&attempts).await }
        };
        let observations = match observed.await {
            Ok(observations) => observations,
            Err(unreachable) => return Ok(Err(unreachable)),
        };
        let (mut unstarted, mut news) = (Vec::new(), Vec::new());
        for (OpenAttempt { attempt, job, started_at }, observation) in open.into_iter().zip(observations) {
            news.extend(match observation {
                // Its claim is gone, so nothing else would keep it from running twice.
                Observation::NotStarted if started_at.is_some() => {
                    self.judge(job, attempt, Ending::records_deleted()).await?
                }
                Observation::NotStarted => {
                    unstarted.extend((job.status.desired == Desired::Run).then_some((job, attempt)));
                    None
                }
                Observation::Pending(reason) => Update::of_life(job, attempt, AttemptState::Pending(reason)),
                Observation::Preparing(step) => Update::of_life(job, attempt, AttemptState::Preparing(step)),
                Observation::Running { since } => {
                    // Not before its start is on record, which a job that is stopping would not get.
                    if let Some(failure) = started_at.and_then(|_| self.engine.log_overrun(&attempt)) {
                        self.writer.halted(&attempt, failure).await?;
                    }
                    Update::of_life(job, attempt, AttemptState::Running(since))
                }
                Observation::Ended(ending) => self.judge(job, attempt, ending).await?,
            });
        }
        self.own_changes += self.writer.saw(news).await?;
        Ok(match self.start(unstarted).await? {
            Some(unreachable) => Err(unreachable),
            // The queue waits, since every job that was started now would fail.
            None if shortage::is_full(self.engine.layout.root()) => Err(Unreachable(
                "the server's data folder is full; delete jobs or datasets, or free some space".to_owned(),
            )),
            None => executor.capacity().await,
        })
    }

    /// `None` while its log is still being read; a later look asks again.
    async fn judge(&mut self, job: Job, attempt: Attempt, ending: Ending) -> Result<Option<Update>> {
        let patience = if self.judging.contains_key(&attempt.id) { Duration::ZERO } else { JUDGING_PATIENCE };
        let task = self.judging.entry(attempt.id).or_insert_with(|| {
            let (engine, job, attempt, ending) = (self.engine.clone(), job.clone(), attempt.clone(), ending.clone());
            AbortOnDropHandle::new(tokio::spawn(async move { engine.judge(&job, &attempt, ending).await }))
        });
        let Ok(judged) = timeout(patience, task).await else { return Ok(None) };
        self.judging.remove(&attempt.id);
        Ok(Some(Update::of_end(job, attempt, &ending, judged.map_err(anyhow::Error::from)??)))
    }

    async fn report(&mut self, seen: std::result::Result<Capacity, Unreachable>) -> Result<()> {
        self.failed_looks = if seen.is_ok() { 0 } else { self.failed_looks + 1 };
        let interval = self.pool.executor.poll_interval();
        let backed_off = interval.saturating_mul(1 << self.failed_looks.min(8)).min(LONGEST_BACK_OFF);
        self.next_look = Instant::now() + backed_off.max(interval);

        let stored = match self.report.clone() {
            Some(report) => report,
            None => self.engine.store.read().pool_report(&self.pool.name).await?,
        };
        let (capacity, problem) = match seen {
            Ok(capacity) => (Some(capacity), None),
            Err(Unreachable(problem)) => (stored.capacity.clone(), Some(problem)),
        };
        let report = PoolReport { host: self.engine.identity.host.clone(), capacity, problem };
        if report != stored {
            if let Some(problem) = &report.problem {
                tracing::warn!(pool = self.pool.name, problem, "pool is unreachable");
            }
            self.writer.report(&report).await?;
        }
        self.report = Some(report);
        Ok(())
    }

    /// Whether anything was queued.
    async fn dispatch(&mut self) -> Result<bool> {
        let snapshot = self.engine.read_queue(self.pool).await?;
        let any_queued = !snapshot.steps.is_empty();
        let mut starts = Vec::new();
        for (job, step) in &snapshot.steps {
            match step {
                NextStep::Start(devices) => starts.push((*job, devices.clone())),
                NextStep::Abandon(finding) => self.writer.abandoned(*job, finding.clone()).await?,
                NextStep::Wait { .. } => {}
            }
        }
        let placed = matches!(self.report, Some(PoolReport { capacity: Some(Capacity::Host { .. }), .. }));
        let dispatched = self.writer.dispatched(starts, placed).await?;
        self.own_changes += dispatched.len();
        if let Some(unreachable) = self.start(dispatched).await? {
            self.report(Err(unreachable)).await?;
        }
        Ok(any_queued)
    }

    /// Gives up once the backend cannot be reached; a later look finds the rest not started.
    async fn start(&mut self, attempts: Vec<(Job, Attempt)>) -> Started {
        if matches!(self.pool.config.backend, Backend::Local(_)) {
            return self.starts.begin(&self.writer, attempts).await;
        }
        // One at a time, since a cluster queues them in the order of their arrival.
        for attempt in attempts {
            let begun = self.starts.begin(&self.writer, vec![attempt]).await?;
            if let Some(unreachable) = begun.or(self.starts.dwindle_to(0).await?) {
                return Ok(Some(unreachable));
            }
        }
        Ok(None)
    }

    /// Whether any is left for later.
    async fn clean(&self) -> Result<bool> {
        let attempts = self.engine.store.read().attempts_to_clean(&self.pool.name).await?;
        let mut cleaned = Vec::new();
        for attempt in &attempts {
            match self.pool.executor.cleanup(&self.engine.layout.attempt_ref(attempt)).await {
                Ok(()) => cleaned.push(attempt.id),
                Err(error) => tracing::warn!(job = %attempt.job, %error, "cannot clean up yet"),
            }
        }
        self.writer.cleaned(&cleaned).await?;
        Ok(cleaned.len() < attempts.len())
    }
}

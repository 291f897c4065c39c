//! The latest decision on a pool's queue, shared by its scheduler and by everyone who asks why a job waits.
//!
//! The queued jobs are kept in memory and only those that changed are read again, so a long queue costs the
//! database nothing. What is read here is only ever a proposal: dispatch checks each job again under its lock.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use tokio::sync::Mutex;

use super::decide::{self, NextStep};
use crate::{
    config::Config,
    domain::ids::JobId,
    store::{self, QueuedJob, Store},
};

/// Shares and reservations also change with the clock.
const DECISION_LIFE: Duration = Duration::from_millis(500);
/// Covers a change on another replica whose notification was lost.
const SHARED_JOBS_LIFE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct QueueReader(Mutex<Option<Latest>>);

struct Latest {
    /// The store's count of changes, before anything was read.
    changes: u64,
    /// Oldest first.
    jobs: Vec<QueuedJob>,
    loaded: Instant,
    decided: Instant,
    snapshot: Arc<QueueSnapshot>,
}

#[derive(Debug)]
pub struct QueueSnapshot {
    /// In the queue's order.
    pub steps: Vec<(JobId, NextStep)>,
    places: OnceLock<HashMap<JobId, usize>>,
}

impl QueueSnapshot {
    /// A job's position, from 1, and its next step.
    pub fn find(&self, job: JobId) -> Option<(usize, &NextStep)> {
        let places = self.places.get_or_init(|| self.steps.iter().map(|(job, _)| *job).zip(0..).collect());
        places.get(&job).map(|place| (place + 1, &self.steps[*place].1))
    }
}

impl QueueReader {
    /// Reflects every change that this server had heard of before the call. Callers that come together share the work.
    pub async fn read(&self, store: &Store, pool: &str, config: &Config) -> store::Result<Arc<QueueSnapshot>> {
        let wanted = *store.changes().count().borrow();
        let mut latest = self.0.lock().await;
        if let Some(latest) = latest.as_ref().filter(|it| it.changes >= wanted && it.decided.elapsed() < DECISION_LIFE)
        {
            return Ok(latest.snapshot.clone());
        }
        // Taken out, so that a caller that is dropped halfway leaves nothing half updated.
        let earlier = latest.take().filter(|it| !store.is_shared() || it.loaded.elapsed() < SHARED_JOBS_LIFE);
        let (changes, changed) = store.changes().since(earlier.as_ref().map_or(wanted, |it| it.changes));
        let decided = Instant::now();
        let mut session = store.read();
        let (mut jobs, loaded) = match earlier.zip(changed) {
            Some((Latest { mut jobs, loaded, .. }, mut changed)) => {
                changed.sort();
                changed.dedup();
                let fresh: HashMap<_, _> =
                    session.queued_among(pool, &changed).await?.into_iter().map(|job| (job.id, job)).collect();
                let outdated: HashSet<_> = changed.iter().chain(fresh.keys()).collect();
                jobs.retain(|job| !outdated.contains(&job.id));
                jobs.extend(fresh.into_values());
                (jobs, loaded)
            }
            None => (session.queue(pool).await?, decided),
        };
        jobs.sort_by_key(|job| (job.created_at, job.id));
        let steps = decide::decide(&mut session, pool, config, &jobs).await?;
        let snapshot = Arc::new(QueueSnapshot { steps, places: OnceLock::new() });
        *latest = Some(Latest { changes, jobs, loaded, decided, snapshot: snapshot.clone() });
        Ok(snapshot)
    }
}

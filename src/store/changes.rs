//! Tells this server's tasks that something was committed, here or on another replica.
//!
//! Only ever a hint to look again: whoever listens also has a timer.

use std::{sync::Arc, time::Duration};

use sqlx::{PgPool, postgres::PgListener};
use tokio::sync::{broadcast, watch};
use uuid::Uuid;

use crate::domain::ids::JobId;

pub(super) const CHANNEL: &str = "taod";

pub struct Changes {
    /// Marks this server's notifications, which it has already heard.
    origin: Uuid,
    count: watch::Sender<u64>,
    jobs: broadcast::Sender<JobId>,
}

impl Changes {
    pub(super) fn new() -> Self {
        Self { origin: Uuid::new_v4(), count: watch::Sender::new(0), jobs: broadcast::Sender::new(1024) }
    }

    /// Grows with each change that bears on a queue.
    pub fn count(&self) -> watch::Receiver<u64> {
        self.count.subscribe()
    }

    pub fn jobs(&self) -> broadcast::Receiver<JobId> {
        self.jobs.subscribe()
    }

    pub(super) fn announce(&self, job: Option<JobId>) {
        self.count.send_modify(|count| *count += 1);
        if let Some(job) = job {
            // An error means that nobody is waiting on a job.
            let _ = self.jobs.send(job);
        }
    }

    pub(super) fn payload(&self, job: Option<JobId>) -> String {
        format!("{} {}", self.origin, job.map(|id| id.to_string()).unwrap_or_default())
    }

    /// Relays the other replicas' changes, for ever.
    pub(super) async fn relay(self: Arc<Self>, pool: PgPool) {
        loop {
            if let Err(error) = self.relay_until_cut_off(&pool).await {
                tracing::debug!(%error, "not listening to the other replicas");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn relay_until_cut_off(&self, pool: &PgPool) -> sqlx::Result<()> {
        let mut listener = PgListener::connect_with(pool).await?;
        listener.listen(CHANNEL).await?;
        // Whatever happened while nobody was listening.
        self.announce(None);
        while let Some(notification) = listener.try_recv().await? {
            if let Some((origin, job)) = notification.payload().split_once(' ')
                && origin != self.origin.to_string()
            {
                self.announce(job.parse().ok());
            }
        }
        Ok(())
    }
}

//! The loop that carries out pulls and deliveries.
//!
//! Both are intents in the database, and the loop keeps one task going for each, so a restart or a takeover only
//! starts them again. One replica leads it, and its writes are fenced.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{task::JoinSet, time::sleep};

use super::{Result, Service};
use crate::{
    domain::ids::{JobId, UploadId, UserId},
    scheduler::lease,
    store::Fence,
};

/// Of pulls, and again of deliveries. By user, so that one user's slow server holds up nobody else.
const AT_ONCE_PER_USER: usize = 4;
/// Covers a wake-up that was lost.
const INTERVAL: Duration = Duration::from_secs(30);
/// A busy queue announces changes far more often than this loop need look.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Transfer {
    Pull(UploadId),
    /// With the number of the attempt.
    Delivery(JobId, u32),
}

/// An error is the database's. Whatever else goes wrong, the task records as the transfer's failure.
type Work = BoxFuture<'static, Result<()>>;

impl Service {
    pub async fn do_transfers(self: Arc<Self>) {
        lease::lead(&self, "transfers", None, |fence| self.lead_transfers(fence)).await;
    }

    async fn lead_transfers(self: &Arc<Self>, fence: Fence) {
        let mut changes = self.store.changes().count();
        let mut tasks = JoinSet::new();
        let mut underway: HashMap<Transfer, (UserId, tokio::task::AbortHandle)> = HashMap::new();
        let mut is_tidy = false;
        loop {
            changes.mark_unchanged();
            let wanted = match self.wanted_transfers(&fence).await {
                Ok(wanted) => wanted,
                Err(error) => {
                    tracing::debug!(%error, "cannot see which transfers are wanted");
                    sleep(RETRY_AFTER_ERROR).await;
                    continue;
                }
            };
            let still_wanted: HashSet<_> = wanted.iter().map(|(transfer, ..)| *transfer).collect();
            // A deleted dataset, a new source or a canceled job.
            underway.extract_if(|transfer, _| !still_wanted.contains(transfer)).for_each(|(_, (_, task))| task.abort());
            if !std::mem::replace(&mut is_tidy, true) {
                let pull = |transfer: &Transfer| if let Transfer::Pull(id) = transfer { Some(*id) } else { None };
                self.sweep_pulls(still_wanted.iter().filter_map(pull).collect()).await;
            }
            for (transfer, user, work) in wanted {
                let is_like = |other: &Transfer| std::mem::discriminant(other) == std::mem::discriminant(&transfer);
                let busy = underway.iter().filter(|(other, (owner, _))| *owner == user && is_like(other)).count();
                if busy < AT_ONCE_PER_USER && !underway.contains_key(&transfer) {
                    underway.insert(transfer, (user, tasks.spawn(carry_out(transfer, work))));
                }
            }
            sleep(SHORTEST_INTERVAL).await;
            tokio::select! {
                Some(ended) = tasks.join_next_with_id() => {
                    let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
                    underway.retain(|_, (_, task)| task.id() != id);
                    is_tidy = false;
                }
                _ = changes.changed() => {}
                () = sleep(INTERVAL) => is_tidy = false,
            }
        }
    }

    async fn wanted_transfers(self: &Arc<Self>, fence: &Fence) -> Result<Vec<(Transfer, UserId, Work)>> {
        let mut session = self.store.read();
        let mut wanted = Vec::new();
        for (dataset, pull) in session.datasets_to_pull().await? {
            let (transfer, owner) = (Transfer::Pull(pull.id), dataset.owner);
            wanted.push((transfer, owner, self.clone().pull(fence.clone(), dataset, pull).boxed()));
        }
        for job in session.jobs_to_deliver().await? {
            let (transfer, owner) = (Transfer::Delivery(job.id, job.status.attempts), job.owner);
            wanted.push((transfer, owner, self.clone().deliver(fence.clone(), job).boxed()));
        }
        Ok(wanted)
    }
}

async fn carry_out(transfer: Transfer, work: Work) {
    if let Err(error) = work.await {
        tracing::warn!(?transfer, error = format!("{error:#}"), "cannot record a transfer; will try it again");
        sleep(RETRY_AFTER_ERROR).await;
    }
}

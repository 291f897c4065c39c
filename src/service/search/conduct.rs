//! The loop that keeps every search moving, on the one server that holds its lease.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::broadcast::error::RecvError,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::step::Step;
use crate::{domain::ids::JobId, scheduler::lease, service::Service, store::Fence};

/// Covers a notification that was lost between replicas, and a step that failed.
const RECHECK: Duration = Duration::from_secs(5);
/// Changes come in bursts, and one look serves them all.
const GATHER: Duration = Duration::from_millis(20);

impl Service {
    pub async fn conduct_searches(self: Arc<Self>) {
        lease::lead(&self, "searches", None, |fence| self.clone().conduct_all(fence)).await;
    }

    /// Gives each search a task of its own, so that one that is copying a model holds up no other.
    async fn conduct_all(self: Arc<Self>, fence: Fence) {
        let mut changes = self.store.changes().count();
        let mut tasks: HashMap<JobId, AbortOnDropHandle<()>> = HashMap::new();
        loop {
            changes.mark_unchanged();
            match self.store.read().active_searches().await {
                Ok(active) => {
                    tasks.retain(|_, task| !task.is_finished());
                    for id in active {
                        let conduct = || tokio::spawn(self.clone().conduct(fence.clone(), id));
                        tasks.entry(id).or_insert_with(|| AbortOnDropHandle::new(conduct()));
                    }
                }
                Err(error) => tracing::debug!(%error, "cannot list the searches"),
            }
            sleep(GATHER).await;
            let _ = timeout(RECHECK, changes.changed()).await;
        }
    }

    async fn conduct(self: Arc<Self>, fence: Fence, id: JobId) {
        let mut changes = self.store.changes().jobs();
        loop {
            changes = changes.resubscribe();
            let awaited = match Step::take(&self, &fence, id).await {
                Ok(None) => return,
                Ok(Some(awaited)) if awaited.is_empty() => continue,
                Ok(Some(awaited)) => awaited,
                Err(error) => {
                    tracing::warn!(search = %id, error = format!("{error:#}"), "the search is held up; will try again");
                    vec![id]
                }
            };
            let news = async {
                while match changes.recv().await {
                    Ok(changed) => !awaited.contains(&changed),
                    Err(RecvError::Lagged(_) | RecvError::Closed) => false,
                } {}
            };
            let _ = timeout(RECHECK, news).await;
        }
    }
}

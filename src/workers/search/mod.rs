//! Keeps every search moving. Each has a task of its own, so that one that is copying a model holds up no other.

mod results;
mod step;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::{sync::broadcast::error::RecvError, time::timeout};

use self::step::Step;
use super::runner::{Intent, Intents};
use crate::{
    domain::ids::JobId,
    engine::{Engine, Result},
    store::Fence,
};

/// Covers a notification that was lost between replicas.
const RECHECK: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Searches {
    pub engine: Arc<Engine>,
    pub fence: Fence,
}

#[async_trait]
impl Intents for Searches {
    async fn wanted(&self) -> Result<Vec<Intent>> {
        let intent = |id: JobId| Intent { key: id.to_string(), owner: None, work: self.clone().run(id).boxed() };
        Ok(self.engine.store.read().active_searches().await?.into_iter().map(intent).collect())
    }
}

impl Searches {
    async fn run(self, id: JobId) -> Result<()> {
        let mut changes = self.engine.store.changes().jobs();
        loop {
            changes = changes.resubscribe();
            let awaited = match Step::take(&self.engine, &self.fence, id).await? {
                None => return Ok(()),
                Some(awaited) if awaited.is_empty() => continue,
                Some(awaited) => awaited,
            };
            let changed = async {
                while match changes.recv().await {
                    Ok(job) => !awaited.contains(&job),
                    Err(RecvError::Lagged(_) | RecvError::Closed) => false,
                } {}
            };
            let _ = timeout(RECHECK, changed).await;
        }
    }
}

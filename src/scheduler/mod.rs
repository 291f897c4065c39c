//! Decides what runs when, and keeps the record true to what is running.

pub mod lease;
mod reconcile;
mod record;
mod starts;

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::{config::Backend, service::Service};

/// Starts one loop for each pool; they end at shutdown.
pub fn spawn(service: &Arc<Service>, tasks: &mut JoinSet<()>) {
    for pool in service.pools.values() {
        let (service, pool) = (service.clone(), pool.clone());
        tasks.spawn(async move {
            let host_bound = matches!(pool.config.backend, Backend::Local(_)).then_some(pool.name.as_str());
            let reconcile = |fence| reconcile::Reconciler::new(&service, &pool, fence).run();
            lease::lead(&service, &format!("pool/{}", pool.name), host_bound, reconcile).await;
        });
    }
}

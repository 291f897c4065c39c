//! Runs a loop on exactly one of the servers that share a database.
//!
//! No clocks are compared. The holder keeps changing the lease's row, and a rival takes over once it has watched the
//! row stand still for `lease_seconds` by its own monotonic clock. Taking over too early would still be safe, since
//! every write of the loop is fenced.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::{
    service::Service,
    store::{self, Fence, LeaseRow, Session},
};

/// Runs `work` whenever this server holds the lease, until shutdown. `host_bound_pool` names a pool whose live
/// attempts only the host that started them can see.
pub async fn lead<F: Future<Output = ()>>(
    service: &Service,
    name: &str,
    host_bound_pool: Option<&str>,
    mut work: impl FnMut(Fence) -> F,
) {
    let term = Duration::from_secs(service.config.lease_seconds.into());
    let mut rival = Rival { service, name, host_bound_pool, term, watching: None, first_try: true };
    while let Some(fence) = service.shutdown.run_until_cancelled(rival.take_over()).await {
        tracing::debug!(lease = name, "leading");
        tokio::select! {
            () = work(fence.clone()) => {}
            () = renew_until_lost(service, &fence, term) => tracing::warn!(lease = name, "another server took over"),
            () = service.shutdown.cancelled() => {}
        }
        // Only a courtesy: an unreleased lease runs out.
        let _ = timeout(Duration::from_secs(2), release(service, &fence)).await;
    }
}

struct Rival<'a> {
    service: &'a Service,
    name: &'a str,
    host_bound_pool: Option<&'a str>,
    term: Duration,
    watching: Option<(LeaseRow, Instant)>,
    first_try: bool,
}

impl Rival<'_> {
    async fn take_over(&mut self) -> Fence {
        loop {
            match self.try_once().await {
                Ok(Some(fence)) => return fence,
                Ok(None) => {}
                // While the database is down the holder cannot renew either.
                Err(_) => self.watching = None,
            }
            sleep(self.term / 10).await;
        }
    }

    async fn try_once(&mut self) -> store::Result<Option<Fence>> {
        let Service { store, identity, .. } = self.service;
        let row = store.read().lease(self.name).await?;
        if self.watching.as_ref().is_none_or(|(seen, _)| *seen != row) {
            self.watching = Some((row.clone(), Instant::now()));
        }
        let expired = self.watching.as_ref().is_some_and(|(_, since)| since.elapsed() >= self.term);
        // This address is ours now, so whoever held the lease under it is gone.
        let own_before_restart = std::mem::take(&mut self.first_try) && row.holder == identity.server;
        if store.is_shared() && !(row.holder.is_empty() || expired || own_before_restart) {
            return Ok(None);
        }
        let mut session = store.write().await?;
        let fence = session.take_lease(self.name, &row, &identity.server).await?;
        if store.is_shared() && self.runs_on_another_host(&mut session).await? {
            return Ok(None);
        }
        session.commit().await?;
        Ok(fence)
    }

    async fn runs_on_another_host(&self, session: &mut Session) -> store::Result<bool> {
        let Some(pool) = self.host_bound_pool else { return Ok(false) };
        Ok(session.pool_report(pool).await?.host != self.service.identity.host
            && !session.open_attempts(pool).await?.is_empty())
    }
}

async fn renew_until_lost(service: &Service, fence: &Fence, term: Duration) {
    if !service.store.is_shared() {
        return std::future::pending().await;
    }
    loop {
        sleep(term / 4).await;
        let renewed = async { service.store.write_fenced(fence).await?.commit().await };
        if let Err(store::Error::Fenced(_)) = renewed.await {
            return;
        }
    }
}

async fn release(service: &Service, fence: &Fence) -> store::Result<()> {
    let mut session = service.store.write().await?;
    session.release_lease(fence).await?;
    session.commit().await
}

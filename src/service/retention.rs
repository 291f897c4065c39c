//! Removes the results of jobs that ended long ago, if the configuration asks for it. The job and its log stay.

use std::{fs, sync::Arc, time::Duration};

use super::{Result, Service};
use crate::{
    domain::{ids::JobId, lifecycle::Input, time::Timestamp},
    sys::files::if_present,
};

impl Service {
    pub(super) async fn expire_results(self: &Arc<Self>) -> Result<()> {
        let Some(days) = self.config.retention.results_days else { return Ok(()) };
        let cutoff = Timestamp::now() - Duration::try_from_secs_f64(days * 86_400.0).unwrap_or(Duration::MAX);
        let due = self.store.read().jobs_with_results_before(cutoff).await?;
        for id in due {
            self.expire(id, cutoff).await?;
        }
        Ok(())
    }

    async fn expire(self: &Arc<Self>, id: JobId, cutoff: Timestamp) -> Result<()> {
        let mut session = self.store.write().await?;
        let Some(mut job) = session.lock_job(id).await? else { return Ok(()) };
        let Ok(Some(change)) = job.status.apply(Input::Expire(cutoff), Timestamp::now()) else { return Ok(()) };
        if session.unended_child(id).await?.is_some() {
            return Ok(());
        }
        session.change_job(&mut job, change).await?;
        // Moved aside under the job's lock, so that a resume cannot have its new results removed.
        let results = self.layout.results(&job);
        let expired = results.with_extension(format!("expired-{}", job.status.attempts));
        if_present(fs::rename(&results, &expired))?;
        self.commit_deletion(session, vec![expired]).await
    }
}

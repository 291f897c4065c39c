//! What a job's program has reported.

use std::{fs::File, sync::Arc};

use super::{Engine, Result};
use crate::{
    catalog::Network,
    domain::job::{ActionTask, Job},
    progress::Progress,
    storage::Folder,
};

impl Engine {
    /// Blocks. Whatever a job did to its status file, the worst outcome is no progress.
    pub fn read_progress(&self, job: &Job) -> Option<Arc<Progress>> {
        self.progress.read(job.id, self.open_status_file(job)?, &job.status.status_offsets).ok()
    }

    pub fn open_status_file(&self, job: &Job) -> Option<File> {
        let results = Folder::open(&self.layout.results(job)).ok()?;
        job.status_files.iter().find_map(|name| results.open_file(name).ok())
    }

    /// The epoch of `job` that `task` takes for its best. Blocks.
    pub fn best_epoch(&self, job: &Job, task: &ActionTask, network: &Network) -> Option<u32> {
        task.checkpoint.best_epoch(&*self.read_progress(job)?, task.metric.as_deref(), network)
    }

    /// Keeps the summary of a job at rest for later lists. Without it they are only slower, so a failure can wait.
    pub async fn keep_summary(&self, job: &Job, summary: &Progress) {
        let saved: Result<()> = async {
            let mut session = self.store.write().await?;
            session.save_summary(job, summary).await?;
            Ok(session.commit().await?)
        }
        .await;
        match saved {
            Ok(()) => self.progress.forget(job.id),
            Err(error) => tracing::warn!(job = %job.id, %error, "cannot store the summary of the job's progress"),
        }
    }
}

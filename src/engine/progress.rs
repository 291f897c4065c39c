//! What a job's program has reported.

use std::{fs::File, io, sync::Arc};

use super::{Engine, Result};
use crate::{
    catalog::Network,
    domain::job::{ActionTask, Job},
    progress::{self, Files, Look, Progress},
    storage::Folder,
};

fn status_file(results: &Folder, job: &Job) -> Option<File> {
    job.status_files.iter().find_map(|name| results.open_file(name).ok())
}

impl Engine {
    /// Blocks. Whatever a job did to its files, the worst outcome is no progress.
    pub fn read_progress(&self, job: &Job) -> Option<Arc<Progress>> {
        self.look(job, if job.status.state.is_at_rest() { Look::Once(job.status.updated_at) } else { Look::Brief })
    }

    /// For a job whose program has ended, though its state may not yet say so. Blocks.
    pub fn read_final_progress(&self, job: &Job) -> Option<Arc<Progress>> {
        self.look(job, Look::Whole)
    }

    fn look(&self, job: &Job, look: Look) -> Option<Arc<Progress>> {
        let (results, notes) = (Folder::open(&self.layout.results(job)).ok()?, self.layout.event_origins(job.id));
        let files = Files {
            status: status_file(&results, job),
            resumes: &job.status.status_offsets,
            // A search's results hold its best trial's files.
            events: job.search.is_none().then_some((&results, notes.as_path())),
        };
        self.progress.read(job.id, files, look).ok()?
    }

    /// Notes that the event files which have appeared in the results are that attempt's, or were sent. Blocks.
    pub(super) fn note_event_files(&self, job: &Job, attempt: u32) -> io::Result<()> {
        let Ok(results) = Folder::open(&self.layout.results(job)) else { return Ok(()) };
        progress::note_origin(&results, &self.layout.event_origins(job.id), attempt)
    }

    pub fn open_status_file(&self, job: &Job) -> Option<File> {
        status_file(&Folder::open(&self.layout.results(job)).ok()?, job)
    }

    /// The epoch of `job` that `task` takes for its best. Blocks.
    pub fn best_epoch(&self, job: &Job, task: &ActionTask, network: &Network) -> Option<u32> {
        task.checkpoint.best_epoch(&*self.read_progress(job)?, task.metric.as_deref(), network)
    }

    /// Keeps the summaries of jobs at rest for later lists. Without them they are only slower, so a failure can wait.
    pub async fn keep_summaries(&self, summaries: &[(&Job, &Progress)]) {
        let saved: Result<()> = async {
            let mut session = self.store.write().await?;
            for (job, summary) in summaries {
                session.save_summary(job, summary).await?;
            }
            Ok(session.commit().await?)
        }
        .await;
        match saved {
            Ok(()) => summaries.iter().for_each(|(job, _)| self.progress.forget(job.id)),
            Err(error) => tracing::warn!(%error, "cannot store the summaries of jobs' progress"),
        }
    }
}

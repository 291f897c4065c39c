//! What a job's program has reported.

use std::{fs::File, sync::Arc};

use super::Engine;
use crate::{
    catalog::Network,
    domain::{job::Job, search::Goal},
    progress::Progress,
    storage::Folder,
};

impl Engine {
    /// Blocks. Whatever a job did to its status file, the worst outcome is no progress.
    pub fn read_progress(&self, job: &Job) -> Option<Arc<Progress>> {
        self.progress.read(job.id, self.open_status_file(job)?).ok()
    }

    pub fn open_status_file(&self, job: &Job) -> Option<File> {
        let results = Folder::open(&self.layout.results(job)).ok()?;
        job.status_files.iter().find_map(|name| results.open_file(name).ok())
    }

    /// By the given metric if the job reported it, or else by the network's main one. Blocks.
    pub fn best_epoch(&self, job: &Job, metric: Option<&str>, network: &Network) -> Option<u32> {
        let progress = self.read_progress(job)?;
        let main =
            network.metric.as_ref().map(|main| (main.name.as_str(), if main.minimise { Goal::Min } else { Goal::Max }));
        let mut candidates = metric.map(|name| (name, Goal::of(name))).into_iter().chain(main);
        candidates.find_map(|(name, goal)| progress.best_epoch(name, goal))?.try_into().ok()
    }
}

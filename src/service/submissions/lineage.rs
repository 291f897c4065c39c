//! What a new job takes from the jobs before it.

use crate::{
    catalog::is_training,
    domain::job::{Job, MAX_ANCESTORS, Task},
    engine::search::as_launched,
    service::{Result, Submissions},
};

impl Submissions<'_> {
    /// Of the nearest training at or above `parent`. False if there is none.
    pub(super) async fn trained_on_cpu(&self, parent: Option<&Job>) -> Result<bool> {
        let mut ancestor = parent.cloned();
        for _ in 0..MAX_ANCESTORS {
            let Some(job) = ancestor else { break };
            if job.action.as_deref().is_some_and(is_training) {
                // A parent that is submitted together with this job is not stored yet.
                let task = self.engine.store.read().work(job.id).await?.map(|work| work.task);
                let chose_cpu = matches!(task, Some(Task::Action(task)) if task.spec["device"] == "cpu");
                return Ok(chose_cpu || as_launched(job).resources.gpus == 0);
            }
            ancestor = match job.parent {
                Some(id) => self.engine.store.read().job(id).await?,
                None => None,
            };
        }
        Ok(false)
    }
}

//! A spec that was saved from another job's results still holds the paths that the server wrote for that job.

use std::path::Path;

use crate::{
    domain::{
        job::{Job, Task, Work},
        launch::Launch,
        spec_path,
    },
    service::{Error, Result, Submissions},
};

impl Submissions<'_> {
    /// Refuses a spec that would have the job read another job's data in place of its own, or write over its results.
    /// Such a path cannot be told from one that the user chose, so it is not silently replaced.
    pub(super) fn check_no_foreign_paths(&self, job: &Job, work: &Work, launch: &Launch) -> Result<()> {
        let Task::Action(task) = &work.task else { return Ok(()) };
        let (root, datasets) = (self.engine.layout.root(), work.task.datasets());
        let is_foreign = |text: &str| {
            let path = Path::new(text);
            path.starts_with(root)
                && !path.starts_with(&launch.results_dir)
                && !launch.mounts.iter().any(|mount| path.starts_with(&mount.path))
                && !datasets.iter().any(|id| text.contains(&id.to_string()))
        };
        let network = self.engine.network_of_task(task).map_err(Error::Invalid)?;
        let mut keys = network.action(&task.action).map_err(Error::Invalid)?.path_keys(job.parent.is_some());
        keys.retain(|key, _| spec_path::get(&task.spec, key).is_some_and(|own| spec_path::any_text(own, &is_foreign)));
        if !keys.values().any(|is_the_jobs_own| *is_the_jobs_own) {
            return Ok(());
        }
        let keys: Vec<_> = keys.keys().map(|key| format!("`{key}`")).collect();
        Err(Error::Invalid(format!(
            "the spec holds the paths of another job's data or results, as a saved spec file does; take out {}, and \
             the server fills in this job's own",
            keys.join(", ")
        )))
    }
}

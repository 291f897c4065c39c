//! The classes of a job's data, for the networks that have settings for each.

use std::{collections::HashSet, sync::Arc};

use super::{Engine, Result};
use crate::{
    catalog,
    domain::{
        dataset::Dataset,
        ids::JobId,
        job::{Task, Work},
    },
};

impl Engine {
    /// In the datasets' own order, each once.
    pub async fn classes(self: &Arc<Self>, datasets: Vec<Dataset>) -> Result<Vec<String>> {
        let classes = self.blocking(move |engine| {
            let mut seen = HashSet::new();
            let readable = datasets.iter().filter(|set| engine.check_in_place(set).is_ok());
            let named = readable.flat_map(|set| catalog::layout::classes(&engine.layout.dataset(set)));
            Ok(named.filter(|class| seen.insert(class.clone())).collect())
        });
        classes.await
    }

    /// Gives a job that was submitted while its data was arriving the spec that it would get now. That is stored, so
    /// that its later attempts and its children have the same classes.
    pub(super) async fn fit_to_arrived_data(self: &Arc<Self>, job: JobId, work: &mut Work) -> Result<()> {
        let Task::Action(task) = &mut work.task else { return Ok(()) };
        let Some(early) = task.early_classes.take() else { return Ok(()) };
        let mut datasets = Vec::new();
        for id in early.datasets {
            datasets.extend(self.store.read().dataset(id).await?);
        }
        let classes = self.classes(datasets).await?;
        // The launch itself says so if the catalogue no longer has the action.
        if let Ok(network) = self.network_of_task(task)
            && let Ok(action) = network.action(&task.action)
        {
            action.refit(&mut task.spec, &early.classes, &classes);
        }
        let mut session = self.store.write().await?;
        session.replace_work(job, work).await?;
        Ok(session.commit().await?)
    }
}

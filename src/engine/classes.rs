//! The classes of a job's data, for the settings that follow from them.

use std::sync::Arc;

use super::{Engine, Result};
use crate::{
    catalog::{Action, Classes},
    domain::{
        dataset::Dataset,
        ids::JobId,
        job::{Task, Work},
    },
};

impl Engine {
    /// As much as the action needs to know.
    pub async fn classes(self: &Arc<Self>, action: &Action, datasets: Vec<Dataset>) -> Result<Classes> {
        let readings = action.readings();
        let classes = self.blocking(move |engine| {
            let readable = datasets.iter().filter(|set| engine.check_in_place(set).is_ok());
            Ok(Classes::read(&readable.map(|set| engine.layout.dataset(set)).collect::<Vec<_>>(), &readings))
        });
        classes.await
    }

    /// Gives a job that was submitted while its data was arriving the spec that it would get now, or else the reason
    /// why it would be refused. The spec is stored, so that its later attempts and its children have the same classes.
    pub(super) async fn fit_to_arrived_data(self: &Arc<Self>, job: JobId, work: &mut Work) -> Result<Option<String>> {
        let Task::Action(task) = &mut work.task else { return Ok(None) };
        let Some(early) = task.early_classes.take() else { return Ok(None) };
        let mut datasets = Vec::new();
        for id in early.datasets {
            datasets.extend(self.store.read().dataset(id).await?);
        }
        // The launch itself says so if the catalogue no longer has the action.
        if let Ok(network) = self.network_of_task(task)
            && let Ok(action) = network.action(&task.action)
        {
            let classes = self.classes(action, datasets).await?;
            if let Err(why) = action.refit(&mut task.spec, &early.classes, &task.unchosen, &classes) {
                return Ok(Some(why));
            }
        }
        let mut session = self.store.write().await?;
        session.replace_work(job, work).await?;
        session.commit().await?;
        Ok(None)
    }
}

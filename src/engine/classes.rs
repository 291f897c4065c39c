//! The classes of a job's data, for the settings that follow from them.

use std::sync::Arc;

use super::{Engine, Result};
use crate::{
    catalog::{Action, Classes, is_training},
    domain::{
        dataset::Dataset,
        ids::JobId,
        job::{Task, Work},
    },
};

impl Engine {
    /// As much as the action needs to know.
    pub async fn classes(self: &Arc<Self>, action: &Action, datasets: Vec<Dataset>) -> Result<Classes> {
        let (readings, scheme) = (action.readings(), action.layout());
        let classes = self.blocking(move |engine| {
            let readable = datasets.iter().filter(|set| engine.check_in_place(set).is_ok());
            if let Some(scheme) = scheme.filter(|_| !readings.is_empty() && datasets.iter().any(Dataset::is_auto)) {
                let mut names = Vec::new();
                for dataset in readable.filter(|set| !set.arriving) {
                    names.extend(engine.labels(dataset)?.into_iter().flat_map(|labels| labels.header.classes));
                }
                return Ok(Classes::of_layout(scheme, &names));
            }
            Ok(Classes::read(&readable.map(|set| engine.layout.dataset(set)).collect::<Vec<_>>(), &readings))
        });
        classes.await
    }

    /// Gives a job whose data has arrived or changed since its submission the spec that it would get now, or else the
    /// reason why it would be refused. The spec is stored, so that its later attempts and its children have the same
    /// classes.
    pub(super) async fn fit_to_data(
        self: &Arc<Self>,
        job: JobId,
        attempt: u32,
        work: &mut Work,
    ) -> Result<Option<String>> {
        let Task::Action(task) = &mut work.task else { return Ok(None) };
        let (early, before) = (task.early_classes.take(), task.spec.clone());
        if early.is_none() && (task.unchosen.is_empty() || !is_training(&task.action)) {
            return Ok(None);
        }
        let mut datasets = Vec::new();
        for id in early.as_ref().map_or_else(|| task.datasets.with_classes(), |early| early.datasets.clone()) {
            datasets.extend(self.store.read().dataset(id).await?);
        }
        // The launch itself says so if the catalogue no longer has the action.
        if let Ok(network) = self.network_of_task(task)
            && let Ok(action) = network.action(&task.action)
        {
            let classes = self.classes(action, datasets).await?;
            let fitted = match &early {
                None if attempt > 1 => action.check_still_fits(&task.spec, &classes),
                None => action.refit(&mut task.spec, &classes.names, &task.unchosen, &classes),
                Some(early) => action.refit(&mut task.spec, &early.classes, &task.unchosen, &classes),
            };
            if let Err(why) = fitted {
                return Ok(Some(why));
            }
        }
        if early.is_some() || task.spec != before {
            let mut session = self.store.write().await?;
            session.replace_work(job, work).await?;
            session.commit().await?;
        }
        Ok(None)
    }
}

//! Gets jobs' data ready. A job for which that takes long gives up its turn to start, and the work goes on.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    domain::{
        ids::AttemptId,
        job::{Attempt, Job},
    },
    engine::{
        Engine, Pool, Result,
        launch::{Prepared, Refusable},
    },
    sys::tasks,
};

/// Within this, jobs keep their order.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Preparing {
    tasks: Mutex<HashMap<AttemptId, AbortOnDropHandle<Result<Refusable<Prepared>>>>>,
}

impl Preparing {
    /// `None` if it is not ready yet. `ready` is then notified when it is.
    pub async fn take(
        &self,
        (engine, pool): (&Arc<Engine>, &Pool),
        job: &Job,
        attempt: &Attempt,
        ready: &Arc<Notify>,
    ) -> Option<Result<Refusable<Prepared>>> {
        if job.action.is_none() {
            return Some(engine.prepare_data(pool, job, attempt).await);
        }
        let earlier = self.tasks.lock().remove(&attempt.id);
        let (mut task, patience) = earlier.map(|task| (task, Duration::ZERO)).unwrap_or_else(|| {
            let (engine, pool, job, attempt) = (engine.clone(), pool.clone(), job.clone(), attempt.clone());
            let ready = ready.clone();
            let task = tasks::spawn(async move {
                let prepared = engine.prepare_data(&pool, &job, &attempt).await;
                ready.notify_one();
                prepared
            });
            (AbortOnDropHandle::new(task), PATIENCE)
        });
        let Ok(joined) = timeout(patience, &mut task).await else {
            self.tasks.lock().insert(attempt.id, task);
            return None;
        };
        Some(joined.unwrap_or_else(|error| Err(anyhow::Error::from(error).into())))
    }

    pub fn forget(&self, attempt: AttemptId) {
        self.tasks.lock().remove(&attempt);
    }
}

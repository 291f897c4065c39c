//! The attempts that are being handed to a pool's executor, each in a task of its own.

use std::collections::HashMap;

use tokio::task::{self, JoinSet};

use super::writer::{Update, Writer};
use crate::{
    domain::{
        cause,
        failure::Finding,
        ids::AttemptId,
        job::{Attempt, Job},
        launch::Ending,
        time::Timestamp,
    },
    engine::{Error, Result},
    executor::{StartError, Unreachable},
};

const AT_ONCE: usize = 4;

/// With `Unreachable` or an error, a later look tells whether the attempt has started.
pub type Started = Result<Option<Unreachable>>;

#[derive(Default)]
pub struct Starts {
    tasks: JoinSet<Started>,
    attempts: HashMap<task::Id, AttemptId>,
}

impl Starts {
    /// Such an attempt must not be observed yet: it would be found not started, and be started again.
    pub fn contains(&self, attempt: AttemptId) -> bool {
        self.attempts.values().any(|starting| *starting == attempt)
    }

    /// Begins them all, unless the backend turns out to be unreachable.
    pub async fn begin(&mut self, writer: &Writer, attempts: Vec<(Job, Attempt)>) -> Started {
        for (job, attempt) in attempts {
            if let Some(unreachable) = self.dwindle_to(AT_ONCE - 1).await? {
                return Ok(Some(unreachable));
            }
            let id = attempt.id;
            self.attempts.insert(self.tasks.spawn(start(writer.clone(), job, attempt)).id(), id);
        }
        Ok(None)
    }

    /// Waits until no more than this many are under way, or one has gone wrong.
    pub async fn dwindle_to(&mut self, most: usize) -> Started {
        while self.tasks.len() > most {
            if let Some(unreachable) = self.next().await? {
                return Ok(Some(unreachable));
            }
        }
        Ok(None)
    }

    /// Waits for one to be over; with none under way, for ever.
    pub async fn next(&mut self) -> Started {
        let Some(joined) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        self.attempts.remove(&joined.as_ref().map_or_else(|error| error.id(), |(id, _)| *id));
        joined.map_err(anyhow::Error::from)?.1
    }
}

async fn start(writer: Writer, job: Job, attempt: Attempt) -> Started {
    let Writer { engine, pool, fence } = &writer;
    let prepared = engine.prepare_launch(pool, &job, &attempt).await;
    // A server that stalled may just have made a deleted job's folders anew, without the claim that was in them.
    engine.store.check_fence(fence).await?;
    let finding = match prepared {
        Ok(Ok(launch)) => match pool.executor.start(&launch).await {
            Ok(()) => return Ok(None),
            Err(StartError::Unreachable(unreachable)) => return Ok(Some(unreachable)),
            Err(StartError::Rejected(finding)) => finding,
        },
        Ok(Err(finding)) => finding,
        Err(error @ Error::Unavailable(_)) => return Err(error),
        // One job's trouble must not stop the pool.
        Err(error) => Finding::new(cause::LAUNCH_REJECTED, format!("{error:#}")),
    };
    let ending = Ending { exit_code: None, finding: Some(finding), started_at: None, ended_at: Timestamp::now() };
    let verdict = engine.judge(&job, &attempt, ending.clone()).await?;
    writer.saw(vec![Update::of_end(job, attempt, &ending, verdict)]).await.map(|_| None)
}

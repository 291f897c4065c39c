//! Hands committed attempts to the executor, in order, each in a task of its own.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet, time::Instant};

use super::{Context, preparing::Preparing, updates::Update};
use crate::{
    domain::{
        cause,
        failure::Finding,
        ids::AttemptId,
        job::{Attempt, Job},
        launch::Ending,
        lifecycle::{AttemptState, Desired},
    },
    engine::{Error, Result},
    executor::{StartError, Trouble, Unreachable},
};

#[derive(Default)]
pub struct Starts {
    reserved: Arc<Mutex<HashSet<AttemptId>>>,
    line: Mutex<Line>,
    added: Notify,
    /// An attempt has been started, and is worth a look.
    pub started: Arc<Notify>,
    preparing: Preparing,
}

#[derive(Default)]
struct Line {
    waiting: VecDeque<Start>,
    /// Set from a failure until a look has put those that are not started back in their order.
    retry_at: Option<Instant>,
    /// How often attempts have left the line unstarted. A look that began before then may have missed some.
    setbacks: u64,
}

/// While it exists its attempt is not observed: it would be found not started.
pub struct Start {
    job: Job,
    attempt: Attempt,
    reserved: Arc<Mutex<HashSet<AttemptId>>>,
}

impl Drop for Start {
    fn drop(&mut self) {
        self.reserved.lock().remove(&self.attempt.id);
    }
}

impl Starts {
    pub fn reserve(&self, job: Job, attempt: Attempt) -> Start {
        self.reserved.lock().insert(attempt.id);
        Start { job, attempt, reserved: self.reserved.clone() }
    }

    pub fn is_reserved(&self, attempt: AttemptId) -> bool {
        self.reserved.lock().contains(&attempt)
    }

    /// For new attempts. After a failure they are left to a look, or they would overtake earlier ones.
    pub fn begin(&self, starts: Vec<Start>) {
        let mut line = self.line.lock();
        if line.retry_at.is_some() {
            line.setbacks += u64::from(!starts.is_empty());
            return drop(starts);
        }
        line.waiting.extend(starts);
        self.added.notify_one();
    }

    /// For those that a look found not started. It began when [`Self::setbacks`] gave `setbacks`.
    pub fn begin_again(&self, starts: Vec<Start>, setbacks: u64) {
        let mut line = self.line.lock();
        if line.setbacks == setbacks && line.retry_at.is_none_or(|at| at <= Instant::now()) {
            line.retry_at = None;
            line.waiting.extend(starts);
            self.added.notify_one();
        }
    }

    pub fn setbacks(&self) -> u64 {
        self.line.lock().setbacks
    }

    /// Gives up the turn of an attempt that is to be stopped.
    pub fn withdraw(&self, attempt: AttemptId) {
        self.line.lock().waiting.retain(|start| start.attempt.id != attempt);
        self.preparing.forget(attempt);
    }

    fn next(&self) -> Option<Start> {
        self.line.lock().waiting.pop_front()
    }

    fn put_off(&self, until: Instant) {
        let mut line = self.line.lock();
        line.waiting.clear();
        (line.retry_at, line.setbacks) = (Some(until), line.setbacks + 1);
    }
}

pub(super) async fn run(context: &Arc<Context>) {
    let (starts, mut tasks, mut failures) = (&context.starts, JoinSet::new(), 0);
    loop {
        while tasks.len() < context.pool.executor.traits().starts_at_once
            && let Some(next) = starts.next()
        {
            tasks.spawn(start(context.clone(), next));
        }
        let outcome = tokio::select! {
            () = starts.added.notified() => continue,
            Some(joined) = tasks.join_next() => joined.unwrap_or_else(|error| Err(anyhow::Error::from(error).into())),
        };
        match outcome {
            Ok(Outcome::Started) => {
                failures = 0;
                context.set_problem(|problems| problems.starting = None);
                starts.started.notify_one();
                continue;
            }
            Ok(Outcome::LeftForLater) => continue,
            Ok(Outcome::Unreachable(problem)) => context.set_problem(|problems| problems.starting = Some(problem.0)),
            Err(error) => {
                tracing::warn!(pool = context.pool.name, error = format!("{error:#}"), "cannot start a job yet")
            }
        }
        // The rest would fare no better. A later look finds them not started, in their order.
        starts.put_off(Instant::now() + context.back_off(failures));
        failures += 1;
    }
}

enum Outcome {
    /// Or ended, since it never can.
    Started,
    /// For a reason of its own. A later look tells whether it has started.
    LeftForLater,
    Unreachable(Unreachable),
}

async fn start(context: Arc<Context>, start: Start) -> Result<Outcome> {
    let (Context { engine, pool, fence, .. }, Start { job, attempt, .. }) = (&*context, &start);
    // It may have been stopped, or have ended, since it was read.
    let is_wanted = |job: Job| job.status.attempt == Some(attempt.id) && job.status.desired == Desired::Run;
    if !engine.store.read().job(job.id).await?.is_some_and(is_wanted) {
        context.starts.preparing.forget(attempt.id);
        pool.wake.notify_one();
        return Ok(Outcome::LeftForLater);
    }
    let prepared = match context.starts.preparing.take((engine, pool), job, attempt, &context.starts.started).await {
        Some(Ok(Ok(prepared))) => engine.prepare_launch(prepared).await,
        Some(Ok(Err(finding))) => Ok(Err(finding)),
        Some(Err(error)) => Err(error),
        None => {
            let step = AttemptState::Preparing("reading the labels and laying out the data".to_owned());
            let update = Update::of_life(job.clone(), attempt.clone(), step);
            return context.store(update.into_iter().collect()).await.map(|()| Outcome::LeftForLater);
        }
    };
    // A server that stalled may just have made a deleted job's folders anew, without the claim that was in them.
    engine.store.check_fence(fence).await?;
    let finding = match prepared {
        Ok(Ok(launch)) => match pool.executor.start(&launch).await {
            Ok(()) => return Ok(Outcome::Started),
            Err(StartError::Rejected(finding)) => finding,
            Err(StartError::Unsure(Trouble::Backend(unreachable))) => return Ok(Outcome::Unreachable(unreachable)),
            Err(StartError::Unsure(Trouble::Attempt(why))) => {
                let update = Update::of_life(job.clone(), attempt.clone(), AttemptState::Unknown(why));
                return context.store(update.into_iter().collect()).await.map(|()| Outcome::LeftForLater);
            }
        },
        Ok(Err(finding)) => finding,
        Err(error @ Error::Unavailable(_)) => return Err(error),
        // One job's trouble must not stop the pool.
        Err(error) => Finding::new(cause::LAUNCH_REJECTED, format!("{error:#}")),
    };
    let ending = Ending::unstarted(finding);
    let verdict = engine.judge(job, attempt, ending.clone()).await?;
    context.store(vec![Update::of_end(job.clone(), attempt.clone(), &ending, verdict)]).await.map(|()| Outcome::Started)
}

//! What a pool's executor last said that it has. A background task asks, so that nobody else waits for the answer.

use std::time::Duration;

use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout},
};

use crate::{domain::resources::Capacity, executor::Executor};

/// How long an answer counts as current; longer if it was slow to come.
const LIFE: Duration = Duration::from_secs(2);
const LONGEST_LIFE: Duration = Duration::from_secs(15);
/// While nobody wants a current answer.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
/// After this the last answer has to do.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Answer {
    /// The last that could be learnt.
    pub capacity: Option<Capacity>,
    /// Why the latest question was not answered.
    pub problem: Option<String>,
    pub is_current: bool,
}

pub struct CapacityWatch {
    latest: watch::Sender<Answer>,
    wanted: Notify,
}

impl Default for CapacityWatch {
    fn default() -> Self {
        Self {
            latest: watch::Sender::new(Answer { capacity: None, problem: None, is_current: false }),
            wanted: Notify::new(),
        }
    }
}

impl CapacityWatch {
    /// At once. If the answer is out of date, the executor is asked again.
    pub fn latest(&self) -> Answer {
        self.ask_if_stale();
        self.peek()
    }

    pub fn peek(&self) -> Answer {
        self.latest.borrow().clone()
    }

    pub fn ask_if_stale(&self) {
        if !self.latest.borrow().is_current {
            self.wanted.notify_one();
        }
    }

    /// Changes with each new answer.
    pub fn subscribe(&self) -> watch::Receiver<Answer> {
        self.latest.subscribe()
    }

    /// Waits for a current answer, but not for long.
    pub async fn current(&self) -> Answer {
        let latest = self.latest();
        self.subscribe().wait_for(|answer| answer.is_current).await.map_or(latest, |answer| answer.clone())
    }

    /// Never returns.
    pub async fn keep_current(&self, executor: &dyn Executor) {
        loop {
            let (began, mut asking) = (Instant::now(), executor.capacity());
            let answered = match timeout(PATIENCE, &mut asking).await {
                Ok(answered) => answered,
                Err(_) => {
                    self.latest.send_modify(|answer| answer.is_current = true);
                    asking.await
                }
            };
            let has_failed = answered.is_err();
            self.latest.send_modify(|answer| {
                answer.is_current = true;
                answer.problem =
                    answered.map(|capacity| answer.capacity = Some(capacity)).err().map(|problem| problem.0);
            });
            sleep_until(Instant::now() + (began.elapsed() * 4).clamp(LIFE, LONGEST_LIFE)).await;
            // Whoever wanted an answer until now has had one.
            let _ = timeout(Duration::ZERO, self.wanted.notified()).await;
            self.latest.send_if_modified(|answer| {
                answer.is_current = false;
                // Not announced, or the listeners would ask again for ever.
                false
            });
            if !has_failed {
                let _ = timeout(IDLE_INTERVAL, self.wanted.notified()).await;
            }
        }
    }
}

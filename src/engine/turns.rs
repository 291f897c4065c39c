//! A limit on how much of some work goes on at once, of which no one user can take all.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::domain::ids::UserId;

pub struct Turns {
    all: Arc<Semaphore>,
    each: usize,
    users: Mutex<HashMap<UserId, Arc<Semaphore>>>,
}

/// Ends when it is dropped.
pub struct Turn {
    _permits: [OwnedSemaphorePermit; 2],
}

impl Turns {
    pub fn new(all: usize, each: usize) -> Self {
        Self { all: Arc::new(Semaphore::new(all)), each, users: Mutex::default() }
    }

    /// Waits, in order of arrival.
    pub async fn take(&self, user: UserId) -> Turn {
        let own = {
            let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
            users.entry(user).or_insert_with(|| Arc::new(Semaphore::new(self.each))).clone()
        };
        let permits = [own.acquire_owned().await, self.all.clone().acquire_owned().await];
        Turn { _permits: permits.map(|permit| permit.expect("the semaphores are never closed")) }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_user_leaves_turns_for_the_others() {
        let (turns, [ana, ben]) = (Turns::new(3, 2), [(); 2].map(|()| UserId::random()));
        let take = |user| turns.take(user).now_or_never();
        let anas = [take(ana).unwrap(), take(ana).unwrap()];
        assert!(take(ana).is_none());
        let _bens = take(ben).unwrap();
        assert!(take(ben).is_none());
        drop(anas);
        assert!(take(ben).is_some());
    }
}

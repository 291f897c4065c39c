//! How many jobs a user may queue.

use super::{Engine, Error, Result};
use crate::{domain::ids::UserId, store::Session};

/// How many more jobs a user may queue.
pub struct Room {
    queued: u32,
    limit: u32,
}

impl Room {
    pub fn check(&self) -> Result<()> {
        if self.queued < self.limit { Ok(()) } else { Err(self.refusal()) }
    }

    pub fn for_some_of(&self, jobs: usize) -> usize {
        jobs.min(self.limit.saturating_sub(self.queued) as usize)
    }

    pub fn refusal(&self) -> Error {
        let limit = self.limit;
        Error::OverLimit(format!(
            "you may have {limit} jobs queued at once (`max_queued`); wait for one to start, or cancel one"
        ))
    }
}

impl Engine {
    /// Locks the user if there is a limit.
    pub async fn room_in_queue(&self, session: &mut Session, owner: UserId) -> Result<Room> {
        let limit = session.user(owner).await?.and_then(|user| user.max_queued);
        let Some(limit) = limit.or(self.config.limits.max_queued_per_user) else {
            return Ok(Room { queued: 0, limit: u32::MAX });
        };
        session.lock_user(owner).await?;
        Ok(Room { queued: session.count_queued(owner).await?, limit })
    }
}

//! The first start from a backup.

use crate::{
    domain::{
        failure::Failure,
        lifecycle::{AttemptState, Input, Outcome},
        time::Timestamp,
    },
    store::{self, Session},
};

/// Ends every attempt that was live when the backup was taken, without asking its backend: whatever is there belongs
/// to the installation that was copied.
pub async fn lose_live_attempts(session: &mut Session) -> store::Result<()> {
    let failure = Failure {
        cause: "lost".to_owned(),
        evidence: "the job was running when the backup that this server started from was taken".to_owned(),
        remedy: "Resume the job; it goes on from its last checkpoint in the backup.".to_owned(),
    };
    for (pool, ..) in session.count_unended().await? {
        for open in session.open_attempts(&pool).await? {
            let Some(mut job) = session.lock_job(open.job.id).await? else { continue };
            // Its last sign of life, so that the time since does not count as GPU use.
            let ended_at = job.status.updated_at;
            let outcome =
                Outcome { exit_code: None, failure: Some(failure.clone()), retry: false, started_at: None, ended_at };
            if let Ok(Some(change)) =
                job.status.apply(Input::Seen(open.attempt.id, AttemptState::Ended(outcome)), Timestamp::now())
            {
                session.change_job(&mut job, change).await?;
            }
            session.end_attempt(open.attempt.id, ended_at, &failure.cause).await?;
        }
    }
    session.forget_backends().await
}

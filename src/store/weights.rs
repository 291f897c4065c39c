//! Whether the pretrained weights of a queued job are at hand.
//!
//! An answer is for one stay in the queue, so a job that is resumed asks again.

use super::{
    Result, Session,
    sql::{Json, args},
};
use crate::domain::{
    ids::{JobId, ModelId},
    lifecycle::Status,
    time::Timestamp,
};

#[derive(Clone, Debug)]
pub struct WeightsWanted {
    pub job: JobId,
    pub queued_at: Timestamp,
    pub models: Vec<ModelId>,
}

impl Session {
    pub(super) async fn want_weights(&mut self, job: JobId, models: &[ModelId]) -> Result<()> {
        if models.is_empty() {
            return Ok(());
        }
        self.run("INSERT INTO job_weights (job_id, models) VALUES ($1, $2)", args![job, Json(&models)]).await
    }

    /// The queued jobs that have no answer yet.
    pub async fn weights_wanted(&mut self) -> Result<Vec<WeightsWanted>> {
        let sql = "SELECT job_id, models, answered_for, status FROM jobs JOIN job_weights ON job_id = id
                   WHERE state = 'queued' AND attempt_id IS NULL";
        let rows = self.all(sql, args![], |row| {
            let queued_at = row.json::<Status>("status")?.queued_at;
            let wanted = WeightsWanted { job: row.get("job_id")?, queued_at, models: row.json("models")? };
            Ok((row.optional("answered_for")? != Some(queued_at)).then_some(wanted))
        });
        Ok(rows.await?.into_iter().flatten().collect())
    }

    /// With no problem, the weights are in place.
    pub async fn answer_weights(&mut self, wanted: &WeightsWanted, problem: Option<&String>) -> Result<()> {
        self.wake_schedulers();
        let sql = "UPDATE job_weights SET answered_for = $2, problem = $3 WHERE job_id = $1";
        self.run(sql, args![wanted.job, wanted.queued_at, problem]).await
    }
}

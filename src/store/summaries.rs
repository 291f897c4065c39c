//! The summary of what a job at rest has reported.
//!
//! It is only a copy of what the job's status file says. Each names the status under which it was made, and counts
//! for nothing under another, so no change of a job need remember to clear it.

use std::{collections::HashMap, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    Result, Row, Session, args,
    sql::{Json, ToArg},
};
use crate::domain::{ids::JobId, job::Job, time::Timestamp};

/// A statement takes only so many values.
const JOBS_AT_ONCE: usize = 500;

type Version = (u32, Timestamp);

fn version(job: &Job) -> Version {
    (job.status.attempts, job.status.updated_at)
}

/// One that cannot be read is as good as missing.
fn summary<T: DeserializeOwned>(row: &Row) -> Result<Option<(JobId, Version, Arc<T>)>> {
    let id = row.get("id")?;
    Ok(row.json("progress").ok().map(|(version, summary)| (id, version, Arc::new(summary))))
}

impl Session {
    /// Of those of the jobs that have one for their present status.
    pub async fn summaries<T: DeserializeOwned + Send + Sync + 'static>(
        &mut self,
        jobs: &[&Job],
    ) -> Result<HashMap<JobId, Arc<T>>> {
        let mut summaries = HashMap::new();
        for some in jobs.chunks(JOBS_AT_ONCE) {
            let places: Vec<_> = (1..=some.len()).map(|place| format!("${place}")).collect();
            let sql = format!("SELECT id, progress FROM jobs WHERE id IN ({})", places.join(", "));
            let stored = self.recall_all(&sql, some.iter().map(|job| job.id.to_arg()).collect(), summary).await?;
            let versions: HashMap<_, _> = some.iter().map(|job| (job.id, version(job))).collect();
            let current = stored.into_iter().flatten().filter(|(id, version, _)| versions[id] == *version);
            summaries.extend(current.map(|(id, _, summary)| (id, summary)));
        }
        Ok(summaries)
    }

    pub async fn save_summary(&mut self, job: &Job, summary: &(impl Serialize + Sync)) -> Result<()> {
        self.run("UPDATE jobs SET progress = $2 WHERE id = $1", args![job.id, Json(&(version(job), summary))]).await
    }
}

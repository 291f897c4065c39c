//! Which projects jobs use. The projects themselves are only in the data folder.

use std::collections::HashSet;

use super::{Result, Session, args};
use crate::domain::{
    ids::UserId,
    job::{Task, Work},
};

impl Session {
    pub async fn projects_in_use(&mut self, owner: UserId) -> Result<HashSet<String>> {
        let sql = r#"SELECT work FROM job_work JOIN jobs ON jobs.id = job_id
                     WHERE owner_id = $1 AND action IS NULL AND work LIKE '%"project":{%'"#;
        let ids = self.all(sql, args![owner], |row| {
            Ok(match row.json::<Work>("work")?.task {
                Task::Command(task) => task.project.map(|project| project.id),
                Task::Action(_) => None,
            })
        });
        Ok(ids.await?.into_iter().flatten().collect())
    }
}

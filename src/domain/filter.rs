//! Which jobs a list shows.

use std::{fmt, str::FromStr};

use super::{
    ids::{JobId, UserId},
    job::{Job, Subject},
    lifecycle::State,
    time::Timestamp,
};

/// Every condition that is set must hold.
#[derive(Clone, Debug, Default)]
pub struct JobFilter {
    pub owner: Option<UserId>,
    pub subject: Option<Subject>,
    pub parent: Option<JobId>,
    /// The trials of this search.
    pub search: Option<JobId>,
    /// Any of these; empty means all.
    pub states: Vec<State>,
    pub pool: Option<String>,
    pub action: Option<String>,
    pub name: Option<String>,
    pub id_prefix: Option<String>,
    pub older_than: Option<Cursor>,
    pub limit: Option<u32>,
}

/// A place in the newest-first order of jobs, which stays valid as jobs come and go.
#[derive(Clone, Copy, Debug)]
pub struct Cursor(pub Timestamp, pub JobId);

impl From<&Job> for Cursor {
    fn from(job: &Job) -> Self {
        Self(job.created_at, job.id)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.0.0, self.1)
    }
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (micros, id) = text.split_once('_').ok_or(())?;
        Ok(Self(Timestamp(micros.parse().map_err(drop)?), id.parse().map_err(drop)?))
    }
}

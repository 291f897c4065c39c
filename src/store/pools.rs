//! What each pool's scheduler last saw, and what has been taken out of service.

use serde::{Deserialize, Serialize};

use super::{Fenced, Result, Session, args, sql::Json};
use crate::domain::resources::Capacity;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolReport {
    /// The machine whose server schedules the pool.
    pub host: String,
    /// The last that could be learnt.
    pub capacity: Option<Capacity>,
    /// Why the backend cannot be asked.
    pub problem: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Drain {
    /// `None` drains the whole pool.
    pub device: Option<String>,
    pub reason: String,
}

impl Session {
    pub async fn pool_report(&mut self, pool: &str) -> Result<PoolReport> {
        let report = self.recall("SELECT report FROM pools WHERE name = $1", args![pool], |row| row.json("report"));
        Ok(report.await?.unwrap_or_default())
    }

    pub async fn drain(&mut self, pool: &str, drain: &Drain) -> Result<()> {
        self.wake_schedulers();
        self.run(
            "INSERT INTO drains VALUES ($1, $2, $3) ON CONFLICT (pool, device) DO UPDATE SET reason = $3",
            args![pool, drain.device.as_deref().unwrap_or_default(), drain.reason],
        )
        .await
    }

    pub async fn undrain(&mut self, pool: &str, device: Option<&str>) -> Result<()> {
        self.wake_schedulers();
        self.run("DELETE FROM drains WHERE pool = $1 AND device = $2", args![pool, device.unwrap_or_default()]).await
    }

    pub async fn drains(&mut self, pool: &str) -> Result<Vec<Drain>> {
        self.recall_all("SELECT * FROM drains WHERE pool = $1", args![pool], |row| {
            let device = Some(row.get::<String>("device")?).filter(|device| !device.is_empty());
            Ok(Drain { device, reason: row.get("reason")? })
        })
        .await
    }
}

impl Fenced {
    pub async fn save_pool_report(&mut self, pool: &str, report: &PoolReport) -> Result<()> {
        self.wake_schedulers();
        let sql = "INSERT INTO pools VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET report = $2";
        self.run(sql, args![pool, Json(report)]).await
    }
}

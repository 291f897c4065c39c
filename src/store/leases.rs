//! The rows that say which server runs a loop.

use std::ops::{Deref, DerefMut};

use super::{Error, Result, Session, Store, args};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseRow {
    /// Empty once released.
    pub holder: String,
    /// Grows with each change of hands.
    pub epoch: i64,
    /// Grows with each renewal.
    pub beat: i64,
}

/// Proof of having held a lease, good until another server takes it.
#[derive(Clone, Debug)]
pub struct Fence {
    name: String,
    epoch: i64,
}

/// A transaction that exists only while its lease is held. The writes that belong to a loop are its methods.
pub struct Fenced(Session);

impl Fenced {
    pub async fn commit(self) -> Result<()> {
        self.0.commit().await
    }
}

impl Deref for Fenced {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.0
    }
}

impl DerefMut for Fenced {
    fn deref_mut(&mut self) -> &mut Session {
        &mut self.0
    }
}

impl Store {
    /// It locks the lease's row, so a takeover comes wholly before or wholly after it.
    pub async fn write_fenced(&self, fence: &Fence) -> Result<Fenced> {
        let mut session = self.write().await?;
        // SQLite has one server.
        if self.is_shared() {
            let sql = "UPDATE leases SET beat = beat + 1 WHERE name = $1 AND epoch = $2 RETURNING epoch";
            if !session.any(sql, args![fence.name, fence.epoch]).await? {
                return Err(Error::Fenced(fence.name.clone()));
            }
        }
        Ok(Fenced(session))
    }

    /// Fails if the lease had changed hands before this call.
    pub async fn check_fence(&self, fence: &Fence) -> Result<()> {
        if self.is_shared() && self.read().lease(&fence.name).await?.epoch != fence.epoch {
            return Err(Error::Fenced(fence.name.clone()));
        }
        Ok(())
    }
}

impl Session {
    pub async fn lease(&mut self, name: &str) -> Result<LeaseRow> {
        let row = self.first("SELECT * FROM leases WHERE name = $1", args![name], |row| {
            Ok(LeaseRow { holder: row.get("holder")?, epoch: row.get("epoch")?, beat: row.get("beat")? })
        });
        Ok(row.await?.unwrap_or(LeaseRow { holder: String::new(), epoch: 0, beat: 0 }))
    }

    /// Takes the lease only if it is still exactly as it was seen.
    pub async fn take_lease(&mut self, name: &str, seen: &LeaseRow, holder: &str) -> Result<Option<Fence>> {
        let epoch = seen.epoch + 1;
        let taken = self.any(
            "INSERT INTO leases VALUES ($1, $2, $3, 0) ON CONFLICT (name) DO UPDATE SET holder = $2, epoch = $3, beat = 0
             WHERE leases.epoch = $4 AND leases.beat = $5 RETURNING epoch",
            args![name, holder, epoch, seen.epoch, seen.beat],
        );
        Ok(taken.await?.then(|| Fence { name: name.to_owned(), epoch }))
    }

    pub async fn release_lease(&mut self, fence: &Fence) -> Result<()> {
        self.run("UPDATE leases SET holder = '' WHERE name = $1 AND epoch = $2", args![fence.name, fence.epoch]).await
    }
}

//! What the database knows of the data folder: which one is its own, and what is still to be removed from it.

use super::{Result, Session, args};
use crate::domain::ids::InstallationId;

impl Session {
    pub async fn installation(&mut self) -> Result<Option<InstallationId>> {
        self.first("SELECT id FROM installation", args![], |row| row.get("id")).await
    }

    /// False if the database already belongs to an installation.
    pub async fn found_installation(&mut self, id: InstallationId) -> Result<bool> {
        self.any("INSERT INTO installation VALUES (1, $1) ON CONFLICT DO NOTHING RETURNING id", args![id]).await
    }

    pub async fn add_to_trash(&mut self, path: &str) -> Result<()> {
        self.run("INSERT INTO trash VALUES ($1) ON CONFLICT DO NOTHING", args![path]).await
    }

    pub async fn trash(&mut self) -> Result<Vec<String>> {
        self.all("SELECT path FROM trash", args![], |row| row.get("path")).await
    }

    pub async fn remove_from_trash(&mut self, path: &str) -> Result<()> {
        self.run("DELETE FROM trash WHERE path = $1", args![path]).await
    }
}

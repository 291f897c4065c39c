//! Deleted folders. Each is noted in the transaction that deletes its object, so a crash leaves none behind.

use std::{path::PathBuf, sync::Arc};

use super::{Engine, Result};
use crate::{store::Session, sys::files::remove_tree};

impl Engine {
    /// Commits a deletion together with the intent to remove its folders, and then removes them.
    pub async fn commit_deletion(self: &Arc<Self>, mut session: Session, folders: Vec<PathBuf>) -> Result<()> {
        let paths: Vec<_> = folders.iter().filter_map(|folder| self.layout.relative(folder)).collect();
        for path in &paths {
            session.add_to_trash(path).await?;
        }
        session.commit().await?;
        // The object is gone whatever happens here, and `workers::cleanup` tries again.
        if self.remove_trashed(paths).await.is_err() {
            self.cleanup.notify_one();
        }
        Ok(())
    }

    pub async fn empty_trash(self: &Arc<Self>) -> Result<()> {
        let paths = self.store.read().trash().await?;
        if paths.is_empty() { Ok(()) } else { self.remove_trashed(paths).await }
    }

    async fn remove_trashed(self: &Arc<Self>, paths: Vec<String>) -> Result<()> {
        let removed = self.blocking(move |engine| {
            // A backup may still need them; `workers::cleanup` comes back.
            let hold = engine.layout.backup_lock()?;
            if hold.try_lock_shared().is_err() {
                return Ok(Vec::new());
            }
            let gone = |path: &String| {
                let removed = remove_tree(&engine.layout.root().join(path));
                removed.inspect_err(|error| tracing::warn!(path, %error, "cannot remove a deleted folder")).is_ok()
            };
            Ok(paths.into_iter().filter(gone).collect::<Vec<_>>())
        });
        let removed = removed.await?;
        let mut session = self.store.write().await?;
        for path in &removed {
            session.remove_from_trash(path).await?;
        }
        Ok(session.commit().await?)
    }
}

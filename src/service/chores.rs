//! Finishes what a crash or a dropped request left undone: uploads and deletions.
//!
//! Every replica does this, with no lease, since doing either twice is harmless.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{Result, Service};
use crate::{store::Session, sys::files::remove_tree};

const INTERVAL: Duration = Duration::from_secs(30);

impl Service {
    pub async fn do_chores(self: Arc<Self>) {
        loop {
            for done in [
                self.settle_abandoned_uploads().await,
                self.remove_stale_pieces().await,
                self.expire_results().await,
                self.empty_trash().await,
            ] {
                if let Err(error) = done {
                    tracing::warn!(error = format!("{error:#}"), "cannot tidy the data folder; will try again");
                }
            }
            tokio::select! {
                () = self.chores.notified() => {}
                () = tokio::time::sleep(INTERVAL) => {}
                () = self.shutdown.cancelled() => return,
            }
        }
    }

    /// Commits a deletion together with the intent to remove its folders, and then removes them.
    pub(super) async fn commit_deletion(self: &Arc<Self>, mut session: Session, folders: Vec<PathBuf>) -> Result<()> {
        let paths: Vec<_> = folders.iter().filter_map(|folder| self.layout.relative(folder)).collect();
        for path in &paths {
            session.add_to_trash(path).await?;
        }
        session.commit().await?;
        // The object is gone whatever happens here, and the chores try again.
        if self.remove_trashed(paths).await.is_err() {
            self.chores.notify_one();
        }
        Ok(())
    }

    async fn empty_trash(self: &Arc<Self>) -> Result<()> {
        let paths = self.store.read().trash().await?;
        if paths.is_empty() { Ok(()) } else { self.remove_trashed(paths).await }
    }

    async fn remove_trashed(self: &Arc<Self>, paths: Vec<String>) -> Result<()> {
        let removed = self.blocking(move |service| {
            // A backup may still need them; the chores come back.
            let hold = service.layout.backup_lock()?;
            if hold.try_lock_shared().is_err() {
                return Ok(Vec::new());
            }
            let gone = |path: &String| {
                let removed = remove_tree(&service.layout.root().join(path));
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

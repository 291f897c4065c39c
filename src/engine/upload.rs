//! An archive on its way into a dataset.
//!
//! An upload is a row, which holds back the dataset's jobs, and a folder, whose lock shows that someone is still at
//! work on it. The archive is unpacked beside the dataset and then renamed to `ready`; that rename is the commit.
//! Whoever settles an upload, its own request or `workers::cleanup` after a crash, merges `ready` if it exists.

use std::{
    fs::{self, File},
    path::PathBuf,
    sync::Arc,
};

use super::{Engine, Error, Result};
use crate::{
    catalog,
    domain::{dataset::Dataset, ids::UploadId, time::Timestamp},
    storage::archive::{self, UnpackError},
    sys::files::FileLock,
};

pub struct Upload {
    engine: Arc<Engine>,
    pub id: UploadId,
    pub dataset: Dataset,
    pub dir: PathBuf,
    /// Taken once the upload is settled.
    lock: Option<FileLock>,
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(lock) = self.lock.take() {
            drop(lock);
            self.engine.cleanup.notify_one();
        }
    }
}

impl From<UnpackError> for Error {
    fn from(error: UnpackError) -> Self {
        match error {
            UnpackError::Invalid(message) => Self::Invalid(message),
            UnpackError::TooLarge(message) => Self::TooLarge(message),
            UnpackError::Io(error) => error.into(),
        }
    }
}

impl Upload {
    pub async fn unpack(&self, archive: PathBuf) -> Result<()> {
        let (dir, dataset) = (self.dir.clone(), self.dataset.clone());
        let unpacked = self.engine.blocking(move |engine| {
            let limits = &engine.config.limits;
            let limits =
                archive::Limits { max_bytes: limits.max_unpacked_bytes, max_entries: limits.max_archive_entries };
            let (file, staging) = (File::open(&archive)?, dir.join("unpacking"));
            // Unlinked, the archive need never reach the disk when the unpacked files are synced.
            fs::remove_file(archive)?;
            archive::unpack(file, &staging, &limits, &catalog::layout::expected_names(&dataset.kind))?;
            archive::check_merge(&staging, &engine.layout.dataset(&dataset))?;
            fs::rename(staging, dir.join("ready"))?;
            Ok(File::open(dir)?.sync_all()?)
        });
        unpacked.await
    }

    pub async fn settle(mut self) -> Result<()> {
        // Dropping it now would call `workers::cleanup`, which would fail the same way at once.
        let _lock = self.lock.take();
        let (ready, target) = (self.dir.join("ready"), self.engine.layout.dataset(&self.dataset));
        let merged = self.engine.blocking(move |engine| {
            let is_ready = ready.try_exists()?;
            if is_ready {
                let _no_backup = engine.layout.keep_backups_out()?;
                // Another upload may have landed since this one was unpacked.
                archive::check_merge(&ready, &target)?;
                archive::merge(&ready, &target)?;
            }
            Ok(is_ready || fs::read_dir(target).is_ok_and(|mut entries| entries.next().is_some()))
        });
        let merged = match merged.await {
            Err(passing @ Error::Unavailable(_)) => return Err(passing),
            // Any other failure would repeat for ever, and hold the dataset's jobs with it.
            merged => merged,
        };
        let filled = matches!(merged, Ok(true));
        let mut session = self.engine.store.write().await?;
        if let Some(dataset) = session.lock_dataset(self.dataset.id).await?.filter(|_| filled) {
            session.save_dataset(&Dataset { filled, updated_at: Timestamp::now(), ..dataset }).await?;
        }
        session.delete_upload(self.id).await?;
        self.engine.commit_deletion(session, vec![self.dir.clone()]).await?;
        merged.map(drop)
    }
}

impl Engine {
    /// `None` while someone else is at work on it.
    pub async fn lock_upload(self: &Arc<Self>, id: UploadId, dataset: Dataset) -> Result<Option<Upload>> {
        let dir = self.layout.upload(id);
        let lock_file = dir.join("lock");
        let lock = self.blocking(move |engine| {
            fs::create_dir_all(engine.layout.upload(id))?;
            Ok(FileLock::try_take(&lock_file)?)
        });
        Ok(lock.await?.map(|lock| Upload { engine: self.clone(), id, dataset, dir, lock: Some(lock) }))
    }
}

//! Getting an archive into a dataset, wholly or not at all.
//!
//! An upload is a row, which holds back the dataset's jobs, and a folder, whose lock shows that someone is still at
//! work on it. The archive is unpacked beside the dataset and then renamed to `ready`; that rename is the commit.
//! Whoever settles an upload, its own request or the chores after a crash, merges `ready` if it exists.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{Error, Result, Service, require_owner};
use crate::{
    catalog,
    domain::{
        dataset::Dataset,
        ids::{DatasetId, UploadId},
        time::Timestamp,
        user::Caller,
    },
    storage::archive::{self, UnpackError},
    sys::files::remove_tree,
};

/// A stalled upload would otherwise hold the dataset's jobs for ever.
const STALL_LIMIT: Duration = Duration::from_secs(120);

struct Upload {
    service: Arc<Service>,
    id: UploadId,
    dataset: Dataset,
    dir: PathBuf,
    /// Taken once the upload is settled.
    lock: Option<File>,
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(lock) = self.lock.take() {
            // Closing alone would leave it locked while a child that was just forked still has the descriptor.
            let _ = lock.unlock();
            self.service.chores.notify_one();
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

impl Service {
    /// Adds an archive's files to a dataset, and answers once they are on disk.
    pub async fn upload(
        self: &Arc<Self>,
        caller: &Caller,
        id: DatasetId,
        body: BoxStream<'_, Result<Bytes>>,
    ) -> Result<Dataset> {
        let upload = self.begin_upload(caller, id).await?;
        let archive = upload.dir.join("archive");
        let received = self.receive(body, &archive).await.map(|()| archive);
        self.complete_upload(caller, upload, received).await
    }

    /// As [`Self::upload`], for an archive that is in the data folder already. It stays there.
    pub(super) async fn upload_file(
        self: &Arc<Self>,
        caller: &Caller,
        id: DatasetId,
        file: PathBuf,
    ) -> Result<Dataset> {
        let upload = self.begin_upload(caller, id).await?;
        let archive = upload.dir.join("archive");
        let linked = self.blocking(move |_| {
            fs::hard_link(&file, &archive).or_else(|_| fs::copy(&file, &archive).map(drop))?;
            Ok(archive)
        });
        self.complete_upload(caller, upload, linked.await).await
    }

    async fn complete_upload(&self, caller: &Caller, upload: Upload, received: Result<PathBuf>) -> Result<Dataset> {
        let id = upload.dataset.id;
        // Once the bytes are in, the rest goes on even if the client has gone.
        let finished = tokio::spawn(async move {
            let unpacked = async { upload.unpack(received?).await }.await;
            let settled = upload.settle().await;
            unpacked.and(settled)
        });
        finished.await.map_err(anyhow::Error::from)??;
        self.dataset(caller, id).await
    }

    /// Streams a body to a file.
    pub(super) async fn receive(&self, body: BoxStream<'_, Result<Bytes>>, path: &Path) -> Result<()> {
        self.receive_after(body, tokio::fs::File::create(path).await?, 0).await
    }

    /// As [`Self::receive`], to a file whose position is `size` bytes from its start.
    pub(super) async fn receive_after(
        &self,
        mut body: BoxStream<'_, Result<Bytes>>,
        file: tokio::fs::File,
        mut size: u64,
    ) -> Result<()> {
        let mut file = BufWriter::with_capacity(1 << 20, file);
        let stalled =
            |_| Error::Invalid(format!("no data came for {} seconds; upload it again", STALL_LIMIT.as_secs()));
        while let Some(chunk) = tokio::time::timeout(STALL_LIMIT, body.next()).await.map_err(stalled)? {
            let chunk = chunk?;
            size += chunk.len() as u64;
            self.check_upload_size(size)?;
            file.write_all(&chunk).await?;
        }
        Ok(file.flush().await?)
    }

    pub(super) fn check_upload_size(&self, size: u64) -> Result<()> {
        let limit = self.config.limits.max_upload_bytes;
        if size > limit {
            return Err(Error::TooLarge(format!(
                "the upload is larger than {limit} bytes; send it in parts, or raise `limits.max_upload_bytes`"
            )));
        }
        Ok(())
    }

    async fn begin_upload(self: &Arc<Self>, caller: &Caller, id: DatasetId) -> Result<Upload> {
        let dataset = self.dataset(caller, id).await?;
        require_owner(caller, dataset.owner, "dataset")?;
        let upload = self.lock_upload(UploadId::random(), dataset).await?;
        let upload = upload.ok_or_else(|| anyhow::anyhow!("a new upload's folder is locked"))?;
        let admitted = async {
            let mut session = self.store.write().await?;
            let dataset = session.lock_dataset(id).await?.ok_or_else(|| Error::missing("dataset", id))?;
            super::sources::make_way_for_upload(&mut session, &dataset).await?;
            if session.dataset_has_live_jobs(id).await? {
                let message = "a running job uses this dataset; wait for it to end, or upload to a new dataset";
                return Err(Error::Conflict(message.to_owned()));
            }
            session.insert_upload(upload.id, id).await?;
            Ok(session.commit().await?)
        };
        if let Err(error) = admitted.await {
            remove_tree(&upload.dir)?;
            return Err(error);
        }
        Ok(upload)
    }

    /// `None` while someone else is at work on it.
    async fn lock_upload(self: &Arc<Self>, id: UploadId, dataset: Dataset) -> Result<Option<Upload>> {
        let dir = self.layout.upload(id);
        let lock_file = dir.join("lock");
        let lock = self.blocking(move |service| {
            fs::create_dir_all(service.layout.upload(id))?;
            let lock = File::create(lock_file)?;
            match lock.try_lock() {
                Ok(()) => Ok(Some(lock)),
                Err(fs::TryLockError::WouldBlock) => Ok(None),
                Err(fs::TryLockError::Error(error)) => Err(error.into()),
            }
        });
        Ok(lock.await?.map(|lock| Upload { service: self.clone(), id, dataset, dir, lock: Some(lock) }))
    }

    pub(super) async fn settle_abandoned_uploads(self: &Arc<Self>) -> Result<()> {
        let uploads = self.store.read().uploads().await?;
        for (id, dataset) in uploads {
            let Some(dataset) = self.store.read().dataset(dataset).await? else { continue };
            if let Some(upload) = self.lock_upload(id, dataset).await? {
                upload.settle().await?;
            }
        }
        Ok(())
    }
}

impl Upload {
    async fn unpack(&self, archive: PathBuf) -> Result<()> {
        let (dir, dataset) = (self.dir.clone(), self.dataset.clone());
        let unpacked = self.service.blocking(move |service| {
            let limits = &service.config.limits;
            let limits =
                archive::Limits { max_bytes: limits.max_unpacked_bytes, max_entries: limits.max_archive_entries };
            let (file, staging) = (File::open(&archive)?, dir.join("unpacking"));
            // Unlinked, the archive need never reach the disk when the unpacked files are synced.
            fs::remove_file(archive)?;
            archive::unpack(file, &staging, &limits, &catalog::layout::expected_names(&dataset.kind))?;
            archive::check_merge(&staging, &service.layout.dataset(&dataset))?;
            fs::rename(staging, dir.join("ready"))?;
            Ok(File::open(dir)?.sync_all()?)
        });
        unpacked.await
    }

    async fn settle(mut self) -> Result<()> {
        // Dropping it now would call the chores, which would fail the same way at once.
        let _lock = self.lock.take();
        let (ready, target) = (self.dir.join("ready"), self.service.layout.dataset(&self.dataset));
        let merged = self.service.blocking(move |service| {
            let is_ready = ready.try_exists()?;
            if is_ready {
                let _no_backup = service.layout.keep_backups_out()?;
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
        let mut session = self.service.store.write().await?;
        if let Some(dataset) = session.lock_dataset(self.dataset.id).await?.filter(|_| filled) {
            session.save_dataset(&Dataset { filled, updated_at: Timestamp::now(), ..dataset }).await?;
        }
        session.delete_upload(self.id).await?;
        self.service.commit_deletion(session, vec![self.dir.clone()]).await?;
        merged.map(drop)
    }
}

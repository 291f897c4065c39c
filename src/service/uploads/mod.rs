//! Getting an archive into a dataset, wholly or not at all.

pub mod resumable;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{Error, Result, Uploads, rules::require_owner, sources};
use crate::{
    domain::{
        dataset::Dataset,
        ids::{DatasetId, UploadId},
    },
    engine::upload::Upload,
    sys::files::remove_tree,
};

/// A stalled upload would otherwise hold the dataset's jobs for ever.
const STALL_LIMIT: Duration = Duration::from_secs(120);

impl Uploads<'_> {
    /// Adds an archive's files to a dataset, and answers once they are on disk.
    pub async fn upload(&self, id: DatasetId, body: BoxStream<'_, Result<Bytes>>) -> Result<Dataset> {
        let upload = self.begin_upload(id).await?;
        let archive = upload.dir.join("archive");
        let received = self.receive(body, &archive).await.map(|()| archive);
        self.complete_upload(upload, received).await
    }

    /// As [`Self::upload`], for an archive that is in the data folder already. It stays there.
    pub(in crate::service) async fn upload_file(&self, id: DatasetId, file: PathBuf) -> Result<Dataset> {
        let upload = self.begin_upload(id).await?;
        let archive = upload.dir.join("archive");
        let linked = self.engine.blocking(move |_| {
            fs::hard_link(&file, &archive).or_else(|_| fs::copy(&file, &archive).map(drop))?;
            Ok(archive)
        });
        self.complete_upload(upload, linked.await).await
    }

    async fn complete_upload(&self, upload: Upload, received: Result<PathBuf>) -> Result<Dataset> {
        let id = upload.dataset.id;
        // Once the bytes are in, the rest goes on even if the client has gone.
        let finished = tokio::spawn(async move {
            let unpacked = async { upload.unpack(received?).await }.await;
            let settled = upload.settle().await;
            unpacked.and(settled)
        });
        finished.await.map_err(anyhow::Error::from)??;
        self.access.datasets().get(id).await
    }

    /// Streams a body to a file.
    pub(in crate::service) async fn receive(&self, body: BoxStream<'_, Result<Bytes>>, path: &Path) -> Result<()> {
        self.receive_after(body, tokio::fs::File::create(path).await?, 0).await
    }

    /// As [`Self::receive`], to a file whose position is `size` bytes from its start.
    pub(in crate::service) async fn receive_after(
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

    pub(in crate::service) fn check_upload_size(&self, size: u64) -> Result<()> {
        let limit = self.engine.config.limits.max_upload_bytes;
        if size > limit {
            return Err(Error::TooLarge(format!(
                "the upload is larger than {limit} bytes; send it in parts, or raise `limits.max_upload_bytes`"
            )));
        }
        Ok(())
    }

    async fn begin_upload(&self, id: DatasetId) -> Result<Upload> {
        let dataset = self.access.datasets().get(id).await?;
        require_owner(self.caller, dataset.owner, "dataset")?;
        let upload = self.engine.lock_upload(UploadId::random(), dataset).await?;
        let upload = upload.ok_or_else(|| anyhow::anyhow!("a new upload's folder is locked"))?;
        let admitted = async {
            let mut session = self.engine.store.write().await?;
            let dataset = session.lock_dataset(id).await?.ok_or_else(|| Error::missing("dataset", id))?;
            sources::make_way_for_upload(&mut session, &dataset).await?;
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
}

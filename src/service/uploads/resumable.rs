//! Archives that arrive in pieces, over as many connections as it takes.
//!
//! One is named by its SHA-256. All who write to it therefore write the same bytes to the same places, so a
//! connection that is dead but not yet known to be needs no locking out. Nothing is synced either: the checksum
//! finds what a power cut has spoilt.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{
    domain::{dataset::Dataset, ids::DatasetId},
    service::{Error, Result, Uploads, rules::require_owner},
    storage::FileChunks,
    sys::files::if_present,
};

const LOCK_RETRY: Duration = Duration::from_millis(250);

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct UploadProgress {
    /// The offset at which to go on.
    pub received: u64,
    /// It has been unpacked, and the dataset has not changed since.
    pub done: bool,
}

struct Pieces {
    dataset: Dataset,
    checksum: String,
    file: PathBuf,
}

impl Pieces {
    /// Tells a client that missed the reply to its last request that there is nothing left to do.
    fn receipt(&self) -> PathBuf {
        self.file.with_extension("done")
    }

    async fn progress(&self) -> Result<UploadProgress> {
        let received = if_present(tokio::fs::metadata(&self.file).await)?.map_or(0, |file| file.len());
        let receipt = if_present(tokio::fs::read_to_string(self.receipt()).await)?;
        Ok(UploadProgress { received, done: receipt == Some(self.dataset.updated_at.to_string()) })
    }
}

impl Uploads<'_> {
    async fn pieces(&self, id: DatasetId, checksum: &str) -> Result<Pieces> {
        let dataset = self.access.datasets().get(id).await?;
        require_owner(self.caller, dataset.owner, "dataset")?;
        if checksum.len() != 64 || !checksum.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid(
                "an upload is named by its archive's SHA-256, as 64 hexadecimal digits".to_owned(),
            ));
        }
        let checksum = checksum.to_lowercase();
        Ok(Pieces { dataset, file: self.engine.layout.partial_uploads().join(format!("{id}-{checksum}")), checksum })
    }

    pub async fn progress(&self, id: DatasetId, checksum: &str) -> Result<UploadProgress> {
        self.pieces(id, checksum).await?.progress().await
    }

    /// `size` is that of the whole archive, which lets one that is too large be refused at its first piece.
    pub async fn add_piece(
        &self,
        (id, checksum): (DatasetId, &str),
        offset: u64,
        size: Option<u64>,
        body: BoxStream<'_, Result<Bytes>>,
    ) -> Result<UploadProgress> {
        let pieces = self.pieces(id, checksum).await?;
        self.check_upload_size(size.unwrap_or(offset))?;
        let received = pieces.progress().await?.received;
        if offset > received {
            return Err(Error::Conflict(format!("only {received} bytes have arrived; go on from that offset")));
        }
        tokio::fs::create_dir_all(self.engine.layout.partial_uploads()).await?;
        let file = tokio::fs::File::options().create(true).write(true).truncate(false).open(&pieces.file).await?;
        let mut file = file.into_std().await;
        file.seek(SeekFrom::Start(offset))?;
        self.receive_after(body, file.into(), offset).await?;
        pieces.progress().await
    }

    /// Adds the archive's files to the dataset. Safe to repeat, and goes on if the client has gone.
    pub async fn finish(&self, id: DatasetId, checksum: &str) -> Result<Dataset> {
        let file = self.pieces(id, checksum).await?.file;
        let archive = if_present(tokio::fs::File::options().read(true).write(true).open(file).await)?;
        let archive = match archive {
            Some(archive) => Some(lock(archive.into_std().await).await?),
            None => None,
        };
        // Looked at again, since whoever held the lock may have done the work.
        let pieces = self.pieces(id, checksum).await?;
        let progress = pieces.progress().await?;
        if progress.done {
            return Ok(pieces.dataset);
        }
        let nothing = || Error::Invalid("nothing has arrived under this checksum; send its pieces first".to_owned());
        let archive = archive.filter(|_| progress.received > 0).ok_or_else(nothing)?;
        let access = self.access.clone();
        let finished = tokio::spawn(async move {
            let unpacked = access.uploads().unpack_pieces(&pieces, archive.try_clone()?).await;
            // After a refusal that may pass, such as a job using the dataset, the bytes need not be sent again.
            if matches!(unpacked, Ok(_) | Err(Error::Invalid(_) | Error::TooLarge(_))) {
                if_present(tokio::fs::remove_file(&pieces.file).await)?;
            }
            archive.unlock()?;
            unpacked
        });
        finished.await.map_err(anyhow::Error::from)?
    }

    async fn unpack_pieces(&self, pieces: &Pieces, archive: File) -> Result<Dataset> {
        let expected = pieces.checksum.clone();
        let checked = self.engine.blocking(move |_| {
            let (size, mut hash) = (archive.metadata()?.len(), Sha256::new());
            for chunk in FileChunks::new(archive, 0..size) {
                hash.update(chunk?);
            }
            if hex::encode(hash.finalize()) == expected {
                return Ok(());
            }
            Err(Error::Invalid(format!(
                "the {size} bytes that arrived do not have the checksum {expected}, as when files change while they \
                 are sent; upload them again"
            )))
        });
        checked.await?;
        let dataset = self.upload_file(pieces.dataset.id, pieces.file.clone()).await?;
        tokio::fs::write(pieces.receipt(), dataset.updated_at.to_string()).await?;
        Ok(dataset)
    }
}

/// Waits without a thread, so that a request that is dropped leaves nothing behind.
async fn lock(file: File) -> io::Result<File> {
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(fs::TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
            Err(fs::TryLockError::Error(error)) => return Err(error),
        }
    }
}

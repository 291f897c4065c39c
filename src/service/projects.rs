//! Storing the caller's projects. Even an admin has only their own, so nobody learns what another has sent.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
};

use bytes::Bytes;
use futures_util::{StreamExt, future, stream::BoxStream};
use ring::digest::{Context, SHA256};
use serde::Serialize;

use super::{Error, Projects, Result};
use crate::{
    domain::project::{MAX_BYTES, MAX_ENTRIES, check_id},
    storage::archive::{Limits, UnpackError},
};

/// Leaves room for a tar's headers. No more is read.
const MAX_ARCHIVE_BYTES: u64 = MAX_BYTES + MAX_ENTRIES * 2048;

#[derive(Serialize, utoipa::ToSchema)]
pub struct StoredProject {
    /// The SHA-256 of its archive.
    id: String,
    files: usize,
    /// Of the unpacked files together.
    bytes: u64,
}

impl Projects<'_> {
    pub async fn get(&self, id: String) -> Result<StoredProject> {
        check_id(&id).map_err(Error::Invalid)?;
        let shelf = self.engine.shelf(self.caller.user.id);
        let found = self.engine.blocking(move |_| {
            if !shelf.keep(&id)? {
                return Err(Error::missing("project", id));
            }
            let index = shelf.index(&id)?;
            Ok(StoredProject { id, files: index.sizes().count(), bytes: index.sizes().sum() })
        });
        found.await
    }

    /// Answers once the files are on disk.
    pub async fn add(&self, body: BoxStream<'_, Result<Bytes>>) -> Result<StoredProject> {
        let archive = self.engine.blocking(|engine| {
            fs::create_dir_all(engine.layout.partial_uploads())?;
            Ok(tempfile::NamedTempFile::new_in(engine.layout.partial_uploads())?.into_temp_path())
        });
        let (archive, owner, mut received) = (archive.await?, self.caller.user.id, 0);
        // The start of a tar that is too large is still unpacked, which finds the files to blame.
        let body = body.take_while(move |chunk| {
            let has_room = received <= MAX_ARCHIVE_BYTES;
            received += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
            future::ready(has_room)
        });
        self.access.uploads().receive(body.boxed(), &archive).await?;
        let added = self.engine.unpacking(owner, move |engine| {
            let file = File::open(&archive)?;
            // Unlinked, the archive need never reach the disk when the unpacked files are synced.
            archive.close()?;
            let (id, is_cut) = (checksum(&file)?, file.metadata()?.len() > MAX_ARCHIVE_BYTES);
            let Limits { max_bytes, max_entries } = engine.unpack_rules(None).limits;
            let limits = Limits { max_bytes: max_bytes.min(MAX_BYTES), max_entries: max_entries.min(MAX_ENTRIES) };
            match engine.shelf(owner).add(&id, file, limits) {
                Err(UnpackError::Invalid(_)) if is_cut => Err(Error::TooLarge(
                    "a project may hold 1 GiB, and this archive is larger; send data as a dataset".to_owned(),
                )),
                added => Ok(added.map(|()| id)?),
            }
        });
        self.get(added.await?).await
    }
}

fn checksum(file: &File) -> io::Result<String> {
    let (mut file, mut hash) = (BufReader::with_capacity(256 << 10, file), Context::new(&SHA256));
    while let chunk @ [_, ..] = file.fill_buf()? {
        let count = chunk.len();
        hash.update(chunk);
        file.consume(count);
    }
    Ok(hex::encode(hash.finish()))
}

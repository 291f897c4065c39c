//! Streams one remote file to disk, going on from where an earlier try or an earlier server stopped.

use std::{io::SeekFrom, path::Path};

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream::BoxStream};
use tokio::{
    fs::OpenOptions,
    io::{AsyncSeekExt, AsyncWriteExt},
};

use super::{Fault, FaultKind, Meter, Result, pause_before_retry};
use crate::sys::files::if_present;

const CHUNKS_PER_WRITE: usize = 16;

pub(super) struct Body {
    /// The offset that was asked for, or zero.
    pub start: u64,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

pub struct Download<'a> {
    pub file: &'a Path,
    pub max_bytes: u64,
    pub retries: u32,
    pub meter: &'a Meter,
}

impl<'a> Download<'a> {
    /// `open` asks for the bytes from an offset on. A try that gets further than any before it uses up no retry.
    pub(super) async fn run(&self, open: &(dyn Fn(u64) -> BoxFuture<'a, Result<Body>> + Sync)) -> Result<()> {
        let (mut counted, mut furthest, mut retried) = (0, 0, 0);
        loop {
            let size = if_present(tokio::fs::metadata(self.file).await)?.map_or(0, |file| file.len());
            self.count(&mut counted, size);
            let fault = match async { self.write(open(size).await?, &mut counted).await }.await {
                Ok(()) => break,
                Err(fault) if fault.kind == FaultKind::Passing => fault,
                Err(fault) => return Err(fault),
            };
            if counted > furthest {
                (furthest, retried) = (counted, 0);
            }
            pause_before_retry(fault, retried, self.retries).await?;
            retried += 1;
        }
        self.meter.update(|progress| progress.files += 1);
        Ok(())
    }

    async fn write(&self, Body { start, chunks }: Body, counted: &mut u64) -> Result<()> {
        // Not opened to append: a server that has lost its lease may still write the same bytes to the same place.
        let mut file = OpenOptions::new().write(true).create(true).truncate(start == 0).open(self.file).await?;
        file.seek(SeekFrom::Start(start)).await?;
        self.count(counted, start);
        // Whatever has come is written at once, so a server that is killed during a stall loses none of it.
        let mut batches = chunks.ready_chunks(CHUNKS_PER_WRITE);
        let copied = async {
            while let Some(batch) = batches.next().await {
                let bytes = batch.iter().map_while(|chunk| chunk.as_deref().ok()).collect::<Vec<_>>().concat();
                self.count(counted, *counted + bytes.len() as u64);
                if *counted > self.max_bytes {
                    return Err(too_large(self.max_bytes));
                }
                file.write_all(&bytes).await?;
                batch.into_iter().try_for_each(|chunk| chunk.map(drop))?;
            }
            Ok(())
        };
        let copied = copied.await;
        file.flush().await?;
        copied
    }

    fn count(&self, counted: &mut u64, size: u64) {
        self.meter.update(|progress| progress.bytes = progress.bytes + size - *counted);
        *counted = size;
    }
}

pub(super) fn too_large(max_bytes: u64) -> Fault {
    Fault::new(format!("it is larger than {max_bytes} bytes; an admin can raise `limits.max_upload_bytes`"))
}

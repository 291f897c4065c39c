//! Blocking reads as an async stream.

use std::io;

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::task::{JoinHandle, spawn_blocking};

pub type Chunks = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>;

/// Reads one chunk while the one before it is sent. No thread waits for a slow client.
pub fn read_ahead(chunks: Chunks) -> BoxStream<'static, io::Result<Bytes>> {
    fn read(mut chunks: Chunks) -> JoinHandle<Option<(io::Result<Vec<u8>>, Chunks)>> {
        spawn_blocking(move || Some((chunks.next()?, chunks)))
    }
    stream::try_unfold(read(chunks), |reading| async {
        let Some((chunk, rest)) = reading.await? else { return Ok(None) };
        let chunk = chunk.inspect_err(|error| tracing::warn!(%error, "a download was cut short"))?;
        io::Result::Ok(Some((chunk.into(), read(rest))))
    })
    .boxed()
}

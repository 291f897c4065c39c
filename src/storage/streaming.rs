//! Blocking reads as an async stream, in memory that clients who stop reading cannot blow up.

use std::io;

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    task::{JoinHandle, spawn_blocking},
};

/// Large enough that system calls and thread hand-overs cost little.
pub(super) const LARGE_CHUNK_BYTES: usize = 1 << 20;
/// What a download gets while the large chunks are all held, by clients that may never take them.
pub(super) const SMALL_CHUNK_BYTES: usize = 32 << 10;
static LARGE_CHUNKS: Semaphore = Semaphore::const_new(32);

pub trait Chunks: Send {
    /// About `size` bytes, or `None` at the end. Blocks.
    fn read_chunk(&mut self, size: usize) -> io::Result<Option<Vec<u8>>>;
}

/// Small pieces of text, as of a long JSON list.
pub struct Pieces(pub Box<dyn Iterator<Item = io::Result<String>> + Send>);

impl Chunks for Pieces {
    fn read_chunk(&mut self, _: usize) -> io::Result<Option<Vec<u8>>> {
        let mut chunk = Vec::new();
        while chunk.len() < SMALL_CHUNK_BYTES
            && let Some(piece) = self.0.next()
        {
            chunk.extend_from_slice(piece?.as_bytes());
        }
        Ok((!chunk.is_empty()).then_some(chunk))
    }
}

/// Holds its permit until the connection has sent it.
struct Chunk {
    bytes: Vec<u8>,
    _permit: Option<SemaphorePermit<'static>>,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads one chunk while the one before it is sent. No thread waits for a slow client.
pub fn read_ahead(chunks: Box<dyn Chunks>) -> BoxStream<'static, io::Result<Bytes>> {
    type Read = io::Result<Option<(Bytes, Box<dyn Chunks>)>>;
    fn read(mut chunks: Box<dyn Chunks>) -> JoinHandle<Read> {
        spawn_blocking(move || {
            let permit = LARGE_CHUNKS.try_acquire().ok();
            let size = if permit.is_some() { LARGE_CHUNK_BYTES } else { SMALL_CHUNK_BYTES };
            Ok(chunks.read_chunk(size)?.map(|bytes| {
                let _permit = permit.filter(|_| bytes.capacity() > 2 * SMALL_CHUNK_BYTES);
                (Bytes::from_owner(Chunk { bytes, _permit }), chunks)
            }))
        })
    }
    stream::try_unfold(read(chunks), |reading| async {
        let next = reading.await?.inspect_err(|error| tracing::warn!(%error, "a download was cut short"))?;
        io::Result::Ok(next.map(|(chunk, rest)| (chunk, read(rest))))
    })
    .boxed()
}

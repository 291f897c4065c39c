//! Following a log as it grows.
//!
//! One tailer per file keeps its newest bytes in memory, and followers that keep up share them. A follower owns
//! nothing but its offset: one that falls behind reads the file, so it loses nothing and delays no one. A queue
//! per follower would have had to grow, block or drop.

use std::{
    collections::{HashMap, VecDeque},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock, PoisonError, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, future::BoxFuture, stream};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    CHUNK,
    hints::{Hints, Watch},
    open_if_present, read_from,
};
use crate::sys::tasks;

const RECENT_BYTES: u64 = 4 * CHUNK as u64;
const RECENT_CHUNKS: usize = 512;
/// Lines written within this time go out together, so that a chatty job does not wake every follower for each.
const GATHER: Duration = Duration::from_millis(5);
/// With no hint, the wait between looks doubles from the first to the second for as long as nothing is new.
const BUSY_POLL: Duration = Duration::from_millis(20);
const QUIET_POLL: Duration = Duration::from_secs(1);
/// A thousand followers catching up must not take a thousand threads.
const FILE_READERS: usize = 8;

#[derive(Clone, Default)]
pub struct Hub(Arc<Shared>);

struct Shared {
    tailers: Mutex<HashMap<PathBuf, Weak<Tailer>>>,
    hints: OnceLock<Option<Arc<Hints>>>,
    file_readers: Semaphore,
}

impl Default for Shared {
    fn default() -> Self {
        Self { tailers: Mutex::default(), hints: OnceLock::new(), file_readers: Semaphore::new(FILE_READERS) }
    }
}

impl Hub {
    /// The log's bytes from `offset`. Once `ended` resolves, the stream gives all that the file holds and ends.
    /// The file need not exist yet.
    pub fn follow(
        &self,
        path: PathBuf,
        offset: u64,
        ended: impl Future<Output = ()> + Send + 'static,
    ) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
        let follower = Follower { hub: self.clone(), path, offset, ended: Some(ended.boxed()), tailer: None };
        stream::try_unfold(follower, |mut follower| async move {
            let chunk = follower.next_chunk().await?;
            follower.offset += chunk.len() as u64;
            Ok((!chunk.is_empty()).then_some((chunk, follower)))
        })
    }

    fn tailer(&self, path: &Path) -> Arc<Tailer> {
        let mut tailers = self.0.tailers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tailer) = tailers.get(path).and_then(Weak::upgrade) {
            return tailer;
        }
        tailers.retain(|_, tailer| tailer.strong_count() > 0);
        let hints = self.0.hints.get_or_init(|| {
            Hints::new()
                .inspect_err(|error| tracing::warn!(%error, "no inotify; logs will be polled"))
                .ok()
                .map(Arc::new)
        });
        let (sender, recent) = watch::channel(Recent::default());
        let task = AbortOnDropHandle::new(tasks::spawn(tail(path.into(), hints.clone(), sender)));
        let tailer = Arc::new(Tailer { recent, _task: task });
        tailers.insert(path.to_owned(), Arc::downgrade(&tailer));
        tailer
    }

    async fn read(&self, path: &Path, offset: u64) -> io::Result<Bytes> {
        let _turn = self.0.file_readers.acquire().await.map_err(io::Error::other)?;
        let path = path.to_owned();
        spawn_blocking(move || match open_if_present(&path)? {
            Some(file) => read_from(&file, offset, CHUNK).map(Bytes::from),
            None => Ok(Bytes::new()),
        })
        .await?
    }
}

struct Follower {
    hub: Hub,
    path: PathBuf,
    offset: u64,
    /// `None` once it has resolved.
    ended: Option<BoxFuture<'static, ()>>,
    /// Taken on first need, so that reading a finished log starts none.
    tailer: Option<Arc<Tailer>>,
}

impl Follower {
    /// Empty when there will be no more.
    async fn next_chunk(&mut self) -> io::Result<Bytes> {
        if let Some(ended) = &mut self.ended {
            let Self { hub, path, offset, tailer, .. } = self;
            let grown = async { tailer.get_or_insert_with(|| hub.tailer(path)).wait_past(*offset).await };
            tokio::select! {
                biased;
                () = ended => self.ended = None,
                in_memory = grown => if let Some(chunk) = in_memory? { return Ok(chunk) },
            }
        }
        self.hub.read(&self.path, self.offset).await
    }
}

/// Lives as long as it has a follower.
struct Tailer {
    recent: watch::Receiver<Recent>,
    _task: AbortOnDropHandle<()>,
}

impl Tailer {
    /// Waits until the file is longer than `offset`, and gives the bytes there if they are still in memory.
    async fn wait_past(&self, offset: u64) -> io::Result<Option<Bytes>> {
        let mut recent = self.recent.clone();
        let recent = recent.wait_for(|recent| recent.end > offset).await.map_err(io::Error::other)?;
        let next = recent.chunks.partition_point(|(start, _)| *start <= offset);
        Ok(next.checked_sub(1).map(|index| {
            let (start, chunk) = &recent.chunks[index];
            chunk.slice((offset - start) as usize..)
        }))
    }
}

/// The newest chunks with their offsets, contiguous up to `end`.
#[derive(Default)]
struct Recent {
    chunks: VecDeque<(u64, Bytes)>,
    end: u64,
}

impl Recent {
    fn push(&mut self, start: u64, chunk: Bytes) {
        if start != self.end {
            self.chunks.clear();
        }
        self.end = start + chunk.len() as u64;
        self.chunks.push_back((start, chunk));
        while self.chunks.len() > RECENT_CHUNKS || self.end - self.chunks[0].0 > RECENT_BYTES {
            self.chunks.pop_front();
        }
    }
}

async fn tail(path: Arc<Path>, hints: Option<Arc<Hints>>, recent: watch::Sender<Recent>) {
    let mut watch: Option<Watch> = None;
    let mut poll = BUSY_POLL;
    loop {
        let (path, hints, end) = (path.clone(), hints.clone(), recent.borrow().end);
        let look = spawn_blocking(move || {
            let watch = watch.filter(|watch| watch.is_on_file).or_else(|| hints?.watch(&path));
            (watch, read_news(&path, end))
        });
        let Ok((renewed, news)) = look.await else { return };
        watch = renewed;
        // A failed read is tried again here; a follower reports it when it reads the file itself.
        if let Ok(Some((start, chunk))) = news {
            let is_full = chunk.len() == CHUNK;
            recent.send_modify(|recent| recent.push(start, chunk));
            if is_full {
                continue;
            }
            poll = BUSY_POLL;
            sleep(GATHER).await;
        }
        match &mut watch {
            Some(watch) => drop(timeout(poll, watch.changed()).await),
            None => sleep(poll).await,
        }
        poll = (poll * 2).min(QUIET_POLL);
    }
}

/// The next chunk after `end`, skipping what would not fit in memory anyway. The file is opened each time because
/// that is what makes an NFS client ask for its length again.
fn read_news(path: &Path, end: u64) -> io::Result<Option<(u64, Bytes)>> {
    let Some(file) = open_if_present(path)? else { return Ok(None) };
    let start = end.max(file.metadata()?.len().saturating_sub(RECENT_BYTES));
    let chunk = read_from(&file, start, CHUNK)?;
    Ok((!chunk.is_empty()).then(|| (start, chunk.into())))
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write};

    use futures_util::{StreamExt, TryStreamExt};
    use tokio_util::sync::CancellationToken;

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(120);

    fn append(path: &Path, bytes: &[u8]) {
        fs::File::options().create(true).append(true).open(path).unwrap().write_all(bytes).unwrap();
    }

    async fn checksum(log: impl Stream<Item = io::Result<Bytes>>) -> u32 {
        let sum = log.try_fold(crc32fast::Hasher::new(), |mut sum, chunk| async move {
            sum.update(&chunk);
            Ok(sum)
        });
        timeout(DEADLINE, sum).await.unwrap().unwrap().finalize()
    }

    #[tokio::test]
    async fn a_log_is_followed_from_before_its_folder_exists_with_or_without_hints() {
        let without_hints = Hub::default();
        without_hints.0.hints.get_or_init(|| None);
        for hub in [Hub::default(), without_hints] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("job/log");
            let ended = CancellationToken::new();
            let mut log = hub.follow(path.clone(), 0, ended.clone().cancelled_owned()).boxed();
            assert!(log.next().now_or_never().is_none());
            fs::create_dir(dir.path().join("job")).unwrap();
            for line in ["one\n", "two"] {
                append(&path, line.as_bytes());
                assert_eq!(timeout(DEADLINE, log.next()).await.unwrap().unwrap().unwrap(), line);
            }
            append(&path, b"last words");
            ended.cancel();
            assert_eq!(checksum(log).await, crc32fast::hash(b"last words"));
        }
    }

    #[tokio::test]
    async fn a_stalled_follower_loses_nothing_and_holds_back_none_of_a_thousand() {
        let (hub, dir, ended) = (Hub::default(), tempfile::tempdir().unwrap(), CancellationToken::new());
        let path = dir.path().join("log");
        let follow = || hub.follow(path.clone(), 0, ended.clone().cancelled_owned()).boxed();
        let mut stalled = follow();
        assert!(stalled.next().now_or_never().is_none());
        let others: Vec<_> = (0..1000).map(|_| tokio::spawn(checksum(follow()))).collect();
        let tailer = hub.tailer(&path);
        let mut written = Vec::new();
        for round in 0..20 {
            let lines = format!("line {round}\n").repeat(3000);
            append(&path, lines.as_bytes());
            written.extend(lines.bytes());
            tailer.wait_past(written.len() as u64 - 1).await.unwrap();
        }
        let held: usize = tailer.recent.borrow().chunks.iter().map(|(_, chunk)| chunk.len()).sum();
        assert!(held as u64 <= RECENT_BYTES && held < written.len());
        ended.cancel();
        for follower in others {
            assert_eq!(follower.await.unwrap(), crc32fast::hash(&written));
        }
        assert_eq!(checksum(stalled).await, crc32fast::hash(&written));
        assert_eq!(Arc::strong_count(&tailer), 1);
    }

    #[tokio::test]
    async fn a_finished_log_is_read_from_any_offset_without_a_tailer() {
        let (hub, file) = (Hub::default(), tempfile::NamedTempFile::new().unwrap());
        append(file.path(), b"abcdef");
        for (offset, rest) in [(2, "cdef"), (6, ""), (u64::MAX, "")] {
            let log = hub.follow(file.path().to_owned(), offset, async {});
            assert_eq!(checksum(log).await, crc32fast::hash(rest.as_bytes()));
        }
        assert!(hub.0.tailers.lock().unwrap().is_empty());
    }
}

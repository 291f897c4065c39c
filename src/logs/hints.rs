//! Word from the kernel that a file has changed. Only a hint: writes from other hosts raise no event on NFS.
//!
//! One inotify instance serves every file, because a user may have only 128 instances by default.

use std::{
    collections::HashMap,
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::sys::tasks;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::{io::unix::AsyncFd, sync::watch};
use tokio_util::task::AbortOnDropHandle;

pub struct Hints {
    instance: Arc<Instance>,
    _reader: AbortOnDropHandle<()>,
}

struct Instance {
    fd: AsyncFd<OwnedFd>,
    watches: Mutex<HashMap<i32, watch::Sender<()>>>,
}

pub struct Watch {
    instance: Arc<Instance>,
    descriptor: i32,
    events: watch::Receiver<()>,
    /// False while a folder above the file is watched in its place.
    pub is_on_file: bool,
}

impl Hints {
    pub fn new() -> io::Result<Self> {
        let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        // SAFETY: an `OwnedFd` keeps the same open descriptor until it is dropped.
        let fd = unsafe { AsyncFd::register(fd) }?;
        let instance = Arc::new(Instance { fd, watches: Mutex::default() });
        let reader = AbortOnDropHandle::new(tasks::spawn(instance.clone().dispatch()));
        Ok(Self { instance, _reader: reader })
    }

    /// Watches the file or, until it exists, the nearest folder that does. Blocks.
    pub fn watch(&self, path: &Path) -> Option<Watch> {
        let existing = path.ancestors().find(|candidate| candidate.exists())?;
        let is_on_file = existing == path;
        let flags = if is_on_file { WatchFlags::MODIFY } else { WatchFlags::CREATE | WatchFlags::MOVED_TO };
        let mut watches = self.instance.watches();
        let descriptor = inotify::add_watch(&self.instance.fd, existing, flags).ok()?;
        let events = watches.entry(descriptor).or_default().subscribe();
        Some(Watch { instance: self.instance.clone(), descriptor, events, is_on_file })
    }
}

impl Instance {
    fn watches(&self) -> MutexGuard<'_, HashMap<i32, watch::Sender<()>>> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn dispatch(self: Arc<Self>) {
        while let Ok(mut ready) = self.fd.readable().await {
            // Cleared first, so that an event which arrives during the reads wakes this loop again.
            ready.clear_ready();
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut reader = inotify::Reader::new(&self.fd, &mut buffer);
            while let Ok(event) = reader.next() {
                if let Some(watchers) = self.watches().get(&event.wd()) {
                    watchers.send_replace(());
                }
            }
        }
    }
}

impl Watch {
    pub async fn changed(&mut self) {
        if self.events.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watches = self.instance.watches();
        // Let go of the channel under the lock, so that exactly one watcher finds itself the last.
        self.events = watch::channel(()).1;
        if watches.get(&self.descriptor).is_some_and(watch::Sender::is_closed) {
            watches.remove(&self.descriptor);
            // Fails only if the kernel has already dropped the watch with its file.
            let _ = inotify::remove_watch(&self.instance.fd, self.descriptor);
        }
    }
}

//! Keeps long computations from holding up the requests that share their thread.

/// Work on less input than this costs less than moving it would.
const SMALL_BYTES: usize = 16 << 10;

/// Hands this thread's other tasks to another thread until `work` is done. Unlike `spawn_blocking`, it may borrow.
pub fn aside<T>(work: impl FnOnce() -> T) -> T {
    tokio::task::block_in_place(work)
}

/// For work that grows with the size of its input.
pub fn aside_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > SMALL_BYTES { aside(work) } else { work() }
}

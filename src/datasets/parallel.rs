//! Reading many small files at once.

use std::{panic::resume_unwind, thread};

/// Reading headers waits on the disk more than on a core, but one dataset must not take a whole server.
const MOST_THREADS: usize = 8;
const LEAST_THREADS: usize = 4;
const LEAST_EACH: usize = 16;

/// The results are in the order of the items.
pub fn map<'a, T: Sync, R: Send>(items: &'a [T], work: impl Fn(&'a T) -> R + Sync) -> Vec<R> {
    let threads = thread::available_parallelism().map_or(1, usize::from).clamp(LEAST_THREADS, MOST_THREADS);
    let each = items.len().div_ceil(threads).max(LEAST_EACH);
    if items.len() <= each {
        return items.iter().map(work).collect();
    }
    thread::scope(|scope| {
        let work = &work;
        let started: Vec<_> =
            items.chunks(each).map(|part| scope.spawn(move || part.iter().map(work).collect::<Vec<_>>())).collect();
        started.into_iter().flat_map(|part| part.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

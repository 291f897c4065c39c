//! Starts tasks behind a box. Otherwise tokio's machinery is compiled again for each place that starts one.

use std::any::Any;

use futures_util::FutureExt;
use tokio::task::{JoinError, JoinHandle};

pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(task.boxed())
}

/// Runs work that blocks off the async threads.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, JoinError> {
    let work: Box<dyn FnOnce() -> Box<dyn Any + Send> + Send> = Box::new(move || Box::new(work()));
    let outcome = tokio::task::spawn_blocking(work).await?;
    Ok(*outcome.downcast().expect("the box holds what the work gave"))
}

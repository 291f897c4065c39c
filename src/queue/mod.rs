//! Which queued jobs start, and why the others wait. It decides, and changes nothing.

mod decide;
mod plan;
mod reader;

pub use decide::NextStep;
pub use reader::{QueueReader, QueueSnapshot};

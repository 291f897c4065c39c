//! Users' projects: each is unpacked once, and copied into the folder of every job that runs it.
//!
//! Copies and not links, since a job may write into its files.

mod index;
mod shelf;
mod working_copy;

pub use shelf::Shelf;
pub use working_copy::WorkingCopy;

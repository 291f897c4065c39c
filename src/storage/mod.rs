//! Files in the data folder: unpacking uploads, and reading what jobs left behind.
//!
//! Everything here blocks. Call it from a blocking thread.

pub mod archive;
mod bundle;
mod folder;
mod in_place;
mod layout;
mod streaming;

pub use bundle::Bundle;
pub use folder::{Entry, FileChunks, Folder};
pub use in_place::Roots;
pub use layout::Layout;
pub use streaming::{Chunks, read_ahead};

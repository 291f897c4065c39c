//! Files in the data folder: unpacking uploads, and reading what jobs left behind.
//!
//! Everything here blocks. Call it from a blocking thread.

pub mod archive;
mod bundle;
mod checkpoint;
mod finder;
mod folder;
mod in_place;
mod layout;
pub mod project;
mod reading;
mod streaming;
mod walk;

pub use bundle::{Bundle, TOO_MANY_FILES};
pub use checkpoint::Extent;
pub use finder::Finder;
pub use folder::Folder;
pub use in_place::Roots;
pub use layout::Layout;
pub use reading::{CHANGED, FileChunks, Version, VersionReader};
pub use streaming::{Chunks, Pieces, read_ahead};
pub use walk::{Entry, Found, Reason, Skipped, Walk};

//! The things the service is about, and the rules that hold between them. No I/O.

pub mod failure;
pub mod ids;
pub mod program;
pub mod resources;
pub mod secret;
pub mod time;

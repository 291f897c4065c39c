//! The HTTP API.

pub mod transfer;

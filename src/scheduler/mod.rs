//! Deciding which jobs run, and carrying that out.

pub mod plan;

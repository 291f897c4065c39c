//! A self-hosted training job server that speaks NVIDIA's TAO Toolkit API.

mod domain;
mod executor;

fn main() {}

//! A self-hosted training job server that speaks NVIDIA's TAO Toolkit API.

mod api;
mod catalog;
mod diagnosis;
mod domain;
mod executor;
mod logs;
mod progress;
mod scheduler;
mod storage;
mod supervisor;
mod tls;

fn main() {}

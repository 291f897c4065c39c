//! A self-hosted training job server that speaks NVIDIA's TAO Toolkit API.

mod api;
mod automl;
mod catalog;
mod cli;
mod config;
mod diagnosis;
mod domain;
mod executor;
mod logs;
mod metrics;
mod progress;
mod queue;
mod remote;
mod runtime;
mod scheduler;
mod server;
mod service;
mod storage;
mod store;
mod supervisor;
mod sys;

fn main() -> std::process::ExitCode {
    cli::run()
}

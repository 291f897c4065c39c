//! A self-hosted training job server that speaks NVIDIA's TAO Toolkit API.

mod api;
mod automl;
mod backup;
mod catalog;
mod cli;
mod config;
mod connections;
mod dashboard;
mod diagnosis;
mod domain;
mod executor;
mod installation;
mod logs;
mod metrics;
mod progress;
mod remote;
mod scheduler;
mod server;
mod service;
mod storage;
mod store;
mod supervisor;
mod tls;
mod vault;

fn main() -> std::process::ExitCode {
    cli::run()
}

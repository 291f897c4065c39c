//! A job's log and results, under the names that TAO gives them.

use std::{collections::HashSet, path::Path};

use axum::{
    body::{Body, Bytes},
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};

use super::{
    Dialect,
    call::{Call, Result, invalid},
    job_view::JobStatus,
    progress, search_view,
};
use crate::{
    api::transfer,
    domain::job::Job,
    service::{Error, LogRequest},
    storage::{Bundle, Entry},
};

/// The log's name in a job's archive.
const ARCHIVED_LOG: &str = "logs_from_toolkit.txt";

/// What follows the program's output. Notebooks of version 1 read the log until a marker, and nothing else, so
/// every job that has stopped needs one, even if it never started. 5.0 waits for `EOF`, later ones for the other.
fn log_ending(dialect: Dialect, job: &Job) -> Vec<u8> {
    let failure = job.status.failure.as_ref().map(|failure| format!("\n{}\n", progress::explain(failure)));
    let marker = match JobStatus::of(dialect, job) {
        _ if dialect == Dialect::V2 => "",
        JobStatus::Done => "\nDone EOF\n",
        JobStatus::Error | JobStatus::Canceled => "\nError EOF\n",
        _ => "",
    };
    let old_marker = if dialect == Dialect::User && !marker.is_empty() { "EOF\n" } else { "" };
    [failure.as_deref().unwrap_or_default(), marker, old_marker].concat().into_bytes()
}

/// A fixed name, never a path: the 5.5 client waits until it sees exactly this.
fn log_name(dialect: Dialect, job: &Job) -> String {
    format!("{}logs/{}.txt", if dialect == Dialect::Orgs { "../" } else { "" }, job.id)
}

fn spec_name(job: &Job) -> String {
    format!("specs/{}.json", job.id)
}

pub async fn log(call: Call) -> Result<Response> {
    let job = search_view::chosen_trial(&call, call.job().await?).await?;
    whole_log(&call, &job).await
}

/// The job was read before its log is, so a marker never comes after a part of the log.
async fn whole_log(call: &Call, job: &Job) -> Result<Response> {
    let log = call.outputs().log(job.id, LogRequest::default()).await?;
    let mut ending = log_ending(call.dialect, job);
    if log.length == Some(0) && ending.is_empty() {
        ending = progress::JobResult::new(&call.jobs().report(job.clone()).await?).detailed_status.message.into();
    }
    let bytes = log.bytes.chain(stream::iter([Ok(Bytes::from(ending))]));
    let headers = [(header::CONTENT_TYPE, "text/plain; charset=utf-8"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(bytes)).into_response())
}

pub async fn list(call: Call) -> Result<Response> {
    let job = call.job().await?;
    let (id, results) = (job.id, call.outputs().results(job.id).await?);
    // Version 2 lists a bucket, which has no folders.
    let lists_folders = call.dialect < Dialect::V2;
    let name = move |entry: Entry| (lists_folders || !entry.is_dir).then(|| format!("{id}/{}", entry.path));
    let entries = results.into_iter().flat_map(|results| results.entries());
    let log = (call.flag("retrieve_logs") == Some(true)).then(|| log_name(call.dialect, &job));
    let spec = (call.flag("retrieve_specs") == Some(true)).then(|| spec_name(&job));
    let names = entries.filter_map(move |entry| entry.map(name).transpose()).chain(log.into_iter().chain(spec).map(Ok));
    Ok(transfer::json(transfer::json_array(names)).await?)
}

/// Which of a job's files go into an archive.
#[derive(Default)]
struct Selection {
    /// Files and folders of the results; `None` for all.
    paths: Option<HashSet<String>>,
    /// Each with its name in the archive.
    log: Option<String>,
    spec: Option<(String, Vec<u8>)>,
}

async fn bundle(call: &Call, job: &Job, selection: Selection) -> Result<Bundle> {
    let (results, log) = (call.outputs().results(job.id).await?, call.outputs().log_file(job.id).await?);
    let (top, ending) = (job.id.to_string(), log_ending(call.dialect, job));
    let may_grow = !job.status.state.is_at_rest();
    let built = transfer::build_bundle(move |bundle| {
        let is_selected = |path: &str| match &selection.paths {
            Some(paths) => Path::new(path).ancestors().filter_map(Path::to_str).any(|path| paths.contains(path)),
            None => path != ARCHIVED_LOG,
        };
        if let Some(results) = results {
            bundle.add_folder(&results, &top, may_grow, &is_selected)?;
        }
        match (&selection.log, log) {
            (Some(name), Some(log)) => bundle.add_file(name, log, ending)?,
            (Some(name), None) => bundle.add_bytes(name, ending),
            (None, _) => {}
        }
        if let Some((name, spec)) = selection.spec {
            bundle.add_bytes(&name, spec);
        }
        Ok(())
    });
    Ok(built.await?)
}

/// All of the results, and the log.
pub async fn archive(call: &Call, job: &Job) -> Result<Bundle> {
    bundle(call, job, Selection { log: Some(format!("{}/{ARCHIVED_LOG}", job.id)), ..Selection::default() }).await
}

async fn send(call: &Call, job: &Job, bundle: Bundle) -> Result<Response> {
    Ok(transfer::bundle(bundle, &format!("{}.tar.gz", job.id), &call.method, &call.headers).await?)
}

pub async fn download(call: Call) -> Result<Response> {
    let job = call.job().await?;
    // Clients append ranges until they have the size that they were first told, so the bytes must not change.
    if !job.status.state.is_at_rest() {
        let state = job.status.state.name();
        return Err(invalid(format!("the job is {state}; wait for it to stop, or use download_selective_files")));
    }
    send(&call, &job, archive(&call, &job).await?).await
}

pub async fn download_some(call: Call) -> Result<Response> {
    let job = call.job().await?;
    let (mut selection, mut paths) = (Selection::default(), HashSet::new());
    for name in call.values("file_lists") {
        if name.trim_start_matches("../") == log_name(Dialect::User, &job) {
            selection.log = Some(log_name(Dialect::User, &job));
        } else if name == spec_name(&job) {
            selection.spec = Some((spec_name(&job), format!("{:#}", call.jobs().spec(&job).await?).into()));
        } else {
            let inside = name.split_once(&job.id.to_string()).filter(|(above, _)| matches!(*above, "" | "results/"));
            paths.insert(inside.map_or(name, |(_, inside)| inside).trim_matches('/').to_owned());
        }
    }
    for (flag, best) in [("best_model", true), ("latest_model", false)] {
        if call.flag(flag) == Some(true) {
            paths.insert(call.outputs().checkpoint(job.id, best).await?);
        }
    }

    let results = call.outputs().results(job.id).await?;
    let found = call.outputs().find(results.clone(), paths.clone()).await?;
    if let Some(path) = paths.iter().find(|path| !path.is_empty() && !found.iter().any(|entry| entry.path == **path)) {
        return Err(Error::missing("file", format!("{path:?} in this job; list_files gives the names")).into());
    }
    let is_raw = call.flag("tar_files") == Some(false);
    match (&found[..], &selection.log, &selection.spec) {
        ([], None, None) if paths.is_empty() => Err(invalid("ask for `file_lists`, `best_model` or `latest_model`")),
        ([], Some(_), None) if is_raw => whole_log(&call, &job).await,
        ([], None, Some((_, spec))) if is_raw => Ok(spec.clone().into_response()),
        ([file], None, None) if is_raw && !file.is_dir => {
            let opened = call.outputs().file_in(results, file.path.clone()).await?;
            Ok(transfer::file(opened, &file.path, &call.method, &call.headers).await?)
        }
        _ => send(&call, &job, bundle(&call, &job, Selection { paths: Some(paths), ..selection }).await?).await,
    }
}

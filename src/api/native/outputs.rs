//! A job's curves, launch plan and results.

use axum::{
    Json,
    http::{HeaderMap, Method},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

use super::plan_view::PlanView;
use crate::{
    api::{extract::Path, routes::Binary, transfer},
    domain::{ids::JobId, time::Timestamp},
    progress::Progress,
    service::{Access, Error, Result},
    storage::{Bundle, Entry},
    sys::files::blocking,
};

/// A job's progress and curves, from its `status.json`
#[utoipa::path(get, path = "/taod/v1/jobs/{id}/metrics", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, body = Progress)))]
pub async fn metrics(access: Access, Path(id): Path<JobId>) -> Result<Response> {
    Ok(Json(&*access.outputs().progress(id).await?).into_response())
}

/// How a job was launched, or would be
#[utoipa::path(get, path = "/taod/v1/jobs/{id}/plan", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, body = PlanView)))]
pub async fn plan(access: Access, Path(id): Path<JobId>) -> Result<Json<PlanView>> {
    access.outputs().plan(id).await.map(|plan| Json(plan.into()))
}

#[derive(Serialize, ToSchema)]
pub struct FileList {
    files: Vec<FileEntry>,
}

#[derive(Serialize, ToSchema)]
struct FileEntry {
    path: String,
    size: u64,
    modified_at: Timestamp,
}

impl From<Vec<Entry>> for FileList {
    fn from(entries: Vec<Entry>) -> Self {
        let entry = |Entry { path, size, modified, .. }| FileEntry { path, size, modified_at: modified };
        Self { files: entries.into_iter().filter(|entry| !entry.is_dir).map(entry).collect() }
    }
}

/// List a job's results
#[utoipa::path(get, path = "/taod/v1/jobs/{id}/files", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, body = FileList)))]
pub async fn files(access: Access, Path(id): Path<JobId>) -> Result<Json<FileList>> {
    Ok(Json(access.outputs().entries(access.outputs().results(id).await?).await?.into()))
}

/// Download one result; takes HEAD and Range
#[utoipa::path(get, path = "/taod/v1/jobs/{id}/files/{path}", tag = "jobs", params(("id" = JobId, Path), ("path" = String, Path)),
    responses((status = "2XX", content((Binary = "application/octet-stream")))))]
pub async fn file(
    access: Access,
    Path((id, path)): Path<(JobId, String)>,
    method: Method,
    headers: HeaderMap,
) -> Result<Response> {
    let file = access.outputs().file_in(access.outputs().results(id).await?, path.clone()).await?;
    Ok(transfer::file(file, &path, &method, &headers).await?)
}

/// Download all of a job's results as a tar.gz; takes HEAD and Range
#[utoipa::path(get, path = "/taod/v1/jobs/{id}/archive", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = "2XX", content((Binary = "application/gzip")))))]
pub async fn archive(access: Access, Path(id): Path<JobId>, method: Method, headers: HeaderMap) -> Result<Response> {
    let results = access.outputs().results(id).await?;
    let bundle = blocking(move || {
        let mut bundle = Bundle::default();
        results.map(|results| bundle.add_folder(results, &id.to_string(), |_| true)).transpose()?;
        Ok(bundle)
    });
    Ok(transfer::bundle(bundle.await.map_err(Error::from)?, &format!("{id}.tar.gz"), &method, &headers))
}

//! Uploads that can be resumed: ask how much has arrived, send the rest in pieces, then have it unpacked.

use axum::{Json, body::Body};
use serde::Deserialize;
use utoipa::IntoParams;

use super::datasets::{DatasetView, view};
use crate::{
    api::{
        extract::{Path, Query, chunks},
        routes::Binary,
    },
    domain::ids::DatasetId,
    service::{Access, Result, UploadProgress},
};

/// How much of an archive has arrived
#[utoipa::path(get, path = "/taod/v1/datasets/{id}/uploads/{sha256}", tag = "datasets",
    params(("id" = DatasetId, Path), ("sha256" = String, Path)), responses((status = 200, body = UploadProgress)))]
pub async fn progress(access: Access, Path((id, checksum)): Path<(DatasetId, String)>) -> Result<Json<UploadProgress>> {
    access.uploads().progress(id, &checksum).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Place {
    /// Where in the archive these bytes begin; by default 0.
    offset: Option<u64>,
    /// The size of the whole archive, to have one that is too large refused at once.
    size: Option<u64>,
}

/// Send a piece of an archive; pieces are kept for a day after the last one
#[utoipa::path(put, path = "/taod/v1/datasets/{id}/uploads/{sha256}", tag = "datasets",
    params(("id" = DatasetId, Path), ("sha256" = String, Path), Place),
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 200, body = UploadProgress)))]
pub async fn piece(
    access: Access,
    Path((id, checksum)): Path<(DatasetId, String)>,
    Query(place): Query<Place>,
    body: Body,
) -> Result<Json<UploadProgress>> {
    access.uploads().add_piece((id, &checksum), place.offset.unwrap_or(0), place.size, chunks(body)).await.map(Json)
}

/// Check the archive against its checksum and add its files; answers once they are on disk
#[utoipa::path(post, path = "/taod/v1/datasets/{id}/uploads/{sha256}", tag = "datasets",
    params(("id" = DatasetId, Path), ("sha256" = String, Path)), responses((status = 200, body = DatasetView)))]
pub async fn finish(access: Access, Path((id, checksum)): Path<(DatasetId, String)>) -> Result<Json<DatasetView>> {
    Ok(Json(view(&access, access.uploads().finish(id, &checksum).await?)))
}

//! Datasets.

use std::collections::BTreeMap;

use axum::{
    Json,
    body::Body,
    extract::State,
    http::{HeaderMap, Method, StatusCode},
    response::Response,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{AboutChanges, outputs::FileList, replace, variables};
use crate::{
    api::{
        App,
        extract::{JsonBody, Path, chunks},
        routes::Binary,
        transfer,
    },
    domain::{
        about::About,
        dataset::{Dataset, PLAIN_FILES},
        ids::{DatasetId, UserId},
        job::Subject,
        time::Timestamp,
        user::Caller,
    },
    service::{NewDataset, Result, Service},
};

#[derive(Serialize, ToSchema)]
#[schema(as = Dataset)]
pub struct DatasetView {
    id: DatasetId,
    name: String,
    description: String,
    #[serde(rename = "type")]
    kind: String,
    format: String,
    /// The TAO release that defines its actions.
    release: Option<String>,
    /// `empty`, `arriving` or `ready`.
    state: &'static str,
    actions: Vec<String>,
    owner: UserId,
    public: bool,
    read_only: bool,
    env: BTreeMap<String, String>,
    created_at: Timestamp,
    updated_at: Timestamp,
}

pub fn view(service: &Service, caller: &Caller, dataset: Dataset) -> DatasetView {
    DatasetView {
        actions: service
            .network_of_dataset(&dataset)
            .map(|kind| kind.action_names_for(&dataset.format))
            .unwrap_or_default(),
        env: variables(&dataset.about.env, caller, dataset.owner),
        id: dataset.id,
        name: dataset.about.name,
        description: dataset.about.description,
        kind: dataset.kind,
        format: dataset.format,
        release: Some(dataset.release).filter(|release| !release.is_empty()),
        state: match (dataset.arriving, dataset.filled) {
            (true, _) => "arriving",
            (false, true) => "ready",
            (false, false) => "empty",
        },
        owner: dataset.owner,
        public: dataset.about.public,
        read_only: dataset.about.read_only,
        created_at: dataset.created_at,
        updated_at: dataset.updated_at,
    }
}

/// `type`, `format` and `release` are fixed at creation.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DatasetFields {
    name: Option<String>,
    description: Option<String>,
    /// A TAO dataset type, such as `image_classification`. By default `files`, which may hold anything.
    #[serde(rename = "type")]
    kind: Option<String>,
    format: Option<String>,
    release: Option<String>,
    public: Option<bool>,
    /// Guards against deletion.
    read_only: Option<bool>,
    /// For the dataset's own jobs.
    env: Option<BTreeMap<String, String>>,
}

impl DatasetFields {
    /// Gives the type, format and release.
    fn apply(self, about: &mut About) -> [Option<String>; 3] {
        let Self { name, description, public, read_only, env, .. } = self;
        AboutChanges { name, description, public, read_only, env }.apply(about);
        [self.kind, self.format, self.release]
    }
}

/// Create an empty dataset
#[utoipa::path(post, path = "/taod/v1/datasets", tag = "datasets", request_body = DatasetFields,
    responses((status = 201, body = DatasetView)))]
pub async fn create(
    State(service): App,
    caller: Caller,
    JsonBody(fields): JsonBody<DatasetFields>,
) -> Result<(StatusCode, Json<DatasetView>)> {
    let mut about = About::default();
    let [kind, format, release] = fields.apply(&mut about);
    let new = NewDataset { about, kind: kind.unwrap_or_else(|| PLAIN_FILES.to_owned()), format, release };
    Ok((StatusCode::CREATED, Json(view(&service, &caller, service.create_dataset(&caller, new).await?))))
}

#[derive(Serialize, ToSchema)]
pub struct DatasetList {
    datasets: Vec<DatasetView>,
}

/// List your own and the public datasets, newest first
#[utoipa::path(get, path = "/taod/v1/datasets", tag = "datasets", responses((status = 200, body = DatasetList)))]
pub async fn list(State(service): App, caller: Caller) -> Result<Json<DatasetList>> {
    let datasets = service.datasets(&caller).await?.into_iter().map(|dataset| view(&service, &caller, dataset));
    Ok(Json(DatasetList { datasets: datasets.collect() }))
}

/// Get a dataset
#[utoipa::path(get, path = "/taod/v1/datasets/{id}", tag = "datasets", params(("id" = DatasetId, Path)),
    responses((status = 200, body = DatasetView)))]
pub async fn get(State(service): App, caller: Caller, Path(id): Path<DatasetId>) -> Result<Json<DatasetView>> {
    Ok(Json(view(&service, &caller, service.dataset(&caller, id).await?)))
}

/// Change some of a dataset's fields
#[utoipa::path(patch, path = "/taod/v1/datasets/{id}", tag = "datasets", params(("id" = DatasetId, Path)),
    request_body = DatasetFields, responses((status = 200, body = DatasetView)))]
pub async fn update(
    State(service): App,
    caller: Caller,
    Path(id): Path<DatasetId>,
    JsonBody(fields): JsonBody<DatasetFields>,
) -> Result<Json<DatasetView>> {
    let updated = service.update_dataset(&caller, id, |dataset| {
        let [kind, format, release] = fields.apply(&mut dataset.about);
        replace(&mut dataset.kind, kind);
        replace(&mut dataset.format, format);
        replace(&mut dataset.release, release);
        Ok(())
    });
    Ok(Json(view(&service, &caller, updated.await?)))
}

/// Delete a dataset that nothing uses, with its files and its own jobs
#[utoipa::path(delete, path = "/taod/v1/datasets/{id}", tag = "datasets", params(("id" = DatasetId, Path)),
    responses((status = 200, description = "The dataset as it was", body = DatasetView)))]
pub async fn delete(State(service): App, caller: Caller, Path(id): Path<DatasetId>) -> Result<Json<DatasetView>> {
    Ok(Json(view(&service, &caller, service.delete_dataset(&caller, id).await?)))
}

/// Add the files of a zip or tar archive (`curl -T`); answers once they are on disk
#[utoipa::path(put, path = "/taod/v1/datasets/{id}/archive", tag = "datasets", params(("id" = DatasetId, Path)),
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 200, body = DatasetView)))]
pub async fn upload(
    State(service): App,
    caller: Caller,
    Path(id): Path<DatasetId>,
    body: Body,
) -> Result<Json<DatasetView>> {
    Ok(Json(view(&service, &caller, service.upload(&caller, id, chunks(body)).await?)))
}

/// List a dataset's files
#[utoipa::path(get, path = "/taod/v1/datasets/{id}/files", tag = "datasets", params(("id" = DatasetId, Path)),
    responses((status = 200, body = FileList)))]
pub async fn files(State(service): App, caller: Caller, Path(id): Path<DatasetId>) -> Result<Json<FileList>> {
    Ok(Json(service.entries(Some(service.dataset_folder(&caller, id).await?)).await?.into()))
}

/// Download one file of a dataset; takes HEAD and Range
#[utoipa::path(get, path = "/taod/v1/datasets/{id}/files/{path}", tag = "datasets",
    params(("id" = DatasetId, Path), ("path" = String, Path)),
    responses((status = "2XX", content((Binary = "application/octet-stream")))))]
pub async fn file(
    State(service): App,
    caller: Caller,
    Path((id, path)): Path<(DatasetId, String)>,
    method: Method,
    headers: HeaderMap,
) -> Result<Response> {
    let file = service.file_in(Some(service.dataset_folder(&caller, id).await?), path.clone()).await?;
    Ok(transfer::file(file, &path, &method, &headers).await)
}

/// The parameters and default spec of one of a dataset's actions
#[utoipa::path(get, path = "/taod/v1/datasets/{id}/schemas/{action}", tag = "datasets",
    params(("id" = DatasetId, Path), ("action" = String, Path)), responses((status = 200, body = Object)))]
pub async fn schema(
    State(service): App,
    caller: Caller,
    Path((id, action)): Path<(DatasetId, String)>,
) -> Result<Json<Value>> {
    service.schema(&caller, Subject::Dataset(id), &action).await.map(Json)
}

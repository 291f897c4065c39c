//! Workspaces.

use axum::{Json, http::StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::paging::ByName;
use crate::{
    api::{
        extract::{JsonBody, Path, Query},
        fields::set,
    },
    domain::{
        about::About,
        ids::{UserId, WorkspaceId},
        time::Timestamp,
        workspace::{Provider, Workspace},
    },
    service::{Access, NewBucket, Result, nullable},
};

#[derive(Serialize, ToSchema)]
#[schema(as = Workspace)]
pub struct WorkspaceView {
    id: WorkspaceId,
    name: String,
    description: String,
    bucket: Option<BucketView>,
    owner: UserId,
    created_at: Timestamp,
    updated_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Bucket)]
struct BucketView {
    provider: Provider,
    name: String,
    region: Option<String>,
    endpoint: Option<String>,
    /// Whether the credentials could write when they were checked. Results need that; datasets do not.
    writable: bool,
}

impl From<Workspace> for WorkspaceView {
    fn from(Workspace { id, owner, about, bucket, created_at, updated_at }: Workspace) -> Self {
        let bucket = bucket.map(|bucket| BucketView {
            provider: bucket.provider,
            name: bucket.name,
            region: bucket.region,
            endpoint: bucket.endpoint,
            writable: bucket.writable,
        });
        Self { id, name: about.name, description: about.description, bucket, owner, created_at, updated_at }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkspaceFields {
    name: Option<String>,
    description: Option<String>,
    /// Replaced whole, credentials included. Null removes it.
    #[serde(default, deserialize_with = "nullable")]
    bucket: Option<Option<BucketFields>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BucketFields {
    provider: Provider,
    /// In Azure, the container.
    name: String,
    /// For S3; by default us-east-1.
    region: Option<String>,
    /// By default the provider's own.
    endpoint: Option<String>,
    /// S3's access key, or Azure's account name. Never shown again.
    key_id: String,
    /// S3's secret key, or Azure's access key. Never shown again.
    secret: String,
}

impl From<BucketFields> for NewBucket {
    fn from(BucketFields { provider, name, region, endpoint, key_id, secret }: BucketFields) -> Self {
        Self { provider, name, region, endpoint, key_id: key_id.into(), secret: secret.into() }
    }
}

/// Create a workspace, once its credentials have been tried
#[utoipa::path(post, path = "/taod/v1/workspaces", tag = "workspaces", request_body = WorkspaceFields,
    responses((status = 201, body = WorkspaceView)))]
pub async fn create(
    access: Access,
    JsonBody(WorkspaceFields { name, description, bucket }): JsonBody<WorkspaceFields>,
) -> Result<(StatusCode, Json<WorkspaceView>)> {
    let about =
        About { name: name.unwrap_or_default(), description: description.unwrap_or_default(), ..About::default() };
    let workspace = access.workspaces().create(about, bucket.flatten().map(Into::into)).await?;
    Ok((StatusCode::CREATED, Json(workspace.into())))
}

#[derive(Serialize, ToSchema)]
pub struct WorkspaceList {
    workspaces: Vec<WorkspaceView>,
}

/// List your workspaces, newest first
#[utoipa::path(get, path = "/taod/v1/workspaces", tag = "workspaces", params(ByName),
    responses((status = 200, body = WorkspaceList)))]
pub async fn list(access: Access, Query(by_name): Query<ByName>) -> Result<Json<WorkspaceList>> {
    let workspaces = by_name.keep(access.workspaces().list().await?, |workspace| &workspace.about.name);
    Ok(Json(WorkspaceList { workspaces: workspaces.into_iter().map(Into::into).collect() }))
}

/// Get a workspace
#[utoipa::path(get, path = "/taod/v1/workspaces/{id}", tag = "workspaces", params(("id" = WorkspaceId, Path)),
    responses((status = 200, body = WorkspaceView)))]
pub async fn get(access: Access, Path(id): Path<WorkspaceId>) -> Result<Json<WorkspaceView>> {
    Ok(Json(access.workspaces().get(id).await?.into()))
}

/// Change some of a workspace's fields
#[utoipa::path(patch, path = "/taod/v1/workspaces/{id}", tag = "workspaces", params(("id" = WorkspaceId, Path)),
    request_body = WorkspaceFields, responses((status = 200, body = WorkspaceView)))]
pub async fn update(
    access: Access,
    Path(id): Path<WorkspaceId>,
    JsonBody(WorkspaceFields { name, description, bucket }): JsonBody<WorkspaceFields>,
) -> Result<Json<WorkspaceView>> {
    let workspaces = access.workspaces();
    let updated = workspaces.update(id, bucket.map(|bucket| bucket.map(Into::into)), |about| {
        set(&mut about.name, name);
        set(&mut about.description, description);
    });
    Ok(Json(updated.await?.into()))
}

/// Delete a workspace that no model uses; the bucket's objects stay
#[utoipa::path(delete, path = "/taod/v1/workspaces/{id}", tag = "workspaces", params(("id" = WorkspaceId, Path)),
    responses((status = 200, description = "The workspace as it was", body = WorkspaceView)))]
pub async fn delete(access: Access, Path(id): Path<WorkspaceId>) -> Result<Json<WorkspaceView>> {
    Ok(Json(access.workspaces().delete(id).await?.into()))
}

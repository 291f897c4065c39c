//! Users and their keys.

use axum::{Json, extract::State, http::StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{
        App,
        extract::{JsonBody, Path},
    },
    domain::{
        ids::{KeyId, UserId},
        user::{Caller, Key, User},
    },
    service::{Result, UserChanges},
};

/// Who the key belongs to
#[utoipa::path(get, path = "/taod/v1/me", tag = "users", responses((status = 200, body = User)))]
pub async fn me(caller: Caller) -> Json<User> {
    Json(caller.user)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUser {
    name: String,
    admin: Option<bool>,
    trusted: Option<bool>,
    max_gpus: Option<u32>,
    max_queued: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct CreatedUser {
    #[serde(flatten)]
    user: User,
    /// Shown this once.
    key: String,
}

/// Create a user with a first key. For admins
#[utoipa::path(post, path = "/taod/v1/users", tag = "users", request_body = NewUser, responses((status = 201, body = CreatedUser)))]
pub async fn create(
    State(service): App,
    caller: Caller,
    JsonBody(new): JsonBody<NewUser>,
) -> Result<(StatusCode, Json<CreatedUser>)> {
    let NewUser { name, admin, trusted, max_gpus, max_queued } = new;
    let changes =
        UserChanges { admin, trusted, disabled: None, max_gpus: Some(max_gpus), max_queued: Some(max_queued) };
    let (user, key) = service.create_user(&caller, name, changes).await?;
    Ok((StatusCode::CREATED, Json(CreatedUser { user, key: key.expose().to_owned() })))
}

#[derive(Serialize, ToSchema)]
pub struct UserList {
    users: Vec<User>,
}

/// List the users: all for an admin, otherwise yourself
#[utoipa::path(get, path = "/taod/v1/users", tag = "users", responses((status = 200, body = UserList)))]
pub async fn list(State(service): App, caller: Caller) -> Result<Json<UserList>> {
    Ok(Json(UserList { users: service.users(&caller).await? }))
}

/// Get a user
#[utoipa::path(get, path = "/taod/v1/users/{id}", tag = "users", params(("id" = UserId, Path)), responses((status = 200, body = User)))]
pub async fn get(State(service): App, caller: Caller, Path(id): Path<UserId>) -> Result<Json<User>> {
    service.user(&caller, id).await.map(Json)
}

/// Change a user's rights or limits, or disable them. For admins
#[utoipa::path(patch, path = "/taod/v1/users/{id}", tag = "users", params(("id" = UserId, Path)),
    request_body = UserChanges, responses((status = 200, body = User)))]
pub async fn update(
    State(service): App,
    caller: Caller,
    Path(id): Path<UserId>,
    JsonBody(changes): JsonBody<UserChanges>,
) -> Result<Json<User>> {
    service.update_user(&caller, id, changes).await.map(Json)
}

#[derive(Serialize, ToSchema)]
pub struct KeyList {
    keys: Vec<Key>,
}

/// List a user's keys, without their secrets
#[utoipa::path(get, path = "/taod/v1/users/{id}/keys", tag = "users", params(("id" = UserId, Path)),
    responses((status = 200, body = KeyList)))]
pub async fn keys(State(service): App, caller: Caller, Path(id): Path<UserId>) -> Result<Json<KeyList>> {
    Ok(Json(KeyList { keys: service.keys(&caller, id).await? }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    /// To tell it from the user's others.
    name: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct CreatedKey {
    #[serde(flatten)]
    record: Key,
    /// Shown this once.
    key: String,
}

/// Add a key
#[utoipa::path(post, path = "/taod/v1/users/{id}/keys", tag = "users", params(("id" = UserId, Path)),
    request_body = Option<NewKey>, responses((status = 201, body = CreatedKey)))]
pub async fn create_key(
    State(service): App,
    caller: Caller,
    Path(id): Path<UserId>,
    JsonBody(new): JsonBody<NewKey>,
) -> Result<(StatusCode, Json<CreatedKey>)> {
    let (record, key) = service.create_key(&caller, id, &new.name.unwrap_or_default()).await?;
    Ok((StatusCode::CREATED, Json(CreatedKey { record, key: key.expose().to_owned() })))
}

/// Revoke a key, and every login made with it
#[utoipa::path(delete, path = "/taod/v1/users/{id}/keys/{key}", tag = "users", params(("id" = UserId, Path), ("key" = KeyId, Path)),
    responses((status = 200, body = Key)))]
pub async fn revoke_key(
    State(service): App,
    caller: Caller,
    Path((id, key)): Path<(UserId, KeyId)>,
) -> Result<Json<Key>> {
    service.revoke_key(&caller, id, key).await.map(Json)
}

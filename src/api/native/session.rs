//! The dashboard's sign-in: a key is traded for a token, in a cookie that scripts cannot read.

use axum::{
    Json,
    extract::State,
    http::{HeaderMap, header},
    response::IntoResponse,
};

use crate::{
    api::{
        App, cookie,
        extract::{bearer, no_key, peer},
    },
    domain::user::User,
    service::{Access, Result},
};

/// Trade the key in the header for the dashboard's cookie
#[utoipa::path(post, path = "/taod/v1/session", tag = "users", responses((status = 200, body = User)))]
pub async fn sign_in(
    State(service): App,
    extensions: axum::http::Extensions,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let key = bearer(&headers).ok_or_else(no_key)?;
    let (user, token) = service.login(key, peer(&extensions), None, Some(cookie::LIFETIME)).await?;
    Ok(([(header::SET_COOKIE, cookie::set(Some(token.expose()), &headers))], Json(user)))
}

/// Revoke the dashboard's cookie
#[utoipa::path(delete, path = "/taod/v1/session", tag = "users", responses((status = 200, body = User)))]
pub async fn sign_out(access: Access, headers: HeaderMap) -> Result<impl IntoResponse> {
    if let Some(token) = cookie::token(&headers) {
        access.service.logout(token).await?;
    }
    Ok(([(header::SET_COOKIE, cookie::set(None, &headers))], Json(access.caller.user)))
}

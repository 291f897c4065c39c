//! Pools and their use.

use std::time::Duration;

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::paging::ByName;
use crate::{
    api::extract::{JsonBody, Path, Query},
    domain::time::Timestamp,
    service::{Access, Error, GpuUsage, PoolStatus, Result},
};

const DEFAULT_PERIOD: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Serialize, ToSchema)]
pub struct PoolList {
    pools: Vec<PoolStatus>,
}

/// List the pools, with their health, their GPUs and who holds each
#[utoipa::path(get, path = "/taod/v1/pools", tag = "pools", params(ByName), responses((status = 200, body = PoolList)))]
pub async fn list(access: Access, Query(by_name): Query<ByName>) -> Result<Json<PoolList>> {
    Ok(Json(PoolList { pools: by_name.keep(access.pools().list().await?, |pool| &pool.name) }))
}

/// Get a pool
#[utoipa::path(get, path = "/taod/v1/pools/{pool}", tag = "pools", params(("pool" = String, Path)),
    responses((status = 200, body = PoolStatus)))]
pub async fn get(access: Access, Path(pool): Path<String>) -> Result<Json<PoolStatus>> {
    access.pools().get(&pool).await.map(Json)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// One GPU or slice; by default the whole pool.
    device: Option<String>,
    /// Shown to the jobs that wait for the pool.
    reason: Option<String>,
}

/// Start nothing new on a pool or a GPU; what is running goes on. For admins
#[utoipa::path(post, path = "/taod/v1/pools/{pool}/drain", tag = "pools", params(("pool" = String, Path)),
    request_body = Option<Drain>, responses((status = 200, body = PoolStatus)))]
pub async fn drain(
    access: Access,
    Path(pool): Path<String>,
    JsonBody(drain): JsonBody<Drain>,
) -> Result<Json<PoolStatus>> {
    let reason = drain.reason.unwrap_or_else(|| "an admin took it out of service".to_owned());
    access.pools().set_drain(&pool, drain.device, Some(reason)).await.map(Json)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Undrain {
    /// One GPU or slice; by default the pool itself, which leaves drained GPUs as they are.
    device: Option<String>,
}

/// Put a pool or a GPU back in service. For admins
#[utoipa::path(post, path = "/taod/v1/pools/{pool}/undrain", tag = "pools", params(("pool" = String, Path)),
    request_body = Option<Undrain>, responses((status = 200, body = PoolStatus)))]
pub async fn undrain(
    access: Access,
    Path(pool): Path<String>,
    JsonBody(undrain): JsonBody<Undrain>,
) -> Result<Json<PoolStatus>> {
    access.pools().set_drain(&pool, undrain.device, None).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Period {
    /// A date or an RFC 3339 time; by default 30 days before `to`.
    from: Option<String>,
    /// By default now. A date means the start of that day in UTC.
    to: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct UsageReport {
    from: Timestamp,
    to: Timestamp,
    usage: Vec<GpuUsage>,
}

/// GPU-hours by user and pool: everyone's for an admin, otherwise your own
#[utoipa::path(get, path = "/taod/v1/usage", tag = "pools", params(Period), responses((status = 200, body = UsageReport)))]
pub async fn usage(access: Access, Query(period): Query<Period>) -> Result<Json<UsageReport>> {
    let to = moment("to", period.to)?.unwrap_or_else(Timestamp::now);
    let from = moment("from", period.from)?.unwrap_or(to - DEFAULT_PERIOD);
    Ok(Json(UsageReport { from, to, usage: access.pools().usage(from, to).await? }))
}

fn moment(field: &str, text: Option<String>) -> Result<Option<Timestamp>> {
    let Some(text) = text else { return Ok(None) };
    let parse = |text: &str| chrono::DateTime::parse_from_rfc3339(text).ok();
    // An unescaped `+` in a query arrives as a space.
    let time = parse(&text).or_else(|| parse(&text.replace(' ', "+"))).or_else(|| parse(&format!("{text}T00:00:00Z")));
    let refusal = || Error::Invalid(format!("`{field}` must be like 2026-01-31 or 2026-01-31T12:00:00Z"));
    Ok(Some(Timestamp(time.ok_or_else(refusal)?.timestamp_micros())))
}

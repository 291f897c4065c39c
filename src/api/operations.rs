//! Probes and metrics. They need no key, and so show nothing of any user or job.

use std::sync::Arc;

use axum::{Json, Router, extract::State, http::header, response::IntoResponse, routing::get};

use super::App;
use crate::service::{Result, Service};

pub fn router() -> Router<Arc<Service>> {
    let mut router = Router::new().route("/metrics", get(metrics));
    for version in ["v1", "v2"] {
        router = router
            .route(&format!("/api/{version}/health/liveness"), get(async || Json("OK")))
            .route(&format!("/api/{version}/health/readiness"), get(readiness));
    }
    router
}

async fn readiness(State(service): App) -> Result<Json<&'static str>> {
    service.store.ping().await?;
    Ok(Json("OK"))
}

async fn metrics(State(service): App) -> Result<impl IntoResponse> {
    let pools = service.pools.keys().cloned().collect();
    let text = service.metrics.render(&mut service.store.read(), pools).await?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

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
    service.check_ready().await?;
    Ok(Json("OK"))
}

async fn metrics(State(service): App) -> Result<impl IntoResponse> {
    let text = service.metrics().await?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

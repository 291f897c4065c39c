//! Gives each request an id, a line in the log and a place in the metrics.

use std::time::Instant;

use axum::{
    extract::{MatchedPath, Request, State},
    http::{HeaderValue, Method},
    middleware::Next,
    response::Response,
};
use tracing::Instrument;

use super::{App, extract};

const REQUEST_ID: &str = "x-request-id";

/// Logs the route's pattern, never the path or query: TAO's older login has the key in its path.
pub async fn trace(State(service): App, route: Option<MatchedPath>, request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| is_plain(id));
    let id = given.map_or_else(|| format!("{:016x}", rand::random::<u64>()), str::to_owned);
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    // A made-up method must not make up a new time series.
    let known = [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
    let method = known.iter().find(|known| *known == request.method()).map_or("OTHER", Method::as_str);

    let span = tracing::info_span!("request", id, method, route);
    let began = Instant::now();
    let mut response = extract::within_budget(next.run(request)).instrument(span.clone()).await;
    let (status, took) = (response.status(), began.elapsed());
    service.request_answered(method, route, status.as_u16(), took);
    // Clients poll, so successful reads are logged only on request.
    if matches!(method, "GET" | "HEAD") && status.is_success() {
        tracing::debug!(parent: &span, status = status.as_u16(), ?took, "answered");
    } else {
        tracing::info!(parent: &span, status = status.as_u16(), ?took, "answered");
    }
    if let Ok(id) = HeaderValue::from_str(&id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

fn is_plain(id: &str) -> bool {
    (1..=64).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

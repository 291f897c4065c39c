//! The dashboard: static files that use `/taod/v1` like any other client, and so can show a user nothing more.
//!
//! They are plain JavaScript modules with no build step. Every address in them is relative, so a proxy may serve
//! them under a prefix.

use axum::{
    Router,
    extract::Path,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use include_dir::{Dir, include_dir};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/dashboard/static");

/// Nothing inline and nothing from elsewhere; and the browser refuses to turn any string into markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
        .route("/", get(async |headers: HeaderMap| serve("index.html", &headers)))
        .route("/static/{*name}", get(async |Path(name): Path<String>, headers: HeaderMap| serve(&name, &headers)))
}

fn serve(name: &str, request: &HeaderMap) -> Response {
    let Some(file) = FILES.get_file(name) else { return StatusCode::NOT_FOUND.into_response() };
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let version = format!("\"{:x}\"", crc32fast::hash(file.contents()));
    let described = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &version),
    ];
    if request.get(header::IF_NONE_MATCH).is_some_and(|known| known == &version) {
        return (StatusCode::NOT_MODIFIED, described).into_response();
    }
    (described, file.contents()).into_response()
}

//! The OpenAPI documents.

use std::sync::{Arc, LazyLock};

use axum::{Router, http::header, routing::get};
use bytes::Bytes;
use utoipa::openapi::OpenApi;

use super::swagger;
use crate::service::Service;

/// Each API's, and then all of them together. Made on first use: an idle server would keep the memory that it takes.
static DOCUMENTS: LazyLock<Vec<Bytes>> = LazyLock::new(|| {
    let json =
        |openapi: &OpenApi| Bytes::from(openapi.to_pretty_json().expect("a generated document serialises") + "\n");
    let each: Vec<_> = super::apis().map(|(_, document)| document.openapi).collect();
    let mut texts: Vec<_> = each.iter().map(json).collect();
    texts.extend(each.into_iter().reduce(OpenApi::merge_from).as_ref().map(json));
    texts
});

/// `/openapi/<name>.json` for each API, and `/openapi.json` for all of them together.
pub fn router(names: &[&str]) -> Router<Arc<Service>> {
    let urls: Vec<_> = names.iter().map(|name| format!("/openapi/{name}.json")).collect();
    let mut router = Router::new();
    for (index, url) in urls.iter().map(String::as_str).chain(["/openapi.json"]).enumerate() {
        let document = async move || ([(header::CONTENT_TYPE, "application/json")], DOCUMENTS[index].clone());
        router = router.route(url, get(document));
    }
    router.merge(swagger::router(&urls))
}

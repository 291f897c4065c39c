//! The OpenAPI documents, and Swagger UI from the binary's own copy.

use std::sync::Arc;

use axum::{Router, http::header, routing::get};
use bytes::Bytes;
use utoipa::openapi::OpenApi;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::routes::Document;
use crate::service::Service;

/// `/openapi/<name>.json` for each API, and `/openapi.json` for all of them together.
pub fn router(documents: Vec<Document>) -> Router<Arc<Service>> {
    let mut router = Router::new();
    let mut urls = Vec::new();
    let mut whole: Option<OpenApi> = None;
    for Document { name, openapi } in documents {
        let url = format!("/openapi/{name}.json");
        router = serve(router, &url, &openapi);
        urls.push(url);
        match &mut whole {
            Some(whole) => whole.merge(openapi),
            None => whole = Some(openapi),
        }
    }
    // Without `none`, the page would send the document to a validator on the internet.
    let swagger = SwaggerUi::new("/swagger").config(Config::new(urls).validator_url("none"));
    serve(router, "/openapi.json", &whole.unwrap_or_default()).merge(swagger)
}

fn serve(router: Router<Arc<Service>>, url: &str, openapi: &OpenApi) -> Router<Arc<Service>> {
    let json = Bytes::from(openapi.to_pretty_json().expect("a generated document serialises") + "\n");
    router.route(url, get(async move || ([(header::CONTENT_TYPE, "application/json")], json)))
}

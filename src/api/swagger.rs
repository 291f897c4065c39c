//! Swagger UI, served from the zip of it in the binary. `utoipa-swagger-ui` would unpack that in a slow build script.

use std::io::{Cursor, Read};

use axum::{
    Router,
    extract::Path,
    http::{StatusCode, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use serde_json::{Value, json};
use utoipa_swagger_ui_vendored::SWAGGER_UI_VENDORED;

const FOLDER_IN_ZIP: &str = "swagger-ui-5.32.6/dist";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

pub fn router<S: Clone + Send + Sync + 'static>(documents: &[String]) -> Router<S> {
    let urls: Value = documents.iter().map(|url| json!({"name": url, "url": url})).collect();
    // Without `none`, the page would send the document to a validator on the internet.
    let settings = json!({
        "dom_id": "#swagger-ui", "urls": urls, "deepLinking": true, "validatorUrl": "none", "layout": "StandaloneLayout",
    });
    let presets = "[SwaggerUIBundle.presets.apis, SwaggerUIStandalonePreset]";
    let script = format!("window.onload = () => SwaggerUIBundle({{...{settings:#}, presets: {presets}}});\n");
    Router::new()
        .route("/swagger", get(async || Redirect::to("/swagger/")))
        .route("/swagger/", get(async || serve("index.html")))
        .route("/swagger/swagger-initializer.js", get(async move || ([(header::CONTENT_TYPE, JAVASCRIPT)], script)))
        .route("/swagger/{name}", get(async |Path(name): Path<String>| serve(&name)))
}

fn serve(name: &str) -> Response {
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("png") => "image/png",
        _ => JAVASCRIPT,
    };
    match unzip(name) {
        Ok(bytes) => ([(header::CONTENT_TYPE, media_type)], bytes).into_response(),
        Err(_) => StatusCode::NOT_FOUND.into_response(),
    }
}

fn unzip(name: &str) -> zip::result::ZipResult<Vec<u8>> {
    let (mut zip, mut bytes) = (zip::ZipArchive::new(Cursor::new(SWAGGER_UI_VENDORED))?, Vec::new());
    zip.by_name(&format!("{FOLDER_IN_ZIP}/{name}"))?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

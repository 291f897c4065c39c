//! The API documents.

use std::{fs, path::Path};

use crate::support::*;

#[tokio::test]
async fn the_documents_in_the_repository_are_current() {
    let server = Server::start().await;
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("openapi");
    let settings = server.get("/swagger/swagger-initializer.js").await.text();
    let names: Vec<_> =
        settings.split("\"url\": \"/openapi/").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert!(names.contains(&"taod.json"), "{settings}");
    for name in &names {
        let served = server.get(&format!("/openapi/{name}")).await.text();
        if std::env::var_os("UPDATE_OPENAPI").is_some() {
            fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), &served)).unwrap();
        }
        let stored = fs::read_to_string(folder.join(name)).unwrap_or_default();
        assert!(stored == served, "openapi/{name} is out of date; run UPDATE_OPENAPI=1 cargo test openapi");

        let document: Value = serde_json::from_str(&served).unwrap();
        for reference in served.split("\"$ref\": \"#").skip(1).map(|rest| rest.split('"').next().unwrap()) {
            assert!(document.pointer(reference).is_some(), "{name} refers to {reference}, which it lacks");
        }
    }
    assert_eq!(fs::read_dir(folder).unwrap().count(), names.len());
}

#[tokio::test]
async fn swagger_ui_needs_no_key_and_nothing_from_the_internet() {
    let server = Server::start().await;
    let anyone = server.with_key("");
    let page = anyone.get("/swagger").await.text();
    assert!(page.contains("swagger-ui") && !page.contains("https://"), "{page}");
    assert_eq!(anyone.get("/swagger/swagger-ui-bundle.js").await.status, 200);
    assert!(anyone.get("/swagger/swagger-initializer.js").await.text().contains("\"validatorUrl\": \"none\""));
}

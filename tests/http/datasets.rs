//! Datasets and uploads.

use std::io::Write;

use crate::support::*;

async fn files(server: &Server, dataset: &Value) -> Vec<String> {
    let listed = server.get(&format!("datasets/{}/files", id(dataset))).await.json();
    listed["files"].as_array().unwrap().iter().map(|file| file["path"].as_str().unwrap().to_owned()).collect()
}

async fn in_state(server: &Server, dataset: &Value, state: &str) {
    let path = format!("datasets/{}", id(dataset));
    eventually(state, async || (server.get(&path).await.json()["state"] == state).then_some(())).await;
}

/// An upload of which all but the last byte has been sent.
async fn unfinished_upload(server: &Server, dataset: &Value, archive: &[u8]) -> std::net::TcpStream {
    let mut connection = std::net::TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    let (id, length) = (id(dataset), archive.len());
    let head = format!("Host: taod\r\nAuthorization: Bearer {ADMIN_KEY}\r\nContent-Length: {length}");
    write!(connection, "PUT /taod/v1/datasets/{id}/archive HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    connection.write_all(&archive[..length - 1]).unwrap();
    in_state(server, dataset, "arriving").await;
    connection
}

fn classification() -> Value {
    json!({"type": "image_classification", "format": "classification_pyt"})
}

#[tokio::test]
async fn uploads_add_up_and_a_bad_one_changes_nothing() {
    let server = Server::with_config("[limits]\nmax_unpacked_bytes = 1000\nmax_upload_bytes = 5000").await;
    let dataset = server.dataset(classification(), tar_gz(&[("wrapper/images_train/cat/1.JPG", "1")])).await;
    server.upload(&dataset, tar_gz(&[("./classes.txt", "\u{feff}cat\r\n\r\n"), ("__MACOSX/._x", "")])).await.json();
    let clean = ["classes.txt", "images_train/cat/1.JPG"];
    assert_eq!(files(&server, &dataset).await, clean);
    assert_eq!(server.get(&format!("datasets/{}/files/classes.txt", id(&dataset))).await.text(), "\u{feff}cat\r\n\r\n");

    let whole = classification_archive();
    server.upload(&dataset, whole[..whole.len() / 2].to_vec()).await.refused(400, &[]);
    server.upload(&dataset, b"no archive".to_vec()).await.refused(400, &["zip"]);
    server.upload(&dataset, tar_gz(&[("a", "x"), ("big", &"x".repeat(2000))])).await.refused(413, &["1000"]);
    server.upload(&dataset, vec![0; 6000]).await.refused(413, &["max_upload_bytes"]);
    assert_eq!(files(&server, &dataset).await, clean);
    assert_eq!(server.site.path("data/uploads").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_job_waits_for_data_that_is_still_arriving() {
    let server = Server::start().await;
    let dataset = server.post("datasets", classification()).await.json();
    let model = server.classification_model(json!({"train_datasets": [dataset["id"]]})).await;
    let archive = classification_archive();
    let mut connection = unfinished_upload(&server, &dataset, &archive).await;
    let job = server.submit(json!({"model": model["id"], "action": "train"})).await;
    assert_eq!(job["waiting"]["code"], "dataset");
    connection.write_all(&archive[archive.len() - 1..]).unwrap();
    server.reaches(&job, "succeeded").await;
}

#[tokio::test]
async fn a_job_that_waited_for_its_data_gets_its_class_count_or_is_refused_for_its_own() {
    let server = Server::start().await;
    let dataset = server.post("datasets", classification()).await.json();
    let fields = json!({"network": "classification_pyt", "release": "6.26.3", "train_datasets": [dataset["id"]]});
    let train = json!({"model": server.post("models", fields).await.json()["id"], "action": "train"});
    let archive = classification_archive();
    let mut connection = unfinished_upload(&server, &dataset, &archive).await;
    let fitted = server.submit(train.clone()).await;
    let too_few = server.submit(with(train, json!({"spec": {"dataset": {"num_classes": 1}}}))).await;
    connection.write_all(&archive[archive.len() - 1..]).unwrap();
    server.reaches(&fitted, "succeeded").await;
    assert!(server.get(&format!("jobs/{}/files/spec.yaml", id(&fitted))).await.text().contains("  num_classes: 2\n"));
    let failure = server.reaches(&too_few, "failed").await["failure"].to_string();
    assert!(failure.contains("is 1, but must be at least 2"), "{failure}");
}

#[tokio::test]
async fn an_upload_that_is_cut_off_or_outlives_its_server_leaves_nothing() {
    let mut server = Server::start().await;
    let dataset = server.post("datasets", classification()).await.json();
    let model = server.classification_model(json!({"train_datasets": [dataset["id"]]})).await;
    drop(unfinished_upload(&server, &dataset, &classification_archive()).await);
    in_state(&server, &dataset, "empty").await;

    let _connection = unfinished_upload(&server, &dataset, &classification_archive()).await;
    let job = server.submit(json!({"model": model["id"], "action": "train"})).await;
    server.restart().await;
    assert_eq!(server.reaches(&job, "failed").await["failure"]["cause"], "dataset-not-found");
    assert!(files(&server, &dataset).await.is_empty());
    let uploads = server.site.path("data/uploads");
    eventually("the upload's folder to go", async || (uploads.read_dir().unwrap().count() == 0).then_some(())).await;
}

#[tokio::test]
async fn a_wrong_layout_is_refused_with_what_was_expected_and_found() {
    let server = Server::start().await;
    let wrong = server.dataset(classification(), tar_gz(&[("pictures/cat/1.png", ""), ("notes.txt", "")])).await;
    let model = server.classification_model(json!({"train_datasets": [wrong["id"]]})).await;
    let train = json!({"model": model["id"], "action": "train"});
    server.post("jobs", train.clone()).await.refused(400, &[id(&wrong), "images_train", "pictures"]);
    server.patch(&format!("models/{}", id(&model)), json!({"train_datasets": []})).await.json();
    server.post("jobs", train).await.refused(400, &["train_datasets"]);
}

#[tokio::test]
async fn a_dataset_in_use_cannot_be_changed_or_deleted() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let (dataset, path) = (&model["eval_dataset"], format!("datasets/{}", id(&model["eval_dataset"])));
    let job = server.submit(with(server.gated("go", 0), json!({"datasets": {"data": dataset}}))).await;
    server.reaches(&job, "running").await;
    server.upload(dataset, classification_archive()).await.refused(409, &["running job"]);
    server.delete(&path).await.refused(409, &["model"]);
    server.delete(&format!("models/{}", id(&model))).await.json();
    server.delete(&path).await.refused(409, &["job"]);
    server.open("go");
    server.reaches(&job, "succeeded").await;
    server.delete(&path).await.json();
    assert!(!server.site.path(&format!("data/users/{}/{path}", server.user_id().await)).exists());
}

#[tokio::test]
async fn types_formats_and_references_are_checked() {
    let server = Server::start().await;
    server.post("datasets", json!({"type": "pictures"})).await.refused(400, &["pictures", "image_classification"]);
    server.post("datasets", with(classification(), json!({"format": "kitti"}))).await.refused(400, &["format", "raw"]);
    server.post("models", json!({"network": "resnet"})).await.refused(400, &["resnet", "classification_timm"]);
    let raw = server.post("datasets", with(classification(), json!({"format": "raw"}))).await.json();
    let plain = server.post("datasets", json!({})).await.json();
    let model = |dataset: &Value| json!({"network": "classification_timm", "eval_dataset": dataset["id"]});
    server.post("models", model(&raw)).await.refused(400, &["eval_dataset", "raw"]);
    server.post("models", model(&plain)).await.refused(400, &["files", "image_classification"]);
    server
        .patch(&format!("datasets/{}", id(&raw)), json!({"format": "default"}))
        .await
        .refused(400, &["cannot change"]);
}

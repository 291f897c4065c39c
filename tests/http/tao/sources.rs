//! Workspaces, and datasets that come from a URL or a folder. Buckets are in `tests/real/run clients`.

use std::fs;

use axum::{Router, routing::get};

use super::*;

async fn settled(tao: &Tao, path: &str) -> Value {
    let read = async || Some(tao.get(path).await.json()).filter(|dataset| dataset["status"] != "in_progress");
    eventually("the pull to end", read).await
}

#[tokio::test]
async fn a_dataset_is_pulled_from_a_url_or_says_why_not() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let site = Router::new()
        .route("/good.tar.gz", get(async || classification_archive()))
        .route("/wrong.tar.gz", get(async || tar_gz(&[("a.png", ""), ("b.png", "")])));
    tokio::spawn(axum::serve(listener, site).into_future());
    let server = Server::with_config("allow_hosts = ['127.0.0.1']").await;
    let (old, new) = (Tao::user(&server).await, Tao::orgs(&server));
    let kind = json!({"type": "image_classification", "format": "classification_pyt"});

    let pulled =
        old.post("dataset", with(kind.clone(), json!({"pull": format!("{url}/good.tar.gz?signature=s")}))).await.json();
    let pulled = settled(&old, &format!("dataset/{}", id(&pulled))).await;
    assert_eq!((&pulled["status"], &pulled["pull"]), (&json!("present"), &json!(format!("{url}/good.tar.gz"))));
    assert_eq!(old.patch(&format!("dataset/{}", id(&pulled)), pulled).await.json()["status"], "present");

    let path = format!("datasets/{}", id(&new.post("datasets", kind).await.json()));
    for (source, status, detail) in [
        (None, "invalid_pull", "`url`"),
        (Some("absent.tar.gz"), "invalid_pull", "404"),
        (Some("wrong.tar.gz"), "invalid_pull", "a.png"),
        (Some("good.tar.gz"), "pull_complete", "null"),
    ] {
        new.patch(&path, json!({"url": source.map(|name| format!("{url}/{name}"))})).await.json();
        let dataset = settled(&new, &path).await;
        assert!(dataset["status"] == status && dataset["validation_details"].to_string().contains(detail), "{dataset}");
    }
}

#[tokio::test]
async fn with_no_bucket_a_jobs_paths_are_folders_on_the_server() {
    let root = tempfile::tempdir().unwrap();
    tar::Archive::new(flate2::read::GzDecoder::new(&classification_archive()[..]))
        .unpack(root.path().join("pets"))
        .unwrap();
    let server = Server::with_config(&format!("dataset_roots = [{:?}]", root.path())).await;
    let tao = Tao::v2(&server);
    let workspace = tao
        .post("workspaces", json!({"cloud_type": "slurm", "cloud_specific_details": {"slurm_hostname": "h"}}))
        .await
        .json();
    let pets = root.path().join("pets").display().to_string();
    let job = json!({
        "kind": "experiment", "action": "train", "network_arch": "classification_pyt", "workspace": workspace["id"],
        "specs": {"train": {"num_epochs": 1}}, "train_dataset_uris": [pets], "eval_dataset_uri": format!("lustre://{pets}"),
    });
    for _ in 0..2 {
        server.reaches(&tao.post("jobs", job.clone()).await.json(), "succeeded").await;
    }
    assert_eq!(field(&tao.get("datasets").await.json()["datasets"], "cloud_file_path"), [&pets]);
    tao.delete(&format!("workspaces/{}", id(&workspace))).await.refused(400, &["model"]);

    let outside = server.site.path("outside");
    fs::create_dir(&outside).unwrap();
    tao.post("jobs", with(job, json!({"eval_dataset_uri": outside}))).await.refused(400, &["dataset_roots"]);
}

#[tokio::test]
async fn a_workspace_names_what_it_lacks_and_takes_partial_changes() {
    let server = Server::start().await;
    let tao = Tao::orgs(&server);
    tao.post("workspaces", json!({})).await.refused(400, &["`cloud_type`"]);
    tao.post("workspaces", json!({"cloud_type": "gcp"})).await.refused(400, &["`cloud_type`", "azure"]);
    tao.post("workspaces", json!({"cloud_type": "azure"})).await.refused(400, &["`account_name`"]);

    let created =
        tao.post("workspaces", json!({"cloud_type": "huggingface", "cloud_specific_details": {"token": "hf_1"}})).await;
    assert!(!created.text().contains("hf_1"));
    let path = format!("workspaces/{}", id(&created.json()));
    let changed = tao.send(Method::PUT, &path, json!({"name": "mine"})).await.json();
    assert_eq!([&changed["name"], &changed["cloud_type"]], ["mine", "huggingface"]);
    tao.patch(&path, json!({"cloud_type": "aws"})).await.refused(400, &["`access_key`"]);
    assert_eq!(field(&tao.get("workspaces?cloud_type=huggingface").await.json()["workspaces"], "name"), ["mine"]);
    tao.delete(&path).await.json();
    assert_eq!(tao.get(&path).await.status, 404);
}

#[tokio::test]
async fn a_public_dataset_does_not_show_others_where_it_came_from() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("undisclosed");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("file"), "text").unwrap();
    let server = Server::with_config(&format!("dataset_roots = [{:?}]", root.path())).await;
    let dataset = server.post("datasets", json!({"source": folder, "public": true})).await.json();
    let path = format!("datasets/{}", id(&dataset));

    assert_eq!(settled(&Tao::v2(&server), &path).await["cloud_file_path"], json!(folder));
    let reader = Tao::v2(&server.new_user("reader", json!({})).await);
    for reply in [reader.get(&path).await.text(), reader.get("datasets").await.text()] {
        assert!(reply.contains(id(&dataset)) && !reply.contains("undisclosed"), "{reply}");
    }
}

#[tokio::test]
async fn an_inference_of_version_2_that_names_only_an_evaluation_set_runs_on_that() {
    let root = tempfile::tempdir().unwrap();
    for split in ["train", "val"] {
        let files = tar_gz(&[("classes.txt", "cat\n"), (&format!("images_{split}/cat/1.png"), "cat")]);
        tar::Archive::new(flate2::read::GzDecoder::new(&files[..])).unpack(root.path().join(split)).unwrap();
    }
    let server = Server::with_config(&format!("dataset_roots = [{:?}]", root.path())).await;
    let job = json!({"kind": "experiment", "network_arch": "classification_pyt",
        "train_dataset_uris": [root.path().join("train")], "eval_dataset_uri": root.path().join("val")});
    let run = async |more: Value| {
        server.reaches(&Tao::v2(&server).post("jobs", with(job.clone(), more)).await.json(), "succeeded").await
    };
    let training = run(json!({"action": "train", "specs": {"train": {"num_epochs": 1}}})).await;
    let inference = run(json!({"action": "inference", "parent_job_id": training["id"]})).await;
    let spec = server.get(&format!("jobs/{}/files/spec.yaml", id(&inference))).await.text();
    let spec: Value = serde_saphyr::from_str(&spec).unwrap();
    assert_eq!(spec["dataset"]["test_dataset"]["images_dir"], json!(root.path().join("val/images_val")));
}

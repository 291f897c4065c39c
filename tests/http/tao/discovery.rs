//! What a client asks before it creates anything.

use super::*;
use crate::support::bucket::Storage;

#[tokio::test]
async fn the_version_is_that_of_the_dialects_release() {
    let server = Server::start().await;
    for (path, release) in [("/api/v1/version", "5.5"), ("/api/v2/version", "6.26.3")] {
        assert_eq!(server.with_key("").get(path).await.json()["version"], release);
    }
}

#[tokio::test]
async fn every_format_that_is_offered_can_be_created() {
    let server = Server::start().await;
    for tao in [Tao::orgs(&server), Tao::v2(&server)] {
        let offered = tao.get("datasets:get_formats?dataset_type=object_detection").await.json();
        assert!(offered["dataset_formats"].as_array().unwrap().contains(&json!("coco")), "{offered}");
        for format in offered["dataset_formats"].as_array().unwrap() {
            let fields = json!({"type": "object_detection", "format": format});
            assert_eq!(tao.post("datasets", fields).await.json()["format"], *format);
        }
        tao.get("datasets:get_formats?dataset_type=cats").await.refused(404, &["cats", "object_detection"]);
        tao.get("datasets:get_formats").await.refused(400, &["`dataset_type`"]);
    }
}

#[tokio::test]
async fn a_buckets_datasets_are_found_by_type_format_and_use() {
    let (storage, server) = Storage::start().await;
    let tao = Tao::v2(&server);
    let workspace = tao.post("workspaces", storage.tao_fields()).await.json();
    storage.put(&[
        "data/cars/images/1.png",
        "data/cars/labels/1.txt",
        "data/2026/hats/images.tar.gz",
        "data/2026/hats/annotations.json",
        "data/pets/images_train.tar.gz",
        "data/pets/classes.txt",
        "data/notes/labels.txt",
        "results/job/images/1.png",
    ]);
    let find = async |query: &str| tao.get(&format!("workspaces/{}:get_datasets?{query}", id(&workspace))).await;
    let pets = "dataset_type=image_classification&dataset_format=classification_pyt";
    for (query, found) in [
        ("dataset_type=object_detection&dataset_format=kitti", json!(["/data/cars"])),
        ("dataset_type=object_detection&dataset_format=coco", json!(["/data/2026/hats"])),
        ("dataset_type=object_detection", json!(["/data/2026/hats", "/data/cars"])),
        (&format!("{pets}&dataset_intention=training"), json!(["/data/pets"])),
        (&format!("{pets}&dataset_intention=training&dataset_intention=evaluation"), json!([])),
    ] {
        assert_eq!(find(query).await.json()["dataset_uris"], found, "{query}");
    }
    find("dataset_type=object_detection&dataset_format=voc").await.refused(400, &["kitti"]);
    find(&format!("{pets}&dataset_intention=fun")).await.refused(400, &["training"]);

    let local = tao.post("workspaces", json!({"cloud_type": "self_hosted"})).await.json();
    tao.get(&format!("workspaces/{}:get_datasets?{pets}", id(&local))).await.refused(400, &["has no bucket"]);
}

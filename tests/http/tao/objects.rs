//! Datasets, models and specs.

use super::*;

#[tokio::test]
async fn uploads_add_up_and_a_bad_one_changes_nothing() {
    let server = Server::start().await;
    let (old, new) = (Tao::user(&server).await, Tao::users(&server).await);
    let dataset = old.post("dataset", json!({"type": "image_classification", "format": "default", "colour": 1})).await;
    assert_eq!((dataset.status, &dataset.json()["status"]), (201, &json!("not_present")));
    let dataset = id(&dataset.json()).to_owned();
    let (old_path, new_path) = (format!("dataset/{dataset}/upload"), format!("datasets/{dataset}:upload"));

    // Over the web framework's own default limit on a body.
    let noise: String = (0..200_000).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect();
    let reply = old.upload(&old_path, tar_gz(&[("images_train/cat/1.png", &noise)])).await;
    assert_eq!((reply.status, reply.json()), (201, json!({"message": "Data successfully uploaded"})));
    let reply = new.upload(&new_path, tar_gz(&[("images_train/dog/1.png", "dog")])).await;
    assert_eq!(reply.json()["message"], "Server recieved file and upload process started");
    old.upload(&old_path, classification_archive()[..150].to_vec()).await.refused(400, &["cut off"]);
    old.post(&old_path, json!({})).await.refused(400, &["multipart", "`file`"]);

    let files = server.get(&format!("datasets/{dataset}/files")).await.text();
    assert!(files.contains("cat/1.png") && files.contains("dog/1.png") && !files.contains("classes.txt"), "{files}");
    assert_eq!(new.get(&format!("datasets/{dataset}")).await.json()["status"], "present");
}

#[tokio::test]
async fn a_change_merges_and_what_was_read_can_be_sent_back() {
    let server = Server::start().await;
    let owner = server.new_user("owner", json!({})).await;
    let tao = Tao::user(&owner).await;
    let path = format!("model/{}", id(&owner.classification_model(json!({})).await));
    let secrets = json!({"encryption_key": "k", "docker_env_vars": {"WANDB_API_KEY": "w"}});
    tao.patch(&path, with(secrets, json!({"version": "2", "ptm": ""}))).await.json();
    let model = tao.send(Method::PUT, &path, json!({"inference_dataset": null, "name": "renamed"})).await.json();
    assert_eq!((&model["version"], &model["name"], &model["ptm"]), (&json!("2"), &json!("renamed"), &json!([])));
    assert!(model["eval_dataset"].is_string() && model["inference_dataset"].is_null());

    let admin = Tao::user(&server).await;
    assert_eq!(admin.get("model?user_only=True").await.json(), json!([]));
    let seen = admin.get(&path).await.json();
    assert_eq!([&seen["encryption_key"], &seen["docker_env_vars"]["WANDB_API_KEY"]], ["<hidden>"; 2]);
    admin.patch(&path, seen).await.json();
    let kept = tao.get(&path).await.json();
    assert_eq!([&kept["encryption_key"], &kept["docker_env_vars"]["WANDB_API_KEY"]], ["k", "w"]);

    tao.patch(&path, json!({"network_arch": "dino"})).await.refused(400, &["cannot change"]);
    tao.patch(&path, json!({"release": "5.5"})).await.refused(400, &["cannot change"]);
    tao.patch(&path, json!({"checkpoint_epoch_number": {"x": 1}})).await.refused(400, &["from_epoch_number_"]);
    let dataset = format!("dataset/{}", id(&model["eval_dataset"]));
    tao.delete(&dataset).await.refused(400, &["model"]);
    assert_eq!(tao.delete(&path).await.json()["name"], "renamed");
    tao.delete(&dataset).await.json();
}

#[tokio::test]
async fn lists_are_filtered_then_sorted_then_paged() {
    let server = Server::start().await;
    let (old, new) = (Tao::user(&server).await, Tao::v2(&server));
    for (name, format) in [("b", "kitti"), ("c", "coco"), ("a", "kitti"), ("d", "kitti")] {
        old.post("dataset", json!({"type": "object_detection", "format": format, "name": name, "tags": [name]}))
            .await
            .json();
    }
    assert_eq!(field(&old.get("dataset").await.json(), "name"), ["d", "a", "c", "b"]);
    let page = old.get("dataset?format=!coco&sort=name-ascending&skip=1&size=1").await;
    assert_eq!((field(&page.json(), "name"), page.header("x-pagination-total")), (vec!["b"], "3"));
    assert!(page.json()[0].get("jobs").is_none());

    let page = new.get("datasets?tags=!d&read_only=False&skip=2&size=2").await.json();
    assert_eq!(field(&page["datasets"], "name"), ["b"]);
    assert_eq!(page["pagination_info"], json!({"total_records": 3, "total_pages": 2, "page_size": 2, "page_index": 1}));
    new.get("datasets?sort=size").await.refused(400, &["`sort`"]);
}

#[tokio::test]
async fn specs_are_saved_for_each_action() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let model = tao.post("model", json!({"network_arch": "classification"})).await.json();
    assert_eq!(model["network_arch"], "classification");
    let specs = format!("model/{}/specs", id(&model));
    let schema = tao.get(&format!("{specs}/train/schema")).await.json();
    assert!(
        schema["default"]["train_config"]["n_epochs"].is_number() && schema["automl_default_parameters"].is_array()
    );
    assert_eq!(tao.get("specs/train/schema?network=classification_tf1").await.json(), schema);
    tao.get(&format!("{specs}/convert/schema")).await.json();
    tao.get(&format!("{specs}/fly/schema")).await.refused(404, &["fly"]);
    tao.get(&format!("{specs}/train")).await.refused(404, &["Spec not found"]);

    let dataset = tao.post("dataset", json!({"type": "object_detection", "format": "kitti"})).await.json();
    for (path, after) in [
        (format!("{specs}/train"), json!({"a": {"c": 2}})),
        (format!("dataset/{}/specs/convert", id(&dataset)), json!({"a": {"b": 1, "c": 2}})),
    ] {
        assert_eq!(tao.post(&path, json!({"a": {"b": 1}})).await.status, 201);
        tao.send(Method::PUT, &path, json!({"a": {"c": 2}})).await.json();
        assert_eq!(tao.get(&path).await.json(), after);
    }
}

#[tokio::test]
async fn pretrained_models_are_listed_as_notebooks_look_for_them() {
    let server = Server::start().await;
    let tao = Tao::user(&server).await;
    let suffix = "pretrained_classification:resnet18";
    tao.post("model", json!({"network_arch": "classification_tf1", "ngc_path": suffix})).await.json();
    let listed = tao.get("model").await.json();
    for network in ["classification_tf1", "classification"] {
        let mut matching = listed.as_array().unwrap().iter().filter(|model| model["network_arch"] == network);
        let first = matching.find(|model| model["ngc_path"].as_str().unwrap().ends_with(suffix)).unwrap();
        assert!(first.get("encryption_key").is_none() && first.get("additional_id_info").is_some(), "{first}");
        let model = tao.post("model", json!({"network_arch": network, "ptm": first["id"]})).await.json();
        assert_eq!(model["ptm"], json!([first["id"]]));
    }
    assert_eq!(Tao::users(&server).await.get("experiments?user_only=True").await.json().as_array().unwrap().len(), 3);
    let later = Tao::v2(&server).get("jobs:list_base_experiments?network_arch=dino").await.json();
    assert_eq!(field(&later["experiments"], "network_arch")[0], "dino");
}

#[tokio::test]
async fn others_start_from_a_published_model_until_it_is_removed() {
    let server = Server::start().await;
    let other = server.new_user("other", json!({})).await;
    let lists = async |client: &Client, job: &str| {
        let models = Tao::orgs(client).get("experiments:base?name=Mine").await.json();
        field(&models["experiments"], "id").contains(&job)
    };
    let (model, job) = trained(&server).await;
    let path = format!("experiments/{model}/jobs/{job}");
    for _ in 0..2 {
        Tao::orgs(&server)
            .post(&format!("{path}:publish_model"), json!({"display_name": "Mine", "team_name": "t"}))
            .await
            .json();
    }
    server.delete(&format!("models/{model}")).await.json();
    assert!(lists(&other, &job).await);

    let theirs = other.classification_model(json!({"pretrained": [job]})).await;
    let training = other.run(json!({"model": theirs["id"], "action": "train", "spec": epochs(1)})).await;
    let spec = other.get(&format!("jobs/{}/files/spec.yaml", id(&training))).await.text();
    assert!(spec.contains(&format!("{job}/model_epoch_002.pth")), "{spec}");

    let removal = format!("jobs/{job}:remove_published_model?team_name=t");
    Tao::v2(&other).delete(&removal).await.refused(403, &["owner"]);
    Tao::v2(&server).delete(&removal).await.json();
    assert!(!lists(&other, &job).await);

    let reply =
        Tao::v2(&other).post(&format!("jobs/{}:publish_model", id(&training)), json!({"display_name": "Mine"})).await;
    assert!(reply.json()["message"].as_str().unwrap().contains("you alone"));
    assert!(lists(&other, id(&training)).await);
    assert!(!lists(&server.new_user("third", json!({})).await, id(&training)).await);
}

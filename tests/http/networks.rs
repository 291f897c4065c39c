//! NVIDIA's networks as launched: what is reserved is what the trainer is told.

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::*;

/// Prints what it was told. Like the trainers of release 5.5, it exits with 0 whether or not it fails.
const TRAINER: &str = r#"#!/bin/sh
echo "told: $* on $CUDA_VISIBLE_DEVICES"
echo "Execution status: ${VERDICT:-PASS}"
"#;

async fn server_with(programs: &[&str], config: &str) -> Server {
    let site = Site::new(config).await;
    for program in programs {
        site.install(program, TRAINER);
    }
    site.start().await
}

async fn model(server: &Server, release: &str, network: &str) -> Value {
    let fields = json!({"release": release, "network": network});
    if network.starts_with("classification") {
        return server.classification_model(fields).await;
    }
    let mut train = Vec::new();
    if release != "3.22.02" {
        let archive = tar_gz(&[("images/1.png", "1"), ("annotations.json", "{}")]);
        train.push(server.dataset(json!({"type": "object_detection", "format": "coco"}), archive).await["id"].clone());
    }
    server.post("models", with(fields, json!({"train_datasets": train}))).await.json()
}

#[tokio::test]
async fn two_gpus_are_reserved_and_the_trainer_is_told_those_two_in_each_family() {
    let programs = ["classification_tf1", "classification_tf2", "classification_pyt", "dino", "speech_to_text"];
    let server = server_with(&programs, "[pools.local]\nruntime = 'process'\ngpus = ['0', '1', '2']").await;
    // With GPU 0 taken, a trainer that counts from 0 would land on it.
    let holder = server.reaches(&server.submit(server.gated("done", 1)).await, "running").await;
    assert_eq!(holder["devices"], json!(["0"]));
    let train = |ids: [u32; 2]| json!({"/train/num_gpus": 2, "/train/gpu_ids": ids});
    for (release, network, flags, keys) in [
        ("5.2", "classification_tf1", "--gpus 2 --gpu_index 1 2", json!({})),
        ("5.2", "classification_tf2", "--gpus 2 --gpu_index 1 2", json!({})),
        ("5.5", "classification_tf2", "", json!({"/num_gpus": 2, "/gpu_ids": [1, 2]})),
        ("5.2", "classification_pyt", "--gpus 2", json!({"/train/num_gpus": 2})),
        ("5.5", "classification_pyt", "", train([1, 2])),
        ("5.2", "dino", "", json!({"/train/num_gpus": 2})),
        ("5.5", "dino", "", train([0, 1])),
        ("6.26.3", "classification_pyt", "", train([0, 1])),
        ("3.22.02", "speech_to_text", "-g 2", json!({})),
    ] {
        let mut request = json!({"model": id(&model(&server, release, network).await), "action": "train", "gpus": 2});
        if release == "3.22.02" {
            request["spec_text"] = "trainer: {max_epochs: 1}".into();
        }
        let job = server.run(request).await;
        assert_eq!((&job["gpus"], &job["devices"]), (&json!(2), &json!(["1", "2"])), "{release} {network}");
        let log = server.log(&job).await;
        assert!(log.contains(&format!("{flags} on 1,2\n")), "{release} {network}: {log}");
        for (key, value) in keys.as_object().unwrap() {
            let spec = server.get(&format!("jobs/{}/files/spec.yaml", id(&job))).await.text();
            assert_eq!(
                serde_saphyr::from_str::<Value>(&spec).unwrap().pointer(key),
                Some(value),
                "{release} {network}"
            );
        }
    }
}

#[tokio::test]
async fn the_specs_count_is_reserved_when_the_request_has_none() {
    let server = server_with(&["classification_pyt"], "").await;
    let train = json!({"model": id(&model(&server, "5.2", "classification_pyt").await), "action": "train"});
    let job = server.run(with(train.clone(), json!({"spec": {"train": {"num_gpus": 2}}}))).await;
    assert_eq!(job["devices"], json!(["0", "1"]));
    assert!(server.log(&job).await.contains("--gpus 2 on 0,1"));
    server.post("jobs", with(train.clone(), json!({"spec": {"gpus": 3}}))).await.refused(400, &["3 GPUs"]);
    let evaluate = with(train, json!({"action": "evaluate", "gpus": 2}));
    server.post("jobs", evaluate).await.refused(400, &["cannot use more than one GPU"]);
}

#[tokio::test]
async fn a_trainer_that_fails_with_exit_code_0_has_failed() {
    let server = server_with(&["dino"], "").await;
    let request =
        json!({"model": id(&model(&server, "5.5", "dino").await), "action": "train", "env": {"VERDICT": "FAIL"}});
    let job = server.reaches(&server.submit(request).await, "failed").await;
    assert_eq!(job["exit_code"], 0);
}

fn catalog(arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_taod")).arg("catalog").args(arguments).env_clear().output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn the_catalog_command_says_which_image_runs_which_network() {
    let listing = catalog(&["--release", "3.22.02"]).unwrap();
    assert!(listing.contains("tao-toolkit-tf:v3.21.11-tf1.15.4-py3\n      detectnet_v2  faster_rcnn\n"), "{listing}");
    let yolo: Value = serde_json::from_str(&catalog(&["yolo_v4", "--json"]).unwrap()).unwrap();
    assert_eq!(
        (&yolo["release"], &yolo["image"]),
        (&json!("5.2"), &json!("nvcr.io/nvidia/tao/tao-toolkit:5.0.0-tf1.15.5"))
    );
    assert!(yolo["actions"][0]["schema"]["default"]["training_config"].is_object());
    assert!(catalog(&["--release", "4.0.1", "unet"]).unwrap().contains("tao-toolkit:4.0.1-tf1.15.5"));
    assert!(catalog(&["--release", "5.5", "unet"]).unwrap().contains("unsupported: "));
    for arguments in [&["--release", "7.1", "dino"][..], &["cosmos-rl"]] {
        assert!(catalog(arguments).unwrap().contains("(TAO 7.1.0)\n"));
    }
    assert!(catalog(&["--release", "9"]).unwrap_err().contains("use one of 3.22.02"));
    assert!(catalog(&["yolo_v9"]).unwrap_err().contains("no network `yolo_v9`"));
}

const COCO: &str = r#"{"images": [], "categories": [{"id": 1, "name": "a"}, {"id": 120, "name": "b"}]}"#;

async fn coco_dataset(server: &Server, release: &str) -> Value {
    let archive = tar_gz(&[("images/1.png", "1"), ("annotations.json", COCO)]);
    server
        .dataset(json!({"type": "object_detection", "format": "coco", "release": release, "name": "cars"}), archive)
        .await
}

async fn spec_of(server: &Server, job: &Value) -> Value {
    serde_saphyr::from_str(&server.get(&format!("jobs/{}/files/spec.yaml", id(job))).await.text()).unwrap()
}

#[tokio::test]
async fn no_action_strays_onto_a_gpu_that_another_job_holds() {
    let server = Server::with_config("[pools.local]\nruntime = 'process'\ngpus = ['0', '1']").await;
    let holder = server.reaches(&server.submit(server.gated("done", 1)).await, "running").await;
    assert_eq!(holder["devices"], json!(["0"]));
    for (release, network) in [
        ("5.2", "classification_tf1"),
        ("5.2", "efficientdet_tf2"),
        ("5.5", "classification_pyt"),
        ("5.5", "classification_tf2"),
        ("5.5", "dino"),
        ("6.26.3", "efficientdet_tf2"),
        ("6.26.3", "rtdetr"),
    ] {
        let run = async |request: Value| {
            let job = server.run(with(request, json!({"env": {"STAND_IN_RELEASE": release}}))).await;
            let log = server.log(&job).await;
            assert!(log.contains("on GPUs [1]\n"), "{release} {network}: {log}");
            job["id"].clone()
        };
        let mut fields = json!({"release": release, "network": network});
        let model = if network.starts_with("classification") {
            server.classification_model(fields).await
        } else {
            let data = coco_dataset(&server, release).await;
            if network == "efficientdet_tf2" {
                run(json!({"dataset": id(&data), "action": "convert_efficientdet_tf2"})).await;
            }
            fields = with(fields, json!({"train_datasets": [id(&data)], "eval_dataset": id(&data)}));
            server.post("models", fields).await.json()
        };
        let mut parent = Value::Null;
        for action in ["train", "export", "gen_trt_engine", "evaluate"] {
            parent = run(json!({"model": id(&model), "action": action, "after": parent})).await;
        }
    }
}

#[tokio::test]
async fn class_counts_come_from_the_data_and_stay_with_the_checkpoint() {
    let server = Server::start().await;
    let data = coco_dataset(&server, "6.26.3").await;
    let fields = json!({"network": "dino", "train_datasets": [id(&data)], "eval_dataset": id(&data)});
    let model = server.post("models", fields).await.json();
    let defaults = async |action: &str| {
        server.get(&format!("models/{}/schemas/{action}", id(&model))).await.json()["default"].take()
    };
    let posted = defaults("train").await;
    assert_eq!(
        (&posted["dataset"]["num_classes"], &posted["dataset"]["eval_class_ids"]),
        (&json!(121), &json!([1, 120]))
    );

    let train = |spec: Value| json!({"model": id(&model), "action": "train", "spec": spec});
    assert_eq!(spec_of(&server, &server.run(train(json!({}))).await).await["dataset"]["num_classes"], 121);
    let too_few = train(json!({"dataset": {"num_classes": 91}}));
    server.post("jobs", too_few).await.refused(400, &["`dataset.num_classes` is 91, but must be at least 121"]);

    let roomy = server.run(train(json!({"dataset": {"num_classes": 200}}))).await;
    let evaluate =
        json!({"model": id(&model), "action": "evaluate", "after": id(&roomy), "spec": defaults("evaluate").await});
    assert_eq!(spec_of(&server, &server.run(evaluate).await).await["dataset"]["num_classes"], 200);
}

#[tokio::test]
async fn a_class_count_follows_data_that_changes_until_the_training_begins() {
    let server = Server::start().await;
    let data = coco_dataset(&server, "6.26.3").await;
    let fields = json!({"network": "dino", "train_datasets": [id(&data)], "eval_dataset": id(&data)});
    let model = server.post("models", fields).await.json();
    let replace = async |text: &str| {
        let upload = server.request(reqwest::Method::PUT, &format!("datasets/{}/archive?replace=true", id(&data)));
        Reply::to(upload.body(tar_gz(&[("annotations.json", text)]))).await.json();
    };
    let train = |spec: Value| json!({"model": id(&model), "action": "train", "spec": spec});
    server.post("pools/local/drain", json!({})).await.json();
    let job = server.submit(train(json!({}))).await;
    replace(&COCO.replace("120", "9")).await;
    server.post("pools/local/undrain", json!({})).await.json();
    assert_eq!(spec_of(&server, &server.reaches(&job, "succeeded").await).await["dataset"]["num_classes"], 10);

    // NVIDIA's default is a choice like any other.
    let mut whole = server.get(&format!("models/{}/schemas/train", id(&model))).await.json()["default"].take();
    whole["dataset"]["num_classes"] = 91.into();
    assert_eq!(spec_of(&server, &server.run(train(whole)).await).await["dataset"]["num_classes"], 91);

    replace(COCO).await;
    let longer = json!({"spec": {"train": {"num_epochs": 20}}});
    server.post(&format!("jobs/{}/resume", id(&job)), longer).await.refused(400, &["submit a new training"]);
    server.steer(&job, "resume").await.json();
    assert!(server.reaches(&job, "failed").await["failure"].to_string().contains("The data has changed"));

    replace(&COCO[..40]).await;
    server.post("jobs", train(json!({}))).await.refused(400, &["`annotations.json` cannot be read", "column 40"]);
}

#[tokio::test]
async fn a_dataset_that_the_network_cannot_read_is_refused_by_name() {
    let server = server_with(&["yolo_v4"], "").await;
    let archive = tar_gz(&[("images/1.png", "1"), ("labels/1.txt", "car 0 0 0 1 1 9 9 0 0 0 0 0 0 0")]);
    let fields = json!({"type": "object_detection", "format": "kitti", "release": "5.2", "name": "streets"});
    let data = server.dataset(fields, archive).await;
    let model_of =
        async |network| server.post("models", json!({"network": network, "train_datasets": [id(&data)]})).await;
    model_of("rtdetr").await.refused(400, &["(`streets`) has format kitti, but rtdetr reads coco"]);

    let train = json!({"model": id(&model_of("yolo_v4").await.json()), "action": "train"});
    server.post("jobs", train.clone()).await.refused(400, &["(`streets`)", "run `convert`"]);
    // A conversion that is only queued is enough.
    let holder = server.submit(server.gated("converted", 0)).await;
    let convert = server.submit(json!({"dataset": id(&data), "action": "convert", "after": id(&holder)})).await;
    let train = server.submit(with(train, json!({"after": id(&convert)}))).await;
    server.open("converted");
    server.reaches(&train, "succeeded").await;
}

#[test]
fn the_catalog_command_begins_with_the_newest_networks_by_task_and_lists_only_what_can_be_created() {
    let all = catalog(&[]).unwrap();
    assert!(all.starts_with("Networks by task, in TAO 7.1.0\n"), "{all}");
    let detectors = all.lines().find(|line| line.starts_with("  object detection")).unwrap();
    assert!(detectors.contains("rtdetr") && !detectors.contains("segformer"), "{detectors}");

    for release in ["5.5", "6.26.3", "7.1.0"] {
        let listing = catalog(&["--release", release]).unwrap();
        let described: Value = serde_json::from_str(&catalog(&["--release", release, "--json"]).unwrap()).unwrap();
        let networks = described["releases"][0]["networks"].as_array().unwrap().iter();
        let listed = listing.lines().filter(|line| line.starts_with("      ")).flat_map(str::split_whitespace);
        assert_eq!(
            listed.collect::<BTreeSet<_>>(),
            networks.map(|network| network["name"].as_str().unwrap()).collect(),
            "{release}"
        );
        assert!(!listing.contains("yolo_v4"), "{listing}");
    }
}

#[tokio::test]
async fn release_7_is_the_default_only_for_what_it_alone_has() {
    let server = Server::start().await;
    for (fields, release) in [
        (json!({"network": "dino"}), "6.26.3"),
        (json!({"network": "classification_timm"}), "6.26.3"),
        (json!({"network": "yolo_v4"}), "5.2"),
        (json!({"network": "dinov3"}), "7.1.0"),
        (json!({"network": "dino", "release": "7.1.0"}), "7.1.0"),
    ] {
        assert_eq!(server.post("models", fields).await.json()["release"], release);
    }
    for (kind, release) in [("object_detection", "6.26.3"), ("video_text", "7.1.0")] {
        assert_eq!(server.post("datasets", json!({"type": kind})).await.json()["release"], release);
    }
    let model = server.classification_model(json!({"release": "7.1.0"})).await;
    let training =
        server.run(json!({"model": model["id"], "action": "train", "spec": {"train": {"num_epochs": 1}}})).await;
    let plan = server.get(&format!("jobs/{}/plan", id(&training))).await.text();
    assert!(plan.contains("tao-toolkit:7.1.0-pyt"), "{plan}");
}

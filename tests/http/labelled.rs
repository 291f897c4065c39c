//! How jobs get a dataset whose labels the server has read: by its index, or in their network's layout.

use std::{fs, path::Path};

use crate::support::{labelled::with_stand_in_trainers, *};

async fn model(server: &Server, network: &str, fields: Value) -> Value {
    let (release, network) = network.split_once(' ').map_or((None, network), |(release, name)| (Some(release), name));
    server.post("models", with(json!({"network": network, "release": release}), fields)).await.json()
}

fn request(model: &Value, action: &str) -> Value {
    json!({"model": id(model), "action": action})
}

async fn spec_text(server: &Server, job: &Value) -> String {
    server.get(&format!("jobs/{}/plan", id(job))).await.json()["spec_text"].as_str().unwrap().to_owned()
}

async fn spec(server: &Server, job: &Value) -> Value {
    serde_saphyr::from_str(&spec_text(server, job).await).unwrap()
}

/// That a protobuf spec gives a field, in order.
fn values_of<'a>(text: &'a str, field: &str) -> Vec<&'a str> {
    text.lines()
        .filter_map(|line| Some(line.trim().strip_prefix(field)?.strip_prefix(": ")?.trim_matches('"')))
        .collect()
}

/// The files that can be read, at any depth.
fn files_in(folder: impl AsRef<Path>) -> usize {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.map(|path| if path.is_dir() { files_in(path) } else { usize::from(fs::read(path).is_ok()) }).sum()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text"))
}

/// It leaves every kind of checkpoint.
const TRAINER: &str = "#!/bin/sh
cd \"$TAOD_RESULTS_DIR\" && mkdir -p train weights
for name in train/model_epoch_001.pth train/model_001.tlt weights/model_epoch_001.hdf5; do echo 1 >$name; done
echo 'Execution status: PASS'
";

async fn server_with(programs: &[&str]) -> Server {
    let server = with_stand_in_trainers("[pools.local]\nruntime = 'process'\ngpus = ['0']").await;
    programs.iter().for_each(|program| server.site.install(program, TRAINER));
    server
}

#[tokio::test]
async fn a_bundled_trainer_gets_the_index_and_needs_only_training_data() {
    let server = with_stand_in_trainers("").await;
    server.example("pets", "classification", 30);
    let pets = server.dataset_of("pets", json!({})).await;
    let flat = server.dataset_of("pets/circle", json!({"type": "image_classification", "format": "default"})).await;
    let model =
        model(&server, "classification_timm", json!({"train_datasets": [pets], "inference_dataset": flat})).await;
    let training = server.run(request(&model, "train")).await;
    let trained_on = spec(&server, &training).await["dataset"]["train"].take();
    assert_eq!(fs::read_to_string(text(&trained_on[0]["index"])).unwrap().lines().count(), 31);
    let after = |action| with(request(&model, action), json!({"after": id(&training)}));
    assert_eq!(spec(&server, &server.run(after("evaluate")).await).await["dataset"]["train"], trained_on);
    let inference = server.run(after("inference")).await;
    assert_eq!(
        server.get(&format!("jobs/{}/files/inference/result.csv", id(&inference))).await.text().lines().count(),
        10
    );
    server.patch(&format!("models/{}", id(&model)), json!({"train_datasets": []})).await.json();
    server.post("jobs", after("evaluate")).await.refused(400, &["eval_dataset"]);
}

#[tokio::test]
async fn later_actions_of_a_bundled_trainer_hold_a_gpu_only_if_they_use_it() {
    let server = with_stand_in_trainers("").await;
    server.example("pets", "classification", 30);
    let pets = server.dataset_of("pets", json!({})).await;
    let model = model(&server, "classification_timm", json!({"train_datasets": [pets]})).await;
    for (training, gpus) in
        [(json!({"spec": {"device": "cpu"}}), 0), (json!({"gpus": 0}), 0), (json!({"spec": {"device": "cuda"}}), 1)]
    {
        let training = server.run(with(request(&model, "train"), training)).await;
        let export = server.run(with(request(&model, "export"), json!({"after": id(&training)}))).await;
        assert!(export["gpus"] == 0 && spec(&server, &export).await["device"] != "cuda");
        let evaluate = with(request(&model, "evaluate"), json!({"after": id(&export)}));
        assert_eq!(server.run(evaluate.clone()).await["gpus"], gpus);
        let on_a_gpu = server.run(with(evaluate, json!({"gpus": 1}))).await;
        assert_ne!(spec(&server, &on_a_gpu).await["device"], "cpu");
    }
}

#[tokio::test]
async fn data_that_does_not_fit_is_refused_with_the_reason() {
    let server = with_stand_in_trainers("").await;
    server.example("pets", "classification", 30);
    server.example("boxes", "detection", 10);
    let (pets, boxes) = (
        server.dataset_of("pets", json!({})).await,
        server.dataset_of("boxes", json!({"type": "object_detection"})).await,
    );
    for (network, words) in [
        ("classification_timm", "has labels for object_detection, but classification_timm needs image_classification"),
        ("faster_rcnn", "what a dataset's conversion job writes"),
        ("grounding_dino", "a layout of its own"),
    ] {
        server.post("models", json!({"network": network, "train_datasets": [boxes]})).await.refused(400, &[words]);
    }

    server.rename("pets/circle", "alone/circle");
    server.rename("pets", "only/val");
    for (folder, words) in [("alone", "one class"), ("boxes/images", "label"), ("only", "`eval_dataset`")] {
        let set = server.dataset_of(folder, json!({})).await;
        for network in ["classification_timm", "classification_pyt"] {
            let model = model(&server, network, json!({"train_datasets": [set]})).await;
            server.post("jobs", request(&model, "train")).await.refused(400, &[words]);
        }
    }
    let alone = server.dataset_of("alone", json!({})).await;
    server
        .run(request(
            &model(&server, "classification_timm", json!({"train_datasets": [pets], "eval_dataset": alone})).await,
            "train",
        ))
        .await;

    // A model may be made before its data says what it is for.
    let later = server.post("datasets", json!({"format": "auto"})).await.json();
    let early = model(&server, "rtdetr", json!({"train_datasets": [id(&later)]})).await;
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir_all("set", server.site.path("only/val")).unwrap();
    server.upload(&later, archive.into_inner().unwrap()).await.json();
    server.post("jobs", request(&early, "train")).await.refused(400, &["rtdetr needs object_detection"]);
}

#[tokio::test]
async fn one_upload_of_boxes_trains_rtdetr_dino_and_yolo() {
    let server = server_with(&["rtdetr", "dino", "yolo_v4", "ssd"]).await;
    server.example("boxes", "detection", 20);
    let boxes = server.dataset_of("boxes", json!({})).await;
    let sets =
        json!({"train_datasets": [boxes], "inference_dataset": server.dataset_of("boxes/images", json!({})).await});
    for (network, ids) in [("rtdetr", [0, 1, 2]), ("dino", [1, 2, 3])] {
        let model = model(&server, network, sets.clone()).await;
        let training = server.run(request(&model, "train")).await;
        let data = spec(&server, &training).await["dataset"].take();
        assert_eq!((&data["num_classes"], &data["eval_class_ids"]), (&json!(ids[2] + 1), &json!(ids)));
        let val = data["val_data_sources"].get(0).unwrap_or(&data["val_data_sources"]);
        assert_eq!([&data["train_data_sources"][0], val].map(|part| files_in(text(&part["image_dir"]))), [16, 4]);
        let coco: Value = serde_json::from_slice(&fs::read(text(&val["json_file"])).unwrap()).unwrap();
        assert_eq!(coco["categories"][0], json!({"id": ids[0], "name": "circle"}));

        let after = |action| with(request(&model, action), json!({"after": id(&training)}));
        assert_eq!(spec(&server, &server.run(after("evaluate")).await).await["dataset"]["test_data_sources"], *val);
        let new = spec(&server, &server.run(after("inference")).await).await["dataset"]["infer_data_sources"].take();
        assert_eq!(files_in(text(&new["image_dir"][0])), 20);
        assert_eq!(fs::read_to_string(text(&new["classmap"])).unwrap(), "circle\nsquare\ntriangle\n");
    }
    for network in ["yolo_v4", "ssd"] {
        let spec =
            spec_text(&server, &server.run(request(&model(&server, network, sets.clone()).await, "train")).await).await;
        assert!(!spec.contains("tfrecords") && values_of(&spec, "key") == ["circle", "square", "triangle"], "{spec}");
        for field in ["label_directory_path", "image_directory_path"] {
            let mut counts: Vec<_> = values_of(&spec, field).into_iter().map(files_in).collect();
            counts.sort_unstable();
            assert_eq!(counts, [4, 16], "{spec}");
        }
    }
}

#[tokio::test]
async fn class_folders_train_nvidias_classifiers_and_a_separate_eval_dataset_frees_the_held_out_images() {
    let server = server_with(&["classification_pyt", "classification_tf1", "classification_tf2"]).await;
    server.example("pets", "classification", 30);
    let pets = server.dataset_of("pets", json!({})).await;
    let sets = json!({"train_datasets": [pets]});
    let train =
        async |network, sets: &Value| server.run(request(&model(&server, network, sets.clone()).await, "train")).await;
    let data = spec(&server, &train("classification_tf2", &sets).await).await["dataset"].take();
    assert_eq!(["train_dataset_path", "val_dataset_path"].map(|key| files_in(text(&data[key]))), [24, 6]);
    assert_eq!(data["num_classes"], 3);
    let first = spec_text(&server, &train("classification_tf1", &sets).await).await;
    assert_eq!(values_of(&first, "train_dataset_path"), [text(&data["train_dataset_path"])], "it is written once");

    fs::remove_dir_all(server.site.path("pets/circle")).unwrap();
    let sets = with(sets, json!({"eval_dataset": server.dataset_of("pets", json!({})).await}));
    let training = train("classification_pyt", &sets).await;
    let data = spec(&server, &training).await["dataset"].take();
    assert_eq!(["train_dataset", "val_dataset"].map(|key| files_in(text(&data[key]["images_dir"]))), [30, 20]);
    assert_eq!(fs::read_to_string(text(&data["classes_file"])).unwrap(), "circle\nsquare\ntriangle\n");

    // With a class more, the checkpoint's numbers would stand for others.
    server.rename("pets/square", "more/ant");
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir_all("set", server.site.path("more")).unwrap();
    archive.append_dir_all("set/bee", server.site.path("pets/triangle")).unwrap();
    server.upload(&pets, archive.into_inner().unwrap()).await.json();
    let evaluate = json!({"model": training["model"], "action": "evaluate", "after": id(&training)});
    server.post("jobs", evaluate).await.refused(400, &["not those that job", "submit a new training"]);
}

#[tokio::test]
async fn masks_train_segformer_and_unet_with_their_classes_filled_in() {
    let server = server_with(&["segformer", "unet"]).await;
    server.example("masks", "segmentation", 20);
    let masks = server.dataset_of("masks", json!({})).await;
    let sets =
        json!({"train_datasets": [masks], "inference_dataset": server.dataset_of("masks/images", json!({})).await});
    let segformer = model(&server, "segformer", sets.clone()).await;
    let training = server.run(request(&segformer, "train")).await;
    let mut data = spec(&server, &training).await["dataset"]["segment"].take();
    assert_eq!((&data["num_classes"], &data["label_transform"]), (&json!(4), &json!("None")));
    assert_eq!(
        data["palette"][3],
        json!({"seg_class": "triangle", "mapping_class": "triangle", "label_id": 3, "rgb": [3, 3, 3]})
    );
    let root = data["root_dir"].take();
    let counts = ["images/train", "masks/train", "images/val", "masks/val"]
        .map(|name| files_in(Path::new(text(&root)).join(name)));
    assert_eq!(counts, [16, 16, 4, 4]);
    for (action, folder, images) in [("evaluate", "masks/val", 4), ("inference", "images/test", 20)] {
        let job = server.run(with(request(&segformer, action), json!({"after": id(&training)}))).await;
        let later = spec(&server, &job).await["dataset"]["segment"].take();
        assert_eq!(
            (&later["palette"], files_in(Path::new(text(&later["root_dir"])).join(folder))),
            (&data["palette"], images)
        );
    }

    let older = server.run(request(&model(&server, "5.5 segformer", sets.clone()).await, "train")).await;
    let data = spec(&server, &older).await["dataset"].take();
    assert_eq!((&data["input_type"], files_in(text(&data["val_dataset"]["ann_dir"]))), (&json!("rgb"), 4));

    let unet = spec_text(&server, &server.run(request(&model(&server, "5.2 unet", sets).await, "train")).await).await;
    assert_eq!(values_of(&unet, "name"), ["background", "circle", "square", "triangle"], "{unet}");
    assert_eq!(
        (values_of(&unet, "input_image_type"), values_of(&unet, "model_input_channels")),
        (vec!["color"], vec!["3"])
    );
    let listed = |list| fs::read_to_string(list).unwrap().lines().filter(|path| Path::new(path).is_file()).count();
    assert_eq!(values_of(&unet, "masks_path").into_iter().map(listed).collect::<Vec<_>>(), [16, 4]);
}

#[tokio::test]
async fn a_layout_that_takes_long_holds_up_no_other_job() {
    let server =
        with_stand_in_trainers("[pools.local]\nruntime = 'process'\ngpus = ['0', '1', '2', '3', '4', '5']").await;
    server.site.install("classification_pyt", TRAINER);
    server.example("pets", "classification", 30);
    let pets = server.dataset_of("pets", json!({})).await;
    let train = request(&model(&server, "classification_pyt", json!({"train_datasets": [pets]})).await, "train");
    let plan = server.post("jobs?dry_run=true", train.clone()).await.json();
    let layout = serde_saphyr::from_str::<Value>(text(&plan["spec_text"])).unwrap()["dataset"]["root_dir"].take();
    assert!(!Path::new(text(&layout)).exists());
    // As if another server were writing it.
    let lock = fs::File::create(format!("{}.lock", text(&layout))).unwrap();
    lock.lock().unwrap();

    // More than a pool starts at once.
    let mut waiting = Vec::new();
    for _ in 0..6 {
        waiting.push(server.submit(train.clone()).await);
    }
    server.run(script("true")).await;
    eventually("the step to show", async || server.job(&waiting[0]).await["preparing"].as_str().map(drop)).await;
    server.steer(&waiting[0], "cancel").await.json();
    server.reaches(&waiting[0], "canceled").await;
    lock.unlock().unwrap();
    for job in &waiting[1..] {
        server.reaches(job, "succeeded").await;
    }
}

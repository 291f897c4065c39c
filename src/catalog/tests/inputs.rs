use super::*;
use crate::domain::spec_path;

fn weights(is_backbone: bool) -> Vec<Weights> {
    vec![Weights { files: files("/weights", "README.md resnet.pth"), is_backbone }]
}

#[test]
fn the_bundled_trainers_spec() {
    let job = job("5.2 classification_timm train").with(|job| {
        job.datasets = vec![dataset(Role::Train, "a", "default"), dataset(Role::Train, "b", "default")];
        job.datasets[0].index = Some("/a.jsonl".into());
        job.datasets[1].index = Some("/b.jsonl".into());
    });
    assert_eq!(job.command(), "python3 /trainer/bootstrap.py train -e /job/spec.yaml");
    assert_eq!(
        job.yaml()["dataset"]["train"],
        json!([{ "dir": "/data/a", "index": "/a.jsonl" }, { "dir": "/data/b", "index": "/b.jsonl" }])
    );
}

#[test]
fn bundled_inference_reads_the_folder_that_a_format_of_taos_has_for_it_and_else_all() {
    let folder = |format, entries: &[&str]| {
        let job = job("6.26.3 classification_timm inference").after("train", "model_epoch_001.pth").with(|job| {
            job.datasets = vec![dataset(Role::Inference, "a", format)];
            job.datasets[0].entries = entries.iter().map(|entry| entry.to_string()).collect();
        });
        job.yaml()["dataset"]["inference"]["folder"].clone()
    };
    assert_eq!(folder("default", &["images_val", "images_test"]), "/data/a/images_test");
    assert_eq!(folder("auto", &["images_val", "images_test"]), "/data/a");
    assert_eq!(folder("raw", &["a.png"]), Value::Null);
}

#[test]
fn a_second_training_dataset_is_never_silently_ignored() {
    let two = |what| job(what).with(|job| job.datasets.push(dataset(Role::Train, "more", "default")));
    two("5.2 classification_pyt train").is_refused("reads one training dataset");
    assert_eq!(two("6.26.3 dino train").yaml()["dataset"]["train_data_sources"][1]["image_dir"], "/data/more/images");
}

#[test]
fn a_training_resumes_from_its_own_checkpoint_in_place_of_the_pretrained_model() {
    let first = job("5.2 ssd train").with(|job| job.pretrained = weights(true));
    assert!(first.command().contains("--resume_model_weights=/weights/resnet.pth"));
    let command = first.with(|job| job.results = files("/job", "weights/ssd_resnet18_epoch_007.hdf5")).command();
    assert!(command.contains("--resume_model_weights=/job/weights/ssd_resnet18_epoch_007.hdf5"), "{command}");
    assert!(command.contains("--initial_epoch=8"), "{command}");

    let yaml = job("5.2 dino train")
        .with(|job| (job.pretrained, job.results) = (weights(true), files("/job", "train/dino_epoch=003.pth")))
        .yaml();
    assert_eq!(yaml["train"]["resume_training_checkpoint_path"], "/job/train/dino_epoch=003.pth");
    assert_eq!(yaml["model"].get("pretrained_backbone_path"), None);
}

#[test]
fn a_backbone_and_a_whole_model_go_to_different_keys() {
    for (is_backbone, backbone, whole) in [(true, "/weights/resnet.pth", ""), (false, "", "/weights/resnet.pth")] {
        let yaml = job("6.26.3 dino train").with(|job| job.pretrained = weights(is_backbone)).yaml();
        assert_eq!(yaml["model"]["pretrained_backbone_path"], backbone);
        assert_eq!(yaml["train"]["pretrained_model_path"], whole);
    }
}

#[test]
fn later_actions_get_the_chosen_checkpoint_and_the_model_it_was_trained_as() {
    let names = "train/model_epoch_000.pth train/model_epoch_001.pth train/model_epoch_002.pth";
    let evaluate = |release: &str| {
        job(&format!("{release} dino evaluate")).after("train", names).with(|job| {
            job.ancestors[0].epoch = Some(1);
            spec_path::set(&mut job.ancestors[0].spec, "model.num_queries", json!(123));
        })
    };
    for (release, file) in [("5.5", "000"), ("6.26.3", "001")] {
        let yaml = evaluate(release).yaml();
        assert_eq!(yaml["evaluate"]["checkpoint"], format!("/train/train/model_epoch_{file}.pth"));
        assert_eq!(yaml["model"]["num_queries"], 123);
    }
    assert_eq!(evaluate("6.26.3").spec(json!({ "model": { "num_queries": 200 } })).yaml()["model"]["num_queries"], 200);
}

#[test]
fn a_parent_that_has_not_run_yet_gets_a_likely_name() {
    let job = job("5.2 yolo_v4 export").after("train", "").with(|job| job.pending = true);
    assert!(job.command().contains("--model=/train/weights/latest.hdf5"));
}

#[test]
fn an_engine_runs_in_the_deploy_image_with_the_trainings_files() {
    let job = job("5.2 classification_tf1 inference")
        .after("gen_trt_engine", "model.engine")
        .after("export", "model.onnx")
        .after("train", "weights/resnet_001.hdf5 classmap.json spec.txt")
        .with(|job| job.datasets[2].entries = vec!["images_test".to_owned()]);
    assert_eq!(job.launch().unwrap().program.image.unwrap(), "nvcr.io/nvidia/tao/tao-toolkit:5.2.0-deploy");
    let command = job.command();
    for flag in
        ["--model_path=/gen_trt_engine/model.engine", "--classmap=/train/classmap.json", "/inference/images_test"]
    {
        assert!(command.contains(flag), "{command}");
    }
    assert!(!command.contains("--key"), "{command}");
}

#[test]
fn training_reads_what_the_datasets_own_action_wrote() {
    assert!(
        job("5.2 object_detection convert")
            .command()
            .contains("--output_filename=/derived/dataset/tfrecords/tfrecords")
    );
    assert!(job("5.2 yolo_v4 train").after("convert", "").text().contains("\"/derived/train/tfrecords/tfrecords-*\""));
}

#[test]
fn detectnet_v2_gets_settings_for_each_class() {
    let job = job("5.2 detectnet_v2 train").with(|job| job.classes.names = vec!["car".to_owned(), "bus".to_owned()]);
    insta::assert_snapshot!(job.text());
}

#[test]
fn the_spec_picks_a_variant() {
    let yaml =
        job("5.2 action_recognition train").spec(json!({ "model": { "model_type": "of", "input_type": "2d" } })).yaml();
    assert_eq!(yaml["dataset"]["label_map"], json!({ "walk": 0, "sits": 1, "squa": 2, "fall": 3, "bend": 4 }));
    assert!(yaml["dataset"].get("label_map_2d").is_none() && yaml["model"].get("rgb_seq_length").is_none());
}

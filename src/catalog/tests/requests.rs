use super::*;

const TIMM: &str = "6.26.3 classification_timm train";
const PYT: &str = "5.2 classification_pyt train";

fn gpus(job: &Job) -> u32 {
    job.prepare().unwrap().gpus
}

#[test]
fn the_request_decides_the_gpus_and_otherwise_the_largest_key_of_the_spec() {
    for spec in [json!({ "gpus": 2 }), json!({ "num_gpu": 2 }), json!({ "gpus": 1, "train": { "num_gpus": 2 } })] {
        let job = job(PYT).spec(spec);
        assert_eq!((gpus(&job), job.yaml()["train"]["num_gpus"].clone()), (2, json!(2)));
        assert!(job.command().ends_with("--gpus 2") && job.yaml().get("gpus").is_none());
        assert!(job.with(|job| job.gpus = Some(3)).command().ends_with("--gpus 3"));
    }
    let listed =
        job("6.26.3 dino train").spec(json!({ "train": { "gpu_ids": [5, 7], "num_nodes": 2 } })).prepare().unwrap();
    assert_eq!((listed.gpus, listed.nodes, &listed.spec["train"]["gpu_ids"]), (2, 2, &json!([0, 1])));
    job(PYT).spec(json!({ "gpus": -1 })).is_refused("`gpus` must be a whole number");
}

#[test]
fn the_bundled_trainer_takes_the_cpu_when_there_is_nothing_else_or_it_is_told_to() {
    assert_eq!(gpus(&job(TIMM)), 1);
    assert_eq!(gpus(&job(TIMM).with(|job| job.pool_has_gpus = false)), 0);
    assert_eq!(gpus(&job(TIMM).spec(json!({ "device": "cpu" }))), 0);
    assert_eq!(gpus(&job(TIMM).spec(json!({ "device": "cpu" })).with(|job| job.gpus = Some(2))), 2);
    job(TIMM).spec(json!({ "device": "cuda" })).with(|job| job.gpus = Some(0)).is_refused("the job has no GPU");
}

#[test]
fn gpus_and_nodes_that_would_stand_idle_are_refused() {
    job("5.2 yolo_v4 evaluate").with(|job| job.gpus = Some(2)).is_refused("cannot use more than one GPU");
    for what in ["5.2 lprnet train", "5.5 classification_pyt train", "6.26.3 ocrnet train", "6.26.3 dino evaluate"] {
        job(what).with(|job| job.nodes = Some(2)).is_refused("cannot span nodes");
    }
    job(PYT).with(|job| job.gpus = Some(u32::MAX)).is_refused("no node has");
}

#[test]
fn a_wrong_value_is_refused_by_name() {
    for (spec, because) in [
        (json!([]), "must be a JSON object"),
        (json!({ "train": 3 }), "`train` must be an object, not 3"),
        (json!({ "train": null }), "`train` must be an object, not null"),
        (json!({ "train": { "num_epochs": "3" } }), "`train.num_epochs` must be an integer, not \"3\""),
        (json!({ "train": { "num_epochs": 1.5 } }), "must be an integer"),
        (json!({ "train": { "seed": null } }), "must be an integer"),
        (json!({ "train": { "num_epochs": 0 } }), "must be at least 1"),
        (json!({ "device": "tpu" }), "must be one of \"auto\", \"cuda\", \"cpu\""),
        (json!({ "model": { "backbone": "local-dir:x" } }), "must be a string that matches"),
        (json!({ "train.lr": 0.1 }), "write it as nested objects"),
    ] {
        job(TIMM).spec(spec).is_refused(because);
    }
}

#[test]
fn an_unknown_key_is_refused_with_the_nearest() {
    job(TIMM).spec(json!({ "train": { "num_epoch": 1 } })).is_refused("nearest known key is `train.num_epochs`");
    job(TIMM).spec(json!({ "image_size": 32 })).is_refused("nearest known key is `dataset.image_size`");
    job(TIMM).spec(json!({ "trian": {} })).is_refused("nearest known key is `train`");
    job(PYT).spec(json!({ "train": { "num_epochs": 1 } })).is_refused("`train.train_config.runner.max_epochs`");
    job(PYT).spec(json!({ "model": { "head": { "num_class": 1 } } })).is_refused("`model.head.num_classes`");
    job("6.26.3 dino train").spec(json!({ "train": { "anything": 1 } })).is_refused("no spec key `train.anything`");
}

#[test]
fn what_a_trainer_takes_is_accepted_though_nvidias_lists_omit_it() {
    let policy = json!({ "train": { "train_config": { "lr_config": { "policy": "step" } } } });
    assert_eq!(job(PYT).spec(policy).yaml()["train"]["train_config"]["lr_config"]["policy"], "step");
    let large = json!({ "training_config": { "batch_size_per_gpu": 64.0 }, "model_config": { "arch": "vgg" } });
    assert!(job("5.2 detectnet_v2 train").spec(large).text().contains("batch_size_per_gpu: 64\n"));
}

#[test]
fn what_nvidias_notebooks_set_is_accepted_though_its_lists_forbid_it() {
    let backbone = json!({ "model": { "backbone": { "type": "c_radio_v2_vit_base_patch16_224" } } });
    assert!(job("6.26.3 visual_changenet_classify train").spec(backbone).text().contains("c_radio_v2"));
    assert!(job("6.26.3 oneformer train").spec(json!({ "train": { "precision": "32" } })).launch().is_ok());
    // The trainer's `ema` is a section, and is off by default.
    assert_eq!(job("6.26.3 rtdetr train").spec(json!({ "train": { "ema": false } })).yaml()["train"].get("ema"), None);
}

#[test]
fn a_choice_or_a_map_replaces_the_default_rather_than_joining_it() {
    let text = job("5.2 yolo_v4 train")
        .spec(json!({ "training_config": { "optimizer": { "sgd": { "momentum": 0.9 } } } }))
        .text();
    assert!(text.contains("sgd {") && !text.contains("adam {"), "{text}");
    let labels = json!({ "dataset": { "label_map": { "run": 0 } } });
    assert_eq!(job("6.26.3 action_recognition train").spec(labels).yaml()["dataset"]["label_map"], json!({ "run": 0 }));
}

#[test]
fn untrusted_users_cannot_choose_files() {
    let untrusted = |what, spec| job(what).spec(spec).with(|job| job.trusted = false);
    untrusted(TIMM, json!({ "results_dir": "x" })).is_refused("`results_dir` is set by the server");
    untrusted(TIMM, json!({ "dataset": { "train": [{ "dir": "x" }] } })).is_refused("set by the server");
    untrusted(TIMM, json!({ "evaluate": { "checkpoint": "/x" } })).is_refused("no spec key `evaluate.checkpoint`");
    untrusted(PYT, json!({ "train": { "train_config": { "custom_hooks": [{}] } } })).is_refused("set by the server");
    for path in ["/etc/x", "../other", "a/../../b", "~/x", "https://example.com/x", "a,/etc/x"] {
        untrusted(PYT, json!({ "model": { "init_cfg": { "checkpoint": path } } }))
            .is_refused("outside the job's inputs");
        untrusted(PYT, json!({ "train": { "exp_config": { "a": [{ "b": path }] } } })).is_refused("outside the job's");
    }
    untrusted(PYT, json!({})).with(|job| job.spec_text = Some("a: 1")).is_refused("only trusted users");
}

#[test]
fn a_trusted_users_own_path_is_kept_but_results_stay_the_jobs() {
    let yaml = job(TIMM).spec(json!({ "results_dir": "/mine", "model": { "pretrained_path": "/mine" } })).yaml();
    assert_eq!((&yaml["results_dir"], &yaml["model"]["pretrained_path"]), (&json!("/job"), &json!("/mine")));
}

#[test]
fn user_text_reaches_no_shell_and_no_interpolation() {
    job(PYT).spec(json!({ "model": { "head": { "type": "${oc.env:HOME}" } } })).is_refused("would expand");
    job("6.26.3 dino train").with(|job| job.key = "${oc.env:HOME}").is_refused("`encryption_key` holds `${`");
    for key in ["a b", "a;b", "$(id)", "a'b", "`id`", "a\nb"] {
        job("5.2 yolo_v4 train").with(|job| job.key = key).is_refused("`encryption_key` holds");
    }
    job("5.2 yolo_v4 train").with(|job| job.key = "--gpus=8").is_refused("starts with `-`");
    let prune = job("5.2 yolo_v4 prune").after("train", "weights/a_1.hdf5 spec.txt");
    prune.spec(json!({ "excluded_layers": "a; id" })).is_refused("unquoted to a shell");
    job(PYT).with(|job| job.results.dir = "/my data".into()).is_refused("the path `/my data/spec.yaml` holds ' '");
    assert!(job(TIMM).with(|job| job.results.dir = "/my data".into()).launch().is_ok());
}

#[test]
fn a_prepared_spec_can_be_submitted_again() {
    for what in [TIMM, PYT, "5.2 detectnet_v2 train", "5.5 classification_tf2 train", "6.26.3 dino train"] {
        let job = job(what).with(|job| (job.gpus, job.trusted) = (Some(2), false));
        let first = job.prepare().unwrap();
        assert_eq!(job.spec(first.spec.clone()).prepare().unwrap(), first, "{what}");
    }
}

#[test]
fn an_action_that_needs_a_parent_says_which() {
    job("5.2 yolo_v4 export").is_refused("give a `train` job as its parent");
    job("5.2 yolo_v4 gen_trt_engine")
        .after("train", "a_1.hdf5")
        .is_refused("cannot follow a `train` job; give a `export`");
    job("6.26.3 classification_timm evaluate").is_refused("give a `train` job");
    job("6.26.3 classification_timm evaluate").after("train", "status.json").is_refused("left no checkpoint");
    job("3.22.02 ssd train").is_refused("give its spec file as `spec_text`");
    job("5.5 unet train").is_refused("not supported in release 5.5");
}

#[test]
fn a_spec_file_gives_its_gpus_however_it_was_saved_or_says_why_not() {
    let with_text = |text| job("6.26.3 dino train").with(|job| job.spec_text = Some(text));
    for text in [
        "data: {{train}}/images\nout: {{results}}\ntrain:\n  num_gpus: 2\n",
        "\u{feff}train:\r\n  num_gpus: 2  \r\n",
        "---\ntrain: {num_gpus: 2}",
    ] {
        assert_eq!(with_text(text).prepare().map(|prepared| prepared.gpus), Ok(2), "{text}");
    }
    for text in ["train:\n\tnum_gpus: 2\n", "```yaml\ntrain:\n  num_gpus: 2\n```\n"] {
        with_text(text).is_refused("cannot be read as YAML");
        assert_eq!(with_text(text).with(|job| job.gpus = Some(2)).prepare().unwrap().gpus, 2);
    }
}

//! Defaults that follow from the data, and requests that contradict it.

use super::*;
use crate::domain::spec_path;

/// 30 classes, 3 actions, 100 people, and 120 categories of which the last has the id 125.
fn data() -> Classes {
    let names: Vec<_> = (0..30).map(|class| format!("class{class}")).collect();
    Classes {
        folders: names.iter().cloned().collect(),
        names,
        actions: ["wave", "fall", "run"].map(str::to_owned).into(),
        people: (1..=100).collect(),
        ids: (1..120).chain([125]).collect(),
        ..Classes::default()
    }
}

fn on_data(what: &str) -> Job {
    job(what).with(|job| job.classes = data())
}

fn only(key: &str, value: Value) -> Value {
    let mut spec = json!({});
    spec_path::set(&mut spec, key, value);
    spec
}

#[test]
fn each_network_counts_its_classes_in_its_own_way() {
    let actions = json!({ "fall": 0, "run": 1, "wave": 2 });
    for (releases, network, key, value) in [
        ("5.2 5.5", "classification_pyt", "model.head.num_classes", json!(30)),
        ("6.26.3", "classification_pyt", "dataset.num_classes", json!(30)),
        ("5.2 5.5 6.26.3", "classification_tf2", "dataset.num_classes", json!(30)),
        ("6.26.3", "mae", "model.num_classes", json!(30)),
        ("5.2 5.5 6.26.3", "deformable_detr", "dataset.num_classes", json!(126)),
        ("5.2 5.5 6.26.3", "dino", "dataset.num_classes", json!(126)),
        ("6.26.3", "dino", "dataset.eval_class_ids", json!(data().ids)),
        ("6.26.3", "rtdetr", "dataset.num_classes", json!(126)),
        ("5.2", "efficientdet_tf1", "dataset_config.num_classes", json!(126)),
        ("5.2 5.5 6.26.3", "efficientdet_tf2", "dataset.num_classes", json!(126)),
        ("5.2", "mask_rcnn", "data_config.num_classes", json!(126)),
        ("6.26.3", "mask2former", "model.sem_seg_head.num_classes", json!(126)),
        ("6.26.3", "oneformer", "model.sem_seg_head.num_classes", json!(120)),
        ("5.2 5.5 6.26.3", "re_identification", "dataset.num_classes", json!(100)),
        ("5.2 5.5", "action_recognition", "dataset.label_map_3d", actions.clone()),
        ("6.26.3", "action_recognition", "dataset.label_map", actions),
    ] {
        for what in releases.split(' ').map(|release| format!("{release} {network} train")) {
            let job = on_data(&what);
            let train = job.network.action("train").unwrap();
            let (fitted, plain) = (train.schema(&data())["default"].take(), train.default_spec(&[]));
            assert_eq!(spec_path::get(&fitted, key), Some(&value), "{what}");
            // A client may post nothing, or a whole default spec that was made with or without the data.
            for posted in [json!({}), fitted, plain] {
                let spec = on_data(&what).spec(posted).with(|job| job.trusted = false).prepare().unwrap().spec;
                assert_eq!(spec_path::get(&spec, key), Some(&value), "{what}");
            }
        }
    }
}

#[test]
fn a_value_that_contradicts_the_data_is_refused() {
    let with = |what, count: u32| on_data(what).spec(only("dataset.num_classes", count.into()));
    with("6.26.3 classification_pyt train", 20).is_refused("is 20, but must be at least 30, the number of classes");
    with("5.5 classification_tf2 train", 31).is_refused("is 31, but must be 30, the number of class folders");
    with("6.26.3 dino train", 125).is_refused("at least 126, one more than the largest category id");
    with("5.5 efficientdet_tf2 train", 124).is_refused("at least 125, the largest category id");
    // EfficientDet takes 1 from every id, and NVIDIA's notebooks count on that.
    assert_eq!(with("5.5 efficientdet_tf2 train", 125).yaml()["dataset"]["num_classes"], 125);
    assert_eq!(with("6.26.3 dino train", 200).yaml()["dataset"]["num_classes"], 200);
    let labels = only("dataset.label_map", json!({ "fall": 0, "run": 1 }));
    on_data("6.26.3 action_recognition train").spec(labels).is_refused("lacks `wave`");
}

#[test]
fn rtdetr_keeps_cocos_80_classes_when_it_renumbers_them() {
    let job = on_data("6.26.3 rtdetr train").spec(only("dataset.remap_mscoco_category", true.into()));
    assert_eq!(job.yaml()["dataset"]["num_classes"], 80);
}

#[test]
fn a_label_map_keeps_the_pretrained_models_order_and_inference_finds_a_class() {
    let job = job("5.2 action_recognition inference").spec(only("model.input_type", "2d".into())).with(|job| {
        job.classes.actions = ["bend", "fall", "sits", "squa", "walk"].map(str::to_owned).into();
        job.datasets[0].entries = ["test", "train", "test/walk"].map(str::to_owned).into();
    });
    assert_eq!(job.yaml()["dataset"]["label_map"], json!({ "walk": 0, "sits": 1, "squa": 2, "fall": 3, "bend": 4 }));
    assert_eq!(job.yaml()["inference"]["inference_dataset_dir"], "/data/train/test/walk");
}

#[test]
fn a_later_action_has_its_checkpoints_class_count() {
    for what in ["5.2 dino export", "6.26.3 dino evaluate", "5.5 efficientdet_tf2 export"] {
        for trained in [91, 200] {
            let mut job = on_data(what).after("train", "train/epoch_1.pth");
            job.ancestors[0].spec["dataset"]["num_classes"] = trained.into();
            job.spec = job.network.action(&job.action).unwrap().schema(&data())["default"].take();
            assert_eq!(job.yaml()["dataset"]["num_classes"], trained, "{what}");
        }
    }
}

#[test]
fn data_that_arrives_later_gives_the_same_spec_or_the_same_refusal() {
    for given in [json!({}), only("dataset.num_classes", 91.into()), only("dataset.num_classes", 200.into())] {
        let early = job("6.26.3 dino train").spec(given.clone());
        let train = early.network.action("train").unwrap();
        let (mut spec, unchosen) =
            (early.prepare().unwrap().spec, train.take_unchosen(&mut given.clone(), &early.classes, true));
        let refitted = train.refit(&mut spec, &[], &unchosen, &data()).map(|()| spec);
        assert_eq!(refitted, on_data("6.26.3 dino train").spec(given).prepare().map(|prepared| prepared.spec));
    }
}

#[test]
fn a_job_without_its_inputs_is_refused() {
    let unconverted = |what, role| {
        usual(what).with(|job| job.datasets.iter_mut().for_each(|dataset| dataset.is_converted = dataset.role != role))
    };
    unconverted("5.2 yolo_v4 train", Role::Train).is_refused("dataset `train` has none of that; run `convert`");
    unconverted("5.2 yolo_v4 evaluate", Role::Eval).is_refused("dataset `eval` has none of that");
    unconverted("5.2 ssd train", Role::Train).is_refused("run `convert_and_index`");
    unconverted("6.26.3 ocrnet train", Role::Eval).is_refused("run `dataset_convert`");
    // These read the labels themselves.
    unconverted("5.2 ssd train", Role::Eval).launch().unwrap();
    unconverted("5.2 yolo_v4 evaluate", Role::Eval).on_engine().launch().unwrap();

    job("5.2 object_detection kmeans").is_refused("needs `size_x` and `size_y` in its spec");
    job("6.26.3 ocrnet dataset_convert").with(|job| job.datasets.truncate(4)).is_refused("works on a dataset");
}

#[test]
fn a_network_takes_only_the_labels_that_it_reads() {
    let check = |release, network, format| CATALOG.network(release, network).unwrap().check_labels(format);
    assert_eq!(check("6.26.3", "rtdetr", "kitti").unwrap_err(), "has format kitti, but rtdetr reads coco");
    assert!(check("5.2", "yolo_v4", "coco").is_err() && check("5.2", "dino", "kitti").is_err());
    assert_eq!(check("6.26.3", "mal", "coco_panoptic").and(check("6.26.3", "classification_pyt", "default")), Ok(()));
}

//! Values that NVIDIA's own parsers and schemas demand, where its API's lists say otherwise.

use super::*;
use crate::domain::spec_path;

fn in_format(what: &str, format: &str) -> Job {
    usual(what).with(|job| job.datasets.iter_mut().for_each(|dataset| format.clone_into(&mut dataset.format)))
}

#[test]
fn keys_that_a_schema_lacks_are_not_written() {
    for (job, key) in [
        (usual("5.5 classification_tf2 gen_trt_engine"), "gen_trt_engine.gpu_id"),
        (usual("5.5 efficientdet_tf2 gen_trt_engine"), "gen_trt_engine.gpu_id"),
        (usual("5.5 pointpillars evaluate"), "evaluate.num_gpus"),
        (usual("5.5 pointpillars inference"), "inference.gpu_ids"),
        (usual("5.2 centerpose evaluate").on_engine(), "export.do_constant_folding"),
        (usual("6.26.3 bevfusion train"), "model_name"),
        (usual("6.26.3 bevfusion evaluate"), "evaluate.batch_size"),
        (usual("5.5 object_detection analyze"), "data.output_dir"),
        (usual("5.5 object_detection validate"), "data.output_dir"),
    ] {
        assert_eq!(spec_path::get(&job.yaml(), key), None, "{} {}", job.network.name, job.action);
    }
}

#[test]
fn flags_that_the_deploy_image_lacks_are_not_passed() {
    for (network, flag) in [
        ("detectnet_v2", "--verbose"),
        ("detectnet_v2", "--framework"),
        ("unet", "--verbose"),
        ("classification_tf1", "--label_dir"),
    ] {
        let command = usual(&format!("5.2 {network} evaluate")).on_engine().command();
        assert!(!command.contains(flag), "{command}");
    }
}

#[test]
fn every_yaml_action_on_an_engine_is_given_it_as_trt_engine() {
    for network in CATALOG.releases().iter().flat_map(|release| CATALOG.networks(release).unwrap()) {
        for name in ["evaluate", "inference"] {
            let (Ok(_), Ok(action)) = (network.action("gen_trt_engine"), network.action(name)) else { continue };
            let job = every_action::usual_job(&network, action).on_engine();
            if network.name == "mae" {
                job.is_refused("only builds its engines");
            } else if action.spec_file() == "spec.yaml" {
                assert_eq!(
                    job.yaml()[name]["trt_engine"],
                    "/gen_trt_engine/model.engine",
                    "{} {action}",
                    network.release
                );
            }
        }
    }
}

#[test]
fn inputs_have_the_shape_that_each_release_reads() {
    let calibration = "gen_trt_engine.tensorrt.calibration.cal_image_dir";
    for (job, key, value) in [
        (usual("5.2 centerpose gen_trt_engine"), calibration, json!("/data/calibration/train")),
        (usual("5.5 centerpose gen_trt_engine"), calibration, json!(["/data/calibration/train"])),
        (usual("5.5 optical_inspection gen_trt_engine"), calibration, json!(["/data/calibration/images"])),
        (in_format("5.5 object_detection augment", "kitti"), "data.dataset_type", json!("kitti")),
        (in_format("5.5 object_detection augment", "kitti"), "data.ann_path", json!("/data/dataset/labels")),
        (in_format("5.5 object_detection analyze", "coco"), "data.ann_path", json!("/data/dataset/annotations.json")),
        (in_format("6.26.3 object_detection analyze", "coco"), "data.input_format", json!("COCO")),
        (usual("5.5 image validate"), "data.image_dir", json!("/data/inference")),
        (usual("6.26.3 nvdinov2 distill"), "model.distill.enable", json!(true)),
        (usual("6.26.3 efficientdet_tf2 retrain"), "train.validation_interval", json!(1)),
    ] {
        assert_eq!(spec_path::get(&job.yaml(), key), Some(&value), "{} {}", job.network.name, job.action);
    }
}

#[test]
fn each_program_runs_in_the_image_that_has_it() {
    for (what, tag, command) in [
        ("6.26.3 classification_tf2 train", "6.0.0-tf2", "classification_tf2 train"),
        ("6.26.3 object_detection convert_efficientdet_tf2", "6.0.0-tf2", "efficientdet_tf2 dataset_convert"),
        ("6.26.3 pointpillars gen_trt_engine", "6.26.3-deploy", "pointpillars gen_trt_engine"),
        ("6.26.3 bevfusion dataset_convert", "5.5.0-pyt", "bevfusion convert"),
        ("6.26.3 nvdinov2 distill", "6.26.3-pyt", "nvdinov2 train"),
    ] {
        let program = usual(what).launch().unwrap().program;
        assert_eq!(program.image.unwrap(), format!("nvcr.io/nvidia/tao/tao-toolkit:{tag}"));
        assert_eq!(program.argv[..2].join(" "), command);
    }
}

#[test]
fn the_weights_that_nvidias_notebooks_ask_for_are_listed() {
    for (release, network, path) in [
        ("5.2", "visual_changenet", "/visual_changenet_classification:visual_changenet_nvpcb_trainable_v1.0"),
        ("5.2", "visual_changenet", "/visual_changenet_segmentation_levircd:visual_changenet_levircd_trainable_v1.0"),
        ("6.26.3", "classification_tf2", "/pretrained_classification_tf2:efficientnet_b0"),
        ("6.26.3", "efficientdet_tf2", "/pretrained_efficientdet_tf2:efficientnet_b0"),
    ] {
        assert!(
            CATALOG.pretrained(release).iter().any(|model| model.network == network && model.ngc_path.ends_with(path))
        );
    }
}

//! The launches whose entrypoints would take GPU 0, whatever the job was given.

use super::*;

fn on_gpus(job: Job, ids: &[u32]) -> Job {
    job.with(|job| {
        (job.view, job.gpus) = (GpuView::Assigned, Some(ids.len() as u32));
        job.devices = ids.iter().map(|&id| Device { id: id.to_string(), kind: None, index: Some(id) }).collect();
    })
}

/// The command within the shell that announces its success.
fn script(job: &Job) -> String {
    let argv = job.launch().unwrap().program.argv;
    assert_eq!(argv[..4], ["sh", "-c", r#""$@" && echo "Execution status: PASS""#, "sh"], "{argv:?}");
    argv[4..].join(" ")
}

#[test]
fn a_script_runs_without_the_entrypoint_that_would_move_it() {
    let torchrun = "torchrun --nproc_per_node=1 -m nvidia_tao_pytorch";
    for (what, starter, module) in [
        ("5.5 classification_pyt export", torchrun, "cv.classification.scripts.export"),
        ("5.5 segformer export", torchrun, "cv.segformer.scripts.export"),
        ("5.5 pointpillars prune", torchrun, "pointcloud.pointpillars.scripts.prune"),
        ("6.26.3 pointpillars evaluate", torchrun, "pointcloud.pointpillars.scripts.evaluate"),
        ("6.26.3 rtdetr train", torchrun, "cv.rtdetr.scripts.train"),
        ("6.26.3 rtdetr quantize", torchrun, "cv.rtdetr.scripts.quantize"),
        ("6.26.3 bevfusion dataset_convert", torchrun, "cv.bevfusion.scripts.convert"),
        ("6.26.3 object_detection auto_label", "python -m nvidia_tao_ds", "auto_label.scripts.generate"),
        (
            "5.5 classification_tf2 gen_trt_engine",
            "python -m nvidia_tao_deploy",
            "cv.classification_tf2.scripts.gen_trt_engine",
        ),
        (
            "5.2 ml_recog gen_trt_engine",
            "python -m nvidia_tao_deploy",
            "cv.metric_learning_recognition.scripts.gen_trt_engine",
        ),
    ] {
        let expected = format!("{starter}.{module} --config-path=/job --config-name=spec.yaml");
        assert_eq!(script(&on_gpus(usual(what), &[3])), expected);
        assert_eq!(script(&usual(what).with(|job| job.view = GpuView::Inherited)), expected);
        // The entrypoint does no harm on GPU 0, or where it sees no other.
        for job in [on_gpus(usual(what), &[0]), usual(what)] {
            assert!(job.command().contains(" -e /job/spec.yaml") && !job.command().contains(module), "{what}");
        }
    }
    // A script numbers the devices that it is given from 0.
    assert_eq!(on_gpus(usual("6.26.3 rtdetr export"), &[3]).yaml()["export"]["gpu_id"], 0);
    let labelling = on_gpus(usual("6.26.3 object_detection auto_label"), &[2, 3]);
    assert!(script(&labelling).starts_with("torchrun --nproc_per_node=2 -m "));
    assert_eq!(labelling.launch().unwrap().program.env["TAO_VISIBLE_DEVICES"], "0,1");
    assert_eq!(on_gpus(usual("5.5 auto_label generate"), &[3]).yaml()["gpu_ids"], json!([0]));
}

/// Release 5.2's deploy entrypoint refuses an index above the count of visible GPUs, and 5.5's ignores it.
#[test]
fn no_engine_of_release_5_goes_through_its_entrypoint() {
    for network in ["5.2", "5.5"].iter().flat_map(|release| CATALOG.networks(release).unwrap()) {
        for name in ["gen_trt_engine", "evaluate", "inference"] {
            let (Ok(_), Ok(action)) = (network.action("gen_trt_engine"), network.action(name)) else { continue };
            let job = on_gpus(every_action::usual_job(&network, action), &[3]);
            let command = script(&if name == "gen_trt_engine" { job } else { job.on_engine() });
            let package = match network.name.as_str() {
                "dssd" => "ssd",
                "yolo_v4_tiny" => "yolo_v4",
                "ml_recog" => "metric_learning_recognition",
                other => other,
            };
            assert!(
                command.starts_with(&format!("python -m nvidia_tao_deploy.cv.{package}.scripts.{name} ")),
                "{command}"
            );
        }
    }
    assert_eq!(on_gpus(usual("6.26.3 dino evaluate").on_engine(), &[3]).yaml()["evaluate"]["gpu_ids"], json!([3]));
}

#[test]
fn efficientdet_is_never_left_to_the_devices_that_its_export_script_sets() {
    for what in
        ["5.2 efficientdet_tf1 train", "5.2 efficientdet_tf2 evaluate", "5.2 object_detection convert_efficientdet_tf2"]
    {
        let command = usual(what).with(|job| job.view = GpuView::Inherited).command();
        assert!(command.contains("--gpu_index") && !command.contains("--multi-node"), "{command}");
    }
    let slice = Device { id: "MIG-aaaa".to_owned(), kind: None, index: None };
    let on_slice = on_gpus(usual("5.5 efficientdet_tf2 train"), &[0]).with(|job| job.devices = vec![slice]);
    on_slice.is_refused("names its GPU by index");
    for what in ["5.2 efficientdet_tf1 export", "6.26.3 efficientdet_tf2 export"] {
        assert!(script(&on_gpus(usual(what), &[3])).starts_with("python -c import os, runpy, sys;"), "{what}");
    }
    let ranks =
        usual("6.26.3 efficientdet_tf2 train").with(|job| (job.view, job.nodes) = (GpuView::Inherited, Some(2)));
    assert!(script(&ranks).starts_with("python -m nvidia_tao_tf2.cv.efficientdet.scripts.train --config-path=/job "));
}

#[test]
fn augmentation_of_release_5_2_is_told_its_gpus_by_flag() {
    let augment = || usual("5.2 augmentation generate");
    assert!(on_gpus(augment(), &[2, 3]).command().ends_with("--gpu_ids [2,3]"));
    assert!(augment().with(|job| job.gpus = Some(2)).command().ends_with("--num_gpus 2"));
    assert!(
        augment().with(|job| job.view = GpuView::Inherited).command().contains("--gpu_ids \"[$CUDA_VISIBLE_DEVICES]\"")
    );
}

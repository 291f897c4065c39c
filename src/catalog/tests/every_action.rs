use super::*;
use crate::domain::search::Keys;

pub(super) fn networks_and_dataset_types(release: &str) -> Vec<Arc<Network>> {
    let types =
        CATALOG.dataset_type_names(release).into_iter().map(|name| CATALOG.dataset_type(release, &name).unwrap());
    CATALOG.networks(release).unwrap().into_iter().chain(types).collect()
}

/// The job as a client sends it: with the whole default spec, after the jobs that it needs.
pub(super) fn usual_job(network: &Arc<Network>, action: &Action) -> Job {
    let mut job = job_of(network.clone(), &action.name);
    job.classes.names = vec!["car".to_owned(), "person".to_owned()];
    job.pretrained = vec![Weights { files: files("/weights", "embed.pth inception.pth"), is_backbone: true }];
    if action.takes_only_text() {
        job.spec_text = Some("data: {{train}}");
    } else {
        job.spec = action.schema(&job.classes)["default"].take();
        job.trusted = false;
        for required in action.parameters().iter().filter(|parameter| parameter.required) {
            job.spec[&required.path] = 960.into();
        }
    }
    let job = match action.name.as_str() {
        "gen_trt_engine" | "trtexec" => job.after("export", "model.onnx"),
        "retrain" => job.after("prune", "model.pth"),
        _ if action.follows().contains(&"train") => job,
        _ => return job,
    };
    job.after("train", "train/epoch_1.pth train/epoch_1/adapter.safetensors spec.txt classmap.json")
}

#[test]
fn every_default_spec_validates_renders_and_launches_with_nothing_unfilled() {
    let mut launched = 0;
    for release in CATALOG.releases() {
        for network in networks_and_dataset_types(&release) {
            for action in network.actions().filter(|action| action.unsupported().is_none()) {
                let name = format!("{release} {action}");
                let job = usual_job(&network, action);
                let invocation = job.launch().unwrap_or_else(|error| panic!("{name}: {error}"));
                let text = invocation.spec_text.unwrap_or_default();
                let whole = format!("{} {text}", invocation.program.argv.join(" "));
                let placeholder = whole.split('{').skip(1).find(|rest| rest.starts_with(|c: char| c.is_alphabetic()));
                assert!(placeholder.is_none() && !whole.contains("???") && !whole.contains(" | "), "{name}: {whole}");
                assert!(
                    whole.contains("/job") || whole.contains("/derived/dataset"),
                    "{name} is given no output: {whole}"
                );
                assert_eq!(invocation.program.image.is_none(), network.reads_index(), "{name}");
                for need in action.datasets_needed().into_iter().filter(|need| need.required) {
                    assert!(
                        whole.contains(&format!("/{}", need.role.source())),
                        "{name} does not use {need:?}: {whole}"
                    );
                }
                if action.needs_parent() {
                    assert!(whole.contains(&format!("/{}/", job.ancestors[0].action)), "{name} ignores its parent");
                }
                if invocation.files.first().is_some_and(|(file, _)| file.ends_with(".yaml")) {
                    assert!(serde_saphyr::from_str::<Value>(&text).unwrap().is_object(), "{name}");
                }
                launched += 1;
            }
        }
    }
    assert!(launched > 550, "only {launched} actions are supported");
}

#[test]
fn every_action_that_takes_several_gpus_is_told_of_them() {
    for release in CATALOG.releases() {
        for network in networks_and_dataset_types(&release) {
            // The bundled trainers read the count from their environment.
            let actions = network.actions().filter(|_| !network.reads_index());
            for action in actions.filter(|action| action.takes_several_gpus() && action.unsupported().is_none()) {
                let told = |gpus| usual_job(&network, action).with(|job| job.gpus = Some(gpus)).launch().unwrap();
                assert_ne!(told(1), told(2), "{release} {action}");
            }
        }
    }
}

#[test]
fn the_keys_that_a_search_reads_exist() {
    for network in CATALOG.releases().iter().flat_map(|release| CATALOG.networks(release).unwrap()) {
        let Ok(train) = network.action("train") else { continue };
        let Keys { epochs, batch_size, learning_rate, intervals } = &network.keys;
        assert!(epochs.is_some() || train.takes_only_text(), "{train} has no epochs key");
        for key in [epochs, batch_size, learning_rate].into_iter().flatten().chain(intervals) {
            assert!(train.parameter(key).is_some(), "{train} has no `{key}`");
        }
    }
}

#[test]
fn every_task_of_3_22_02_resolves_to_its_image() {
    let (_, listed) = CATALOG.images().releases()[0];
    assert_eq!(listed.tasks.values().flatten().count(), 33);
    for (image, tasks) in &listed.tasks {
        for task in tasks {
            let network = CATALOG.network("3.22.02", task).unwrap();
            assert!(
                network.actions().count() > 0 && network.actions().all(|action| action.image.as_ref() == Some(image))
            );
        }
    }
    let image = |task| CATALOG.network("3.22.02", task).unwrap().action("train").unwrap().image.clone().unwrap();
    assert_eq!(image("detectnet_v2"), "nvcr.io/nvidia/tao/tao-toolkit-tf:v3.21.11-tf1.15.4-py3");
    assert_eq!(image("n_gram"), "nvcr.io/nvidia/tao/tao-toolkit-lm:v3.21.08-py3");
}

#[test]
fn names_of_release_4_0_are_aliases() {
    let network = CATALOG.network("5.2", "classification").unwrap();
    assert_eq!(network.name, "classification_tf1");
    assert_eq!(network.action("convert").unwrap().name, "gen_trt_engine");
    assert_eq!(CATALOG.default_release_with("efficientdet").as_deref(), Some("5.2"));
    assert_eq!(CATALOG.default_release_with("classification_timm").as_deref(), Some("6.26.3"));
    assert_eq!(CATALOG.default_release_with("efficientdet_tf2").as_deref(), Some("5.5"));
    assert!(CATALOG.network("6.26.3", "yolo_v4").unwrap_err().contains("release 5.2 has it"));
}

#[test]
fn a_datasets_actions_follow_from_its_format() {
    let actions = |name, format| CATALOG.dataset_type("5.2", name).unwrap().action_names_for(format);
    assert_eq!(actions("instance_segmentation", "coco"), ["convert"]);
    assert!(actions("object_detection", "kitti").contains(&"convert_and_index".to_owned()));
    assert!(actions("object_detection", "raw").is_empty() && actions("semantic_segmentation", "unet").is_empty());
    assert_eq!(actions("ocrnet", "default"), ["dataset_convert"]);
    assert!(CATALOG.dataset_type("5.2", "dino").is_err());
    job("5.2 object_detection convert").with(|job| job.datasets[4].format = "coco".into()).is_refused("format kitti");
}

#[test]
fn pretrained_models_have_nvidias_ids() {
    for release in ["5.2", "5.5", "6.26.3"] {
        assert!(pretrained::list(&CATALOG.tree, release).unwrap().len() > 100);
    }
    let path = "nvidia/tao/pretrained_fan_classification_imagenet:fan_hybrid_tiny";
    let mut models = CATALOG.pretrained("5.5").into_iter();
    let model = models.find(|model| model.ngc_path == path && model.network == "classification_pyt").unwrap();
    assert_eq!(model.id.to_string(), "f4ca2eed-6895-50a4-994f-4b7e34629e8b");
}

#[test]
fn the_trainer_is_installed_once() {
    let cache = tempfile::tempdir().unwrap();
    let dir = trainer::install(cache.path()).unwrap();
    assert!(dir.join("bootstrap.py").is_file() && dir.join("taod_trainer/tasks/detection.py").is_file());
    assert_eq!(trainer::install(cache.path()).unwrap(), dir);
    assert_eq!(std::fs::read_dir(cache.path()).unwrap().count(), 1);
}

//! What is launched differently in TAO 7. The values are those of NVIDIA's skill bank and of the programs' sources.

use super::{every_action::usual_job, *};

fn usual(network: &str, action: &str) -> Job {
    let network = CATALOG.network("7.1.0", network).unwrap();
    usual_job(&network, network.action(action).unwrap())
}

fn after_training(mut job: Job, files: &str) -> Job {
    job.ancestors.clear();
    job.after("train", files)
}

#[test]
fn nvpanoptix3d_starts_as_a_module_and_reports_under_its_action() {
    let program = usual("nvpanoptix3d", "train").launch().unwrap().program;
    assert_eq!(
        program.argv.join(" "),
        "python -m nvidia_tao_pytorch.cv.nvpanoptix3d.entrypoint.nvpanoptix3d train -e /job/spec.yaml"
    );
    assert_eq!(program.image.unwrap(), "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt");
    let network = CATALOG.network("7.1.0", "nvpanoptix3d").unwrap();
    assert_eq!(network.action("train").unwrap().status_files()[0], "train/status.json");
}

#[test]
fn dinov3_resumes_from_its_whole_checkpoint_and_hands_on_its_teacher() {
    let saved = "train/teacher_epoch_001_step_00020.pth train/model_epoch_001_step_00020.pth \
                 train/student_epoch_001_step_00020.pth";
    let resumed = usual("dinov3", "train").with(|job| job.results = files("/job", saved)).launch().unwrap();
    assert!(resumed.spec_text.unwrap().contains("/job/train/model_epoch_001_step_00020.pth"));
    for action in ["export", "inference", "convert"] {
        let spec = after_training(usual("dinov3", action), saved).launch().unwrap().spec_text.unwrap();
        assert!(spec.contains("/train/teacher_epoch_001_step_00020.pth"), "{spec}");
    }
}

#[test]
fn cosmos_rl_reads_toml_and_shards_over_the_jobs_gpus() {
    let shards = |job: &mut Job| job.spec["policy"]["parallelism"]["dp_shard_size"] = 4.into();
    let Invocation { program, spec_text, .. } = usual("cosmos-rl", "train").with(shards).launch().unwrap();
    assert_eq!(program.argv, ["cosmos-rl", "--config=/job/spec.toml", "/opt/cosmos_rl/tao_sft_example.py"]);
    assert_eq!([&program.env["TAO_API_RESULTS_DIR"], &program.env["TAO_API_JOB_ID"]], ["/", "job"]);
    let spec: Value = toml::from_str(&spec_text.unwrap()).unwrap();
    assert_eq!((&spec["policy"]["parallelism"]["dp_shard_size"], &spec["train"]["resume"]), (&json!(4), &Value::Null));

    let saved = files("/job", "train/1/checkpoints/epoch_1/policy/model_rank_0.pth");
    let resumed = usual("cosmos-rl", "train").with(|job| job.results = saved).with(|job| job.gpus = Some(2));
    let spec: Value = toml::from_str(&resumed.launch().unwrap().spec_text.unwrap()).unwrap();
    assert_eq!((&spec["policy"]["parallelism"]["dp_shard_size"], &spec["train"]["resume"]), (&json!(2), &json!(true)));
}

#[test]
fn cosmos_rl_evaluates_the_last_adapter_over_its_base_model() {
    let saved =
        "train/1/safetensors/epoch_10/adapter_model.safetensors train/1/safetensors/epoch_9/adapter_model.safetensors";
    let text = after_training(usual("cosmos-rl", "evaluate"), saved).launch().unwrap().spec_text.unwrap();
    let model = &toml::from_str::<Value>(&text).unwrap()["model"];
    assert!(model["model_name"].as_str().unwrap().ends_with("/safetensors/epoch_10"), "{model}");
    assert_eq!((&model["enable_lora"], &model["base_model_path"]), (&json!(true), &json!("/weights")));
}

#[test]
fn cosmos_embed_takes_the_whole_checkpoint_of_its_last_iteration() {
    let saved =
        "train/checkpoints/iter_000001000.pt train/checkpoints/iter_000002000.pt train/cosmos_embed1_model_2000.pth";
    let Invocation { program, spec_text, .. } =
        after_training(usual("cosmos-embed", "export"), saved).launch().unwrap();
    assert_eq!(program.argv[3..], ["bash", "export", "-e", "/job/spec.yaml"]);
    assert!(spec_text.unwrap().contains("checkpoints/iter_000002000.pt"));
}

#[test]
fn the_pretrained_models_are_those_of_6_26_3_whose_networks_are_left() {
    let mut earlier = CATALOG.pretrained("6.26.3");
    earlier.retain(|model| CATALOG.network("7.1.0", &model.network).is_ok());
    assert!(earlier.iter().any(|model| model.network == "dino"));
    assert_eq!(CATALOG.pretrained("7.1.0"), earlier);
}

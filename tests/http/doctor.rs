//! `taod doctor` on pools that need no cluster. The suites `slurm` and `trainer` have the rest.

use std::{fs, process::Command};

/// Whether it passed, and all that it printed.
fn doctor(config: &str, options: &[&str]) -> (bool, String) {
    doctor_with("no-gpu", config, options)
}

/// `machine` is the folder of `tests/stand-ins` that has its `nvidia-smi`.
fn doctor_with(machine: &str, config: &str, options: &[&str]) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("taod.toml"), config).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_taod"))
        .args(["doctor", "--config", "taod.toml", "--data-dir", "data"])
        .args(options)
        .current_dir(&folder)
        .env_clear()
        .env("PATH", format!("{}/tests/stand-ins/{machine}:/usr/bin:/bin", env!("CARGO_MANIFEST_DIR")))
        .output()
        .unwrap();
    let passed = output.status.success();
    assert!(!passed || fs::read_dir(folder.path().join("data")).unwrap().next().is_none(), "it left files behind");
    (passed, String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

const SOUND: &str = "[pools.desk]\nruntime = 'process'\ngpus = ['0', '1']\n";

#[test]
fn a_sound_local_pool_runs_the_test_job() {
    let (passed, report) = doctor(SOUND, &["--no-training"]);
    assert!(passed && report.contains("GPUs: 2") && report.contains("read the data and wrote a result"), "{report}");
}

#[test]
fn every_pool_is_checked_unless_one_is_named() {
    let config = format!("{SOUND}[pools.cluster]\nexecutor = 'slurm'\ncommand_prefix = ['/nowhere/ssh']");
    let (passed, report) = doctor(&config, &["--no-training"]);
    assert!(!passed && report.contains("cannot run `/nowhere/ssh`") && report.contains("GPUs: 2"), "{report}");
    assert!(doctor(&config, &["--pool", "desk", "--no-training"]).0);
    let (passed, report) = doctor(&config, &["--pool", "dgx"]);
    assert!(!passed && report.contains("the pools are: cluster, desk"), "{report}");
}

#[test]
fn a_broken_driver_is_a_failure_and_not_a_machine_without_gpus() {
    let (passed, report) = doctor_with("broken-driver", "[pools.desk]\nruntime = 'process'", &[]);
    assert!(!passed && report.contains("version mismatch") && report.contains("reboot"), "{report}");
}

#[test]
fn a_missing_runtime_is_named() {
    let config = "[pools.desk]\nruntime = 'apptainer'\nruntime_program = '/nowhere/apptainer'\ngpus = []";
    let (passed, report) = doctor(config, &["--image", "/nowhere/image.sif"]);
    assert!(!passed && report.contains("/nowhere/apptainer") && report.contains("to mend"), "{report}");
}

#[cfg(feature = "kubernetes")]
#[test]
fn a_kubernetes_cluster_that_does_not_answer_is_reported() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = serde_json::json!({
        "clusters": [{"name": "a", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "current-context": "a",
    });
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, kubeconfig.to_string()).unwrap();
    let config = format!("[pools.k8s]\nexecutor = 'kubernetes'\nclaim = 'data'\nkubeconfig = {:?}", file.path());
    let (passed, report) = doctor(&config, &[]);
    assert!(!passed && report.contains("FAILED capacity") && report.contains("KUBECONFIG"), "{report}");
}

//! What becomes of a job's image on a machine whose container engine is missing or down. `docker` is a stand-in.

use std::fs;

use crate::support::*;

/// Answers with the file `engine`, once that exists.
const DOCKER: &str = r#"#!/bin/sh
    cat "$HOME/engine" 2>/dev/null || { echo 'Cannot connect to the Docker daemon.' >&2; exit 1; }"#;

/// With no other runtime on its `PATH`.
async fn machine() -> Site {
    let site = Site::new("[pools.desk]\ngpus = ['0', '1']").await;
    site.install("docker", DOCKER);
    for tool in ["cat", "sh"] {
        std::os::unix::fs::symlink(format!("/bin/{tool}"), site.path("bin").join(tool)).unwrap();
    }
    let path = site.path("bin");
    site.env("PATH", path.display())
}

fn in_image() -> Value {
    json!({"command": ["sh", "-c", "echo ran"], "image": "pytorch/pytorch", "gpus": 1})
}

async fn plan(server: &Server, request: Value) -> String {
    server.post("jobs?dry_run=true", request).await.json().to_string()
}

#[tokio::test]
async fn an_image_is_refused_until_the_engine_is_up() {
    let server = machine().await.start().await;
    server.post("jobs", in_image()).await.refused(400, &["pytorch/pytorch", "start docker", "Cannot connect"]);
    fs::remove_file(server.site.path("bin/docker")).unwrap();
    let advises = async || server.post("jobs", in_image()).await.text().contains("install Docker").then_some(());
    eventually("advice on what to install", advises).await;

    server.site.install("docker", DOCKER);
    fs::write(server.site.path("engine"), "{}").unwrap();
    let is_taken =
        async || Some(server.post("jobs?dry_run=true", in_image()).await.text()).filter(|plan| plan.contains("argv"));
    assert!(eventually("the engine to be found", is_taken).await.contains(r#""runtime":"docker""#));
}

#[tokio::test]
async fn a_queued_job_does_not_run_on_the_host_after_a_restart_without_the_engine() {
    let site = machine().await;
    fs::write(site.path("engine"), "{}").unwrap();
    let mut server = site.start().await;
    server.post("pools/desk/drain", json!({})).await.json();
    let job = server.submit(in_image()).await;
    fs::remove_file(server.site.path("engine")).unwrap();
    server.restart().await;
    server.post("pools/desk/undrain", json!({})).await.json();
    let failure = server.reaches(&job, "failed").await["failure"].take();
    assert!(failure["evidence"].as_str().unwrap().contains("no container runtime"), "{failure}");
    assert!(!server.log(&job).await.contains("ran\n"));
}

#[tokio::test]
async fn a_network_whose_program_is_on_the_path_needs_no_runtime() {
    let server = machine().await.start().await;
    let request = json!({"model": id(&server.classification_model(json!({})).await), "action": "train"});
    server.post("jobs", request.clone()).await.refused(400, &["start docker", "put `classification_pyt` on"]);
    server.site.install("classification_pyt", "#!/bin/sh");
    assert!(plan(&server, request).await.contains(r#""runtime":"process""#));
}

#[tokio::test]
async fn the_engines_own_report_tells_of_wsl_and_selinux() {
    for (report, flags) in [
        (r#"{"KernelVersion":"5.15.167.4-microsoft-standard-WSL2"}"#, r#""--gpus","all""#),
        (r#"{"SecurityOptions":["name=seccomp,profile=builtin","name=selinux"]}"#, r#""label=disable""#),
        (r#"{"host":{"buildahVersion":"1.33.7","security":{"selinuxEnabled":true}}}"#, r#""label=disable""#),
    ] {
        let site = machine().await;
        fs::write(site.path("engine"), report).unwrap();
        let plan = plan(&site.start().await, in_image()).await;
        assert!(plan.contains(flags), "{plan}");
    }
}

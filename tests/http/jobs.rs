//! Submitting, running and steering jobs through `/taod/v1`.

use reqwest::Method;

use crate::support::*;

fn epochs(count: u32) -> Value {
    json!({"train": {"train_config": {"runner": {"max_epochs": count}}}})
}

#[tokio::test]
async fn a_command_runs_with_its_files_datasets_and_environment() {
    let server = Server::start().await;
    let data = server.dataset(json!({}), tar_gz(&[("a.txt", "data\n"), ("b.txt", "")])).await;
    let program =
        "cat $TAOD_DATASET_MY_SET/a.txt; echo $TAOD_GPUS $CUDA_VISIBLE_DEVICES \"$WORD\" ${TAOD_ADMIN_KEY-none}";
    let request = json!({
        "command": ["sh", "src/run.sh"], "files": {"src/run.sh": format!("{program}; echo made > out.txt")},
        "datasets": {"my-set": data["id"]}, "env": {"WORD": "$(id) 'x'"}, "gpus": 2,
    });
    let job = server.run(request).await;
    assert_eq!(server.log(&job).await, "data\n2 0,1 $(id) 'x' none\n");
    assert_eq!((&job["exit_code"], &job["devices"], &job["failure"]), (&json!(0), &json!(["0", "1"]), &Value::Null));
    assert_eq!(server.get(&format!("jobs/{}/files/out.txt", id(&job))).await.text(), "made\n");
    let archive = server.get(&format!("jobs/{}/archive", id(&job))).await;
    assert_eq!(names_in(&archive.body), ["out.txt", "src/run.sh"].map(|name| format!("{}/{name}", id(&job))));
    let events = server.get(&format!("jobs/{}/events", id(&job))).await.json();
    let states: Vec<_> = events["events"].as_array().unwrap().iter().map(|event| event["state"].clone()).collect();
    assert_eq!((&states[..2], states.last()), (&[json!("queued"), json!("starting")][..], Some(&json!("succeeded"))));
}

#[tokio::test]
async fn a_model_trains_and_its_child_gets_the_checkpoint() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let train = server.submit(json!({"model": model["id"], "action": "train", "spec": epochs(2), "gpus": 2})).await;
    let evaluate = server.run(json!({"model": model["id"], "action": "evaluate", "after": train["id"]})).await;
    let train = server.job(&train).await;
    assert_eq!((&train["devices"], &train["progress"]["epoch"]), (&json!(["0", "1"]), &json!(2)));
    let spec = async |job: &Value| server.get(&format!("jobs/{}/plan", id(job))).await.json()["spec_text"].to_string();
    assert!(
        spec(&evaluate).await.contains(&format!("{}/train/model_epoch_002.pth", id(&train))),
        "{}",
        spec(&evaluate).await
    );
    let metrics = server.get(&format!("jobs/{}/metrics", id(&train))).await.json();
    assert_eq!(metrics["kpi"]["loss"]["points"].as_array().unwrap().len(), 2);

    let by_epoch = json!({"checkpoint": "epoch", "checkpoint_epochs": {id(&train): 1}});
    server.patch(&format!("models/{}", id(&model)), by_epoch).await.json();
    let export = server.run(json!({"model": model["id"], "action": "export", "after": train["id"]})).await;
    assert!(spec(&export).await.contains("model_epoch_001.pth"));
}

#[tokio::test]
async fn a_paused_job_frees_its_gpus_and_resumes_from_its_checkpoint() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let job = server.submit(json!({"model": model["id"], "action": "train", "spec": epochs(999), "gpus": 2})).await;
    server.logs_line(&job, "epoch 1 of 999").await;
    server.steer(&job, "resume").await.refused(409, &["only a paused or ended job"]);
    server.steer(&job, "pause").await.json();
    server.reaches(&job, "paused").await;
    server.run(with(script("true"), json!({"gpus": 2}))).await;

    server.post(&format!("jobs/{}/resume", id(&job)), json!({"spec": epochs(2)})).await.json();
    assert_eq!(server.reaches(&job, "succeeded").await["attempts"], 2);
    let log = server.log(&job).await;
    assert!(log.contains("epoch 1 of 999") && log.contains("resuming after epoch 1"), "{log}");
    let plan = server.get(&format!("jobs/{}/plan", id(&job))).await.json();
    assert!(plan["spec_text"].as_str().unwrap().contains("model_epoch_001.pth"), "{plan:#}");
    server.steer(&job, "cancel").await.refused(409, &["already ended"]);
}

#[tokio::test]
async fn a_failed_parent_fails_its_descendants_with_the_reason() {
    let server = Server::start().await;
    let parent = server.submit(script(&format!("{}; exit 3", server.gate("go")))).await;
    let child = server.submit(with(script("true"), json!({"after": parent["id"]}))).await;
    let grandchild = server.submit(with(script("true"), json!({"after": child["id"]}))).await;
    assert_eq!(child["waiting"]["code"], "parent");
    server.delete(&format!("jobs/{}", id(&parent))).await.refused(409, &["cancel it first"]);
    server.open("go");
    let failure = &server.reaches(&grandchild, "failed").await["failure"];
    assert_eq!(failure["cause"], "parent-failed");
    assert!(failure["evidence"].as_str().unwrap().contains(id(&child)));
    assert!(server.log(&child).await.contains("parent-failed"));
    assert_eq!(server.job(&parent).await["exit_code"], 3);
}

#[tokio::test]
async fn a_job_past_its_time_limit_is_stopped() {
    let server = Server::start().await;
    let job = server.submit(with(server.gated("never", 0), json!({"time_limit": 0.2, "retries": 2}))).await;
    let job = server.reaches(&job, "failed").await;
    assert_eq!((&job["failure"]["cause"], &job["attempts"]), (&json!("time-limit"), &json!(1)));
}

#[tokio::test]
async fn a_dry_run_shows_the_plan_without_secrets_and_queues_nothing() {
    let server = Server::start().await;
    let model = server.classification_model(json!({"encryption_key": "s3cret", "env": {"TOKEN": "t0ken"}})).await;
    let reply = server.post("jobs?dry_run=true", json!({"model": model["id"], "action": "train", "gpus": 2})).await;
    let plan = reply.json();
    assert_eq!(
        (reply.status, &plan["argv"][0], &plan["env"]["TAOD_GPUS"]),
        (200, &json!("classification_pyt"), &json!("2"))
    );
    assert!(plan["spec_text"].as_str().unwrap().contains("images_train"));
    assert!(plan["env"]["TOKEN"].is_string() && !reply.text().contains("t0ken") && !reply.text().contains("s3cret"));
    assert_eq!(server.get("jobs").await.json()["jobs"], json!([]));
}

#[tokio::test]
async fn a_retry_with_the_same_idempotency_key_makes_one_job() {
    let server = Server::start().await;
    let send = |client: &Client, body: &'static str| {
        Reply::to(client.request(Method::POST, "jobs").header("Idempotency-Key", "k").body(body))
    };
    let retries = (0..8).map(|_| send(&server, r#"{"command": ["true"], "name": "a"}"#));
    let first = futures_util::future::join_all(retries).await.iter().map(Reply::json).collect::<Vec<_>>();
    assert!(first.iter().all(|job| job["id"] == first[0]["id"]));
    assert_eq!(send(&server, r#"{"name":"a","command":["true"]}"#).await.json()["id"], first[0]["id"]);
    send(&server, r#"{"command": ["false"]}"#).await.refused(409, &["different request"]);
    let other = server.new_user("other", json!({"trusted": true})).await;
    assert_ne!(send(&other, r#"{"command": ["true"], "name": "a"}"#).await.json()["id"], first[0]["id"]);
}

#[tokio::test]
async fn lists_are_filtered_and_paged_newest_first() {
    let server = Server::start().await;
    for name in ["a", "b", "c"] {
        server.run(with(script("true"), json!({"name": name}))).await;
    }
    let failed = server.ended(&server.submit(json!({"command": ["false"], "name": "d"})).await).await;
    let names = async |query: String| {
        let page = server.get(&format!("jobs?{query}")).await.json();
        let names: String = page["jobs"].as_array().unwrap().iter().map(|job| job["name"].as_str().unwrap()).collect();
        (names, page["next"].as_str().map(str::to_owned))
    };
    let (first, next) = names("limit=2".into()).await;
    assert_eq!(first, "dc");
    assert_eq!(names(format!("limit=2&cursor={}", next.unwrap())).await, ("ba".into(), None));
    assert_eq!(names("state=failed,canceled".into()).await.0, "d");
    assert_eq!(names("name=b&pool=local".into()).await.0, "b");
    assert_eq!(names(format!("id_prefix={}", &id(&failed)[..8])).await.0, "d");
    assert_eq!(names("name=%00'%25".into()).await.0, "");
    server.get("jobs?limit=1001").await.refused(400, &["limit"]);
    server.get("jobs?state=done").await.refused(400, &["state", "succeeded"]);
}

#[tokio::test]
async fn deleting_a_job_removes_its_results_and_log() {
    let server = Server::start().await;
    let job = server.run(script("echo x > made; pwd")).await;
    let results = server.log(&job).await.trim().to_owned();
    server.delete(&format!("jobs/{}", id(&job))).await.json();
    server.get(&format!("jobs/{}", id(&job))).await.refused(404, &[id(&job)]);
    assert!(!std::path::Path::new(&results).exists());
    assert!(!server.site.path("data/jobs").join(id(&job)).join("log").exists());
}

#[tokio::test]
async fn a_link_that_a_job_leaves_is_not_followed_out() {
    let server = Server::start().await;
    let secret = server.site.path("taod.toml");
    let job =
        server.run(script(&format!("ln -s {0} link; ln -s {0} status.json; mkfifo pipe", secret.display()))).await;
    for name in ["link", "pipe", "absent"] {
        server.get(&format!("jobs/{}/files/{name}", id(&job))).await.refused(404, &[name]);
    }
    server.get(&format!("jobs/{}/files/a%2F..%2F..%2Flog", id(&job))).await.refused(400, &[".."]);
    let archive = server.get(&format!("jobs/{}/archive", id(&job))).await.body;
    assert_eq!(names_in(&archive), [format!("{}.left-out.txt", id(&job))]);
}

#[tokio::test]
async fn bad_requests_are_refused_by_name_and_queue_nothing() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let command = |fields| with(script("true"), fields);
    let train = |fields| with(json!({"model": model["id"], "action": "train"}), fields);
    let cases: [(Value, &[&str]); 19] = [
        (json!({}), &["exactly one of"]),
        (json!([]), &["object"]),
        (json!({"command": []}), &["command"]),
        (json!({"command": "ls -l"}), &["command"]),
        (command(json!({"gpu": 1})), &["gpu"]),
        (command(json!({"gpus": -1})), &["gpus"]),
        (command(json!({"gpus": 3})), &["3", "2"]),
        (command(json!({"nodes": 0})), &["nodes"]),
        (command(json!({"pool": "hpc"})), &["hpc", "local"]),
        (command(json!({"time_limit": -1})), &["time_limit"]),
        (command(json!({"env": {"CUDA_VISIBLE_DEVICES": "0"}})), &["CUDA_VISIBLE_DEVICES"]),
        (command(json!({"env": {"A=B": "c"}})), &["A=B"]),
        (command(json!({"files": {"../x": ""}})), &["files", "../x"]),
        (command(json!({"image": "--privileged"})), &["image"]),
        (command(json!({"after": model["id"]})), &["after"]),
        (train(json!({"action": "fly"})), &["fly", "train"]),
        (train(json!({"action": "export"})), &["parent"]),
        (train(json!({"spec": {"train": {"train_config": {"runner": {"max_epochs": "x"}}}}})), &["max_epochs"]),
        (train(json!({"image": "x"})), &["image", "command"]),
    ];
    for (request, words) in cases {
        server.post("jobs", request).await.refused(400, words);
    }
    Reply::to(server.request(Method::POST, "jobs").body("{\"command\": [")).await.refused(400, &["JSON", "line 1"]);
    server.post("jobs?dryrun=true", script("true")).await.refused(400, &["dryrun"]);
    server.get("jobs/7").await.refused(400, &["7"]);
    server.get("nothing").await.refused(404, &["/taod/v1/nothing"]);
    server.delete("jobs").await.refused(405, &["DELETE"]);
    assert_eq!(server.get("jobs").await.json()["jobs"], json!([]));
}

#[tokio::test]
async fn a_number_in_a_spec_keeps_its_last_digit() {
    let server = Server::start().await;
    let model = server.classification_model(json!({"network": "classification_timm"})).await;
    for rate in [0.000_123_456_789_012_345_67, 0.009_189_345_871_023_457, 0.030_000_000_000_000_002] {
        let request = json!({"model": model["id"], "action": "train", "spec": {"train": {"lr": rate}}});
        assert!(server.post("jobs?dry_run=true", request).await.text().contains(&rate.to_string()), "{rate}");
    }
}

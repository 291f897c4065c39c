//! The options of a job that came with TAO 6, and its events.

use super::*;

fn train(epoch_count: u32, more: Value) -> Value {
    with(json!({"action": "train", "specs": epochs(epoch_count)}), more)
}

#[tokio::test]
async fn a_job_that_falls_silent_fails_after_its_timeout_and_can_be_resumed() {
    let server = Server::start().await;
    let tao = Tao::orgs(&server);
    let jobs = format!("experiments/{}/jobs", id(&server.classification_model(json!({})).await));
    tao.post(&jobs, train(1, json!({"timeout_minutes": -1}))).await.refused(400, &["`timeout_minutes`"]);
    let patient = tao.post(&jobs, train(ENDLESS, json!({"timeout_minutes": 60}))).await.json();
    server.logs_line(&patient, "epoch 1 of").await;

    let job = tao.post(&jobs, train(ENDLESS, json!({"timeout_minutes": 0.02}))).await.json();
    assert_eq!(server.reaches(&job, "failed").await["failure"]["cause"], "silence-limit");
    assert_eq!(server.job(&patient).await["state"], "running");
    tao.post(&format!("{jobs}/{}:resume", id(&job)), json!({"specs": epochs(2), "timeout_minutes": 60})).await.json();
    server.reaches(&job, "succeeded").await;
}

#[tokio::test]
async fn a_training_ends_at_its_early_stop_epoch_with_that_checkpoint() {
    let server = Server::start().await;
    let tao = Tao::orgs(&server);
    let jobs = format!("experiments/{}/jobs", id(&server.classification_model(json!({})).await));
    tao.post(&jobs, train(5, json!({"early_stop_epoch": 0}))).await.refused(400, &["`early_stop_epoch`"]);
    for (asked, saved) in [(5, json!([1, 2, 3])), (2, json!([1, 2]))] {
        let job = tao.post(&jobs, train(asked, json!({"early_stop_epoch": 3}))).await.json();
        server.reaches(&job, "succeeded").await;
        assert_eq!(tao.get(&format!("{jobs}/{}:get_epoch_numbers", id(&job))).await.json()["data"], saved);
    }
}

#[tokio::test]
async fn events_are_the_lines_of_the_status_file_that_can_be_read() {
    let server = Server::start().await;
    let lines = r#"printf '{"epoch": 1, "kpi": {"loss": NaN}}\nnoise\n{"epoch": 2}\n{"epo' >status.json"#;
    for (text, events) in [(lines, json!([{"epoch": 1, "kpi": {"loss": "NaN"}}, {"epoch": 2}])), ("true", json!([]))] {
        let job = server.run(script(text)).await;
        let reply = Tao::v2(&server).get(&format!("jobs/{}:events", id(&job))).await.json();
        assert_eq!(reply, json!({"job_id": job["id"], "events": events}));
    }
}

#[tokio::test]
async fn a_refused_job_of_version_2_leaves_no_model_even_one_that_could_not_be_deleted() {
    let server = Server::start().await;
    let data = server.classification_model(json!({})).await["eval_dataset"].clone();
    let before = server.get("models").await.json();
    let job = json!({"kind": "experiment", "action": "train", "network_arch": "classification_pyt",
        "train_datasets": [data], "eval_dataset": data, "num_gpu": 9});
    for guard in [json!({}), json!({"read_only": true}), json!({"public": true})] {
        Tao::v2(&server).post("jobs", with(job.clone(), guard)).await.refused(400, &["9 GPUs"]);
    }
    let wrong_data = json!({"network_arch": "dino", "num_gpu": 1});
    Tao::v2(&server).post("jobs", with(job, wrong_data)).await.refused(400, &["dino needs object_detection"]);
    assert_eq!(server.get("models").await.json(), before);
}

#[tokio::test]
async fn an_ordinary_user_may_give_a_plain_process_credentials_and_nothing_else() {
    let server = Server::start().await;
    let user = server.new_user("user", json!({})).await;
    let data = user.classification_model(json!({})).await["eval_dataset"].clone();
    let job = |env: Value| {
        json!({"kind": "experiment", "action": "train", "network_arch": "classification_pyt", "docker_env_vars": env,
            "train_datasets": [data], "eval_dataset": data, "specs": {"train": {"num_epochs": 1}}})
    };
    let tao = Tao::v2(&user);
    user.reaches(&tao.post("jobs", job(json!({"HF_TOKEN": "hf_1", "WANDB_API_KEY": ""}))).await.json(), "succeeded")
        .await;
    for name in ["HF_HOME", "WANDB_BASE_URL", "PYTHONPATH"] {
        tao.post("jobs", job(json!({"HF_TOKEN": "hf_1", name: "x"}))).await.refused(403, &[name, "trusted"]);
    }
}

#[tokio::test]
async fn version_2_gives_a_jobs_own_spec_and_a_network_where_it_can_run() {
    let server = Server::start().await;
    let jobs = format!("experiments/{}/jobs", id(&server.classification_model(json!({})).await));
    let job = Tao::orgs(&server).post(&jobs, train(2, json!({}))).await.json();
    let defaults =
        async |query: &str| Tao::v2(&server).get(&format!("jobs:schema?{query}")).await.json()["default"].take();
    assert_eq!(defaults(&format!("job_id={}", id(&job))).await["train"]["train_config"]["runner"]["max_epochs"], 2);
    assert!(defaults("network_arch=cosmos-rl").await["policy"].is_object());
}

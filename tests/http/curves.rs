//! Progress and curves, from what ordinary programs write to `status.json`.

use crate::support::*;

/// A job that appends these lines.
fn reporting(lines: &[Value]) -> Value {
    let lines: String = lines.iter().map(|line| format!("{line}\n").replace("\"NaN\"", "NaN")).collect();
    with(script("cat lines >> status.json"), json!({"files": {"lines": lines}}))
}

async fn curve(server: &Server, job: &Value, name: &str) -> Value {
    server.get(&format!("jobs/{}/metrics", id(job))).await.json()["kpi"][name].take()
}

async fn listed(server: &Server, job: &Value) -> Value {
    let jobs = server.get("jobs").await.json();
    jobs["jobs"].as_array().unwrap().iter().find(|listed| listed["id"] == job["id"]).unwrap()["progress"].clone()
}

/// The bytes that the server has read from files.
fn bytes_read(server: &Server) -> u64 {
    let io = std::fs::read_to_string(format!("/proc/{}/io", server.pid().as_raw_nonzero())).unwrap();
    io.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

#[tokio::test]
async fn steps_and_fractional_epochs_move_the_curve_and_the_progress() {
    let server = Server::start().await;
    let by_step = [1, 2].map(|n| json!({"epoch": 0, "max_epoch": 1, "step": n, "max_step": 8, "kpi": {"loss": n}}));
    let by_fraction =
        [0.5, 1.0].map(|epoch| json!({"epoch": epoch / 2.0, "max_epoch": 2, "kpi": {"loss": epoch * 2.0}}));
    for (lines, first) in [(by_step, json!(0)), (by_fraction, json!(0.25))] {
        let unfinished = with(reporting(&lines), script("cat lines >> status.json; exit 1"));
        let job = server.reaches(&server.submit(unfinished).await, "failed").await;
        assert_eq!(job["progress"]["percent"], 25.0);
        let points = json!([{"x": first, "value": 1.0}, {"x": 0.5, "value": 2.0}]);
        assert_eq!(curve(&server, &job, "loss").await["points"], points);
        assert_eq!(listed(&server, &job).await, job["progress"]);
    }
}

#[tokio::test]
async fn a_loss_that_turns_nan_shows_as_nan() {
    let server = Server::start().await;
    let lines = [json!({"epoch": 1, "kpi": {"loss": 0.5}}), json!({"epoch": 2, "kpi": {"loss": "NaN"}})];
    let job = server.run(reporting(&lines)).await;
    for progress in [job["progress"].clone(), listed(&server, &job).await, listed(&server, &job).await] {
        assert_eq!((&progress["metrics"], &progress["not_finite"]), (&json!({"loss": null}), &json!({"loss": "NaN"})));
    }
    assert_eq!(curve(&server, &job, "loss").await["not_finite"], json!([{"x": 2, "value": "NaN"}]));

    let mut show = std::process::Command::new(env!("CARGO_BIN_EXE_taod"));
    show.args(["show", id(&job)]).env_clear().env("TAOD_URL", &server.url).env("TAOD_KEY", ADMIN_KEY);
    let shown = String::from_utf8(show.output().unwrap().stdout).unwrap();
    assert!(shown.contains("loss NaN"), "{shown}");
}

#[tokio::test]
async fn after_a_resume_from_an_earlier_epoch_the_new_values_are_the_latest() {
    let server = Server::start().await;
    let report = r#"echo "{\"epoch\": $epoch, \"kpi\": {\"attempt\": $TAOD_ATTEMPT}}" >> status.json"#;
    let program =
        format!("[ $TAOD_ATTEMPT = 1 ] && epochs='1 2 3' || epochs=2; for epoch in $epochs; do {report}; done");
    let job = server.run(script(&program)).await;
    assert_eq!(listed(&server, &job).await["epoch"], 3);
    server.steer(&job, "resume").await.json();
    server.reaches(&job, "succeeded").await;
    assert_eq!(
        curve(&server, &job, "attempt").await["points"],
        json!([{"x": 1, "value": 1.0}, {"x": 2, "value": 2.0}])
    );
    assert_eq!(listed(&server, &job).await["metrics"], json!({"attempt": 2.0}));
}

#[tokio::test]
async fn lists_of_ended_jobs_read_no_status_files_even_after_a_restart() {
    let mut server = Server::start().await;
    let padding = "x".repeat(1000);
    let lines: Vec<_> = (1..=500).map(|epoch| json!({"epoch": epoch, "note": padding, "kpi": {"n": epoch}})).collect();
    let job = server.run(reporting(&lines)).await;
    let progress = listed(&server, &job).await;
    server.restart().await;
    server.get("me").await.json();

    let before = bytes_read(&server);
    assert_eq!(listed(&server, &job).await, progress);
    let tao = server.get("/api/v2/orgs/lab/jobs").await.json();
    assert_eq!(tao["jobs"][0]["job_details"][id(&job)]["kpi"][0]["values"]["500"], 500.0);
    assert!(bytes_read(&server) - before < 250_000);
    let alone = server.get(&format!("/api/v2/orgs/lab/jobs/{}", id(&job))).await.json();
    assert_eq!(alone["job_details"][id(&job)]["kpi"][0]["values"].as_object().unwrap().len(), 500);
}

#[tokio::test]
async fn a_models_goal_picks_its_best_checkpoint() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let path = format!("models/{}", id(&model));
    let spec = json!({"train": {"train_config": {"runner": {"max_epochs": 2}}}});
    let train = server.run(json!({"model": model["id"], "action": "train", "spec": spec})).await;
    let taken = async |fields: Value| {
        server.patch(&path, fields).await.json();
        let export = json!({"model": model["id"], "action": "export", "after": train["id"]});
        let plan = server.post("jobs?dry_run=true", export).await.text();
        [1, 2].into_iter().find(|epoch| plan.contains(&format!("model_epoch_00{epoch}.pth"))).expect(&plan)
    };
    assert_eq!(taken(json!({"metric": "val_loss"})).await, 2);
    assert_eq!(taken(json!({"goal": "max"})).await, 1);
    // A goal goes with the metric that it was given for.
    assert_eq!(taken(json!({"metric": "loss"})).await, 2);
    server.patch(&path, json!({"metric": "quality"})).await.refused(400, &["`quality`", "`goal`"]);
    let tao = format!("/api/v1/user/{}/model/{}", server.user_id().await, id(&model));
    server.patch(&tao, json!({"metric": "quality", "goal": "min"})).await.json();
    assert_eq!(server.get(&path).await.json()["goal"], "min");
}

/// Shell text that copies what a real writer made into the job's folder.
fn copy_of(sample: &str, to: &str) -> String {
    format!("cp -r {}/src/progress/events/samples/{sample} {to}", env!("CARGO_MANIFEST_DIR"))
}

#[tokio::test]
async fn event_files_give_curves_while_the_job_runs_and_in_lists_afterwards() {
    let mut server = Server::start().await;
    let job =
        server.submit(script(&format!("{}; echo written; {}", copy_of("lightning", "."), server.gate("go")))).await;
    server.logs_line(&job, "written").await;
    // A list shows no progress until the server has seen the job start.
    server.reaches(&job, "running").await;
    let points = json!([{"x": 1, "value": 1.0}, {"x": 3, "value": 0.5}]);
    assert_eq!(curve(&server, &job, "val_loss").await["points"], points);
    let progress = listed(&server, &job).await;
    assert_eq!(
        [&progress["epoch"], &progress["step"], &progress["metrics"]["val_loss"]],
        [&json!(1), &json!(3), &json!(0.5)]
    );
    server.open("go");
    server.reaches(&job, "succeeded").await;
    let silent = server.run(script("true")).await;
    for _ in 0..2 {
        assert_eq!([listed(&server, &job).await, listed(&server, &silent).await], [progress.clone(), Value::Null]);
        assert_eq!(server.get("jobs?metric=val_loss").await.json()["jobs"][1]["best"], 0.5);
        server.restart().await;
    }
}

#[tokio::test]
async fn a_resumed_job_goes_on_with_its_curves_in_a_new_folder() {
    let server = Server::start().await;
    let job = server.run(script(&copy_of("keras3", "run$TAOD_ATTEMPT"))).await;
    let metrics = async || server.get(&format!("jobs/{}/metrics", id(&job))).await.json();
    let first = metrics().await;
    assert_eq!(first["kpi"]["validation/epoch_loss"]["latest"], 4.0);
    server.steer(&job, "resume").await.json();
    server.reaches(&job, "succeeded").await;
    assert_eq!(metrics().await, first);
}

#[tokio::test]
async fn a_search_ranks_its_trials_by_a_tag() {
    let server = Server::start().await;
    let search = |metric: &str| {
        let search =
            json!({"algorithm": "random", "metric": metric, "max_trials": 1, "space": {"x": {"min": 0, "max": 1}}});
        with(script(&copy_of("torch", ".")), json!({"search": search}))
    };
    assert_eq!(server.run(search("acc/val")).await["search"]["best"]["value"], 0.5);
    let failed = server.reaches(&server.submit(search("val_acc")).await, "failed").await;
    assert!(failed["failure"]["evidence"].as_str().unwrap().contains("`acc/val`"), "{failed}");
}

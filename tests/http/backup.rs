//! Backups, and the removal of old results.

use std::{fs, process::Command};

use crate::support::*;

fn back_up(site: &Site, target: &std::path::Path) -> std::process::Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_taod"));
    command.current_dir(site.path("")).args(["backup", "--data-dir", "data", "--state-dir", "state"]).arg(target);
    command.args(site.database.iter().flat_map(|url| ["--database", url])).output().unwrap()
}

#[tokio::test]
async fn a_backup_of_a_live_installation_is_restored_whole_and_leaves_it_alone() {
    let server = Server::start().await;
    let user = server.new_user("user", json!({})).await;
    let model = user.classification_model(json!({})).await;
    let trained = user.run(json!({"model": model["id"], "action": "train"})).await;
    let program = format!("echo $TAOD_ATTEMPT >>runs; ln -sf /etc/passwd link; echo began; {}", server.gate("go"));
    let running = server.submit(with(script(&program), json!({"gpus": 2}))).await;
    server.logs_line(&running, "began").await;
    server.reaches(&running, "running").await;
    let queued = server.submit(with(script("echo ran"), json!({"gpus": 1}))).await;

    let site = Site::new("").await;
    let backup = back_up(&server.site, &site.path("backup"));
    assert!(backup.status.success(), "{backup:?}");
    for folder in ["data", "state"] {
        fs::rename(site.path("backup").join(folder), site.path(folder)).unwrap();
    }
    if let Some(url) = &site.database {
        let restore = Command::new("pg_restore").args(["--dbname", url]).arg(site.path("state/postgres.dump")).status();
        assert!(restore.unwrap().success());
    }
    let restored = site.start().await;

    let same_user = restored.with_key(&user.key);
    for path in ["", "/logs", "/events", "/metrics", "/archive"].map(|part| format!("jobs/{}{part}", id(&trained))) {
        assert!(same_user.get(&path).await.body == user.get(&path).await.body, "{path} differs");
    }
    same_user.run(json!({"model": model["id"], "action": "evaluate", "after": trained["id"]})).await;
    restored.reaches(&queued, "succeeded").await;
    assert_eq!(restored.job(&running).await["failure"]["cause"], "lost");
    assert_eq!(restored.log(&running).await, "began\n");
    let results = format!("data/users/{}/commands/{}", server.user_id().await, id(&running));
    assert!(restored.site.path(&results).join("link").is_symlink());

    assert_eq!(server.job(&running).await["state"], "running");
    server.open("go");
    server.reaches(&running, "succeeded").await;
    restored.steer(&running, "resume").await.json();
    restored.reaches(&running, "succeeded").await;
    assert_eq!(restored.get(&format!("jobs/{}/files/runs", id(&running))).await.text(), "1\n2\n");
}

#[tokio::test]
async fn a_backup_overwrites_nothing_and_holds_deletions_back() {
    let server = Server::start().await;
    let refusal = |target| String::from_utf8(back_up(&server.site, &server.site.path(target)).stderr).unwrap();
    assert!(refusal("state").contains("exists"));
    assert!(refusal("data/copy").contains("inside the data folder"));

    let job = server.run(script("echo logged")).await;
    let backup = fs::File::create(server.site.path("data/backup.lock")).unwrap();
    backup.lock().unwrap();
    server.delete(&format!("jobs/{}", id(&job))).await.json();
    assert!(server.site.path("data/jobs").join(id(&job)).join("log").exists());
}

#[tokio::test]
async fn retention_removes_old_results_but_not_logs_or_what_a_waiting_job_needs() {
    let mut server = Server::start().await;
    let (old, parent) =
        (server.run(script("echo x >made; echo logged")).await, server.run(script("echo x >made")).await);
    server.post("pools/local/drain", json!({})).await.json();
    server.submit(with(script("true"), json!({"after": parent["id"]}))).await;
    let has_result =
        async |client: &Client, job| client.get(&format!("jobs/{}/files/made", id(job))).await.status == 200;
    server.restart().await;
    assert!(has_result(&server, &old).await);

    fs::write(server.site.path("taod.toml"), "[retention]\nresults_days = 1e-9").unwrap();
    server.restart().await;
    let events = format!("jobs/{}/events", id(&old));
    eventually("the removal", async || server.get(&events).await.text().contains("retention").then_some(())).await;
    assert!(!has_result(&server, &old).await && has_result(&server, &parent).await);
    assert_eq!((server.log(&old).await.as_str(), &server.job(&old).await["state"]), ("logged\n", &json!("succeeded")));
}

//! Workspaces and deliveries. The `object_storage` suite does the same with real servers.

use std::fs;

use crate::support::{bucket::*, *};

async fn sending(server: &Server, request: Value) -> Value {
    let job = server.submit(request).await;
    eventually("a delivery", async || Some(server.job(&job).await).filter(|job| job["sending"].is_string())).await
}

#[tokio::test]
async fn a_job_ends_after_its_delivery_which_holds_no_gpu_and_survives_a_kill() {
    let (storage, mut server) = Storage::start().await;
    let job = sending(&server, storage.training(&server, Writes::Stall).await).await;
    server.run(with(script("true"), json!({"gpus": 2}))).await;
    server.steer(&job, "pause").await.refused(409, &["being sent"]);
    server.restart().await;
    assert_eq!(server.job(&job).await["state"], "running");

    storage.writes.send_replace(Writes::Succeed);
    assert_eq!(server.reaches(&job, "succeeded").await["attempts"], 1);
    assert_eq!(storage.result(&job, "microservices_log.txt"), Some(server.log(&job).await));
    assert!(storage.result(&job, "train/status.json").unwrap().contains("SUCCESS"));
}

#[tokio::test]
async fn a_failed_delivery_loses_nothing_and_is_all_that_a_resume_repeats() {
    let (storage, server) = Storage::start().await;
    let job = server.submit(storage.training(&server, Writes::AreRefused).await).await;
    let failure = &server.reaches(&job, "failed").await["failure"];
    assert_eq!(failure["cause"], "results-upload");
    assert!(failure["evidence"].as_str().unwrap().contains("AccessDenied"), "{failure}");
    assert_eq!(server.get(&format!("jobs/{}/files/train/status.json", id(&job))).await.status, 200);

    storage.writes.send_replace(Writes::Succeed);
    server.steer(&job, "resume").await.json();
    assert_eq!(server.reaches(&job, "succeeded").await["attempts"], 1);
    assert!(storage.result(&job, "train/status.json").is_some());
}

#[tokio::test]
async fn a_failed_job_sends_its_log_and_keeps_its_own_cause() {
    let (storage, server) = Storage::start().await;
    let failing = json!({"env": {"STAND_IN_FAIL": "RuntimeError: CUDA out of memory."}});
    let request = with(storage.training(&server, Writes::Succeed).await, failing);
    for writes in [Writes::Succeed, Writes::AreRefused] {
        storage.writes.send_replace(writes);
        let job = server.reaches(&server.submit(request.clone()).await, "failed").await;
        assert_eq!(job["failure"]["cause"], "cuda-oom");
        assert_eq!(storage.result(&job, "microservices_log.txt").is_some(), writes == Writes::Succeed);
    }
}

#[tokio::test]
async fn a_stalled_delivery_can_be_canceled() {
    let (storage, server) = Storage::start().await;
    let job = sending(&server, storage.training(&server, Writes::Stall).await).await;
    let canceled = server.steer(&job, "cancel").await.json();
    assert_eq!((&canceled["state"], &canceled["sending"]), (&json!("canceled"), &Value::Null));
    server.delete(&format!("jobs/{}", id(&job))).await.json();
}

#[tokio::test]
async fn credentials_are_never_shown_or_stored_in_the_clear_and_need_their_key() {
    let (storage, mut server) = Storage::start().await;
    let request = storage.training(&server, Writes::Succeed).await;
    let listed = server.get("workspaces").await;
    let mut seen = listed.text() + &server.site.output();
    for file in fs::read_dir(server.site.path("state")).unwrap() {
        seen += &String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap());
    }
    assert!(!seen.contains(SECRET));

    server.site.env.push(("TAOD_SECRET_KEY".to_owned(), "another key, of the right length!".to_owned()));
    server.restart().await;
    server.post("workspaces", storage.fields(json!({}))).await.refused(503, &["TAOD_SECRET_KEY"]);
    assert!(server.site.output().contains("warning: this server lacks the key"));
    let job = server.reaches(&server.submit(request).await, "failed").await;
    assert!(job["failure"]["evidence"].as_str().unwrap().contains("TAOD_SECRET_KEY"));

    let path = format!("workspaces/{}", id(&listed.json()["workspaces"][0]));
    server.patch(&path, storage.fields(json!({}))).await.json();
    server.steer(&job, "resume").await.json();
    server.reaches(&job, "succeeded").await;
    server.delete(&path).await.refused(409, &["model"]);
    server.patch(&format!("models/{}", job["model"].as_str().unwrap()), json!({"workspace": null})).await.json();
    server.delete(&path).await.json();
}

#[tokio::test]
async fn a_bucket_that_cannot_be_used_is_refused_with_the_reason() {
    let (storage, server) = Storage::start().await;
    for (fields, words) in [
        (json!({"name": "a/../b"}), "name"),
        (json!({"name": "verbose"}), "far too long"),
        (json!({"region": "a.b/"}), "region"),
        (json!({"key_id": "a\nb"}), "access key"),
        (json!({"secret": ""}), "secret"),
        (json!({"endpoint": format!("{}?a", storage.endpoint)}), "endpoint"),
        (json!({"provider": "azure", "key_id": "account", "secret": "?"}), "base64"),
    ] {
        server.post("workspaces", storage.fields(fields)).await.refused(400, &[words]);
    }
    storage.writes.send_replace(Writes::AreRefused);
    let read_only = server.post("workspaces", storage.fields(json!({}))).await.json();
    assert_eq!(read_only["bucket"]["writable"], false);
    server
        .post("models", json!({"network": "dino", "workspace": read_only["id"]}))
        .await
        .refused(400, &["cannot write"]);
}

#[tokio::test]
async fn a_search_sends_its_best_model_and_not_its_trials() {
    let (storage, server) = Storage::start().await;
    let search = json!({"search": {"algorithm": "random", "max_trials": 2}});
    let job = sending(&server, with(storage.training(&server, Writes::Stall).await, search)).await;
    storage.writes.send_replace(Writes::Succeed);
    server.reaches(&job, "succeeded").await;
    let keys: Vec<_> = storage.objects.lock().unwrap().keys().filter(|key| !key.ends_with("-check")).cloned().collect();
    assert!(keys.iter().all(|key| key.contains(id(&job))) && keys.iter().any(|key| key.contains("/best_model/")));
}

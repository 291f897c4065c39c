//! Starting, stopping and refusing to start.

use crate::support::*;

const FROM_THE_FUTURE: &str = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
    SELECT 9999, 'future', success, checksum, 0 FROM _sqlx_migrations LIMIT 1";

#[tokio::test]
async fn a_graceful_stop_leaves_jobs_running_and_answers_those_who_wait() {
    let mut server = Server::start().await;
    let job = server.submit(server.gated("go", 1)).await;
    server.reaches(&job, "running").await;
    let mut follower =
        server.request(reqwest::Method::GET, &format!("jobs/{}/logs?follow=true", id(&job))).send().await.unwrap();
    assert!(server.terminate().await);
    assert!(follower.chunk().await.is_err());
    server.restart().await;
    assert_eq!(server.get(&format!("jobs/{}?wait=0.1", id(&job))).await.json()["state"], "running");
    server.open("go");
    assert_eq!(server.ended(&job).await["state"], "succeeded");
}

#[tokio::test]
async fn probes_need_no_key_and_replies_carry_a_request_id() {
    let server = Server::start().await;
    for probe in ["liveness", "readiness"] {
        let reply = server.with_key("").get(&format!("/api/v1/health/{probe}")).await;
        assert_eq!((reply.json(), reply.header("x-request-id").len()), (json!("OK"), 16));
    }
    let reply = Reply::to(server.request(reqwest::Method::GET, "nothing").header("X-Request-Id", "from-proxy")).await;
    assert_eq!(reply.header("x-request-id"), "from-proxy");
    assert!(server.site.output().contains("from-proxy"));
}

#[tokio::test]
async fn a_database_from_a_newer_version_is_refused_untouched() {
    let mut server = Server::start().await;
    assert!(server.terminate().await);
    let file = server.site.path("state/taod.db");
    server.site.execute(FROM_THE_FUTURE).await;
    let before = std::fs::read(&file).ok();
    assert!(server.site.refusal().contains("newer taod (format version 9999)"));
    assert_eq!(std::fs::read(&file).ok(), before);
}

#[tokio::test]
async fn a_database_and_a_data_folder_must_belong_together() {
    let mut server = Server::start().await;
    server.post("datasets", json!({})).await.json();
    if server.site.database.is_none() {
        assert!(server.site.refusal().contains("another taod"));
    }
    server.kill();
    let other = Site::new("").await;
    std::fs::rename(server.site.path("data"), other.path("data")).unwrap();
    assert!(server.site.refusal().contains("is not the data folder of this database"));
    assert!(other.refusal().contains("another installation's data"));
}

#[tokio::test]
async fn a_bad_setting_stops_the_server_and_is_named() {
    assert!(Site::new("[limits]\nmax_gpu = 1").await.refusal().contains("max_gpu"));
    assert!(Site::new("").await.env("TAOD_ADMIN_KEY", "short").refusal().contains("16 characters"));
}

#[tokio::test]
async fn start_up_warns_that_plain_processes_are_no_boundary_once_there_are_two_users() {
    let mut server = Server::start().await;
    assert!(server.site.output().contains("GPUs 0, 1") && !server.site.output().contains("no security boundary"));
    server.new_user("second", json!({})).await;
    server.restart().await;
    assert!(server.site.output().contains("no security boundary"));
}

#[tokio::test]
async fn a_pool_cannot_be_dropped_from_under_its_running_jobs() {
    let mut server = Server::start().await;
    server.reaches(&server.submit(server.gated("go", 1)).await, "running").await;
    server.kill();
    std::fs::write(server.site.path("taod.toml"), "[pools.renamed]\nruntime = 'process'").unwrap();
    assert!(server.site.refusal().contains("pool `local` still has running jobs"));
}

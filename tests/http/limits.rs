//! The stated limits, and clients that are slow or stalled.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use reqwest::Method;
use rustix::process::{Resource, Rlimit, prlimit};

use crate::support::*;

fn connect(server: &Server) -> TcpStream {
    let connection = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    connection.set_read_timeout(Some(DEADLINE)).unwrap();
    connection
}

#[tokio::test]
async fn a_body_that_is_too_large_or_too_deep_is_refused() {
    let server = Server::start().await;
    let mut connection = connect(&server);
    let size = (16 << 20) + 1;
    let head =
        format!("Host: taod\r\nConnection: close\r\nAuthorization: Bearer {ADMIN_KEY}\r\nContent-Length: {size}");
    write!(connection, "POST /taod/v1/jobs HTTP/1.1\r\n{head}\r\n\r\n{}", " ".repeat(size)).unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("16 MiB"), "{reply}");

    let deep = format!("{{\"spec\": {{\"a\": {}{}}}}}", "[".repeat(63), "]".repeat(63));
    Reply::to(server.request(Method::POST, "jobs").body(deep)).await.refused(400, &["64 deep"]);
    server.run(json!({"command": ["true", "\\\"[".repeat(100)]})).await;
}

#[tokio::test]
async fn what_would_swell_in_memory_or_on_disk_is_refused_under_a_memory_cap() {
    const CAP: Option<u64> = Some(256 << 20);
    let site = Site::new("[limits]\nmax_unpacked_bytes = 1000000\nmax_archive_entries = 100").await;
    // Each thread's stack counts against the cap.
    let server = site.env("TOKIO_WORKER_THREADS", 2).start().await;
    prlimit(Some(server.pid()), Resource::Data, Rlimit { current: CAP, maximum: CAP }).unwrap();

    let send = |value: String| {
        Reply::to(server.request(Method::POST, "/api/v2/orgs/lab/jobs").body(format!("{{\"a\": {value}}}")))
    };
    send(format!("[{}0]", "0,".repeat(8_000_000))).await.refused(413, &["100000 values"]);
    send("[".repeat(16_000_000)).await.refused(400, &["64 deep"]);

    let model = server.classification_model(json!({"release": "6.26.3"})).await;
    for job in [script("true"), json!({"model": model["id"], "action": "train"})] {
        server.post("jobs", with(job.clone(), json!({"nodes": u32::MAX}))).await.refused(400, &["4096 nodes"]);
        server.post("jobs", with(job, json!({"gpus": u32::MAX}))).await.refused(400, &["no node has"]);
    }

    let dataset = server.post("datasets", json!({})).await.json();
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    server.upload(&dataset, header.as_bytes().repeat(3)).await.refused(413, &["1000000 bytes"]);
    server.upload(&dataset, tar_gz(&[("empty", ""); 101])).await.refused(413, &["100 entries"]);
    server.run(script("true")).await;
}

fn text(bytes: usize) -> String {
    "x".repeat(bytes)
}

#[tokio::test]
async fn every_stored_field_has_a_limit_that_its_refusal_names() {
    let server = Server::start().await;
    let model = server.classification_model(json!({})).await;
    let job = server.run(script("true")).await;
    let (model_path, train) = (format!("models/{}", id(&model)), json!({"model": model["id"], "action": "train"}));
    let dataset_path = format!("datasets/{}", id(&model["eval_dataset"]));
    let tao_model = format!("/api/v1/orgs/lab/experiments/{}", id(&model));
    let (description, short, long) = (json!({"description": text(65_537)}), text(16_385), text(131_072));
    let ids = vec![&model["eval_dataset"]; 1001];
    let names = |count: usize, value: &Value| Value::from_iter((0..count).map(|n| (format!("n{n}"), value.clone())));
    let command = |fields| with(script("true"), fields);
    let spec = json!({"a": text(4 << 20)});

    for (path, body, named) in [
        ("datasets", description.clone(), "`description`"),
        ("workspaces", description.clone(), "`description`"),
        ("models", with(description.clone(), json!({"network": "classification_pyt"})), "`description`"),
        (&format!("{tao_model}/jobs"), with(description.clone(), json!({"action": "train"})), "`description`"),
        ("datasets", json!({"source": short}), "source"),
        ("workspaces", json!({"bucket": {"provider": "s3", "name": short, "key_id": "", "secret": ""}}), "bucket"),
        ("jobs", json!({"command": ["echo", long]}), "one argument"),
        ("jobs", json!({"command": vec![text(100_000); 11]}), "`command`"),
        ("jobs", command(json!({"env": {"A": long}})), "one variable"),
        ("jobs", command(json!({"env": names(3, &text(100_000).into())})), "`env`"),
        ("jobs", command(json!({"image": short})), "`image`"),
        ("jobs", command(json!({"files": names(10_001, &json!(""))})), "`files`"),
        ("jobs", command(json!({"files": {"a/".repeat(600) + "b": ""}})), "a name in `files`"),
        ("jobs", command(json!({"datasets": names(1001, &model["eval_dataset"])})), "`datasets`"),
        ("jobs", with(train.clone(), json!({"spec": spec})), "a spec"),
        ("jobs", with(train, json!({"spec_text": text((4 << 20) + 1)})), "`spec_text`"),
        (&format!("/api/v1/user/{}/model/{}/specs/train", server.user_id().await, id(&model)), spec, "a spec"),
        ("pools/local/drain", json!({"reason": short}), "`reason`"),
        ("/api/v1/login", json!({"ngc_key": text(65_536)}), "64 KiB"),
    ] {
        server.post(path, body).await.refused(413, &[named]);
    }
    for (path, body, named) in [
        (&dataset_path, description.clone(), "`description`"),
        (&format!("/api/v2/orgs/lab/jobs/{}", id(&job)), description, "`description`"),
        (&dataset_path, json!({"env": {"A": long}}), "`env`"),
        (&tao_model, json!({"tags": [long]}), "`tags`"),
        (&model_path, json!({"encryption_key": short}), "`encryption_key`"),
        (&model_path, json!({"metric": short}), "`metric`"),
        (&model_path, json!({"train_datasets": ids}), "`train_datasets`"),
        (&model_path, json!({"pretrained": ids}), "`pretrained`"),
        (&model_path, json!({"automl": {"add": [long]}}), "AutoML"),
    ] {
        server.patch(path, body).await.refused(413, &[named]);
    }
    server.patch(&model_path, json!({"description": text(65_536)})).await.json();
    server.run(json!({"command": ["true", text(131_071)]})).await;
}

#[tokio::test]
async fn what_was_stored_above_a_limit_can_be_read_and_changed_but_not_grow() {
    let mut server = Server::start().await;
    let path =
        format!("datasets/{}", id(&server.post("datasets", json!({"description": "@".repeat(9000)})).await.json()));
    server.kill();
    server.site.execute("UPDATE datasets SET body = replace(body, '@', 'xxxxxxxxxx')").await;
    server.restart().await;
    assert_eq!(server.patch(&path, json!({"name": "new"})).await.json()["description"], text(90_000));
    server.patch(&path, json!({"description": text(90_001)})).await.refused(413, &["`description`", "65536"]);
    server.patch(&path, json!({"description": text(80_000)})).await.json();
    assert_eq!(server.get("datasets").await.json()["datasets"][0]["description"], text(80_000));
}

#[tokio::test]
async fn what_would_take_long_to_check_is_refused_unchecked() {
    let server = Server::start().await;
    let train = json!({"model": server.classification_model(json!({})).await["id"], "action": "train"});
    let dry_run = async |fields| server.post("jobs?dry_run=true", with(train.clone(), fields)).await;
    dry_run(json!({"spec": {text(30_000): 1}})).await.refused(400, &["longer than 256 bytes"]);

    // This release takes keys that it does not list.
    let spec = json!({"train": {"notes": text(1 << 20)}});
    let space =
        json!({"train.train_config.optimizer.lr": {"options": Vec::from_iter((1..=40).map(|n| f64::from(n) / 1e3))}});
    dry_run(json!({"spec": spec, "search": {"space": space}})).await.refused(400, &["40 values", "fewer options"]);

    let filters = format!("/api/v2/orgs/lab/jobs?{}", "name=!a&".repeat(101));
    server.get(&filters).await.refused(400, &["100 filters"]);
    let quoting = server.post("models", json!({"network": text(1 << 20)})).await;
    quoting.refused(400, &["no network", "classification_timm"]);
    assert!(quoting.body.len() < 20_000);
}

#[tokio::test]
async fn keys_logins_and_events_do_not_pile_up() {
    let mut server = Server::start().await;
    let log_in = async |server: &Server| {
        let login = server.post("/api/v1/login", json!({"ngc_key": ADMIN_KEY})).await.json();
        server.with_key(id(&login["token"]))
    };
    let (oldest, job) = (log_in(&server).await, server.run(script("true")).await);
    server.kill();
    for sql in [
        "WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
         INSERT INTO keys (id, user_id, hash, name, traded_for, created_at)
         SELECT 't' || i, user_id, 't' || i, name, traded_for, created_at + i FROM keys, n WHERE traded_for IS NOT NULL",
        "WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
         INSERT INTO keys (id, user_id, hash, name, created_at)
         SELECT '00000000-0000-4000-8000-' || (100000000000 + i), user_id, 'k' || i, 'more', created_at
         FROM keys, n WHERE traded_for IS NULL",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
         INSERT INTO events SELECT job_id, -i, at, state, message FROM events, n WHERE revision = 0",
    ] {
        server.site.execute(sql).await;
    }
    server.restart().await;

    let keys = format!("users/{}/keys", oldest.user_id().await);
    server.post(&keys, json!({"name": "one more"})).await.refused(429, &["1000 keys"]);
    log_in(&server).await.get("me").await.json();
    oldest.get("me").await.refused(401, &[]);
    let events = server.get(&format!("jobs/{}/events", id(&job))).await.json();
    assert_eq!(
        (events["events"].as_array().unwrap().len(), &events["events"][9999]["state"]),
        (10_000, &json!("succeeded"))
    );
}

#[tokio::test]
async fn connections_past_the_limit_are_refused_until_some_close() {
    let server = Server::with_config("[limits]\nmax_connections_per_address = 4").await;
    let idle: Vec<_> = (0..4).map(|_| connect(&server)).collect();
    server.get("me").await.refused(429, &["max_connections_per_address"]);
    drop(idle);
    eventually("a connection", async || (server.get("me").await.status == 200).then_some(())).await;
}

#[tokio::test]
async fn stalled_clients_hold_up_nobody() {
    let server = Server::start().await;
    let job = server.run(script("yes | head -c 30000000")).await;
    let key = format!("Host: taod\r\nAuthorization: Bearer {ADMIN_KEY}");
    let beginnings = [
        "GET /taod/v1/jo".to_owned(),
        format!("POST /taod/v1/jobs HTTP/1.1\r\n{key}\r\nContent-Length: 99\r\n\r\n{{"),
        format!("GET /taod/v1/jobs/{}/logs HTTP/1.1\r\n{key}\r\n\r\n", id(&job)),
    ];
    let stall = |text: &String| {
        let mut connection = connect(&server);
        connection.write_all(text.as_bytes()).unwrap();
        connection
    };
    let _stalled: Vec<_> = beginnings.iter().cycle().take(90).map(stall).collect();
    server.run(script("true")).await;
    assert_eq!(server.log(&job).await.len(), 30_000_000);
}

#[tokio::test]
async fn guessing_keys_is_cut_short_and_keys_in_use_go_on_working() {
    let server = Server::with_config("[limits]\nmax_failed_logins = 3").await;
    server.get("me").await.json();
    for guess in ["same", "same", "same", "same", "second", "third"] {
        server.with_key(guess).get("me").await.refused(401, &[]);
    }
    server.with_key("fourth").get("me").await.refused(429, &["max_failed_logins"]);
    server.with_key("").get("/api/v1/login/fifth").await.refused(429, &["max_failed_logins"]);
    server.get("me").await.json();
}

#[tokio::test]
async fn a_job_that_logs_past_the_limit_is_stopped_and_can_be_resumed() {
    let server = Server::with_config("[limits]\nmax_log_bytes = 1000").await;
    let job =
        server.submit(script(&format!("[ $TAOD_ATTEMPT = 2 ] && exit; seq 1000; {}", server.gate("never")))).await;
    assert_eq!(server.reaches(&job, "failed").await["failure"]["cause"], "log-limit");
    assert!(server.log(&job).await.ends_with("\n1000\n"));
    server.steer(&job, "resume").await.json();
    server.reaches(&job, "succeeded").await;
}

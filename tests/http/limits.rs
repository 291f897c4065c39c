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

    let nobody = server.with_key("");
    let log_in =
        |value: String| Reply::to(nobody.request(Method::POST, "/api/v1/login").body(format!("{{\"a\": {value}}}")));
    log_in(format!("[{}0]", "0,".repeat(8_000_000))).await.refused(413, &["100000 values"]);
    log_in("[".repeat(16_000_000)).await.refused(400, &["64 deep"]);

    let dataset = server.post("datasets", json!({})).await.json();
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(1 << 40);
    header.set_cksum();
    server.upload(&dataset, header.as_bytes().repeat(3)).await.refused(413, &["1000000 bytes"]);
    server.upload(&dataset, tar_gz(&[("empty", ""); 101])).await.refused(413, &["100 entries"]);
    server.run(script("true")).await;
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

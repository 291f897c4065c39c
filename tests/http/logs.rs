//! Reading and following logs, and progress.

use reqwest::Method;

use crate::support::*;

async fn read_until(response: &mut reqwest::Response, wanted: &str) -> String {
    let mut text = String::new();
    while !text.contains(wanted) {
        text += &String::from_utf8_lossy(&response.chunk().await.unwrap().expect("the stream ended early"));
    }
    text
}

#[tokio::test]
async fn a_log_can_be_followed_from_before_the_job_starts_until_it_ends() {
    let server = Server::start().await;
    server.submit(server.gated("turn", 2)).await;
    let job = server
        .submit(with(script(&format!("echo one; {}; printf two >&2", server.gate("go"))), json!({"gpus": 1})))
        .await;
    let mut log = server.request(Method::GET, &format!("jobs/{}/logs?follow=true", id(&job))).send().await.unwrap();
    assert_eq!(server.job(&job).await["state"], "queued");
    server.open("turn");
    assert_eq!(read_until(&mut log, "\n").await, "one\n");
    server.open("go");
    assert_eq!(log.text().await.unwrap(), "two");
    assert_eq!(server.job(&job).await["state"], "succeeded");
}

#[tokio::test]
async fn a_log_keeps_the_programs_bytes_and_is_read_by_offset_or_tail() {
    let server = Server::start().await;
    let job = server.run(script(r"printf 'a\377\000\r5%%\rb\nc\nd\n'")).await;
    let read = async |query: &str| server.get(&format!("jobs/{}/logs?{query}", id(&job))).await;
    assert_eq!(read("").await.body, b"a\xff\0\r5%\rb\nc\nd\n");
    assert_eq!(read("offset=9&follow=true").await.text(), "c\nd\n");
    assert_eq!(read("offset=999").await.text(), "");
    let tail = read("tail=1").await;
    assert_eq!((tail.text().as_str(), tail.header("x-log-offset")), ("d\n", "11"));
}

#[tokio::test]
async fn events_resume_after_a_restart_with_no_gap_or_repeat() {
    let mut server = Server::start().await;
    let job = server.submit(script(&format!("echo one; {}; echo two", server.gate("go")))).await;
    let path = format!("jobs/{}/logs", id(&job));
    let events = |client: &Client| client.request(Method::GET, &path).header("Accept", "text/event-stream");
    let mut first = events(&server).send().await.unwrap();
    assert!(read_until(&mut first, "data: one\n\n").await.ends_with("id: 4\ndata: one\n\n"));
    assert!(server.terminate().await);
    assert!(first.text().await.is_err(), "a stream that was cut short must not look complete");

    server.open("go");
    server.restart().await;
    let rest = Reply::to(events(&server).header("Last-Event-ID", "4")).await.text();
    assert_eq!(
        rest.trim_start_matches(":\n\n").replace("\n\n:\n", "\n"),
        "id: 8\ndata: two\n\nevent: end\nid: 8\ndata: \n\n"
    );
}

#[tokio::test]
async fn rubbish_in_the_status_file_breaks_nothing() {
    let server = Server::start().await;
    let lines = "{\"epoch\": 1, \"kpi\": {\"loss\": 0.5}}\nrubbish\n{\"epoch\": 2, \"kpi\": {\"loss\": NaN, \"acc\": 1}}\n{\"epo";
    let job = server.run(json!({"command": ["cp", "lines", "status.json"], "files": {"lines": lines}})).await;
    assert_eq!((&job["progress"]["epoch"], &job["progress"]["metrics"]["acc"]), (&json!(2), &json!(1.0)));
    let metrics = server.get(&format!("jobs/{}/metrics", id(&job))).await.json();
    assert_eq!(metrics["kpi"]["loss"]["points"], json!([{"x": 1, "value": 0.5}]));
}

#[tokio::test]
async fn a_gigabyte_of_log_is_served_whole_in_flat_memory() {
    let server = Server::start().await;
    let job = server.run(script("echo end")).await;
    // Sparse, so that the test needs no gigabyte of disk.
    let file = std::fs::File::options().write(true).open(server.site.path(&format!("data/jobs/{}/log", id(&job))));
    file.unwrap().set_len((1 << 30) + 4).unwrap();
    let mut log = server.request(Method::GET, &format!("jobs/{}/logs", id(&job))).send().await.unwrap();
    let mut size = 0;
    while let Some(chunk) = log.chunk().await.unwrap() {
        size += chunk.len();
    }
    assert_eq!(size, (1 << 30) + 4);
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid().as_raw_nonzero())).unwrap();
    let peak_kb: u64 = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kb < 300_000, "{peak_kb} kB");
}

//! Pretrained models, against a stand-in for NGC that is written from `ngcsdk` 4.37.

use std::sync::{Arc, Mutex};

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use reqwest::Method;
use tokio::sync::watch;

use crate::support::*;

const PATH: &str = "nvidia/tao/pretrained_fan_classification_imagenet:fan_hybrid_tiny";

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Silent,
    Refuses,
    WantsTerms,
    /// A mirror that has not been laid out anew.
    Lacks,
    Babbles,
    Escapes,
    /// Fails the first listing, cuts the first download short, and lets its signature run out meanwhile.
    Stumbles,
    Serves,
}

#[derive(Clone)]
struct Ngc {
    url: String,
    mood: watch::Sender<Mood>,
    /// Each request's path, authorization and range.
    seen: Arc<Mutex<Vec<String>>>,
}

impl Ngc {
    async fn start(mood: Mood) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let ngc = Self { url, mood: watch::Sender::new(mood), seen: Arc::default() };
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer).with_state(ngc.clone())).into_future());
        ngc
    }

    async fn server(&self, config: &str) -> Server {
        Server::with_config(&format!("ngc_url = '{}'\n{config}", self.url)).await
    }

    fn seen(&self) -> Vec<String> {
        self.seen.lock().unwrap().clone()
    }
}

async fn answer(State(ngc): State<Ngc>, uri: Uri, headers: HeaderMap) -> Response {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap());
    let (uri, range) = (uri.to_string(), header("range"));
    let line = [Some(&*uri), header("authorization"), range].into_iter().flatten().collect::<Vec<_>>().join(" ");
    let is_new = !ngc.seen().contains(&line);
    ngc.seen.lock().unwrap().push(line);
    let mood = *ngc.mood.subscribe().wait_for(|mood| *mood != Mood::Silent).await.unwrap();
    let page = |name: &str| {
        let pages = json!({"index": 0, "size": 1, "totalPages": 2, "totalResults": 2});
        let urls = [format!("{}/signed/{name}", ngc.url)];
        Json(json!({"filepath": [name], "urls": urls, "paginationInfo": pages})).into_response()
    };
    match (mood, range) {
        (Mood::Refuses, _) => StatusCode::FORBIDDEN.into_response(),
        (Mood::WantsTerms, _) => StatusCode::PRECONDITION_FAILED.into_response(),
        (Mood::Lacks, _) => StatusCode::NOT_FOUND.into_response(),
        (Mood::Babbles, _) => "<html>Please sign in</html>".into_response(),
        (Mood::Escapes, _) => page("../outside.pth"),
        _ if uri.starts_with("/token") => r#"{"token": "traded"}"#.into_response(),
        (Mood::Stumbles, _) if is_new && uri.ends_with("/files") => StatusCode::BAD_GATEWAY.into_response(),
        _ if uri.ends_with("/files") => page("docs/README.md"),
        _ if uri.ends_with("/files?page-number=1") => page("fan_hybrid_tiny.pth"),
        _ if uri == "/signed/docs/README.md" => "read me".into_response(),
        (Mood::Stumbles, None) => {
            // The server flushes what it has while a body is pending.
            let end = async {
                tokio::task::yield_now().await;
                Err(std::io::Error::other("cut short"))
            };
            let body = Body::from_stream(stream::iter([Ok("from ")]).chain(stream::once(end)));
            ([("etag", "\"1\""), ("content-length", "8")], body).into_response()
        }
        (Mood::Stumbles, Some(_)) if is_new => StatusCode::FORBIDDEN.into_response(),
        (Mood::Stumbles, Some(_)) => {
            (StatusCode::PARTIAL_CONTENT, [("etag", "\"1\""), ("content-range", "bytes 5-7/8")], "NGC").into_response()
        }
        _ if uri == "/signed/fan_hybrid_tiny.pth" => "from NGC".into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

async fn built_in(client: &Client, network: &str, path: &str) -> Value {
    let list = client.get(&format!("models?built_in=true&release=5.2&network={network}")).await.json();
    list["models"].as_array().unwrap().iter().find(|model| model["built_in"]["ngc_path"] == path).unwrap().clone()
}

/// A request to train from these weights.
async fn training(client: &Client, base: &Value) -> Value {
    let model = client.classification_model(json!({"pretrained": [id(base)]})).await;
    json!({"model": id(&model), "action": "train", "spec": {"train": {"train_config": {"runner": {"max_epochs": 1}}}}})
}

/// The contents of the file that the job's spec names as its weights.
async fn weights_of(client: &Client, job: &Value) -> String {
    let spec = client.get(&format!("jobs/{}/files/spec.yaml", id(job))).await.text();
    let spec: Value = serde_saphyr::from_str(&spec).unwrap();
    std::fs::read_to_string(spec["model"]["backbone"]["pretrained"].as_str().unwrap()).unwrap()
}

async fn put(client: &Client, model: &Value, name: &str, body: impl Into<reqwest::Body>) -> Reply {
    Reply::to(client.request(Method::PUT, &format!("models/{}/weights/{name}", id(model))).body(body)).await
}

#[tokio::test]
async fn jobs_wait_for_one_download_and_hold_no_gpu_meanwhile() {
    let ngc = Ngc::start(Mood::Silent).await;
    let server = ngc.server("").await;
    let user = server.new_user("ana", json!({})).await;
    let request = training(&user, &built_in(&user, "classification_pyt", PATH).await).await;
    let jobs = [user.submit(request.clone()).await, user.submit(request.clone()).await];
    assert_eq!(user.job(&jobs[1]).await["waiting"]["code"], "weights");
    server.run(with(script("true"), json!({"gpus": 2}))).await;

    ngc.mood.send_replace(Mood::Serves);
    for job in &jobs {
        assert_eq!(weights_of(&user, &user.reaches(job, "succeeded").await).await, "from NGC");
    }
    user.run(request).await;
    let list = "/v2/models/org/nvidia/team/tao/pretrained_fan_classification_imagenet/fan_hybrid_tiny/files";
    assert_eq!(ngc.seen()[..2], [list.to_owned(), format!("{list}?page-number=1")]);
    assert_eq!(ngc.seen()[2..], ["/signed/docs/README.md", "/signed/fan_hybrid_tiny.pth"]);
}

#[tokio::test]
async fn passing_errors_are_retried_and_a_broken_download_goes_on_from_where_it_was() {
    let ngc = Ngc::start(Mood::Stumbles).await;
    let server = ngc.server("").await;
    let job = server.run(training(&server, &built_in(&server, "classification_pyt", PATH).await).await).await;
    assert_eq!(weights_of(&server, &job).await, "from NGC");
    assert_eq!(ngc.seen().last().unwrap(), "/signed/fan_hybrid_tiny.pth bytes=5-");
}

#[tokio::test]
async fn a_download_that_a_crash_cut_off_is_made_again_with_the_sites_key() {
    let ngc = Ngc::start(Mood::Silent).await;
    let mut server = ngc.server("ngc_key = 'the-key'").await;
    let job = server.submit(training(&server, &built_in(&server, "classification_pyt", PATH).await).await).await;
    eventually("the first request", async || ngc.seen().pop()).await;
    server.kill();
    ngc.mood.send_replace(Mood::Serves);
    server.restart().await;
    server.reaches(&job, "succeeded").await;
    let list = "/v2/org/nvidia/team/tao/models/pretrained_fan_classification_imagenet/fan_hybrid_tiny/files";
    assert_eq!(ngc.seen()[1..3], ["/token?service=ngc ApiKey the-key".to_owned(), format!("{list} Bearer traded")]);
    assert_eq!(ngc.seen().last().unwrap(), "/signed/fan_hybrid_tiny.pth");
    assert!(!server.site.output().contains("the-key"));
}

#[tokio::test]
async fn a_failed_fetch_fails_the_job_and_a_resume_tries_again() {
    let ngc = Ngc::start(Mood::Refuses).await;
    let server = ngc.server("").await;
    let job = server.submit(training(&server, &built_in(&server, "classification_pyt", PATH).await).await).await;
    let moods = [Mood::WantsTerms, Mood::Lacks, Mood::Babbles, Mood::Escapes, Mood::Serves];
    for (next, evidence) in
        moods.into_iter().zip(["403", "terms", "/v2/models/org/nvidia/team/tao/", "not a list of files", "`..`"])
    {
        let failure = server.reaches(&job, "failed").await["failure"].clone();
        assert_eq!(failure["cause"], "weights-fetch");
        assert!([PATH, evidence].iter().all(|word| failure["evidence"].as_str().unwrap().contains(word)), "{failure}");
        ngc.mood.send_replace(next);
        server.steer(&job, "resume").await.json();
    }
    server.reaches(&job, "succeeded").await;
}

#[tokio::test]
async fn an_admin_supplies_a_built_in_models_weights_where_there_is_no_internet() {
    let ngc = Ngc::start(Mood::Refuses).await;
    let server = ngc.server("").await;
    let trusted = server.new_user("ana", json!({"trusted": true})).await;
    let base = built_in(&server, "classification_pyt", PATH).await;
    put(&trusted, &base, "mine.pth", "x").await.refused(403, &["admin"]);
    let archive = tar_gz(&[("download/fan.pth", "by hand")]);
    assert_eq!(put(&server, &base, "download.tar.gz", archive).await.json()["files"], json!(["fan.pth"]));
    assert_eq!(weights_of(&trusted, &trusted.run(training(&trusted, &base).await).await).await, "by hand");
    assert!(ngc.seen().is_empty());

    let path = format!("models/{}", id(&base));
    server.patch(&path, json!({"name": "mine"})).await.refused(403, &["built in"]);
    server.delete(&path).await.refused(403, &["built in"]);
    server.post("jobs", json!({"model": id(&base), "action": "train"})).await.refused(403, &["built in"]);
}

#[tokio::test]
async fn a_trusted_user_registers_and_shares_weights_of_their_own() {
    let server = Ngc::start(Mood::Refuses).await.server("").await;
    let (ana, ben) = (server.new_user("ana", json!({"trusted": true})).await, server.new_user("ben", json!({})).await);
    let fields = json!({"network": "classification_pyt", "release": "5.2"});
    let base = ana.post("models", fields.clone()).await.json();
    let request = training(&ana, &base).await;
    ana.post("jobs", request.clone()).await.refused(400, &["has no weights"]);
    put(&ana, &base, "a%20b.pth", "x").await.refused(400, &["command line"]);
    put(&ana, &base, "own.pth", "").await.refused(400, &["empty"]);
    put(&ana, &base, "own.pth", "ana's").await.json();
    let trained = ana.run(request).await;
    assert_eq!(weights_of(&ana, &trained).await, "ana's");

    let on_base = with(fields.clone(), json!({"pretrained": [id(&base)]}));
    ben.post("models", on_base).await.refused(400, &["pretrained"]);
    put(&ben, &ben.post("models", fields).await.json(), "own.pth", "x").await.refused(403, &["trusted"]);
    ana.patch(&format!("models/{}", id(&base)), json!({"public": true})).await.json();
    ben.run(training(&ben, &base).await).await;
    let other = json!({"network": "dino", "pretrained": [id(&base)]});
    ben.post("models", other).await.refused(400, &["weights for classification_pyt, not dino"]);

    ana.patch(&format!("models/{}", id(&base)), json!({"public": false})).await.json();
    ana.delete(&format!("models/{}", trained["model"].as_str().unwrap())).await.json();
    ana.delete(&format!("models/{}", id(&base))).await.json();
    assert!(!server.site.path("data/weights").join(id(&base)).exists());
}

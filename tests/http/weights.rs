//! Pretrained models, against a stand-in for NGC on the loopback interface.

use std::{
    io::{Cursor, Write},
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::{Request, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use reqwest::Method;
use tokio::sync::watch;

use crate::support::*;

const PATH: &str = "nvidia/tao/pretrained_fan_classification_imagenet:fan_hybrid_tiny";

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Silent,
    Refuses,
    Babbles,
    Serves,
}

#[derive(Clone)]
struct Ngc {
    url: String,
    mood: watch::Sender<Mood>,
    /// Each request's path and authorization.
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

async fn answer(State(ngc): State<Ngc>, request: Request) -> Response {
    let authorization = request.headers().get("authorization").map_or("", |value| value.to_str().unwrap()).to_owned();
    ngc.seen.lock().unwrap().push(format!("{} {authorization}", request.uri()).trim().to_owned());
    let mood = *ngc.mood.subscribe().wait_for(|mood| *mood != Mood::Silent).await.unwrap();
    match mood {
        Mood::Refuses => StatusCode::FORBIDDEN.into_response(),
        Mood::Babbles => "<html>Please sign in</html>".into_response(),
        _ if request.uri().path() == "/token" => r#"{"token": "traded"}"#.into_response(),
        _ => {
            let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
            zip.start_file("fan_hybrid_tiny.pth", zip::write::SimpleFileOptions::default()).unwrap();
            zip.write_all(b"from NGC").unwrap();
            zip.finish().unwrap().into_inner().into_response()
        }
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
    assert_eq!(
        ngc.seen(),
        ["/v2/models/nvidia/tao/pretrained_fan_classification_imagenet/versions/fan_hybrid_tiny/zip"]
    );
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
    let download = "/v2/org/nvidia/team/tao/models/pretrained_fan_classification_imagenet/versions/fan_hybrid_tiny/zip";
    assert_eq!(ngc.seen()[1..], ["/token?service=ngc ApiKey the-key".to_owned(), format!("{download} Bearer traded")]);
    assert!(!server.site.output().contains("the-key"));
}

#[tokio::test]
async fn a_failed_fetch_fails_the_job_and_a_resume_tries_again() {
    let ngc = Ngc::start(Mood::Refuses).await;
    let server = ngc.server("").await;
    let job = server.submit(training(&server, &built_in(&server, "classification_pyt", PATH).await).await).await;
    for (next, evidence) in [(Mood::Babbles, "403"), (Mood::Serves, "zip")] {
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

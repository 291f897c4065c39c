//! A stand-in for S3 that can be made to stall or refuse. It checks no signature.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use tokio::sync::watch;

use super::{Server, Value, id, json, with};

pub const SECRET: &str = "the-secret-of-the-bucket";

#[derive(Clone, Copy, PartialEq)]
pub enum Writes {
    Stall,
    AreRefused,
    Succeed,
}

#[derive(Clone)]
pub struct Storage {
    pub endpoint: String,
    pub writes: watch::Sender<Writes>,
    pub objects: Arc<Mutex<BTreeMap<String, Bytes>>>,
}

impl Storage {
    pub async fn start() -> (Self, Server) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (writes, objects) = (watch::Sender::new(Writes::Succeed), Arc::default());
        let storage = Self { endpoint: format!("http://{address}"), writes, objects };
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer).with_state(storage.clone())).into_future());
        (storage, Server::with_config(&format!("allow_hosts = ['{address}']")).await)
    }

    pub fn fields(&self, more: Value) -> Value {
        let bucket =
            json!({"provider": "s3", "name": "b", "endpoint": self.endpoint, "key_id": SECRET, "secret": SECRET});
        json!({"bucket": with(bucket, more)})
    }

    /// A workspace in TAO's words.
    pub fn tao_fields(&self) -> Value {
        let details = json!({"cloud_bucket_name": "b", "endpoint_url": self.endpoint, "access_key": SECRET, "secret_key": SECRET});
        json!({"cloud_type": "aws", "cloud_specific_details": details})
    }

    pub fn put(&self, keys: &[&str]) {
        self.objects.lock().unwrap().extend(keys.iter().map(|key| (format!("/b/{key}"), Bytes::from("bytes"))));
    }

    /// A request to train a model that has a workspace here, after whose creation writes fare so.
    pub async fn training(&self, server: &Server, writes: Writes) -> Value {
        let workspace = server.post("workspaces", self.fields(json!({}))).await.json();
        self.writes.send_replace(writes);
        let model = server.classification_model(json!({"workspace": workspace["id"]})).await;
        json!({"model": model["id"], "action": "train", "gpus": 2})
    }

    pub fn result(&self, job: &Value, name: &str) -> Option<String> {
        let objects = self.objects.lock().unwrap();
        objects.get(&format!("/b/results/{}/{name}", id(job))).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }
}

async fn answer(State(storage): State<Storage>, method: Method, uri: Uri, body: Bytes) -> Response {
    if uri.path() == "/verbose" {
        return vec![b' '; 40 << 20].into_response();
    }
    if method == Method::GET {
        let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let prefix = query.find(|(name, _)| name == "prefix").unwrap_or_default().1;
        let entry = |(path, bytes): (&String, &Bytes)| {
            let (key, size) = (path.strip_prefix("/b/").filter(|key| key.starts_with(&*prefix))?, bytes.len());
            let time = "<LastModified>2026-01-01T00:00:00Z</LastModified>";
            Some(format!("<Contents><Key>{key}</Key><Size>{size}</Size>{time}</Contents>"))
        };
        let entries: String = storage.objects.lock().unwrap().iter().filter_map(entry).collect();
        return format!("<ListBucketResult>{entries}</ListBucketResult>").into_response();
    }
    let writes = *storage.writes.subscribe().wait_for(|writes| *writes != Writes::Stall).await.unwrap();
    if writes == Writes::AreRefused {
        let error = "<Error><Code>AccessDenied</Code><Message>Access Denied.</Message></Error>";
        return (StatusCode::FORBIDDEN, error).into_response();
    }
    storage.objects.lock().unwrap().insert(uri.path().to_owned(), body);
    [("etag", "\"1\"")].into_response()
}

//! One user's view of a server. Like NVIDIA's clients, it sends JSON with no `Content-Type`.

use reqwest::{Method, RequestBuilder, header::HeaderMap};

use super::{DEADLINE, Value, classification_archive, eventually, id, json, with};

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub key: String,
    http: reqwest::Client,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, body: response.bytes().await.unwrap().into() }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    /// The JSON of a success.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.status < 300, "{}: {}", self.status, self.text());
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Asserts a refusal whose message holds all these words.
    #[track_caller]
    pub fn refused(&self, status: u16, words: &[&str]) {
        assert_eq!(self.status, status, "{}", self.text());
        let body: Value = serde_json::from_slice(&self.body).unwrap();
        let message = body["error"]["message"].as_str().or(body["error_desc"].as_str()).unwrap();
        assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
    }
}

impl Client {
    pub fn new(url: &str, key: &str) -> Self {
        #[expect(deprecated, reason = "the other provider is a long C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // No pooled connection, which a restart would break.
        let http = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).tls_certs_only([]).timeout(DEADLINE);
        Self { url: url.to_owned(), key: key.to_owned(), http: http.build().unwrap() }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.to_owned(), ..self.clone() }
    }

    /// A path that does not begin with `/` is under `/taod/v1/`. An empty key sends none.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let base = if path.starts_with('/') { "" } else { "/taod/v1/" };
        let request = self.http.request(method, format!("{}{base}{path}", self.url));
        if self.key.is_empty() { request } else { request.bearer_auth(&self.key) }
    }

    /// A null body sends none.
    pub async fn send(&self, method: Method, path: &str, body: Value) -> Reply {
        Reply::to(self.request(method, path).body(if body.is_null() { String::new() } else { body.to_string() })).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send(Method::GET, path, Value::Null).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        self.send(Method::POST, path, body).await
    }

    pub async fn patch(&self, path: &str, body: Value) -> Reply {
        self.send(Method::PATCH, path, body).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.send(Method::DELETE, path, Value::Null).await
    }

    /// A client for a new user with these fields.
    pub async fn new_user(&self, name: &str, fields: Value) -> Self {
        self.with_key(self.post("users", with(json!({"name": name}), fields)).await.json()["key"].as_str().unwrap())
    }

    pub async fn user_id(&self) -> String {
        id(&self.get("me").await.json()).to_owned()
    }

    pub async fn submit(&self, request: Value) -> Value {
        self.post("jobs", request).await.json()
    }

    /// Here and below, `job` is a job or its id.
    pub async fn job(&self, job: &Value) -> Value {
        self.get(&format!("jobs/{}", id(job))).await.json()
    }

    /// `cancel`, `pause` or `resume`.
    pub async fn steer(&self, job: &Value, verb: &str) -> Reply {
        self.post(&format!("jobs/{}/{verb}", id(job)), Value::Null).await
    }

    pub async fn log(&self, job: &Value) -> String {
        self.get(&format!("jobs/{}/logs", id(job))).await.text()
    }

    pub async fn ended(&self, job: &Value) -> Value {
        self.get(&format!("jobs/{}?wait={}", id(job), DEADLINE.as_secs() - 5)).await.json()
    }

    /// Fails at once, with the log, if the job ends in another state.
    pub async fn reaches(&self, job: &Value, state: &str) -> Value {
        eventually(&format!("the job to be {state}"), async || {
            let now = self.job(job).await;
            if now["state"] != state && !now["ended_at"].is_null() {
                panic!("expected {state}: {now:#}\n{}", self.log(job).await);
            }
            (now["state"] == state).then_some(now)
        })
        .await
    }

    pub async fn logs_line(&self, job: &Value, text: &str) {
        eventually(&format!("{text:?} in the log"), async || self.log(job).await.contains(text).then_some(())).await;
    }

    /// Submits a job and waits for it to succeed.
    pub async fn run(&self, request: Value) -> Value {
        self.reaches(&self.submit(request).await, "succeeded").await
    }

    pub async fn upload(&self, dataset: &Value, archive: Vec<u8>) -> Reply {
        Reply::to(self.request(Method::PUT, &format!("datasets/{}/archive", id(dataset))).body(archive)).await
    }

    /// A new dataset with these fields that holds the archive.
    pub async fn dataset(&self, fields: Value, archive: Vec<u8>) -> Value {
        self.upload(&self.post("datasets", fields).await.json(), archive).await.json()
    }

    /// NVIDIA's `classification_pyt` of release 5.2 unless `fields` say otherwise, with data for every role.
    pub async fn classification_model(&self, fields: Value) -> Value {
        let kind = json!({"type": "image_classification", "format": "classification_pyt"});
        let data = self.dataset(kind, classification_archive()).await["id"].clone();
        let model = json!({
            "network": "classification_pyt", "release": "5.2",
            "train_datasets": [data], "eval_dataset": data, "inference_dataset": data,
        });
        self.post("models", with(model, fields)).await.json()
    }
}

//! Calls to the API server, each bounded in time.

use std::{error::Error as _, io, time::Duration};

use anyhow::Context;
use futures_util::{AsyncBufReadExt, Stream};
use hyper::{Method, Request, header::CONTENT_TYPE};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    objects::{Job, Metadata},
    proxy,
    settings::Settings,
};
use crate::executor::Unreachable;

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub enum Kind {
    Events,
    Jobs,
    Nodes,
    Pods,
    Secrets,
    Services,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the Kubernetes API server answered {code}: {message}")]
    Answer { code: u16, message: String },
    #[error("the Kubernetes API server is unreachable: {0}")]
    NoAnswer(String),
}

impl Error {
    pub fn has_code(&self, wanted: u16) -> bool {
        matches!(self, Self::Answer { code, .. } if *code == wanted)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            return Self::Answer { code: status.code, message: status.message };
        }
        let root_cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
        Self::NoAnswer(root_cause.map_or_else(|| error.to_string(), ToString::to_string))
    }
}

impl From<Error> for Unreachable {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

#[derive(Clone)]
pub struct Client {
    inner: kube::Client,
    namespace: String,
}

impl Client {
    /// Reads the credentials; it does not ask the cluster anything.
    pub async fn new(settings: &Settings) -> anyhow::Result<Self> {
        let options = KubeConfigOptions { context: settings.context.clone(), ..Default::default() };
        let mut config = match &settings.kubeconfig {
            Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            None if settings.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.context("found no cluster; set `kubeconfig` or KUBECONFIG")?,
        };
        // The scheduler's next pass is the retry.
        config.default_retry = false;
        let namespace = settings.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Self { inner: proxy::client(config)?, namespace })
    }

    pub async fn list<T: DeserializeOwned>(&self, kind: Kind, query: &[(&str, &str)]) -> Result<Vec<T>, Error> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Option<Vec<T>>,
        }
        let list: List<T> = decode(&self.call(Method::GET, self.url(kind, "", query), None).await?)?;
        Ok(list.items.unwrap_or_default())
    }

    pub async fn job(&self, name: &str) -> Result<Option<Metadata>, Error> {
        match self.call(Method::GET, self.url(Kind::Jobs, name, &[]), None).await {
            Ok(text) => Ok(Some(decode::<Job>(&text)?.metadata)),
            Err(error) if error.has_code(404) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// `None` if it exists already. Strict, so that a misspelt key in a pod template is refused and not dropped.
    pub async fn create(&self, kind: Kind, object: &Value) -> Result<Option<Metadata>, Error> {
        #[derive(Deserialize)]
        struct Created {
            metadata: Metadata,
        }
        match self.call(Method::POST, self.url(kind, "", &[("fieldValidation", "Strict")]), Some(object)).await {
            Ok(text) => Ok(Some(decode::<Created>(&text)?.metadata)),
            Err(Error::Answer { code: 409, message }) if message.ends_with("already exists") => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Has the kubelet end the pod at this age, with TERM, its grace period and KILL. Unlike deletion, that keeps
    /// its status.
    pub async fn set_deadline(&self, name: &str, seconds: u64) -> Result<(), Error> {
        let patch = json!({"spec": {"activeDeadlineSeconds": seconds}});
        match self.call(Method::PATCH, self.url(Kind::Pods, name, &[]), Some(&patch)).await {
            Err(error) if !error.has_code(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes that very Job, if it is still there, and with it everything that it owns.
    pub async fn delete_job(&self, name: &str, uid: &str) -> Result<(), Error> {
        let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": uid}});
        match self.call(Method::DELETE, self.url(Kind::Jobs, name, &[]), Some(&options)).await {
            Err(error) if !error.has_code(404) && !error.has_code(409) => Err(error),
            _ => Ok(()),
        }
    }

    /// One JSON event a line, starting with one for each pod that exists.
    pub async fn watch_pods(&self, selector: &str) -> Result<impl Stream<Item = io::Result<String>> + use<>, Error> {
        let url = self.url(Kind::Pods, "", &[("watch", "true"), ("labelSelector", selector)]);
        Ok(self.inner.request_stream(request(Method::GET, url, None)?).await?.lines())
    }

    fn url(&self, kind: Kind, name: &str, query: &[(&str, &str)]) -> String {
        let namespace = &self.namespace;
        let collection = match kind {
            Kind::Events => format!("/api/v1/namespaces/{namespace}/events"),
            Kind::Jobs => format!("/apis/batch/v1/namespaces/{namespace}/jobs"),
            Kind::Nodes => "/api/v1/nodes".to_owned(),
            Kind::Pods => format!("/api/v1/namespaces/{namespace}/pods"),
            Kind::Secrets => format!("/api/v1/namespaces/{namespace}/secrets"),
            Kind::Services => format!("/api/v1/namespaces/{namespace}/services"),
        };
        let slash = if name.is_empty() { "" } else { "/" };
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        format!("{collection}{slash}{name}?{query}")
    }

    async fn call(&self, method: Method, url: String, body: Option<&Value>) -> Result<String, Error> {
        let answer = tokio::time::timeout(TIMEOUT, self.inner.request_text(request(method, url, body)?)).await;
        Ok(answer.map_err(|_| Error::NoAnswer(format!("no answer in {} seconds", TIMEOUT.as_secs())))??)
    }
}

fn request(method: Method, url: String, body: Option<&Value>) -> Result<Request<Vec<u8>>, Error> {
    let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
    let request = Request::builder().method(method).uri(url).header(CONTENT_TYPE, content_type).body(body);
    request.map_err(|error| Error::NoAnswer(error.to_string()))
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    serde_json::from_str(text).map_err(|error| Error::NoAnswer(format!("its answer cannot be read: {error}")))
}

//! Fetches pretrained weights from NGC into the cache, while the jobs that need them wait in the queue.
//!
//! The server fetches, not the job: a waiting job holds no GPU, compute nodes need no internet, and the NGC key
//! reaches no job. Every replica runs this loop; a file lock keeps two from fetching the same model.

use std::{
    collections::HashMap,
    fs::{self, File, TryLockError},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use futures_util::{StreamExt, TryStreamExt};
use reqwest::{Client, RequestBuilder, Response};
use serde::Deserialize;
use tokio::task::JoinSet;

use super::{Error, Result, Service};
use crate::{
    domain::ids::ModelId,
    sys::files::{holds_files, remove_tree},
};

const NGC_URL: &str = "https://api.ngc.nvidia.com";
const NGC_TOKEN_URL: &str = "https://authn.nvidia.com/token?service=ngc";
const TIMEOUT: Duration = Duration::from_secs(60);
/// Covers a wake-up that was lost.
const INTERVAL: Duration = Duration::from_secs(30);
/// A busy queue announces changes far more often than this loop need look.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LOCK_RETRY: Duration = Duration::from_millis(500);
/// An upload that has not grown for this long was left by a server that died.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

impl Service {
    pub async fn fetch_weights(self: Arc<Self>) {
        let mut changes = self.store.changes().count();
        let mut fetches = JoinSet::new();
        // By task, the models that it is fetching for any number of jobs.
        let mut underway: HashMap<tokio::task::Id, Vec<ModelId>> = HashMap::new();
        self.clear_abandoned_weights();
        loop {
            let wanted = self.store.read().weights_wanted().await;
            let wanted = wanted.inspect_err(|error| tracing::warn!(%error, "cannot see which weights are wanted"));
            for models in wanted.unwrap_or_default().into_iter().map(|wanted| wanted.models) {
                if !underway.values().any(|fetching| *fetching == models) {
                    underway.insert(fetches.spawn(self.clone().fetch_and_answer(models.clone())).id(), models);
                }
            }
            tokio::time::sleep(SHORTEST_INTERVAL).await;
            tokio::select! {
                Some(ended) = fetches.join_next_with_id() => {
                    underway.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                }
                _ = changes.changed() => {}
                () = tokio::time::sleep(INTERVAL) => {}
                () = self.shutdown.cancelled() => return,
            }
        }
    }

    async fn fetch_and_answer(self: Arc<Self>, models: Vec<ModelId>) {
        let mut problem = None;
        for model in models.iter().filter_map(|id| self.built_in_model(*id, None)) {
            let Some(built_in) = model.built_in else { continue };
            if let Err(error) = self.fetch(&built_in.ngc_path).await {
                problem = Some(format!("cannot fetch {} (model {}): {error:#}", built_in.ngc_path, model.id));
                break;
            }
        }
        let answer = async {
            let mut session = self.store.write().await?;
            for wanted in session.weights_wanted().await?.iter().filter(|wanted| wanted.models == models) {
                session.answer_weights(wanted, problem.as_ref()).await?;
            }
            session.commit().await
        };
        if let Err(error) = answer.await {
            tracing::warn!(%error, "cannot record that weights were fetched; will try again");
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn fetch(self: &Arc<Self>, ngc_path: &str) -> anyhow::Result<()> {
        let dir = self.layout.fetched_weights(ngc_path);
        if holds_files(&dir) {
            return Ok(());
        }
        let name = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let scratch = self.weights_scratch()?.join(&name);
        let lock = lock(&scratch.with_file_name(format!("{name}.lock"))).await?;
        let fetched = if holds_files(&dir) { Ok(()) } else { self.download(ngc_path, &scratch, &dir).await };
        let removed = self.blocking(move |_| Ok(remove_tree(&scratch)?)).await;
        // Closing alone would leave it locked while a child that was just forked still has the descriptor.
        lock.unlock()?;
        fetched.and(removed.map_err(Into::into))
    }

    async fn download(self: &Arc<Self>, ngc_path: &str, scratch: &Path, dir: &Path) -> anyhow::Result<()> {
        tracing::info!(ngc_path, "fetching pretrained weights");
        remove_tree(scratch)?;
        fs::create_dir(scratch)?;
        let response = send(self.request_for(ngc_path).await?).await?;
        let cut_off = |error: reqwest::Error| {
            Error::Unavailable(format!("the download was cut off: {:#}", anyhow::Error::from(error.without_url())))
        };
        let (received, dir) = (scratch.join("received"), dir.to_owned());
        self.receive(response.bytes_stream().map_err(cut_off).boxed(), &received).await?;
        Ok(self.blocking(move |service| service.place_weights(&received, "download.zip", &dir)).await?)
    }

    async fn request_for(&self, ngc_path: &str) -> anyhow::Result<RequestBuilder> {
        let client = Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build()?;
        let own_url = self.config.ngc_url.as_deref().map(|url| url.trim_end_matches('/'));
        let base = own_url.unwrap_or(NGC_URL);
        let (path, version) = ngc_path.split_once(':').context("the path has no version")?;
        let Some(key) = &self.config.ngc_key else {
            return Ok(client.get(format!("{base}/v2/models/{path}/versions/{version}/zip")));
        };
        // A personal key is its own token. A mirror's key is never sent to NVIDIA.
        let token_url = own_url.map_or(NGC_TOKEN_URL.to_owned(), |url| format!("{url}/token?service=ngc"));
        let token = match key.expose() {
            key if key.starts_with("nvapi-") => key.to_owned(),
            key => trade(client.get(token_url), key).await.context("`ngc_key` was not accepted")?,
        };
        let (owner, model) = path.rsplit_once('/').context("the path has no organisation")?;
        let owner = owner.replace('/', "/team/");
        Ok(client.get(format!("{base}/v2/org/{owner}/models/{model}/versions/{version}/zip")).bearer_auth(token))
    }

    fn clear_abandoned_weights(&self) {
        for entry in self.weights_scratch().and_then(fs::read_dir).into_iter().flatten().flatten() {
            let written = fs::metadata(entry.path().join("received")).and_then(|file| file.modified());
            if written.is_ok_and(|written| written.elapsed().is_ok_and(|age| age > ABANDONED)) {
                let _ = remove_tree(&entry.path());
            }
        }
    }
}

async fn trade(request: RequestBuilder, key: &str) -> anyhow::Result<String> {
    #[derive(Deserialize)]
    struct Reply {
        token: String,
    }
    Ok(send(request.header("Authorization", format!("ApiKey {key}"))).await?.json::<Reply>().await?.token)
}

/// Errors name the host alone: a redirect leads to a signed URL, and users read them.
async fn send(request: RequestBuilder) -> anyhow::Result<Response> {
    let response = request.send().await.map_err(|error| {
        let host = error.url().and_then(|url| url.host_str()).unwrap_or("`ngc_url`").to_owned();
        anyhow::Error::from(error.without_url()).context(format!("cannot reach {host}"))
    })?;
    if !response.status().is_success() {
        bail!("{} answered {}", response.url().host_str().unwrap_or_default(), response.status());
    }
    Ok(response)
}

async fn lock(path: &Path) -> Result<File> {
    let file = File::create(path)?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
}

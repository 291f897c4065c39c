//! Fetches pretrained weights from NGC into the cache, while the jobs that need them wait in the queue.
//!
//! The server fetches, not the job: a waiting job holds no GPU, compute nodes need no internet, and the NGC key
//! reaches no job. Every replica does this; a file lock keeps two from fetching the same model.

use std::{
    collections::{BTreeSet, HashSet},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::FutureExt;
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde::Deserialize;

use super::runner::{Intent, Intents};
use crate::{
    domain::ids::ModelId,
    engine::{Engine, Error, Result},
    remote::{self, Download, Fault, Meter},
    sys::files::{FileLock, holds_files, remove_tree},
};

const NGC_URL: &str = "https://api.ngc.nvidia.com";
const NGC_TOKEN_URL: &str = "https://authn.nvidia.com/token?service=ngc";
const TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_RETRY: Duration = Duration::from_millis(500);
/// An upload or a download that has not grown for this long will not be taken up again.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct Weights {
    pub engine: Arc<Engine>,
}

#[async_trait]
impl Intents for Weights {
    async fn wanted(&self) -> Result<Vec<Intent>> {
        // Any number of jobs may wait for the same models.
        let lists: BTreeSet<_> =
            self.engine.store.read().weights_wanted().await?.into_iter().map(|wanted| wanted.models).collect();
        let intent = |models: Vec<ModelId>| Intent {
            key: format!("{models:?}"),
            owner: None,
            work: self.clone().fetch_and_answer(models).boxed(),
        };
        Ok(lists.into_iter().map(intent).collect())
    }

    async fn tidy(&self, _wanted: HashSet<String>) {
        let tidied = self.engine.blocking(|engine| {
            for entry in fs::read_dir(engine.weights_scratch()?)?.flatten() {
                let written = fs::metadata(entry.path().join("received")).and_then(|file| file.modified());
                if written.is_ok_and(|written| written.elapsed().is_ok_and(|age| age > ABANDONED)) {
                    remove_tree(&entry.path())?;
                }
            }
            Ok(())
        });
        if let Err(error) = tidied.await {
            tracing::warn!(%error, "cannot remove weights that never arrived whole; will try again");
        }
    }
}

impl Weights {
    async fn fetch_and_answer(self, models: Vec<ModelId>) -> Result<()> {
        let mut problem = None;
        for model in models.iter().filter_map(|id| self.engine.built_in_model(*id, None)) {
            let Some(built_in) = model.built_in else { continue };
            if let Err(error) = self.fetch(&built_in.ngc_path).await {
                problem = Some(format!("cannot fetch {} (model {}): {error:#}", built_in.ngc_path, model.id));
                break;
            }
        }
        let mut session = self.engine.store.write().await?;
        for wanted in session.weights_wanted().await?.iter().filter(|wanted| wanted.models == models) {
            session.answer_weights(wanted, problem.as_ref()).await?;
        }
        Ok(session.commit().await?)
    }

    /// What has arrived stays in the scratch folder until it is whole, so a later try goes on from there.
    async fn fetch(&self, ngc_path: &str) -> anyhow::Result<()> {
        let dir = self.engine.layout.fetched_weights(ngc_path);
        let (lock, scratch) = loop {
            let dir = dir.clone();
            match self.engine.blocking(move |engine| Ok(claim(engine, &dir)?)).await? {
                Claim::AlreadyFetched => return Ok(()),
                Claim::Ours(lock, scratch) => break (lock, scratch),
                Claim::Busy => tokio::time::sleep(LOCK_RETRY).await,
            }
        };
        tracing::info!(ngc_path, "fetching pretrained weights");
        let (file, config) = (scratch.join("received"), &self.engine.config);
        let download = Download {
            file: &file,
            max_bytes: config.limits.max_upload_bytes,
            retries: config.transfer_retries,
            meter: &Meter::default(),
        };
        download
            .fetch(&|headers| async move { send(self.request_for(ngc_path).await?.headers(headers)).await }.boxed())
            .await?;
        let placed = self.engine.blocking(move |engine| {
            let placed = remove_tree(&scratch.join("staging"))
                .map_err(Error::from)
                .and_then(|()| engine.place_weights(&file, "download.zip", &dir));
            remove_tree(&scratch)?;
            drop(lock);
            placed
        });
        Ok(placed.await?)
    }

    async fn request_for(&self, ngc_path: &str) -> remote::Result<RequestBuilder> {
        let client = Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build()?;
        let own_url = self.engine.config.ngc_url.as_deref().map(|url| url.trim_end_matches('/'));
        let base = own_url.unwrap_or(NGC_URL);
        let (path, version) = ngc_path.split_once(':').ok_or_else(|| Fault::new("the path has no version"))?;
        let Some(key) = &self.engine.config.ngc_key else {
            return Ok(client.get(format!("{base}/v2/models/{path}/versions/{version}/zip")));
        };
        // A personal key is its own token. A mirror's key is never sent to NVIDIA.
        let token_url = own_url.map_or(NGC_TOKEN_URL.to_owned(), |url| format!("{url}/token?service=ngc"));
        let token = match key.expose() {
            key if key.starts_with("nvapi-") => key.to_owned(),
            key => {
                trade(client.get(token_url), key).await.map_err(|fault| fault.context("`ngc_key` was not accepted"))?
            }
        };
        let (owner, model) = path.rsplit_once('/').ok_or_else(|| Fault::new("the path has no organisation"))?;
        let owner = owner.replace('/', "/team/");
        Ok(client.get(format!("{base}/v2/org/{owner}/models/{model}/versions/{version}/zip")).bearer_auth(token))
    }
}

enum Claim {
    AlreadyFetched,
    /// With the folder to download into.
    Ours(FileLock, PathBuf),
    Busy,
}

/// Blocks.
fn claim(engine: &Engine, dir: &Path) -> io::Result<Claim> {
    if holds_files(dir) {
        return Ok(Claim::AlreadyFetched);
    }
    let scratch = engine.weights_scratch()?.join(dir.file_name().unwrap_or_default());
    Ok(match FileLock::try_take(&scratch.with_added_extension("lock"))? {
        None => Claim::Busy,
        Some(_) if holds_files(dir) => Claim::AlreadyFetched,
        Some(lock) => fs::create_dir_all(&scratch).map(|()| Claim::Ours(lock, scratch))?,
    })
}

async fn trade(request: RequestBuilder, key: &str) -> remote::Result<String> {
    #[derive(Deserialize)]
    struct Reply {
        token: String,
    }
    let reply = send(request.header("Authorization", format!("ApiKey {key}"))).await?.bytes().await?;
    let reply: Reply = serde_json::from_slice(&reply).map_err(|_| Fault::new("the answer holds no token"))?;
    Ok(reply.token)
}

/// Errors name the host alone: a redirect leads to a signed URL, and users read them.
async fn send(request: RequestBuilder) -> remote::Result<Response> {
    let response = request.send().await.map_err(|error| {
        let host = error.url().and_then(|url| url.host_str()).unwrap_or("`ngc_url`").to_owned();
        Fault::from(error).context(format!("cannot reach {host}"))
    })?;
    let status = response.status();
    // The download starts afresh when its range is refused.
    if status.is_success() || status == StatusCode::RANGE_NOT_SATISFIABLE {
        return Ok(response);
    }
    let message = format!("{} answered {status}", response.url().host_str().unwrap_or_default());
    Err(Fault { message, ..Fault::answered(status, "") })
}

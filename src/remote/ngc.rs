//! Downloads a model's files from NGC, or a site's mirror of it, as NVIDIA's own `ngcsdk` does.

use std::{collections::BTreeMap, path::Path, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use reqwest::{Client, RequestBuilder, Response, StatusCode, header::HeaderMap};
use serde::{Deserialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use url::Url;

use super::{Download, Fault, FaultKind, Meter, Result, download::too_large, pause_before_retry};
use crate::{
    domain::secret::Secret,
    sys::{files::if_present, names::check_relative_name},
};

const NGC_URL: &str = "https://api.ngc.nvidia.com";
const NGC_TOKEN_URL: &str = "https://authn.nvidia.com/token?service=ngc";
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_FILES: usize = 10_000;

pub struct Ngc<'a> {
    /// `None` is NVIDIA's own.
    pub url: Option<&'a str>,
    pub key: Option<&'a Secret>,
    pub max_bytes: u64,
    pub retries: u32,
}

/// Each file's path in the model, and its signed address.
type Listing = BTreeMap<String, Url>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    filepath: Vec<String>,
    urls: Vec<String>,
    pagination_info: Option<Pagination>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pagination {
    total_results: Option<usize>,
}

impl Ngc<'_> {
    /// Fills `files` with the model `org[/team]/name:version`. A file appears there whole, and one that is under way
    /// lies in `parts`, so that a later call goes on where this one stopped.
    pub async fn fetch(&self, model: &str, files: &Path, parts: &Path) -> Result<()> {
        let client = Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build()?;
        let listing = Mutex::new(self.list_with_retries(&client, model).await?);
        let names: Vec<String> = listing.lock().keys().cloned().collect();
        let mut left = self.max_bytes;
        for name in &names {
            let file = files.join(name);
            if if_present(tokio::fs::metadata(&file).await)?.is_none() {
                let part = parts.join(hex::encode(Sha256::digest(name)));
                let download =
                    Download { file: &part, max_bytes: left, retries: self.retries, meter: &Meter::default() };
                let get = |headers| self.get_file(&client, model, &listing, name, headers).boxed();
                download.fetch(&get).await.map_err(|fault| fault.context(name))?;
                tokio::fs::File::open(&part).await?.sync_all().await?;
                tokio::fs::create_dir_all(file.parent().unwrap_or(files)).await?;
                tokio::fs::rename(part, &file).await?;
            }
            left = left.checked_sub(tokio::fs::metadata(file).await?.len()).ok_or_else(|| too_large(self.max_bytes))?;
        }
        Ok(())
    }

    /// The key is not sent here: the address is signed, and is another host's.
    async fn get_file(
        &self,
        client: &Client,
        model: &str,
        listing: &Mutex<Listing>,
        name: &str,
        headers: HeaderMap,
    ) -> Result<Response> {
        let request = || {
            let url = listing.lock().get(name).cloned().ok_or_else(|| Fault::new("it is no longer listed"));
            url.map(|url| client.get(url).headers(headers.clone()))
        };
        match send(request()?).await {
            // A signature does not outlast a slow download.
            Err(fault) if fault.kind == FaultKind::Denied => {
                let renewed = self.list(client, model).await?;
                *listing.lock() = renewed;
                send(request()?).await
            }
            answer => answer,
        }
    }

    async fn list_with_retries(&self, client: &Client, model: &str) -> Result<Listing> {
        let mut retried = 0;
        loop {
            match self.list(client, model).await {
                Err(fault) if fault.kind == FaultKind::Passing => {
                    pause_before_retry(fault, retried, self.retries).await?
                }
                listed => return listed,
            }
            retried += 1;
        }
    }

    async fn list(&self, client: &Client, model: &str) -> Result<Listing> {
        let (url, token) = (self.listing_url(model)?, self.token(client).await?);
        let mut listing = Listing::new();
        for number in 0.. {
            let mut request = client.get(url.clone());
            if number > 0 {
                request = request.query(&[("page-number", number)]);
            }
            if let Some(token) = &token {
                request = request.bearer_auth(token);
            }
            let page: Page = read(request, "a list of files").await.map_err(|fault| match fault.kind {
                FaultKind::Missing => fault.context(format!("no list of files is at {}", url.path())),
                _ => fault,
            })?;
            let (before, total) =
                (listing.len(), page.pagination_info.and_then(|pages| pages.total_results).unwrap_or(0));
            if page.filepath.len() != page.urls.len() {
                return Err(Fault::new("its `filepath` and `urls` differ in length"));
            }
            for (name, address) in page.filepath.into_iter().zip(page.urls) {
                check_relative_name(&name).map_err(Fault::new)?;
                let address = url.join(&address).map_err(|why| Fault::new(format!("{name} has no URL: {why}")))?;
                listing.insert(name, address);
            }
            match listing.len() {
                0 => return Err(Fault::new("it has no files")),
                count if count.max(total) > MAX_FILES => {
                    return Err(Fault::new(format!("it has more than {MAX_FILES} files")));
                }
                count if count >= total => break,
                count if count == before => {
                    return Err(Fault::new(format!("only {count} of its {total} files are listed")));
                }
                _ => {}
            }
        }
        Ok(listing)
    }

    fn own_url(&self) -> Option<&str> {
        self.url.map(|url| url.trim_end_matches('/'))
    }

    fn listing_url(&self, model: &str) -> Result<Url> {
        let parts = model.split_once(':').and_then(|(path, version)| Some((path.rsplit_once('/')?, version)));
        let ((owner, name), version) = parts.ok_or_else(|| Fault::new("the path is not `org/name:version`"))?;
        let (base, owner) = (self.own_url().unwrap_or(NGC_URL), owner.replace('/', "/team/"));
        let url = match self.key {
            None => format!("{base}/v2/models/org/{owner}/{name}/{version}/files"),
            Some(_) => format!("{base}/v2/org/{owner}/models/{name}/{version}/files"),
        };
        Url::parse(&url).map_err(|why| Fault::new(format!("`ngc_url`: {why}")))
    }

    /// A personal key is its own token. A mirror's key is never sent to NVIDIA.
    async fn token(&self, client: &Client) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Reply {
            token: String,
        }
        let key = self.key.map(Secret::expose);
        let Some(legacy) = key.filter(|key| !key.starts_with("nvapi-")) else { return Ok(key.map(str::to_owned)) };
        let url = self.own_url().map_or(NGC_TOKEN_URL.to_owned(), |url| format!("{url}/token?service=ngc"));
        let reply = read::<Reply>(client.get(url).header("Authorization", format!("ApiKey {legacy}")), "a token").await;
        Ok(Some(reply.map_err(|fault| fault.context("`ngc_key` was not accepted"))?.token))
    }
}

async fn read<T: DeserializeOwned>(request: RequestBuilder, what: &str) -> Result<T> {
    let body = send(request).await?.bytes().await?;
    serde_json::from_slice(&body).map_err(|_| Fault::new(format!("the answer is not {what}")))
}

/// Errors name the host alone: a file's URL is signed, and users read them.
async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(|error| {
        let host = error.url().and_then(|url| url.host_str()).unwrap_or("`ngc_url`").to_owned();
        Fault::from(error).context(format!("cannot reach {host}"))
    })?;
    let (status, host) = (response.status(), response.url().host_str().unwrap_or_default());
    let advice = match status {
        // The download starts afresh when its range is refused.
        _ if status.is_success() || status == StatusCode::RANGE_NOT_SATISFIABLE => return Ok(response),
        StatusCode::PRECONDITION_FAILED => {
            ": the model's terms have not been accepted. Accept them on its page in NGC's catalogue, and give the \
             server that account's key as `ngc_key`"
        }
        _ => "",
    };
    Err(Fault { message: format!("{host} answered {status}{advice}"), ..Fault::answered(status, "") })
}

//! Finding the server, asking it, and asking again while it is away.

use std::{
    cell::Cell,
    env, fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{Method, RequestBuilder, Response, StatusCode, header, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::{Host, Url};

use super::output::{printable, remark};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// For everything but logs, downloads and unpacking, which take as long as they take.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server
    #[arg(long, global = true, env = "TAOD_URL", default_value = "http://127.0.0.1:8470")]
    url: String,
    /// Your key [default: admin.key of a server on this machine]
    #[arg(long, global = true, env = "TAOD_KEY", hide_env_values = true)]
    key: Option<String>,
    /// How long to keep trying once a server that has answered goes away
    #[arg(long, global = true, env = "TAOD_RETRY_SECONDS", default_value_t = 600, value_name = "SECONDS")]
    retry_seconds: u64,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

/// The arguments of a command that shows something unless it is given a subcommand.
#[derive(clap::Args)]
pub struct Group<C: clap::Subcommand> {
    #[command(subcommand)]
    pub command: Option<C>,
    #[command(flatten)]
    pub connection: Connection,
}

pub struct Client {
    pub json: bool,
    http: reqwest::Client,
    root: Url,
    key: header::HeaderValue,
    patience: Duration,
    has_answered: Cell<bool>,
    last_progress: Cell<Instant>,
}

/// A fault that may pass: the connection broke, or the server said to come back.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Interrupted(pub String);

/// The server's word that it has no such thing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Missing(String);

impl From<reqwest::Error> for Interrupted {
    fn from(error: reqwest::Error) -> Self {
        Self(anyhow!(error).root_cause().to_string())
    }
}

impl Connection {
    pub fn open(&self) -> Result<Client> {
        let text = if self.url.contains("://") { self.url.clone() } else { format!("http://{}", self.url) };
        let root = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let root = root.with_context(|| format!("TAOD_URL is {:?}; it should be like http://host:8470", self.url))?;
        let is_local = match root.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let key = self.key.clone().filter(|key| !key.is_empty()).or_else(|| is_local.then(saved_admin_key).flatten());
        let key = key.context(
            "no key: set TAOD_KEY, or start a server in this folder with `taod serve`. A new server saves its admin's \
             key as taod-data/admin.key, where this command finds it",
        )?;
        let mut key = header::HeaderValue::try_from(format!("Bearer {}", key.trim()))
            .context("TAOD_KEY holds characters that no key has; copy it again")?;
        key.set_sensitive(true);

        let mut http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).redirect(redirect::Policy::none());
        if is_local {
            http = http.no_proxy();
        }
        if root.scheme() == "http" {
            // Otherwise a host with no certificate store could not even speak plain HTTP.
            http = http.tls_certs_only([]);
        }
        Ok(Client {
            json: self.json,
            http: http.build()?,
            root,
            key,
            patience: Duration::from_secs(self.retry_seconds),
            has_answered: Cell::new(false),
            last_progress: Cell::new(Instant::now()),
        })
    }
}

fn saved_admin_key() -> Option<String> {
    let folder = env::var_os("TAOD_STATE_DIR").or_else(|| env::var_os("TAOD_DATA_DIR"));
    fs::read_to_string(PathBuf::from(folder.unwrap_or("taod-data".into())).join("admin.key")).ok()
}

impl Client {
    /// `path` is below `/taod/v1`. Each of its segments is escaped.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.root.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(["taod", "v1"])
            .extend(path.split('/'));
        self.http.request(method, url).header(header::AUTHORIZATION, &self.key)
    }

    pub fn dashboard_page(&self, page: &str) -> String {
        format!("{}/#/{page}", self.root.as_str().trim_end_matches('/'))
    }

    /// Sends once. A refusal becomes an error with the server's own words.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() && !self.has_answered.get() => bail!(
                "cannot reach {}: {}. Start a server with `taod serve`, or set TAOD_URL to yours",
                self.root,
                Interrupted::from(error)
            ),
            Err(error) => bail!(Interrupted::from(error)),
        };
        self.has_answered.set(true);
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let reply: Value = response.json().await.unwrap_or_default();
        let message = reply["error"]["message"].as_str().map(printable);
        match (status, message) {
            (StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT, message) => {
                bail!(Interrupted(message.unwrap_or_else(|| status.to_string())))
            }
            (StatusCode::UNAUTHORIZED, Some(message)) => bail!("{message}; check TAOD_KEY"),
            (StatusCode::NOT_FOUND, Some(message)) => bail!(Missing(message)),
            (_, Some(message)) => bail!(message),
            (_, None) => bail!("{} answered {status}, and not as taod would; check TAOD_URL", self.root),
        }
    }

    /// Sends once, and reads the reply.
    pub async fn call(&self, request: RequestBuilder) -> Result<Value> {
        let body = self.send(request).await?.bytes().await.map_err(Interrupted::from)?;
        serde_json::from_slice(&body)
            .with_context(|| format!("{} did not answer as taod would; check TAOD_URL", self.root))
    }

    /// For a request that is safe to repeat.
    pub async fn call_until_answered(&self, request: impl Fn() -> RequestBuilder) -> Result<Value> {
        self.persist(async || self.call(request().timeout(REPLY_TIMEOUT)).await).await
    }

    pub async fn get(&self, path: &str, query: &[(&str, String)]) -> Result<Value> {
        self.call_until_answered(|| self.request(Method::GET, path).query(query)).await
    }

    /// Sent once, since doing it twice may not be the same as doing it once.
    pub async fn change(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        self.call(self.request(method, path).json(body).timeout(REPLY_TIMEOUT)).await
    }

    /// Runs `attempt` again after each [`Interrupted`], until it has made no progress for too long.
    pub async fn persist<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let mut outage: Option<(Instant, Duration)> = None;
        loop {
            let error = match attempt().await {
                Err(error) if error.is::<Interrupted>() => error,
                outcome => return outcome,
            };
            if !self.has_answered.get() {
                bail!("{} gave no answer: {error}. Check TAOD_URL, and whether it should begin with https", self.root);
            }
            let (since, pause) = outage.filter(|(since, _)| self.last_progress.get() < *since).unwrap_or_else(|| {
                remark(&format!("interrupted ({error}); trying again"));
                (Instant::now(), FIRST_PAUSE)
            });
            if since.elapsed() >= self.patience {
                bail!("gave up after {} seconds: {error}. Try again once the server is back", self.patience.as_secs());
            }
            tokio::time::sleep(pause).await;
            outage = Some((since, LONGEST_PAUSE.min(pause * 2)));
        }
    }

    /// Tells [`Self::persist`] that the outage is over.
    pub fn note_progress(&self) {
        self.last_progress.set(Instant::now());
    }
}

pub fn read<T: DeserializeOwned>(reply: &Value) -> Result<T> {
    T::deserialize(reply).context("the server's reply is not what this taod expects; use one of the server's version")
}

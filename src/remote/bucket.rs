//! One bucket of S3 or container of Azure, with one user's credentials.
//!
//! `object_store` is always given credentials and a client that reaches the one endpoint, so it can never fall back
//! on the host's own identity.

use std::fs::File;

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream::FuturesUnordered};
use object_store::{
    BackoffConfig, ClientOptions, GetOptions, GetRange, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    RetryConfig,
    aws::AmazonS3Builder,
    azure::MicrosoftAzureBuilder,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
    },
    path::Path,
};
use reqwest::Method;
use tokio::io::{AsyncRead, AsyncReadExt};
use url::{Origin, Url};

use super::{
    AllowHosts, FIRST_PAUSE, Fault, FaultKind, LONGEST_PAUSE, Meter, Result,
    download::{Body, Download, too_large},
};
use crate::domain::workspace::{Credentials, Provider};

const DEFAULT_REGION: &str = "us-east-1";
const PART_BYTES: u64 = 8 << 20;
/// S3's limit.
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 3;
/// These two are held in memory, and the server that sends them is a user's choice.
const MAX_REPLY_BYTES: usize = 32 << 20;
const MAX_LISTING_BYTES: usize = 1 << 30;

pub struct BucketSettings<'a> {
    pub provider: Provider,
    pub name: &'a str,
    pub region: Option<&'a str>,
    pub endpoint: Option<&'a str>,
    pub credentials: &'a Credentials,
}

pub struct BucketClient {
    store: Box<dyn ObjectStore>,
    retries: u32,
}

#[derive(Clone, Debug)]
pub struct Object {
    pub key: String,
    pub size: u64,
    pub tag: Option<String>,
}

impl From<ObjectMeta> for Object {
    fn from(meta: ObjectMeta) -> Self {
        Self { key: meta.location.into(), size: meta.size, tag: meta.e_tag }
    }
}

/// By the time that `object_store` gives up, it has retried.
impl From<object_store::Error> for Fault {
    fn from(error: object_store::Error) -> Self {
        let fault = Self::within(&error);
        if fault.kind == FaultKind::Passing { Self::new(fault.message) } else { fault }
    }
}

impl BucketSettings<'_> {
    /// Each of these becomes part of a URL or a header.
    fn check(&self) -> Result<()> {
        let plain = |what: &str, text: &str, also: &str| {
            let fits = |c: char| c.is_ascii_alphanumeric() || also.contains(c);
            if text.len() <= 255 && text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(fits) {
                return Ok(());
            }
            let also = if also.is_empty() { String::new() } else { format!(", and after the first any of `{also}`") };
            Err(Fault::new(format!("the {what} must be letters and digits{also}")))
        };
        plain("bucket's name", self.name, "-._")?;
        let Credentials { key_id, secret } = self.credentials;
        if secret.expose().is_empty() {
            return Err(Fault::new("the secret key is empty"));
        }
        match self.provider {
            Provider::Azure => plain("account name", key_id.expose(), ""),
            Provider::S3 if key_id.expose().is_empty() || !key_id.expose().chars().all(|c| c.is_ascii_graphic()) => {
                Err(Fault::new("the access key is empty, or holds a space or a character that is not ASCII"))
            }
            Provider::S3 => plain("region", self.region.unwrap_or(DEFAULT_REGION), "-_"),
        }
    }

    fn endpoint(&self) -> Result<Url> {
        let text = self.endpoint.map(str::to_owned).unwrap_or_else(|| match self.provider {
            Provider::S3 => format!("https://s3.{}.amazonaws.com", self.region.unwrap_or(DEFAULT_REGION)),
            Provider::Azure => format!("https://{}.blob.core.windows.net", self.credentials.key_id.expose()),
        });
        let is_bare = |url: &Url| {
            !url.authority().contains('@')
                && url.query().or(url.fragment()).is_none()
                && url.as_str().parse::<hyper::http::Uri>().is_ok()
        };
        Url::parse(&text).ok().filter(is_bare).ok_or_else(|| {
            Fault::new("the endpoint must be a URL such as https://minio.example.org:9000, with no user or query")
        })
    }
}

impl BucketClient {
    /// Sends nothing.
    pub fn new(settings: &BucketSettings, allowed: &AllowHosts, retries: u32) -> Result<Self> {
        settings.check()?;
        let url = settings.endpoint()?;
        let endpoint = Endpoint { client: allowed.client(&url)?, origin: url.origin() };
        let retry = RetryConfig {
            backoff: BackoffConfig { init_backoff: FIRST_PAUSE, max_backoff: LONGEST_PAUSE, base: 3.0 },
            max_retries: retries as usize,
            retry_timeout: std::time::Duration::MAX,
        };
        let (key_id, secret) = (settings.credentials.key_id.expose(), settings.credentials.secret.expose());
        let store: Box<dyn ObjectStore> = match settings.provider {
            Provider::S3 => Box::new(
                AmazonS3Builder::new()
                    .with_endpoint(url)
                    .with_bucket_name(settings.name)
                    .with_region(settings.region.unwrap_or(DEFAULT_REGION))
                    .with_access_key_id(key_id)
                    .with_secret_access_key(secret)
                    // Not every compatible server has it.
                    .with_disable_bulk_delete(true)
                    .with_http_connector(endpoint)
                    .with_retry(retry)
                    .build()?,
            ),
            Provider::Azure => Box::new(
                MicrosoftAzureBuilder::new()
                    .with_endpoint(url.into())
                    .with_container_name(settings.name)
                    .with_account(key_id)
                    .with_access_key(secret)
                    .with_http_connector(endpoint)
                    .with_retry(retry)
                    .build()
                    .map_err(|_| Fault::new("the access key is not base64, as Azure's are"))?,
            ),
        };
        Ok(Self { store, retries })
    }

    /// Fails unless the bucket can be listed. Tells whether `folder` can be written too, by trying.
    pub async fn probe(&self, folder: &str) -> Result<bool> {
        self.store.list(Some(&key(folder)?)).next().await.transpose()?;
        let probe = key(&format!("{folder}/.taod-check"))?;
        match self.store.put(&probe, "taod".into()).await.map_err(Fault::from) {
            Err(fault) if fault.kind == FaultKind::Denied => return Ok(false),
            written => written?,
        };
        // Credentials that may write but not delete will do.
        let _ = self.store.delete(&probe).await;
        Ok(true)
    }

    /// Everything below a folder, from every page, sorted by key.
    pub async fn list(&self, folder: &str, max_objects: u64) -> Result<Vec<Object>> {
        let mut listing = self.store.list(Some(&key(folder)?));
        let (mut objects, mut held) = (Vec::<Object>::new(), 0);
        while let Some(meta) = listing.try_next().await? {
            if objects.len() as u64 == max_objects {
                return Err(Fault::new(format!(
                    "it holds more than {max_objects} objects; an admin can raise `limits.max_archive_entries`"
                )));
            }
            held += size_of::<Object>() + meta.location.as_ref().len() + meta.e_tag.as_ref().map_or(0, String::len);
            if held > MAX_LISTING_BYTES {
                return Err(Fault::new("it holds too many objects to list; pack them into archives"));
            }
            objects.push(meta.into());
        }
        objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(objects)
    }

    pub async fn find(&self, name: &str) -> Result<Option<Object>> {
        match self.store.head(&key(name)?).await.map_err(Fault::from) {
            Err(fault) if fault.kind == FaultKind::Missing => Ok(None),
            found => Ok(Some(found?.into())),
        }
    }

    /// Whatever `file` holds already must be the start of this version of the object.
    pub async fn download(&self, object: &Object, file: &std::path::Path, meter: &Meter) -> Result<()> {
        let download = Download { file, max_bytes: object.size, retries: self.retries, meter };
        download.run(&|offset| self.open(object, offset).boxed()).await
    }

    async fn open(&self, object: &Object, offset: u64) -> Result<Body> {
        let start = if object.tag.is_some() && offset <= object.size { offset } else { 0 };
        if start == object.size {
            return Ok(Body { start, chunks: futures_util::stream::empty().boxed() });
        }
        let range = (start > 0).then_some(GetRange::Offset(start));
        let got = self.store.get_opts(&key(&object.key)?, GetOptions { range, ..GetOptions::default() }).await?;
        // Azure quotes a tag in a header, but not in a listing.
        let bare = |tag: &Option<String>| tag.as_ref().map(|tag| tag.trim_matches('"').to_owned());
        if got.meta.size != object.size || bare(&got.meta.e_tag).zip(bare(&object.tag)).is_some_and(|(a, b)| a != b) {
            return Err(Fault::new("it changed while the dataset was being pulled; pull it again"));
        }
        Ok(Body { start, chunks: got.into_stream().map_err(|error| Fault::within(&error)).boxed() })
    }

    /// Sends the first `size` bytes.
    pub async fn upload(&self, name: &str, file: File, size: u64, meter: &Meter) -> Result<()> {
        // A name with a control character is sent percent-encoded.
        let key = Path::parse(name).unwrap_or_else(|_| name.into());
        let mut file = tokio::fs::File::from_std(file).take(size);
        if size <= PART_BYTES {
            self.store.put(&key, read_part(&mut file, size).await?.into()).await?;
            meter.update(|progress| progress.bytes += size);
            return Ok(());
        }
        let mut upload = self.store.put_multipart(&key).await?;
        let sent = send_parts(&mut *upload, &mut file, PART_BYTES.max(size.div_ceil(MAX_PARTS)), meter).await;
        if sent.is_err() {
            // Only a courtesy: parts that are left cost money.
            let _ = upload.abort().await;
        }
        sent
    }

    pub fn check_size(objects: &[Object], max_bytes: u64) -> Result<u64> {
        let size = objects.iter().fold(0u64, |size, object| size.saturating_add(object.size));
        if size > max_bytes { Err(too_large(max_bytes)) } else { Ok(size) }
    }
}

async fn send_parts(
    upload: &mut dyn MultipartUpload,
    file: &mut (impl AsyncRead + Unpin),
    part_bytes: u64,
    meter: &Meter,
) -> Result<()> {
    let mut sending = FuturesUnordered::new();
    loop {
        let part = read_part(file, part_bytes).await?;
        let size = part.len() as u64;
        if size > 0 {
            sending.push(upload.put_part(part.into()).map(move |sent| sent.map(|()| size)));
        }
        if size == 0 || sending.len() == PARTS_AT_ONCE {
            let Some(sent) = sending.try_next().await? else { break };
            meter.update(|progress| progress.bytes += sent);
        }
    }
    upload.complete().await?;
    Ok(())
}

async fn read_part(file: &mut (impl AsyncRead + Unpin), size: u64) -> Result<Vec<u8>> {
    let mut part = Vec::with_capacity(size as usize);
    file.take(size).read_to_end(&mut part).await?;
    Ok(part)
}

fn key(name: &str) -> Result<Path> {
    Path::parse(name)
        .map_err(|_| Fault::new(format!("{name:?} has a control character, or an empty, `.` or `..` part")))
}

/// The HTTP client under `object_store`. It turns each refusal into a [`Fault`], since the library's own errors
/// keep their status to themselves.
#[derive(Clone, Debug)]
struct Endpoint {
    client: reqwest::Client,
    origin: Origin,
}

impl HttpConnector for Endpoint {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Endpoint {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        self.send(request).await.map_err(|fault| {
            let retried = fault.kind == FaultKind::Passing;
            HttpError::new(if retried { HttpErrorKind::Request } else { HttpErrorKind::Unknown }, fault)
        })
    }
}

impl Endpoint {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse> {
        if !Url::parse(&request.uri().to_string()).is_ok_and(|url| url.origin() == self.origin) {
            return Err(Fault::new("a request would have left the workspace's endpoint"));
        }
        let is_download = request.method() == Method::GET && request.uri().query().is_none();
        let response = self.client.call(request).await.map_err(|error| Fault::within(&error))?;
        let status = response.status();
        if status.is_success() && is_download {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = read_reply(body).await;
        if status.is_success() {
            return Ok(HttpResponse::from_parts(head, body?.into()));
        }
        let body = String::from_utf8_lossy(body.as_deref().unwrap_or_default());
        let detail = match (element(&body, "Code"), element(&body, "Message")) {
            _ if status.is_redirection() => "; check the region and the endpoint".to_owned(),
            (Some(code), Some(message)) => format!(" ({code}: {message})"),
            _ => String::new(),
        };
        Err(Fault::answered(status, &detail))
    }
}

async fn read_reply(body: HttpResponseBody) -> Result<Vec<u8>> {
    let (mut chunks, mut reply) = (body.bytes_stream(), Vec::new());
    while let Some(chunk) = chunks.try_next().await.map_err(|error| Fault::within(&error))? {
        reply.extend_from_slice(&chunk);
        if reply.len() > MAX_REPLY_BYTES {
            return Err(Fault::new("the server's reply is far too long for an object store's"));
        }
    }
    Ok(reply)
}

/// The first line of an element of an XML error. The other elements may quote the access key.
fn element(xml: &str, name: &str) -> Option<String> {
    let text = xml.split_once(&format!("<{name}>"))?.1;
    Some(text.chars().take_while(|c| *c != '<' && !c.is_control()).take(300).collect())
}

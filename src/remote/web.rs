//! Downloads from an HTTP or HTTPS URL.

use futures_util::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture};
use reqwest::{
    Response, StatusCode,
    header::{CONTENT_RANGE, ETAG, HeaderMap, HeaderName, HeaderValue, IF_RANGE, LAST_MODIFIED, LOCATION, RANGE},
};
use url::Url;

use super::{
    AllowHosts, Fault, Result,
    download::{Body, Download, too_large},
};
use crate::sys::files::if_present;

const MAX_REDIRECTS: usize = 10;

/// Sends the same request each time, with these headers added.
pub type Get<'a> = dyn Fn(HeaderMap) -> BoxFuture<'a, Result<Response>> + Sync + 'a;

impl<'a> Download<'a> {
    /// From a URL that a user gave.
    pub async fn fetch_url(&self, allowed: &'a AllowHosts, url: &'a Url) -> Result<()> {
        self.fetch(&|headers| get(allowed, url, headers).boxed()).await
    }

    /// Keeps a note beside the file of which version it holds, so that only the rest of that version is added to it.
    pub async fn fetch(&self, get: &Get<'a>) -> Result<()> {
        let download = Download { ..*self };
        download.run(&|offset| open(get, self, offset).boxed()).await
    }
}

async fn open(get: &Get<'_>, download: &Download<'_>, offset: u64) -> Result<Body> {
    let note = download.file.with_extension("version");
    let held = if_present(tokio::fs::read(&note).await)?.filter(|version| offset > 0 && !version.is_empty());
    let mut rest = HeaderMap::new();
    if let Some(version) = held.and_then(|version| HeaderValue::from_bytes(&version).ok()) {
        rest.insert(IF_RANGE, version);
        rest.insert(RANGE, format!("bytes={offset}-").parse().expect("digits are fit for a header"));
    }
    let mut response = get(rest.clone()).await?;
    // Some servers ignore `If-Range`.
    let continues = response.status() == StatusCode::PARTIAL_CONTENT
        && header(&response, CONTENT_RANGE).is_some_and(|range| range.starts_with(&format!("bytes {offset}-")))
        && rest.get(IF_RANGE).is_some_and(|held| held == version(&response));
    if !continues && matches!(response.status(), StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) {
        response = get(HeaderMap::new()).await?;
    }
    if !continues {
        if response.status() != StatusCode::OK {
            return Err(Fault::answered(response.status(), ""));
        }
        if_present(tokio::fs::remove_file(download.file).await)?;
        tokio::fs::write(note, version(&response)).await?;
    }
    let start = if continues { offset } else { 0 };
    let total = response.content_length().map(|length| length.saturating_add(start));
    if total.is_some_and(|total| total > download.max_bytes) {
        return Err(too_large(download.max_bytes));
    }
    download.meter.update(|progress| progress.total_bytes = total);
    Ok(Body { start, chunks: response.bytes_stream().err_into().boxed() })
}

/// Follows redirects, each through the address check.
async fn get(allowed: &AllowHosts, url: &Url, headers: HeaderMap) -> Result<Response> {
    let mut url = url.clone();
    for redirects in 0..=MAX_REDIRECTS {
        let sent = async { Ok(allowed.client(&url)?.get(url.clone()).headers(headers.clone()).send().await?) };
        let response =
            sent.await.map_err(|fault: Fault| if redirects > 0 { fault.context("after a redirect") } else { fault })?;
        match header(&response, LOCATION).filter(|_| response.status().is_redirection()) {
            Some(next) => url = url.join(next).map_err(|why| Fault::new(format!("it redirects to no URL: {why}")))?,
            None => return Ok(response),
        }
    }
    Err(Fault::new(format!("it redirects more than {MAX_REDIRECTS} times")))
}

/// Empty if the server does not say. A weak tag does not promise the same bytes.
fn version(response: &Response) -> &str {
    header(response, ETAG).filter(|tag| !tag.starts_with("W/")).or(header(response, LAST_MODIFIED)).unwrap_or_default()
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

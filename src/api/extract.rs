//! Extractors whose refusals are the service's own errors, and name the field at fault.

use std::{
    cell::RefCell,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use axum::{
    body::Body,
    extract::{self, ConnectInfo, FromRequest, FromRequestParts, Request},
    http::{Extensions, HeaderMap, header, request::Parts},
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::cookie;
use crate::{
    service::{Access, Error, Result, Service},
    sys::{cpu, text},
};

const MAX_JSON_BYTES: usize = 16 << 20;
/// Well under what the parser allows, so that whatever is stored can be read again with its wrapping.
const MAX_JSON_DEPTH: usize = 64;
const MAX_JSON_VALUES: usize = 100_000;
/// Once it is parsed, however short its text.
const BYTES_PER_VALUE: usize = 64;
/// Bodies up to this size are not counted against the budget, so that large ones cannot hold them up.
const SMALL_JSON_BYTES: usize = 64 << 10;
/// Bytes for all the large bodies that are being read or answered.
static JSON_BUDGET: Semaphore = Semaphore::const_new(128 << 20);
const JSON_PATIENCE: Duration = Duration::from_secs(60);

tokio::task_local! {
    /// What the request in hand has taken from the budget.
    static TAKEN: RefCell<Vec<SemaphorePermit<'static>>>;
}

/// Counts a request's body against the budget until it is answered, since the handler holds what was parsed from it.
pub fn within_budget<F: Future>(request: F) -> impl Future<Output = F::Output> {
    TAKEN.scope(RefCell::default(), request)
}

fn take_from_budget(bytes: usize) -> Result<()> {
    let busy = |_| Error::OverLimit("the server is busy with too many large bodies; try again".to_owned());
    let permit = JSON_BUDGET.try_acquire_many(bytes as u32).map_err(busy)?;
    TAKEN.with(|taken| taken.borrow_mut().push(permit));
    Ok(())
}

/// The secret in `Authorization: Bearer …`.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}

pub fn no_key() -> Error {
    Error::Unauthorized("send your key in the header `Authorization: Bearer KEY`".to_owned())
}

/// The address that a request came from.
pub fn peer(extensions: &Extensions) -> IpAddr {
    extensions.get::<ConnectInfo<SocketAddr>>().map_or(Ipv4Addr::UNSPECIFIED.into(), |peer| peer.ip())
}

impl FromRequestParts<Arc<Service>> for Access {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Service>) -> Result<Self> {
        if let Some(secret) = bearer(&parts.headers) {
            return service.authenticate(secret, peer(&parts.extensions)).await;
        }
        let token = cookie::token(&parts.headers).ok_or_else(no_key)?;
        cookie::require_own_page(&parts.method, &parts.headers)?;
        service.authenticate(token, peer(&parts.extensions)).await
    }
}

pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|why| Error::Invalid(why.body_text()))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|why| Error::Invalid(why.body_text()))
    }
}

/// JSON, whatever `Content-Type` says: NVIDIA's clients send none, and `curl -d` sends a form's. No body is `{}`.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse_json(&read_text(request.into_body()).await?).map(Self)
    }
}

pub fn chunks(body: Body) -> BoxStream<'static, Result<Bytes>> {
    body.into_data_stream()
        .map_err(|why| Error::Invalid(format!("the request was cut off ({why}); send it again")))
        .boxed()
}

pub async fn read_text(body: Body) -> Result<String> {
    let too_large = || format!("the body is over {} MiB; upload large files as a dataset", MAX_JSON_BYTES >> 20);
    read_up_to(body, MAX_JSON_BYTES, too_large).await
}

/// For a caller who has shown no key yet, and so may not use up the budget.
pub async fn read_login(body: Body) -> Result<String> {
    let too_large = || format!("a login's body is over {} KiB; send only the key", SMALL_JSON_BYTES >> 10);
    read_up_to(body, SMALL_JSON_BYTES, too_large).await
}

async fn read_up_to(body: Body, most: usize, too_large: fn() -> String) -> Result<String> {
    let read = chunks(body).try_fold(Vec::new(), |mut bytes, chunk| async move {
        if bytes.len() + chunk.len() > most {
            return Err(Error::TooLarge(too_large()));
        }
        bytes.extend_from_slice(&chunk);
        if bytes.len() > SMALL_JSON_BYTES {
            take_from_budget(chunk.len())?;
        }
        Ok(bytes)
    });
    let stalled = |_| Error::Invalid(format!("the body did not arrive within {} seconds", JSON_PATIENCE.as_secs()));
    let bytes = tokio::time::timeout(JSON_PATIENCE, read).await.map_err(stalled)??;
    cpu::aside_if_large(bytes.len(), || text::decode(&bytes)).map_err(|why| Error::Invalid(format!("the body: {why}")))
}

pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    let text = text.trim_start();
    // Serde would also fill a struct from an array, by position.
    if text.starts_with('[') {
        return Err(Error::Invalid("the body must be a JSON object, not an array".to_owned()));
    }
    cpu::aside_if_large(text.len(), || parse_object(text))
}

fn parse_object<T: DeserializeOwned>(text: &str) -> Result<T> {
    let parsed_bytes = count_values(text)? * BYTES_PER_VALUE;
    if parsed_bytes > SMALL_JSON_BYTES {
        take_from_budget(parsed_bytes)?;
    }
    let mut reader = serde_json::Deserializer::from_str(if text.is_empty() { "{}" } else { text });
    let value = serde_path_to_error::deserialize(&mut reader).map_err(refusal)?;
    reader.end().map_err(|why| Error::Invalid(format!("the body is not valid JSON: {why}")))?;
    Ok(value)
}

/// Refuses too many, or too deep a nesting, before anything is built from them.
fn count_values(json: &str) -> Result<usize> {
    let (mut depth, mut values, mut in_string, mut escaped) = (0usize, 0, false, false);
    for byte in json.bytes() {
        match byte {
            _ if std::mem::take(&mut escaped) => {}
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            b',' if !in_string => values += 1,
            _ => {}
        }
        if depth > MAX_JSON_DEPTH {
            return Err(Error::Invalid(format!("the body is nested more than {MAX_JSON_DEPTH} deep")));
        }
        if values > MAX_JSON_VALUES {
            let message = format!("the body holds more than {MAX_JSON_VALUES} values; upload such data as a dataset");
            return Err(Error::TooLarge(message));
        }
    }
    Ok(values)
}

fn refusal(error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    let (path, why) = (error.path().to_string(), error.inner());
    Error::Invalid(match (why.is_data(), path.as_str()) {
        (false, _) => format!("the body is not valid JSON: {why}"),
        (true, ".") => why.to_string(),
        (true, _) => format!("`{path}`: {why}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_large_body_counts_against_the_budget_until_its_request_is_answered() {
        let (whole, text) = (JSON_BUDGET.available_permits(), format!("{{\"a\": [{}0]}}", "0,".repeat(50_000)));
        within_budget(async {
            parse_json::<serde_json::Value>(&read_text(text.clone().into()).await.unwrap()).unwrap();
            assert!(whole - JSON_BUDGET.available_permits() > text.len() + 50_000 * BYTES_PER_VALUE);
        })
        .await;
        assert_eq!(JSON_BUDGET.available_permits(), whole);
    }
}

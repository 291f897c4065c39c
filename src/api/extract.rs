//! Extractors whose refusals are the service's own errors, and name the field at fault.

use std::{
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
use tokio::sync::Semaphore;

use super::cookie;
use crate::{
    service::{Access, Error, Result, Service},
    sys::text,
};

const MAX_JSON_BYTES: usize = 16 << 20;
/// Well under what the parser allows, so that whatever is stored can be read again with its wrapping.
const MAX_JSON_DEPTH: usize = 64;
/// Each takes some 50 times more memory than its shortest text.
const MAX_JSON_VALUES: usize = 100_000;
/// Bodies up to this size are not counted against the budget, so that large ones cannot hold them up.
const SMALL_JSON_BYTES: usize = 64 << 10;
/// Bytes for all the large bodies that are being read.
static JSON_BUDGET: Semaphore = Semaphore::const_new(128 << 20);
const JSON_PATIENCE: Duration = Duration::from_secs(60);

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
    let read = chunks(body).try_fold((Vec::new(), Vec::new()), |(mut bytes, mut permits), chunk| async move {
        if bytes.len() + chunk.len() > MAX_JSON_BYTES {
            let mebibytes = MAX_JSON_BYTES >> 20;
            return Err(Error::TooLarge(format!("the body is over {mebibytes} MiB; upload large files as a dataset")));
        }
        bytes.extend_from_slice(&chunk);
        if bytes.len() > SMALL_JSON_BYTES {
            let busy = |_| Error::OverLimit("the server is reading too many large bodies; try again".to_owned());
            permits.push(JSON_BUDGET.try_acquire_many(chunk.len() as u32).map_err(busy)?);
        }
        Ok((bytes, permits))
    });
    let stalled = |_| Error::Invalid(format!("the body did not arrive within {} seconds", JSON_PATIENCE.as_secs()));
    let (bytes, _permits) = tokio::time::timeout(JSON_PATIENCE, read).await.map_err(stalled)??;
    text::decode(&bytes).map_err(|why| Error::Invalid(format!("the body: {why}")))
}

pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    let text = text.trim_start();
    // Serde would also fill a struct from an array, by position.
    if text.starts_with('[') {
        return Err(Error::Invalid("the body must be a JSON object, not an array".to_owned()));
    }
    check_shape(text)?;
    let mut reader = serde_json::Deserializer::from_str(if text.is_empty() { "{}" } else { text });
    let value = serde_path_to_error::deserialize(&mut reader).map_err(refusal)?;
    reader.end().map_err(|why| Error::Invalid(format!("the body is not valid JSON: {why}")))?;
    Ok(value)
}

/// Before anything is built from it.
fn check_shape(json: &str) -> Result<()> {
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
    Ok(())
}

fn refusal(error: serde_path_to_error::Error<serde_json::Error>) -> Error {
    let (path, why) = (error.path().to_string(), error.inner());
    Error::Invalid(match (why.is_data(), path.as_str()) {
        (false, _) => format!("the body is not valid JSON: {why}"),
        (true, ".") => why.to_string(),
        (true, _) => format!("`{path}`: {why}"),
    })
}

//! Sending a file or an archive, with `HEAD` and `Range`, or a list too long to hold.

use std::{fs::File, io, ops::Range};

use axum::{
    body::Body,
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

use crate::{
    service::{Error, Result},
    storage::{Bundle, CHANGED, Chunks, Pieces, TOO_MANY_FILES, Version, VersionReader, read_ahead},
    sys::files::blocking,
};

/// Always an attachment of no particular type: a job's HTML must not run as a page of this server.
pub async fn file(file: File, name: &str, method: &Method, headers: &HeaderMap) -> Result<Response> {
    let (file, version) = blocking(move || Version::of(&file).map(|version| (file, version))).await?;
    let download =
        Download { name, media_type: "application/octet-stream", size: version.size, version: version.tag() };
    download.respond(method, headers, |range| Box::new(VersionReader::new(file, version, range))).await
}

pub async fn bundle(bundle: Bundle, name: &str, method: &Method, headers: &HeaderMap) -> Result<Response> {
    let (version, bundle) = blocking(move || Ok((format!("{:x}", bundle.version()), bundle))).await?;
    let download = Download { name, media_type: "application/gzip", size: bundle.size(), version };
    download.respond(method, headers, |range| Box::new(bundle.chunks(range))).await
}

/// `fill` may block.
pub async fn build_bundle(fill: impl FnOnce(&mut Bundle) -> io::Result<()> + Send + 'static) -> Result<Bundle> {
    let mut bundle = Bundle::default();
    blocking(move || fill(&mut bundle).map(|()| bundle)).await.map_err(refusal)
}

pub type Text = Box<dyn Iterator<Item = io::Result<String>> + Send>;

/// The text of a JSON array, an element at a time.
pub fn json_array<T: Serialize>(elements: impl Iterator<Item = io::Result<T>> + Send + 'static) -> Text {
    let element = |(index, element): (usize, io::Result<T>)| {
        Ok(format!("{}{}", if index == 0 { "" } else { "," }, serde_json::to_string(&element?)?))
    };
    Box::new(literal("[").chain(elements.enumerate().map(element)).chain(literal("]")))
}

pub fn literal(text: &str) -> Text {
    Box::new(std::iter::once(Ok(text.to_owned())))
}

/// `text` may block.
pub async fn json(text: Text) -> Result<Response> {
    Ok(([(header::CONTENT_TYPE, "application/json")], body(Box::new(Pieces(text))).await?).into_response())
}

/// Waits for the first chunk, since a failure up to then can still be put in words.
async fn body(chunks: Box<dyn Chunks>) -> Result<Body> {
    let mut chunks = read_ahead(chunks);
    Ok(match chunks.try_next().await.map_err(refusal)? {
        Some(first) => Body::from_stream(stream::iter([Ok(first)]).chain(chunks)),
        None => Body::empty(),
    })
}

fn refusal(error: io::Error) -> Error {
    match error.kind() {
        CHANGED => Error::Conflict(format!("{error}; try again")),
        TOO_MANY_FILES => Error::OverLimit(
            "the archives that are being sent would hold over a million files together; try again later, or fetch the \
             files one by one, as `taod download` does"
                .to_owned(),
        ),
        _ => error.into(),
    }
}

struct Download<'a> {
    name: &'a str,
    media_type: &'static str,
    size: u64,
    version: String,
}

impl Download<'_> {
    async fn respond(
        self,
        method: &Method,
        headers: &HeaderMap,
        open: impl FnOnce(Range<u64>) -> Box<dyn Chunks>,
    ) -> Result<Response> {
        let size = self.size;
        let tag = format!("\"{size:x}-{}\"", self.version);
        let names_it = |known: &str| known.split(',').any(|known| ["*", &tag].contains(&known.trim()));
        if headers.get(header::IF_MATCH).is_some_and(|known| !known.to_str().is_ok_and(names_it)) {
            return Ok(StatusCode::PRECONDITION_FAILED.into_response());
        }
        let unchanged = headers.get(header::IF_RANGE).is_none_or(|known| known == &tag);
        let asked =
            headers.get(header::RANGE).filter(|_| unchanged).and_then(|range| parse_range(range.to_str().ok()?, size));
        let (status, content_range) = match &asked {
            None => (StatusCode::OK, None),
            Some(range) if range.is_empty() => {
                let whole = [(header::CONTENT_RANGE, format!("bytes */{size}"))];
                return Ok((StatusCode::RANGE_NOT_SATISFIABLE, whole).into_response());
            }
            Some(range) => {
                let sent = format!("bytes {}-{}/{size}", range.start, range.end - 1);
                (StatusCode::PARTIAL_CONTENT, Some([(header::CONTENT_RANGE, sent)]))
            }
        };
        let range = asked.unwrap_or(0..size);
        let described = [
            (header::CONTENT_TYPE, self.media_type.to_owned()),
            (header::CONTENT_LENGTH, (range.end - range.start).to_string()),
            (header::CONTENT_DISPOSITION, attachment(self.name)),
            (header::ACCEPT_RANGES, "bytes".to_owned()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
            (header::ETAG, tag),
        ];
        let body = if method == Method::HEAD { Body::empty() } else { body(open(range)).await? };
        Ok((status, content_range, described, body).into_response())
    }
}

/// One range of bytes; empty if it lies past the end. Any other header is ignored, as HTTP allows.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.trim().strip_prefix("bytes=")?.split_once('-')? {
        ("", length) => Some(size.saturating_sub(length.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| first..size.min(last.saturating_add(1)))
        }
    }
}

fn attachment(path: &str) -> String {
    let name = path.rsplit('/').next().unwrap_or(path);
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
    if plain == name {
        format!("attachment; filename=\"{name}\"")
    } else {
        format!("attachment; filename=\"{plain}\"; filename*=UTF-8''{}", utf8_percent_encode(name, NON_ALPHANUMERIC))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    async fn ask(method: Method, headers: &[(header::HeaderName, &str)]) -> (u16, HeaderMap, String) {
        let mut digits = tempfile::tempfile().unwrap();
        digits.write_all(b"0123456789").unwrap();
        let headers = headers.iter().map(|(name, value)| (name.clone(), value.parse().unwrap())).collect();
        let (head, body) = file(digits, "train/digits.txt", &method, &headers).await.unwrap().into_parts();
        let body = axum::body::to_bytes(body, 100).await.unwrap();
        (head.status.as_u16(), head.headers, String::from_utf8(body.to_vec()).unwrap())
    }

    #[tokio::test]
    async fn head_gives_the_size_and_no_body() {
        let (status, headers, body) = ask(Method::HEAD, &[]).await;
        assert_eq!((status, body.as_str()), (200, ""));
        assert_eq!(headers[header::CONTENT_LENGTH], "10");
        assert_eq!(headers[header::CONTENT_DISPOSITION], "attachment; filename=\"digits.txt\"");
    }

    #[tokio::test]
    async fn ranges_are_honoured() {
        for (range, expected) in [
            ("bytes=0-", (206, Some("bytes 0-9/10"), "0123456789")),
            ("bytes=2-4", (206, Some("bytes 2-4/10"), "234")),
            ("bytes=8-99", (206, Some("bytes 8-9/10"), "89")),
            ("bytes=-3", (206, Some("bytes 7-9/10"), "789")),
            ("bytes=10-", (416, Some("bytes */10"), "")),
            ("bytes=4-2", (200, None, "0123456789")),
            ("bytes=0-1,4-5", (200, None, "0123456789")),
        ] {
            let (status, headers, body) = ask(Method::GET, &[(header::RANGE, range)]).await;
            let content_range = headers.get(header::CONTENT_RANGE).map(|value| value.to_str().unwrap());
            assert_eq!((status, content_range, body.as_str()), expected, "{range}");
        }
    }

    #[tokio::test]
    async fn a_changed_file_is_sent_whole() {
        let (status, _, body) = ask(Method::GET, &[(header::RANGE, "bytes=5-"), (header::IF_RANGE, "\"old\"")]).await;
        assert_eq!((status, body.as_str()), (200, "0123456789"));
        assert_eq!(ask(Method::GET, &[(header::RANGE, "bytes=5-"), (header::IF_MATCH, "\"old\"")]).await.0, 412);
    }

    #[test]
    fn a_name_cannot_break_out_of_its_header() {
        assert_eq!(attachment("é\"\r\n"), "attachment; filename=\"____\"; filename*=UTF-8''%C3%A9%22%0D%0A");
    }
}

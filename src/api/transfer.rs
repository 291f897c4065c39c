//! Sending a file or an archive, with `HEAD` and `Range`.

use std::{fs::File, io, ops::Range, os::unix::fs::MetadataExt};

use axum::{
    body::Body,
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::task::spawn_blocking;

use crate::storage::{Bundle, Chunks, FileChunks, read_ahead};

/// Always an attachment of no particular type: a job's HTML must not run as a page of this server.
pub async fn file(file: File, name: &str, method: &Method, headers: &HeaderMap) -> io::Result<Response> {
    let (file, metadata) = spawn_blocking(move || file.metadata().map(|metadata| (file, metadata))).await??;
    let version = format!("{:x}.{:x}", metadata.mtime(), metadata.mtime_nsec());
    let download = Download { name, media_type: "application/octet-stream", size: metadata.len(), version };
    Ok(download.respond(method, headers, |range| Box::new(FileChunks::new(file, range))))
}

pub fn bundle(bundle: Bundle, name: &str, method: &Method, headers: &HeaderMap) -> Response {
    let version = format!("{:x}", bundle.version());
    let download = Download { name, media_type: "application/gzip", size: bundle.size(), version };
    download.respond(method, headers, |range| Box::new(bundle.chunks(range)))
}

struct Download<'a> {
    name: &'a str,
    media_type: &'static str,
    size: u64,
    version: String,
}

impl Download<'_> {
    fn respond(self, method: &Method, headers: &HeaderMap, open: impl FnOnce(Range<u64>) -> Chunks) -> Response {
        let size = self.size;
        let tag = format!("\"{size:x}-{}\"", self.version);
        let unchanged = headers.get(header::IF_RANGE).is_none_or(|known| known == &tag);
        let asked =
            headers.get(header::RANGE).filter(|_| unchanged).and_then(|range| parse_range(range.to_str().ok()?, size));
        let (status, content_range) = match &asked {
            None => (StatusCode::OK, None),
            Some(range) if range.is_empty() => {
                return (StatusCode::RANGE_NOT_SATISFIABLE, [(header::CONTENT_RANGE, format!("bytes */{size}"))])
                    .into_response();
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
        let body = if method == Method::HEAD { Body::empty() } else { Body::from_stream(read_ahead(open(range))) };
        (status, content_range, described, body).into_response()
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
    }

    #[test]
    fn a_name_cannot_break_out_of_its_header() {
        assert_eq!(attachment("é\"\r\n"), "attachment; filename=\"____\"; filename*=UTF-8''%C3%A9%22%0D%0A");
    }
}

//! The dashboard's cookie, and why another site cannot make a browser use it.
//!
//! `SameSite=Strict` keeps it from other sites, but a notebook on another port of the same host is the same site.
//! So a request that changes anything must also carry a header of our own, which a page of another origin can only
//! send with the server's leave (CORS), and the server never gives that.
//!
//! A browser would also send the cookie to that notebook's server, for any path below the cookie's own. So the page
//! signs in at `/taod/v1/@RANDOM/session` and calls every route under that path, which no other origin can learn.

use std::time::Duration;

use axum::http::{HeaderMap, Method, Uri, header};

use crate::service::{Error, Result};

const NAME: &str = "taod_session";
const PROOF_HEADER: &str = "x-taod-dashboard";
pub const LIFETIME: Duration = Duration::from_hours(30 * 24);

/// The address without the page's random segment.
pub fn without_private_path(uri: Uri) -> Uri {
    let rest = uri.path_and_query().and_then(|path| path.as_str().strip_prefix("/taod/v1/@")?.split_once('/'));
    rest.and_then(|(_, route)| format!("/taod/v1/{route}").parse().ok()).unwrap_or(uri)
}

pub fn token(headers: &HeaderMap) -> Option<&str> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    // As bytes, since another program on this host may have set a cookie that is not ASCII.
    let mut cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.find_map(|cookie| str::from_utf8(cookie).ok()?.trim().strip_prefix(NAME)?.strip_prefix('='))
}

pub fn require_own_page(method: &Method, headers: &HeaderMap) -> Result<()> {
    let is_foreign = headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none");
    // A download is a plain link, which can carry no header.
    if !is_foreign && (method.is_safe() || headers.contains_key(PROOF_HEADER)) {
        return Ok(());
    }
    Err(Error::Forbidden("the dashboard's cookie works only from the dashboard; send a key instead".to_owned()))
}

/// The value of `Set-Cookie`; with no token, it removes the cookie. With no `Path` the browser keeps it to the
/// folder of the sign-in's own address, wherever a proxy has put that.
pub fn set(token: Option<&str>, request: &HeaderMap) -> String {
    // The page's own origin, since TLS may end at a proxy.
    let is_https = request.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
    let (lifetime, secure) = (token.map_or(0, |_| LIFETIME.as_secs()), if is_https { "; Secure" } else { "" });
    format!("{NAME}={}; Max-Age={lifetime}; HttpOnly; SameSite=Strict{secure}", token.unwrap_or_default())
}

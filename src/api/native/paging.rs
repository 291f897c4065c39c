//! The `limit`, `cursor` and `next` of a list.

use axum::response::Response;
use futures_util::future::BoxFuture;
use serde_json::json;
use uuid::Uuid;

use crate::{
    api::long_list::{Items, LongList},
    domain::filter::{self, Cursor, Page},
    service::{Error, Result},
};

const LARGEST_PAGE: u32 = 1000;

/// Asks for one more than the limit, which shows whether another page follows.
pub fn page(cursor: Option<&str>, limit: Option<u32>) -> Result<Page> {
    if limit.is_some_and(|limit| !(1..=LARGEST_PAGE).contains(&limit)) {
        return Err(Error::Invalid(format!("`limit` must be from 1 to {LARGEST_PAGE}")));
    }
    let unreadable = |()| Error::Invalid("`cursor` must be the `next` of an earlier page".to_owned());
    let older_than = cursor.map(str::parse).transpose().map_err(unreadable)?;
    Ok(Page { older_than, limit: limit.map(|limit| u64::from(limit) + 1), ..Page::default() })
}

/// `{KEY: [...], "next": ...}`.
pub async fn reply(
    key: &str,
    places: &[Cursor],
    limit: Option<u32>,
    show: impl FnMut(Vec<Uuid>) -> BoxFuture<'static, Result<Items>> + Send + 'static,
) -> Result<Response> {
    let (shown, beyond) = places.split_at(limit.map_or(places.len(), |limit| places.len().min(limit as usize)));
    let next = shown.last().filter(|_| !beyond.is_empty()).map(Cursor::to_string);
    let list = LongList::new(Items::default()).then(&filter::ids(shown), filter::AT_ONCE, show);
    list.reply(&format!("{{\"{key}\":["), format!("],\"next\":{}}}", json!(next))).await
}

//! Filtering, sorting and paging a list, by the fields that its items show.

use std::{cmp::Reverse, collections::BTreeMap};

use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Dialect,
    call::{Call, Result, invalid, json_reply},
};
use crate::domain::job::Job;

pub const PARAMETERS: &[&str] = &[
    "name",
    "type",
    "format",
    "network_arch",
    "cloud_type",
    "status",
    "kind",
    "action",
    "tag",
    "read_only",
    "shared",
    "user_only",
    "search",
    "sort",
    "skip",
    "size",
];

/// Query parameters that must equal a field, or be in it if it is a list. A leading `!` asks for the opposite.
const MATCHED: [(&str, &str); 11] = [
    ("name", "name"),
    ("type", "type"),
    ("format", "format"),
    ("network_arch", "network_arch"),
    ("arch", "network_arch"),
    ("cloud_type", "cloud_type"),
    ("status", "status"),
    ("kind", "kind"),
    ("action", "action"),
    ("tag", "tags"),
    ("tags", "tags"),
];

pub struct Page<T> {
    pub items: Vec<T>,
    pub counts: Counts,
}

#[derive(Clone, Copy)]
pub struct Counts {
    /// After filtering, before paging.
    total: usize,
    skip: Option<usize>,
    size: Option<usize>,
}

/// There is no default limit: notebooks scan the whole list.
pub fn select<T>(call: &Call, items: Vec<T>, fields: impl Fn(&T) -> Value) -> Result<Page<T>> {
    let mut kept: Vec<_> =
        items.into_iter().map(|item| (fields(&item), item)).filter(|(fields, _)| passes(call, fields)).collect();
    let order = Order::asked(call)?;
    kept.sort_by(|(a, _), (b, _)| order.compare(a, b));
    page(call, kept.into_iter().map(|(_, item)| item).collect())
}

/// As [`select`], but quicker for the usual request, which filters nothing and needs no field but the date.
pub fn select_jobs(call: &Call, mut jobs: Vec<Job>, fields: impl Fn(&Job) -> Value) -> Result<Page<Job>> {
    let mut selectors = PARAMETERS.iter().chain(MATCHED.iter().map(|(parameter, _)| parameter));
    if selectors.any(|name| !matches!(*name, "skip" | "size") && call.value(name).is_some()) {
        return select(call, jobs, fields);
    }
    // They come newest first, which is version 2's order.
    if call.dialect < Dialect::V2 {
        jobs.sort_by_key(|job| Reverse((job.status.updated_at, job.id)));
    }
    page(call, jobs)
}

fn page<T>(call: &Call, items: Vec<T>) -> Result<Page<T>> {
    let counts = Counts { total: items.len(), skip: count(call, "skip")?, size: count(call, "size")? };
    let items = items.into_iter().skip(counts.skip.unwrap_or(0)).take(counts.size.unwrap_or(usize::MAX));
    Ok(Page { items: items.collect(), counts })
}

/// Selects among items that are ready to be shown, and replies.
pub fn reply(call: &Call, key: &str, items: &[impl Serialize]) -> Result<Response> {
    let page = select(call, items.iter().map(|item| json!(item)).collect(), Value::clone)?;
    Ok(page.counts.reply(call.dialect, key, page.items))
}

impl Counts {
    pub fn reply(self, dialect: Dialect, key: &str, items: Vec<impl Serialize>) -> Response {
        let header = [("x-pagination-total", self.total.to_string())];
        if dialect < Dialect::Orgs {
            return (header, json_reply(items)).into_response();
        }
        let pagination_info = self.skip.zip(self.size).filter(|(_, size)| *size > 0).map(|(skip, size)| {
            let (total, pages) = (self.total, self.total.div_ceil(size));
            json!({"total_records": total, "total_pages": pages, "page_size": size, "page_index": skip / size})
        });
        (header, json_reply(Wrapped { list: [(key, items)].into(), pagination_info })).into_response()
    }
}

#[derive(Serialize)]
struct Wrapped<'a, T> {
    #[serde(flatten)]
    list: BTreeMap<&'a str, Vec<T>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pagination_info: Option<Value>,
}

fn count(call: &Call, name: &str) -> Result<Option<usize>> {
    let parse =
        |text: &str| text.parse().map_err(|_| invalid(format!("`{name}` must be a whole number, not {text:?}")));
    call.value(name).map(parse).transpose()
}

fn text<'a>(fields: &'a Value, name: &str) -> &'a str {
    fields[name].as_str().unwrap_or_default()
}

fn passes(call: &Call, fields: &Value) -> bool {
    let matches = |(parameter, field): (&str, &str)| {
        let holds = |wanted: &str| {
            fields[field] == wanted || fields[field].as_array().is_some_and(|all| all.contains(&wanted.into()))
        };
        call.values(parameter)
            .all(|wanted| wanted.strip_prefix('!').map_or_else(|| holds(wanted), |unwanted| !holds(unwanted)))
    };
    let has_flag = |name| call.flag(name).is_none_or(|wanted| (fields[name] == true) == wanted);
    let mentions = |words: &str| {
        ["name", "description", "id"].iter().any(|name| text(fields, name).to_lowercase().contains(words))
    };
    let is_anothers = text(fields, "user_id") != call.caller.user.id.to_string();
    MATCHED.into_iter().all(matches)
        && ["read_only", "shared"].into_iter().all(has_flag)
        && call.value("search").is_none_or(|words| mentions(&words.to_lowercase()))
        && !(is_anothers && call.flag("user_only") == Some(true))
}

struct Order {
    by: [&'static str; 2],
    descending: bool,
}

impl Order {
    fn asked(call: &Call) -> Result<Self> {
        let sort = call.value("sort").unwrap_or("date-descending");
        let date = if call.dialect == Dialect::V2 { "created_on" } else { "last_modified" };
        let unknown =
            || invalid(format!("`sort` is {sort:?}; use date, name or status, then -ascending or -descending"));
        let (key, direction) = sort.split_once('-').ok_or_else(unknown)?;
        let by = match key {
            "date" => [date, "id"],
            "name" => ["name", "version"],
            "status" => ["status", date],
            _ => return Err(unknown()),
        };
        match direction {
            "ascending" | "descending" => Ok(Self { by, descending: direction == "descending" }),
            _ => Err(unknown()),
        }
    }

    /// Built-in models come first: notebooks take the first match, which must not be a user's look-alike.
    fn compare(&self, a: &Value, b: &Value) -> std::cmp::Ordering {
        let is_users = |fields| text(fields, "user_id") != "00000000-0000-0000-0000-000000000000";
        let order = self.by.map(|name| text(a, name)).cmp(&self.by.map(|name| text(b, name)));
        is_users(a).cmp(&is_users(b)).then(if self.descending { order.reverse() } else { order })
    }
}

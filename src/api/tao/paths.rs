//! Bringing the paths that NVIDIA's clients send into the one form that the router knows.

use std::{collections::HashSet, sync::LazyLock};

use axum::http::Uri;

use super::{Dialect, routes};

/// What follows a colon in some route. A key in a login path may hold a colon too, and is left alone.
static VERBS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let routes = Dialect::ALL.into_iter().flat_map(routes::of);
    routes.filter_map(|route| Some(route.path.rsplit_once(':')?.1.to_owned())).collect()
});

/// Drops a leading Kubernetes namespace and doubled or trailing slashes, and gives a `:verb` a segment of its
/// own, as the router needs. Any path outside TAO's API is returned as it is.
pub fn rewrite(uri: Uri) -> Uri {
    let segments: Vec<&str> = uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    match segments[..] {
        ["api", "v1" | "v2", ..] => join(&segments, uri.query()).unwrap_or(uri),
        [_, "api", "v1" | "v2", ..] => join(&segments[1..], uri.query()).unwrap_or(uri),
        _ => uri,
    }
}

fn join(segments: &[&str], query: Option<&str>) -> Option<Uri> {
    let mut path = format!("/{}", segments.join("/"));
    let split =
        [":", "%3A", "%3a"].iter().filter_map(|colon| path.rsplit_once(colon)).find(|(_, verb)| VERBS.contains(*verb));
    if let Some((resource, verb)) = split {
        path = format!("{resource}/@{verb}");
    }
    if let Some(query) = query {
        path = format!("{path}?{query}");
    }
    path.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_reaches_the_mounted_path() {
        for (sent, routed) in [
            ("/default/api/v1//user/7/model/", "/api/v1/user/7/model"),
            ("/api/v2/orgs/lab/jobs/7:cancel?a=b:c", "/api/v2/orgs/lab/jobs/7/@cancel?a=b:c"),
            ("/api/v2/orgs/lab/jobs%3Aschema", "/api/v2/orgs/lab/jobs/@schema"),
            ("/api/v1/login/my:key", "/api/v1/login/my:key"),
            ("/taod/v1/jobs/7/files//a:cancel", "/taod/v1/jobs/7/files//a:cancel"),
        ] {
            assert_eq!(rewrite(sent.parse().unwrap()), routed);
        }
    }
}

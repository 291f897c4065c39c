//! One request as a handler sees it, and TAO's form of replies and errors.

use std::{ops::Deref, str::FromStr, sync::Arc};

use axum::{
    Json,
    body::Body,
    extract::{FromRequestParts, RawPathParams, Request},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::{
    Serialize,
    de::{DeserializeOwned, value::MapDeserializer},
};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::Dialect;
use crate::{
    api::{extract, problem::Problem},
    domain::{
        ids::{JobId, UserId},
        job::{Job, Subject},
        limits::json_bytes,
    },
    service::{Access, Error, Service},
    sys::cpu,
};

/// In place of a model's id: any model, or none, as for a job that is a command.
const ANY_MODEL: &str = "all";

pub struct Call {
    access: Access,
    pub dialect: Dialect,
    pub method: Method,
    pub headers: HeaderMap,
    path: Vec<(String, String)>,
    query: Vec<(String, String)>,
    /// Only for `Sync`: it is taken once, through `&mut`.
    body: tokio::sync::Mutex<Body>,
}

impl Deref for Call {
    type Target = Access;

    fn deref(&self) -> &Access {
        &self.access
    }
}

impl Call {
    /// An organisation in the path is only a name, and grants nothing.
    pub async fn admit(service: Arc<Service>, dialect: Dialect, request: Request) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        // A browser sends `Origin`, and any page that it shows could otherwise submit jobs.
        let is_anonymous =
            !head.headers.contains_key(header::AUTHORIZATION) && !head.headers.contains_key(header::ORIGIN);
        let access = match &service.tao_settings().anonymous_user {
            Some(name) if is_anonymous => service.anonymous(name).await?,
            _ => Access::from_request_parts(&mut head, &service).await?,
        };
        let path =
            RawPathParams::from_request_parts(&mut head, &()).await.map_err(|why| Error::Invalid(why.body_text()))?;
        let call = Self {
            path: path.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
            method: head.method,
            headers: head.headers,
            body: body.into(),
            access,
            dialect,
        };
        if call.segment("user").is_some() && call.id::<UserId>("user")? != call.caller.user.id {
            let message = format!("the path names another user; yours is {}", call.caller.user.id);
            return Err(Error::Forbidden(message).into());
        }
        Ok(call)
    }

    /// A parameter of the path.
    pub fn segment(&self, name: &str) -> Option<&str> {
        self.path.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn id<T: FromStr>(&self, name: &str) -> Result<T> {
        parse_id(name, self.segment(name).unwrap_or_default())
    }

    /// The model or dataset in the path.
    pub fn subject(&self) -> Result<Subject> {
        match self.segment("dataset") {
            Some(_) => self.id("dataset").map(Subject::Dataset),
            None => self.id("model").map(Subject::Model),
        }
    }

    /// As [`Self::subject`], for the routes that can do without one.
    pub fn scope(&self) -> Result<Option<Subject>> {
        match self.segment("dataset").or(self.segment("model").filter(|id| *id != ANY_MODEL)) {
            Some(_) => self.subject().map(Some),
            None => Ok(None),
        }
    }

    /// The job in the path, which must belong to the model or dataset there.
    pub async fn job(&self) -> Result<Job> {
        self.job_in_scope(self.id("job")?).await
    }

    pub async fn job_in_scope(&self, id: JobId) -> Result<Job> {
        let scope = self.scope()?;
        let job = self.jobs().get(id).await?;
        // Not in TAO's words: notebooks take those for "not yet", and ask again for ever.
        if scope.is_none() || scope == job.subject {
            Ok(job)
        } else {
            Err(Error::missing("job", format!("{id} here")).into())
        }
    }

    /// Every value that the query gives a parameter.
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.query.iter().filter(move |(key, value)| key == name && !value.is_empty()).map(|(_, value)| value.as_str())
    }

    pub fn value<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.values(name).next()
    }

    pub fn required<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        self.value(name).ok_or_else(|| invalid(format!("the query needs `{name}`")))
    }

    /// Python clients send `True` and `False`.
    pub fn flag(&self, name: &str) -> Option<bool> {
        self.value(name).map(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn take_body(&mut self) -> Body {
        std::mem::take(self.body.get_mut())
    }

    pub async fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        parse(&read_object(self.take_body()).await?)
    }

    /// The TAO release of what is made through this dialect.
    pub fn release(&self) -> &str {
        let releases = &self.service.tao_settings().releases;
        match self.dialect {
            Dialect::User => &releases.user,
            Dialect::Users => &releases.users,
            Dialect::Orgs => self.caller.release.as_ref().unwrap_or(&releases.orgs),
            Dialect::V2 => &releases.v2,
        }
    }

    /// A dialect spans several releases, so a network that its own lacks, or cannot run, comes from another.
    pub fn release_with(&self, network: &str) -> String {
        let catalog = self.networks().catalog();
        let runs_in = |release: &str| catalog.network(release, network).map(|found| found.can_run()).ok();
        let other = catalog.default_release_with(network).filter(|other| runs_in(self.release()) < runs_in(other));
        other.unwrap_or_else(|| self.release().to_owned())
    }
}

pub async fn read_object(body: Body) -> Result<Map<String, Value>> {
    Ok(extract::parse_json(&extract::read_text(body).await?)?)
}

/// Serde does not say which field of a flattened struct is wrong, so that is found by leaving out each in turn.
pub fn parse<T: DeserializeOwned>(body: &Map<String, Value>) -> Result<T> {
    const MOST_FIELDS_TRIED: usize = 64;
    // Each try reads the whole body again.
    const MOST_BYTES_TRIED: usize = 1 << 20;
    let without = |left_out: Option<&String>| {
        let fields =
            body.iter().filter(|(name, _)| Some(*name) != left_out).map(|(name, value)| (name.as_str(), value));
        T::deserialize(MapDeserializer::new(fields)).map_err(|why: serde_json::Error| why.to_string())
    };
    let why = match without(None) {
        Ok(parsed) => return Ok(parsed),
        Err(why) => why,
    };
    let is_culprit = |name: &&String| match without(Some(name)) {
        Ok(_) => true,
        Err(other) => other != why && !other.starts_with("missing field"),
    };
    let is_required =
        |name: &&String| without(Some(name)).is_err_and(|other| other == format!("missing field `{name}`"));
    let tried = MOST_FIELDS_TRIED.min(MOST_BYTES_TRIED / json_bytes(body));
    let suspects = || body.keys().take(tried).filter(|_| !why.starts_with("missing field"));
    let culprit = cpu::aside(|| suspects().find(is_culprit).or_else(|| suspects().find(is_required)));
    Err(invalid(culprit.map_or_else(|| why.clone(), |name| format!("`{name}`: {why}"))))
}

pub fn parse_id<T: FromStr>(name: &str, text: &str) -> Result<T> {
    text.parse().map_err(|_| invalid(format!("`{name}` must be a UUID, not {text:?}")))
}

/// [`Json`] writes through a buffer that is slow for a long list.
pub fn json_reply(body: impl Serialize) -> Response {
    match serde_json::to_vec(&body) {
        Ok(json) => {
            ([(header::CONTENT_TYPE, const { HeaderValue::from_static("application/json") })], json).into_response()
        }
        Err(error) => Refusal::from(Error::from(anyhow::Error::from(error))).into_response(),
    }
}

pub fn ok(body: impl Serialize) -> Result<Response> {
    Ok(json_reply(body))
}

pub fn created(body: impl Serialize) -> Result<Response> {
    Ok((StatusCode::CREATED, Json(body)).into_response())
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoMessage)]
pub struct Message {
    pub message: String,
}

pub fn say(message: impl Into<String>) -> Result<Response> {
    ok(Message { message: message.into() })
}

#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

pub type Result<T> = std::result::Result<T, Refusal>;

pub fn invalid(message: impl Into<String>) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, message.into())
}

#[derive(Serialize, ToSchema)]
#[schema(as = TaoError)]
pub struct ErrorBody {
    error_desc: String,
    /// The HTTP status again.
    error_code: u16,
}

pub fn render_problem(Problem { status, message }: Problem) -> Value {
    json!(ErrorBody { error_desc: message, error_code: status.as_u16() })
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match Problem::from(error) {
            // TAO has no 409.
            Problem { status: StatusCode::CONFLICT, message } => invalid(message),
            Problem { status, message } => Self(status, message),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        Problem::new(self.0, self.1).into_response()
    }
}

//! A route as data, from which both the router and the OpenAPI document are made.
//!
//! One handler serves several paths in several documents, which `#[utoipa::path]` cannot say.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::Method,
    response::Response,
    routing::{MethodFilter, MethodRouter, on},
};
use futures_util::{FutureExt, future::BoxFuture};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{
        ArrayBuilder, Content, HttpMethod, Object, ObjectBuilder, Paths, Ref, RefOr, Required, ResponseBuilder,
        Responses, Schema,
        path::{OperationBuilder, ParameterBuilder, ParameterIn},
        request_body::RequestBodyBuilder,
        security::SecurityRequirement,
    },
};
use utoipa_axum::router::UtoipaMethodRouter;

use super::{
    Dialect,
    call::{Call, Result},
};
use crate::{api::routes::Binary, service::Service};

type Handler = Arc<dyn Fn(Arc<Service>, Dialect, Request) -> BoxFuture<'static, Result<Response>> + Send + Sync>;
type Schemas = Vec<(String, RefOr<Schema>)>;

/// Not generic, so that it is compiled once.
fn admitting(handler: Arc<dyn Fn(Call) -> BoxFuture<'static, Result<Response>> + Send + Sync>) -> Handler {
    Arc::new(move |service, dialect, request| {
        let handler = handler.clone();
        async move { handler(Call::admit(service, dialect, request).await?).await }.boxed()
    })
}

pub struct Route {
    method: Method,
    /// As clients send it.
    pub path: String,
    summary: &'static str,
    /// `None` if another dialect serves the same path.
    handler: Option<Handler>,
    needs_key: bool,
    query: &'static [&'static str],
    body: Option<Shape>,
    /// Of a success.
    statuses: Vec<u16>,
    reply: Shape,
}

/// What a request or a reply holds.
#[derive(Clone)]
pub enum Shape {
    /// Gives its name, having added itself and its parts to a document's schemas.
    Named(fn(&mut Schemas) -> String),
    Array(Box<Shape>),
    /// `{"<key>": [...]}`.
    Page(&'static str, Box<Shape>),
    Object,
    String,
    /// Of this media type.
    Bytes(&'static str),
    /// Multipart, with one part named `file`.
    Upload,
}

impl Shape {
    pub fn of<T: ToSchema>() -> Self {
        Self::Named(|schemas| {
            schemas.push((T::name().into_owned(), T::schema()));
            T::schemas(schemas);
            T::name().into_owned()
        })
    }

    pub fn array(self) -> Self {
        Self::Array(Box::new(self))
    }

    fn schema(&self, schemas: &mut Schemas) -> RefOr<Schema> {
        match self {
            Self::Named(add) => Ref::from_schema_name(add(schemas)).into(),
            Self::Array(item) => ArrayBuilder::new().items(item.schema(schemas)).into(),
            Self::Page(key, item) => {
                let page = ObjectBuilder::new().property(*key, item.clone().array().schema(schemas)).required(*key);
                page.property("pagination_info", Object::new()).into()
            }
            Self::Object => ObjectBuilder::new().into(),
            Self::String => String::schema(),
            Self::Bytes(_) => Binary::schema(),
            Self::Upload => ObjectBuilder::new().property("file", Binary::schema()).required("file").into(),
        }
    }

    fn media_type(&self) -> &'static str {
        match self {
            Self::Bytes(media_type) => media_type,
            Self::Upload => "multipart/form-data",
            _ => "application/json",
        }
    }
}

impl Route {
    /// The handler runs only for a known caller.
    pub fn new<F>(method: Method, path: impl Into<String>, summary: &'static str, handler: fn(Call) -> F) -> Self
    where
        F: Future<Output = Result<Response>> + Send + 'static,
    {
        let handler = admitting(Arc::new(move |call| handler(call).boxed()));
        Self::with_handler(method, path.into(), summary, handler, true)
    }

    /// The handler runs for anyone.
    pub fn open<F>(method: Method, path: &str, summary: &'static str, handler: fn(Arc<Service>, Request) -> F) -> Self
    where
        F: Future<Output = Result<Response>> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |service, _, request| handler(service, request).boxed());
        Self::with_handler(method, path.to_owned(), summary, handler, false)
    }

    fn with_handler(method: Method, path: String, summary: &'static str, handler: Handler, needs_key: bool) -> Self {
        let (handler, reply) = (Some(handler), Shape::Object);
        Self { method, path, summary, handler, needs_key, query: &[], body: None, statuses: vec![200], reply }
    }

    pub fn served_elsewhere(self) -> Self {
        Self { handler: None, ..self }
    }

    pub fn query(self, query: &'static [&'static str]) -> Self {
        Self { query, ..self }
    }

    pub fn takes(self, body: Shape) -> Self {
        Self { body: Some(body), ..self }
    }

    pub fn gives(self, status: u16, reply: Shape) -> Self {
        Self { statuses: vec![status], reply, ..self }
    }

    /// Another status for the same reply.
    pub fn or_status(mut self, status: u16) -> Self {
        self.statuses.push(status);
        self
    }

    /// What `utoipa_axum::routes!` would make of it.
    pub fn build(self, dialect: Dialect) -> UtoipaMethodRouter<Arc<Service>> {
        let (filter, method) = match self.method {
            Method::POST => (MethodFilter::POST, HttpMethod::Post),
            Method::PUT => (MethodFilter::PUT, HttpMethod::Put),
            Method::PATCH => (MethodFilter::PATCH, HttpMethod::Patch),
            Method::DELETE => (MethodFilter::DELETE, HttpMethod::Delete),
            _ => (MethodFilter::GET, HttpMethod::Get),
        };
        let (mut schemas, mut paths) = (Schemas::new(), Paths::new());
        paths.add_path_operation(&self.path, vec![method], self.operation(&mut schemas).tag(dialect.title()));
        let handlers = self.handler.map_or_else(MethodRouter::new, |handler| {
            on(filter, move |State(service), request| handler(service, dialect, request))
        });
        (schemas, paths, handlers)
    }

    fn operation(&self, schemas: &mut Schemas) -> OperationBuilder {
        let parameter = |name: &str, place, required| {
            ParameterBuilder::new()
                .name(name)
                .parameter_in(place)
                .required(required)
                .schema(Some(String::schema()))
                .build()
        };
        let in_path = self.path.split('{').filter_map(|rest| rest.split_once('}'));
        let in_path = in_path.map(|(name, _)| parameter(name, ParameterIn::Path, Required::True));
        let in_query = self.query.iter().map(|name| parameter(name, ParameterIn::Query, Required::False));
        let mut content = |shape: &Shape| Content::new(Some(shape.schema(schemas)));
        let reply =
            ResponseBuilder::new().description(self.summary).content(self.reply.media_type(), content(&self.reply));
        let body =
            self.body.as_ref().map(|body| RequestBodyBuilder::new().content(body.media_type(), content(body)).build());
        let reply = reply.build();
        let replies = self.statuses.iter().map(|status| (status.to_string(), reply.clone()));
        OperationBuilder::new()
            .summary(Some(self.summary))
            .parameters(Some(in_path.chain(in_query)))
            .request_body(body)
            .responses(Responses::from_iter(replies))
            .securities((!self.needs_key).then(|| [SecurityRequirement::default()]))
    }
}

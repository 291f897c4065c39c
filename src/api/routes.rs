//! One API's routes and its OpenAPI document, built together so that they cannot drift apart.

use std::sync::Arc;

use axum::{Router, middleware};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{
        Components, Content, Info, OpenApi, Paths, Ref, RefOr, Response, ResponseBuilder,
        path::Operation,
        schema::{KnownFormat, ObjectBuilder, Schema, SchemaFormat, Type},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};
use utoipa_axum::router::UtoipaMethodRouter;

use super::problem::{self, Renderer};
use crate::service::Service;

pub struct Routes {
    name: &'static str,
    router: Router<Arc<Service>>,
    paths: Paths,
    components: Components,
    info: Info,
    error: Response,
    render_problem: Renderer,
}

pub struct Document {
    /// As in `/openapi/<name>.json`.
    pub name: &'static str,
    pub openapi: OpenApi,
}

/// Bytes, for the document's sake.
pub struct Binary;

impl ToSchema for Binary {}

impl PartialSchema for Binary {
    fn schema() -> RefOr<Schema> {
        let binary = SchemaFormat::KnownFormat(KnownFormat::Binary);
        ObjectBuilder::new().schema_type(Type::String).format(Some(binary)).into()
    }
}

impl Routes {
    /// `E` is the schema of what `render_problem` writes.
    pub fn new<E: ToSchema>(name: &'static str, title: &str, render_problem: Renderer) -> Self {
        let mut components = Components::new();
        components.add_security_scheme("key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
        let mut schemas = vec![(E::name().into_owned(), E::schema())];
        E::schemas(&mut schemas);
        components.schemas.extend(schemas);
        let body = Content::new(Some(Ref::from_schema_name(E::name())));
        let error = ResponseBuilder::new().description("A refusal, with its reason").content("application/json", body);
        let info = Info::new(title, env!("CARGO_PKG_VERSION"));
        Self {
            name,
            router: Router::new(),
            paths: Paths::new(),
            components,
            info,
            error: error.build(),
            render_problem,
        }
    }

    /// Takes the handlers of one path, from `utoipa_axum::routes!`. An operation needs a key unless it says
    /// `security(())`.
    pub fn with(mut self, (schemas, mut paths, handlers): UtoipaMethodRouter<Arc<Service>>) -> Self {
        self.components.schemas.extend(schemas);
        for (path, item) in &mut paths.paths {
            self.router = self.router.route(&mount_point(path), handlers.clone());
            let operations =
                [&mut item.get, &mut item.head, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete];
            for (method, operation) in ["get", "head", "post", "put", "patch", "delete"].into_iter().zip(operations) {
                if let Some(operation) = operation {
                    complete(operation, method, path, &self.error);
                }
            }
        }
        self.paths.merge(paths);
        self
    }

    pub fn finish(self) -> (Router<Arc<Service>>, Document) {
        let renderer = self.render_problem;
        let render = middleware::map_response(move |response| async move { problem::render(response, renderer) });
        let mut openapi = OpenApi::new(self.info, self.paths);
        openapi.components = Some(self.components);
        openapi.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);
        (self.router.layer(render), Document { name: self.name, openapi })
    }
}

fn complete(operation: &mut Operation, method: &str, path: &str, error: &Response) {
    // One handler may serve several paths, so its name is no unique id.
    let words = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    operation.operation_id = Some([method].into_iter().chain(words).collect::<Vec<_>>().join("_"));
    operation.responses.responses.insert("default".to_owned(), RefOr::T(error.clone()));
}

/// A last parameter named `path` takes slashes. axum cannot match `{id}:verb`, so that is mounted at `{id}/@verb`.
fn mount_point(path: &str) -> String {
    path.replace("{path}", "{*path}").replace(':', "/@")
}

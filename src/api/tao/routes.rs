//! Every route of every dialect.

use axum::{
    http::{Method, StatusCode},
    response::Response,
};

use super::{
    Dialect::{self, Orgs, User, Users, V2},
    automl,
    base_models::{self, Publication},
    bulk,
    call::{Call, Message, Refusal, Result},
    datasets::{self, DatasetFields, DatasetView},
    discovery, files, job_list,
    job_view::JobView,
    jobs::{self, Resume},
    listing,
    login::{self, Identity, Login},
    model_view::ModelView,
    models::{self, ModelFields},
    placement::{self, GpuType},
    search_view, specs,
    submit::{self, NewChain, NewFlatJob, NewJob},
    table::{Route, Shape},
    workspaces::{self, WorkspaceFields, WorkspaceView},
};

const GET: Method = Method::GET;
const POST: Method = Method::POST;
const PUT: Method = Method::PUT;
const PATCH: Method = Method::PATCH;
const DELETE: Method = Method::DELETE;

pub fn of(dialect: Dialect) -> Vec<Route> {
    let (base, datasets, models) = match dialect {
        User => ("/api/v1/user/{user}", "dataset", "model"),
        Users => ("/api/v1/users/{user}", "datasets", "experiments"),
        Orgs => ("/api/v1/orgs/{org}", "datasets", "experiments"),
        V2 => ("/api/v2/orgs/{org}", "datasets", "experiments"),
    };
    let (datasets, models) = (format!("{base}/{datasets}"), format!("{base}/{models}"));
    let mut table = Table { dialect, base, routes: Vec::new() };
    table.login();
    table.datasets(&datasets);
    if dialect == V2 {
        table.flat_jobs();
    } else {
        table.models(&models);
        table.nested_jobs(&format!("{datasets}/{{dataset}}"));
        table.nested_jobs(&format!("{models}/{{model}}"));
    }
    if dialect >= Orgs {
        table.base_models(&if dialect == V2 { format!("{base}/jobs") } else { models });
        table.workspaces();
        table.discovery();
        table.in_bulk();
        table.only_in_nvidias_cloud();
    }
    table.routes
}

struct Table {
    dialect: Dialect,
    base: &'static str,
    routes: Vec<Route>,
}

impl Table {
    fn add(&mut self, routes: impl IntoIterator<Item = Route>) {
        self.routes.extend(routes);
    }

    fn add_in(&mut self, dialects: &[Dialect], routes: impl IntoIterator<Item = Route>) {
        if dialects.contains(&self.dialect) {
            self.add(routes);
        }
    }

    /// `resource/verb` up to 5.2, and then `resource:verb`.
    fn verb(&self, resource: &str, verb: &str) -> String {
        format!("{resource}{}{verb}", if self.dialect == User { '/' } else { ':' })
    }

    fn list_of(&self, key: &'static str, item: Shape) -> Shape {
        if self.dialect >= Orgs { Shape::Page(key, Box::new(item)) } else { item.array() }
    }

    fn login(&mut self) {
        let path = if self.dialect == V2 { "/api/v2/login" } else { "/api/v1/login" };
        let login = Route::open(POST, path, "Trade a key for a token", login::with_key_in_body);
        let login = if matches!(self.dialect, Users | Orgs) { login.served_elsewhere() } else { login };
        self.add([login.takes(Shape::of::<Login>()).gives(200, Shape::of::<Identity>()).or_status(201)]);
        let old = Route::open(GET, "/api/v1/login/{key}", "Log in as 4.0 and 5.0 do", login::with_key_in_path);
        self.add_in(&[User], [old.gives(200, Shape::of::<Identity>())]);
    }

    fn datasets(&mut self, all: &str) {
        let (one, fields, view) = (&format!("{all}/{{dataset}}"), Shape::of::<DatasetFields>, Shape::of::<DatasetView>);
        self.add([
            Route::new(GET, all, "List datasets", datasets::list)
                .query(listing::PARAMETERS)
                .gives(200, self.list_of("datasets", view())),
            Route::new(POST, all, "Create a dataset", datasets::create).takes(fields()).gives(201, view()),
            Route::new(GET, one, "Read a dataset", datasets::show).gives(200, view()),
            Route::new(PUT, one, "Change a dataset", datasets::update).takes(fields()).gives(200, view()),
            Route::new(PATCH, one, "Change a dataset", datasets::update).takes(fields()).gives(200, view()),
            Route::new(DELETE, one, "Delete a dataset", datasets::delete).gives(200, view()),
        ]);
        let upload = Route::new(POST, self.verb(one, "upload"), "Add an archive's files", datasets::upload);
        self.add_in(&[User, Users], [upload.takes(Shape::Upload).gives(201, Shape::of::<Message>())]);
    }

    fn models(&mut self, all: &str) {
        let (one, fields, view) = (&format!("{all}/{{model}}"), Shape::of::<ModelFields>, Shape::of::<ModelView>);
        let base = self.base;
        self.add([
            Route::new(GET, all, "List models", models::list)
                .query(listing::PARAMETERS)
                .gives(200, self.list_of("experiments", view())),
            Route::new(POST, all, "Create a model", models::create).takes(fields()).gives(201, view()),
            Route::new(GET, one, "Read a model", models::show).gives(200, view()),
            Route::new(PUT, one, "Change a model", models::update).takes(fields()).gives(200, view()),
            Route::new(PATCH, one, "Change a model", models::update).takes(fields()).gives(200, view()),
            Route::new(DELETE, one, "Delete a model and its jobs", models::delete).gives(200, view()),
        ]);
        let schema = Route::new(
            GET,
            format!("{base}/specs/{{action}}/schema"),
            "A network's spec schema",
            specs::schema_of_network,
        );
        self.add([schema.query(&["network", "train_datasets"])]);
        let of_base = format!("{one}/specs/{{action}}/schema:base");
        self.add_in(&[Orgs], [Route::new(GET, of_base, "A base model's spec schema", specs::schema_of_base)]);
        self.add_in(
            &[Orgs],
            [Route::new(GET, format!("{base}:gpu_types"), "GPU types by platform id", placement::gpu_types)],
        );
    }

    /// Version 1: the specs and jobs of one dataset or model.
    fn nested_jobs(&mut self, owner: &str) {
        let spec = &format!("{owner}/specs/{{action}}");
        let all = &format!("{owner}/{}", if self.dialect == User { "job" } else { "jobs" });
        self.add([Route::new(GET, format!("{spec}/schema"), "An action's spec schema and defaults", specs::schema)]);
        self.add_in(
            &[User],
            [
                Route::new(GET, spec, "Read a saved spec", specs::show),
                Route::new(POST, spec, "Save a spec", specs::save).takes(Shape::Object).gives(201, Shape::Object),
                Route::new(PUT, spec, "Change a saved spec", specs::update).takes(Shape::Object),
                Route::new(POST, all, "Submit a chain of jobs", submit::chain)
                    .takes(Shape::of::<NewChain>())
                    .gives(201, Shape::String.array()),
            ],
        );
        let single = Route::new(POST, all, "Submit a job", submit::single);
        self.add_in(&[Users, Orgs], [single.takes(Shape::of::<NewJob>()).gives(201, Shape::String)]);
        self.add_in(
            &[Orgs],
            [
                Route::new(GET, format!("{all}/{{job}}/schema"), "A job's spec and its schema", specs::schema_of_job),
                Route::new(POST, format!("{owner}:cancel_all_jobs"), "Cancel its jobs", bulk::cancel_jobs)
                    .gives(200, Shape::of::<Message>()),
            ],
        );
        self.jobs(all);
    }

    fn flat_jobs(&mut self) {
        let (all, view) = (&format!("{}/jobs", self.base), Shape::of::<JobView>);
        self.add([
            Route::new(POST, all, "Submit a job", submit::flat).takes(Shape::of::<NewFlatJob>()).gives(201, view()),
            Route::new(PATCH, format!("{all}/{{job}}"), "Change a job's model", jobs::update)
                .takes(Shape::of::<ModelFields>())
                .gives(200, view()),
            Route::new(GET, format!("{all}:schema"), "An action's spec schema and defaults", specs::schema_by_query)
                .query(&["action", "network_arch", "base_experiment_id", "job_id"]),
            Route::new(GET, format!("{all}:gpu_types"), "GPU types", placement::gpu_types)
                .gives(200, Shape::of::<GpuType>().array()),
            Route::new(
                GET,
                format!("{}/automl:get_param_details", self.base),
                "Ranges that AutoML searches",
                automl::parameter_details,
            )
            .query(&["network_arch", "parameters"])
            .gives(200, Shape::of::<automl::ParameterDetails>()),
        ]);
        self.jobs(all);
    }

    fn jobs(&mut self, all: &str) {
        let (one, view) = (&format!("{all}/{{job}}"), Shape::of::<JobView>);
        let archive = || Shape::Bytes("application/gzip");
        let log = if self.dialect == V2 { format!("{one}:logs") } else { format!("{one}/logs") };
        self.add([
            Route::new(GET, all, "List jobs", job_list::list)
                .query(listing::PARAMETERS)
                .gives(200, self.list_of("jobs", view())),
            Route::new(GET, one, "Read a job", jobs::show).query(&["return_specs"]).gives(200, view()),
            Route::new(DELETE, one, "Delete a job, its results and its log", jobs::delete),
            Route::new(POST, self.verb(one, "cancel"), "Cancel a job", jobs::cancel),
            Route::new(POST, self.verb(one, "resume"), "Run a job again from its last checkpoint", jobs::resume)
                .takes(Shape::of::<Resume>()),
            Route::new(GET, self.verb(one, "list_files"), "List a job's files", files::list)
                .query(&["retrieve_logs", "retrieve_specs"])
                .gives(200, Shape::String.array()),
            Route::new(
                GET,
                self.verb(one, "download"),
                "Download results and log, with HEAD and Range",
                files::download,
            )
            .gives(200, archive()),
            Route::new(
                GET,
                self.verb(one, "download_selective_files"),
                "Download some of a job's files",
                files::download_some,
            )
            .query(&["file_lists", "best_model", "latest_model", "tar_files"])
            .gives(200, archive()),
        ]);
        let copy = if self.dialect == V2 { view() } else { Shape::String };
        self.add_in(
            &[Orgs, V2],
            [
                Route::new(POST, format!("{one}:pause"), "Pause a job", jobs::pause).gives(200, Shape::of::<Message>()),
                Route::new(POST, format!("{one}:retry"), "Submit a copy of a failed or canceled job", jobs::retry)
                    .gives(201, copy),
                Route::new(GET, log, "The log so far", files::log)
                    .query(&["automl_experiment_index"])
                    .gives(200, Shape::Bytes("text/plain")),
                Route::new(GET, format!("{one}:events"), "What the program has reported", jobs::events)
                    .query(&[jobs::TRIAL_NUMBER])
                    .gives(200, Shape::of::<jobs::Events>()),
                for_many(DELETE, all, "Delete several jobs", bulk::delete_jobs),
            ],
        );
        let details = Route::new(GET, format!("{one}:automl_details"), "A search's trials", search_view::details);
        self.add_in(&[Orgs], [details.gives(200, Shape::of::<search_view::Details>())]);
    }

    fn workspaces(&mut self) {
        let all = &format!("{}/workspaces", self.base);
        let (one, fields, view) =
            (&format!("{all}/{{workspace}}"), Shape::of::<WorkspaceFields>, Shape::of::<WorkspaceView>);
        self.add([
            Route::new(GET, all, "List workspaces", workspaces::list)
                .query(listing::PARAMETERS)
                .gives(200, self.list_of("workspaces", view())),
            Route::new(POST, all, "Create a workspace", workspaces::create).takes(fields()).gives(201, view()),
            Route::new(GET, one, "Read a workspace", workspaces::show).gives(200, view()),
            Route::new(PUT, one, "Change a workspace", workspaces::update).takes(fields()).gives(200, view()),
            Route::new(PATCH, one, "Change a workspace", workspaces::update).takes(fields()).gives(200, view()),
            Route::new(DELETE, one, "Delete a workspace", workspaces::delete).gives(200, Shape::of::<Message>()),
        ]);
        let gpu_types = Route::new(
            GET,
            format!("{one}/gpu_types"),
            "GPU types, which are the same for every workspace",
            placement::gpu_types,
        );
        self.add_in(&[V2], [gpu_types.gives(200, Shape::of::<GpuType>().array())]);
    }

    fn base_models(&mut self, collection: &str) {
        let (list, job) = match self.dialect {
            V2 => (format!("{collection}:list_base_experiments"), format!("{collection}/{{job}}")),
            _ => (format!("{collection}:base"), format!("{collection}/{{model}}/jobs/{{job}}")),
        };
        self.add([
            Route::new(GET, list, "List the models that training can start from", base_models::list)
                .query(listing::PARAMETERS)
                .gives(200, self.list_of("experiments", Shape::of::<ModelView>())),
            Route::new(
                POST,
                format!("{job}:publish_model"),
                "Add a job's checkpoint to that list",
                base_models::publish,
            )
            .takes(Shape::of::<Publication>())
            .gives(200, Shape::of::<Message>()),
        ]);
        self.add(self.and_post(DELETE).into_iter().map(|method| {
            Route::new(method, format!("{job}:remove_published_model"), "Undo publishing", base_models::withdraw)
                .gives(200, Shape::of::<Message>())
        }));
        self.add(self.and_post(GET).into_iter().map(|method| {
            Route::new(method, format!("{job}:get_epoch_numbers"), "The epochs that were saved", jobs::epoch_numbers)
                .gives(200, Shape::of::<jobs::EpochNumbers>())
        }));
    }

    /// For the routes that NVIDIA's server has under one method, and its document of version 1 under POST.
    fn and_post(&self, method: Method) -> Vec<Method> {
        if self.dialect == Orgs { vec![method, POST] } else { vec![method] }
    }

    fn discovery(&mut self) {
        let base = self.base;
        let version = match self.dialect {
            V2 => Route::open(GET, "/api/v2/version", "The server's version", discovery::version_2),
            _ => Route::open(GET, "/api/v1/version", "The server's version", discovery::version_1),
        };
        let in_workspace = format!("{base}/workspaces/{{workspace}}:get_datasets");
        self.add([
            version.gives(200, Shape::of::<discovery::Version>()),
            Route::new(GET, in_workspace, "Find datasets in the bucket's data/", discovery::datasets_in_workspace)
                .query(&["dataset_type", "dataset_format", "dataset_intention"])
                .gives(200, Shape::of::<discovery::FoundDatasets>()),
        ]);
        self.add(self.and_post(GET).into_iter().map(|method| {
            Route::new(method, format!("{base}/datasets:get_formats"), "A dataset type's formats", discovery::formats)
                .query(&["dataset_type"])
                .gives(200, Shape::of::<discovery::Formats>())
        }));
    }

    fn in_bulk(&mut self) {
        let base = self.base;
        let at = |path: &str| format!("{base}/{path}");
        self.add([
            for_many(DELETE, &at("datasets"), "Delete several datasets", bulk::delete_datasets),
            for_many(DELETE, &at("workspaces"), "Delete several workspaces", bulk::delete_workspaces),
        ]);
        self.add_in(
            &[Orgs],
            [
                for_many(DELETE, &at("experiments"), "Delete several models and their jobs", bulk::delete_models),
                for_many(POST, &at("datasets:cancel_all_jobs"), "Cancel their jobs", bulk::cancel_jobs_of_datasets),
                for_many(POST, &at("experiments:cancel_all_jobs"), "Cancel their jobs", bulk::cancel_jobs_of_models),
            ],
        );
    }

    fn only_in_nvidias_cloud(&mut self) {
        let (backups, servers, others): (&[_], &[_], &[_]) = match self.dialect {
            V2 => (
                &["workspaces:backup", "workspaces:restore"],
                &[
                    (POST, "inference_microservices:start"),
                    (POST, "inference_microservices/{job}:inference"),
                    (GET, "inference_microservices/{job}:status"),
                    (DELETE, "inference_microservices/{job}:stop"),
                ],
                &["jobs:load_airgapped"],
            ),
            _ => (
                &["workspaces/{workspace}/backup", "workspaces/{workspace}/restore"],
                &[
                    (POST, "experiments/{model}/inference_microservice/start"),
                    (POST, "experiments/{model}/jobs/{job}/inference_microservice/inference"),
                    (GET, "experiments/{model}/jobs/{job}/inference_microservice/status"),
                    (POST, "experiments/{model}/jobs/{job}/inference_microservice/stop"),
                ],
                &["experiments:load_airgapped"],
            ),
        };
        let base = self.base;
        let refused = |route: Route| route.gives(501, Shape::of::<super::call::ErrorBody>());
        self.add(
            backups.iter().map(|path| refused(Route::new(POST, format!("{base}/{path}"), "Not supported", no_backup))),
        );
        self.add(servers.iter().map(|(method, path)| {
            refused(Route::new(method.clone(), format!("{base}/{path}"), "Not supported", no_serving))
        }));
        self.add(
            others
                .iter()
                .map(|path| refused(Route::new(POST, format!("{base}/{path}"), "Not supported", no_model_import))),
        );
        self.add_in(&[Orgs], [refused(Route::new(POST, format!("{base}/super_endpoint"), "Not supported", no_tunnel))]);
    }
}

fn for_many<F>(method: Method, path: &str, summary: &'static str, handler: fn(Call) -> F) -> Route
where
    F: Future<Output = Result<Response>> + Send + 'static,
{
    Route::new(method, path, summary, handler).takes(Shape::of::<bulk::Ids>()).gives(200, Shape::of::<bulk::Results>())
}

fn not_supported(what: &str, instead: &str) -> Result<Response> {
    Err(Refusal(StatusCode::NOT_IMPLEMENTED, format!("{what} is not supported by taod; {instead}")))
}

async fn no_backup(_: Call) -> Result<Response> {
    not_supported("backing up or restoring through a workspace", "an admin can run `taod backup`")
}

async fn no_serving(_: Call) -> Result<Response> {
    not_supported("an inference microservice", "run the `inference` action, or export the model and serve it elsewhere")
}

async fn no_model_import(_: Call) -> Result<Response> {
    not_supported(
        "loading pretrained models from a bucket",
        "an admin can PUT the files to /taod/v1/models/ID/weights/NAME",
    )
}

async fn no_tunnel(_: Call) -> Result<Response> {
    not_supported("the tunnel of NVIDIA Cloud Functions", "call each route directly")
}

//! The catalogue from request to command line, on its real files.

mod every_action;
mod families;
mod fitting;
mod generated;
mod gpus;
mod inputs;
mod outcomes;
mod parsers;
mod release_7;
mod requests;
mod site;

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::prepare::Prepared;
use super::*;
use crate::domain::{
    program::GpuView,
    resources::{Device, Resources},
};

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| Catalog::load(None, None).unwrap());

/// A request and its surroundings, with one dataset in every role.
struct Job {
    network: Arc<Network>,
    action: String,
    spec: Value,
    spec_text: Option<&'static str>,
    gpus: Option<u32>,
    nodes: Option<u32>,
    pool_has_gpus: bool,
    trusted: bool,
    classes: Classes,
    view: GpuView,
    devices: Vec<Device>,
    key: &'static str,
    results: Files,
    ancestors: Vec<Ancestor>,
    pending: bool,
    pretrained: Vec<Weights>,
    datasets: Vec<DatasetInput>,
    mpirun_args: Vec<String>,
}

/// `what` is `RELEASE NETWORK ACTION`; a dataset type may stand for the network.
fn job(what: &str) -> Job {
    let [release, name, action] = what.split(' ').collect::<Vec<_>>()[..] else { panic!("{what}") };
    job_of(CATALOG.network(release, name).or_else(|_| CATALOG.dataset_type(release, name)).unwrap(), action)
}

fn job_of(network: Arc<Network>, action: &str) -> Job {
    let formats = network.actions().find(|known| known.name == action).map(|known| &known.definition.formats);
    let format = formats.and_then(|formats| formats.first()).map_or("default", String::as_str);
    Job {
        datasets: Role::ALL.map(|role| dataset(role, role.source(), format)).into(),
        network,
        action: action.to_owned(),
        spec: json!({}),
        spec_text: None,
        gpus: None,
        nodes: None,
        pool_has_gpus: true,
        trusted: true,
        classes: Classes::default(),
        view: GpuView::Isolated,
        devices: Vec::new(),
        key: "secret",
        results: files("/job", ""),
        ancestors: Vec::new(),
        pending: false,
        pretrained: Vec::new(),
        mpirun_args: Vec::new(),
    }
}

/// As a client sends it: with the whole default spec, after the jobs that it needs.
fn usual(what: &str) -> Job {
    let Job { network, action, .. } = job(what);
    every_action::usual_job(&network, network.action(&action).unwrap())
}

fn files(dir: &str, names: &str) -> Files {
    Files { dir: dir.into(), names: names.split_whitespace().map(str::to_owned).collect() }
}

fn dataset(role: Role, name: &str, format: &str) -> DatasetInput {
    let (dir, derived) = (format!("/data/{name}").into(), format!("/derived/{name}").into());
    let (label, format) = (format!("dataset `{name}`"), format.to_owned());
    let (entries, index) = (Vec::new(), Some(format!("/derived/{name}/labels/index.jsonl").into()));
    DatasetInput { role, label, format, dir, derived, is_converted: true, entries, clean_classes: None, index }
}

impl Job {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn spec(self, spec: Value) -> Self {
        self.with(|job| job.spec = spec)
    }

    /// Adds the next older ancestor, with the default spec of its action.
    fn after(mut self, action: &str, names: &str) -> Self {
        let spec = self.network.action(action).map(|action| action.fitted_spec(&self.classes)).unwrap_or_default();
        let files = files(&format!("/{action}"), names);
        self.ancestors.push(Ancestor { action: action.to_owned(), files, spec, epoch: None });
        self
    }

    /// Follows a training, its export, and the engine that was built from that.
    fn on_engine(mut self) -> Self {
        self.ancestors.clear();
        let job = self.after("gen_trt_engine", "model.engine").after("export", "model.onnx");
        job.after("train", "train/epoch_1.pth spec.txt classmap.json")
    }

    fn prepare(&self) -> Result<Prepared, String> {
        let (action, mut spec) = (self.network.action(&self.action)?, self.spec.clone());
        action.take_unchosen(&mut spec, &self.classes, true);
        action.prepare(&Submission {
            spec: &spec,
            spec_text: self.spec_text,
            gpus: self.gpus,
            nodes: self.nodes,
            pool_has_gpus: self.pool_has_gpus,
            trained_on_cpu: false,
            trusted: self.trusted,
            classes: &self.classes,
            parent_action: self.ancestors.first().map(|parent| parent.action.as_str()),
        })
    }

    fn launch(&self) -> Result<Invocation, String> {
        let Prepared { spec, gpus, nodes } = self.prepare()?;
        let action = self.network.action(&self.action)?;
        action.launch(&Context {
            spec: &spec,
            unchosen: &action.take_unchosen(&mut self.spec.clone(), &self.classes, true),
            spec_text: self.spec_text,
            resources: &Resources { gpus, nodes, cpus: None, memory_mb: None, gpu_type: None, time_limit: None },
            gpu_view: self.view,
            devices: &self.devices,
            encryption_key: self.key,
            metric: None,
            results: &self.results,
            ancestors: &self.ancestors,
            ancestors_pending: self.pending,
            pretrained: &self.pretrained,
            datasets: &self.datasets,
            trainer_dir: Path::new("/trainer"),
            python: None,
            mpirun_args: &self.mpirun_args,
        })
    }

    fn command(&self) -> String {
        self.launch().unwrap().program.argv.join(" ")
    }

    fn text(&self) -> String {
        self.launch().unwrap().spec_text.unwrap()
    }

    /// The YAML that the trainer gets, read back.
    fn yaml(&self) -> Value {
        serde_saphyr::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    fn is_refused(&self, because: &str) {
        let error = self.launch().expect_err(because);
        assert!(error.contains(because), "`{because}` is not in: {error}");
    }
}

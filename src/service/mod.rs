//! The use cases. Each takes the caller and checks its access, so that no dialect has to.

mod chores;
mod dataset_summary;
mod datasets;
mod deliveries;
mod error;
mod guessing;
mod intake;
mod jobs;
mod launch;
mod models;
mod outcome;
mod outputs;
mod pools;
mod publishing;
mod pulls;
mod request_checks;
mod resumable_uploads;
mod retention;
mod search;
mod sources;
mod specs;
mod submit;
mod transfers;
mod uploads;
mod users;
mod waiting;
mod weights;
mod weights_fetch;
mod workspaces;

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    catalog::Catalog,
    config::Config,
    diagnosis::Diagnoser,
    domain::{
        about::{self, About},
        ids::UserId,
        user::Caller,
    },
    logs,
    metrics::Metrics,
    progress,
    remote::vault::Vault,
    storage::Layout,
    store::Store,
};

pub use dataset_summary::DatasetSummary;
pub use datasets::NewDataset;
pub use deliveries::deliver_first;
pub use error::{Error, Result};
pub use launch::Plan;
pub use models::NewModel;
pub use outcome::Judgement;
pub use outputs::{Log, LogRequest};
pub use pools::{GpuUsage, Pool, PoolStatus};
pub use resumable_uploads::UploadProgress;
pub use search::SearchReport;
pub use sources::SourceRequest;
pub use submit::{JobRequest, TaskRequest};
pub use users::{UserChanges, install_admin, nullable};
pub use waiting::JobReport;
pub use workspaces::NewBucket;

pub struct Service {
    pub config: Config,
    pub store: Store,
    pub layout: Layout,
    pub catalog: Catalog,
    pub pools: BTreeMap<String, Pool>,
    pub identity: Identity,
    pub metrics: Metrics,
    /// Ends the loops, and the requests that would otherwise wait for a job.
    pub shutdown: CancellationToken,
    diagnoser: Diagnoser,
    vault: Vault,
    logs: logs::Hub,
    progress: progress::Cache,
    intake: intake::Intake,
    chores: Notify,
    guesses: std::sync::Mutex<guessing::Guesses>,
}

/// Which server this is, among replicas.
pub struct Identity {
    pub host: String,
    /// The host and the address that it listens on.
    pub server: String,
}

impl Service {
    pub fn new(
        config: Config,
        store: Store,
        layout: Layout,
        vault: Vault,
        pools: BTreeMap<String, Pool>,
        identity: Identity,
    ) -> anyhow::Result<Arc<Self>> {
        let catalog = Catalog::load(config.catalog_dir.as_deref(), config.registry.as_deref())?;
        let releases = &config.tao.releases;
        for release in [&releases.user, &releases.users, &releases.orgs, &releases.v2] {
            catalog.release(release).map_err(|why| anyhow::anyhow!("[tao.releases]: {why}"))?;
        }
        Ok(Arc::new(Self {
            catalog,
            diagnoser: Diagnoser::load(config.diagnosis_rules.as_deref())?,
            config,
            store,
            layout,
            vault,
            pools,
            identity,
            metrics: Metrics::default(),
            shutdown: CancellationToken::new(),
            logs: logs::Hub::default(),
            progress: progress::Cache::default(),
            intake: intake::Intake::default(),
            chores: Notify::new(),
            guesses: std::sync::Mutex::default(),
        }))
    }

    /// Runs file work off the async threads.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let service = self.clone();
        tokio::task::spawn_blocking(move || work(&service)).await.map_err(anyhow::Error::from)?
    }
}

fn require_admin(caller: &Caller, deed: &str) -> Result<()> {
    if caller.user.admin { Ok(()) } else { Err(Error::Forbidden(format!("only an admin may {deed}"))) }
}

fn require_owner(caller: &Caller, owner: UserId, thing: &str) -> Result<()> {
    if owner.0.is_nil() {
        return Err(Error::Forbidden(format!("this {thing} is built in; create your own, with this as `pretrained`")));
    }
    if caller.user.acts_for(owner) {
        return Ok(());
    }
    Err(Error::Forbidden(format!("this {thing} is public, but only its owner may change it or run its jobs")))
}

/// Whose private objects a list may show: `None` for everyone's.
fn scope(caller: &Caller) -> Option<UserId> {
    (!caller.user.admin).then_some(caller.user.id)
}

fn check_about(caller: &Caller, about: &About, was_public: bool) -> Result<()> {
    about::check_name("name", &about.name).and(about::check_environment(&about.env)).map_err(Error::Invalid)?;
    if about.public && !was_public && !caller.user.is_trusted() {
        return Err(Error::Forbidden("only admins and trusted users may publish; leave `public` false".to_owned()));
    }
    Ok(())
}

fn require_deletable(about: &About, thing: &str) -> Result<()> {
    let guard = match about {
        About { read_only: true, .. } => "read_only",
        About { public: true, .. } => "public",
        _ => return Ok(()),
    };
    Err(Error::Conflict(format!("the {thing} is {guard}; set `{guard}` to false before deleting it")))
}

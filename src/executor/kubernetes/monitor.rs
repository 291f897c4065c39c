//! Background work, on every replica: the cluster's health and nodes, and a watch on our pods.
//!
//! The watch is only a hint to look again, so nothing is lost when it breaks.

use std::{
    path::{Component, Path},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use serde::Deserialize;
use tokio::{sync::watch, time};
use tokio_util::task::AbortOnDropHandle;

use super::{
    client::{Client, Error, Kind},
    manifest::{ATTEMPT_DIR_ANNOTATION, INSTALLATION_LABEL},
    nodes::Nodes,
    objects::{Job, Pod},
    records,
    settings::Settings,
};
use crate::executor::{Site, Unreachable};

const PROBE_INTERVAL: Duration = Duration::from_secs(3);
const NODES_INTERVAL: Duration = Duration::from_secs(30);
/// A connection that died silently is replaced after this long.
const WATCH_LIFETIME: Duration = Duration::from_secs(300);

#[derive(Clone, Default)]
pub struct Cluster {
    pub fault: Option<Unreachable>,
    /// As last read.
    pub nodes: Arc<Nodes>,
}

pub struct Monitor {
    /// Selects this installation's objects.
    pub selector: String,
    cluster: watch::Receiver<Option<Cluster>>,
    changed: Arc<AtomicBool>,
    site: Site,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Monitor {
    pub fn start(client: &Client, settings: &Settings, site: &Site) -> Self {
        let selector = format!("{INSTALLATION_LABEL}={}", site.installation);
        let node_selector: Vec<_> =
            settings.node_selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let (publish, cluster) = watch::channel(None);
        let changed = Arc::<AtomicBool>::default();
        let tasks = [
            tokio::spawn(probe(client.clone(), selector.clone(), node_selector.join(","), publish, site.clone())),
            tokio::spawn(watch_pods(client.clone(), selector.clone(), changed.clone(), site.clone())),
        ];
        Self { selector, cluster, changed, site: site.clone(), _tasks: tasks.map(AbortOnDropHandle::new) }
    }

    /// Waits only for the very first probe.
    pub async fn cluster(&self) -> Cluster {
        let mut receiver = self.cluster.clone();
        let first = receiver.wait_for(Option::is_some).await.ok().and_then(|cluster| cluster.clone());
        first.unwrap_or_default()
    }

    pub fn nodes(&self) -> Arc<Nodes> {
        self.cluster.borrow().as_ref().map(|cluster| cluster.nodes.clone()).unwrap_or_default()
    }

    pub fn note_change(&self) {
        note_change(&self.changed, &self.site);
    }

    /// Whether anything has changed since the last call.
    pub fn take_change(&self) -> bool {
        self.changed.swap(false, Ordering::SeqCst)
    }
}

fn note_change(changed: &AtomicBool, site: &Site) {
    changed.store(true, Ordering::SeqCst);
    site.wake.notify_one();
}

async fn probe(
    client: Client,
    selector: String,
    node_selector: String,
    publish: watch::Sender<Option<Cluster>>,
    site: Site,
) {
    let mut cluster = Cluster::default();
    let mut nodes_read: Option<Instant> = None;
    loop {
        let was_down = cluster.fault.is_some();
        // Version 0 is answered from the API server's cache.
        let query = [("labelSelector", selector.as_str()), ("resourceVersion", "0"), ("limit", "1")];
        cluster.fault = client.list::<Job>(Kind::Jobs, &query).await.err().map(Unreachable::from);
        if cluster.fault.is_none() && nodes_read.is_none_or(|at| at.elapsed() > NODES_INTERVAL) {
            nodes_read = Some(Instant::now());
            match client.list(Kind::Nodes, &[("labelSelector", &node_selector), ("resourceVersion", "0")]).await {
                Ok(nodes) => cluster.nodes = Arc::new(Nodes(nodes)),
                Err(error) if error.has_code(403) => cluster.nodes = Arc::default(),
                Err(error) => tracing::warn!(pool = site.pool, %error, "cannot list the nodes"),
            }
        }
        publish.send_replace(Some(cluster.clone()));
        if was_down != cluster.fault.is_some() {
            site.wake.notify_one();
        }
        time::sleep(PROBE_INTERVAL).await;
    }
}

async fn watch_pods(client: Client, selector: String, changed: Arc<AtomicBool>, site: Site) {
    #[derive(Deserialize)]
    struct Change {
        #[serde(rename = "type")]
        kind: String,
        object: Pod,
    }
    loop {
        let watch = async {
            let mut lines = pin!(client.watch_pods(&selector).await?);
            while let Some(Ok(line)) = lines.next().await {
                note_change(&changed, &site);
                if let Ok(change) = serde_json::from_str::<Change>(&line)
                    && change.kind == "ADDED"
                {
                    remove_if_stray(&client, &change.object, &site.data_dir).await?;
                }
            }
            Ok::<(), Error>(())
        };
        if let Ok(Err(error)) = time::timeout(WATCH_LIFETIME, watch).await {
            tracing::debug!(pool = site.pool, %error, "the watch on pods broke");
        }
        time::sleep(Duration::from_secs(1)).await;
    }
}

/// A server that created a Job too late deletes it itself. If it dies first, the pod would hold its GPUs for ever.
async fn remove_if_stray(client: &Client, pod: &Pod, data_dir: &Path) -> Result<(), Error> {
    let dir = pod.metadata.annotations.get(ATTEMPT_DIR_ANNOTATION).map(Path::new);
    let dir = dir.filter(|dir| dir.components().all(|part| matches!(part, Component::Normal(_))));
    let (Some(name), Some(uid), Some(dir)) = (pod.job_name(), pod.job_uid(), dir) else { return Ok(()) };
    let dir = data_dir.join(dir);
    match tokio::task::spawn_blocking(move || records::read_claim(&dir)).await {
        Ok(Ok(Some(claim))) if !claim.is_held_by(uid) => client.delete_job(name, uid).await,
        _ => Ok(()),
    }
}

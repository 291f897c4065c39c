//! Sends a job's results and log to its model's workspace, between the end of its program and the end of the job.
//!
//! The files stay in the data folder, so a failed delivery loses nothing. A journal beside the log names what has
//! been sent, so a delivery that is started again sends only the rest.

use std::{
    collections::HashSet,
    fs::{self, File, OpenOptions},
    io::Write,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};

use super::runner::{Intent, Intents};
use crate::{
    domain::{
        cause,
        failure::Finding,
        job::Job,
        lifecycle::{DeliveryUpdate, Input},
        source::{TransferProgress, TransferStep},
        time::Timestamp,
        workspace::Workspace,
    },
    engine::{
        Engine, Result,
        sources::RESULTS_FOLDER,
        transition::{self, destination},
    },
    remote::{self, BucketClient, Fault, Meter},
    storage::{Entry, Folder, Found},
    store::Fence,
    sys::{
        files::{blocking, if_present},
        tasks,
    },
};

/// TAO's name.
const LOG_NAME: &str = "microservices_log.txt";
const UPLOADS_AT_ONCE: usize = 3;
/// Each report is a line of the job's timeline, so they come ever more slowly.
const FIRST_REPORT: Duration = Duration::from_secs(1);
const SLOWEST_REPORT: Duration = Duration::from_secs(60);

struct Parcel {
    name: String,
    size: u64,
    modified: Timestamp,
    /// Where it is read from.
    from: (Folder, String),
}

struct Gathered {
    parcels: Vec<Parcel>,
    left_out: usize,
    journal: Arc<File>,
    /// The journal's lines so far.
    journalled: HashSet<String>,
}

#[derive(Clone)]
pub struct Deliveries {
    pub engine: Arc<Engine>,
    pub fence: Fence,
}

#[async_trait]
impl Intents for Deliveries {
    async fn wanted(&self) -> Result<Vec<Intent>> {
        let intent = |job: Job| Intent {
            key: format!("{}/{}", job.id, job.status.attempts),
            owner: Some(job.owner),
            work: self.clone().deliver(job).boxed(),
        };
        Ok(self.engine.store.read().jobs_to_deliver().await?.into_iter().map(intent).collect())
    }
}

impl Deliveries {
    async fn deliver(self, job: Job) -> Result<()> {
        let workspace = destination(&mut self.engine.store.read(), &job).await?;
        let Some((workspace, bucket)) = workspace.as_ref().and_then(|found| Some((found, found.bucket.as_ref()?)))
        else {
            return self.save(&job, DeliveryUpdate::Done("the model has no bucket any more".to_owned())).await;
        };
        let (folder, meter) = (format!("{RESULTS_FOLDER}/{}", job.id), Meter::default());
        let uri = bucket.provider.uri(&bucket.name, &folder);
        let sent = tokio::select! {
            sent = remote::guarded(self.send_results(&job, workspace, &folder, &meter)) => sent,
            never = self.report_delivery(&job, &meter) => match never {},
        };
        let update = match sent {
            Ok(0) => DeliveryUpdate::Done(format!("results sent to {uri}")),
            Ok(left_out) => DeliveryUpdate::Done(format!(
                "results sent to {uri}, but for {left_out} that the list of the job's files names as skipped"
            )),
            Err(fault) => {
                let finding = Finding::new(cause::RESULTS_UPLOAD, format!("cannot send the results to {uri}: {fault}"));
                tracing::info!(job = %job.id, why = finding.evidence, "a delivery failed");
                DeliveryUpdate::Failed(self.engine.explain_finding(finding))
            }
        };
        self.save(&job, update).await
    }

    async fn save(&self, job: &Job, update: DeliveryUpdate) -> Result<()> {
        let mut session = self.engine.store.write_fenced(&self.fence).await?;
        let is_same_attempt = |stored: &Job| stored.status.attempts == job.status.attempts;
        transition::apply_if(&mut session, job.id, Input::Delivery(update), &is_same_attempt).await?;
        Ok(session.commit().await?)
    }

    async fn report_delivery(&self, job: &Job, meter: &Meter) -> std::convert::Infallible {
        let mut pause = FIRST_REPORT;
        loop {
            tokio::time::sleep(pause).await;
            pause = SLOWEST_REPORT.min(pause * 2);
            // If this cannot be recorded, neither can the outcome, which says so.
            let _ = self.save(job, DeliveryUpdate::Progress(meter.read())).await;
        }
    }

    /// Gives how many things among the results are no file that can be sent.
    async fn send_results(
        &self,
        job: &Job,
        workspace: &Workspace,
        folder: &str,
        meter: &Meter,
    ) -> remote::Result<usize> {
        meter.update(|progress| progress.step = TransferStep::Listing);
        let client = self.engine.bucket_client(workspace, None, self.engine.config.transfer_retries)?;
        let listed = job.clone();
        let gathered = self.engine.blocking(move |engine| Ok(gather_parcels(engine, &listed))).await;
        let Gathered { parcels, left_out, journal, journalled } =
            gathered.map_err(|error| Fault::new(error.to_string()))??;
        let (step, total_files) = (TransferStep::Copying, parcels.len() as u64);
        let total_bytes = Some(parcels.iter().map(|parcel| parcel.size).sum());
        meter.update(|progress| *progress = TransferProgress { step, total_files, total_bytes, ..*progress });

        // The journal alone will not do: objects may have been deleted, or the workspace changed.
        let there = if journalled.is_empty() { Vec::new() } else { client.list(folder, u64::MAX).await? };
        let there: HashSet<_> = there.into_iter().map(|object| (object.key, object.size)).collect();
        let (client, journal, journalled, there) = (&client, &journal, &journalled, &there);
        let uploads = stream::iter(parcels).map(|parcel| async move {
            let (key, size) = (format!("{folder}/{}", parcel.name), parcel.size);
            let line = format!("{} {key:?} {size} {}", workspace.id, parcel.modified);
            if journalled.contains(&line) && there.contains(&(key.clone(), size)) {
                meter.update(|progress| progress.bytes += size);
            } else {
                send(client, &key, &parcel, meter).await.map_err(|fault| fault.context(&parcel.name))?;
                // A line that is lost only has the file sent twice.
                let journal = journal.clone();
                let _ = blocking(move || (&*journal).write_all(format!("{line}\n").as_bytes())).await;
            }
            meter.update(|progress| progress.files += 1);
            remote::Result::Ok(())
        });
        uploads.buffer_unordered(UPLOADS_AT_ONCE).try_collect().await.map(|()| left_out)
    }
}

async fn send(client: &BucketClient, key: &str, parcel: &Parcel, meter: &Meter) -> remote::Result<()> {
    let (folder, name) = parcel.from.clone();
    let opened = tasks::off_thread(move || folder.open_file(&name)).await;
    client.upload(key, opened.map_err(std::io::Error::from)??, parcel.size, meter).await
}

/// Blocks. A bucket has no links, so one is sent as the file that it leads to.
fn gather_parcels(engine: &Engine, job: &Job) -> std::io::Result<Gathered> {
    let (mut parcels, mut left_out) = (Vec::new(), 0);
    if let Some(results) = if_present(Folder::open(&engine.layout.results(job)))? {
        for found in results.walk() {
            match found? {
                Found::Entry(entry) if entry.is_dir || entry.path == LOG_NAME => {}
                Found::Entry(Entry { path, version, .. }) => {
                    let from = (results.clone(), path.clone());
                    parcels.push(Parcel { name: path, size: version.size, modified: version.modified, from });
                }
                Found::Skipped(_) => left_out += 1,
            }
        }
    }
    let (records, log) = (engine.layout.job_folder(job.id), engine.layout.log(job.id));
    fs::create_dir_all(&records)?;
    if let Some(found) = if_present(fs::metadata(&log))? {
        let from = (Folder::open(&records)?, log.file_name().unwrap_or_default().to_string_lossy().into_owned());
        parcels.push(Parcel { name: LOG_NAME.to_owned(), size: found.len(), modified: found.modified()?.into(), from });
    }
    let journal = OpenOptions::new().create(true).append(true).open(records.join("delivered"))?;
    let lines = String::from_utf8_lossy(&fs::read(records.join("delivered"))?).lines().map(str::to_owned).collect();
    Ok(Gathered { parcels, left_out, journal: Arc::new(journal), journalled: lines })
}

//! What a job has produced: its log, progress, results and launch plan.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::sync::CancellationToken;

use super::{Error, Plan, Result, Service};
use crate::{
    catalog::Files,
    domain::{
        ids::JobId,
        job::{Job, Task},
        user::Caller,
    },
    logs,
    progress::Progress,
    storage::{self, Entry, FileChunks, Folder},
    sys::{files::if_present, names::check_relative_name},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct LogRequest {
    pub offset: u64,
    /// Begin with this many last lines, but not before `offset`.
    pub tail: Option<u64>,
    /// Go on until the job has ended.
    pub follow: bool,
}

pub struct Log {
    /// Of the first byte.
    pub offset: u64,
    /// Known unless the log is followed.
    pub length: Option<u64>,
    /// Ends in an error if it is cut short, so that a client can tell that from the job's end.
    pub bytes: BoxStream<'static, io::Result<Bytes>>,
}

impl Service {
    pub async fn log(self: &Arc<Self>, caller: &Caller, id: JobId, request: LogRequest) -> Result<Log> {
        let job = self.job(caller, id).await?;
        let opened = self.blocking(move |service| {
            let path = service.layout.log(id);
            let Some(file) = if_present(File::open(&path))? else { return Ok(None) };
            let tail = request.tail.map(|lines| logs::tail_offset(&path, lines)).transpose()?;
            Ok(Some((file.metadata()?.len(), tail, file)))
        });
        let opened = opened.await?;
        let (size, tail) = opened.as_ref().map_or((0, None), |(size, tail, _)| (*size, *tail));
        let offset = request.offset.max(tail.unwrap_or(0));
        if request.follow && !job.status.state.has_ended() {
            return Ok(Log { offset, length: None, bytes: self.follow(id, offset) });
        }
        let offset = offset.min(size);
        let bytes = match opened {
            Some((.., file)) => storage::read_ahead(Box::new(FileChunks::new(file, offset..size))),
            None => stream::empty().boxed(),
        };
        Ok(Log { offset, length: Some(size - offset), bytes })
    }

    fn follow(self: &Arc<Self>, id: JobId, offset: u64) -> BoxStream<'static, io::Result<Bytes>> {
        let (service, job_ended) = (self.clone(), CancellationToken::new());
        let witness = job_ended.clone();
        let ended = async move {
            if service.shutdown.run_until_cancelled(service.job_ends(id)).await.is_some() {
                witness.cancel();
            }
        };
        let cut_short = stream::once(async move { !job_ended.is_cancelled() })
            .filter_map(|cut| async move { cut.then(|| Err(io::Error::other("the server is shutting down"))) });
        self.logs.follow(self.layout.log(id), offset, ended).chain(cut_short).boxed()
    }

    /// `None` until the job has begun to write it.
    pub async fn log_file(self: &Arc<Self>, caller: &Caller, id: JobId) -> Result<Option<File>> {
        self.job(caller, id).await?;
        self.blocking(move |service| Ok(if_present(File::open(service.layout.log(id)))?)).await
    }

    pub async fn progress(self: &Arc<Self>, caller: &Caller, id: JobId) -> Result<Arc<Progress>> {
        let job = self.job(caller, id).await?;
        self.blocking(move |service| Ok(service.read_progress(&job).unwrap_or_default())).await
    }

    /// Blocks. Whatever a job did to its status file, the worst outcome is no progress.
    pub(super) fn read_progress(&self, job: &Job) -> Option<Arc<Progress>> {
        self.progress.read(job.id, self.open_status_file(job)?).ok()
    }

    pub(super) fn open_status_file(&self, job: &Job) -> Option<File> {
        let results = Folder::open(&self.layout.results(job)).ok()?;
        job.status_files.iter().find_map(|name| results.open_file(name).ok())
    }

    /// `None` until the job has started.
    pub async fn results(self: &Arc<Self>, caller: &Caller, id: JobId) -> Result<Option<Folder>> {
        let dir = self.layout.results(&self.job(caller, id).await?);
        self.blocking(move |_| Ok(if_present(Folder::open(&dir))?)).await
    }

    /// The path in a job's results of its best checkpoint, or else of its latest.
    pub async fn checkpoint(self: &Arc<Self>, caller: &Caller, id: JobId, best: bool) -> Result<String> {
        let job = self.job(caller, id).await?;
        let missing = Error::missing("checkpoint in the results of job", id);
        let Task::Action(task) = self.stored_work(id).await?.task else { return Err(missing) };
        let network = self.network_of_task(&task).map_err(Error::Invalid)?;
        let entries = self.entries(self.results(caller, id).await?).await?;
        let names = entries.into_iter().filter(|entry| !entry.is_dir).map(|entry| entry.path).collect();
        self.blocking(move |service| {
            let epoch = service.best_epoch(&job, task.metric.as_deref(), &network).filter(|_| best);
            let (action, files) =
                (network.action(&task.action).map_err(Error::Invalid)?, Files { names, ..Files::default() });
            action.checkpoint(&files, epoch).map(str::to_owned).ok_or(missing)
        })
        .await
    }

    /// Everything in a folder, at any depth.
    pub async fn entries(self: &Arc<Self>, folder: Option<Folder>) -> Result<Vec<Entry>> {
        self.blocking(move |_| Ok(folder.map(|folder| folder.list()).transpose()?.unwrap_or_default())).await
    }

    /// A link that leads out of the folder is as good as missing.
    pub async fn file_in(self: &Arc<Self>, folder: Option<Folder>, path: String) -> Result<File> {
        check_relative_name(&path).map_err(Error::Invalid)?;
        let missing = Error::missing("file", format_args!("{path:?}"));
        self.blocking(move |_| {
            match folder.ok_or(ErrorKind::NotFound.into()).and_then(|folder| folder.open_file(&path)) {
                Ok(file) => Ok(file),
                Err(error) => match Error::from(error) {
                    passing @ Error::Unavailable(_) => Err(passing),
                    _ => Err(missing),
                },
            }
        })
        .await
    }

    /// The plan of the latest attempt, or for a job that has had none, of its first.
    pub async fn plan(self: &Arc<Self>, caller: &Caller, id: JobId) -> Result<Plan> {
        let job = self.job(caller, id).await?;
        let stored = self.blocking(move |service| Ok(if_present(fs::read(service.layout.plan(id)))?)).await?;
        if let Some(plan) = stored.and_then(|json| serde_json::from_slice(&json).ok()) {
            return Ok(plan);
        }
        self.first_plan(job, &self.stored_work(id).await?).await
    }
}

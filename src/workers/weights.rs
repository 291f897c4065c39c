//! Fetches pretrained weights from NGC into the cache, while the jobs that need them wait in the queue.
//!
//! The server fetches, not the job: a waiting job holds no GPU, compute nodes need no internet, and the NGC key
//! reaches no job. Every replica does this; a file lock keeps two from fetching the same model.

use std::{
    collections::{BTreeSet, HashSet},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::FutureExt;

use super::runner::{Intent, Intents};
use crate::{
    domain::ids::ModelId,
    engine::{Engine, Error, Result},
    remote::Ngc,
    storage::archive::Staged,
    sys::files::{FileLock, holds_files, remove_tree},
};

const LOCK_RETRY: Duration = Duration::from_millis(500);
/// An upload or a download that has not grown for this long will not be taken up again.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct Weights {
    pub engine: Arc<Engine>,
}

#[async_trait]
impl Intents for Weights {
    async fn wanted(&self) -> Result<Vec<Intent>> {
        // Any number of jobs may wait for the same models.
        let lists: BTreeSet<_> =
            self.engine.store.read().weights_wanted().await?.into_iter().map(|wanted| wanted.models).collect();
        let intent = |models: Vec<ModelId>| Intent {
            key: format!("{models:?}"),
            owner: None,
            work: self.clone().fetch_and_answer(models).boxed(),
        };
        Ok(lists.into_iter().map(intent).collect())
    }

    async fn tidy(&self, _wanted: HashSet<String>) {
        let tidied = self.engine.blocking(|engine| {
            for entry in fs::read_dir(engine.weights_scratch()?)?.flatten() {
                let inside = fs::read_dir(entry.path()).into_iter().flatten().flatten();
                let written = inside.filter_map(|file| file.metadata().ok()?.modified().ok()).max();
                if written.is_some_and(|written| written.elapsed().is_ok_and(|age| age > ABANDONED)) {
                    remove_tree(&entry.path())?;
                }
            }
            Ok(())
        });
        if let Err(error) = tidied.await {
            tracing::warn!(%error, "cannot remove weights that never arrived whole; will try again");
        }
    }
}

impl Weights {
    async fn fetch_and_answer(self, models: Vec<ModelId>) -> Result<()> {
        let mut problem = None;
        for model in models.iter().filter_map(|id| self.engine.built_in_model(*id, None)) {
            let Some(built_in) = model.built_in else { continue };
            if let Err(error) = self.fetch(&built_in.ngc_path).await {
                problem = Some(format!("cannot fetch {} (model {}): {error:#}", built_in.ngc_path, model.id));
                break;
            }
        }
        let mut session = self.engine.store.write().await?;
        for wanted in session.weights_wanted().await?.iter().filter(|wanted| wanted.models == models) {
            session.answer_weights(wanted, problem.as_ref()).await?;
        }
        Ok(session.commit().await?)
    }

    /// What has arrived stays in the scratch folder until it is whole, so a later try goes on from there.
    async fn fetch(&self, ngc_path: &str) -> anyhow::Result<()> {
        let dir = self.engine.layout.fetched_weights(ngc_path);
        let (lock, scratch) = loop {
            let dir = dir.clone();
            match self.engine.blocking(move |engine| Ok(claim(engine, &dir)?)).await? {
                Claim::AlreadyFetched => return Ok(()),
                Claim::Ours(lock, scratch) => break (lock, scratch),
                Claim::Busy => tokio::time::sleep(LOCK_RETRY).await,
            }
        };
        tracing::info!(ngc_path, "fetching pretrained weights");
        let config = &self.engine.config;
        let ngc = Ngc {
            url: config.ngc_url.as_deref(),
            key: config.ngc_key.as_ref(),
            max_bytes: config.limits.max_upload_bytes,
            retries: config.transfer_retries,
        };
        ngc.fetch(ngc_path, &scratch.join(Staged::FILES), &scratch).await?;
        let placed = self.engine.blocking(move |_| {
            let placed = Staged::laid_out(&scratch).and_then(|staged| staged.move_to(&dir)).map_err(Error::from);
            remove_tree(&scratch)?;
            drop(lock);
            placed.map(drop)
        });
        Ok(placed.await?)
    }
}

enum Claim {
    AlreadyFetched,
    /// With the folder to download into.
    Ours(FileLock, PathBuf),
    Busy,
}

/// Blocks.
fn claim(engine: &Engine, dir: &Path) -> io::Result<Claim> {
    if holds_files(dir) {
        return Ok(Claim::AlreadyFetched);
    }
    let scratch = engine.weights_scratch()?.join(dir.file_name().unwrap_or_default());
    Ok(match FileLock::try_take(&scratch.with_added_extension("lock"))? {
        None => Claim::Busy,
        Some(_) if holds_files(dir) => Claim::AlreadyFetched,
        Some(lock) => fs::create_dir_all(&scratch).map(|()| Claim::Ours(lock, scratch))?,
    })
}

//! The answers to the most frequent reads, kept until the next commit.
//!
//! Only for SQLite, where this process makes every write, so a kept answer is exactly the one that the database
//! would give. On Postgres another replica may write at any time, and every read goes to the database.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures_util::future::BoxFuture;

use super::{JobFilter, Result, Session, Store};
use crate::domain::{
    dataset::Dataset,
    ids::{DatasetId, JobId, ModelId},
    job::Job,
    model::Model,
    user::Caller,
};

/// About 5 MB.
const MAX_ROWS: usize = 8192;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Question {
    Caller(String),
    Dataset(DatasetId),
    Model(ModelId),
    Job(JobId),
    Jobs(Box<JobFilter>),
}

#[derive(Default)]
pub(super) struct Memo(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// Moves when a commit begins and when it ends, so an answer that was read across one is not kept.
    generation: u64,
    commits_in_flight: usize,
    rows: usize,
    answers: HashMap<Question, Arc<dyn Any + Send + Sync>>,
}

impl Memo {
    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nothing is kept or served from here until `commit` has finished.
    pub(super) async fn across<T>(&self, commit: impl Future<Output = T>) -> T {
        {
            let mut kept = self.kept();
            kept.commits_in_flight += 1;
            kept.forget();
        }
        let outcome = commit.await;
        let mut kept = self.kept();
        kept.commits_in_flight -= 1;
        kept.forget();
        outcome
    }
}

impl Kept {
    fn forget(&mut self) {
        self.generation += 1;
        self.rows = 0;
        self.answers.clear();
    }
}

impl Store {
    async fn recall<T: Clone + Send + Sync + 'static>(
        &self,
        question: Question,
        rows: fn(&T) -> usize,
        ask: impl FnOnce(Session) -> BoxFuture<'static, Result<T>>,
    ) -> Result<T> {
        let (generation, known) = {
            let kept = self.memo.kept();
            (kept.generation, kept.answers.get(&question).cloned())
        };
        if let Some(answer) = known.as_deref().and_then(|known| known.downcast_ref::<T>()) {
            return Ok(answer.clone());
        }
        let answer = ask(self.read().await?).await?;
        let mut kept = self.memo.kept();
        let is_current = !self.is_shared() && kept.generation == generation && kept.commits_in_flight == 0;
        if is_current && (1..=MAX_ROWS / 2).contains(&rows(&answer)) {
            if kept.rows + rows(&answer) > MAX_ROWS {
                kept.forget();
            }
            kept.rows += rows(&answer);
            kept.answers.insert(question, Arc::new(answer.clone()));
        }
        Ok(answer)
    }

    pub async fn caller(&self, hash: String) -> Result<Option<Caller>> {
        self.recall(Question::Caller(hash.clone()), found, |mut db| Box::pin(async move { db.caller(&hash).await }))
            .await
    }

    pub async fn dataset(&self, id: DatasetId) -> Result<Option<Dataset>> {
        self.recall(Question::Dataset(id), found, |mut db| Box::pin(async move { db.dataset(id).await })).await
    }

    pub async fn model(&self, id: ModelId) -> Result<Option<Model>> {
        self.recall(Question::Model(id), found, |mut db| Box::pin(async move { db.model(id).await })).await
    }

    pub async fn job(&self, id: JobId) -> Result<Option<Job>> {
        self.recall(Question::Job(id), found, |mut db| Box::pin(async move { db.job(id).await })).await
    }

    pub async fn jobs(&self, filter: JobFilter) -> Result<Vec<Job>> {
        let question = Question::Jobs(Box::new(filter.clone()));
        self.recall(question, Vec::len, |mut db| Box::pin(async move { db.jobs(&filter).await })).await
    }
}

fn found<T>(row: &Option<T>) -> usize {
    row.is_some().into()
}

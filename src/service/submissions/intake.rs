//! Stores jobs that have passed their checks.
//!
//! Jobs that take the same locks would wait for each other anyway, so those that arrive while one is being written
//! share the next transaction, and its one flush. Nobody is answered before that flush.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::sync::oneshot;

use crate::{
    domain::{
        ids::{DatasetId, JobId, ModelId, UserId},
        job::Job,
        model::Model,
    },
    engine::launch::Draft,
    service::{Error, JobRequest, Result, Submissions},
    store::{NewJob, Receipt, Session},
    sys::tasks,
};

/// Keeps a transaction short.
const MOST_AT_ONCE: usize = 32;

/// What a job refers to, and so what must not be deleted while it is stored.
#[derive(Clone, PartialEq, Eq, Hash)]
struct References {
    owner: UserId,
    model: Option<ModelId>,
    parent: Option<JobId>,
    datasets: Vec<DatasetId>,
}

impl References {
    fn of(Draft { job, work }: &Draft) -> Self {
        Self { owner: job.owner, model: job.model(), parent: job.parent, datasets: work.task.datasets() }
    }

    async fn lock(&self, session: &mut Session) -> Result<()> {
        if let Some(id) = self.model {
            session.lock_model(id).await?.ok_or_else(|| Error::missing("model", id))?;
        }
        if let Some(id) = self.parent {
            session.lock_job(id).await?.ok_or_else(|| Error::missing("job", id))?;
        }
        for &id in &self.datasets {
            session.lock_dataset(id).await?.ok_or_else(|| Error::missing("dataset", id))?;
        }
        Ok(())
    }
}

struct Arrival {
    draft: Draft,
    receipt: Option<Receipt>,
    answer: oneshot::Sender<Result<bool>>,
}

/// A line exists for as long as a task is storing it.
#[derive(Default)]
pub struct Intake(Mutex<HashMap<References, Vec<Arrival>>>);

impl Intake {
    fn lines(&self) -> MutexGuard<'_, HashMap<References, Vec<Arrival>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next_batch(&self, references: &References) -> Option<Vec<Arrival>> {
        let mut lines = self.lines();
        let line = lines.get_mut(references)?;
        if line.is_empty() {
            lines.remove(references);
            return None;
        }
        Some(line.drain(..line.len().min(MOST_AT_ONCE)).collect())
    }
}

impl Submissions<'_> {
    /// False if the receipt's key has been used before.
    pub(in crate::service) async fn enqueue(&self, draft: Draft, receipt: Option<Receipt>) -> Result<bool> {
        let (answer, answered) = oneshot::channel();
        let (references, arrival) = (References::of(&draft), Arrival { draft, receipt, answer });
        match self.access.service.intake.lines().entry(references) {
            Entry::Occupied(mut line) => line.get_mut().push(arrival),
            Entry::Vacant(place) => {
                let (access, references) = (self.access.clone(), place.key().clone());
                tasks::spawn(async move { access.submissions().store_line(references).await });
                place.insert(vec![arrival]);
            }
        }
        answered.await.map_err(anyhow::Error::from)?
    }

    async fn store_line(&self, references: References) {
        while let Some(batch) = self.access.service.intake.next_batch(&references) {
            let outcomes = self.store_batch(&references, &batch).await;
            let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); batch.len()]);
            for (arrival, outcome) in batch.into_iter().zip(outcomes) {
                // An error means that the client has gone.
                let _ = arrival.answer.send(outcome);
            }
        }
    }

    async fn store_batch(&self, references: &References, batch: &[Arrival]) -> Result<Vec<Result<bool>>> {
        let mut session = self.engine.store.write().await?;
        let room = self.engine.room_in_queue(&mut session, references.owner).await?;
        references.lock(&mut session).await?;
        let (admitted, refused) = batch.split_at(room.for_some_of(batch.len()));
        let new = admitted.iter().map(|Arrival { draft, receipt, .. }| NewJob {
            job: &draft.job,
            work: &draft.work,
            receipt: receipt.as_ref(),
        });
        let inserted = session.insert_jobs(new.collect()).await?;
        session.commit().await?;
        let outcomes = admitted.iter().map(|arrival| Ok(inserted.contains(&arrival.draft.job.id)));
        Ok(outcomes.chain(refused.iter().map(|_| Err(room.refusal()))).collect())
    }

    /// Stores a [new model](crate::service::Models::unsaved) with its first job, or neither.
    pub async fn submit_with_model(&self, model: Model, request: JobRequest) -> Result<Job> {
        // Tried and rolled back first, since a fault of the model says more than the job's fault that follows from it.
        self.access.models().insert(&mut self.engine.store.write().await?, &model).await?;
        let (draft, _) = self.check(request, &[], Some(&model)).await?;
        let mut session = self.engine.store.write().await?;
        self.engine.room_in_queue(&mut session, draft.job.owner).await?.check()?;
        // Locks in the order that every submission takes them.
        References { model: None, datasets: Vec::new(), ..References::of(&draft) }.lock(&mut session).await?;
        self.access.models().insert(&mut session, &model).await?;
        session.insert_job(&draft.job, &draft.work).await?;
        session.commit().await?;
        Ok(draft.job)
    }

    /// Queues all of them or none.
    pub async fn submit_drafts(&self, mut drafts: Vec<Draft>) -> Result<Vec<Job>> {
        let jobs = drafts.iter().map(|draft| draft.job.clone()).collect();
        if drafts.len() == 1 {
            return self.enqueue(drafts.remove(0), None).await.map(|_| jobs);
        }
        let mut session = self.engine.store.write().await?;
        for draft in &drafts {
            self.engine.room_in_queue(&mut session, draft.job.owner).await?.check()?;
            References::of(draft).lock(&mut session).await?;
            session.insert_job(&draft.job, &draft.work).await?;
        }
        session.commit().await?;
        Ok(jobs)
    }
}

//! The job that a request follows, and what it takes from that job.

use crate::{
    catalog::Action,
    domain::{
        ids::{JobId, ModelId},
        job::{ActionTask, Job, Task, Work},
        lifecycle::State,
    },
    engine::{launch::Draft, search::work_for_children},
    service::{Error, JobRequest, Result, Submissions},
};

impl Submissions<'_> {
    /// For a request that names an action and, in `field`, its parent, but no model.
    pub async fn model_of_parent(&self, field: &str, parent: JobId) -> Result<ModelId> {
        let job = self.access.jobs().get(parent).await.map_err(|error| error.in_field(field))?;
        job.model().ok_or_else(|| {
            Error::Invalid(format!("`{field}`: job {parent} belongs to no model, so give `model` or `dataset` too"))
        })
    }

    /// It may be one of the `earlier` drafts.
    pub(super) async fn parent_for(&self, request: &JobRequest, earlier: &[Draft]) -> Result<Option<Job>> {
        let Some(id) = request.after else { return Ok(None) };
        if let Some(draft) = earlier.iter().find(|draft| draft.job.id == id) {
            return Ok(Some(draft.job.clone()));
        }
        let field = if request.takes_stopped_parent { "from" } else { "after" };
        let parent = self.access.jobs().get(id).await.map_err(|error| error.in_field(field))?;
        if request.takes_stopped_parent {
            check_has_stopped(&parent).map_err(|why| Error::Conflict(format!("`from`: job {id} {why}")))?;
        }
        Ok(Some(parent))
    }

    /// The parent's action as far as it bears on this one. A training merely waits for one of another network.
    pub(super) async fn action_followed<'a>(
        &self,
        action: &Action,
        task: &ActionTask,
        parent: Option<&'a Job>,
    ) -> Result<Option<&'a str>> {
        let Some(parent) = parent else { return Ok(None) };
        let is_other = action.continues_trainings()
            && self.task_of(parent).await?.is_some_and(|theirs| theirs.network != task.network);
        Ok(parent.action.as_deref().filter(|_| !is_other))
    }

    /// Gives a training that starts from its parent's checkpoint the settings that the checkpoint was made for. They
    /// are stored as its own, so that the jobs after it find them.
    pub(super) async fn continue_training(
        &self,
        action: &Action,
        task: &mut ActionTask,
        parent: Option<&Job>,
        is_from: bool,
    ) -> Result<()> {
        let Some(parent) = parent.filter(|_| action.continues_trainings() && task.spec_text.is_none()) else {
            return Ok(());
        };
        match self.task_of(parent).await? {
            Some(theirs) if theirs.network == task.network && theirs.action == task.action => {
                task.spec = action.continuing(&theirs.spec, &task.spec);
            }
            // `after` may be there only to make it wait, and `from` cannot.
            _ if is_from => {
                return Err(Error::Invalid(format!(
                    "`from`: {action} can start only from a training of {}, and job {} is not one",
                    task.network, parent.id
                )));
            }
            _ => {}
        }
        Ok(())
    }

    /// `None` for a command, and for a draft.
    async fn task_of(&self, job: &Job) -> Result<Option<Box<ActionTask>>> {
        Ok(match work_for_children(&mut self.engine.store.read(), job).await? {
            Some(Work { task: Task::Action(task), .. }) => Some(task),
            _ => None,
        })
    }
}

/// One that is stopping will do, so that a script can cancel a job and go on from it at once.
fn check_has_stopped(Job { status, .. }: &Job) -> std::result::Result<(), String> {
    if !status.state.is_at_rest() && status.state != State::Stopping {
        Err(format!("is {}; cancel or pause it first, or give it as `after` to wait for it", status.state.name()))
    } else if status.attempts == 0 {
        Err("never started, so it has no results".to_owned())
    } else if status.expired {
        Err("has no results any more; they were removed, as `retention.results_days` asks".to_owned())
    } else {
        Ok(())
    }
}

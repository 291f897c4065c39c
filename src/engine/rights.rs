//! Whether a job's owner may run it. Rights can be taken away while a job waits, so this is asked at submission,
//! after each such change, and again at each launch.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Engine, Pool, Result, transition};
use crate::domain::{
    cause,
    failure::Finding,
    job::{Job, Task, Work},
    lifecycle::{Input, State},
    user::User,
};

/// Variables that only prove who a program is to a service. They choose neither code, nor a path, nor a host.
const PLAIN_CREDENTIALS: [&str; 6] =
    ["HF_TOKEN", "NGC_API_KEY", "TAO_API_KEY", "WANDB_API_KEY", "CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY"];

impl Engine {
    /// Why the owner may not, if so. The owner, not the caller: an admin may submit to a model whose `env` an
    /// untrusted user wrote.
    pub fn denial<'a>(&'a self, job: &'a Job, work: &'a Work) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(async move {
            let mut session = self.store.read();
            let Some(owner) = session.user(job.owner).await?.filter(|owner| !owner.disabled) else {
                return Ok(Some("the job's owner is disabled".to_owned()));
            };
            for id in work.task.datasets() {
                if session.dataset(id).await?.is_some_and(|set| !set.about.public && !owner.acts_for(set.owner)) {
                    return Ok(Some(format!("dataset {id} is another user's, and is not public")));
                }
            }
            for &id in work.task.pretrained() {
                if session.model(id).await?.is_some_and(|model| !model.about.public && !owner.acts_for(model.owner)) {
                    return Ok(Some(format!("the pretrained model {id} is another user's, and is not public")));
                }
            }
            Ok(self.pools.get(&job.pool).and_then(|pool| self.check_trust(&owner, pool, work).err()))
        })
    }

    /// Fails those of the jobs that have yet to start, or are searches, and that their owners may no longer run.
    /// With `lost_trust`, also those whose spec only a trusted user could have given.
    pub async fn withdraw_denied(self: &Arc<Self>, jobs: Vec<Job>, lost_trust: bool) -> Result<()> {
        let will_start_more =
            |job: &Job| job.status.state == State::Queued || (job.search.is_some() && job.status.attempt.is_some());
        for job in jobs.into_iter().filter(will_start_more) {
            let Some(work) = self.store.read().work(job.id).await? else { continue };
            let denial = self.denial(&job, &work).await?;
            let Some(why) = denial.or_else(|| lost_trust.then(|| self.untrusted_spec_refusal(&work))?) else {
                continue;
            };
            let finding = Finding::new(cause::NOT_ALLOWED, why);
            let input = match job.status.attempt {
                Some(attempt) => Input::Halt(attempt, self.explain_finding(finding)),
                None => Input::Abandon(self.explain_unstarted(job.id, finding).await?),
            };
            let mut session = self.store.write().await?;
            transition::apply(&mut session, job.id, input).await?;
            session.commit().await?;
        }
        Ok(())
    }

    /// A program that nothing confines has the server's own rights, so only trusted users may choose what it does.
    fn check_trust(&self, user: &User, pool: &Pool, work: &Work) -> std::result::Result<(), String> {
        if user.is_trusted() {
            return Ok(());
        }
        let image = match &work.task {
            Task::Command(command) => command.image.clone(),
            Task::Action(task) => self.network_of_task(task)?.action(&task.action)?.image.clone(),
        };
        if pool.executor.surroundings(image.as_deref()).confined {
            return match (&work.task, image) {
                (Task::Command(_), Some(image)) if !pool.config.allows_image(&image) => Err(format!(
                    "`image` {image:?} is not in `allow_images` of pool `{}`; ask an admin to add it",
                    pool.name
                )),
                _ => Ok(()),
            };
        }
        let field = match &work.task {
            Task::Command(_) => "`command`".to_owned(),
            Task::Action(task) if task.spec_text.is_some() => "`spec_text`".to_owned(),
            Task::Action(_) => match work.env.keys().find(|name| !PLAIN_CREDENTIALS.contains(&name.as_str())) {
                Some(name) => format!("{name} in `env`"),
                None => return Ok(()),
            },
        };
        Err(format!(
            "{field} is for trusted users here, because pool `{}` would run this job outside a container with the \
             server's own rights; use a pool and an image that confine it, or ask an admin to mark you `trusted`",
            pool.name
        ))
    }

    fn untrusted_spec_refusal(&self, work: &Work) -> Option<String> {
        let Task::Action(task) = &work.task else { return None };
        if task.spec_text.is_some() {
            return Some("`spec_text` is for trusted users".to_owned());
        }
        self.network_of_task(task).ok()?.action(&task.action).ok()?.check_untrusted(&task.spec).err()
    }
}

//! Reading and steering jobs.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    job_view::JobView,
    paging::{self, NoFilters},
    values::Span,
};
use crate::{
    api::extract::{Path, Query},
    domain::{
        filter::{Cursor, JobFilter},
        ids::{DatasetId, JobId, ModelId, UserId},
        job::{Event, Subject},
        lifecycle,
        search::Goal,
    },
    service::{Access, Error, JobReport, Result},
};

const DEFAULT_PAGE: u32 = 100;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filters {
    /// One state, or several with commas between.
    state: Option<String>,
    owner: Option<UserId>,
    model: Option<ModelId>,
    dataset: Option<DatasetId>,
    /// The jobs that follow this one.
    after: Option<JobId>,
    /// The trials of this search.
    search: Option<JobId>,
    /// False leaves out the trials of searches.
    trials: Option<bool>,
    pool: Option<String>,
    action: Option<String>,
    name: Option<String>,
    id_prefix: Option<String>,
    /// Gives each job its `best` value of this metric.
    metric: Option<String>,
    /// Needed unless `metric` has the name of a usual measure.
    #[param(inline)]
    goal: Option<Goal>,
    /// The `next` of the page before.
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
}

impl Filters {
    /// Asks for one more than the page, which shows whether another follows.
    fn into_filter(self, page: u32) -> Result<JobFilter> {
        let older_than = paging::page(self.cursor.as_deref(), Some(page))?.older_than;
        if self.model.is_some() && self.dataset.is_some() {
            return Err(Error::Invalid("give `model` or `dataset`, not both".to_owned()));
        }
        let state = |name: &str| {
            serde_json::from_value::<lifecycle::State>(name.into())
                .map_err(|why| Error::Invalid(format!("`state`: {why}")))
        };
        Ok(JobFilter {
            states: self.state.iter().flat_map(|names| names.split(',')).map(state).collect::<Result<_>>()?,
            owner: self.owner,
            subject: self.model.map(Subject::Model).or(self.dataset.map(Subject::Dataset)),
            parent: self.after,
            search: self.search,
            without_trials: self.trials == Some(false),
            pool: self.pool,
            action: self.action,
            name: self.name,
            id_prefix: self.id_prefix.map(|prefix| prefix.to_lowercase()),
            older_than,
            limit: Some(page + 1),
        })
    }
}

#[derive(Serialize, ToSchema)]
pub struct JobPage {
    jobs: Vec<JobView>,
    /// The cursor of the next page; null on the last.
    next: Option<String>,
    /// Which way `metric` is better.
    #[serde(skip_serializing_if = "Option::is_none")]
    goal: Option<Goal>,
}

/// List jobs, newest first
#[utoipa::path(get, path = "/taod/v1/jobs", tag = "jobs", params(Filters), responses((status = 200, body = JobPage)))]
pub async fn list(access: Access, Query(filters): Query<Filters>) -> Result<Json<JobPage>> {
    let page = filters.limit.unwrap_or(DEFAULT_PAGE);
    let metric = match (filters.metric.clone(), filters.goal) {
        (None, Some(_)) => return Err(Error::Invalid("`goal` goes only with `metric`".to_owned())),
        (None, None) => None,
        (Some(name), goal) => Some((Goal::for_metric(&name, goal, None).map_err(Error::Invalid)?, name)),
    };
    let mut jobs = access.jobs().list(filters.into_filter(page)?).await?;
    let more = jobs.len() > page as usize;
    jobs.truncate(page as usize);
    let next = jobs.last().filter(|_| more).map(|last| Cursor::from(last).to_string());
    let mut views = Vec::new();
    for report in access.jobs().reports(jobs).await? {
        let best = match &metric {
            Some((goal, name)) => access.jobs().best_value(&report, name, *goal).await?,
            None => None,
        };
        views.push(JobView::from(report).with_best(best));
    }
    Ok(Json(JobPage { jobs: views, next, goal: metric.map(|(goal, _)| goal) }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Patience {
    /// Answer as soon as the job has ended, or after this long.
    #[param(inline)]
    wait: Option<Span>,
}

/// Get a job, or wait for it to end
#[utoipa::path(get, path = "/taod/v1/jobs/{id}", tag = "jobs", params(("id" = JobId, Path), Patience),
    responses((status = 200, body = JobView)))]
pub async fn get(access: Access, Path(id): Path<JobId>, Query(patience): Query<Patience>) -> Result<Json<JobView>> {
    let patience = patience.wait.map(|span| span.0).unwrap_or_default();
    let job = access.jobs().wait(id, patience).await?;
    JobView::in_full(&access, job).await.map(Json)
}

/// Cancel a job; it is `stopping` until its processes are gone
#[utoipa::path(post, path = "/taod/v1/jobs/{id}/cancel", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, body = JobView)))]
pub async fn cancel(access: Access, Path(id): Path<JobId>) -> Result<Json<JobView>> {
    JobView::in_full(&access, access.jobs().cancel(id).await?).await.map(Json)
}

/// Stop a job and free its GPUs, to resume it later
#[utoipa::path(post, path = "/taod/v1/jobs/{id}/pause", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, body = JobView)))]
pub async fn pause(access: Access, Path(id): Path<JobId>) -> Result<Json<JobView>> {
    JobView::in_full(&access, access.jobs().pause(id).await?).await.map(Json)
}

/// Delete a job that is not running, with its results and log
#[utoipa::path(delete, path = "/taod/v1/jobs/{id}", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, description = "The job as it was", body = JobView)))]
pub async fn delete(access: Access, Path(id): Path<JobId>) -> Result<Json<JobView>> {
    Ok(Json(JobReport::bare(access.jobs().delete(id).await?).into()))
}

#[derive(Serialize, ToSchema)]
pub struct Timeline {
    events: Vec<Event>,
}

/// A job's timeline, oldest first
#[utoipa::path(get, path = "/taod/v1/jobs/{id}/events", tag = "jobs", params(("id" = JobId, Path)),
    responses((status = 200, body = Timeline)))]
pub async fn events(access: Access, Path(id): Path<JobId>, _: Query<NoFilters>) -> Result<Json<Timeline>> {
    Ok(Json(Timeline { events: access.jobs().events(id).await? }))
}

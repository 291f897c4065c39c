//! Reads a pool's queue and decides each job's next step.
//!
//! The scheduler acts on this, and the API explains from it, so the reason that a user reads is the real one.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use super::plan::{self, Live, Placement, Queued, Share, View};
use crate::{
    config::{Config, Limits},
    domain::{
        cause,
        failure::Finding,
        ids::{JobId, UserId},
        lifecycle::State,
        resources::Device,
        source::{Pull, dataset_unavailable},
        time::Timestamp,
    },
    store::{self, Neighbour, PoolReport, QueuedJob, Session},
};

/// GPU time older than this no longer counts against a user's share.
const FAIR_SHARE_WINDOW: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug)]
pub enum NextStep {
    Start(Vec<Device>),
    Wait { code: &'static str, reason: Arc<str> },
    Abandon(Finding),
}

fn wait(code: &'static str, reason: impl Into<Arc<str>>) -> NextStep {
    NextStep::Wait { code, reason: reason.into() }
}

/// A pool, as the database has it.
struct Place<'a> {
    name: &'a str,
    report: PoolReport,
    neighbours: Vec<Neighbour>,
}

impl<'a> Place<'a> {
    async fn read(session: &mut Session, name: &'a str) -> store::Result<Self> {
        let report = session.pool_report(name).await?;
        Ok(Self { name, neighbours: session.neighbours(name, &report).await?, report })
    }
}

pub(super) async fn decide(
    session: &mut Session,
    pool: &str,
    config: &Config,
    jobs: &[QueuedJob],
) -> store::Result<Vec<(JobId, NextStep)>> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let pool = Place::read(session, pool).await?;
    let mut steps = decide_alone(session, &pool, &config.limits, jobs).await?;
    // Or a stream of small jobs here would take each shared GPU as it came free. The older job goes first.
    for neighbour in pool.neighbours.iter().filter(|neighbour| config.pools.contains_key(&neighbour.pool)) {
        let Some(large) = first_reserving(session, &neighbour.pool, &config.limits).await? else { continue };
        let later: HashSet<_> = jobs.iter().filter(|job| job.queued_at > large.queued_at).map(|job| job.id).collect();
        let is_kept = |device: &Device| {
            neighbour.shared.iter().any(|(_, here)| *here == device.id)
                && !device.is_slice()
                && large.resources.gpu_type.as_ref().is_none_or(|kind| device.is_of_type(kind))
        };
        for (job, step) in &mut steps {
            if later.contains(job) && matches!(step, NextStep::Start(devices) if devices.iter().any(is_kept)) {
                let reason =
                    format!("the free GPUs are reserved for a larger, earlier job in pool `{}`", neighbour.pool);
                *step = wait("reservation", reason);
            }
        }
    }
    Ok(steps)
}

/// The first job of the pool that needs several GPUs, and lacks nothing else.
async fn first_reserving(session: &mut Session, pool: &str, limits: &Limits) -> store::Result<Option<QueuedJob>> {
    let mut jobs = session.queue(pool).await?;
    jobs.sort_by_key(|job| (job.created_at, job.id));
    let large: HashSet<_> = jobs.iter().filter(|job| job.resources.gpus > 1).map(|job| job.id).collect();
    let pool = Place::read(session, pool).await?;
    let first = decide_alone(session, &pool, limits, &jobs).await?.into_iter().find(|(job, step)| {
        large.contains(job) && matches!(step, NextStep::Start(_) | NextStep::Wait { code: "gpus", .. })
    });
    Ok(first.and_then(|(first, _)| jobs.into_iter().find(|job| job.id == first)))
}

/// In order: jobs that a cluster already holds, those that are ready, those that wait for an input.
async fn decide_alone(
    session: &mut Session,
    pool: &Place<'_>,
    limits: &Limits,
    jobs: &[QueuedJob],
) -> store::Result<Vec<(JobId, NextStep)>> {
    let Place { name, report, .. } = pool;
    let unreachable = report.problem.as_ref().map(|problem| format!("pool `{name}` is unreachable: {problem}"));
    let (mut steps, mut ready, mut held) = (Vec::new(), Vec::new(), Vec::new());
    for job in jobs {
        if let Some(note) = &job.handed_over {
            let pending = note.as_deref().unwrap_or("being handed to the cluster");
            steps.push((
                job.id,
                unreachable.as_deref().map_or_else(|| wait("cluster", pending), |why| wait("pool", why)),
            ));
        } else if let Some(step) = hold(job) {
            held.push((job.id, step));
        } else {
            ready.push(Queued {
                job: job.id,
                user: job.owner,
                priority: job.priority.into(),
                submitted_at: job.queued_at,
                resources: job.resources.clone(),
            });
        }
    }
    if !ready.is_empty() {
        steps.extend(place(session, pool, limits, unreachable, &ready).await?);
    }
    steps.extend(held);
    Ok(steps)
}

fn hold(job: &QueuedJob) -> Option<NextStep> {
    let parent_failed =
        |parent, how: &str| NextStep::Abandon(Finding::new(cause::PARENT_FAILED, format!("job {parent} {how}")));
    match job.parent.filter(|_| !job.may_follow) {
        None => match &job.weights {
            None => Some(wait("weights", "the server is fetching its pretrained weights")),
            Some(Err(problem)) => Some(NextStep::Abandon(Finding::new(cause::WEIGHTS_FETCH, problem.as_str()))),
            Some(Ok(())) => hold_for_datasets(job),
        },
        Some((parent, Some(State::Failed))) => Some(parent_failed(parent, "had to succeed first, and it failed")),
        Some((parent, Some(State::Canceled))) => Some(parent_failed(parent, "had to succeed first, and was canceled")),
        Some((parent, None)) => Some(parent_failed(parent, "holds this job's input, and has been deleted")),
        Some((parent, Some(state))) => {
            Some(wait("parent", format!("waiting for job {parent}, which is {}", state.name())))
        }
    }
}

fn hold_for_datasets(job: &QueuedJob) -> Option<NextStep> {
    match &job.pull {
        Some(Pull { dataset, failure: Some(failure), .. }) => {
            Some(NextStep::Abandon(dataset_unavailable(*dataset, &failure.message)))
        }
        Some(Pull { dataset, progress, .. }) => {
            Some(wait("dataset", format!("dataset {dataset} is still arriving: {progress}")))
        }
        None => job.arriving_dataset.map(|dataset| wait("dataset", format!("dataset {dataset} is still arriving"))),
    }
}

async fn place(
    session: &mut Session,
    Place { name: pool, report, neighbours }: &Place<'_>,
    limits: &Limits,
    unreachable: Option<String>,
    queued: &[Queued],
) -> store::Result<Vec<(JobId, NextStep)>> {
    let Some(capacity) = &report.capacity else {
        let reason = unreachable.unwrap_or_else(|| format!("pool `{pool}` has not reported its capacity yet"));
        return Ok(queued.iter().map(|job| (job.job, wait("pool", reason.as_str()))).collect());
    };
    let (mut drained, mut unavailable) = (Vec::new(), unreachable);
    for drain in session.drains_on(pool, neighbours).await? {
        match drain.device {
            Some(device) => drained.push(device),
            None => unavailable = Some(format!("pool `{pool}` is drained: {}", drain.reason)),
        }
    }
    let live: Vec<_> = (session.attempts_on(pool, report).await?.into_iter())
        .map(|open| Live {
            user: open.job.owner,
            pending: open.job.status.state == State::Queued,
            resources: open.job.resources,
            devices: open.job.status.devices,
            started_at: open.started_at,
        })
        .collect();
    let now = Timestamp::now();
    let shares = shares(session, limits, now, queued).await?;
    let view = View { now, capacity, unavailable, drained: &drained, queued, live: &live, shares: &shares };
    let step = |placement| match placement {
        Placement::Start(devices) => NextStep::Start(devices),
        Placement::Wait { code, reason } => NextStep::Wait { code, reason },
    };
    Ok(plan::plan(&view).into_iter().map(|decision| (decision.job, step(decision.placement))).collect())
}

async fn shares(
    session: &mut Session,
    limits: &Limits,
    now: Timestamp,
    queued: &[Queued],
) -> store::Result<HashMap<UserId, Share>> {
    let in_use = session.gpus_in_use().await?;
    let mut shares: HashMap<_, _> = (session.users().await?.into_iter())
        .map(|user| {
            let gpus_in_use = in_use.get(&user.id).copied().unwrap_or(0);
            let gpu_limit = user.max_gpus.or(limits.max_gpus_per_user);
            (user.id, Share { recent_gpu_seconds: 0.0, gpus_in_use, gpu_limit })
        })
        .collect();
    // Past use orders users among themselves, and is costly to add up.
    if queued.windows(2).all(|pair| pair[0].user == pair[1].user) {
        return Ok(shares);
    }
    for usage in session.usage(now - FAIR_SHARE_WINDOW, now).await? {
        shares.entry(usage.user).and_modify(|share| share.recent_gpu_seconds += usage.gpu_time.as_secs_f64());
    }
    Ok(shares)
}

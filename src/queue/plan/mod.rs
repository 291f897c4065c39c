//! Which queued jobs start now, on which devices, and why the others wait.
//!
//! The plan is a pure function of a [`View`]. Nothing is remembered between passes, reservations included: each
//! pass makes them anew, so a restart loses none and a cancelled job leaves none behind. The same call gives the
//! positions and reasons that readers see, so its cost is O(n log n) in the length of the queue.

mod cluster;
mod host;
mod order;
mod quota;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use self::{cluster::Cluster, host::Host, order::Order, quota::Quotas};
use crate::domain::{
    ids::{JobId, UserId},
    resources::{Capacity, Device, Resources},
    time::Timestamp,
};

/// One pool at one moment.
#[derive(Clone, Debug)]
pub struct View<'a> {
    pub now: Timestamp,
    pub capacity: &'a Capacity,
    /// Why the pool can start nothing, as a sentence: it is drained or unreachable.
    pub unavailable: Option<String>,
    /// Ids of the devices that are out of service.
    pub drained: &'a [String],
    /// In any order. Jobs that wait for a parent or a dataset are not among them.
    pub queued: &'a [Queued],
    pub live: &'a [Live],
    /// A user who is not listed has used nothing and has no limit.
    pub shares: &'a HashMap<UserId, Share>,
}

#[derive(Clone, Debug)]
pub struct Queued {
    pub job: JobId,
    pub user: UserId,
    pub priority: i64,
    pub submitted_at: Timestamp,
    pub resources: Resources,
}

/// An attempt of this pool that has not ended.
#[derive(Clone, Debug)]
pub struct Live {
    pub user: UserId,
    pub resources: Resources,
    /// The ids of the devices that it holds.
    pub devices: Vec<String>,
    pub started_at: Option<Timestamp>,
    /// Handed to a cluster, and not yet seen placed on a node.
    pub pending: bool,
}

impl Live {
    /// When its time limit ends it, if it has one.
    fn deadline(&self, now: Timestamp) -> Option<Timestamp> {
        deadline(&self.resources, self.started_at.unwrap_or(now))
    }
}

/// What one user has had and may have, over all pools.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// Over a window of fixed length, running attempts included.
    pub recent_gpu_seconds: f64,
    /// Of every live attempt, pending ones included.
    pub gpus_in_use: u32,
    pub gpu_limit: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub job: JobId,
    pub placement: Placement,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    /// No devices for a job without GPUs, nor where the backend picks them.
    Start(Vec<Device>),
    /// The reason gives counts only, never another user's name or job.
    Wait { code: &'static str, reason: Arc<str> },
}

/// One decision for each queued job, in queue order.
pub fn plan(view: &View) -> Vec<Decision> {
    let mut pool = Pool::new(view);
    let mut quotas = Quotas::new(view);
    let mut order = Order::new(view);
    let mut decisions = Vec::with_capacity(view.queued.len());
    while let Some(job) = order.next_job() {
        let placement = pool.obstacle(job).or_else(|| quotas.obstacle(job)).unwrap_or_else(|| {
            let (placement, reserved) = pool.place(job);
            if matches!(placement, Placement::Start(_)) {
                quotas.spend(job);
            } else if reserved || !order::overdue(job, view.now).is_zero() {
                // Otherwise the user's own later jobs could put this one over the limit just as its turn comes.
                quotas.set_aside(job);
            }
            placement
        });
        order.advance(matches!(placement, Placement::Start(_)));
        decisions.push(Decision { job: job.job, placement });
    }
    decisions
}

enum Pool<'a> {
    Unavailable(Placement),
    Host(Host<'a>),
    Cluster(Cluster<'a>),
}

impl<'a> Pool<'a> {
    fn new(view: &View<'a>) -> Self {
        match (&view.unavailable, view.capacity) {
            (Some(reason), _) => Self::Unavailable(wait("pool", reason)),
            (None, Capacity::Host { devices, used_outside, max_cpu_jobs, .. }) => {
                Self::Host(Host::new(view, devices, used_outside, *max_cpu_jobs))
            }
            (None, Capacity::Cluster { max_pending, .. }) => Self::Cluster(Cluster::new(view.live, *max_pending)),
        }
    }

    /// What would hold the job back even if every other job ended. Such a job reserves nothing.
    fn obstacle(&mut self, job: &'a Queued) -> Option<Placement> {
        match self {
            Self::Unavailable(placement) => Some(placement.clone()),
            Self::Host(host) => host.obstacle(job),
            Self::Cluster(_) => None,
        }
    }

    /// The placement, and whether devices are now reserved for the job.
    fn place(&mut self, job: &'a Queued) -> (Placement, bool) {
        match self {
            Self::Unavailable(placement) => (placement.clone(), false),
            Self::Host(host) => host.place(job),
            Self::Cluster(cluster) => (cluster.hand_over(job), false),
        }
    }
}

/// Jobs in different lanes mostly want different hardware, so one lane's backlog must not hold up another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane<'a> {
    Cpu,
    Gpu(Option<&'a str>),
}

impl<'a> Lane<'a> {
    fn of(resources: &'a Resources) -> Self {
        if resources.total_gpus() == 0 { Self::Cpu } else { Self::Gpu(resources.gpu_type.as_deref()) }
    }
}

fn wait(code: &'static str, reason: &str) -> Placement {
    Placement::Wait { code, reason: reason.into() }
}

fn deadline(resources: &Resources, start: Timestamp) -> Option<Timestamp> {
    resources.time_limit.map(|limit| start + limit)
}

/// Whether the job, started now, is sure to be gone by then.
fn ends_by(job: &Queued, now: Timestamp, then: Timestamp) -> bool {
    deadline(&job.resources, now).is_some_and(|end| end <= then)
}

/// "1 GPU", "2 GPUs".
fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

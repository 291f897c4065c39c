mod examples;
mod properties;
mod simulation;

use std::{collections::HashMap, time::Duration};

use uuid::Uuid;

use super::*;

const HOUR: u64 = 3600;

fn at(seconds: u64) -> Timestamp {
    Timestamp(0) + Duration::from_secs(seconds)
}

fn user(number: u32) -> UserId {
    UserId(Uuid::from_u128(number.into()))
}

fn job_id(number: usize) -> JobId {
    JobId(Uuid::from_u128(number as u128))
}

fn job_number(job: JobId) -> usize {
    job.0.as_u128() as usize
}

fn gpus(gpus: u32) -> Resources {
    Resources { gpus, nodes: 1, cpus: None, memory_mb: None, gpu_type: None, time_limit: None }
}

fn typed(number: u32, gpu_type: &str) -> Resources {
    Resources { gpu_type: Some(gpu_type.into()), ..gpus(number) }
}

fn limited(number: u32, seconds: u64) -> Resources {
    Resources { time_limit: Some(Duration::from_secs(seconds)), ..gpus(number) }
}

/// Devices are numbered in order; a kind such as `1g.10gb` makes slices.
fn machine(kinds: &[(&str, usize)], max_cpu_jobs: u32) -> Capacity {
    let each = kinds.iter().flat_map(|&(kind, number)| std::iter::repeat_n(kind, number));
    let devices = each.enumerate().map(|(index, kind)| {
        let id = if kind.contains("g.") { format!("MIG-{index}") } else { index.to_string() };
        Device { id, kind: Some(kind.into()), index: None }
    });
    Capacity::Host {
        devices: devices.collect(),
        used_outside: Vec::new(),
        outside_processes: [].into(),
        fault: None,
        max_cpu_jobs,
    }
}

/// What a [`View`] borrows.
#[derive(Clone, Debug)]
struct World {
    now: u64,
    capacity: Capacity,
    unavailable: Option<String>,
    drained: Vec<String>,
    queued: Vec<Queued>,
    live: Vec<Live>,
    shares: HashMap<UserId, Share>,
}

impl World {
    fn new(capacity: Capacity) -> Self {
        let (drained, queued, live, shares) = Default::default();
        Self { now: HOUR, capacity, unavailable: None, drained, queued, live, shares }
    }

    fn share(&mut self, owner: u32) -> &mut Share {
        self.shares.entry(user(owner)).or_default()
    }

    /// Jobs are numbered from 0, oldest first.
    fn submit(&mut self, owner: u32, resources: Resources) -> &mut Queued {
        let number = self.queued.len();
        let submitted_at = Timestamp(number as i64);
        self.queued.push(Queued { job: job_id(number), user: user(owner), priority: 0, submitted_at, resources });
        &mut self.queued[number]
    }

    fn run(&mut self, owner: u32, resources: Resources, devices: &[&str]) -> &mut Live {
        self.share(owner).gpus_in_use += resources.total_gpus();
        let devices = devices.iter().map(|id| id.to_string()).collect();
        self.live.push(Live { user: user(owner), resources, devices, started_at: Some(at(self.now)), pending: false });
        self.live.last_mut().unwrap()
    }

    fn plan(&self) -> Vec<Decision> {
        plan(&View {
            now: at(self.now),
            capacity: &self.capacity,
            unavailable: self.unavailable.clone(),
            drained: &self.drained,
            queued: &self.queued,
            live: &self.live,
            shares: &self.shares,
        })
    }
}

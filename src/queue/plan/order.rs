//! Queue order: priority, then fair share, then age.
//!
//! Sorting once by past use would give every free GPU to the lightest user. Instead each job that takes its place
//! counts against its owner, so users alternate, and a position says roughly when the job's turn will come.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use foldhash::HashMap;

use super::{Lane, Queued, View};
use crate::domain::{
    ids::{JobId, UserId},
    time::Timestamp,
};

/// What a GPU that is held, or about to be, adds to its user's recent time.
const CHARGE_PER_GPU: Duration = Duration::from_mins(30);
/// After this long a job's further waiting offsets its user's GPU time, so that a heavy user is late, never starved.
const PATIENCE: Duration = Duration::from_hours(24);

pub fn overdue(job: &Queued, now: Timestamp) -> Duration {
    now.since(job.submitted_at).saturating_sub(PATIENCE)
}

/// Lowest first: priority, GPU milliseconds, age.
type Rank = (Reverse<i64>, i64, Timestamp, JobId);

/// One user's jobs in one lane.
struct Line<'a> {
    user: UserId,
    /// The next job is the last.
    jobs: Vec<&'a Queued>,
    /// The charge for its jobs that are already in the order, but for GPUs handed out, which all lines share.
    charged: i64,
}

pub struct Order<'a> {
    now: Timestamp,
    lines: Vec<Line<'a>>,
    gpu_millis: HashMap<UserId, i64>,
    /// A rank here may be too good, never too bad; it is corrected when it comes up.
    heads: BinaryHeap<Reverse<(Rank, usize)>>,
}

impl<'a> Order<'a> {
    pub fn new(view: &View<'a>) -> Self {
        let mut lines: HashMap<(UserId, Lane), Line> = HashMap::default();
        for job in view.queued {
            let empty = || Line { user: job.user, jobs: Vec::new(), charged: 0 };
            lines.entry((job.user, Lane::of(&job.resources))).or_insert_with(empty).jobs.push(job);
        }
        for live in view.live.iter().filter(|live| live.resources.total_gpus() == 0) {
            lines.entry((live.user, Lane::Cpu)).and_modify(|line| line.charged += charge(1));
        }
        let mut lines: Vec<Line> = lines.into_values().collect();
        for line in &mut lines {
            line.jobs.sort_unstable_by_key(|job| (job.priority, Reverse((job.submitted_at, job.job))));
        }
        let gpu_millis = view.shares.iter().map(|(user, share)| {
            (*user, ((share.recent_gpu_seconds * 1000.0) as i64).saturating_add(charge(share.gpus_in_use)))
        });
        let mut order = Self { now: view.now, lines, gpu_millis: gpu_millis.collect(), heads: BinaryHeap::new() };
        order.heads = (0..order.lines.len()).filter_map(|line| Some(Reverse((order.rank(line)?, line)))).collect();
        order
    }

    /// The same job until [`Self::advance`] is called.
    pub fn next_job(&mut self) -> Option<&'a Queued> {
        loop {
            let Reverse((noted, line)) = *self.heads.peek()?;
            let rank = self.rank(line);
            if rank == Some(noted) {
                return self.lines[line].jobs.last().copied();
            }
            self.heads.pop();
            self.heads.extend(rank.map(|rank| Reverse((rank, line))));
        }
    }

    pub fn advance(&mut self, started: bool) {
        let Some(Reverse((_, index))) = self.heads.pop() else { return };
        let line = &mut self.lines[index];
        let gpus = line.jobs.pop().map_or(0, |job| job.resources.total_gpus());
        let account =
            if started && gpus > 0 { self.gpu_millis.entry(line.user).or_default() } else { &mut line.charged };
        *account = account.saturating_add(charge(gpus.max(1)));
        self.heads.extend(self.rank(index).map(|rank| Reverse((rank, index))));
    }

    fn rank(&self, line: usize) -> Option<Rank> {
        let line = &self.lines[line];
        let job = line.jobs.last()?;
        let used = self.gpu_millis.get(&line.user).copied().unwrap_or(0).saturating_add(line.charged);
        let credit = overdue(job, self.now).as_millis() as i64;
        Some((Reverse(job.priority), used.saturating_sub(credit), job.submitted_at, job.job))
    }
}

fn charge(gpus: u32) -> i64 {
    CHARGE_PER_GPU.as_millis() as i64 * i64::from(gpus)
}

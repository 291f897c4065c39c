//! Handing jobs to Slurm or Kubernetes.
//!
//! The backend knows all our users as one, so whatever it holds pending has escaped the fair order. It is
//! therefore given only a few jobs of each lane at a time.

use foldhash::HashMap;

use super::{Lane, Live, Placement, Queued, count, wait};

pub struct Cluster<'a> {
    max_pending: u32,
    pending: HashMap<Lane<'a>, u32>,
    full: Placement,
}

impl<'a> Cluster<'a> {
    pub fn new(live: &'a [Live], max_pending: u32) -> Self {
        let mut pending = HashMap::default();
        for attempt in live.iter().filter(|attempt| attempt.pending) {
            *pending.entry(Lane::of(&attempt.resources)).or_default() += 1;
        }
        let jobs = count(max_pending, "pending job");
        let reason = format!("the cluster's own queue already holds this pool's limit of {jobs} for such hardware");
        Self { max_pending, pending, full: wait("backlog", &reason) }
    }

    pub fn hand_over(&mut self, job: &'a Queued) -> Placement {
        let pending = self.pending.entry(Lane::of(&job.resources)).or_default();
        if *pending >= self.max_pending {
            return self.full.clone();
        }
        *pending += 1;
        Placement::Start(Vec::new())
    }
}

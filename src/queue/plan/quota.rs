//! Per-user limits on GPUs in use.
//!
//! A limit is a resource like the GPUs themselves: a user's large job must not starve behind the same user's small
//! ones, so it sets its part of the limit aside.

use foldhash::HashMap;

use super::{Placement, Queued, View, count, deadline, ends_by, wait};
use crate::domain::{ids::UserId, time::Timestamp};

pub struct Quotas {
    now: Timestamp,
    accounts: HashMap<UserId, Account>,
}

#[derive(Default)]
struct Account {
    limit: u32,
    in_use: u32,
    /// When this pool's attempts with a time limit give their GPUs back.
    releases: Vec<(Timestamp, u32)>,
    set_aside: Option<SetAside>,
    /// By the number of GPUs asked for.
    refusals: HashMap<u32, Placement>,
}

#[derive(Clone, Copy)]
struct SetAside {
    gpus: u32,
    /// A job that is gone by then may borrow them.
    needed_at: Timestamp,
}

impl Quotas {
    pub fn new(view: &View) -> Self {
        let limited = view.shares.iter().filter_map(|(user, share)| {
            Some((*user, Account { limit: share.gpu_limit?, in_use: share.gpus_in_use, ..Account::default() }))
        });
        let mut accounts: HashMap<_, _> = limited.collect();
        for live in view.live {
            if let (Some(account), Some(end)) = (accounts.get_mut(&live.user), live.deadline(view.now)) {
                account.releases.push((end, live.resources.total_gpus()));
            }
        }
        Self { now: view.now, accounts }
    }

    pub fn obstacle(&mut self, job: &Queued) -> Option<Placement> {
        let gpus = job.resources.total_gpus();
        let account = self.accounts.get_mut(&job.user).filter(|_| gpus > 0)?;
        let kept = account.set_aside.filter(|kept| !ends_by(job, self.now, kept.needed_at)).map_or(0, |kept| kept.gpus);
        let (limit, in_use) = (account.limit, account.in_use);
        if gpus <= limit.saturating_sub(in_use).saturating_sub(kept) {
            return None;
        }
        if gpus <= limit {
            account.set_aside(gpus, self.now);
        }
        let refusal = account.refusals.entry(gpus).or_insert_with(|| {
            let (needs, allowed) = (count(gpus, "GPU"), count(limit, "GPU"));
            let reason = if gpus > limit {
                format!("needs {needs}, but your quota is {allowed}; ask an admin to raise it")
            } else if gpus > limit.saturating_sub(in_use) {
                format!("needs {needs}; your quota is {allowed} and your jobs hold {in_use}")
            } else {
                format!("needs {needs}; the rest of your quota of {allowed} is kept for an earlier job of yours")
            };
            wait("quota", &reason)
        });
        Some(refusal.clone())
    }

    pub fn spend(&mut self, job: &Queued) {
        let Some(account) = self.accounts.get_mut(&job.user) else { return };
        let gpus = job.resources.total_gpus();
        account.in_use = account.in_use.saturating_add(gpus);
        account.releases.extend(deadline(&job.resources, self.now).map(|end| (end, gpus)));
        account.refusals.clear();
    }

    pub fn set_aside(&mut self, job: &Queued) {
        let gpus = job.resources.total_gpus();
        if let Some(account) = self.accounts.get_mut(&job.user).filter(|_| gpus > 0) {
            account.set_aside(gpus, self.now);
        }
    }
}

impl Account {
    /// Only the user's first such job sets anything aside.
    fn set_aside(&mut self, gpus: u32, now: Timestamp) {
        if self.set_aside.is_some() {
            return;
        }
        let mut lacking = self.in_use.saturating_add(gpus).saturating_sub(self.limit);
        let mut needed_at = now;
        self.releases.sort_unstable();
        for &(end, released) in &self.releases {
            if lacking > 0 && released > 0 {
                lacking = lacking.saturating_sub(released);
                needed_at = end;
            }
        }
        self.set_aside = Some(SetAside { gpus, needed_at });
    }
}

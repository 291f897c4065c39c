//! Slurm's list of our jobs, as `squeue` and `sacct` print it.

use std::collections::HashMap;

use crate::domain::ids::AttemptId;

/// One query for all jobs. `--me` makes the controller do the filtering; a width of `:|` cuts nothing off.
pub const SQUEUE: &[&str] =
    &["squeue", "--me", "--all", "--noheader", "--states=all", "--Format=Name:|,JobID:|,State:|,NodeList:|,Reason:|"];

/// Followed by job ids. It prints the columns of [`SQUEUE`].
pub const SACCT: &[&str] =
    &["sacct", "--allocations", "--noheader", "--parsable", "--format=JobName,JobID,State,NodeList", "--jobs"];

const NAME_PREFIX: &str = "taod-";

/// Any other state, one that we have never heard of included, is a job that may still have processes.
const FINAL_STATES: &[&str] = &[
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "DEADLINE",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "NODE_FAIL",
    "BOOT_FAIL",
];

pub type SlurmId = u64;

/// An attempt has several jobs only when it was submitted twice.
pub type Listing = HashMap<AttemptId, Vec<SlurmJob>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlurmJob {
    pub id: SlurmId,
    pub state: String,
    pub nodes: String,
    pub reason: String,
}

impl SlurmJob {
    /// A job that `sbatch` has just accepted.
    pub fn submitted(id: SlurmId) -> Self {
        Self { id, state: "PENDING".into(), nodes: String::new(), reason: "None".into() }
    }

    pub fn is_over(&self) -> bool {
        FINAL_STATES.contains(&self.state.as_str())
    }

    pub fn is_pending(&self) -> bool {
        self.state == "PENDING" || self.state.starts_with("REQUEUE")
    }

    /// Why a pending job waits, with Slurm's own word for it.
    pub fn waiting_reason(&self) -> String {
        let Self { id, reason, .. } = self;
        let meaning = match reason.split([',', ' ']).next().unwrap_or_default() {
            "" | "None" => return format!("Slurm job {id} is waiting for Slurm's scheduler"),
            "Resources" => "is waiting for nodes to become free",
            "Priority" => "is waiting behind jobs of higher priority",
            "ReqNodeNotAvail" | "Nodes" | "NodeDown" => "needs nodes that are down, drained or reserved",
            "PartitionDown" | "PartitionInactive" => "is waiting for its partition to be opened",
            "JobHeldAdmin" | "JobHeldUser" => "is held until `scontrol release`",
            word if word.starts_with("Partition") => "is beyond a limit of its partition",
            word if word.starts_with("QOS") || word.starts_with("Assoc") => "has reached a limit of its account or QoS",
            _ => "is pending",
        };
        format!("Slurm job {id} {meaning} ({reason})")
    }
}

pub fn job_name(attempt: AttemptId) -> String {
    format!("{NAME_PREFIX}{attempt}")
}

/// Lines that are not about our jobs, such as a login banner, are passed over.
pub fn parse(output: &str) -> Listing {
    let mut listing = Listing::new();
    for (attempt, job) in output.lines().filter_map(parse_line) {
        listing.entry(attempt).or_default().push(job);
    }
    listing
}

fn parse_line(line: &str) -> Option<(AttemptId, SlurmJob)> {
    let mut fields = line.split('|').map(str::trim);
    let attempt = fields.next()?.strip_prefix(NAME_PREFIX)?.parse().ok()?;
    let id = fields.next()?.parse().ok()?;
    // sacct says "CANCELLED by 1000".
    let state = fields.next()?.split(' ').next()?.to_owned();
    Some((attempt, SlurmJob { id, state, nodes: fields.next()?.to_owned(), reason: fields.next()?.to_owned() }))
}

/// From `sbatch --parsable`: `ID` or `ID;CLUSTER`.
pub fn parse_submitted(output: &str) -> Option<SlurmId> {
    output.lines().rev().find_map(|line| line.split(';').next()?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_jobs_are_found_among_other_lines() {
        let attempt = AttemptId::random();
        let name = job_name(attempt);
        let listing = parse(&format!(
            "Welcome to the cluster\nbash|7|RUNNING|n1|None|\ntaod-x|8|RUNNING|n1|None|\n\
             {name}|10|COMPLETING|n[1-2]|None|\n{name}|11|OUT_OF_MEMORY|n1|OutOfMemory|\n\
             {name}|12|CANCELLED by 0|n1|\n{name}|13|NEW_STATE||None|\n"
        ));
        assert_eq!(listing.len(), 1);
        let seen: Vec<_> = listing[&attempt].iter().map(|job| (job.id, job.is_over())).collect();
        assert_eq!(seen, [(10, false), (11, true), (12, true), (13, false)]);
    }

    #[test]
    fn a_waiting_reason_keeps_slurms_words() {
        let reason = |text: &str| SlurmJob { reason: text.into(), ..SlurmJob::submitted(4) }.waiting_reason();
        assert_eq!(
            reason("ReqNodeNotAvail, UnavailableNodes:n2"),
            "Slurm job 4 needs nodes that are down, drained or reserved (ReqNodeNotAvail, UnavailableNodes:n2)"
        );
        assert_eq!(reason("Licenses"), "Slurm job 4 is pending (Licenses)");
    }

    #[test]
    fn the_submitted_id_may_follow_a_banner_and_name_a_cluster() {
        assert_eq!(parse_submitted("Quota: 3 of 10 TB\n4711;east\n"), Some(4711));
        assert_eq!(parse_submitted(""), None);
    }

    proptest::proptest! {
        #[test]
        fn our_job_is_found_whatever_surrounds_it(noise in r"((taod-)?[^\n]{0,6}(\|[^\n]{0,4}){0,6}\n){0,4}", reason in r"[^\n]{0,20}") {
            let attempt = AttemptId::random();
            let listing = parse(&format!("{noise}{}|7|PENDING||{reason}|\n{noise}", job_name(attempt)));
            proptest::prop_assert_eq!((listing.len(), listing[&attempt].len()), (1, 1));
            proptest::prop_assert!(listing[&attempt][0].waiting_reason().starts_with("Slurm job 7 "));
            proptest::prop_assert_eq!(parse_submitted(&format!("{noise}7\n")), Some(7));
        }
    }
}

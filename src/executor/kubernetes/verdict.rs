//! What the records and the cluster's objects say about an attempt. Pure.
//!
//! The evidence is gathered in a fixed order: the records, the pods, the Job, then the nodes' records again. So
//! something that the first records knew of and the cluster lacks is truly gone, however long the gathering took.

use super::{
    manifest::CONTAINER,
    objects::{Event, Job, Pod},
    records::{Halt, NodeRecord, Records},
    waiting,
};
use crate::{
    domain::{cause, failure::Finding, launch::Ending, time::Timestamp},
    executor::Observation,
};

pub struct Evidence<'a> {
    pub before: &'a Records,
    /// Those of the Job that holds the claim.
    pub pods: &'a [&'a Pod],
    pub job: Option<&'a Job>,
    pub nodes: &'a [NodeRecord],
    pub events: &'a [Event],
    pub now: Timestamp,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Seen(Observation),
    /// It has failed, but some of its pods run or may yet.
    Halt(Halt),
}

enum Node {
    /// `Pending` or `Preparing`.
    Waiting(Observation),
    Running(Timestamp),
    /// It will not run, and its pod may still be there.
    Stuck(Finding),
    Ended(End),
}

struct End {
    exit_code: Option<i32>,
    finding: Option<Finding>,
    at: Option<Timestamp>,
    /// Something ended it, which may have been us.
    interrupted: bool,
}

impl Evidence<'_> {
    pub fn verdict(&self) -> Verdict {
        let nodes: Vec<Node> = self.nodes.iter().enumerate().map(|(rank, record)| self.node(rank, record)).collect();
        let running = nodes.iter().filter_map(|node| if let Node::Running(since) = node { Some(*since) } else { None });
        let running = running.min();
        let started_at = self.nodes.iter().filter_map(|node| Some(node.began.as_ref()?.at)).min().or(running);
        let ends: Vec<&End> =
            nodes.iter().filter_map(|node| if let Node::Ended(end) = node { Some(end) } else { None }).collect();
        let ended = |exit_code, finding| {
            let ended_at = ends.iter().filter_map(|end| end.at).max().unwrap_or(self.now);
            let ended_at = ended_at.max(started_at.unwrap_or(ended_at));
            let by_itself = self.nodes.iter().all(|node| node.exit.is_some_and(|exit| !exit.signalled));
            Verdict::Seen(Observation::Ended(Ending { exit_code, finding, by_itself, started_at, ended_at }))
        };
        let still_running = Verdict::Seen(Observation::Running { since: started_at.unwrap_or(self.now) });
        // The first to fail is the cause; the others fail for want of it.
        let failed = |end: &&&End| end.exit_code != Some(0) || end.finding.is_some();
        let culprit = ends.iter().filter(failed).min_by_key(|end| end.at.unwrap_or(self.now));

        match &self.before.halt {
            Some(_) if running.is_some() => return still_running,
            Some(Halt::Failed { exit_code, finding }) => return ended(*exit_code, finding.clone()),
            Some(Halt::Asked) => {
                let end = culprit.or(ends.first()).filter(|_| started_at.is_some());
                let finding = end.filter(|end| !end.interrupted).and_then(|end| end.finding.clone());
                return ended(end.and_then(|end| end.exit_code), finding);
            }
            None => {}
        }
        if let Some(culprit) = culprit {
            let from_outside = ends
                .iter()
                .filter_map(|end| end.finding.as_ref())
                .find(|it| matches!(&*it.cause, cause::EVICTED | cause::TIME_LIMIT));
            let (exit_code, finding) = (culprit.exit_code, from_outside.or(culprit.finding.as_ref()).cloned());
            if ends.len() == nodes.len() {
                return ended(exit_code, finding);
            }
            return Verdict::Halt(Halt::Failed { exit_code, finding });
        }
        if ends.len() == nodes.len() {
            return ended(Some(0), None);
        }
        let mut waits = Vec::new();
        for node in &nodes {
            match node {
                Node::Stuck(finding) => {
                    return Verdict::Halt(Halt::Failed { exit_code: None, finding: Some(finding.clone()) });
                }
                Node::Waiting(observation) => waits.push(observation),
                Node::Running(_) | Node::Ended(_) => {}
            }
        }
        let wait = waits.iter().find(|wait| matches!(wait, Observation::Pending(_))).or(waits.first());
        wait.map_or(still_running, |&wait| Verdict::Seen(wait.clone()))
    }

    fn node(&self, rank: usize, record: &NodeRecord) -> Node {
        let mut pods = self.pods.iter().filter(|pod| pod.rank() == Some(rank));
        // The program can rewrite its records, so a running container outranks them.
        let mut running = pods.clone().filter(|pod| !pod.has_ended());
        if let Some(state) = running.find_map(|pod| pod.container(CONTAINER)?.running.as_ref()) {
            return Node::Running(state.started_at.unwrap_or(self.now));
        }
        // A Job that was suspended and resumed has second pods, which the wrapper keeps from running.
        let claimed_by = record.began.as_ref().map_or("", |began| &began.pod_uid);
        let Some(pod) = pods.find(|pod| claimed_by.is_empty() || pod.metadata.uid == claimed_by) else {
            return self.node_without_pod(rank, record);
        };
        if pod.has_ended() || pod.container(CONTAINER).is_some_and(|state| state.terminated.is_some()) {
            return Node::Ended(self.end_of_pod(pod, record));
        }
        match &record.began {
            Some(began) => Node::Running(began.at),
            None => waiting::of_pod(pod, self.events, self.now).map_or_else(Node::Stuck, Node::Waiting),
        }
    }

    fn node_without_pod(&self, rank: usize, record: &NodeRecord) -> Node {
        let had_begun = self.before.nodes.get(rank).is_some_and(|node| node.began.is_some());
        match (&record.began, self.job) {
            (Some(began), _) if !had_begun => Node::Running(began.at),
            (None, Some(job)) if job.failure().is_none() && job.metadata.deletion_timestamp.is_none() => {
                waiting::of_job(job, self.events).map_or_else(Node::Stuck, Node::Waiting)
            }
            _ => {
                let interrupted = record.exit.is_none_or(|exit| exit.signalled);
                Node::Ended(End {
                    exit_code: record.exit.map(|exit| exit.code),
                    finding: if interrupted { Some(self.removal()) } else { missing_program(record) },
                    at: record.exit.map(|exit| exit.at).or(record.alive_at),
                    interrupted,
                })
            }
        }
    }

    fn end_of_pod(&self, pod: &Pod, record: &NodeRecord) -> End {
        let state = pod.container(CONTAINER).and_then(|state| state.terminated.as_ref());
        let seen = state.filter(|state| state.reason != "ContainerStatusUnknown");
        // After a signal only the record has the program's own code.
        let recorded = record.exit.filter(|exit| exit.signalled || seen.is_none());
        let exit_code = recorded.map(|exit| exit.code).or(seen.map(|state| state.exit_code));
        let ended_by_itself = record.exit.is_some_and(|exit| !exit.signalled);
        let finished_at = seen.and_then(|state| state.finished_at);
        // After a power cut, a container's end is dated when its node is back.
        let was_cut_off = seen.is_none_or(|state| state.reason == "Unknown");
        let interruption = self.interruption(pod, finished_at).filter(|_| !ended_by_itself);
        let name = &pod.metadata.name;
        let out_of_memory = seen.is_some_and(|state| state.reason == "OOMKilled" && state.exit_code != 0);
        let finding = if interruption.is_some() {
            interruption.clone()
        } else if out_of_memory {
            Some(Finding::new(cause::HOST_OOM, format!("pod {name} was OOMKilled")))
        } else if record.began.is_none() && exit_code != Some(0) {
            Some(waiting::failure_to_start(pod))
        } else if exit_code.is_none() {
            Some(Finding::new(cause::LOST, format!("Kubernetes lost track of the container of pod {name}")))
        } else {
            missing_program(record)
        };
        End {
            exit_code: exit_code.filter(|&code| record.began.is_some() || code == 0),
            finding,
            at: record.exit.map(|exit| exit.at).or(record.alive_at.filter(|_| was_cut_off)).or(finished_at),
            interrupted: interruption.is_some(),
        }
    }

    fn interruption(&self, pod: &Pod, finished_at: Option<Timestamp>) -> Option<Finding> {
        let (name, status) = (&pod.metadata.name, &pod.status);
        let report = |cause, reason, message| Some(Finding::new(cause, format!("pod {name}: {reason}: {message}")));
        if let Some(condition) = pod.condition("DisruptionTarget", "True") {
            return report(cause::EVICTED, &condition.reason, &condition.message);
        }
        // The container's end can be reported before the reason for it.
        let age = finished_at.zip(status.start_time).map(|(end, start)| end.since(start).as_secs());
        let overdue = age.zip(pod.spec.active_deadline_seconds).is_some_and(|(age, deadline)| age >= deadline);
        if overdue || status.reason == "DeadlineExceeded" {
            return Some(Finding::new(cause::TIME_LIMIT, format!("pod {name} reached its time limit")));
        }
        if !status.reason.is_empty() {
            // Node pressure, shutdown, or a kubelet that would not admit what the scheduler placed.
            return report(cause::EVICTED, &status.reason, &status.message);
        }
        pod.metadata.deletion_timestamp.map(|_| self.removal())
    }

    /// Another pod has run its node's program.
    fn is_second(&self, pod: &Pod) -> bool {
        let began = pod.rank().and_then(|rank| self.nodes.get(rank)?.began.as_ref());
        began.is_some_and(|began| !began.pod_uid.is_empty() && began.pod_uid != pod.metadata.uid)
    }

    /// Why a pod was taken away.
    fn removal(&self) -> Finding {
        let Some(job) = self.job.filter(|job| job.metadata.deletion_timestamp.is_none()) else {
            return Finding::new(cause::LOST, "the Kubernetes Job was deleted from outside");
        };
        let suspended =
            || Finding::new(cause::EVICTED, "the Kubernetes Job was suspended while it ran, as when Kueue preempts it");
        match job.failure() {
            Some(failure) if failure.reason == "PodFailurePolicy" => {
                Finding::new(cause::EVICTED, format!("Kubernetes evicted or preempted a pod: {}", failure.message))
            }
            // Only a resumed Job has one, and its refusal to run is what failed the Job.
            _ if self.pods.iter().any(|pod| self.is_second(pod)) => suspended(),
            // A pod that vanishes without failing its Job went in a suspension that has been lifted since.
            None if job.spec.suspend || self.pods.iter().all(|pod| pod.metadata.deletion_timestamp.is_none()) => {
                suspended()
            }
            _ => Finding::new(cause::LOST, "a pod of the job was deleted from outside"),
        }
    }
}

fn missing_program(record: &NodeRecord) -> Option<Finding> {
    let name = record.missing_program.as_ref()?;
    Some(Finding::new(cause::PROGRAM_NOT_FOUND, format!("the image has no program named `{name}`")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::executor::kubernetes::records::{Began, Exit};

    fn pod(rank: u32, status: Value) -> Value {
        let annotations = json!({"batch.kubernetes.io/job-completion-index": rank.to_string()});
        json!({"metadata": {"name": "p", "uid": "u", "annotations": annotations}, "status": status})
    }

    fn container(state: Value) -> Value {
        json!({"containerStatuses": [{"name": "job", "state": state}]})
    }

    fn began() -> NodeRecord {
        NodeRecord { began: Some(Began { pod_uid: "u".into(), at: Timestamp(1) }), ..Default::default() }
    }

    fn exited(code: i32, signalled: bool, at: i64) -> NodeRecord {
        NodeRecord { exit: Some(Exit { code, signalled, at: Timestamp(at) }), ..began() }
    }

    fn judge(before: Records, pods: &[Value], job: Option<Value>, nodes: &[NodeRecord]) -> Verdict {
        let pods: Vec<Pod> = serde_json::from_value(pods.into()).unwrap();
        let job = job.map(|job| serde_json::from_value(job).unwrap());
        let pods: Vec<_> = pods.iter().collect();
        Evidence { before: &before, pods: &pods, job: job.as_ref(), nodes, events: &[], now: Timestamp(9) }.verdict()
    }

    fn outcome(pods: &[Value], job: Option<Value>, nodes: &[NodeRecord]) -> (Option<i32>, String) {
        match judge(Records { nodes: nodes.to_vec(), ..Default::default() }, pods, job, nodes) {
            Verdict::Seen(Observation::Ended(end)) => {
                (end.exit_code, end.finding.map(|finding| finding.cause).unwrap_or_default())
            }
            other => panic!("{other:?}"),
        }
    }

    fn failed_job(reason: &str) -> Option<Value> {
        Some(json!({"status": {"conditions": [{"type": "Failed", "status": "True", "reason": reason}]}}))
    }

    #[test]
    fn a_vanished_pod_is_judged_by_its_record_and_its_job() {
        let suspended = Some(json!({"spec": {"suspend": true}}));
        assert_eq!(outcome(&[], None, &[exited(7, false, 2)]), (Some(7), String::new()));
        assert_eq!(outcome(&[], None, &[exited(0, true, 2)]), (Some(0), "lost".into()));
        assert_eq!(outcome(&[], failed_job("BackoffLimitExceeded"), &[began()]), (None, "lost".into()));
        assert_eq!(outcome(&[], failed_job("PodFailurePolicy"), &[began()]), (None, "evicted".into()));
        assert_eq!(outcome(&[], suspended, &[exited(143, true, 2)]), (Some(143), "evicted".into()));
    }

    #[test]
    fn a_pod_that_the_kubelet_turned_away_or_evicted_is_evicted() {
        for reason in ["Evicted", "UnexpectedAdmissionError"] {
            let pods = [pod(0, json!({"phase": "Failed", "reason": reason}))];
            assert_eq!(outcome(&pods, Some(json!({})), &[NodeRecord::default()]), (None, "evicted".into()));
        }
    }

    #[test]
    fn a_pod_whose_node_lost_power_ended_at_its_last_sign_of_life() {
        let nodes = [NodeRecord { alive_at: Some(Timestamp(4)), ..began() }];
        let rebooted = json!({"exitCode": 255, "reason": "Unknown", "finishedAt": "1970-01-01T01:00:00Z"});
        for pods in [vec![], vec![pod(0, container(json!({"terminated": rebooted})))]] {
            let before = Records { nodes: nodes.to_vec(), ..Default::default() };
            let verdict = judge(before, &pods, failed_job("BackoffLimitExceeded"), &nodes);
            assert!(matches!(verdict, Verdict::Seen(Observation::Ended(Ending { ended_at: Timestamp(4), .. }))));
        }
    }

    #[test]
    fn the_first_node_to_fail_gives_the_outcome() {
        let pods = [pod(1, container(json!({"terminated": {"exitCode": 3}})))];
        let nodes = [exited(143, true, 5), exited(3, false, 4)];
        assert_eq!(outcome(&pods, failed_job("BackoffLimitExceeded"), &nodes), (Some(3), String::new()));
    }

    #[test]
    fn a_node_that_began_after_the_pods_were_listed_is_not_lost() {
        let before = Records { nodes: vec![NodeRecord::default()], ..Default::default() };
        let verdict = judge(before, &[], Some(json!({})), &[began()]);
        assert_eq!(verdict, Verdict::Seen(Observation::Running { since: Timestamp(1) }));
    }

    #[test]
    fn no_record_ends_an_attempt_whose_container_runs() {
        let nodes = [exited(0, false, 2)];
        let before = Records { nodes: nodes.to_vec(), halt: Some(Halt::Asked), ..Default::default() };
        let verdict = judge(before, &[pod(0, container(json!({"running": {}})))], Some(json!({})), &nodes);
        assert!(matches!(verdict, Verdict::Seen(Observation::Running { .. })), "{verdict:?}");
    }
}

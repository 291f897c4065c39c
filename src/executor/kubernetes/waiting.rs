//! Why a program has not begun: a reason to wait, or a finding where waiting would not help.

use std::time::Duration;

use super::objects::{Container, Event, Job, Pod, StateDetails};
use crate::{
    domain::{cause, failure::Finding, time::Timestamp},
    executor::Observation,
};

/// How long a fault that may pass, in a pull or a mount, is left to the kubelet's own retries.
const PATIENCE: Duration = Duration::from_secs(300);

/// Signs that a failed pull may work the next time. Any other fails the job at once.
const PASSING_PULL_FAULTS: [&str; 12] = [
    "timeout",
    "deadline exceeded",
    "context canceled",
    "connection reset",
    ": eof",
    "unexpected eof",
    "too many requests",
    "toomanyrequests",
    "qps exceeded",
    "internal server error",
    "bad gateway",
    "service unavailable",
];

/// For a Job that has not made a pod.
pub fn of_job(job: &Job, events: &[Event]) -> Result<Observation, Finding> {
    if job.spec.suspend {
        return Ok(Observation::Pending(
            "the Kubernetes Job is suspended until a queue such as Kueue admits it".into(),
        ));
    }
    let Some(Event { message, .. }) = latest(events, &job.metadata.uid, &["FailedCreate"]) else {
        return Ok(Observation::Pending("Kubernetes is creating the pod".into()));
    };
    let refused = ["is forbidden", "is invalid", "denied the request"].iter().any(|sign| message.contains(sign));
    if refused && !is_quota_full(message) {
        return Err(Finding::new(cause::LAUNCH_REJECTED, message));
    }
    Ok(Observation::Pending(format!("Kubernetes cannot create the pod yet: {message}")))
}

pub fn is_quota_full(message: &str) -> bool {
    message.contains("exceeded quota") || message.contains("status unknown for quota")
}

pub fn of_pod(pod: &Pod, events: &[Event], now: Timestamp) -> Result<Observation, Finding> {
    let Some(node) = &pod.spec.node_name else {
        return Ok(Observation::Pending(match pod.condition("PodScheduled", "False") {
            Some(why) => format!("Kubernetes cannot place the pod yet: {}", why.message),
            None => "Kubernetes is placing the pod".into(),
        }));
    };
    let event = |reasons: &[&str]| latest(events, &pod.metadata.uid, reasons);
    let overdue = |event: Option<&Event>| {
        let since = event.and_then(|event| event.first_timestamp).or(pod.metadata.creation_timestamp);
        since.is_some_and(|since| now.since(since) > PATIENCE)
    };
    for (container, StateDetails { reason, message, .. }) in containers(pod, |it| it.state.waiting.as_ref()) {
        match reason.as_str() {
            "ErrImageNeverPull" | "InvalidImageName" => {
                return Err(Finding::new(cause::IMAGE_PULL, format!("{reason}: {message}")));
            }
            "ErrImagePull" | "ImagePullBackOff" => {
                // During the back-off, an older kubelet keeps the registry's answer only in an event.
                let failure = events.iter().rfind(|it| it.message.starts_with("Failed to pull image"));
                let message = failure.filter(|_| reason != "ErrImagePull").map_or(message, |it| &it.message);
                let text = message.replace(&container.image, "").to_lowercase();
                let may_pass = PASSING_PULL_FAULTS.iter().any(|sign| text.contains(sign))
                    || text.trim_end_matches([' ', '"']) == "back-off pulling image";
                if may_pass && !overdue(failure) {
                    return Ok(Observation::Preparing(format!("pulling the image again after: {message}")));
                }
                return Err(Finding::new(cause::IMAGE_PULL, format!("{reason}: {message}")));
            }
            "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" => {
                // A kubelet under load reports its own slowness this way, and tries again.
                let may_pass = ["timed out", "deadline exceeded", "is reserved"].iter().any(|it| message.contains(it));
                if !may_pass || overdue(event(&["Failed"])) {
                    return Err(Finding::new(cause::LAUNCH_REJECTED, format!("{reason}: {message}")));
                }
            }
            _ => {}
        }
    }
    match event(&["Pulling", "Pulled"]).or(event(&["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"])) {
        Some(pull) if pull.reason.starts_with("Pull") => Ok(Observation::Preparing(pull.message.clone())),
        // Still being reported, and so not a fault that has passed.
        Some(fault) if fault.last_timestamp.zip(fault.first_timestamp).is_some_and(|(a, b)| a.since(b) > PATIENCE) => {
            Err(Finding::new(cause::LAUNCH_REJECTED, &fault.message))
        }
        Some(fault) => Ok(Observation::Preparing(fault.message.clone())),
        None => Ok(Observation::Preparing(format!("starting the container on node {node}"))),
    }
}

/// For a pod that ended before the wrapper took its claim.
pub fn failure_to_start(pod: &Pod) -> Finding {
    let failure = containers(pod, |it| it.state.terminated.as_ref()).find(|(_, state)| state.exit_code != 0);
    let Some((container, StateDetails { reason, message, exit_code, .. })) = failure else {
        return Finding::new(
            cause::LAUNCH_REJECTED,
            format!("pod {} ended before its program began", pod.metadata.name),
        );
    };
    if reason == "StartError" && message.contains("\"/bin/sh\"") {
        return Finding::new(cause::PROGRAM_NOT_FOUND, format!("the image needs a /bin/sh: {message}"));
    }
    let (name, message) = (&container.name, message.trim());
    Finding::new(cause::LAUNCH_REJECTED, format!("container `{name}` ended with {reason} ({exit_code}): {message}"))
}

fn containers(
    pod: &Pod,
    state: fn(&Container) -> Option<&StateDetails>,
) -> impl Iterator<Item = (&Container, &StateDetails)> {
    let all = pod.status.init_container_statuses.iter().chain(&pod.status.container_statuses);
    all.filter_map(move |container| Some((container, state(container)?)))
}

fn latest<'a>(events: &'a [Event], uid: &str, reasons: &[&str]) -> Option<&'a Event> {
    let wanted = |event: &&Event| event.involved_object.uid == uid && reasons.contains(&event.reason.as_str());
    events.iter().filter(wanted).max_by_key(|event| event.last_timestamp)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn after(seconds: u64, reason: &str, message: &str) -> Result<Observation, String> {
        let state = json!({"waiting": {"reason": reason, "message": message}});
        let pod = json!({
            "metadata": {"creationTimestamp": Timestamp(0)},
            "spec": {"nodeName": "n"},
            "status": {"containerStatuses": [{"name": "job", "image": "timeout:1", "state": state}]},
        });
        let now = Timestamp(0) + Duration::from_secs(seconds);
        of_pod(&serde_json::from_value(pod).unwrap(), &[], now).map_err(|finding| finding.cause)
    }

    #[test]
    fn only_a_pull_that_may_yet_work_is_waited_for() {
        assert_eq!(after(1, "ErrImagePull", "timeout:1: not found"), Err("image-pull".into()));
        assert_eq!(after(1, "ErrImagePull", "401 Unauthorized"), Err("image-pull".into()));
        for (reason, message) in [
            ("ErrImagePull", "429 Too Many Requests"),
            ("ErrImagePull", "dial tcp: i/o timeout"),
            ("ImagePullBackOff", "Back-off pulling image \"timeout:1\""),
        ] {
            assert!(matches!(after(1, reason, message), Ok(Observation::Preparing(_))), "{message}");
            assert_eq!(after(301, reason, message), Err("image-pull".into()));
        }
    }
}

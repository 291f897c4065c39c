//! Observing, stopping and tidying one attempt through its supervisor's records. All of it blocks.

use std::{
    fs, io,
    time::{Duration, Instant},
};

use rustix::process::Signal;

use crate::{
    domain::{
        cause,
        failure::Finding,
        launch::{AttemptRef, Ending},
        time::Timestamp,
    },
    executor::Observation,
    runtime::{self, Runtime, environment::ATTEMPT_MARK},
    supervisor::records::{Claim, Container, Records, modified_at},
    sys::{
        files::remove_tree,
        processes::{self, FileId, Identity},
        tools::Variables,
    },
};

/// How long one observation waits for killed orphans; the next one tries again.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(1);

/// The observation, and the claim if the attempt still holds what it names.
pub fn observe(attempt: &AttemptRef, tool_env: &Variables) -> io::Result<(Observation, Option<Claim>)> {
    let records = Records::of(&attempt.dir);
    let ended = |ending| Ok((Observation::Ended(ending), None));
    if let Some(ending) = records.ending()? {
        return ended(ending);
    }
    let Some(mut claim) = records.claim()? else { return Ok((observe_unclaimed(attempt, &records)?, None)) };
    if !records.supervisor_lives()? {
        // It may have finished its claim, or its whole job, since they were read.
        if let Some(ending) = records.ending()? {
            return ended(ending);
        }
        claim = records.claim()?.unwrap_or(claim);
        if end_orphans(attempt, &claim, tool_env)? {
            let ending = ending_without_supervisor(attempt, &records, claim.supervisor.as_ref())?;
            // Any later look comes to the same verdict, so a full disk need not hold the job's GPUs.
            let _ = records.write_ending(&ending, None);
            return ended(ending);
        }
    }
    let phase = records.phase()?;
    let observation = match phase.started_at {
        Some(since) => Observation::Running { since },
        None => Observation::Preparing(phase.doing.unwrap_or_else(|| "starting".to_owned())),
    };
    Ok((observation, Some(claim)))
}

/// The claim comes before any process, so processes without one mean that someone has deleted the records.
fn observe_unclaimed(attempt: &AttemptRef, records: &Records) -> io::Result<Observation> {
    if find_orphans(attempt, &Claim::default())?.is_empty() || records.claim()?.is_some() {
        return Ok(Observation::NotStarted);
    }
    Ok(if kill_orphans(attempt, &Claim::default())? {
        Observation::Ended(Ending::records_deleted())
    } else {
        Observation::Preparing("ending the processes of a job whose records were deleted".to_owned())
    })
}

fn ending_without_supervisor(
    attempt: &AttemptRef,
    records: &Records,
    supervisor: Option<&Identity>,
) -> io::Result<Ending> {
    let evidence = match supervisor {
        None if records.stop_requested() => None,
        None => Some("the job's supervisor ended before it could start the program"),
        Some(supervisor) if supervisor.is_from_this_boot() => {
            Some("the job's supervisor was killed, so the job's processes were ended")
        }
        Some(_) => Some("the machine restarted while the job ran"),
    };
    let finding = evidence.map(|evidence| Finding::new(cause::LOST, evidence));
    let (started_at, now) = (records.phase()?.started_at, Timestamp::now());
    // Not now, or a power cut would be charged as GPU time.
    let last_seen = records.last_sign_of_life().max(modified_at(&attempt.log)).max(started_at);
    let ended_at = supervisor.and(last_seen).map_or(now, |at| at.min(now));
    Ok(Ending { exit_code: None, finding, by_itself: false, started_at, ended_at })
}

/// Kills what a dead supervisor left. True once nothing of it runs.
fn end_orphans(attempt: &AttemptRef, claim: &Claim, tool_env: &Variables) -> io::Result<bool> {
    let Some(supervisor) = &claim.supervisor else { return Ok(true) };
    if !kill_orphans(attempt, claim)? {
        return Ok(false);
    }
    if claim.container.is_some() && supervisor.is_from_this_boot() {
        Records::of(&attempt.dir).note_life();
    }
    // Removed, not just killed, so that a start which the engine is still working on cannot follow.
    let removed = claim.container.as_ref().map_or(Ok(()), |container| container.remove(tool_env));
    // An engine that does not answer holds up this attempt only.
    Ok(removed.inspect_err(|error| tracing::warn!(job = %attempt.job, %error, "a lost job may still run")).is_ok())
}

fn kill_orphans(attempt: &AttemptRef, claim: &Claim) -> io::Result<bool> {
    let began = Instant::now();
    // A dying process loses its marks before it lets go of its GPU, so each one found is watched to its end.
    let mut orphans = Vec::new();
    loop {
        orphans.retain(processes::Process::is_alive);
        orphans.extend(find_orphans(attempt, claim)?);
        if orphans.is_empty() {
            return Ok(true);
        }
        Records::of(&attempt.dir).note_life();
        orphans.iter().for_each(|orphan| orphan.signal(Signal::KILL));
        if began.elapsed() > ORPHAN_PATIENCE {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Either this takes the claim, and the attempt never starts, or a supervisor has it and will see the request.
/// True in the first case.
pub fn stop(attempt: &AttemptRef) -> io::Result<bool> {
    let records = Records::of(&attempt.dir);
    let requested = records.request_stop();
    if records.take_claim(&Claim::default())? {
        return Ok(true);
    }
    if let Some(supervisor) = records.claim()?.and_then(|claim| claim.supervisor?.find()) {
        // A full disk may refuse the request's file, and must not make a job unstoppable.
        supervisor.signal(if requested.is_ok() { Signal::USR1 } else { Signal::TERM });
    }
    Ok(false)
}

/// The claim stays, so a late start still does nothing.
pub fn cleanup(attempt: &AttemptRef, runtime: &Runtime, tool_env: &Variables) -> io::Result<()> {
    // A job that is deleted as soon as it has ended takes its claim with it.
    let claim = Records::of(&attempt.dir).claim()?;
    if let Some(container) = claim.map_or_else(|| Container::of(runtime, attempt.id), |claim| claim.container) {
        container.remove(tool_env).map_err(io::Error::other)?;
    }
    // What a job made undeletable goes with the job itself.
    let _ = fs::remove_file(runtime::script_path(attempt));
    let _ = remove_tree(&runtime::scratch(attempt));
    Ok(())
}

fn find_orphans(attempt: &AttemptRef, claim: &Claim) -> io::Result<Vec<processes::Process>> {
    let supervisor = claim.supervisor.as_ref();
    // With no supervisor to date them, an earlier attempt's processes could not be told from this one's by the log.
    let output = claim.output.or_else(|| supervisor.and_then(|_| FileId::of(&attempt.log)));
    processes::orphans(&format!("{ATTEMPT_MARK}={}", attempt.id), output, supervisor)
}

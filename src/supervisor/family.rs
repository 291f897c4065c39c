//! The supervisor's descendants. As their subreaper it inherits every orphan, even one that called `setsid`, so
//! "I have no child" proves that all of them are gone.

use std::{
    io::{self, Read},
    os::unix::{net::UnixStream, process::CommandExt},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{Signal, WaitOptions},
};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1};

use super::records::Records;
use crate::sys::processes;

/// The safety net for a stop whose signal did not arrive.
const LONGEST_NAP: Duration = Duration::from_secs(5);

/// What a program leaves behind may still be passing on its last output, as `tee` does.
const STRAY_PATIENCE: Duration = Duration::from_millis(200);
const STRAY_GRACE: Duration = Duration::from_secs(2);

/// Apptainer's own processes, by the start of their names. They serve the container's files, which a program that
/// saves a checkpoint on TERM still needs, and they end with it.
const APPTAINER_HELPERS: [&str; 6] = ["starter", "appinit", "sinit", "squashfuse", "fuse-overlayfs", "fuse2fs"];

/// Why to stop waiting for a program that still runs.
#[derive(Clone, Copy, Debug)]
pub enum Interruption {
    Stop,
    Deadline,
    /// The supervisor itself got TERM or INT.
    Terminated,
}

pub struct Family {
    records: Records,
    /// Gets a byte with each signal.
    signals: UnixStream,
    terminated: Arc<AtomicBool>,
    /// The process spawned last, and its exit code once it has been reaped.
    leader: i32,
    exit_code: Option<i32>,
}

impl Family {
    /// Leaves the server's session, and becomes the reaper of all that this process will start.
    pub fn adopt(records: Records) -> io::Result<Self> {
        rustix::process::setsid()?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // Under this name, an operator's `pkill taod` ends the server and spares its jobs.
        let _ = std::fs::write("/proc/self/comm", "job-supervisor");
        let terminated = Arc::new(AtomicBool::new(false));
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register(signal, terminated.clone())?;
        }
        let (signals, sender) = UnixStream::pair()?;
        for signal in [SIGCHLD, SIGUSR1, SIGHUP, SIGTERM, SIGINT] {
            signal_hook::low_level::pipe::register(signal, sender.try_clone()?)?;
        }
        Ok(Self { records, signals, terminated, leader: 0, exit_code: None })
    }

    pub fn spawn(&mut self, mut command: Command) -> io::Result<()> {
        // In a group of its own, a script's `kill 0` does not reach the supervisor.
        let child = command.process_group(0).spawn()?;
        (self.leader, self.exit_code) = (child.id().cast_signed(), None);
        Ok(())
    }

    /// The leader's exit code, unless something interrupts first.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<i32, Interruption> {
        loop {
            self.reap();
            if let Some(code) = self.exit_code {
                return Ok(code);
            }
            if let Some(why) = self.interruption(deadline) {
                return Err(why);
            }
            self.nap(deadline.map_or(LONGEST_NAP, |deadline| deadline.saturating_duration_since(Instant::now())));
        }
    }

    pub fn interruption(&self, deadline: Option<Instant>) -> Option<Interruption> {
        if self.records.stop_requested() {
            Some(Interruption::Stop)
        } else if self.terminated.load(Ordering::Relaxed) {
            Some(Interruption::Terminated)
        } else {
            deadline.is_some_and(|deadline| deadline <= Instant::now()).then_some(Interruption::Deadline)
        }
    }

    /// TERM, `grace`, then KILL, until no descendant is left. Gives the leader's exit code.
    pub fn end(&mut self, mut grace: Duration) -> Option<i32> {
        if self.exit_code.is_some() {
            self.empties_within(STRAY_PATIENCE);
            grace = grace.min(STRAY_GRACE);
        }
        if self.reap() {
            return self.exit_code;
        }
        let is_helper = |name: &str| APPTAINER_HELPERS.iter().any(|helper| name.starts_with(helper));
        let family = processes::own_descendants();
        let only_helpers = family.iter().all(|process| is_helper(&process.name));
        for process in family.iter().filter(|process| only_helpers || !is_helper(&process.name)) {
            process.signal(Signal::TERM);
            process.signal(Signal::CONT);
        }
        // One that is stuck in a driver call still holds its GPU, so this waits as long as it takes.
        while !self.empties_within(grace) {
            processes::own_descendants().iter().for_each(|process| process.signal(Signal::KILL));
            grace = Duration::from_millis(200);
        }
        self.exit_code
    }

    pub fn empties_within(&mut self, patience: Duration) -> bool {
        self.comes_true_within(patience, Self::reap)
    }

    pub fn leader_ends_within(&mut self, patience: Duration) -> bool {
        self.comes_true_within(patience, |family| family.reap() || family.exit_code.is_some())
    }

    fn comes_true_within(&mut self, patience: Duration, condition: fn(&mut Self) -> bool) -> bool {
        let began = Instant::now();
        while !condition(self) {
            let Some(left) = patience.checked_sub(began.elapsed()) else { return false };
            self.nap(left);
        }
        true
    }

    /// Sleeps until a signal arrives, or for at most `span`.
    pub fn nap(&self, span: Duration) {
        let _ = self.signals.set_read_timeout(Some(span.clamp(Duration::from_millis(1), LONGEST_NAP)));
        let _ = (&self.signals).read(&mut [0; 64]);
    }

    /// Collects the children that have ended. True when none is left.
    fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid.as_raw_pid() == self.leader && self.exit_code.is_none() => {
                    self.exit_code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return false,
                Err(_) => return true,
            }
        }
    }
}

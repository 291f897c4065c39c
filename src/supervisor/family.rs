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
use crate::{
    runtime,
    sys::{
        processes::{self, Process},
        tools,
    },
};

/// The safety net for a stop whose signal did not arrive, and the time between two signs of life.
const LONGEST_NAP: Duration = Duration::from_secs(5);

/// What a program leaves behind may still be passing on its last output, as `tee` does.
const STRAY_PATIENCE: Duration = Duration::from_millis(200);
/// For one that has its last input still to go through. `runtime/stop.sh` waits as long.
const FILTER_PATIENCE: Duration = Duration::from_secs(30);
const STRAY_GRACE: Duration = Duration::from_secs(2);
/// Only a child's end is signalled, so other descendants are looked at this often.
const POLL: Duration = Duration::from_millis(50);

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
    /// Something was signalled while the leader still ran.
    pub cut_short: bool,
    /// The last [`Self::end`] had to kill something.
    pub outlasted_grace: bool,
    noted_life_at: Instant,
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
        Ok(Self {
            records,
            signals,
            terminated,
            leader: 0,
            exit_code: None,
            cut_short: false,
            outlasted_grace: false,
            noted_life_at: Instant::now(),
        })
    }

    pub fn spawn(&mut self, mut command: Command) -> io::Result<()> {
        // In a group of its own, a script's `kill 0` does not reach the supervisor.
        let child = command.process_group(0).spawn()?;
        (self.leader, self.exit_code, self.cut_short) = (child.id().cast_signed(), None, false);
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
            let began = Instant::now();
            let is_patient = |family: &Self| began.elapsed() < FILTER_PATIENCE && family.interruption(None).is_none();
            while !self.empties_within(STRAY_PATIENCE) && is_patient(self) && is_draining(&processes::own_descendants())
            {
            }
            grace = grace.min(STRAY_GRACE);
        }
        let began = Instant::now();
        let left = || grace.saturating_sub(began.elapsed());
        while !self.reap() && !left().is_zero() {
            let chosen = choose(processes::own_descendants(), left());
            self.signal(&chosen, &[Signal::TERM, Signal::CONT]);
            while chosen.iter().any(Process::is_alive) && !left().is_zero() {
                self.nap(left().min(POLL));
            }
            self.empties_within(left().min(STRAY_PATIENCE));
        }
        // One that is stuck in a driver call still holds its GPU, so this waits as long as it takes.
        self.outlasted_grace = !self.reap();
        while !self.reap() {
            self.signal(&processes::own_descendants(), &[Signal::KILL]);
            self.empties_within(STRAY_PATIENCE);
        }
        self.exit_code
    }

    fn signal(&mut self, processes: &[Process], signals: &[Signal]) {
        self.cut_short |= self.exit_code.is_none() && !processes::is_exiting(self.leader);
        for process in processes {
            signals.iter().for_each(|&signal| process.signal(signal));
        }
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
    pub fn nap(&mut self, span: Duration) {
        if self.noted_life_at.elapsed() >= LONGEST_NAP / 2 {
            self.records.note_life();
            self.noted_life_at = Instant::now();
        }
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

/// Those whose turn it is to get TERM, by the rule of `runtime/stop.sh`.
fn choose(mut family: Vec<Process>, patience: Duration) -> Vec<Process> {
    if family.len() < 2 {
        return family;
    }
    // A job may have used up the processes that its user may have, and must get its TERM all the same.
    if let Ok(chosen) = ask_stop_script("choose \"$@\"; echo $chosen", &family, patience / 2) {
        let chosen: Vec<i32> = chosen.split_whitespace().flat_map(str::parse).collect();
        family.retain(|process| chosen.contains(&process.pid));
    }
    family
}

fn is_draining(family: &[Process]) -> bool {
    ask_stop_script("is_draining \"$@\"", family, FILTER_PATIENCE).is_ok()
}

fn ask_stop_script(question: &str, family: &[Process], patience: Duration) -> Result<String, String> {
    let script = format!("{}{question}", runtime::STOP);
    let mut command = tools::command(&["/bin/sh", "-c", &script, "sh"], &tools::Variables::new());
    command.args(family.iter().map(|process| process.pid.to_string()));
    tools::ask(command, patience)
}

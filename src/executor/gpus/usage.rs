//! Whether the processes on a GPU leave it free for a job.

use super::smi::{Load, Process};

/// A desktop's helpers, such as gnome-remote-desktop-daemon, compute too, and hold up to about 500 MiB for ever.
const SPARE_MB: u64 = 1024;
/// A small model can keep a GPU busy in less memory than that.
const BUSY_PERCENT: u64 = 50;
/// More than a desktop takes to draw itself.
const DRAWING_MB: u64 = 4096;
const NAMED: usize = 4;
const LONGEST_NAME: usize = 60;

/// What takes the GPU, in words, or `None` if it is free.
pub fn taken_by(processes: Vec<Process>, load: &Load) -> Option<String> {
    if processes.is_empty() {
        // In a container the driver lists none of the host's processes, nor under WSL those of Windows.
        let is_filled = load.used_mb.zip(load.total_mb).is_some_and(|(used, total)| used > DRAWING_MB.max(total / 2));
        return is_filled.then(|| "unlisted processes, which hold most of its memory".to_owned());
    }
    // WSL and some containers do not tell a process's memory.
    let held = processes.iter().map(|process| process.memory_mb).sum::<Option<u64>>().or(load.used_mb);
    let spare = load.total_mb.map_or(SPARE_MB, |total| SPARE_MB.min(total / 4));
    let names = describe(processes);
    match held {
        _ if load.is_exclusive => Some(format!("{names}, in exclusive mode")),
        Some(held) if held <= spare => {
            (load.busy_percent >= Some(BUSY_PERCENT)).then(|| format!("{names}, while the GPU is over half busy"))
        }
        _ => Some(names),
    }
}

/// Such as "python3 (pid 4242, 9100 MiB)", the largest first.
pub fn describe(mut processes: Vec<Process>) -> String {
    processes.sort_by_key(|process| std::cmp::Reverse(process.memory_mb));
    let mut parts: Vec<String> = processes.iter().take(NAMED).map(describe_one).collect();
    if processes.len() > NAMED {
        parts.push(format!("{} more", processes.len() - NAMED));
    }
    parts.join(", ")
}

fn describe_one(process: &Process) -> String {
    let program = process.name.and_then(|name| name.split(' ').next()?.rsplit('/').next()).unwrap_or("a process");
    let memory = process.memory_mb.map(|megabytes| format!(", {megabytes} MiB")).unwrap_or_default();
    format!("{program:.LONGEST_NAME$} (pid {}{memory})", process.pid)
}

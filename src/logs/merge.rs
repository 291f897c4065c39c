//! Merging the nodes' own files into the job's log, since appends from several hosts are not safe on NFS.
//!
//! The log advances in steps. A step is first journalled with the bytes that it adds, then written at its fixed
//! offset, so whoever writes it again, however late, changes nothing. There is no lock, which a stopped process
//! could hold for ever. Instead a marker file is named after the newest step, and a step is committed by renaming
//! the marker: names never come back, so of two servers that start from the same step only one succeeds.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{CHUNK, read_from};
use crate::{domain::launch::AttemptRef, sys::nfs};

const STEP_BYTES: usize = 1024 * 1024;
/// A job that prints without pause must not hold up its caller.
const STEPS_PER_CALL: usize = 32;
const MARKER: &str = "head-";
/// The step before any other, which has no file.
const ORIGIN: &str = "origin";

/// Moves what is new in `files`, one per node in rank order and all in one folder, into the job's log. Blocks.
///
/// One node's bytes are copied unchanged. Those of several go in whole lines, each after `[node N] `. With
/// `finish` the rest is flushed and synced, and later calls add nothing. A file that is missing, a link or not a
/// plain file counts as empty; the folders above it must be ones that the job cannot replace. Nothing else may
/// write to the log between the attempt's creation and the finishing call.
pub fn merge(attempt: &AttemptRef, files: &[PathBuf], finish: bool) -> io::Result<()> {
    let journal = Journal::open(attempt)?;
    let log = File::options().write(true).open(&attempt.log)?;
    files.first().and_then(|file| file.parent()).into_iter().for_each(nfs::refresh);
    let mut steps = 0;
    while finish || steps < STEPS_PER_CALL {
        steps += 1;
        let (head, step) = journal.recover(&log)?;
        let Some((next, bytes)) = step.next(files, finish)? else { break };
        // The journal is about to forget the previous step's bytes.
        log.sync_data()?;
        if journal.commit(&head, &next, &bytes)? {
            log.write_all_at(&bytes, next.log_start)?;
        }
    }
    if finish { log.sync_data() } else { Ok(()) }
}

#[derive(Default, Serialize, Deserialize)]
struct Step {
    number: usize,
    log_start: u64,
    log_end: u64,
    /// How much of each node's file is in the log after this step.
    taken: Vec<u64>,
    is_last: bool,
}

impl Step {
    fn next(&self, files: &[PathBuf], finish: bool) -> io::Result<Option<(Self, Vec<u8>)>> {
        if self.is_last {
            return Ok(None);
        }
        let mut taken = self.taken.clone();
        taken.resize(taken.len().max(files.len()), 0);
        let mut bytes = Vec::new();
        // Each step begins with another node, so that a loud one cannot crowd out the rest.
        for node in (0..files.len()).map(|turn| (turn + self.number) % files.len()) {
            let Some(file) = open_node_file(&files[node])? else { continue };
            if files.len() == 1 {
                bytes = read_from(&file, taken[node], STEP_BYTES)?;
                taken[node] += bytes.len() as u64;
            } else if bytes.len() < STEP_BYTES {
                taken[node] += take_lines(&file, taken[node], node, finish, &mut bytes)?;
            }
        }
        if bytes.is_empty() && !finish {
            return Ok(None);
        }
        let log_end = self.log_end + bytes.len() as u64;
        let step = Self { number: self.number + 1, log_start: self.log_end, log_end, taken, is_last: bytes.is_empty() };
        Ok(Some((step, bytes)))
    }
}

fn open_node_file(path: &Path) -> io::Result<Option<File>> {
    // Without NONBLOCK, opening a FIFO would wait for a writer.
    match rustix::fs::open(path, OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
    {
        Ok(fd) => {
            let file = File::from(fd);
            Ok(file.metadata()?.is_file().then_some(file))
        }
        // A job can bring about each of these, and that must not keep it from ending.
        Err(Errno::NOENT | Errno::LOOP | Errno::NXIO | Errno::NOTDIR) => Ok(None),
        Err(Errno::ACCESS) => {
            tracing::warn!(path = %path.display(), "a node's output is left out of the log: permission denied");
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

/// Adds the node's whole lines from `offset` to `out`, and returns how many of the file's bytes that took.
/// A carriage return ends a line too, or a progress bar would show nothing until it was full.
fn take_lines(file: &File, offset: u64, node: usize, finish: bool, out: &mut Vec<u8>) -> io::Result<u64> {
    let is_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
    let text = read_from(file, offset, CHUNK)?;
    let length = match text.iter().rposition(is_break) {
        Some(last) => last + 1,
        None if finish || text.len() == CHUNK => text.len(),
        None => 0,
    };
    let mut after_return = length > 0 && offset > 0 && read_from(file, offset - 1, 1)? == b"\r";
    for line in text[..length].split_inclusive(is_break) {
        if !(line == b"\r" || (line == b"\n" && after_return)) {
            write!(out, "[node {node}] ")?;
        }
        out.extend(line);
        if !line.last().is_some_and(is_break) {
            out.push(b'\n');
        }
        after_return = line.ends_with(b"\r");
    }
    Ok(length as u64)
}

/// A folder with the marker and the step that it names: one line of JSON, then the step's bytes.
struct Journal {
    dir: PathBuf,
    log_offset: u64,
}

impl Journal {
    fn open(attempt: &AttemptRef) -> io::Result<Self> {
        // Beside the log, because a job may be able to write in its attempt's folder.
        let dir = attempt.log.with_file_name(format!("merge-{}", attempt.id));
        if !dir.try_exists()? {
            let draft = attempt.log.with_file_name(format!("merge-draft-{}", Uuid::new_v4()));
            fs::create_dir(&draft)?;
            File::create(draft.join(format!("{MARKER}{ORIGIN}")))?;
            // A journal is never empty, so this cannot replace one that another server has made meanwhile.
            if let Err(error) = fs::rename(&draft, &dir) {
                fs::remove_dir_all(&draft)?;
                if !dir.try_exists()? {
                    return Err(error);
                }
            }
        }
        Ok(Self { dir, log_offset: attempt.log_offset })
    }

    /// The newest step and its name, once all its bytes are in the log.
    fn recover(&self, log: &File) -> io::Result<(String, Step)> {
        // The marker or its step can vanish while another server commits.
        let mut tries = 0;
        loop {
            match self.try_recover(log) {
                Err(error) if error.kind() == ErrorKind::NotFound && tries < 100 => tries += 1,
                result => return result,
            }
        }
    }

    fn try_recover(&self, log: &File) -> io::Result<(String, Step)> {
        let name = fs::read_dir(&self.dir)?
            .find_map(|entry| Some(entry.ok()?.file_name().to_str()?.strip_prefix(MARKER)?.to_owned()))
            .ok_or_else(|| io::Error::new(ErrorKind::NotFound, format!("no marker in {}", self.dir.display())))?;
        if name == ORIGIN {
            return Ok((name, Step { log_start: self.log_offset, log_end: self.log_offset, ..Step::default() }));
        }
        let mut file = BufReader::new(File::open(self.dir.join(&name))?);
        let mut header = String::new();
        file.read_line(&mut header)?;
        let step: Step = serde_json::from_str(&header)?;
        if log.metadata()?.len() < step.log_end {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            log.write_all_at(&bytes, step.log_start)?;
        }
        Ok((name, step))
    }

    /// False if another server has moved on from `head`.
    fn commit(&self, head: &str, step: &Step, bytes: &[u8]) -> io::Result<bool> {
        let name = Uuid::new_v4().to_string();
        // Removed on drop, so that a full disk is not filled further by one draft per try.
        let mut draft = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempfile_in(&self.dir)?;
        draft.write_all(format!("{}\n", serde_json::to_string(step)?).as_bytes())?;
        draft.write_all(bytes)?;
        draft.as_file().sync_data()?;
        draft.keep()?;
        let marker = |name: &str| self.dir.join(format!("{MARKER}{name}"));
        match fs::rename(marker(head), marker(&name)) {
            Ok(()) => {
                // The step must outlast a power cut if any of its bytes in the log do.
                File::open(&self.dir)?.sync_all()?;
                // What cannot be removed goes with the job.
                let _ = fs::remove_file(self.dir.join(head));
                Ok(true)
            }
            // The draft stays: NFS also answers so when it repeats a rename that worked.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::ids::{AttemptId, JobId};

    const EARLIER: &str = "earlier attempt\n";

    struct Rig {
        _dir: tempfile::TempDir,
        attempt: AttemptRef,
        files: Vec<PathBuf>,
    }

    impl Rig {
        fn new(nodes: u32) -> Self {
            let dir = tempfile::tempdir().unwrap();
            let log = dir.path().join("log");
            fs::write(&log, EARLIER).unwrap();
            let (id, job, log_offset) = (AttemptId::random(), JobId::random(), EARLIER.len() as u64);
            let attempt = AttemptRef { id, job, dir: dir.path().to_owned(), log, log_offset, nodes };
            let files = (0..nodes).map(|node| dir.path().join(format!("node-{node}"))).collect();
            Self { _dir: dir, attempt, files }
        }

        fn print(&self, node: usize, text: &str) {
            let mut file = File::options().create(true).append(true).open(&self.files[node]).unwrap();
            file.write_all(text.as_bytes()).unwrap();
        }

        fn merge(&self, finish: bool) -> String {
            merge(&self.attempt, &self.files, finish).unwrap();
            fs::read_to_string(&self.attempt.log).unwrap().strip_prefix(EARLIER).unwrap().to_owned()
        }

        /// The first part of a call, which the test may continue later or never.
        fn plan(&self) -> (Journal, File, String, Step, Vec<u8>) {
            let journal = Journal::open(&self.attempt).unwrap();
            let log = File::options().write(true).open(&self.attempt.log).unwrap();
            let (head, step) = journal.recover(&log).unwrap();
            let (next, bytes) = step.next(&self.files, false).unwrap().unwrap();
            (journal, log, head, next, bytes)
        }
    }

    #[test]
    fn one_node_is_copied_unchanged_and_nothing_follows_the_finish() {
        let rig = Rig::new(1);
        assert_eq!(rig.merge(false), "");
        rig.print(0, "a\r\nhalf");
        assert_eq!(rig.merge(false), "a\r\nhalf");
        let rest = "x".repeat(2 * STEP_BYTES + 1);
        rig.print(0, &rest);
        assert_eq!(rig.merge(true), format!("a\r\nhalf{rest}"));
        rig.print(0, "too late");
        assert!(rig.merge(true).ends_with('x'));
    }

    #[test]
    fn several_nodes_go_in_whole_prefixed_lines() {
        let rig = Rig::new(2);
        rig.print(0, "one\nhal");
        rig.print(1, "\r10%\r20%\r");
        let first = "[node 0] one\n\r[node 1] 10%\r[node 1] 20%\r";
        assert_eq!(rig.merge(false), first);
        rig.print(1, "\n");
        assert_eq!(rig.merge(false), format!("{first}\n"));
        rig.print(0, "f");
        assert_eq!(rig.merge(true), format!("{first}\n[node 0] half\n"));
    }

    #[test]
    fn an_endless_line_is_broken_rather_than_held() {
        let rig = Rig::new(2);
        rig.print(1, &"x".repeat(2 * CHUNK + 1));
        assert_eq!(rig.merge(false), format!("[node 1] {}\n", "x".repeat(CHUNK)).repeat(2));
    }

    #[test]
    fn a_death_after_the_commit_leaves_no_gap_or_repeat() {
        for written in [0, 5, 11, 22] {
            let rig = Rig::new(2);
            rig.print(0, "a\n");
            rig.print(1, "b\n");
            let (journal, log, head, step, bytes) = rig.plan();
            assert!(journal.commit(&head, &step, &bytes).unwrap());
            log.write_all_at(&bytes[..written], step.log_start).unwrap();
            rig.print(0, "c\n");
            assert_eq!(rig.merge(true), "[node 0] a\n[node 1] b\n[node 0] c\n");
        }
    }

    #[test]
    fn a_server_that_stalled_before_its_commit_is_turned_away() {
        let rig = Rig::new(2);
        rig.print(1, "b\n");
        let (journal, _, head, step, bytes) = rig.plan();
        rig.print(0, "a\n");
        let merged = rig.merge(false);
        assert!(!journal.commit(&head, &step, &bytes).unwrap());
        assert_eq!(rig.merge(true), merged);
    }

    #[test]
    fn servers_that_merge_at_once_give_each_line_once_and_in_order() {
        let rig = Rig::new(3);
        std::thread::scope(|scope| {
            for node in 0..3 {
                let rig = &rig;
                scope.spawn(move || {
                    for line in 0..40 {
                        rig.print(node, &format!("{line}\n"));
                        rig.merge(false);
                    }
                });
            }
        });
        let log = rig.merge(true);
        assert_eq!(log.lines().count(), 120);
        for prefix in ["[node 0] ", "[node 1] ", "[node 2] "] {
            assert!(log.lines().filter_map(|line| line.strip_prefix(prefix)?.parse::<u32>().ok()).eq(0..40));
        }
    }

    #[test]
    fn links_pipes_and_folders_are_not_read() {
        let rig = Rig::new(4);
        std::os::unix::fs::symlink(&rig.attempt.log, &rig.files[0]).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &rig.files[1], Mode::RWXU).unwrap();
        fs::create_dir(&rig.files[2]).unwrap();
        rig.print(3, "fine\n");
        assert_eq!(rig.merge(true), "[node 3] fine\n");
    }
}

//! What an attempt's folder says. These files outlive the cluster's objects, and every replica sees them.
//!
//! The server's own records are written once: the first writer wins, so a server that wakes from a stall changes
//! nothing. The subfolder `pods` is mounted in the attempt's pods, and whatever is in it is the program's word.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    domain::{
        failure::Finding,
        launch::{AttemptRef, Ending},
        time::Timestamp,
    },
    sys::{draft::Draft, files::if_present, nfs},
};

const CLAIM: &str = "claim.json";
const LAUNCHED: &str = "launched.json";
const HALT: &str = "halt.json";
const ENDING: &str = "ending.json";

/// Which Job may run the attempt. Only that one is ever given the Secret, without which no container starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Claim {
    Job { uid: String },
    Nobody,
}

impl Claim {
    pub fn is_held_by(&self, job_uid: &str) -> bool {
        matches!(self, Self::Job { uid } if uid == job_uid)
    }
}

/// Why the attempt's pods are being ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Halt {
    Asked,
    Failed { exit_code: Option<i32>, finding: Option<Finding> },
}

#[derive(Debug, Default)]
pub struct Records {
    pub claim: Option<Claim>,
    /// Every object has been created.
    pub launched: bool,
    /// Once this is there, no further node can begin.
    pub halt: Option<Halt>,
    pub ending: Option<Ending>,
    pub nodes: Vec<NodeRecord>,
}

/// What the wrapper left for one node.
#[derive(Clone, Debug, Default)]
pub struct NodeRecord {
    pub began: Option<Began>,
    pub exit: Option<Exit>,
    pub missing_program: Option<String>,
    /// The wrapper's last sign of life, which it gives every five seconds.
    pub alive_at: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub struct Began {
    /// Empty for an instant after the file is made.
    pub pod_uid: String,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub struct Exit {
    pub code: i32,
    /// The container was told to end.
    pub signalled: bool,
    pub at: Timestamp,
}

pub fn pods_dir(attempt: &AttemptRef) -> PathBuf {
    attempt.dir.join("pods")
}

pub fn node_file(attempt: &AttemptRef, rank: u32, extension: &str) -> PathBuf {
    pods_dir(attempt).join(format!("node-{rank}.{extension}"))
}

pub fn read(attempt: &AttemptRef) -> io::Result<Records> {
    Ok(Records {
        ending: read_record(&attempt.dir, ENDING)?,
        halt: read_record(&attempt.dir, HALT)?,
        launched: read_record(&attempt.dir, LAUNCHED)?.unwrap_or(false),
        claim: read_claim(&attempt.dir)?,
        nodes: read_nodes(attempt),
    })
}

pub fn read_claim(attempt_dir: &Path) -> io::Result<Option<Claim>> {
    read_record(attempt_dir, CLAIM)
}

pub fn read_nodes(attempt: &AttemptRef) -> Vec<NodeRecord> {
    nfs::refresh(&pods_dir(attempt));
    let node = |rank| {
        let file = |extension| read_untrusted(&node_file(attempt, rank, extension));
        let exit = file("exit").and_then(|(text, at)| {
            let (code, signalled) = text.split_once(' ')?;
            Some(Exit { code: code.parse().ok()?, signalled: !signalled.trim().is_empty(), at })
        });
        NodeRecord {
            began: file("claim").map(|(text, at)| Began { pod_uid: text.trim().to_owned(), at }),
            exit,
            missing_program: file("missing").map(|(name, _)| name),
            alive_at: file("alive").map(|(_, at)| at),
        }
    };
    (0..attempt.nodes).map(node).collect()
}

pub fn make_pods_dir(attempt: &AttemptRef) -> io::Result<()> {
    match fs::create_dir(pods_dir(attempt)) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Returns the claim that holds, which is this one only if it came first.
pub fn claim(attempt: &AttemptRef, claim: &Claim) -> io::Result<Claim> {
    // The folder is missing once the job has been deleted.
    if_present(write_once(&attempt.dir, CLAIM, claim))?;
    Ok(read_claim(&attempt.dir)?.unwrap_or(Claim::Nobody))
}

pub fn mark_launched(attempt: &AttemptRef) -> io::Result<()> {
    write_once(&attempt.dir, LAUNCHED, &true).map(drop)
}

/// Keeps whatever has not begun from ever beginning. True the first time.
pub fn halt(attempt: &AttemptRef, why: &Halt) -> io::Result<bool> {
    claim(attempt, &Claim::Nobody)?;
    for rank in 0..attempt.nodes {
        // A folder in its place makes the wrapper's claim fail. This fails in turn if the node has begun.
        let _ = fs::create_dir(node_file(attempt, rank, "claim"));
    }
    write_once(&attempt.dir, HALT, why)
}

pub fn end(attempt: &AttemptRef, ending: &Ending) -> io::Result<()> {
    write_once(&attempt.dir, ENDING, ending).map(drop)
}

fn read_record<T: DeserializeOwned>(dir: &Path, name: &str) -> io::Result<Option<T>> {
    Ok(if_present(nfs::afresh(&dir.join(name), fs::read))?.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
}

/// True if this call wrote it. The file appears whole or not at all.
fn write_once(dir: &Path, name: &str, record: &impl Serialize) -> io::Result<bool> {
    let path = dir.join(name);
    if path.exists() {
        return Ok(false);
    }
    Draft::private(&path, &serde_json::to_vec(record)?)?.create()
}

/// The start of a file that a program could have replaced with anything, and when it was written.
fn read_untrusted(path: &Path) -> Option<(String, Timestamp)> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let written = file.metadata().ok().filter(fs::Metadata::is_file)?.modified().ok()?;
    let mut bytes = Vec::new();
    file.take(256).read_to_end(&mut bytes).ok()?;
    Some((String::from_utf8_lossy(&bytes).replace('\0', ""), Timestamp::from(written).min(Timestamp::now())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::ids::{AttemptId, JobId};

    fn attempt_in(dir: &Path) -> AttemptRef {
        let (id, job) = (AttemptId::random(), JobId::random());
        let attempt = AttemptRef { id, job, dir: dir.into(), log: dir.join("log"), log_offset: 0, nodes: 2 };
        make_pods_dir(&attempt).unwrap();
        attempt
    }

    #[test]
    fn the_first_claim_holds() {
        let dir = tempfile::tempdir().unwrap();
        let attempt = attempt_in(dir.path());
        let first = Claim::Job { uid: "first".into() };
        assert_eq!(claim(&attempt, &first).unwrap(), first);
        assert!(halt(&attempt, &Halt::Asked).unwrap());
        assert_eq!(claim(&attempt, &Claim::Job { uid: "late".into() }).unwrap(), first);
    }

    #[test]
    fn halting_bars_the_nodes_that_have_not_begun() {
        let dir = tempfile::tempdir().unwrap();
        let attempt = attempt_in(dir.path());
        fs::write(node_file(&attempt, 0, "claim"), "pod\n").unwrap();
        halt(&attempt, &Halt::Asked).unwrap();
        let records = read(&attempt).unwrap();
        assert_eq!(records.claim, Some(Claim::Nobody));
        assert_eq!(records.nodes[0].began.as_ref().unwrap().pod_uid, "pod");
        assert!(records.nodes[1].began.is_none());
        assert!(File::create_new(node_file(&attempt, 1, "claim")).is_err());
    }

    #[test]
    #[ignore = "needs NFS"]
    fn on_nfs_what_a_pod_or_another_replica_writes_is_seen_at_once() {
        let [here, there] = nfs::tests::two_hosts();
        let ours = attempt_in(&here);
        let theirs = AttemptRef { dir: there, ..ours.clone() };
        let merge = || super::super::merge_output(&ours, false).map(|()| fs::read_to_string(&ours.log).unwrap());
        fs::write(&ours.log, "").unwrap();
        assert_eq!(merge().unwrap(), "");
        fs::write(node_file(&theirs, 1, "log"), "line\n").unwrap();
        assert_eq!(merge().unwrap(), "[node 1] line\n");

        assert!(read(&ours).unwrap().nodes[0].exit.is_none());
        fs::write(node_file(&theirs, 0, "exit"), "7 \n").unwrap();
        assert_eq!(read_nodes(&ours)[0].exit.unwrap().code, 7);
        halt(&theirs, &Halt::Asked).unwrap();
        assert_eq!(read(&ours).unwrap().halt, Some(Halt::Asked));
    }

    #[test]
    fn links_pipes_and_rubbish_are_no_records() {
        let dir = tempfile::tempdir().unwrap();
        let attempt = attempt_in(dir.path());
        fs::write(dir.path().join("private"), "0 \n").unwrap();
        std::os::unix::fs::symlink("../private", node_file(&attempt, 0, "exit")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, node_file(&attempt, 0, "claim"), rustix::fs::Mode::RWXU).unwrap();
        fs::write(node_file(&attempt, 1, "exit"), b"\xff \0").unwrap();
        assert!(read_nodes(&attempt).iter().all(|node| node.began.is_none() && node.exit.is_none()));
    }
}

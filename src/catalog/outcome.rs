//! Whether a program succeeded. Its exit code alone does not say: several of NVIDIA's entrypoints exit with 0 after
//! their trainer has crashed, and others never write a SUCCESS status.

use std::{
    io::{BufRead, Read},
    sync::LazyLock,
};

use regex::bytes::Regex;

use super::{Action, definition::Family};

/// A longer line is read in pieces, so that a log with no line ends costs no memory.
const LONGEST_LINE: u64 = 64 * 1024;
/// Kept from one piece to the next, so that no mark is cut in two.
const OVERLAP: usize = 64;

/// Patterns, not JSON, since a line may hold NaN or be cut short. Quotes inside a message are escaped, so cannot match.
static STATUS: LazyLock<Regex> = LazyLock::new(|| pattern(r#""status":\s*"(SUCCESS|FAILURE)""#));
static MESSAGE: LazyLock<Regex> = LazyLock::new(|| pattern(r#""message":\s*("(?:[^"\\]|\\.)*")"#));
static VERDICT: LazyLock<Regex> = LazyLock::new(|| pattern("Execution status: (PASS|FAIL)"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a valid constant")
}

impl Action {
    /// `log` and `status` hold one attempt's output. The error is the evidence of failure.
    pub fn judge(&self, exit_code: i32, mut log: impl BufRead, mut status: impl BufRead) -> Result<(), String> {
        if exit_code != 0 {
            return Err(format!("the program exited with code {exit_code}"));
        }
        let (mut succeeded, mut failure) = (false, None);
        each_line(&mut status, &mut |line| match STATUS.captures(line) {
            Some(found) if &found[1] == b"SUCCESS" => succeeded = true,
            Some(_) => {
                let message = MESSAGE.captures(line).and_then(|found| serde_json::from_slice::<String>(&found[1]).ok());
                failure =
                    Some(format!("the trainer reported a failure: {}", message.as_deref().unwrap_or("no message")));
            }
            None => {}
        });
        each_line(&mut log, &mut |line| match VERDICT.captures(line) {
            Some(found) if &found[1] == b"PASS" => succeeded = true,
            Some(_) => drop(failure.get_or_insert_with(|| "Execution status: FAIL".to_owned())),
            None => {}
        });
        let must_announce = self.definition.announces_success.unwrap_or(self.definition.family != Family::Plain);
        match failure {
            Some(evidence) => Err(evidence),
            None if succeeded || !must_announce => Ok(()),
            None => Err("the program exited with code 0, but never reported that it had finished".to_owned()),
        }
    }
}

/// What cannot be read counts as not written.
fn each_line(reader: &mut dyn BufRead, visit: &mut dyn FnMut(&[u8])) {
    let mut line = Vec::new();
    while reader.take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
        visit(&line);
        let kept = if line.ends_with(b"\n") { 0 } else { OVERLAP.min(line.len()) };
        line.drain(..line.len() - kept);
    }
}

//! Which of a log's errors ended the job.
//!
//! One error at a time is the suspect. The earliest stays so, since later ones are mostly its effects, until the
//! program is seen to run past it or a later error explains it better. Errors that no rule knows take part too:
//! when one rank dies of a bug, the others' timeouts must not be blamed.

use super::{
    NO_CAUSE, is_retryable,
    rules::{Cause, Rule, Rules, Weight},
    shape::{Line, Shapes},
    text::quote,
};

/// How much of the text before a line its rules can see.
const CONTEXT_BYTES: usize = 4096;
/// A dying job may still redraw its progress bar, and its other ranks may finish a step.
const STRAY_PROGRESS: u32 = 1;
/// More progress than buffers and other ranks can account for.
const SUSTAINED_PROGRESS: u32 = 5;
/// A program that prints this many more lines did not die of a doubtful error.
const LINES_TO_OUTLIVE_DOUBT: u32 = 12;
/// How far "falling back" and the like may stand from the error that they excuse.
const RECOVERY_REACH: u32 = 2;
/// How far the message of an exception [runs on](runs_on).
const MESSAGE_LINES: u32 = 3;
/// The most source that a traceback quotes for one frame.
const SOURCE_LINES: u32 = 12;

pub struct Scan<'a> {
    rules: &'a Rules,
    shapes: &'a Shapes,
    suspect: Option<Suspect<'a>>,
    /// At most one for each rule.
    clues: Vec<Suspect<'a>>,
    traceback: Option<Traceback>,
    /// The next exception was raised while handling the last, or because of it.
    chained: bool,
    /// How many more lines belong to the last exception's message.
    message_lines: u32,
    /// Since the last traceback began, up to and including the current line.
    context: Vec<u8>,
    previous: Vec<u8>,
    last_exception: Option<Vec<u8>>,
    last_complaint: Option<Vec<u8>>,
    last_effect: Option<Vec<u8>>,
}

#[derive(Default)]
struct Traceback {
    /// `None` until its first frame.
    uncaught: Option<bool>,
    /// The program announced it as something that it will survive.
    excused: bool,
    /// The line before it spoke of going on, which may be a coincidence.
    after_recovery: bool,
    lines_since_frame: u32,
}

#[derive(Clone)]
struct Suspect<'a> {
    /// `None` for an error that no rule knows.
    rule: Option<&'a Rule>,
    line: Vec<u8>,
    rank: Vec<u8>,
    certainty: Certainty,
    lines_since: u32,
    progress_since: u32,
    success_since: bool,
    failure_since: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    Doubtful,
    /// An error's words, outside any exception.
    Reported,
    Raised,
    /// Its traceback reaches the top of the program.
    Uncaught,
    Final,
}

impl<'a> Scan<'a> {
    pub fn new(rules: &'a Rules, shapes: &'a Shapes) -> Self {
        Self {
            rules,
            shapes,
            suspect: None,
            clues: Vec::new(),
            traceback: None,
            chained: false,
            message_lines: 0,
            context: Vec::new(),
            previous: Vec::new(),
            last_exception: None,
            last_complaint: None,
            last_effect: None,
        }
    }

    pub fn read(&mut self, raw: &[u8]) {
        let line = self.shapes.clean(raw);
        let text = line.text();
        if text.is_empty() {
            return;
        }
        if self.context.len() > 2 * CONTEXT_BYTES {
            self.context.drain(..self.context.len() - CONTEXT_BYTES);
        }
        self.context.push(b'\n');
        self.context.extend_from_slice(text);

        let structural = self.shapes.structure.is_match(text);
        let fatal = structural && (self.shapes.exception.is_match(text) || self.shapes.death.is_match(text));
        if fatal && !self.shapes.frame.is_match(text) {
            self.read_exception(&line);
        } else if !self.follow_traceback(text, structural) {
            self.read_message(&line);
        }
        self.previous.clear();
        self.previous.extend_from_slice(text);
    }

    /// The cause and the line that shows it.
    pub fn culprit(&self, exit_code: Option<i32>) -> Option<(&'a str, String)> {
        let suspect = self.suspect.as_ref()?;
        let rule = suspect.rule.filter(|rule| rule.cause != NO_CAUSE)?;
        // Buffered output lands after the traceback, so progress alone does not clear an uncaught exception.
        let died_of_it = suspect.certainty == Certainty::Uncaught
            && !suspect.success_since
            && !self.rules.cause_of(rule).often_caught
            && exit_code.map_or(suspect.failure_since, |code| code == 1);
        let stands = died_of_it || !suspect.was_survived();
        stands.then(|| (rule.cause.as_str(), quote(&suspect.line, rule.position_in(&suspect.line))))
    }

    /// The last exception that is more than a launcher's summary, or else the nearest thing to it.
    pub fn last_words(&self) -> Option<String> {
        let last_line = Some(&self.previous).filter(|line| !line.is_empty());
        let candidates = [&self.last_exception, &self.last_complaint, &self.last_effect];
        candidates.into_iter().flatten().chain(last_line).next().map(|line| quote(line, 0))
    }

    /// Whether the line is a traceback's heading, a frame or quoted source.
    fn follow_traceback(&mut self, text: &[u8], structural: bool) -> bool {
        let shapes = self.shapes;
        if structural && shapes.chain.is_match(text) {
            self.chained = true;
            return true;
        }
        if structural && shapes.traceback.is_match(text) {
            let introduced = self.previous.ends_with(b":") && shapes.is_warning(&self.previous);
            let excused = introduced || shapes.is_warning(text) || shapes.swallowed.is_match(&self.previous);
            let after_recovery = shapes.recovery.is_match(&self.previous);
            self.traceback = Some(Traceback { excused, after_recovery, ..Traceback::default() });
            if !self.chained {
                self.context.clear();
            }
            return true;
        }
        if structural && shapes.frame.is_match(text) {
            let traceback = self.traceback.get_or_insert(Traceback { uncaught: Some(false), ..Traceback::default() });
            traceback.uncaught.get_or_insert_with(|| shapes.outermost.is_match(text));
            traceback.lines_since_frame = 0;
            return true;
        }
        // Pasted logs lose their indentation, and other ranks' lines land in the middle of a traceback.
        self.traceback.as_mut().is_some_and(|traceback| {
            traceback.lines_since_frame = traceback.lines_since_frame.saturating_add(1);
            let is_call = traceback.lines_since_frame == 1 && text.ends_with(b")") && !text.contains(&b':');
            is_call || (traceback.lines_since_frame <= SOURCE_LINES && text.starts_with(b"    "))
        })
    }

    fn read_exception(&mut self, line: &Line) {
        let text = line.text();
        let traceback = self.traceback.take();
        let certainty = match traceback {
            Some(Traceback { excused: true, .. }) => Certainty::Doubtful,
            Some(Traceback { uncaught: Some(true), .. }) => Certainty::Uncaught,
            Some(Traceback { after_recovery: true, .. }) => Certainty::Doubtful,
            None if self.continues_warning(text) => Certainty::Doubtful,
            _ => Certainty::Raised,
        };
        let matching = self.rules.matching(text, &self.context);
        let rule = matching.iter().copied().find(|rule| rule.then.is_none());
        let is_effect = rule.is_none() && self.shapes.effect.is_match(text);
        let is_silent = is_effect || !self.shapes.exception.is_match(text);
        *(if is_silent { &mut self.last_effect } else { &mut self.last_exception }) = Some(text.to_vec());
        self.message_lines = if runs_on(text) { MESSAGE_LINES } else { 0 };

        if let Some(clue) = self.clue_to(text) {
            self.accuse(Suspect { certainty, ..clue });
        } else if !is_effect {
            self.accuse(Suspect::new(rule, line, certainty));
        }
        self.note_clues(&matching, line);
        self.chained = false;
    }

    fn read_message(&mut self, line: &Line) {
        let (shapes, text) = (self.shapes, line.text());
        let in_exception = self.message_lines > 0;
        self.message_lines = self.message_lines.saturating_sub(1);
        let matching = self.rules.matching(text, &self.context);
        if shapes.complaint.is_match(text) && !shapes.effect.is_match(text) {
            self.last_complaint = Some(text.to_vec());
        }
        if matching.is_empty() || shapes.quotation.is_match(text) {
            return self.note_life(line);
        }
        self.note_clues(&matching, line);
        let Some(rule) = matching.into_iter().find(|rule| rule.then.is_none()) else { return };
        let certainty = if rule.weight == Weight::Final {
            Certainty::Final
        } else if shapes.is_warning(text) || shapes.recovery.is_match(text) {
            return self.note_life(line);
        } else if in_exception {
            Certainty::Raised
        } else if rule.weight == Weight::Weak || shapes.remark.is_match(text) || self.continues_warning(text) {
            Certainty::Doubtful
        } else {
            Certainty::Reported
        };
        let suspect = self.clue_to(text).unwrap_or_else(|| Suspect::new(Some(rule), line, certainty));
        if let Some(old) = self.suspect.as_mut().filter(|old| old.rule.is_some_and(|old| old.cause != rule.cause)) {
            old.lines_since = old.lines_since.saturating_add(1);
        }
        self.accuse(Suspect { certainty, ..suspect });
    }

    fn continues_warning(&self, text: &[u8]) -> bool {
        (self.previous.ends_with(b":") || text.starts_with(b"  ")) && self.shapes.is_warning(&self.previous)
    }

    /// Counts an ordinary line as a sign that the program outlived what came before.
    fn note_life(&mut self, line: &Line) {
        if self.suspect.is_none() && self.clues.is_empty() && self.traceback.is_none() {
            return;
        }
        let (shapes, text) = (self.shapes, line.text());
        let progress = shapes.is_progress(text);
        if progress {
            self.traceback = None;
            self.clues.iter_mut().for_each(|clue| clue.progress_since += 1);
            self.clues.retain(|clue| clue.progress_since < SUSTAINED_PROGRESS);
        }
        let Some(suspect) = &mut self.suspect else { return };
        let other_rank = !suspect.rank.is_empty() && !line.rank().is_empty() && suspect.rank != line.rank();
        if other_rank && suspect.certainty >= Certainty::Uncaught {
            return;
        }
        suspect.lines_since = suspect.lines_since.saturating_add(1);
        suspect.progress_since = suspect.progress_since.saturating_add(progress.into());
        suspect.success_since |= shapes.success.is_match(text);
        suspect.failure_since |= shapes.failed.is_match(text);
        if suspect.lines_since <= RECOVERY_REACH
            && suspect.certainty < Certainty::Final
            && shapes.recovery.is_match(text)
        {
            suspect.success_since |= suspect.certainty == Certainty::Doubtful;
            let often_caught = suspect.rule.is_none_or(|rule| self.rules.cause_of(rule).often_caught);
            let firm = suspect.certainty == Certainty::Uncaught && !often_caught;
            suspect.certainty = if firm { Certainty::Raised } else { Certainty::Doubtful };
        }
        if suspect.certainty != Certainty::Uncaught && suspect.was_survived() {
            self.suspect = None;
        }
    }

    fn note_clues(&mut self, matching: &[&'a Rule], line: &Line) {
        for &rule in matching.iter().filter(|rule| rule.then.is_some()) {
            self.clues.retain(|clue| !clue.rule.is_some_and(|known| std::ptr::eq(known, rule)));
            self.clues.push(Suspect::new(Some(rule), line, Certainty::Doubtful));
        }
    }

    /// The earlier line that tells what this error really is.
    fn clue_to(&self, error: &[u8]) -> Option<Suspect<'a>> {
        let explains =
            |clue: &&Suspect| clue.rule.and_then(|rule| rule.then.as_ref()).is_some_and(|then| then.is_match(error));
        self.clues.iter().find(explains).map(|clue| Suspect { progress_since: 0, ..clue.clone() })
    }

    fn accuse(&mut self, new: Suspect<'a>) {
        if self.suspect.as_ref().is_none_or(|old| self.displaces(&new, old)) {
            self.suspect = Some(new);
        }
    }

    /// Whether the later error is the better explanation. The first test that tells them apart decides.
    fn displaces(&self, new: &Suspect, old: &Suspect) -> bool {
        let cause = |suspect: &Suspect| -> Option<&Cause> { suspect.rule.map(|rule| self.rules.cause_of(rule)) };
        if old.was_survived() {
            return true;
        }
        if let (Some(old_rule), Some(new_rule)) = (old.rule, new.rule) {
            if old_rule.cause == new_rule.cause {
                return new.certainty > old.certainty || old.progress_since > 0;
            }
            if self.rules.cause_of(new_rule).explains.contains(&old_rule.cause) {
                return new.certainty > Certainty::Doubtful;
            }
            if old_rule.cause == NO_CAUSE || new_rule.cause == NO_CAUSE {
                return new.certainty == Certainty::Final;
            }
        }
        match (old.certainty, new.certainty) {
            (_, Certainty::Doubtful) => return old.certainty == Certainty::Doubtful && old.rule.is_none(),
            (Certainty::Doubtful, _) => return new.rule.is_some() || !self.chained,
            (Certainty::Final, _) => return new.certainty >= Certainty::Uncaught && old.may_have_restarted(),
            _ => {}
        }
        let same_exception = self.chained || (old.lines_since < MESSAGE_LINES && runs_on(&old.line));
        let went_on = old.progress_since > 0 && old.certainty < Certainty::Uncaught;
        match (cause(old), cause(new)) {
            (old_cause, Some(new_cause)) if new_cause.secondary => old_cause.is_none() && same_exception,
            (None, None) => went_on,
            // Cleaning up after a crash raises errors of its own, in common words.
            (None, Some(_)) => {
                let common = new.rule.is_some_and(|rule| rule.weight == Weight::Weak);
                same_exception || !(common && old.certainty == Certainty::Uncaught && new.certainty < old.certainty)
            }
            (Some(old_cause), Some(_)) => went_on || old_cause.often_caught,
            (Some(old_cause), None) => {
                let unrelated = old.certainty < Certainty::Uncaught && self.shapes.bug.is_match(&new.line);
                let caught = (old_cause.often_caught || unrelated) && old.lines_since > 0 && old.rank == new.rank;
                !self.chained && new.certainty == Certainty::Uncaught && (went_on || caught)
            }
        }
    }
}

/// Whether an exception's message is in the lines below it. The second ending is TensorFlow's.
fn runs_on(exception: &[u8]) -> bool {
    exception.ends_with(b":") || exception.ends_with(b"root error(s) found.")
}

impl<'a> Suspect<'a> {
    fn new(rule: Option<&'a Rule>, line: &Line, certainty: Certainty) -> Self {
        let is_final = rule.is_some_and(|rule| rule.weight == Weight::Final);
        Self {
            rule,
            line: line.text().to_vec(),
            rank: line.rank().to_vec(),
            certainty: if is_final { Certainty::Final } else { certainty },
            lines_since: 0,
            progress_since: 0,
            success_since: false,
            failure_since: false,
        }
    }

    fn was_survived(&self) -> bool {
        match self.certainty {
            Certainty::Doubtful => {
                let outlived = self.lines_since > LINES_TO_OUTLIVE_DOUBT && !self.failure_since;
                self.success_since || self.progress_since > 0 || outlived
            }
            Certainty::Reported | Certainty::Raised => self.success_since || self.progress_since > STRAY_PROGRESS,
            Certainty::Uncaught => {
                self.progress_since >= SUSTAINED_PROGRESS || (self.success_since && self.progress_since > 0)
            }
            // A job goes on for a while after Slurm's notice, so it takes much to show that it was requeued.
            Certainty::Final => {
                let finished = self.success_since && self.progress_since > STRAY_PROGRESS;
                self.is_retryable() && (finished || self.progress_since >= 10 * SUSTAINED_PROGRESS)
            }
        }
    }

    fn may_have_restarted(&self) -> bool {
        self.progress_since >= if self.is_retryable() { 1 } else { SUSTAINED_PROGRESS }
    }

    fn is_retryable(&self) -> bool {
        self.rule.is_some_and(|rule| is_retryable(&rule.cause))
    }
}

//! What sort of line a line is, whatever fault it speaks of.

use std::borrow::Cow;

use regex::bytes::{Regex, RegexBuilder};

/// Colours, also where the escape byte was spelt out or lost on the way.
const COLOUR: &str = r"(\x1b|\^\[|\#033|\\033|\\x1b|\\u001b)\[[0-9;?]*[A-Za-z] | \[[0-9][0-9;]{0,12}m | \x08+";

/// What launchers put before a rank's lines: torchrun, mpirun, srun, Ray, Compose, kubectl, pdsh.
const RANK: &str = r"^(
    \[((?i:rank)|default|worker|trainer|node|pod/)[^\]\s]*(\ \d+)?\]:?
  | \[\d+(,\d+)?\]\ ?<std(out|err)>:
  | \[\d+\]:?\ | \ {0,3}\d{1,4}:(\ |$)
  | \([\w.]+\ pid=\d+[^)]*\)
  | [a-z][\w.-]*[-_]\d+\ +\|
  | (\d{1,3}(\.\d{1,3}){3}|[a-z][a-z-]*\d+):\ 
)";

/// What log collectors put before every line.
const TIME: &str = r"^\[?(\d{4}-\d\d-\d\d[T\ ])?\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:?\d\d)?\]?:?(\ std(out|err)\ [FP])?(\ \|)?(\ |\t|$)";

const TRACEBACK: &str = r"Traceback\ \(most\ recent\ call\ (last|first)\)";
const CHAIN: &str =
    r"^\s*(During\ handling\ of\ the\ above|The\ above\ exception\ was\ the\ direct|Original\ Traceback)";
const FRAME: &str = r#"^[\s|]*File\ ["\xe2].*,\ line\ \d+"#;
/// The outermost frame of an exception that nothing caught.
const OUTERMOST: &str = r"in\ (<module>|_run_module_as_main|_bootstrap|_wrap)\s*$";

const EXCEPTION: &str = r"^[\s|]*(E\ \ \ )?(
    ([A-Za-z_][\w]*\.)*(\w+(Error|Exception)|Exception|KeyboardInterrupt|StopIteration)(:|\s*$|\ \(see\ above)
  | ([a-z_]\w*\.)+([A-Z][a-z]\w*|error|timeout|gaierror)(:\ |\s*$)
  | what\(\): | Error\ detected\ in | F\d{4}\ | F\ [\w/]+\.cc:
) | Fatal\ Python\ error | panicked\ at";
/// A process died with no word of its own.
const DEATH: &str = r"Segmentation\ fault | Illegal\ instruction | (^|\d:?\ +)Killed(\s\s|$) | on\ signal\ 9\ ";
/// Mistakes in the program itself, which no fault of its surroundings raises.
const BUG: &str = r"^(Type|Value|Key|Index|Name|Attribute|ZeroDivision|UnboundLocal|NotImplemented|Syntax)Error\b";
/// The nearest thing to an exception in a log that has none.
const COMPLAINT: &str = r"(?i)^(\S+\ )?(error|fatal)\b";
/// A launcher reports that the program failed.
const FAILED: &str =
    r"Exited\ with\ exit\ code\ 1\b | Execution\ status:\ FAIL | exitcode\s*:\ 1\b | non-zero\ (exit|status)";
/// Python introduces an exception that it swallows.
const SWALLOWED: &str = r"^(Exception\ ignored|Error\ in\ atexit|---\ Logging\ error)";

/// Errors that only report another: a launcher's summary, a lost peer, a signal, a library's catch-all. The last two
/// are harmless: a loader's worker tidying up on NFS, and protobuf at import.
const EFFECT: &str = r"(?i)ChildFailedError | CalledProcessError | ProcessRaisedException | ProcessExitedException
  | SignalException | KeyboardInterrupt | SystemExit | SIGTERM | signal:\ (Terminated|Aborted)
  | exited\ unexpectedly | exited\ with\ (non-zero|exit\ code)
  | Connection\ ?(reset|closed|aborted) | Broken\ ?pipe | EOFError\s*$ | queue\.Empty | ncclRemoteError | remote\ process\ exit
  | unhandled\ (cuda|system)\ error | NCCL\ error | nccl[A-Z]\w+Error | ncclInvalidUsage | communicator\ was\ aborted
  | Horovod\ has\ been\ shut\ down | Caught\ \w+\ in\ (DataLoader|replica|pin\ memory) | Pin\ memory\ thread\ exited
  | failed\ to\ recv | Fatal\ Python\ error:\ Aborted | Error\ executing\ job | Telemetry
  | resource\ busy:\ '\.nfs | no\ attribute\ 'GetPrototype'";

const WARNING: &str = r"\bWARN(ING)?\b | Warning\b | (^|[\s\[(])warn(ing)?\s*[:\])] | (^|[\s\[])W(\d{3,4}|\ [\w/.]+[.]c\w*:|:)\s*
  | \[W\] | \bDEBUG\b | (?i:level\W{1,4}(warn|debug)) | (?i:not\ a\ failure|non-?fatal|\bharmless|safely\ (be\ )?ignored)";
/// NCCL and Kubernetes call their errors warnings.
const NOT_A_WARNING: &str = r"(NCCL|\.(h|cu):\d+)\ WARN\  | Warning\s+(Failed|BackOff|OOM|Evicted|InspectFailed)";
const REMARK: &str = r"\bINFO\b | (^|[\s\[])I(\d{4}|\ [\w/.]+[.]cc:)";

/// The program says that it goes on.
const RECOVERY: &str = r"(?i)\b(retrying|will\ (be\ )?retr(y|ied)|trying\ again|sleeping\ and\ retry|fall(ing|s)?[\ -]?back
  | will\ continue | created\ a\ temporary | skipp(ing|ed) | ignor(ing|ed) | continuing | proceeding | recover(ed|ing) | resuming | disabling | optional
  | (reducing|halving|lowering)\ (the\ )?batch | trying\ (batch|port|next|another|the\ (next|previous)) | (using|use)\ .*\ instead)\b";

/// Source code, echoed commands, settings and advice: they mention errors that did not happen.
const QUOTATION: &str = r#"^\s*(
    (raise|assert|except|elif|if|print|return|echo|export|grep)[\ (] | (self|warnings|logger|logging|log|sys|pytest)\.\w+[.(]
  | \++\  | \$\  | \#+\ ?[A-Za-z] | -*>\ *\d+\  | \xe2\x94\x82 | [rf]?["'].*["'][,)]*\s*$ | -\ ["']
  | [A-Z][A-Z0-9_]+= | ["']?[a-z][a-z0-9.]*_[a-z0-9_.]+["']?\s*(:\ |=) | [a-z_.]+\ =\ 
  | ["']?(name|description|notes?|comment|help|patterns?|tags?|cmd|command|args)["']?:\ 
  | (?i:tip|hint|note|usage|if\ you|in\ case)\b
) | Namespace\( | \ \ raise\ [A-Z][\w.]*\( | (?i:if\ you\ (see|get|hit|encounter|run\ into)|(running|executing)\ command)"#;

/// Training moves on.
const PROGRESS: &str = r"(?i)\b(epoch|step|iter|iteration|batch|global_step)(\(\w+\))?[\s:=\[\#']*\d | loss\w*['\s]*[:=\ ]\s*\d | \[\ *\d+/\d+\]
  | \d(it/s|s/it|ms/step|s/step) | \d+/\d+\ \[[=>.]";
const NO_PROGRESS: &str = r"(?i)loss\W{1,4}(nan|inf)\b | \?it/s";
/// What had failed has now worked. TAO's `Execution status: PASS` proves nothing and is not here.
const SUCCESS: &str = r"(?i)(training|run|job|evaluation)\ (has\ )?(is\ )?(complete|finished|done|succeeded) | finished\ training
  | (completed|finished)\ successfully | Trainer.fit.\ stopped | Submitted\ batch\ job | has\ been\ allocated\ resources
  | Successfully\ pulled | Downloaded\ newer\ image | Init\ COMPLETE";

/// Patterns match bytes, since a log need not be UTF-8.
pub struct Shapes {
    colour: Regex,
    rank: Regex,
    time: Regex,
    pub traceback: Regex,
    pub chain: Regex,
    pub frame: Regex,
    pub outermost: Regex,
    pub exception: Regex,
    pub death: Regex,
    pub bug: Regex,
    pub complaint: Regex,
    pub failed: Regex,
    pub swallowed: Regex,
    pub effect: Regex,
    warning: Regex,
    not_a_warning: Regex,
    pub remark: Regex,
    pub recovery: Regex,
    pub quotation: Regex,
    progress: Regex,
    no_progress: Regex,
    pub success: Regex,
    /// Any line of a traceback's skeleton, or an exception: one test that most lines fail.
    pub structure: Regex,
}

/// A line without its colours and prefixes.
pub struct Line<'a> {
    whole: Cow<'a, [u8]>,
    rank: std::ops::Range<usize>,
    start: usize,
}

impl Line<'_> {
    pub fn text(&self) -> &[u8] {
        self.whole[self.start..].trim_ascii_end()
    }

    /// Empty if the line names none.
    pub fn rank(&self) -> &[u8] {
        self.whole[self.rank.clone()].trim_ascii()
    }
}

impl Shapes {
    pub fn new() -> Self {
        let compile = |pattern: &str| {
            RegexBuilder::new(pattern).unicode(false).ignore_whitespace(true).build().expect("a valid pattern")
        };
        Self {
            colour: compile(COLOUR),
            rank: compile(RANK),
            time: compile(TIME),
            traceback: compile(TRACEBACK),
            chain: compile(CHAIN),
            frame: compile(FRAME),
            outermost: compile(OUTERMOST),
            exception: compile(EXCEPTION),
            death: compile(DEATH),
            bug: compile(BUG),
            complaint: compile(COMPLAINT),
            failed: compile(FAILED),
            swallowed: compile(SWALLOWED),
            effect: compile(EFFECT),
            warning: compile(WARNING),
            not_a_warning: compile(NOT_A_WARNING),
            remark: compile(REMARK),
            recovery: compile(RECOVERY),
            quotation: compile(QUOTATION),
            progress: compile(PROGRESS),
            no_progress: compile(NO_PROGRESS),
            success: compile(SUCCESS),
            structure: compile(&[TRACEBACK, CHAIN, FRAME, EXCEPTION, DEATH].join("|")),
        }
    }

    pub fn clean<'a>(&self, raw: &'a [u8]) -> Line<'a> {
        let whole = match unwrap_docker_record(raw) {
            Some(text) => Cow::Owned(self.colour.replace_all(text.as_bytes(), b"").into_owned()),
            None => self.colour.replace_all(raw, b""),
        };
        let mut line = Line { whole, rank: 0..0, start: 0 };
        // Prefixes nest: a collector's time, srun's task, torchrun's rank.
        for _ in 0..4 {
            let rest = &line.whole[line.start..];
            if let Some(time) = self.time.find(rest) {
                line.start += time.end();
            } else if let Some(rank) = self.rank.find(rest) {
                let padded = !rank.as_bytes().ends_with(b" ") && rest.get(rank.end()) == Some(&b' ');
                line.rank = line.start..line.start + rank.end();
                line.start += rank.end() + usize::from(padded);
            } else {
                break;
            }
        }
        line
    }

    pub fn is_warning(&self, text: &[u8]) -> bool {
        self.warning.is_match(text) && !self.not_a_warning.is_match(text)
    }

    pub fn is_progress(&self, text: &[u8]) -> bool {
        self.progress.is_match(text) && !self.no_progress.is_match(text)
    }
}

/// Docker's own log files hold each line as JSON.
fn unwrap_docker_record(raw: &[u8]) -> Option<String> {
    let text = raw.strip_prefix(br#"{"log":"#)?;
    serde_json::Deserializer::from_slice(text).into_iter().next()?.ok()
}

//! The logs beside this file are written for these tests around the words that real programs print, and are
//! model-labelled. In each file, a line `=== CAUSE: what it shows` begins a log.

use std::io::{self, BufReader, Read};

use serde_json::json;

use super::*;

static DIAGNOSER: LazyLock<Diagnoser> = LazyLock::new(|| Diagnoser::load(None).unwrap());

const WORDINGS: &str = include_str!("wordings.txt");
const NEAR_MISSES: &str = include_str!("near_misses.txt");
const WHOLE_LOGS: &str = include_str!("whole_logs.txt");
const OOM: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB";

/// Cause, title and text.
fn logs(file: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    file.strip_prefix("=== ").unwrap().split("\n=== ").map(|case| {
        let (heading, log) = case.split_once('\n').unwrap();
        let (cause, title) = heading.split_once(": ").unwrap_or((heading, ""));
        (cause, title, log)
    })
}

/// In these files each paragraph is a log of its own.
fn paragraphs(file: &str) -> impl Iterator<Item = (&str, &str)> {
    logs(file).flat_map(|(cause, _, text)| text.trim().split("\n\n").map(move |log| (cause, log)))
}

fn diagnose(log: impl AsRef<[u8]>) -> Failure {
    DIAGNOSER.diagnose(log.as_ref(), &Hints::default())
}

fn assert_causes<'a>(cases: impl Iterator<Item = (&'a str, impl AsRef<str>)>) {
    let wrong: Vec<String> = cases
        .filter_map(|(expected, log)| {
            let found = diagnose(log.as_ref()).cause;
            (found != expected).then(|| format!("expected {expected}, found {found}:\n{}", log.as_ref()))
        })
        .collect();
    assert!(wrong.is_empty(), "{} wrong\n\n{}", wrong.len(), wrong.join("\n\n"));
}

#[test]
fn each_wording_gives_its_cause() {
    assert_causes(paragraphs(WORDINGS));
}

#[test]
fn near_misses_give_none() {
    assert_causes(paragraphs(NEAR_MISSES).map(|(_, log)| (NO_CAUSE, log)));
}

#[test]
fn the_error_that_ended_the_job_is_picked_from_a_whole_log() {
    assert_causes(logs(WHOLE_LOGS).map(|(cause, _, log)| (cause, log)));
}

#[test]
fn every_cause_has_wordings_near_misses_and_a_place_in_the_manual() {
    let manual = include_str!("../../../docs/failures.md");
    for cause in Rules::built_in().causes.keys() {
        assert!(manual.contains(&format!("`{cause}`")), "{cause} is not in the manual");
        if !include_str!("../rules/service.toml").contains(&format!("[causes.{cause}]")) {
            for file in [WORDINGS, NEAR_MISSES] {
                assert!(logs(file).any(|(name, ..)| name == cause), "{cause} lacks tests");
            }
        }
    }
}

#[test]
fn prefixes_colours_and_line_ends_change_nothing() {
    for (before, after) in [
        ("[rank3]: ", "\r\n"),
        ("[RANK 3] 2025-03-01 10:00:00,123 ", "\n"),
        ("[1,2]<stderr>:", "\n"),
        ("2025-03-01T10:00:00.123456789Z  3: ", "\n"),
        ("\x1b[36mtrainer_1  |\x1b[0m \x1b[1;31m", "\x1b[0m\n"),
    ] {
        let dress = |log: &str| log.lines().map(|line| format!("{before}{line}{after}")).collect::<String>();
        let cases = paragraphs(WORDINGS).chain(paragraphs(NEAR_MISSES).map(|(_, log)| (NO_CAUSE, log)));
        assert_causes(cases.map(|(cause, log)| (cause, dress(log))));
    }
}

#[test]
fn utf16_and_broken_bytes_are_read() {
    for mark in ["\u{feff}", ""] {
        let text = format!("{mark}{}{OOM}\r\n", "loading \u{2588}\r\n".repeat(9000));
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(diagnose(text.encode_utf16().flat_map(order).collect::<Vec<u8>>()).evidence, OOM);
        }
    }
    assert_eq!(diagnose([b"\x80\xff\x00\n", OOM.as_bytes()].concat()).evidence, OOM);
    assert_eq!(diagnose(b"ValueError: a\0b\xff").evidence, "ValueError: a b\u{fffd}");
}

#[test]
fn an_error_is_found_anywhere_in_an_endless_line() {
    for offset in [16_370, 32_250, 65_530] {
        let failure = diagnose(format!("{} CUDA out of memory {}", ".".repeat(offset), ".".repeat(400_000)));
        assert_eq!(failure.cause, "cuda-oom");
        assert!(failure.evidence.contains("CUDA out of memory") && failure.evidence.len() < 700);
    }
}

#[test]
fn with_no_match_the_evidence_is_the_last_exception_of_substance() {
    let log = "KeyError: 'a'\nValueError: bad shape\ntorch.distributed.elastic.errors.ChildFailedError:\nbye\n";
    assert_eq!(diagnose(log).evidence, "ValueError: bad shape");
    assert_eq!(diagnose("starting\ngiving up\n\n").evidence, "giving up");
    assert_eq!(diagnose("").evidence, "the log is empty");
    let killed = DIAGNOSER.diagnose(&b"Killed\n"[..], &Hints { exit_code: Some(137), ..Hints::default() });
    assert_eq!(killed.cause, NO_CAUSE);
    assert!(killed.remedy.contains("137"));
}

#[test]
fn a_finding_outranks_the_log_unless_it_names_no_cause() {
    let judge = |cause: &str, log: &str| {
        let finding = Finding::new(cause, "reported");
        let failure = DIAGNOSER.diagnose(log.as_bytes(), &Hints { finding: Some(&finding), ..Hints::default() });
        assert!(!failure.remedy.is_empty());
        (failure.cause, failure.evidence)
    };
    assert_eq!(judge("time-limit", OOM), ("time-limit".into(), "reported".into()));
    assert_eq!(judge("unheard-of", OOM), ("unheard-of".into(), "reported".into()));
    assert_eq!(judge("none", OOM), ("cuda-oom".into(), OOM.into()));
    assert_eq!(judge("none", "ValueError: x"), ("none".into(), "reported".into()));
}

#[test]
fn remedies_name_the_jobs_own_settings() {
    let spec = json!({"evaluate": {"batch_size": 1}, "dataset": {"train_dataset": {"batch_size": 8}}});
    let hints = Hints { spec: Some(&spec), slice: Some("1g.10gb"), ..Hints::default() };
    let remedy = DIAGNOSER.diagnose(OOM.as_bytes(), &hints).remedy;
    assert!(remedy.contains("(`dataset.train_dataset.batch_size`, now 8)") && remedy.contains("1g.10gb"), "{remedy}");
    assert!(diagnose("Failed to CUDA host alloc 1024 bytes").remedy.contains("a smaller batch will not help"));
    assert!(diagnose("RuntimeError: CUDA error: invalid device ordinal").remedy.contains("MIG"));

    let rules = Rules::built_in();
    for cause in rules.causes.keys() {
        assert!(!remedy::advise(&rules, cause, String::new(), &hints).remedy.contains('{'), "{cause}");
    }
}

#[test]
fn a_missing_gpu_is_no_fault_of_the_node_when_the_job_asked_for_none() {
    let log = &b"RuntimeError: No CUDA GPUs are available"[..];
    let failure = DIAGNOSER.diagnose(log, &Hints { gpus: Some(0), ..Hints::default() });
    assert_eq!(failure.cause, NO_CAUSE);
    assert!(failure.remedy.contains("`gpus`"));
}

#[test]
fn a_log_that_breaks_off_is_judged_as_far_as_it_goes() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("stale handle"))
        }
    }
    let judge = |log: &str| DIAGNOSER.diagnose(BufReader::new(log.as_bytes().chain(Broken)), &Hints::default());
    assert_eq!(judge(OOM).cause, "cuda-oom");
    assert_eq!(judge("starting").evidence, "the log could not be read: stale handle");
}

fn load_site(rules: &str) -> anyhow::Result<Diagnoser> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, rules)?;
    Diagnoser::load(Some(file.path()))
}

#[test]
fn a_site_adds_causes_and_rewords_remedies() {
    let site = load_site(
        "causes.scratch-full.remedy = 'Run purge-scratch.'\ncauses.cuda-oom.remedy = 'Use pool big.'\n\
         [[rules]]\ncause = 'scratch-full'\npatterns = ['No space left.*/scratch/']",
    )
    .unwrap();
    let remedy = |log: &str| site.diagnose(log.as_bytes(), &Hints::default()).remedy;
    assert_eq!(remedy("OSError: [Errno 28] No space left on device: '/scratch/a'"), "Run purge-scratch.");
    assert_eq!(remedy(OOM), "Use pool big.");
}

#[test]
fn a_sites_mistakes_are_named() {
    for (rule, complaint) in [
        ("cause = 'new'\npatterns = ['x']", "[causes.new]"),
        ("cause = 'cuda-oom'\npatterns = ['(x']", "unclosed group"),
        ("cause = 'cuda-oom'\npatterns = []", "has no pattern"),
        ("cause = 'cuda-oom'\npattern = 'x'", "unknown field `pattern`"),
    ] {
        let error = format!("{:#}", load_site(&format!("[[rules]]\n{rule}")).err().unwrap());
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn only_the_infrastructures_faults_are_retried() {
    let rules = Rules::built_in();
    assert_eq!(rules.causes.keys().filter(|cause| is_retryable(cause)).count(), 7, "each is a known cause");
    assert!(is_retryable("slurm-preempted") && !is_retryable("cuda-oom") && !is_retryable(NO_CAUSE));
}

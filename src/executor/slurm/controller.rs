//! Running Slurm's commands, and telling Slurm's refusal from its silence.

use std::{
    process::{Output, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use tokio::{io::AsyncWriteExt, process::Command};

use super::{settings::Settings, shell};
use crate::executor::Unreachable;

/// All that Slurm's commands, and through `sbatch` the job, inherit from the server.
const INHERITED: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "LD_LIBRARY_PATH",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SSH_AUTH_SOCK",
    "KRB5CCNAME",
];

/// A login node's profile may set these, and they would filter our queries or outrank the script's directives.
const FORGET_DEFAULTS: &str = r#"unset "${!SBATCH_@}" "${!SQUEUE_@}" "${!SINFO_@}" "${!SCANCEL_@}" "${!SACCT_@}""#;

/// What Slurm says when the same command may well work later.
const PASSING_TROUBLE: &[&str] = &[
    "unable to contact slurm controller",
    "timed out",
    "connection re",
    "communication connection failure",
    "communication shutdown failure",
    "zero bytes were transmitted",
    "standby mode",
    "munge",
    "authentication error",
    "configuration source",
    "configuration file",
    "temporarily",
    "maxsubmit",
    "grpsubmit",
    "inactive or drain",
    "required node not available",
    "unexpected message received",
];

#[derive(Debug)]
pub enum CommandError {
    /// Slurm understood, and said no.
    Refused(String),
    /// Nothing is known, not even whether the command took effect.
    Unanswered(Unreachable),
}

impl From<CommandError> for Unreachable {
    fn from(error: CommandError) -> Self {
        match error {
            CommandError::Refused(message) => Self(message),
            CommandError::Unanswered(unreachable) => unreachable,
        }
    }
}

pub struct Controller {
    prefix: Vec<String>,
    timeout: Duration,
    is_down: AtomicBool,
}

impl Controller {
    pub fn new(settings: &Settings) -> Self {
        let timeout = Duration::from_secs(settings.command_timeout_seconds);
        Self { prefix: settings.command_prefix.clone(), timeout, is_down: AtomicBool::new(false) }
    }

    /// Whether the last query went unanswered.
    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    /// Until a query is answered, nobody who is in a hurry asks.
    pub fn note_silence(&self) {
        self.is_down.store(true, Ordering::Relaxed);
    }

    /// Runs a query, which Slurm has no reason to refuse.
    pub async fn ask(&self, argv: &[&str]) -> Result<String, Unreachable> {
        let answer = self.run(argv, "").await;
        self.is_down.store(answer.is_err(), Ordering::Relaxed);
        Ok(answer?)
    }

    /// Runs a command and returns its output.
    pub async fn run(&self, argv: &[&str], input: &str) -> Result<String, CommandError> {
        Ok(String::from_utf8_lossy(&self.output(argv, input).await?.stdout).into_owned())
    }

    /// Asks whether Slurm would take a script, and returns the partition that it would start in, if Slurm says.
    pub async fn try_out(&self, script: &str) -> Result<Option<String>, CommandError> {
        let said = self.output(&["sbatch", "--test-only"], script).await?.stderr;
        let partition =
            |line: &str| Some(line.strip_prefix("sbatch: Job ")?.split_once(" in partition ")?.1.to_owned());
        Ok(String::from_utf8_lossy(&said).lines().map(str::trim).find_map(partition))
    }

    /// The command is written to the input of a `bash`, since `ssh` would split its arguments again and `sudo` not.
    async fn output(&self, argv: &[&str], input: &str) -> Result<Output, CommandError> {
        let name = argv.first().copied().unwrap_or_default();
        let unanswered = |why: String| CommandError::Unanswered(Unreachable(format!("Slurm is unreachable: {why}")));
        let mut words = self.prefix.iter().map(String::as_str).chain(["bash"]);
        let program = words.next().unwrap_or("bash");
        let mut child = Command::new(program)
            .args(words)
            .env_clear()
            .envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| unanswered(format!("cannot run `{program}`: {error}")))?;
        // What a login prints, such as a terminal's title, may lack its last line break.
        let input =
            format!("echo; echo >&2; {FORGET_DEFAULTS}; exec {} <<<{}\n", shell::join(argv), shell::word(input));
        let conversation = async move {
            if let Some(mut stdin) = child.stdin.take() {
                // A prefix that ends without reading explains itself in its output.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
            child.wait_with_output().await
        };
        let output = tokio::time::timeout(self.timeout, conversation)
            .await
            .map_err(|_| unanswered(format!("`{name}` gave no answer in {} s", self.timeout.as_secs())))?
            .map_err(|error| unanswered(format!("`{name}`: {error}")))?;
        if output.status.success() {
            return Ok(output);
        }
        let errors = String::from_utf8_lossy(&output.stderr);
        let lines: Vec<&str> = errors.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let last = |lines: &[&str]| lines[lines.len().saturating_sub(4)..].join("; ");
        if is_refusal(name, &lines) {
            Err(CommandError::Refused(last(&own_words(name, &lines))))
        } else {
            Err(unanswered(format!("`{name}` ended with {}: {}", output.status, last(&lines))))
        }
    }
}

/// Leaves out those of `ssh`, a shell and a login banner.
fn own_words<'a>(command: &str, errors: &[&'a str]) -> Vec<&'a str> {
    let is_own = |line: &&str| line.starts_with(&format!("{command}: ")) || line.starts_with("allocation failure: ");
    errors.iter().copied().filter(is_own).collect()
}

fn is_refusal(command: &str, errors: &[&str]) -> bool {
    let own = own_words(command, errors);
    let passing = |line: &&str| PASSING_TROUBLE.iter().any(|words| line.to_lowercase().contains(words));
    !own.is_empty() && !own.iter().any(passing)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn behind(prefix: &[&str]) -> Controller {
        let command_prefix = prefix.iter().map(|word| (*word).to_owned()).collect();
        Controller::new(&Settings { command_prefix, ..Settings::default() })
    }

    #[test]
    fn only_a_lasting_no_from_slurm_is_a_refusal() {
        let failed = |why: &str| format!("sbatch: error: Batch job submission failed: {why}");
        let policy = failed("Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)");
        assert!(is_refusal("sbatch", &[&failed("Requested node configuration is not available")]));
        assert!(is_refusal("sbatch", &["allocation failure: Invalid feature specification"]));
        assert!(is_refusal("sbatch", &["sbatch: error: QOSMaxWallDurationPerJobLimit", &policy]));
        assert!(!is_refusal("sbatch", &["sbatch: error: QOSMaxSubmitJobPerUserLimit", &policy]));
        assert!(!is_refusal("sbatch", &[&failed("Socket timed out on send/recv operation")]));
        assert!(!is_refusal("sbatch", &[&failed("Unable to contact slurm controller (connect failure)")]));
        assert!(!is_refusal("sbatch", &["bash: line 1: exec: sbatch: not found"]));
        assert!(!is_refusal("sbatch", &["Permission denied (publickey)."]));
    }

    #[test]
    fn no_word_of_a_login_banner_makes_a_refusal_pass() {
        let refusal = "sbatch: error: Batch job submission failed: Invalid account or account/partition combination";
        for words in PASSING_TROUBLE {
            assert!(is_refusal("sbatch", &[&format!("Notice to all users: {words}"), refusal]), "{words}");
        }
        assert!(is_refusal("sbatch", &["sbatch: error: the project communications has expired", refusal]));
        assert!(!is_refusal(
            "sbatch",
            &["sbatch: error: Batch job submission failed: Communication connection failure"]
        ));
    }

    #[tokio::test]
    async fn arguments_survive_a_prefix_whether_or_not_it_splits_them_again() {
        for prefix in [&[][..], &["env"], &["sh", "-c", "eval \"$*\"", "ssh"]] {
            let controller = behind(prefix);
            let output = controller.run(&["printf", "%s|", "a b", "$(id)", "it's\n;"], "").await.unwrap();
            assert_eq!(output, "\na b|$(id)|it's\n;|");
        }
    }

    #[tokio::test]
    async fn commands_inherit_neither_the_servers_variables_nor_a_profiles_filters() {
        let controller = behind(&["env", "SQUEUE_STATES=PD"]);
        let output = controller.run(&["env"], "").await.unwrap();
        for (name, _) in output.lines().filter_map(|line| line.split_once('=')) {
            assert!(INHERITED.contains(&name) || ["PWD", "SHLVL", "_"].contains(&name), "{name} got through");
        }
        assert!(output.contains("PATH="));
    }
}

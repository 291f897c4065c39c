//! `taod submit`.

use std::{
    collections::BTreeMap,
    env,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Result, anyhow, bail};
use clap::ArgGroup;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    http::{Client, Connection, read},
    jobs::Job,
    logs,
    output::{print_json, print_line, remark, shell_words, short_id},
    project,
    spec::{Assignment, assign, read_document, read_text},
};
use crate::domain::lifecycle::State;

const INTERRUPTED: u8 = 130;

/// clap waives `requires = "command"` beside an option that the command conflicts with, so those are named again.
const FOR_ACTIONS: [&str; 5] = ["model", "action", "spec", "spec_text", "set"];

#[derive(clap::Args)]
#[command(group(ArgGroup::new("task").required(true).args(["command", "action", "model"]).multiple(true)))]
#[command(mut_group("project", |group| group.requires("command").conflicts_with_all(FOR_ACTIONS)))]
#[command(after_help = "Examples:
  taod submit --gpus 2 --file . --requirements requirements.txt -f -- python train.py
  taod submit --model digits --action train --spec train.yaml --set train.lr=0.01")]
pub struct Args {
    /// A program and its arguments
    #[arg(last = true, conflicts_with_all = FOR_ACTIONS)]
    command: Vec<String>,
    /// Stream the log, and exit with the job's code
    #[arg(long, short)]
    follow: bool,
    /// Check the request and show how it would be launched; queue nothing
    #[arg(long, conflicts_with = "follow")]
    dry_run: bool,
    #[arg(long)]
    name: Option<String>,
    /// A variable for the program; with no value, yours is passed on
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// A job that must succeed first, and whose results this one reads
    #[arg(long, value_name = "JOB")]
    after: Option<String>,
    /// Run a hyperparameter search, described in a YAML or JSON file
    #[arg(long, value_name = "FILE")]
    search: Option<PathBuf>,

    #[command(flatten)]
    project: project::Args,
    /// The container image to run it in
    #[arg(long, requires = "command", conflicts_with_all = FOR_ACTIONS, help_heading = "For a command")]
    image: Option<String>,
    /// A dataset, which it finds in TAOD_DATASET_<NAME>. With --action, the dataset to act on
    #[arg(long, value_name = "[NAME=]DATASET", help_heading = "For a command")]
    dataset: Vec<String>,

    #[arg(long, conflicts_with = "dataset", help_heading = "For an action")]
    model: Option<String>,
    /// train, evaluate, export and so on [default with --model: train]
    #[arg(long, help_heading = "For an action")]
    action: Option<String>,
    /// A YAML or JSON file, merged over the action's defaults
    #[arg(long, value_name = "FILE", help_heading = "For an action")]
    spec: Option<PathBuf>,
    /// A spec value, such as train.lr=0.01. It is read as JSON, or else as text
    #[arg(long, value_name = "KEY=VALUE", help_heading = "For an action")]
    set: Vec<Assignment>,
    /// A spec file to give the trainer exactly as it is written
    #[arg(long, value_name = "FILE", conflicts_with_all = ["spec", "set"], help_heading = "For an action")]
    spec_text: Option<PathBuf>,

    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "Resources")]
struct Resources {
    /// GPUs on each node
    #[arg(long)]
    gpus: Option<u32>,
    /// A GPU model or a MIG profile
    #[arg(long)]
    gpu_type: Option<String>,
    #[arg(long)]
    nodes: Option<u32>,
    /// Cores on each node
    #[arg(long)]
    cpus: Option<u32>,
    /// Memory on each node
    #[arg(long)]
    memory_mb: Option<u64>,
    #[arg(long)]
    pool: Option<String>,
    /// Higher goes first
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i32>,
    /// For each attempt, such as 90s, 30m, 12h or 2d
    #[arg(long, value_parser = seconds, value_name = "TIME")]
    time_limit: Option<f64>,
    /// Between TERM and KILL
    #[arg(long, value_parser = seconds, value_name = "TIME")]
    stop_grace: Option<f64>,
    /// New attempts after faults of the infrastructure
    #[arg(long)]
    retries: Option<u32>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let client = args.connection.open()?;
    let request = job_request(&client, &args).await?;
    if args.dry_run {
        let plan = client
            .call_until_answered(|| client.request(Method::POST, "jobs").query(&[("dry_run", true)]).json(&request))
            .await?;
        if client.json { print_json(&plan) } else { print_plan(&plan) }?;
        return Ok(ExitCode::SUCCESS);
    }
    let key = uuid::Uuid::new_v4().to_string();
    let reply = client
        .call_until_answered(|| client.request(Method::POST, "jobs").header("Idempotency-Key", &key).json(&request))
        .await?;
    let id = read::<Job>(&reply)?.id;
    remark(&format!("submitted {}", client.dashboard_page(&format!("jobs/{id}"))));
    if args.follow {
        return follow(&client, &id).await;
    }
    if client.json { print_json(&reply) } else { print_line(&id) }?;
    Ok(ExitCode::SUCCESS)
}

async fn job_request(client: &Client, args: &Args) -> Result<Value> {
    let mut request = json!(args.resources);
    request["name"] = json!(args.name);
    request["env"] = json!(args.env.iter().map(|text| variable(text)).collect::<Result<BTreeMap<_, _>>>()?);
    if let Some(path) = &args.search {
        request["search"] = read_document(path)?.into();
    }
    if let Some(job) = &args.after {
        request["after"] = client.job_id(job).await?.into();
    }
    if !args.command.is_empty() {
        request["command"] = json!(args.command);
        request["image"] = json!(args.image);
        for text in &args.dataset {
            let (name, dataset) = text.split_once('=').unwrap_or(("data", text));
            if !request["datasets"][name].is_null() {
                bail!("two datasets are called {name:?}; give each its own, as in --dataset train=ID");
            }
            request["datasets"][name] = client.dataset_id(dataset).await?.into();
        }
        args.project.add_to(client, &mut request).await?;
        return Ok(request);
    }

    match (&args.model, &args.dataset[..]) {
        (Some(model), _) => request["model"] = client.model_id(model).await?.into(),
        (None, [dataset]) => request["dataset"] = client.dataset_id(dataset).await?.into(),
        (None, _) => bail!("--action needs --model, or one --dataset"),
    }
    request["action"] = args.action.as_deref().unwrap_or("train").into();
    match &args.spec_text {
        Some(path) => request["spec_text"] = read_text(path)?.into(),
        None => {
            request["spec"] =
                assign(args.spec.as_deref().map(read_document).transpose()?.unwrap_or_default(), &args.set)
        }
    }
    Ok(request)
}

/// With `--json` the log goes to standard error, which leaves standard output to the ended job.
async fn follow(client: &Client, id: &str) -> Result<ExitCode> {
    let mut out: Box<dyn Write> = if client.json { Box::new(io::stderr()) } else { Box::new(io::stdout()) };
    let short = short_id(id);
    tokio::select! {
        followed = logs::follow(client, id, None, &mut out) => followed?,
        _ = tokio::signal::ctrl_c() => {
            remark(&format!("the job goes on. Follow it with `taod logs -f {short}`, or stop it with `taod cancel {short}`"));
            return Ok(INTERRUPTED.into());
        }
    }
    let reply = client.get(&format!("jobs/{id}"), &[]).await?;
    if client.json {
        print_json(&reply)?;
    }
    let job: Job = read(&reply)?;
    remark(&format!("{short} {}", job.state.name()));
    if let Some(failure) = job.failure {
        remark(&format!("cause: {}\n  {}\n  {}", failure.cause, failure.evidence, failure.remedy));
    }
    // A job can fail, or be cancelled, with exit code 0 or with none.
    let code = job.exit_code.and_then(|code| u8::try_from(code).ok()).filter(|code| *code != 0);
    Ok(if job.state == State::Succeeded { ExitCode::SUCCESS } else { code.unwrap_or(1).into() })
}

fn print_plan(plan: &Value) -> Result<()> {
    let [pool, runtime]: [String; 2] = [read(&plan["pool"])?, read(&plan["runtime"])?];
    print_line(&format!(
        "# Pool {pool}, as a {runtime} job: {} GPU(s) on each of {} node(s)",
        plan["gpus"], plan["nodes"]
    ))?;
    for (name, value) in read::<BTreeMap<String, String>>(&plan["env"])? {
        print_line(&format!("{name}={}", shell_words(&[value])))?;
    }
    print_line(&shell_words(&read::<Vec<String>>(&plan["argv"])?))?;
    for (title, key) in [("Spec", "spec_text"), ("Batch script", "batch_script"), ("Manifest", "manifest")] {
        match &plan[key] {
            Value::Null => {}
            Value::String(text) => print_line(&format!("\n# {title}\n{}", text.trim_end().replace('\t', "    ")))?,
            other => print_line(&format!("\n# {title}\n{other:#}"))?,
        }
    }
    Ok(())
}

fn variable(text: &str) -> Result<(String, String)> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Ok((
            text.to_owned(),
            env::var(text).map_err(|_| anyhow!("--env {text}: it is not set here; write {text}=VALUE"))?,
        )),
    }
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86400.0)];
    let (amount, unit) =
        units.iter().find_map(|(suffix, unit)| Some((text.strip_suffix(*suffix)?, *unit))).unwrap_or((text, 1.0));
    let seconds = amount.parse::<f64>().ok().map(|amount| amount * unit).filter(|seconds| seconds.is_finite());
    seconds.ok_or("write it like 90s, 30m, 12h or 2d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_a_unit() {
        assert_eq!(["90", "1.5m", "2h", "1d"].map(seconds), [Ok(90.0), Ok(90.0), Ok(7200.0), Ok(86400.0)]);
        assert!(seconds("inf").is_err() && seconds("1:30").is_err());
    }
}

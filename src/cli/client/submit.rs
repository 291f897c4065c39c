//! `taod submit`.

use std::{collections::BTreeMap, path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use clap::ArgGroup;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    fields::{given, variables},
    http::{Client, Connection, read},
    jobs::Job,
    output::{print_json, print_line, remark, shell_words},
    project,
    spec::{Assignment, changes, read_text},
    sweep, wait,
};
use crate::domain::time::parse_seconds;

const FOR_ACTIONS: [&str; 5] = ["model", "action", "spec", "spec_text", "set"];

#[derive(clap::Args)]
#[command(group(ArgGroup::new("task").required(true).args(["command", "action", "model"]).multiple(true)))]
#[command(mut_group("project", |group| group.requires("command").conflicts_with_all(FOR_ACTIONS)))]
#[command(after_help = "Examples:
  taod submit --gpus 2 --file . --requirements requirements.txt -f -- python train.py
  taod submit --gpus 1 --file . --param lr=0.1,0.01 -- python train.py --lr '{{params.lr}}'
  taod submit --model digits --action train --spec train.yaml --set train.lr=0.01
  taod submit --action export --from JOB")]
pub struct NewJob {
    #[command(flatten)]
    args: Args,
}

// What `submit` and `rerun` share.
#[derive(clap::Args)]
#[group(skip)]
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
    /// A job that has stopped in any way, and whose results this one reads as they are
    #[arg(long, value_name = "JOB", conflicts_with = "after")]
    from: Option<String>,
    #[arg(long)]
    pool: Option<String>,
    /// Higher goes first
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i32>,
    /// New attempts after faults of the infrastructure
    #[arg(long)]
    retries: Option<u32>,

    #[command(flatten)]
    project: project::Args,
    /// The container image to run it in
    #[arg(long, conflicts_with_all = FOR_ACTIONS, help_heading = "For a command")]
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
    sweep: sweep::Sweep,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "Resources")]
pub struct Resources {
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
    /// For each attempt, such as 90s, 30m, 12h or 2d
    #[arg(long, value_parser = parse_seconds, value_name = "TIME")]
    time_limit: Option<f64>,
    /// Between TERM and KILL
    #[arg(long, value_parser = parse_seconds, value_name = "TIME")]
    stop_grace: Option<f64>,
}

pub async fn run(NewJob { args }: NewJob) -> Result<ExitCode> {
    let client = args.connection.open()?;
    let is_command = !args.command.is_empty();
    if !is_command
        && [&args.model, &args.after, &args.from].iter().all(|flag| flag.is_none())
        && args.dataset.is_empty()
    {
        bail!("--action needs --model, one --dataset, or a job to follow in --after or --from");
    }
    let mut request = args.fields(&client, is_command, false).await?;
    if !is_command {
        request["action"] = args.action.as_deref().unwrap_or("train").into();
    }
    args.send(&client, "jobs", &request).await
}

impl Args {
    /// Only those that were given. `is_search` says that they are to change a job that is one already.
    pub async fn fields(&self, client: &Client, is_command: bool, is_search: bool) -> Result<Value> {
        let mut request = json!(self.resources);
        request["name"] = json!(self.name);
        request["pool"] = json!(self.pool);
        request["priority"] = json!(self.priority);
        request["retries"] = json!(self.retries);
        request["env"] = variables(&self.env)?;
        request["search"] = self.sweep.search(&self.command, is_search)?;
        for (field, job) in [("after", &self.after), ("from", &self.from)] {
            if let Some(job) = job {
                request[field] = client.job_id(job).await?.into();
            }
        }
        request["command"] = json!((!self.command.is_empty()).then_some(&self.command));
        request["image"] = json!(self.image);
        match &self.dataset[..] {
            [] => {}
            [dataset] if !is_command => request["dataset"] = client.dataset_id(dataset).await?.into(),
            _ if !is_command => bail!("an action works on one --dataset"),
            datasets => {
                for text in datasets {
                    let (name, dataset) = text.split_once('=').unwrap_or(("data", text));
                    if !request["datasets"][name].is_null() {
                        bail!("two datasets are called {name:?}; give each its own, as in --dataset train=ID");
                    }
                    request["datasets"][name] = client.dataset_id(dataset).await?.into();
                }
            }
        }
        if let Some(model) = &self.model {
            request["model"] = client.model_id(model).await?.into();
        }
        request["action"] = json!(self.action);
        request["spec"] = changes(self.spec.as_deref(), &self.set)?;
        request["spec_text"] = json!(self.spec_text.as_deref().map(read_text).transpose()?);
        self.project.add_to(client, &mut request).await?;
        Ok(given(request))
    }

    /// Posts a request that makes a job.
    pub async fn send(&self, client: &Client, route: &str, request: &Value) -> Result<ExitCode> {
        let post = || client.request(Method::POST, route).json(request);
        if self.dry_run {
            let plan = client.call_until_answered(|| post().query(&[("dry_run", true)])).await?;
            if client.json { print_json(&plan) } else { print_plan(&plan) }?;
            return Ok(ExitCode::SUCCESS);
        }
        let key = uuid::Uuid::new_v4().to_string();
        let reply = client.call_until_answered(|| post().header("Idempotency-Key", &key)).await?;
        let id = read::<Job>(&reply)?.id;
        remark(&format!("submitted {}", client.dashboard_page(&format!("jobs/{id}"))));
        if self.follow {
            return wait::follow(client, &id, 0).await;
        }
        if client.json { print_json(&reply) } else { print_line(&id) }?;
        Ok(ExitCode::SUCCESS)
    }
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

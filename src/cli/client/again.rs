//! `taod resume` and `taod rerun`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use reqwest::Method;
use serde_json::json;

use super::{
    fields::{given, variables},
    http::Connection,
    jobs::{self, Order},
    logs, project,
    spec::{Assignment, changes},
    submit::{self, Resources},
    wait,
};

#[derive(clap::Args)]
#[command(after_help = "What is not given stays as it was. Examples:
  taod resume first --set train.num_epochs=20 --gpus 2
  taod resume baseline --file . --time-limit 2d -f -- python train.py --resume last.pt")]
pub struct ResumeArgs {
    /// Each by its id, the start of its id, or its name
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
    /// A program and its arguments, in place of the job's
    #[arg(last = true)]
    command: Vec<String>,
    /// Stream the new attempt's log, and exit with the job's code
    #[arg(long, short)]
    follow: bool,
    /// A variable to add or change; with no value, yours is passed on
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,

    #[command(flatten)]
    project: project::Args,
    /// The container image to run it in
    #[arg(long, help_heading = "For a command")]
    image: Option<String>,

    /// A YAML or JSON file, merged over the job's spec
    #[arg(long, value_name = "FILE", help_heading = "For an action")]
    spec: Option<PathBuf>,
    /// Change a spec value, such as train.num_epochs=20
    #[arg(long, value_name = "KEY=VALUE", help_heading = "For an action")]
    set: Vec<Assignment>,

    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    connection: Connection,
}

pub async fn resume(args: ResumeArgs) -> Result<ExitCode> {
    if args.follow && args.jobs.len() > 1 {
        bail!("--follow takes one job; resume several without it, and then use `taod wait`");
    }
    let client = args.connection.open()?;
    let ids = client.job_ids(&args.jobs).await?;
    let mut request = json!(args.resources);
    request["command"] = json!((!args.command.is_empty()).then_some(&args.command));
    request["image"] = json!(args.image);
    request["env"] = variables(&args.env)?;
    request["spec"] = changes(args.spec.as_deref(), &args.set)?;
    args.project.add_to(&client, &mut request).await?;
    let request = given(request);
    if let (true, [id]) = (args.follow, &ids[..]) {
        let offset = logs::end(&client, id).await?;
        client.change(Method::POST, &format!("jobs/{id}/resume"), &request).await?;
        return wait::follow(&client, id, offset).await;
    }
    jobs::order_all(&client, &ids, &Order::Resume(request)).await.map(|()| ExitCode::SUCCESS)
}

#[derive(clap::Args)]
#[command(after_help = "What is not given is as in the job. Examples:
  taod rerun baseline -e SEED=2
  taod rerun first --set train.lr=0.01 --name slower -f")]
pub struct RerunArgs {
    /// Its id, the start of its id, or its name
    job: String,
    #[command(flatten)]
    changes: submit::Args,
}

pub async fn rerun(RerunArgs { job, changes }: RerunArgs) -> Result<ExitCode> {
    let client = changes.connection.open()?;
    let route = format!("jobs/{}", client.job_id(&job).await?);
    let old = client.get(&route, &[]).await?;
    let request = changes.fields(&client, old["action"].is_null(), !old["search"].is_null()).await?;
    changes.send(&client, &format!("{route}/rerun"), &request).await
}

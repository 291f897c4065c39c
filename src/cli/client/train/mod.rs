//! `taod train`: from a folder of labelled images to a model's files.
//!
//! Each step is an ordinary dataset, model or job, and nothing is kept on this side. A dataset's description holds
//! the checksum of its files and a model's its settings, so the same command finds them again and a changed one does not.

mod data;
pub mod example;
mod left_out;
mod names;
pub mod predict;
mod results;
mod steps;
mod task;
mod watch;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::{
    names::{Model, RESULTS},
    steps::{Options, Step, Steps},
    task::Task,
};
use super::{
    http::{Client, Connection, read},
    output::{print_json, remark, shell_words},
};
use crate::domain::spec_path;

/// The settings follow it, as JSON.
const MADE_BY: &str = "Made by taod train: ";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  taod train --example
  taod train ./my-images
  taod train export.zip --task segmentation --name cracks --set train.num_epochs=50")]
pub struct Args {
    /// A folder of labelled images, or a zip or tar archive of one
    #[arg(required_unless_present = "example")]
    path: Option<PathBuf>,
    /// Draw a small example set in the current folder, and train on that
    #[arg(long, conflicts_with = "path")]
    example: bool,
    /// What the model is to do [default: what the labels are for]
    #[arg(long, value_enum)]
    task: Option<Task>,
    /// A network of `taod catalog` [default: the bundled one for the task]
    #[arg(long)]
    network: Option<String>,
    /// The model's name [default: that of the folder or archive]
    #[arg(long, value_parser = names::checked)]
    name: Option<String>,
    /// The folder to save into [default: taod-results/NAME]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize)]
struct Network {
    name: String,
    dataset_type: String,
    actions: Vec<String>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let client = args.connection.open()?;
    let me: String = read(&client.get("me", &[]).await?["id"])?;
    let named = match &args.network {
        Some(name) => Some(network(&client, name).await?),
        None => None,
    };
    let task = match &named {
        Some(network) => Some(task_of(network, args.task)?),
        None => args.task,
    };
    let path = match &args.path {
        Some(path) => path.clone(),
        None => example::beside_the_user(task.unwrap_or(Task::Classification))?,
    };
    results::check_apart(args.output.as_deref(), &path)?;

    let dataset = data::upload(&client, &me, &path, task).await?;
    let chosen_by = [args.task.map(|_| "--task"), named.as_ref().map(|_| "--network")];
    let chosen_by = chosen_by.into_iter().flatten().collect::<Vec<_>>().join(" and ");
    let found = data::describe(&client, &dataset, &path, &chosen_by).await?;
    let network = match named {
        Some(network) => network,
        None => network(&client, found.bundled_network()).await?,
    };
    let model = model(&client, &me, &args, &path, &network, &dataset.id).await?;
    let folder = args.output.clone().unwrap_or_else(|| names::folder(&model.name));
    let steps = match queue(&client, &model, &network, &args.options, &folder).await {
        Ok(steps) => steps,
        Err(refusal) => {
            // Or a slip in --set would use up the name.
            steps::delete_if_unused(&client, &model).await;
            return Err(refusal);
        }
    };
    remark(&format!("training {} with {}: {}", model.name, network.name, steps[0].page(&client)));

    let finish = async {
        watch::until_done(&client, &steps).await?;
        let scores = results::save(&client, &steps, &folder).await?;
        if client.json {
            scores.warn();
            let (jobs, output) = (steps::ids(&steps), folder.to_string_lossy());
            let (dataset, model, metrics) = (&dataset.id, &model.id, &scores.metrics);
            return print_json(
                &json!({ "dataset": dataset, "model": model, "jobs": jobs, "metrics": metrics, "output": output }),
            );
        }
        scores.print(&folder)?;
        let name = shell_words(std::slice::from_ref(&model.name));
        remark(&format!("try it on new images with `taod predict {name} PATH`"));
        Ok(())
    };
    watch::unless_interrupted(finish, &steps).await
}

async fn network(client: &Client, name: &str) -> Result<Network> {
    read(&client.get(&format!("networks/{name}"), &[]).await?)
}

fn task_of(network: &Network, asked: Option<Task>) -> Result<Task> {
    let Network { name, dataset_type, .. } = network;
    let task = Task::of_type(dataset_type).with_context(|| {
        format!("{name} reads data of type {dataset_type}; upload that with `taod upload`, and use `taod submit`")
    })?;
    match asked {
        Some(asked) if asked != task => bail!("{name} is for {task}, not {asked}; leave out --task or --network"),
        _ => Ok(task),
    }
}

/// The model that the same command made before, or else a new one.
async fn model(client: &Client, me: &str, args: &Args, path: &Path, network: &Network, dataset: &str) -> Result<Model> {
    let wanted = args.name.clone().unwrap_or_else(|| names::base(path));
    let (settings, mut models) = (args.options.settings(), names::own_models(client, me).await?);
    let is_the_same = |model: &Model| {
        names::number_in(&model.name, &wanted).is_some()
            && (model.network == network.name && model.train_datasets == [dataset])
            && model.settings(MADE_BY).as_ref() == Some(&settings)
    };
    if let Some(place) = models.iter().position(is_the_same) {
        return Ok(models.swap_remove(place));
    }
    let is_a_model = |name: &str| models.iter().any(|model| model.name == name);
    let name = names::free(&wanted, |name| is_a_model(name) || names::folder(name).symlink_metadata().is_ok());
    if is_a_model(&wanted) {
        remark(&format!("the model {wanted} has other files or settings, so this one is called {name}"));
    } else if name != wanted {
        remark(&format!("{RESULTS}/{wanted} is there already, so this model is called {name}"));
    }
    let description = format!("{MADE_BY}{settings}");
    let fields =
        json!({ "name": name, "description": description, "network": network.name, "train_datasets": [dataset] });
    read(&client.change(Method::POST, "models", &fields).await?)
}

/// All at once, so that they go on without this command. The training comes first.
async fn queue(
    client: &Client,
    model: &Model,
    network: &Network,
    options: &Options,
    folder: &Path,
) -> Result<Vec<Step>> {
    let mut spec = options.spec();
    let mut later = Vec::new();
    for action in ["evaluate", "export"].into_iter().filter(|action| network.actions.iter().any(|own| own == action)) {
        let own = spec_path::remove(&mut spec, action).map(|section| (action.to_owned(), section));
        later.push((action, Value::Object(Map::from_iter(own))));
    }
    let steps = Steps { client, model, pool: options.pool.as_deref() };
    if steps.find("train", None).await?.is_none() {
        results::check_free(folder)?;
        for (action, spec) in &later {
            steps.check_early(action, spec).await?;
        }
    }
    let mut queued = vec![steps.ensure("train", spec, options.gpus, None).await?];
    for (action, spec) in later {
        let step = steps.ensure(action, spec, None, Some(&queued[0])).await;
        queued.push(
            step.with_context(|| format!("the training is queued as job {}, but not its {action}", queued[0].id))?,
        );
    }
    Ok(queued)
}

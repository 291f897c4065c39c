//! `taod predict`.
//!
//! The images belong to a second model, whose job follows the training. To set them on the trained model would
//! replace what its owner had set, and two commands at once could each get the other's images.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail};
use reqwest::Method;
use serde_json::json;

use super::super::{
    download::save_new,
    http::{Client, Connection, read},
    output::{print_json, print_line, remark, short_id},
};
use super::{
    data::{self, Dataset},
    left_out,
    names::{self, Model},
    results,
    steps::{self, Options, Step, Steps},
    watch,
};
use crate::domain::lifecycle::State;

/// The settings follow it, as JSON.
const MADE_BY: &str = "Made by taod predict: ";

#[derive(clap::Args)]
pub struct Args {
    /// The model: its name, its id, or the start of its id
    #[arg(value_name = "NAME")]
    model: String,
    /// A folder of images, a zip or tar archive of one, or one image
    path: PathBuf,
    /// The folder to save into [default: taod-results/NAME/predictions/ and the name of PATH]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let client = args.connection.open()?;
    let me: String = read(&client.get("me", &[]).await?["id"])?;
    let own = names::own_models(&client, &me).await?;
    let trained = trained_model(&client, &own, &args.model).await?;
    let training = training(&client, &trained).await?;
    results::check_apart(args.output.as_deref(), &args.path)?;

    let dataset = data::upload(&client, &me, &args.path, None).await?;
    let model = model(&client, own, &trained, &training, &dataset, &args.options).await?;
    let steps = Steps { client: &client, model: &model, pool: args.options.pool.as_deref() };
    let step = steps.ensure("inference", args.options.spec(), args.options.gpus, Some(&training)).await;
    if step.is_err() {
        steps::delete_if_unused(&client, &model).await;
    }
    let steps = [step?];
    let by_default = || {
        let images = model.name.strip_prefix(&format!("{} on ", trained.name)).unwrap_or(&model.name);
        names::folder(&trained.name).join("predictions").join(names::as_folder(images))
    };
    let folder = args.output.clone().unwrap_or_else(by_default);

    let finish = async {
        watch::until_done(&client, &steps).await?;
        let mut files = save_new(&client, &steps[0].id, &folder, |path| path.strip_prefix("inference/")).await?;
        if files.is_empty() {
            // NVIDIA's TensorFlow 1 networks write at the top.
            files = save_new(&client, &steps[0].id, &folder, |path| Some(path)).await?;
        }
        let left_out = left_out::report(&client, &dataset.id, &folder, &files).await?;
        if client.json {
            let (jobs, output) = (steps::ids(&steps), folder.to_string_lossy());
            return print_json(
                &json!({ "dataset": dataset.id, "model": model.id, "jobs": jobs, "output": output, "left_out": left_out }),
            );
        }
        print_line(&results::saved_in(&folder, &files))
    };
    watch::unless_interrupted(finish, &steps).await
}

/// The user's own name comes before the same of someone else's.
async fn trained_model(client: &Client, own: &[Model], wanted: &str) -> Result<Model> {
    let id = match own.iter().filter(|model| model.name == wanted).collect::<Vec<_>>()[..] {
        [only] => only.id.clone(),
        _ => client.model_id(wanted).await?,
    };
    let newest = own.iter().find(|model| names::number_in(&model.name, wanted).is_some());
    if let Some(newer) = newest.filter(|newest| newest.id != id) {
        remark(&format!("using {wanted} as you ask, though {} is newer", newer.name));
    }
    read(&client.get(&format!("models/{id}"), &[]).await?)
}

/// The newest that has succeeded, or else one that is on its way.
async fn training(client: &Client, model: &Model) -> Result<Step> {
    let (name, trains) = (&model.name, || ("action", "train".to_owned()));
    if let Some(step) = steps::newest(client, model, [trains(), ("state", "succeeded".to_owned())]).await? {
        return Ok(step);
    }
    let step = steps::newest(client, model, [trains()]).await?;
    let step =
        step.with_context(|| format!("the model {name} has not been trained; `taod train` makes one that is"))?;
    if matches!(step.state, State::Failed | State::Canceled | State::Paused) {
        let (short, state) = (short_id(&step.id), step.state.name());
        bail!(
            "the training of {name} is not finished: job {short} was left {state}. `taod resume {short}` goes on with it"
        );
    }
    Ok(step)
}

/// The one that the same command made before, or else a new one.
async fn model(
    client: &Client,
    mut own: Vec<Model>,
    trained: &Model,
    training: &Step,
    dataset: &Dataset,
    options: &Options,
) -> Result<Model> {
    let mut settings = options.settings();
    settings["training"] = training.id.clone().into();
    let is_the_same = |model: &Model| {
        model.inference_dataset.as_ref() == Some(&dataset.id) && model.settings(MADE_BY).as_ref() == Some(&settings)
    };
    if let Some(place) = own.iter().position(is_the_same) {
        return Ok(own.swap_remove(place));
    }
    let name = names::free(&format!("{} on {}", trained.name, dataset.name), |name| own.iter().any(|m| m.name == name));
    let fields = json!({
        "name": name, "description": format!("{MADE_BY}{settings}"), "network": trained.network,
        "release": trained.release, "encryption_key": trained.encryption_key,
        "train_datasets": trained.train_datasets, "inference_dataset": dataset.id,
    });
    read(&client.change(Method::POST, "models", &fields).await?)
}

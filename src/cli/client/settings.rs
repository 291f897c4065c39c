//! `taod models set` and `taod datasets set`.

use anyhow::{Result, bail};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    fields::{given, variables},
    http::{Client, read},
    output::{print_json, print_line, short_id},
};
use crate::domain::spec_path;

/// In place of a value, removes what the field holds.
const NONE: &str = "none";

#[derive(clap::Args)]
pub struct About {
    #[arg(long)]
    name: Option<String>,
    #[arg(long)]
    description: Option<String>,
    /// A variable to add or change for its jobs; with no value, yours is passed on
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// A variable to remove
    #[arg(long, value_name = "NAME")]
    unset: Vec<String>,
    /// Every user can see it and build on it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    public: Option<bool>,
    /// Guards against deletion
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    read_only: Option<bool>,
}

#[derive(clap::Args)]
#[command(
    after_help = "What is not given stays as it was. `none` removes a dataset, the weights, the metric, the goal \
or the workspace."
)]
pub struct ModelChanges {
    model: String,
    /// In place of all its training datasets
    #[arg(long, value_name = "DATASET")]
    train: Vec<String>,
    #[arg(long, value_name = "DATASET")]
    eval: Option<String>,
    #[arg(long, value_name = "DATASET")]
    inference: Option<String>,
    #[arg(long, value_name = "DATASET")]
    calibration: Option<String>,
    /// A model whose weights training starts from
    #[arg(long, value_name = "MODEL")]
    pretrained: Vec<String>,
    /// Its bucket gets each job's results
    #[arg(long)]
    workspace: Option<String>,
    /// Picks the best epoch
    #[arg(long)]
    metric: Option<String>,
    /// Which way the metric is better, if its name does not say
    #[arg(long, value_parser = ["min", "max", NONE])]
    goal: Option<String>,
    /// Which of a training's checkpoints the jobs after it get
    #[arg(long, value_parser = ["best", "latest"])]
    checkpoint: Option<String>,
    /// The key of NVIDIA's encrypted model files
    #[arg(long)]
    encryption_key: Option<String>,
    #[command(flatten)]
    about: About,
}

pub async fn model(client: &Client, changes: ModelChanges) -> Result<()> {
    let route = format!("models/{}", client.model_id(&changes.model).await?);
    let old = client.get(&route, &[]).await?;
    let mut fields = changes.about.fields(&old)?;
    let plain = json!({ "checkpoint": changes.checkpoint, "encryption_key": changes.encryption_key });
    spec_path::merge(&mut fields, &given(plain));

    let network: String = read(&old["network"])?;
    let id_in = async |field: &str, name: &str| match field {
        "pretrained" => client.pretrained_id(name, &network).await,
        "workspace" => client.workspace_id(name).await,
        "metric" | "goal" => Ok(name.to_owned()),
        _ => client.dataset_id(name).await,
    };
    for (field, names) in [("train_datasets", changes.train), ("pretrained", changes.pretrained)] {
        let mut ids = Vec::new();
        for name in names.iter().filter(|name| *name != NONE) {
            ids.push(id_in(field, name).await?);
        }
        if !names.is_empty() {
            fields[field] = ids.into();
        }
    }
    let single = [
        ("eval_dataset", changes.eval),
        ("inference_dataset", changes.inference),
        ("calibration_dataset", changes.calibration),
        ("workspace", changes.workspace),
        ("metric", changes.metric),
        ("goal", changes.goal),
    ];
    for (field, name) in single {
        match name.as_deref() {
            Some(NONE) => fields[field] = Value::Null,
            Some(name) => fields[field] = id_in(field, name).await?.into(),
            None => {}
        }
    }
    patch(client, &route, &fields).await
}

pub async fn dataset(client: &Client, dataset: &str, about: &About) -> Result<()> {
    let route = format!("datasets/{}", client.dataset_id(dataset).await?);
    patch(client, &route, &about.fields(&client.get(&route, &[]).await?)?).await
}

pub async fn patch(client: &Client, route: &str, fields: &Value) -> Result<()> {
    if *fields == json!({}) {
        bail!("there is nothing to change; --help lists the options");
    }
    let reply = client.change(Method::PATCH, route, fields).await?;
    let id: String = read(&reply["id"])?;
    if client.json { print_json(&reply) } else { print_line(&format!("{} changed", short_id(&id))) }
}

impl About {
    fn fields(&self, old: &Value) -> Result<Value> {
        let mut fields = given(json!({
            "name": self.name, "description": self.description, "public": self.public, "read_only": self.read_only,
        }));
        if !self.env.is_empty() || !self.unset.is_empty() {
            // The API replaces them all at once.
            let mut env: serde_json::Map<String, Value> = read(&old["env"])?;
            if let Some(name) = self.unset.iter().find(|name| !env.contains_key(*name)) {
                bail!("--unset {name}: it has no such variable");
            }
            env.retain(|name, _| !self.unset.contains(name));
            if let Value::Object(new) = variables(&self.env)? {
                env.extend(new);
            }
            fields["env"] = env.into();
        }
        Ok(fields)
    }
}

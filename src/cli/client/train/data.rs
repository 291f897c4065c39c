//! The dataset of a folder, an archive or an image, and what the server found in it.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressFinish};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::super::{
    http::{Client, read},
    labels,
    output::remark,
    pack::Source,
    upload::{self, Packed},
};
use super::{names, task::Task};
use crate::domain::problem::OTHER_TYPE;

const PROBLEMS_SHOWN: usize = 5;

#[derive(Deserialize)]
pub struct Dataset {
    pub id: String,
    pub name: String,
    description: String,
    state: String,
}

/// Changed files make a new dataset, so that the models of the old ones stay as they were trained.
pub async fn upload(client: &Client, me: &str, path: &Path, task: Option<Task>) -> Result<Dataset> {
    let packed = Packed::measure(Arc::new(Source::of_images(path)?))?;
    let kind = task.map(Task::dataset_type);
    let reading = kind.map(|kind| format!(", read as {kind}")).unwrap_or_default();
    let description = format!("Uploaded by taod train: sha256 {}{reading}", packed.checksum);
    let mut own: Vec<Dataset> = read(&client.get("datasets", &[("owner", me.to_owned())]).await?["datasets"])?;
    let dataset = match own.iter().position(|dataset| dataset.description == description) {
        Some(place) => own.swap_remove(place),
        None => {
            let name = names::free(&names::base(path), |name| own.iter().any(|dataset| dataset.name == name));
            let fields = json!({ "name": name, "description": description, "type": kind, "format": "auto" });
            read(&client.change(Method::POST, "datasets", &fields).await?)?
        }
    };
    if dataset.state != "ready" {
        upload::fill(client, &dataset.id, &packed).await?;
    }
    Ok(dataset)
}

/// Says what was found, and gives its task. A dataset that nothing can be learnt from is deleted again.
/// `chosen_by` is the option that gave it a type.
pub async fn describe(client: &Client, dataset: &Dataset, path: &Path, chosen_by: &str) -> Result<Task> {
    let reading = ProgressBar::new_spinner().with_message("The server is reading the labels");
    let reading = reading.with_finish(ProgressFinish::AndClear);
    reading.enable_steady_tick(Duration::from_millis(200));
    let labels = labels::summary(client, &dataset.id).await?["labels"].take();
    drop(reading);
    let refusal = labels["refusal"].as_str();
    let mut lines = labels::lines(&labels, PROBLEMS_SHOWN, refusal.is_none().then_some(&*dataset.id))?;
    // The last line is the refusal, which becomes the error.
    lines.pop_if(|_| refusal.is_some());
    lines.iter().for_each(|line| remark(line));
    match labels["type"].as_str().and_then(Task::of_type) {
        Some(task) if refusal.is_none() => Ok(task),
        _ => {
            // The server keeps one that a model uses.
            let _ = client.change(Method::DELETE, &format!("datasets/{}", dataset.id), &Value::Null).await;
            let (path, why) = (path.display(), refusal.unwrap_or("it has no labels"));
            match why.strip_suffix(OTHER_TYPE) {
                Some(why) => bail!("cannot train on {path}: {why}leave out {chosen_by} to train on those"),
                None => bail!("cannot train on {path}: {why}"),
            }
        }
    }
}

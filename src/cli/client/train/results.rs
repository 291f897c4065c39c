//! The folder of a model's files, and its scores. No file that is there is ever replaced.

use std::{
    fs,
    io::{ErrorKind, Write},
    path::{self, Path},
};

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::super::{
    download::save_new,
    http::{Client, read},
    output::{columns, number, print_line, remark},
};
use super::{names::RESULTS, steps::Step};

const LABELS: &str = "labels.txt";
const SCORES: &str = "results.json";

pub struct Scores {
    pub metrics: Map<String, Value>,
    whole: Value,
    files: Vec<String>,
}

/// Results among the images would change the files, and be taken for images the next time.
pub fn check_apart(output: Option<&Path>, images: &Path) -> Result<()> {
    let (Some(output), Ok(images)) = (output, images.canonicalize()) else { return Ok(()) };
    let absolute = path::absolute(output)?;
    let real = absolute
        .ancestors()
        .find_map(|above| Some(above.canonicalize().ok()?.join(absolute.strip_prefix(above).ok()?)));
    let is_uploaded = |below: &Path| !below.iter().any(|part| part == RESULTS);
    if real.is_some_and(|real| real.strip_prefix(&images).is_ok_and(is_uploaded)) {
        bail!("{} is inside the folder of images; name one outside it with -o", output.display());
    }
    Ok(())
}

/// So that the user hears of it before the training, not after.
pub fn check_free(folder: &Path) -> Result<()> {
    if folder.exists() && !folder.is_dir() {
        bail!("{} is no folder; name another with -o", folder.display());
    }
    match ["model.onnx", LABELS, SCORES].map(|name| folder.join(name)).iter().find(|file| file.exists()) {
        Some(file) => bail!("{} is there already; move it, or name another folder with -o", file.display()),
        None => Ok(()),
    }
}

pub async fn save(client: &Client, steps: &[Step], folder: &Path) -> Result<Scores> {
    let job = |action: &str| steps.iter().find(|step| step.action == action).map(|step| step.id.as_str());
    let mut files = Vec::new();
    if let Some(export) = job("export") {
        files.extend(save_new(client, export, folder, exported).await?);
    }
    // NVIDIA's exports have no list of classes, so the server gives their training one.
    if let Some(training) = job("train").filter(|_| !files.iter().any(|name| name == LABELS)) {
        files.extend(save_new(client, training, folder, |path| (path == LABELS).then_some(path)).await?);
    }
    let mut whole = Value::Null;
    if let Some(evaluation) = job("evaluate") {
        files.extend(save_new(client, evaluation, folder, evaluated).await?);
        let file = folder.join(SCORES);
        if !files.iter().any(|name| name == SCORES) {
            let job = client.get(&format!("jobs/{evaluation}"), &[]).await?;
            write_new(&file, &format!("{:#}\n", job["progress"]["metrics"]))?;
            files.push(SCORES.to_owned());
        }
        // NVIDIA's own may be lines of JSON, or hold NaN.
        whole = serde_json::from_slice(&fs::read(&file)?).unwrap_or_default();
    }
    // A classifier's scores are there again under the names of their curves. NVIDIA's have only those.
    let is_repeat = |name: &str| name.strip_prefix("val_").is_some_and(|plain| whole.get(plain).is_some());
    let fields = whole.as_object().into_iter().flatten();
    let numbers = fields.filter(|(name, value)| value.is_number() && *name != "images" && !is_repeat(name));
    Ok(Scores { metrics: numbers.map(|(name, value)| (name.clone(), value.clone())).collect(), whole, files })
}

fn exported(path: &str) -> Option<&str> {
    let at_the_top = (!path.contains('/') && (path.ends_with(".onnx") || path == LABELS)).then_some(path);
    path.strip_prefix("export/").filter(|name| !is_bookkeeping(name)).or(at_the_top)
}

fn evaluated(path: &str) -> Option<&str> {
    path.strip_prefix("evaluate/").filter(|name| !is_bookkeeping(name))
}

/// Each of NVIDIA's actions has files of these names.
fn is_bookkeeping(name: &str) -> bool {
    matches!(name, "status.json" | "experiment.yaml") || name.starts_with("lightning_logs/")
}

fn write_new(file: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(Path::new(".")))?;
    match fs::File::create_new(file) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && fs::read(file)? == text.as_bytes() => Ok(()),
        made => made.and_then(|mut made| made.write_all(text.as_bytes())),
    }
    .with_context(|| format!("cannot write {}", file.display()))
}

impl Scores {
    pub fn warn(&self) {
        for warning in read::<Vec<String>>(&self.whole["warnings"]).unwrap_or_default() {
            remark(&format!("warning: {warning}"));
        }
    }

    pub fn print(&self, folder: &Path) -> Result<()> {
        if let (Some(images), Some(split)) = (self.whole["images"].as_u64(), self.whole["split"].as_str()) {
            print_line(&format!("Scores on {images} images (split: {split})"))?;
        }
        let row = |(name, value): (&String, &Value)| vec![name.clone(), value.as_f64().map(number).unwrap_or_default()];
        print_line(&columns(&self.metrics.iter().map(row).collect::<Vec<_>>()))?;
        self.warn();
        print_line(&saved_in(folder, &self.files))
    }
}

/// Names what is at the folder's top.
pub fn saved_in(folder: &Path, files: &[String]) -> String {
    let mut names: Vec<_> = files.iter().filter_map(|name| name.split_inclusive('/').next()).collect();
    names.dedup();
    let more = if names.len() > 8 { ", and more" } else { "" };
    format!("Saved in {}: {}{more}", folder.display(), names[..names.len().min(8)].join(", "))
}

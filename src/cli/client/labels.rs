//! Says what the server found in a dataset.

use anyhow::Result;
use indicatif::DecimalBytes;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    http::{Client, read},
    output::{print_json, print_line, remark, short_id},
};
use crate::{
    domain::{dataset::PLAIN_FILES, problem::Problem},
    sys::names::names_an_archive,
};

const CLASSES_SHOWN: usize = 12;
const PROBLEMS_SHOWN: usize = 5;
/// In files: one page of their list.
const SMALL_SET: usize = 1000;
/// Among no more files than this, an archive is likely the data itself.
const FEW_FILES: usize = 10;

#[derive(Deserialize)]
struct Labels {
    #[serde(rename = "type")]
    kind: Option<String>,
    layout: Option<String>,
    images: usize,
    unlabelled: usize,
    classes: Map<String, Value>,
    splits: Map<String, Value>,
    held_out: usize,
    problems: Vec<Problem>,
    problem_count: usize,
    refusal: Option<String>,
}

pub async fn summary(client: &Client, dataset: &str) -> Result<Value> {
    client.get(&format!("datasets/{dataset}/summary"), &[]).await
}

/// Remarks on what was found.
pub async fn describe(client: &Client, dataset: &str) -> Result<()> {
    let summary = summary(client, dataset).await?;
    let labels = &summary["labels"];
    if summary["images"] != 0 || !labels["type"].is_null() || is_meant_as_images(client, dataset, labels).await? {
        lines(labels, PROBLEMS_SHOWN, Some(dataset))?.iter().for_each(|line| remark(line));
    }
    Ok(())
}

/// Of a dataset with no image. Files of another kind, such as a corpus, lack no labels.
async fn is_meant_as_images(client: &Client, dataset: &str, labels: &Value) -> Result<bool> {
    if !unusable_images(labels)?.is_empty() {
        return Ok(true);
    }
    let kind = client.get(&format!("datasets/{dataset}"), &[]).await?["type"].take();
    let page = client.get(&format!("datasets/{dataset}/files"), &[("limit", FEW_FILES.to_string())]).await?;
    let mut paths = page["files"].as_array().into_iter().flatten().filter_map(|file| file["path"].as_str());
    let is_packed = |path: &str| names_an_archive(path) || path.ends_with(".rar") || path.ends_with(".7z");
    Ok(kind != PLAIN_FILES || (page["next"].is_null() && paths.any(is_packed)))
}

/// Those among the problems that a summary's `labels` list.
pub fn unusable_images(labels: &Value) -> Result<Vec<Problem>> {
    let problems = read::<Option<Vec<Problem>>>(&labels["problems"])?;
    Ok(problems.into_iter().flatten().filter(Problem::is_unusable_image).collect())
}

/// As [`describe`], after an addition. A large set is not read again, or each of many uploads would take longer.
pub async fn describe_if_small(client: &Client, dataset: &str) -> Result<()> {
    let page = client.get(&format!("datasets/{dataset}/files"), &[("limit", SMALL_SET.to_string())]).await?;
    if page["next"].is_null() {
        return describe(client, dataset).await;
    }
    remark(&format!("`taod datasets show {}` says what it holds now", short_id(dataset)));
    Ok(())
}

/// `taod datasets show`.
pub async fn show(client: &Client, dataset: &str) -> Result<()> {
    let summary = summary(client, dataset).await?;
    if client.json {
        return print_json(&summary);
    }
    print_line(&format!("{} files, {}", summary["files"], DecimalBytes(read(&summary["bytes"])?)))?;
    lines(&summary["labels"], usize::MAX, None)?.iter().try_for_each(|line| print_line(line))
}

/// `dataset` is the id of one that stays, so that the user can ask for the rest of its problems.
pub fn lines(labels: &Value, most_problems: usize, dataset: Option<&str>) -> Result<Vec<String>> {
    let Some(labels) = read::<Option<Labels>>(labels)? else { return Ok(Vec::new()) };
    let Labels { kind, layout, images, unlabelled, classes, splits, held_out, problems, problem_count, refusal } =
        labels;
    let list = |counts: &Map<String, Value>| {
        let shown: Vec<_> = counts.iter().take(CLASSES_SHOWN).map(|(name, count)| format!("{name} {count}")).collect();
        let more = counts.len() - shown.len();
        shown.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
    };
    let mut lines = Vec::new();
    if let Some((kind, layout)) = kind.zip(layout).filter(|_| images > 0) {
        let others = if unlabelled > 0 { format!(", and {unlabelled} without a label") } else { String::new() };
        lines.push(format!("found {kind} in the layout {layout}: {images} labelled images{others}"));
        lines.push(format!(
            "{} by class: {}",
            if kind == "object_detection" { "boxes" } else { "images" },
            list(&classes)
        ));
        lines.push(format!(
            "splits: {}{}",
            list(&splits),
            if held_out > 0 { " (val is held out from train)" } else { "" }
        ));
    }
    let skipped = usize::from(refusal.is_some());
    let shown: Vec<_> = problems.iter().skip(skipped).take(most_problems).collect();
    lines.extend(
        shown
            .iter()
            .map(|Problem { file, problem }| if file == "." { problem.clone() } else { format!("{file}: {problem}") }),
    );
    match (problem_count.saturating_sub(skipped + shown.len()), dataset) {
        (0, _) => {}
        (more, Some(dataset)) if problems.len() > skipped + shown.len() => {
            lines.push(format!("and {more} more problems; `taod datasets show {}` lists them", short_id(dataset)))
        }
        (more, _) => lines.push(format!("and {more} more problems")),
    }
    lines.extend(refusal.map(|why| format!("it cannot be trained on as it is: {why}")));
    Ok(lines)
}

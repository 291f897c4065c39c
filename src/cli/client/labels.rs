//! Says what the server found in a dataset.

use anyhow::Result;
use indicatif::DecimalBytes;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    http::{Client, read},
    output::{print_json, print_line, remark, short_id},
};

const CLASSES_SHOWN: usize = 12;
const PROBLEMS_SHOWN: usize = 5;
/// In files: one page of their list.
const SMALL_SET: usize = 1000;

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

#[derive(Deserialize)]
struct Problem {
    file: String,
    problem: String,
}

pub async fn summary(client: &Client, dataset: &str) -> Result<Value> {
    client.get(&format!("datasets/{dataset}/summary"), &[]).await
}

/// Remarks on what was found, and gives the summary's `labels`, which are null for a type whose labels are not read.
pub async fn describe(client: &Client, dataset: &str) -> Result<Value> {
    let mut summary = summary(client, dataset).await?;
    // Files of another kind, such as a corpus, lack no labels.
    if summary["images"] != 0 || !summary["labels"]["type"].is_null() {
        lines(&summary["labels"], PROBLEMS_SHOWN)?.iter().for_each(|line| remark(line));
    }
    Ok(summary["labels"].take())
}

/// As [`describe`], after an addition. A large set is not read again, or each of many uploads would take longer.
pub async fn describe_if_small(client: &Client, dataset: &str) -> Result<()> {
    let page = client.get(&format!("datasets/{dataset}/files"), &[("limit", SMALL_SET.to_string())]).await?;
    if page["next"].is_null() {
        return describe(client, dataset).await.map(drop);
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
    lines(&summary["labels"], usize::MAX)?.iter().try_for_each(|line| print_line(line))
}

pub fn lines(labels: &Value, most_problems: usize) -> Result<Vec<String>> {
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
    match problem_count.saturating_sub(skipped + shown.len()) {
        0 => {}
        more if problems.len() > skipped + shown.len() => {
            lines.push(format!("and {more} more problems; `taod datasets show` lists them"))
        }
        more => lines.push(format!("and {more} more problems")),
    }
    lines.extend(refusal.map(|why| format!("it cannot be trained on as it is: {why}")));
    Ok(lines)
}

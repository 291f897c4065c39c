//! The images that got no prediction.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::super::{http::Client, labels, output::remark};

/// A bundled trainer lists here the images whose headers are sound and whose pixels are not.
const UNREADABLE: &str = "unreadable.json";
const SHOWN: usize = 10;

#[derive(Deserialize, Serialize)]
pub struct LeftOut {
    image: String,
    problem: String,
}

/// Remarks on them, and gives them. `files` are those of the inference, in `folder`.
pub async fn report(client: &Client, dataset: &str, folder: &Path, files: &[String]) -> Result<Vec<LeftOut>> {
    let labels = labels::summary(client, dataset).await?["labels"].take();
    let unusable = labels::unusable_images(&labels)?.into_iter();
    let mut images: Vec<_> = unusable.map(|it| LeftOut { image: it.file, problem: it.problem }).collect();
    if files.iter().any(|name| name == UNREADABLE) {
        let file = folder.join(UNREADABLE);
        let listed = serde_json::from_slice::<Vec<LeftOut>>(&fs::read(&file)?);
        images.extend(listed.with_context(|| format!("cannot read {}", file.display()))?);
    }
    if !images.is_empty() {
        let is_whole = labels["problem_count"] == labels["problems"].as_array().map_or(0, Vec::len);
        let (bound, plural) = (if is_whole { "" } else { "at least " }, if images.len() == 1 { "" } else { "s" });
        remark(&format!("warning: no prediction for {bound}{} image{plural}:", images.len()));
        images.iter().take(SHOWN).for_each(|LeftOut { image, problem }| remark(&format!("  {image}: {problem}")));
        if images.len() > SHOWN {
            remark(&format!("  and {} more, which --json lists", images.len() - SHOWN));
        }
    }
    Ok(images)
}

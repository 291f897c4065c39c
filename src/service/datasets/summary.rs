//! What a dataset holds, in numbers. They are counted once, and kept in a file until the dataset changes.

use std::{collections::BTreeMap, fs, io, path::Path, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    catalog,
    domain::{ids::DatasetId, time::Timestamp},
    service::{Datasets, Result},
    storage::Folder,
    sys::draft::Draft,
};

/// The files of a dataset that is used in place can change without the server's knowing.
const IN_PLACE_KEPT_FOR: Duration = Duration::from_secs(60);
const IMAGE_EXTENSIONS: [&str; 10] = ["bmp", "gif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"];

#[derive(Debug, Serialize, utoipa::ToSchema)]
pub struct DatasetSummary {
    files: usize,
    bytes: u64,
    images: usize,
    classes: Vec<ClassSummary>,
}

#[derive(Debug, Serialize, utoipa::ToSchema)]
struct ClassSummary {
    name: String,
    /// Null unless the dataset has a folder for each class.
    images: Option<usize>,
}

#[derive(Default, Serialize, Deserialize)]
struct Counts {
    files: usize,
    bytes: u64,
    images: usize,
    /// Each with its images.
    classes: Vec<(String, Option<usize>)>,
}

#[derive(Serialize, Deserialize)]
struct Kept {
    /// Of the dataset and of the code that counted it.
    version: String,
    counted_at: Timestamp,
    counts: Counts,
}

impl From<Counts> for DatasetSummary {
    fn from(Counts { files, bytes, images, classes }: Counts) -> Self {
        let classes = classes.into_iter().map(|(name, images)| ClassSummary { name, images }).collect();
        Self { files, bytes, images, classes }
    }
}

impl Datasets<'_> {
    pub async fn summary(&self, id: DatasetId) -> Result<DatasetSummary> {
        let (dataset, folder) = (self.get(id).await?, self.folder(id).await?);
        let summary = self.engine.blocking(move |engine| {
            let (dir, outputs) = (engine.layout.dataset(&dataset), engine.layout.dataset_outputs(dataset.owner, id));
            let (file, top_changed) = (outputs.join("summary.json"), Timestamp::from(dir.metadata()?.modified()?));
            let version = format!("{} {} {top_changed}", env!("CARGO_PKG_VERSION"), dataset.updated_at);
            let is_current = |kept: &Kept| {
                kept.version == version
                    && (dataset.in_place().is_none() || Timestamp::now().since(kept.counted_at) < IN_PLACE_KEPT_FOR)
            };
            let kept = fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok());
            if let Some(kept) = kept.filter(is_current) {
                return Ok(kept.counts.into());
            }
            let kept = Kept { counts: count(&folder, &dir)?, version, counted_at: Timestamp::now() };
            // Not for a dataset that has been deleted meanwhile. A full disk only has it counted again.
            if !dataset.arriving && dir.exists() {
                let _ = fs::create_dir_all(&outputs)
                    .and_then(|()| Draft::new(&file, &mut &*serde_json::to_vec(&kept)?)?.replace_unflushed());
            }
            Ok(kept.counts.into())
        });
        summary.await
    }
}

fn count(folder: &Folder, dir: &Path) -> io::Result<Counts> {
    let mut counts = Counts::default();
    let names = catalog::layout::classes(dir);
    let mut in_class: BTreeMap<&str, usize> = names.iter().map(|name| (name.as_str(), 0)).collect();
    for entry in folder.entries() {
        let entry = entry?;
        if entry.is_dir {
            continue;
        }
        counts.files += 1;
        counts.bytes = counts.bytes.saturating_add(entry.version.size);
        if is_image(&entry.path) {
            counts.images += 1;
            if let Some(images) = class_of(&entry.path).and_then(|class| in_class.get_mut(class)) {
                *images += 1;
            }
        }
    }
    let has_folders = in_class.values().any(|images| *images > 0);
    counts.classes = names.iter().map(|name| (name.clone(), has_folders.then(|| in_class[name.as_str()]))).collect();
    Ok(counts)
}

fn is_image(path: &str) -> bool {
    path.rsplit_once('.').is_some_and(|(_, extension)| IMAGE_EXTENSIONS.contains(&extension.to_lowercase().as_str()))
}

/// From `images*/CLASS/…`.
fn class_of(path: &str) -> Option<&str> {
    let (_, below) = path.strip_prefix("images")?.split_once('/')?;
    Some(below.split_once('/')?.0)
}

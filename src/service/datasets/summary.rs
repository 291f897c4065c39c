//! What a dataset holds, in numbers.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    catalog,
    domain::ids::DatasetId,
    service::{Datasets, Result},
};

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

impl Datasets<'_> {
    pub async fn summary(&self, id: DatasetId) -> Result<DatasetSummary> {
        let dir = self.engine.layout.dataset(&self.get(id).await?);
        let folder = self.folder(id).await?;
        let summary = self.engine.blocking(move |_| {
            let mut files = folder.list()?;
            files.retain(|entry| !entry.is_dir);
            let images: Vec<_> = files.iter().map(|file| file.path.as_str()).filter(|path| is_image(path)).collect();
            let mut counts = BTreeMap::<&str, usize>::new();
            for class in images.iter().filter_map(|path| class_of(path)) {
                *counts.entry(class).or_default() += 1;
            }
            let names = catalog::layout::classes(&dir);
            let has_folders = names.iter().any(|name| counts.contains_key(name.as_str()));
            let class = |name: String| ClassSummary {
                images: has_folders.then(|| counts.get(name.as_str()).copied().unwrap_or(0)),
                name,
            };
            Ok(DatasetSummary {
                files: files.len(),
                bytes: files.iter().map(|file| file.size).sum(),
                images: images.len(),
                classes: names.into_iter().map(class).collect(),
            })
        });
        summary.await
    }
}

fn is_image(path: &str) -> bool {
    path.rsplit_once('.').is_some_and(|(_, extension)| IMAGE_EXTENSIONS.contains(&extension.to_lowercase().as_str()))
}

/// From `images*/CLASS/…`.
fn class_of(path: &str) -> Option<&str> {
    let (_, below) = path.strip_prefix("images")?.split_once('/')?;
    Some(below.split_once('/')?.0)
}

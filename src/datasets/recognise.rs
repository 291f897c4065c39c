//! Choosing among the readings of a dataset.

use std::collections::BTreeMap;

use super::{
    class_folders, coco,
    found::Found,
    index::Task,
    kitti, masks, paths,
    summary::{Gravity, UNREAD_KIND, counted, quoted},
    table,
    tree::Tree,
    voc, yolo,
};
use crate::domain::problem::OTHER_TYPE;

/// A reading gives way to a later one that labels so many times more images: a stray file is no layout.
const OUTWEIGHED: usize = 20;
const UNREAD_IMAGES: [&str; 6] = ["avif", "dcm", "heic", "heif", "jp2", "jxl"];

/// What a dataset is said to be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Declared {
    pub task: Option<Task>,
    /// It has one of TAO's formats, where class folders come first and `classes.txt` may name empty classes.
    pub is_tao: bool,
}

pub fn choose<'a>(tree: &Tree<'a>, declared: Declared) -> Found<'a> {
    let mut found = pick(readings(tree, declared), declared).unwrap_or_else(|| {
        let other = declared.task.and_then(|_| pick(readings(tree, Declared::default()), Declared::default()));
        let refusal = match (declared.task, other) {
            (Some(wanted), Some(Found { task: Some(task), layout, .. })) if task != wanted => format!(
                "no labels for {}: those found are for {}, in the layout {layout}; {OTHER_TYPE}",
                wanted.name(),
                task.name()
            ),
            (_, Some(Found { refusal: Some(refusal), .. })) => refusal,
            _ => no_labels(tree),
        };
        Found { refusal: Some(refusal), ..Found::default() }
    });
    for file in tree.with_extension(&UNREAD_IMAGES) {
        found.note(Gravity::Flaw, &file.path, format!("{UNREAD_KIND}; convert it to JPEG or PNG"));
    }
    found
}

/// In the order of preference.
fn readings<'a>(tree: &Tree<'a>, Declared { task, is_tao }: Declared) -> Vec<Found<'a>> {
    let is_open = |to: Task| task.is_none_or(|task| task == to);
    let (has_boxes, has_pixels, has_classes) =
        (is_open(Task::Detection), is_open(Task::Segmentation), is_open(Task::Classification));
    let masks = (has_pixels || (has_classes && !is_tao)).then(|| masks::read(tree)).flatten();
    // A set may have class folders and masks as well.
    let no_examples = masks.as_ref().filter(|it| it.is_usable() && !it.is_doubtful).map_or(&[][..], |it| &it.masks);
    let folders = has_classes.then(|| class_folders::read(tree, is_tao, no_examples));
    let found = [
        has_pixels.then_some(masks),
        (has_pixels || has_boxes).then(|| coco::read(tree, task)),
        has_boxes.then(|| voc::read(tree)),
        has_boxes.then(|| kitti::read(tree)),
        has_boxes.then(|| yolo::read(tree)),
        has_classes.then(|| table::read(tree)),
        folders,
    ];
    let found = found.into_iter().flatten().flatten();
    found.filter(|found| found.task.is_none_or(is_open) || found.refusal.is_some()).collect()
}

fn pick(mut readings: Vec<Found>, declared: Declared) -> Option<Found> {
    let folders = readings.pop_if(|last| last.layout == "class_folders");
    let folder_images = folders.as_ref().filter(|it| it.classes.names.len() > 1).map_or(0, Found::weight);
    let most = readings.iter().filter(|it| it.is_usable()).map(Found::weight).fold(folder_images, usize::max);
    let counts = |it: &Found| it.weight() * OUTWEIGHED >= most && !(declared.is_tao && folder_images > 0);
    let best = (readings.iter().position(|it| counts(it) && it.is_usable()))
        .or_else(|| readings.iter().position(|it| counts(it) && !(it.is_doubtful && folder_images > 0)));
    let mut found = match best {
        Some(at) => {
            readings.extend(folders.filter(|_| folder_images > 0));
            readings.remove(at)
        }
        None => folders?,
    };
    for other in readings {
        let problem = match (other.task, &other.refusal) {
            (Some(task), None) if other.is_usable() && found.task == Some(task) => {
                format!("it also has labels in the layout {}, which are not used", other.layout)
            }
            (Some(task), None) if other.is_usable() => {
                format!(
                    "it also has labels in the layout {}; to use those, give the type {}",
                    other.layout,
                    task.name()
                )
            }
            (_, Some(refusal)) if best.is_none() => {
                format!("its class folders are read, and not its other labels: {refusal}")
            }
            _ => continue,
        };
        found.note(Gravity::Choice, "", problem);
    }
    Some(found)
}

fn no_labels(tree: &Tree) -> String {
    let mut kinds = BTreeMap::<String, usize>::new();
    for file in &tree.others {
        let extension = paths::name(&file.path).rsplit_once('.').map(|(_, it)| it).filter(|it| it.len() <= 8);
        *kinds
            .entry(extension.map_or("other file".to_owned(), |it| format!(".{} file", it.to_lowercase())))
            .or_default() += 1;
    }
    let readable = tree.pictures().iter().flatten().count();
    if readable < tree.images.len() {
        kinds.insert("unreadable image".to_owned(), tree.images.len() - readable);
    }
    let mut kinds: Vec<_> = kinds.into_iter().collect();
    kinds.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let kinds: Vec<_> = kinds.iter().take(4).map(|(kind, count)| counted(*count, kind)).collect();
    let others = if kinds.is_empty() { "nothing else".to_owned() } else { kinds.join(", ") };
    if readable == 0 {
        let found = if kinds.is_empty() { "no files" } else { &others };
        return format!(
            "no images and no labels: found {found}; upload JPEG, PNG, BMP, GIF, TIFF, WebP or PNM images, and unpack \
             any archive that holds them first"
        );
    }
    let images = counted(readable, "image");
    let fewest = tree.folders.iter().map(|folder| folder.label_parts).min();
    if let Some(folder) = tree.folders.iter().find(|folder| Some(folder.label_parts) > fewest) {
        return format!("no labels: found {images} and {others}. {} {}", quoted(folder.path), masks::UNPAIRED);
    }
    format!(
        "no labels: found {images} and {others}, which will do for inference. To train, put the images in a folder for \
         each class, or add labels as CSV, VOC, COCO, YOLO, KITTI or masks"
    )
}

//! What a job's datasets say about their classes. Blocking.

use std::{
    collections::{BTreeSet, HashSet, VecDeque},
    io::{BufReader, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use serde::Deserialize;

use super::layout;

/// Four times COCO's own training annotations.
const MAX_ANNOTATION_BYTES: u64 = 2 << 30;
/// Eight times the categories of LVIS. More would not fit in a spec.
const MAX_CATEGORIES: usize = 10_000;
const FILES_REMEMBERED: usize = 64;

/// A file's device, inode and size, and the time of its last change.
type Version = (u64, u64, u64, i64, i64);

/// Annotations take seconds to read, and a client asks for a schema before each job.
static REMEMBERED: Mutex<VecDeque<(Version, Vec<u32>)>> = Mutex::new(VecDeque::new());

/// Where classes are read from. Each takes time, so an action names those that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reading {
    Names,
    Folders,
    Actions,
    People,
    Categories,
}

/// What was not read, or cannot be, is empty.
#[derive(Clone, Debug, Default)]
pub struct Classes {
    /// As [`layout::classes`] gives them, each once.
    pub names: Vec<String>,
    /// The class folders of the training images.
    pub folders: BTreeSet<String>,
    /// The folders of `train/`, which hold videos.
    pub actions: BTreeSet<String>,
    /// The numbers that begin the names of the images in `sample_train/`.
    pub people: BTreeSet<u32>,
    /// The category ids of `annotations.json`.
    pub ids: BTreeSet<u32>,
    /// Those of `annotations_panoptic.json`.
    pub panoptic_ids: BTreeSet<u32>,
}

impl Classes {
    pub fn read(dirs: &[PathBuf], readings: &BTreeSet<Reading>) -> Self {
        let (mut classes, mut seen) = (Self::default(), HashSet::new());
        for (dir, reading) in dirs.iter().flat_map(|dir| readings.iter().map(move |reading| (dir, reading))) {
            match reading {
                Reading::Names => {
                    classes.names.extend(layout::classes(dir).into_iter().filter(|name| seen.insert(name.clone())));
                }
                Reading::Folders => classes.folders.extend(layout::class_folders(dir)),
                Reading::Actions => classes.actions.extend(layout::folders_in(&dir.join("train"))),
                Reading::People => {
                    let person = |(name, _): (String, bool)| name.split_once("_c")?.0.parse::<u32>().ok();
                    classes.people.extend(layout::names_in(&dir.join("sample_train")).filter_map(person));
                }
                Reading::Categories => {
                    classes.ids.extend(category_ids(dir, "annotations.json").unwrap_or_default());
                    classes.panoptic_ids.extend(category_ids(dir, "annotations_panoptic.json").unwrap_or_default());
                }
            }
        }
        classes
    }

    /// Of data that is still arriving. A count that may yet grow says nothing.
    pub fn so_far(self) -> Self {
        Self { names: self.names, ..Self::default() }
    }
}

#[derive(Deserialize)]
struct Annotations {
    categories: Vec<Category>,
}

#[derive(Deserialize)]
struct Category {
    id: u32,
}

fn category_ids(dir: &Path, name: &str) -> Option<Vec<u32>> {
    let file = layout::open(dir, name).ok()?.into_std();
    let about = file.metadata().ok()?;
    let version = (about.dev(), about.ino(), about.size(), about.ctime(), about.ctime_nsec());
    let remembered = || REMEMBERED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, ids)) = remembered().iter().find(|(known, _)| *known == version) {
        return Some(ids.clone());
    }
    let read: Option<Annotations> = serde_json::from_reader(BufReader::new(file.take(MAX_ANNOTATION_BYTES))).ok();
    let categories = read.map(|read| read.categories).filter(|categories| categories.len() <= MAX_CATEGORIES);
    let ids: Vec<_> = categories.into_iter().flatten().map(|category| category.id).collect();
    let mut remembered = remembered();
    remembered.push_front((version, ids.clone()));
    remembered.truncate(FILES_REMEMBERED);
    Some(ids)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn read(dir: &Path, reading: Reading) -> Classes {
        Classes::read(&[dir.to_owned()], &[reading].into())
    }

    #[test]
    fn categories_are_read_again_when_their_file_changes() {
        let dir = tempfile::tempdir().unwrap();
        for (text, ids) in [
            (r#"{"images": [{"id": 99}], "categories": [{"id": 7, "name": "b"}, {"id": 0}]}"#, vec![0, 7]),
            (r#"{"categories": [{"id": 1}]}"#, vec![1]),
            (r#"{"categories": [{"id": 1}"#, vec![]),
        ] {
            fs::write(dir.path().join("annotations.json"), text).unwrap();
            assert_eq!(Vec::from_iter(read(dir.path(), Reading::Categories).ids), ids);
        }
    }

    #[test]
    fn people_are_counted_once_and_without_market_1501s_junk() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("sample_train")).unwrap();
        for name in ["0002_c1s1_01.jpg", "0002_c2s1_01.jpg", "0007_c1s1_01.jpg", "-1_c1s1_01.jpg", "Thumbs.db"] {
            fs::write(dir.path().join("sample_train").join(name), "").unwrap();
        }
        assert_eq!(read(dir.path(), Reading::People).people, [2, 7].into());
    }
}

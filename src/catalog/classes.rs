//! What a job's datasets say about their classes. Blocking.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
};

use super::{coco, layout};
use crate::datasets::export::{self, Form, Scheme};

/// Where classes are read from. Each takes time, so an action names those that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reading {
    Names,
    Folders,
    Actions,
    People,
    Categories,
    /// Only a dataset in format `auto` says.
    Index,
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
    /// Those of masks that the server writes, by their number there.
    pub in_masks: Vec<String>,
    /// What is wrong with one of those files.
    pub fault: Option<String>,
}

impl Classes {
    pub fn read(dirs: &[PathBuf], readings: &BTreeSet<Reading>) -> Self {
        let (mut classes, mut seen) = (Self::default(), HashSet::new());
        for (dir, reading) in dirs.iter().flat_map(|dir| readings.iter().map(move |reading| (dir, reading))) {
            match reading {
                Reading::Names => {
                    classes.names.extend(layout::classes(dir).into_iter().filter(|name| seen.insert(name.clone())));
                }
                Reading::Index => {}
                Reading::Folders => classes.folders.extend(layout::class_folders(dir)),
                Reading::Actions => classes.actions.extend(layout::folders_in(&dir.join("train"))),
                Reading::People => {
                    let person = |(name, _): (String, bool)| name.split_once("_c")?.0.parse::<u32>().ok();
                    classes.people.extend(layout::names_in(&dir.join("sample_train")).filter_map(person));
                }
                Reading::Categories => {
                    let mut ids_in = |name| {
                        coco::category_ids(dir, name).map_err(|why| classes.fault = Some(why)).unwrap_or_default()
                    };
                    classes.ids.extend(ids_in("annotations.json"));
                    classes.panoptic_ids.extend(ids_in("annotations_panoptic.json"));
                }
            }
        }
        classes
    }

    /// As a network finds them in the layout that the server writes for it. `names` are from the indexes.
    pub fn of_layout(scheme: Scheme, names: &[String]) -> Self {
        let names: Vec<_> = export::Classes::new(scheme.form, names).written().map(str::to_owned).collect();
        let mut classes = Self::default();
        match scheme.form {
            Form::Folders => classes.folders.extend(names.iter().cloned()),
            Form::Coco => classes.ids.extend((u32::from(scheme.first_id)..).take(names.len())),
            Form::Masks => classes.in_masks.clone_from(&names),
            Form::Kitti => {}
        }
        Self { names, ..classes }
    }

    /// Of data that is still arriving. A count that may yet grow says nothing.
    pub fn so_far(self) -> Self {
        Self { names: self.names, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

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

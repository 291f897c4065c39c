//! What a dataset must hold, and what can be learnt from its files. Blocking.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Read},
    path::Path,
    sync::LazyLock,
};

use cap_std::fs::{Dir, File, OpenOptions, OpenOptionsExt};
use serde::Deserialize;

use super::{Role, tree};
use crate::{
    datasets::class_list::{self, FILE as CLASSES_FILE, comparable},
    sys::text,
};

/// Several times ImageNet's 21,000 classes, with their descriptions.
const MAX_CLASS_LIST_BYTES: usize = 4 << 20;
/// Where class folders may lie, those of the training first.
const SPLITS: [&str; 4] = ["images_train", "images", "images_val", "images_test"];
/// Enough to meet every class of a usual dataset without holding up a request.
const LABEL_FILES_READ: usize = 10_000;
const LABEL_BYTES_READ: usize = 64 << 20;
const LARGEST_LABEL_FILE: usize = 1 << 20;
const MAX_LABEL_CLASSES: usize = 10_000;
const NAMES_SHOWN: usize = 12;

static RULES: LazyLock<BTreeMap<String, Vec<Rule>>> = LazyLock::new(|| {
    tree::parse(tree::built_in("layouts").unwrap_or_default()).expect("the built-in layouts are valid, as a test shows")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    formats: Option<Vec<String>>,
    roles: Option<Vec<Role>>,
    has: Vec<String>,
}

/// What the dataset must hold; ` | ` parts alternatives. [`Role::Own`] gives what every role has in common.
pub fn expected(dataset_type: &str, format: &str, role: Role) -> Vec<&'static str> {
    let applies = |rule: &&Rule| {
        rule.formats.as_ref().is_none_or(|formats| formats.iter().any(|known| known == format))
            && rule.roles.as_ref().is_none_or(|roles| roles.contains(&role))
    };
    RULES
        .get(dataset_type)
        .into_iter()
        .flatten()
        .filter(applies)
        .flat_map(|rule| &rule.has)
        .map(String::as_str)
        .collect()
}

/// The names that may stand at the top of such a dataset, and so are not a wrapping folder.
pub fn expected_names(dataset_type: &str) -> Vec<String> {
    let paths =
        RULES.get(dataset_type).into_iter().flatten().flat_map(|rule| &rule.has).flat_map(|has| has.split(" | "));
    let names: BTreeSet<_> = paths.filter_map(|path| path.split('/').next()).collect();
    names.into_iter().map(str::to_owned).collect()
}

/// The folders that hold one for each class, and never loose images.
pub fn class_parents(dataset_type: &str, format: &str) -> Vec<String> {
    let wanted = [Role::Train, Role::Eval].into_iter().flat_map(|role| expected(dataset_type, format, role));
    wanted.filter_map(|paths| paths.split(" | ").next()?.strip_suffix("/*/")).map(str::to_owned).collect()
}

pub fn check(dataset_type: &str, format: &str, role: Role, dir: &Path) -> Result<(), String> {
    if matches!(format, "raw" | "coco_raw") && matches!(role, Role::Train | Role::Eval) {
        return Err(format!("a dataset of format `{format}` has no labels, so it cannot be in `{role}`"));
    }
    for wanted in expected(dataset_type, format, role) {
        if holds(dir, wanted) {
            continue;
        }
        let paths = wanted.split(" | ").map(|path| format!("`{}`", path.replace('*', "<class>")));
        let mut found = describe(dir);
        // If the right folder is there, what is wrong is inside it.
        if let Some(top) =
            wanted.split(" | ").filter_map(|path| path.split('/').next()).find(|top| dir.join(top).is_dir())
        {
            found += &format!(", and in `{top}/` {}", describe(&dir.join(top)));
        }
        let paths = paths.collect::<Vec<_>>().join(" or ");
        return Err(format!(
            "expected {paths} at the top of this {dataset_type} dataset in format `{format}`; found {found}"
        ));
    }
    if dataset_type == "image_classification" && role == Role::Train && format != "custom" {
        let folders = all_class_folders(dir);
        check_spellings(&folders)?;
        check_class_list(dir, &folders)?;
    }
    Ok(())
}

/// `wanted` is one of [`expected`].
pub fn holds(dir: &Path, wanted: &str) -> bool {
    wanted.split(" | ").any(|path| exists(dir, path))
}

/// The names at the top of a dataset, and after them one sample, for the trainers that take a single image or the
/// videos of a single class.
pub fn entries(dir: &Path) -> Vec<String> {
    let mut entries: Vec<_> = list(dir, usize::MAX).into_iter().map(|(name, _)| name).collect();
    let image = ["images_test", "images"].into_iter().find_map(|folder| {
        let (name, _) = list(&dir.join(folder), NAMES_SHOWN).into_iter().find(|(_, is_dir)| !is_dir)?;
        Some(format!("{folder}/{name}"))
    });
    entries.extend(image.or_else(|| Some(format!("test/{}", folders_in(&dir.join("test")).pop()?))));
    entries
}

/// The dataset's classes: those it lists, or else its class folders, or else those in its KITTI labels.
pub fn classes(dir: &Path) -> Vec<String> {
    if let Ok(listed) = listed_classes(dir) {
        return listed;
    }
    let folders = class_folders(dir);
    if !folders.is_empty() {
        return folders;
    }
    let (mut classes, mut bytes_read) = (BTreeSet::new(), 0);
    for (name, _) in list(&dir.join("labels"), LABEL_FILES_READ) {
        let bytes = read(dir, &format!("labels/{name}"), LARGEST_LABEL_FILE).unwrap_or_default();
        let labels = text::decode(&bytes).ok().filter(|_| bytes.len() <= LARGEST_LABEL_FILE).unwrap_or_default();
        // NVIDIA's converter writes class names in lower case.
        classes.extend(labels.lines().filter_map(|line| line.split_whitespace().next()).map(str::to_lowercase));
        bytes_read += bytes.len();
        if bytes_read > LABEL_BYTES_READ || classes.len() > MAX_LABEL_CLASSES {
            break;
        }
    }
    classes.into_iter().collect()
}

/// What a trainer is to read in place of `classes.txt`, unless that is clean as it is. Trainers take every line for a
/// class, and look for a folder of the very same bytes.
pub fn clean_class_list(dir: &Path) -> Option<String> {
    let uploaded = class_list_bytes(dir).ok()?;
    let clean_for = |folders: &[String]| {
        let clean = class_list::parse(&uploaded, folders).ok()?.classes.join("\n");
        (uploaded.strip_suffix(b"\n").unwrap_or(&uploaded) != clean.as_bytes()).then(|| clean + "\n")
    };
    // Folders change nothing in a clean list whose names have only one spelling, and listing them is slow.
    if uploaded.is_ascii() && !uploaded.contains(&b' ') {
        clean_for(&[])?;
    }
    clean_for(&all_class_folders(dir))
}

/// Each spelling would be a class of its own to a trainer.
fn check_spellings(folders: &[String]) -> Result<(), String> {
    let mut spellings = BTreeMap::new();
    for folder in folders {
        if spellings.insert(comparable(folder), folder).is_some_and(|other| other != folder) {
            return Err(format!(
                "two class folders are named `{folder}`, with an accent or a space written in two ways (one is `{}`); \
                 give them one spelling",
                folder.escape_default()
            ));
        }
    }
    Ok(())
}

/// A class that is listed but has no images is harmless. Images of a class that is not listed would have no label.
fn check_class_list(dir: &Path, folders: &[String]) -> Result<(), String> {
    if !dir.join(CLASSES_FILE).exists() {
        return Ok(());
    }
    let list = class_list_bytes(dir).and_then(|bytes| class_list::parse(&bytes, folders));
    let list = list.map_err(|error| format!("`{CLASSES_FILE}` cannot be read: {error}"))?;
    let known: BTreeSet<_> = list.classes.iter().collect();
    if let Some(folder) = class_folders(dir).into_iter().find(|folder| !known.contains(folder)) {
        return Err(format!(
            "expected `{CLASSES_FILE}` to name each class folder on a line of its own{}, but `{folder}` is missing; found {}",
            if folder.is_ascii() { "" } else { ", in UTF-8" },
            shown(list.classes)
        ));
    }
    match list.classes.first().filter(|_| list.may_start_with_title) {
        Some(first) => Err(format!(
            "`{CLASSES_FILE}` starts with {}, which names no class folder. If it is a title, put `#` before it, or it \
             would shift every class's number. If it is a class with no images, put the line `classes:` above it",
            shown(vec![first.clone()])
        )),
        None => Ok(()),
    }
}

fn listed_classes(dir: &Path) -> Result<Vec<String>, String> {
    Ok(class_list::parse(&class_list_bytes(dir)?, &all_class_folders(dir))?.classes)
}

fn class_list_bytes(dir: &Path) -> Result<Vec<u8>, String> {
    let bytes = read(dir, CLASSES_FILE, MAX_CLASS_LIST_BYTES)?;
    if bytes.len() > MAX_CLASS_LIST_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_CLASS_LIST_BYTES >> 20));
    }
    Ok(bytes)
}

fn all_class_folders(dir: &Path) -> Vec<String> {
    SPLITS.iter().flat_map(|split| folders_in(&dir.join(split))).collect()
}

pub(super) fn class_folders(dir: &Path) -> Vec<String> {
    folders_in(&dir.join(if dir.join("images_train").is_dir() { "images_train" } else { "images" }))
}

/// Sorted. The folder may hold millions of images as well.
pub(super) fn folders_in(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        names_in(dir).filter(|(name, is_dir)| *is_dir && !name.starts_with('.')).map(|(name, _)| name).collect();
    names.sort();
    names
}

/// A folder that is used in place can change at any time, so no link is followed out of it and no pipe waited on.
pub(super) fn open(dir: &Path, name: &str) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(rustix::fs::OFlags::NONBLOCK.bits().cast_signed());
    Dir::open_ambient_dir(dir, cap_std::ambient_authority())?.open_with(name, &options)
}

/// Up to one byte more than `most`.
fn read(dir: &Path, name: &str, most: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    open(dir, name)
        .and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    Ok(bytes)
}

fn exists(dir: &Path, path: &str) -> bool {
    match path.strip_suffix("*/") {
        Some(parent) => {
            fs::read_dir(dir.join(parent)).into_iter().flatten().flatten().any(|entry| entry.path().is_dir())
        }
        None if path.ends_with('/') => dir.join(path).is_dir(),
        None => dir.join(path).is_file(),
    }
}

/// Names, and whether each is a folder. A folder that cannot be read is empty.
pub(super) fn names_in(dir: &Path) -> impl Iterator<Item = (String, bool)> + use<> {
    let is_dir = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(move |entry| (entry.file_name().to_string_lossy().into_owned(), is_dir(&entry)))
}

/// Some of [`names_in`], sorted.
fn list(dir: &Path, most: usize) -> Vec<(String, bool)> {
    let mut names: Vec<_> = names_in(dir).take(most).collect();
    names.sort();
    names
}

fn describe(dir: &Path) -> String {
    shown(list(dir, NAMES_SHOWN + 1).into_iter().map(|(name, is_dir)| if is_dir { name + "/" } else { name }).collect())
}

fn shown(names: Vec<String>) -> String {
    if names.is_empty() {
        return "nothing".to_owned();
    }
    let quoted: Vec<_> = names.iter().take(NAMES_SHOWN).map(|name| format!("`{name}`")).collect();
    quoted.join(", ") + if names.len() > NAMES_SHOWN { " and more" } else { "" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dataset(files: &[(&str, &str)]) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
            fs::write(dir.path().join(name), contents).unwrap();
        }
        dir
    }

    fn check_training(files: &[(&str, &str)]) -> Result<(), String> {
        check("image_classification", "classification_pyt", Role::Train, dataset(files).path())
    }

    #[test]
    fn a_wrong_layout_says_what_was_expected_and_found() {
        let error = check_training(&[("train/cat/1.png", ""), ("classes.txt", "cat")]).unwrap_err();
        assert!(
            error.contains("expected `images_train/<class>/`") && error.contains("found `classes.txt`, `train/`"),
            "{error}"
        );
        let error = check_training(&[("images_train/1.png", ""), ("classes.txt", "cat")]).unwrap_err();
        assert!(error.ends_with("and in `images_train/` `1.png`"), "{error}");
        assert!(check_training(&[("images_train/cat/1.png", "")]).unwrap_err().contains("expected `classes.txt`"));
        assert!(check_training(&[]).unwrap_err().ends_with("found nothing"));
    }

    #[test]
    fn a_class_list_is_read_as_people_write_it() {
        let files = [
            ("images_train/cat/1.png", ""),
            ("images_train/é b/1.png", ""),
            ("classes.txt", "\u{feff}é b\r\n\r\ncat \r\n"),
        ];
        assert_eq!(check_training(&files), Ok(()));
        assert_eq!(classes(dataset(&files).path()), ["é b", "cat"]);
        let error = check_training(&[("images_train/dog/1.png", ""), ("classes.txt", "cat")]).unwrap_err();
        assert!(error.contains("`dog` is missing"), "{error}");
        let (typed, of_a_mac) = ("images_train/\u{e9}/1.png", "images_train/e\u{301}/1.png");
        assert_eq!(check_training(&[(of_a_mac, ""), ("classes.txt", "\u{e9}")]), Ok(()));
        let error = check_training(&[(of_a_mac, ""), (typed, ""), ("classes.txt", "\u{e9}")]).unwrap_err();
        assert!(error.starts_with("two class folders"), "{error}");
    }

    #[test]
    fn only_a_class_list_that_is_not_clean_gets_a_copy() {
        let copy = |list| clean_class_list(dataset(&[("images_val/e\u{301}/1.png", ""), ("classes.txt", list)]).path());
        assert_eq!([copy("b\na\n"), copy("b\na")], [None, None]);
        assert_eq!(copy("b\n\u{e9}\n").unwrap(), "b\ne\u{301}\n");
    }

    #[test]
    fn a_first_line_that_may_be_a_title_is_asked_about() {
        let check = |list| check_training(&[("images_train/cat/1.png", ""), ("classes.txt", list)]);
        assert!(check("Tiere\ncat").unwrap_err().contains("starts with `Tiere`"));
        for list in ["classes:\nant\ncat", "background\ncat", "# Tiere\ncat\nzebra"] {
            assert_eq!(check(list), Ok(()), "{list}");
        }
    }

    #[test]
    fn a_multitask_evaluation_set_needs_no_class_folders() {
        let check = |files| check("image_classification", "default", Role::Eval, dataset(files).path());
        assert_eq!(check(&[("images_val/1.png", ""), ("val.csv", "fname,season")]), Ok(()));
        assert!(check(&[("images_val/1.png", "")]).unwrap_err().contains("expected `images_val/<class>/`"));
    }

    #[test]
    fn kitti_classes_come_from_the_labels() {
        let dir = dataset(&[
            ("images/1.png", ""),
            ("labels/1.txt", "Car 0 0\n\nPedestrian 0 0\n"),
            ("labels/2.txt", "car 1"),
        ]);
        assert_eq!(classes(dir.path()), ["car", "pedestrian"]);
        assert_eq!(check("object_detection", "kitti", Role::Train, dir.path()), Ok(()));
        assert_eq!(entries(dir.path()), ["images", "labels", "images/1.png"]);
        assert!(check("object_detection", "raw", Role::Eval, dir.path()).unwrap_err().contains("has no labels"));
    }
}

//! What the names of files and folders say.

use super::{class_list::comparable, index::Split};

const IMAGE_EXTENSIONS: [&str; 14] =
    ["bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "pbm", "pgm", "png", "pnm", "ppm", "tif", "tiff", "webp"];
const IMAGE_WORDS: [&str; 6] = ["images", "image", "imgs", "img", "jpegimages", "pngimages"];
const MASK_WORDS: [&str; 12] = [
    "ann",
    "anns",
    "annot",
    "groundtruth",
    "gt",
    "seg",
    "segs",
    "segmentation",
    "segmentations",
    "trimap",
    "trimaps",
    "truth",
];
const MASK_ENDINGS: [&str; 6] = ["mask", "masks", "label", "labels", "annotation", "annotations"];
/// They say nothing of what a folder is for.
const FILLERS: [&str; 14] =
    ["class", "data", "dataset", "dir", "ground", "jpeg", "jpg", "obj", "png", "set", "split", "txt", "xml", "xmls"];

/// Empty at the top.
pub fn folder(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

pub fn name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

pub fn stem(path: &str) -> &str {
    name(path).rsplit_once('.').map_or(name(path), |(stem, _)| stem)
}

pub fn has_extension(path: &str, extensions: &[&str]) -> bool {
    path.rsplit_once('.').is_some_and(|(_, own)| extensions.iter().any(|wanted| own.eq_ignore_ascii_case(wanted)))
}

pub fn is_image(path: &str) -> bool {
    has_extension(path, &IMAGE_EXTENSIONS)
}

/// The folder itself, and then each one above it, up to the top.
pub fn upwards(start: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(start), |path| (!path.is_empty()).then(|| folder(path)))
}

pub fn is_within(path: &str, folder: &str) -> bool {
    folder.is_empty() || path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// How many parts two paths share at their start.
pub fn shared_start(a: &str, b: &str) -> usize {
    a.split('/').zip(b.split('/')).take_while(|(a, b)| a == b && !a.is_empty()).count()
}

/// How many they share at their end, in any letter case.
pub fn shared_end(a: &str, b: &str) -> usize {
    a.rsplit('/').zip(b.rsplit('/')).take_while(|(a, b)| !a.is_empty() && (a == b || folded(a) == folded(b))).count()
}

/// As Windows and macOS compare names.
pub fn folded(name: &str) -> String {
    if name.is_ascii() { name.to_ascii_lowercase() } else { comparable(name).to_lowercase() }
}

/// In lower case: `PedMasks_2` is `ped` and `masks`.
pub fn words(name: &str) -> Vec<String> {
    let (mut words, mut last) = (Vec::<String>::new(), ' ');
    for letter in name.chars() {
        if letter.is_alphabetic() {
            match words.last_mut().filter(|_| last.is_alphabetic() && !(last.is_lowercase() && letter.is_uppercase())) {
                Some(word) => word.extend(letter.to_lowercase()),
                None => words.push(letter.to_lowercase().collect()),
            }
        }
        last = letter;
    }
    words.into_iter().flat_map(unglued).collect()
}

/// `trainannot` and `testset` are two words each.
fn unglued(word: String) -> Vec<String> {
    let parts = |at| word.split_at_checked(at).filter(|(first, rest)| split_word(first).is_some() && is_role(rest));
    (3..=10).find_map(parts).map_or_else(|| vec![word.clone()], |(first, rest)| vec![first.to_owned(), rest.to_owned()])
}

pub fn split_word(word: &str) -> Option<Split> {
    match &*word.to_ascii_lowercase() {
        "train" | "training" => Some(Split::Train),
        "val" | "valid" | "validation" => Some(Split::Val),
        "test" | "testing" => Some(Split::Test),
        _ => None,
    }
}

/// The one split that a name mentions, as `instances_val2017` does, and its other words.
pub fn split_mentioned(name: &str) -> Option<(Split, Vec<String>)> {
    let (splits, others): (Vec<_>, Vec<_>) = words(name).into_iter().partition(|word| split_word(word).is_some());
    if let [only] = &splits[..] { Some((split_word(only)?, others)) } else { None }
}

/// Of a folder such as `Valid`, `train2017` or `images_test`, but not `test tubes`.
pub fn split_named(name: &str) -> Option<Split> {
    split_mentioned(name).filter(|(_, others)| others.iter().all(|word| is_role(word))).map(|(split, _)| split)
}

fn is_mask_word(word: &str) -> bool {
    MASK_WORDS.contains(&word)
        || MASK_ENDINGS.iter().any(|end| word.ends_with(end))
        || word.starts_with("segmentationclass")
}

fn is_role(word: &str) -> bool {
    IMAGE_WORDS.contains(&word) || FILLERS.contains(&word) || is_mask_word(word)
}

/// As `images`, `image_2` and `JPEGImages` do, but not `cat images`.
pub fn names_images(name: &str) -> bool {
    let words = words(name);
    let is_plain = |word: &String| IMAGE_WORDS.contains(&&**word) || FILLERS.contains(&&**word);
    words.iter().any(|word| IMAGE_WORDS.contains(&&**word)) && words.iter().all(is_plain)
}

pub fn names_labels(name: &str) -> bool {
    words(name).iter().any(|word| is_mask_word(word))
}

/// As `annotations` and `gtFine` do. `mask` and `label` may be classes of photographs.
pub fn names_only_labels(name: &str) -> bool {
    words(name).first().is_some_and(|word| is_mask_word(word) && !["ann", "label", "mask", "truth"].contains(&&**word))
}

/// What a folder of images and that of their labels have in common: `train/images` and `labels/train` give `train/`.
pub fn place(folder: &str) -> String {
    let mut place = String::new();
    for part in folder.split('/').filter(|part| !part.is_empty()) {
        let (roles, others): (Vec<_>, Vec<_>) = words(part).into_iter().partition(|word| is_role(word));
        let digits: String = part.chars().filter(char::is_ascii_digit).collect();
        let rest = match split_named(part) {
            Some(split) => split.name().to_owned() + &digits,
            None if roles.is_empty() => part.to_owned(),
            None => others.concat() + &digits,
        };
        if !rest.is_empty() {
            place = place + &rest + "/";
        }
    }
    place
}

/// Whether a folder's name is part of a layout, so that the files would mean something else without it.
pub fn is_layout_folder(name: &str) -> bool {
    let words = words(name);
    let says_something = words.iter().any(|word| !FILLERS.contains(&&**word));
    split_named(name).is_some()
        || (says_something && words.iter().all(|word| is_role(word)))
        || ["imagesets", "segmentationobject", "calib"].contains(&&*name.to_ascii_lowercase())
}

/// Hidden files, caches, READMEs, LabelMe's previews and VOC's numbered instances.
pub fn is_skipped(path: &str) -> bool {
    let is_skipped_folder = |name: &str| {
        let name = name.to_ascii_lowercase();
        name.starts_with('.')
            || ["__macosx", "__pycache__", "@eadir"].contains(&&*name)
            || name.ends_with("visualization")
            || name.starts_with("segmentationobject")
    };
    let is_readme = || name(path).to_ascii_lowercase().starts_with("readme") && !is_image(path);
    name(path).starts_with('.') || is_readme() || folder(path).split('/').any(is_skipped_folder)
}

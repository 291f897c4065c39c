//! What YOLO and KITTI share: a `.txt` for each image, with a line for each object.

use std::collections::BTreeMap;

use super::{
    fields,
    found::Found,
    pairing::ByStem,
    parallel, paths,
    summary::Gravity,
    tree::{Entry, MAX_SMALL_FILE, Tree},
};

/// Of each folder, to tell what its files are.
const FILES_SAMPLED: usize = 24;
const NO_LABELS: [&str; 5] = ["classes", "class_names", "predefined_classes", "labelmap", "trainval"];

pub struct TextLabel<'a> {
    pub file: &'a Entry,
    images: Vec<usize>,
}

/// The label files of the folders whose files have such lines. With `claims_empty`, folders of empty files are enough.
pub fn find<'a>(tree: &Tree<'a>, is_line: fn(&[&str]) -> bool, claims_empty: bool) -> Vec<TextLabel<'a>> {
    let has_lines = |file: &Entry| {
        fields::lines(&tree.glimpse(file, 1 << 16)).take(8).any(|(_, line)| is_line(&fields::split(line)))
    };
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    for file in tree.with_extension(&["txt"]) {
        let (folder, stem) = (paths::folder(&file.path), paths::stem(&file.path));
        let is_other = NO_LABELS.contains(&&*stem.to_ascii_lowercase()) || paths::split_word(stem).is_some();
        if paths::name(folder) != "calib" && (!is_other || (!tree.with_stem(stem).is_empty() && has_lines(file))) {
            folders.entry(folder).or_default().push(file);
        }
    }
    let has_namesake = |file: &Entry| {
        let stem = paths::stem(&file.path);
        !tree.with_stem(stem).is_empty() || (paths::is_image(stem) && !tree.with_stem(paths::stem(stem)).is_empty())
    };
    let (mut sure, mut empty, mut named) = (Vec::new(), Vec::new(), Vec::new());
    for (folder, files) in folders {
        let is_paired = files.iter().any(|file| has_namesake(file));
        // An "empty" file may hold a byte-order mark and a line end.
        let telling: Vec<_> = files.iter().filter(|file| file.size > 6 && (!is_paired || has_namesake(file))).collect();
        let sample: Vec<_> = telling.iter().step_by(telling.len().div_ceil(FILES_SAMPLED).max(1)).collect();
        let fitting = sample.iter().filter(|file| has_lines(file)).count();
        if fitting > 0 && fitting * 4 >= sample.len() {
            sure.extend(files);
        } else if is_paired && sample.is_empty() {
            empty.extend(files);
        } else if is_paired
            && folder.split('/').any(|part| ["labels", "label_2"].contains(&&*part.to_ascii_lowercase()))
        {
            named.extend(files);
        }
    }
    if !sure.is_empty() {
        sure.append(&mut named);
    }
    if !sure.is_empty() || claims_empty {
        sure.append(&mut empty);
    }
    sure.retain(|file| has_namesake(file) || file.size == 0 || has_lines(file));
    // A model's predictions may lie beside the labels, and the first for an image counts.
    sure.sort_by_cached_key(|file| {
        (!paths::folder(&file.path).split('/').any(paths::names_labels), file.path.matches('/').count())
    });
    let by_stem = ByStem::new(tree, sure.iter().map(|file| &*file.path));
    parallel::map(&sure, |file| TextLabel { file, images: by_stem.find(&file.path) })
}

/// Each image with its label file and its objects. The rest is reported.
pub fn read<'a, T: Clone + Send>(
    tree: &Tree<'a>,
    labels: &[TextLabel<'a>],
    found: &mut Found<'a>,
    parse_line: impl Fn(&str, &[&str]) -> Result<T, String> + Sync,
) -> Vec<(usize, &'a str, Vec<T>)> {
    let parsed = parallel::map(labels, |label| {
        parse(&tree.text(label.file, MAX_SMALL_FILE)?, |fields| parse_line(&label.file.path, fields))
    });
    let mut read = Vec::new();
    for (TextLabel { file, images }, parsed) in labels.iter().zip(parsed) {
        let file = &*file.path;
        // `a.txt` labels both `a.jpg` and `a.png` of one folder.
        let are_together = images.iter().all(|image| tree.folder_of(*image).path == tree.folder_of(images[0]).path);
        if images.is_empty() || !are_together {
            found.only(tree, file, paths::stem(file), images);
            continue;
        }
        match parsed {
            Ok((objects, titles)) => {
                if titles > 0 {
                    found.note(Gravity::Flaw, file, "the text above its first label is skipped");
                }
                read.extend(images.iter().map(|image| (*image, file, objects.clone())));
            }
            Err(why) => found.leave_out(file, images, &why),
        }
    }
    read
}

/// The objects, and how many lines of titles stand above them. One bad line spoils the file, since an image with only
/// some of its objects would teach that the others are background.
fn parse<T>(text: &str, parse_line: impl Fn(&[&str]) -> Result<T, String>) -> Result<(Vec<T>, usize), String> {
    let lines: Vec<_> = fields::lines(text).map(|(number, line)| (number, fields::split(line))).collect();
    let has_numbers = |fields: &[&str]| fields.iter().filter(|field| fields::number(field).is_some()).count() > 1;
    let titles = lines.iter().position(|(_, fields)| has_numbers(fields)).unwrap_or(0);
    let objects =
        lines[titles..].iter().map(|(number, fields)| parse_line(fields).map_err(|why| format!("line {number} {why}")));
    Ok((objects.collect::<Result<_, _>>()?, titles))
}

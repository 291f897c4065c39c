//! A CSV with a column of images, and either a column of labels or one of 0 and 1 for each class.

use std::collections::BTreeMap;

use csv::StringRecord;
use foldhash::HashSet;

use super::{
    fields::{self, SEPARATORS, cell, records},
    found::{Classes, Found, Frame, Label, Labelled},
    index::{Split, Task},
    pairing::ByName,
    paths,
    summary::{Gravity, listed, quoted},
    tree::{Entry, MAX_LIST_FILE, Tree},
};

const GLIMPSE_BYTES: u64 = 256 << 10;
const ROWS_SAMPLED: usize = 1000;
const FILE_WORDS: [&str; 8] = ["file", "filename", "filepath", "fname", "id", "image", "img", "path"];
const LABEL_WORDS: [&str; 8] = ["label", "labels", "class", "classes", "classname", "category", "target", "klass"];
const SPLIT_HEADS: [&str; 6] = ["split", "set", "subset", "dataset", "partition", "usage"];
pub const SEVERAL: &str = "several labels for one image are not supported";

pub fn read<'a>(tree: &Tree<'a>) -> Option<Found<'a>> {
    let mut files = tree.with_extension(&["csv", "tsv"]);
    files.retain(|file| !paths::words(paths::stem(&file.path)).contains(&"submission".to_owned()));
    files.sort_by_key(|file| tree.split_of_file(&file.path).map_or(3, |split| split as u8));
    let mut found = Found { is_doubtful: true, ..Found::new(Task::Classification, "csv") };
    let (mut rows, mut refusals) = (Vec::new(), Vec::new());
    for file in files {
        let Some(shape) = Shape::of(tree, file) else { continue };
        if let Err(why) = read_file(tree, file, &shape, &mut found, &mut rows) {
            found.unused += shape.rows_sampled;
            refusals.push((&*file.path, why));
        }
    }
    found.classes = Classes::sorted(rows.iter().map(|(_, name): &(Labelled, String)| name.as_str()));
    for (row, name) in rows {
        let label = Label::Class(found.classes.number(&name));
        found.labelled.push(Labelled { label, ..row });
    }
    for (file, why) in refusals {
        let has_boxes = why == Unread::Boxes;
        let why = match why {
            Unread::Boxes => {
                "its columns are boxes, for object detection, which are not read from a CSV; export COCO or VOC"
                    .to_owned()
            }
            Unread::Because(why) => why,
        };
        if found.labelled.is_empty() && found.refusal.is_none() {
            found.refusal = Some(format!("{}: {why}", quoted(file)));
            if has_boxes {
                (found.task, found.is_doubtful) = (Some(Task::Detection), false);
            }
        } else {
            found.note(Gravity::Choice, file, format!("it is not read: {why}"));
        }
    }
    (found.weight() > 0).then_some(found)
}

#[derive(PartialEq)]
enum Unread {
    Boxes,
    Because(String),
}

fn has_word(head: &str, words: &[&str]) -> bool {
    paths::words(head).iter().any(|word| words.contains(&&**word))
}

/// How a file that names images is laid out.
struct Shape {
    separator: u8,
    /// The one that names the images.
    column: usize,
    rows_sampled: usize,
}

impl Shape {
    fn of(tree: &Tree, file: &Entry) -> Option<Self> {
        let (text, by_name) = (tree.glimpse(file, GLIMPSE_BYTES), ByName::new(tree, &file.path));
        // The values in a list of masks' classes would match images named `1.jpg`.
        let may_name_classes =
            ["_classes", "labelmap", "class_dict"].contains(&&*paths::folded(paths::stem(&file.path)));
        let mut best = None;
        for separator in SEPARATORS.into_iter().filter(|separator| text.contains(char::from(*separator))) {
            let rows: Vec<_> = records(&text, separator).take(ROWS_SAMPLED).filter(|row| row.len() > 1).collect();
            for column in 0..rows.iter().map(StringRecord::len).max().unwrap_or(0).min(64) {
                let names: HashSet<_> = rows.iter().map(|row| cell(row, column)).collect();
                let present = names.iter().filter(|name| !by_name.find(name).is_empty()).count();
                let is_name = |name: &&&str| paths::is_image(name) && !name.contains(['\t', ';']);
                let with_extension = names.iter().filter(is_name).count();
                let is_headed = rows.iter().take(5).any(|row| has_word(cell(row, column), &FILE_WORDS));
                // Numbers match images named `1.jpg` by chance, so they must be most of the column or of the images.
                let most = (rows.len().saturating_sub(1).min(tree.images.len()) / 2).max(1);
                let are_names = with_extension > names.len() / 2 || (present > 0 && with_extension > 0);
                let score = (are_names, present >= most && is_headed, present, with_extension);
                if (are_names || (present >= most && !may_name_classes))
                    && best.as_ref().is_none_or(|(top, _)| score > *top)
                {
                    best = Some((score, Self { separator, column, rows_sampled: rows.len() }));
                }
            }
        }
        best.map(|(_, shape)| shape)
    }
}

enum Labels {
    Column(usize),
    /// Each is a class, which a 1 marks.
    Marks(Vec<usize>),
}

fn read_file<'a>(
    tree: &Tree<'a>,
    file: &'a Entry,
    shape: &Shape,
    found: &mut Found<'a>,
    labelled: &mut Vec<(Labelled<'a>, String)>,
) -> Result<(), Unread> {
    let text = tree.text(file, MAX_LIST_FILE).map_err(Unread::Because)?;
    let by_name = ByName::new(tree, &file.path);
    let sample: Vec<_> = records(&text, shape.separator).take(ROWS_SAMPLED).collect();
    let names_image = |row: &StringRecord| {
        let name = cell(row, shape.column);
        row.len() > 1 && !name.starts_with('#') && (paths::is_image(name) || !by_name.find(name).is_empty())
    };
    let above = &sample[..sample.iter().position(names_image).unwrap_or(0)];
    let is_wide = |row: &StringRecord| row.iter().filter(|cell| cell.contains(char::is_alphanumeric)).count() > 1;
    let is_known = |row: &StringRecord| {
        is_wide(row) && row.iter().any(|head| has_word(head, &FILE_WORDS) || has_word(head, &LABEL_WORDS))
    };
    let header_at = above.iter().rposition(is_known).or_else(|| above.iter().rposition(is_wide));
    let (header, start) = (header_at.map(|at| &sample[at]), header_at.map_or(above.len(), |at| at + 1));
    let data: Vec<_> = sample[start..].iter().filter(|row| names_image(row)).collect();
    let (split_column, Some(labels)) = columns(header, &data, shape.column)? else { return Ok(()) };

    let mut rows = BTreeMap::<usize, (Option<Split>, Vec<String>)>::new();
    for row in records(&text, shape.separator).skip(start).filter(|row| Some(row) != header && is_wide(row)) {
        let (name, images) = (cell(&row, shape.column), by_name.find(cell(&row, shape.column)));
        if let Labels::Marks(columns) = &labels
            && let Some(odd) = columns.iter().map(|at| cell(&row, *at)).find(|it| !it.is_empty() && mark(it).is_none())
            && !images.is_empty()
        {
            found.leave_out(&file.path, &images, &format!("{} has {} in place of 0 or 1", quoted(name), quoted(odd)));
            continue;
        }
        let mut names: Vec<_> = match (&labels, header) {
            (Labels::Marks(columns), Some(header)) => {
                columns.iter().filter(|at| mark(cell(&row, **at)) == Some(true)).map(|at| cell(header, *at)).collect()
            }
            (Labels::Marks(_), None) => Vec::new(),
            (Labels::Column(at), _) => vec![cell(&row, *at)],
        };
        names.retain(|name| !name.is_empty());
        let is_comment = images.is_empty() && name.starts_with('#');
        if !names.is_empty()
            && !is_comment
            && let Some(image) = found.only(tree, &file.path, name, &images)
        {
            let split = split_column.and_then(|at| paths::split_word(cell(&row, at)));
            let (_, known) = rows.entry(image).or_insert((split.or(tree.split_of_file(&file.path)), Vec::new()));
            known.extend(names.into_iter().map(str::to_owned));
            known.dedup();
        }
    }
    for (image, (split, mut names)) in rows {
        if names.len() > 1 {
            let why = format!("{} is {}, and {SEVERAL}", quoted(tree.images[image].path), listed(&names));
            found.leave_out(&file.path, &[image], &why);
            found.several.push((image, listed(&names)));
        } else {
            let row = Labelled { image, source: &file.path, split, label: Label::Class(0), frame: Frame::Pixels };
            labelled.push((row, names.remove(0)));
        }
    }
    Ok(())
}

fn mark(cell: &str) -> Option<bool> {
    match fields::number(cell) {
        Some(number) => (number == 0.0 || number == 1.0).then_some(number == 1.0),
        None => cell.to_ascii_lowercase().parse().ok(),
    }
}

/// That of the splits, and those of the labels, unless the file only lists images.
fn columns(
    header: Option<&StringRecord>,
    data: &[&StringRecord],
    files: usize,
) -> Result<(Option<usize>, Option<Labels>), Unread> {
    let head = |at: usize| header.map_or("", |header| cell(header, at));
    let values = |at: usize| data.iter().map(move |row| cell(row, at)).filter(|value| !value.is_empty());
    let width = data.iter().map(|row| row.len()).max().unwrap_or(0);
    let mut others: Vec<_> = (0..width).filter(|at| *at != files && values(*at).next().is_some()).collect();
    // pandas writes its row numbers first, under no head.
    if others.len() > 1 && header.is_some() && (head(0).is_empty() || head(0).starts_with("Unnamed")) {
        others.retain(|at| *at != 0);
    }
    let holds_splits = |at: &usize| {
        let is_headed = header.is_none() || SPLIT_HEADS.contains(&&*paths::words(head(*at)).concat());
        is_headed && values(*at).all(|value| paths::split_word(value).is_some())
    };
    let splits = others.iter().copied().find(holds_splits).filter(|_| others.len() > 1 || header.is_some());
    others.retain(|at| Some(*at) != splits);

    let holds_marks =
        |at: &usize| values(*at).filter(|value| mark(value).is_some()).count() * 4 >= values(*at).count() * 3;
    let marks: Vec<_> = others.iter().copied().filter(holds_marks).collect();
    let are_marks = others.iter().all(|at| values(*at).all(|value| mark(value).is_some()));
    let heads: Vec<_> = others.iter().map(|at| head(*at).to_lowercase().replace(['_', '-', ' ', '.'], "")).collect();
    let has = |ending: &str| heads.iter().any(|head| head == ending || (ending.len() > 1 && head.ends_with(ending)));
    let edges = [["xmin", "ymin"], ["x1", "y1"], ["x", "y"], ["left", "top"], ["xcenter", "ycenter"], ["cx", "cy"]];
    let numbers = others.iter().filter(|at| values(**at).all(|value| fields::number(value).is_some())).count();
    let has_edges = numbers >= 4 && (header.is_none() || edges.iter().any(|pair| pair.iter().all(|edge| has(edge))));
    if !are_marks && (has_edges || heads.iter().any(|head| head.contains("bbox") || head == "box" || head == "boxes")) {
        return Err(Unread::Boxes);
    }
    let narrowed = |keep: &dyn Fn(&str) -> bool| {
        let kept: Vec<_> =
            others.iter().copied().filter(|at| has_word(head(*at), &LABEL_WORDS) && keep(head(*at))).collect();
        (kept.len() == 1).then(|| kept[0])
    };
    let headed = narrowed(&|_| true)
        .or_else(|| narrowed(&|head| has_word(head, &["name"])))
        .or_else(|| narrowed(&|head| paths::words(head).len() == 1));
    let has_one = |row: &&&StringRecord| marks.iter().filter(|at| mark(cell(row, **at)) == Some(true)).count() == 1;
    let most_have_one = marks.len() > 1 && data.iter().filter(has_one).count() * 4 >= data.len() * 3;
    // A class may be named `first class`.
    let is_headed_apart = headed.is_some_and(|at| !marks.contains(&at) || !most_have_one);
    let labels = match (&others[..], headed) {
        ([], _) => None,
        // It pairs images with masks.
        ([only], _) if values(*only).all(paths::is_image) => None,
        ([only], _) => Some(Labels::Column(*only)),
        _ if (are_marks || most_have_one) && header.is_some() && !is_headed_apart => Some(Labels::Marks(marks)),
        (_, Some(headed)) => Some(Labels::Column(headed)),
        (_, None) => {
            let name =
                |at: &usize| if head(*at).is_empty() { format!("column {}", at + 1) } else { head(*at).to_owned() };
            let columns = listed(others.iter().map(name));
            return Err(Unread::Because(format!("which of {columns} holds the label? Head that column `label`")));
        }
    };
    Ok((splits, labels))
}

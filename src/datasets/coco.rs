//! COCO: JSON files of images, annotations and categories, for detection or for segmentation.

use std::io::{BufRead, BufReader};

use foldhash::{HashMap, HashSet};

use super::{
    coco_file::{self, Annotation, Category, CocoFile, Id, MAX_BYTES, Outline},
    found::{Found, Frame, Label, Labelled},
    index::{ANY_CLASS, BoxKind, LabelBox, Shape, Task},
    pairing::ByName,
    parallel, paths,
    summary::{Gravity, counted, quoted},
    tree::{Entry, MAX_LIST_FILE, MAX_SMALL_FILE, Tree},
};

const GLIMPSE_BYTES: u64 = 1 << 20;
const BACKGROUND: &str = "background";
/// With no type given, a set in which more than one object in so many has only a box is read for detection.
const TOLERATED_BOXES: usize = 20;

enum Looks {
    Coco,
    /// It is COCO only if it can be read as such.
    Possible,
    LabelMe,
    Other,
}

pub fn read<'a>(tree: &Tree<'a>, wanted: Option<Task>) -> Option<Found<'a>> {
    if wanted == Some(Task::Detection) { read_all::<false>(tree, wanted) } else { read_all::<true>(tree, wanted) }
}

fn read_all<'a, const SHAPES: bool>(tree: &Tree<'a>, wanted: Option<Task>) -> Option<Found<'a>> {
    let mut files = tree.with_extension(&["json"]);
    // Of two that label one image, as `train.json` and `all.json` or instances and keypoints do, the first counts.
    files.sort_by_cached_key(|file| {
        (
            tree.split_of_file(&file.path).map_or(3, |split| split as u8),
            !paths::name(&file.path).starts_with("instances"),
        )
    });
    let (mut found, mut parsed, mut labelme) = (Found::new(Task::Detection, "coco"), Vec::new(), Vec::new());
    for (file, looks) in files.iter().copied().zip(parallel::map(&files, |file| looks(tree, file))) {
        match looks {
            Looks::Coco | Looks::Possible => match open::<SHAPES>(tree, file) {
                Ok(coco @ CocoFile { images: Some(_), annotations: Some(_), categories: Some(_) }) => {
                    parsed.push((file, coco))
                }
                Err(why) if matches!(looks, Looks::Coco) => {
                    found.unused += tree.images.len().max(1);
                    found.refusal.get_or_insert(format!("{}: {why}; mend it or delete it", quoted(&file.path)));
                }
                _ => {}
            },
            Looks::LabelMe => labelme.push(file),
            Looks::Other => {}
        }
    }
    if parsed.is_empty() && found.refusal.is_none() {
        let why =
            format!("LabelMe JSON is not read; export COCO or VOC in place of {}", quoted(&labelme.first()?.path));
        return Some(Found::foreign("labelme", labelme.len(), why));
    }
    let annotations = || parsed.iter().flat_map(|(_, coco)| coco.annotations.iter().flatten());
    // Crowds have runs even in sets of boxes.
    let has_shapes = annotations().any(|it| !it.is_crowd && matches!(it.outline, Outline::Drawn(_)));
    if wanted == Some(Task::Segmentation) && annotations().all(|it| matches!(it.outline, Outline::Absent)) {
        return Some(found).filter(|found| found.refusal.is_some());
    }
    let objects = || annotations().filter(|it| !it.is_crowd && it.edges.is_some());
    let (all, boxes) = (objects().count(), objects().filter(|it| matches!(it.outline, Outline::Absent)).count());
    let lack = format!("there is a box but no outline for {boxes} of {}", counted(all, "object"));
    if wanted.is_none() && has_shapes && boxes * TOLERATED_BOXES > all {
        let problem = format!(
            "{lack}, so it is read for detection; to use the outlines of the others, give the type \
             semantic_segmentation"
        );
        found.note(Gravity::Choice, "", problem);
    } else if wanted == Some(Task::Segmentation) || (wanted.is_none() && has_shapes) {
        found.task = Some(Task::Segmentation);
        found.classes.number(BACKGROUND);
        if wanted.is_none() {
            let problem = "its objects have outlines, so it is read for segmentation; for their boxes, \
                           give the type object_detection";
            found.note(Gravity::Choice, &parsed[0].0.path, problem);
        }
        if boxes > 0 {
            found.note(Gravity::Choice, "", format!("{lack}; the pixels in those boxes are neither learnt nor scored"));
        }
    }
    let classes: Vec<_> = parsed.iter().map(|(_, coco)| number_classes(coco, &mut found)).collect();
    for ((file, coco), classes) in parsed.into_iter().zip(classes) {
        add(tree, file, coco, &classes, &mut found);
    }
    Some(found)
}

fn looks(tree: &Tree, file: &Entry) -> Looks {
    let text = tree.glimpse(file, GLIMPSE_BYTES);
    let has = |key: &str| text.contains(&format!("\"{key}\""));
    if text.trim_start().starts_with('[') {
        Looks::Other
    } else if has("shapes") && (has("imagePath") || has("shape_type")) {
        Looks::LabelMe
    } else if (has("images") && has("file_name")) || (has("annotations") && has("category_id")) {
        Looks::Coco
    } else if has("images") || has("annotations") || has("categories") {
        Looks::Possible
    } else {
        Looks::Other
    }
}

fn open<const SHAPES: bool>(tree: &Tree, file: &Entry) -> Result<CocoFile<SHAPES>, String> {
    if file.size > MAX_BYTES {
        return Err(format!("it is larger than {} GiB, the limit for a COCO file", MAX_BYTES >> 30));
    }
    let mut reader = BufReader::new(tree.open(&file.path)?);
    match reader.fill_buf().map_err(|error| error.to_string())? {
        [0xFE | 0xFF, ..] => return coco_file::parse(&mut tree.text(file, MAX_LIST_FILE)?.as_bytes()),
        _ if file.size <= MAX_SMALL_FILE => return coco_file::parse(&mut tree.text(file, MAX_SMALL_FILE)?.as_bytes()),
        [0xEF, 0xBB, 0xBF, ..] => reader.consume(3),
        _ => {}
    }
    coco_file::parse(&mut reader)
}

/// In the order of their ids, less the empty parent that Roboflow adds.
fn number_classes<const SHAPES: bool>(coco: &CocoFile<SHAPES>, found: &mut Found) -> HashMap<Id, i32> {
    let mut categories: Vec<_> = coco.categories.iter().flatten().collect();
    categories.sort_by_key(|category| category.id);
    let used: HashSet<_> = coco.annotations.iter().flatten().map(|it| it.category).collect();
    let mut children = HashMap::<&str, Vec<Id>>::default();
    categories.iter().for_each(|it| children.entry(&it.parent).or_default().push(it.id));
    let is_parent = |it: &Category| children.get(&*it.name).is_some_and(|ids| ids.iter().any(|id| *id != it.id));
    categories.retain(|it| used.contains(&it.id) || !is_parent(it));
    categories.into_iter().map(|it| (it.id, found.classes.number(&it.name) as i32)).collect()
}

fn add<'a, const SHAPES: bool>(
    tree: &Tree<'a>,
    file: &'a Entry,
    coco: CocoFile<SHAPES>,
    classes: &HashMap<Id, i32>,
    found: &mut Found<'a>,
) {
    let (source, images) = (&*file.path, coco.images.unwrap_or_default());
    let empty =
        || if found.task == Some(Task::Segmentation) { Label::Shapes(Vec::new()) } else { Label::Boxes(Vec::new()) };
    let mut labels: Vec<Result<Label, String>> = images.iter().map(|_| Ok(empty())).collect();
    let mut places = HashMap::default();
    for (at, image) in images.iter().enumerate() {
        let first = *places.entry(image.id).or_insert(at);
        if images[first].name != image.name {
            for at in [first, at] {
                labels[at] = Err("its id is another image's too".to_owned());
            }
        }
    }
    let mut strays = 0;
    for annotation in coco.annotations.unwrap_or_default() {
        let Some(label) = places.get(&annotation.image).map(|at| &mut labels[*at]) else {
            strays += 1;
            continue;
        };
        if let Some(why) = label.as_mut().ok().and_then(|label| extend(label, annotation, classes).err()) {
            *label = Err(why);
        }
    }
    if strays > 0 {
        let problem = format!("`images` lacks the `image_id` of {}; they are left out", counted(strays, "annotation"));
        found.note(Gravity::Flaw, source, problem);
    }
    let (by_name, split) = (ByName::new(tree, source), tree.split_of_file(source));
    let earlier = if labels.iter().any(Result::is_err) { &found.labelled[..] } else { &[] };
    let known: HashSet<_> = earlier.iter().map(|it| it.image).collect();
    for (entry, label) in images.iter().zip(labels) {
        let Some(image) = found.only(tree, source, &entry.name, &by_name.find(&entry.name)) else { continue };
        let frame = Frame::declared(entry.width, entry.height);
        match label {
            Ok(label) => found.labelled.push(Labelled { image, source, split, label, frame }),
            // Captions and panoptic segments come in files of their own, beside those of the instances.
            Err(_) if known.contains(&image) => {}
            Err(why) => found.leave_out(source, &[image], &format!("image {}: {why}", quoted(&entry.name))),
        }
    }
}

fn extend<const SHAPES: bool>(
    label: &mut Label,
    annotation: Annotation<SHAPES>,
    classes: &HashMap<Id, i32>,
) -> Result<(), String> {
    let Annotation { category, edges, is_crowd, outline, .. } = annotation;
    let class =
        *classes.get(&category).ok_or_else(|| format!("`categories` lacks the `category_id` {}", category.0))?;
    let edges = edges.ok_or("an annotation has no `bbox` of four numbers");
    match label {
        Label::Boxes(boxes) => {
            boxes.push(LabelBox {
                class,
                edges: edges?,
                kind: if is_crowd { BoxKind::Ignored } else { BoxKind::Ordinary },
            });
        }
        Label::Shapes(shapes) => {
            // Of an object with only a box, it is not known which pixels are its own.
            let is_ignored = is_crowd || matches!(outline, Outline::Absent);
            let shape = match outline {
                Outline::Drawn(shape) => *shape,
                Outline::Broken => {
                    return Err("a `segmentation` is neither polygons nor runs that fill their size".to_owned());
                }
                Outline::Absent | Outline::Rectangle => {
                    let [left, top, right, bottom] = edges?;
                    Shape {
                        polygons: vec![vec![left, top, right, top, right, bottom, left, bottom]],
                        ..Shape::default()
                    }
                }
            };
            shapes.push(Shape { class: if is_ignored { ANY_CLASS } else { class }, ..shape });
        }
        Label::Class(_) | Label::Mask(..) => {}
    }
    Ok(())
}

//! YOLO: lines of a class's number and a box or a polygon, in fractions of the image's size.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    fields,
    found::{Found, Frame, Label, Labelled},
    index::{BoxKind, LabelBox, Split, Task},
    lists,
    names::{self, Names},
    paths,
    summary::{Gravity, counted, listed, quoted},
    text_labels,
    tree::{Entry, MAX_SMALL_FILE, Tree},
};

/// Tools let a box reach a little past the image. Further than this, the numbers are pixels.
const MAX_FRACTION: f64 = 2.0;
const MAX_YAML_BYTES: u64 = 1 << 20;

/// What a dataset's YAML says.
struct Settings {
    names: Names,
    has_keypoints: bool,
    /// Folders or lists, as they were on some machine.
    hints: Vec<(Split, String)>,
}

pub fn read<'a>(tree: &Tree<'a>) -> Option<Found<'a>> {
    let labels = text_labels::find(tree, is_line, true);
    labels.first()?;
    let mut found = Found::new(Task::Detection, "yolo");
    let settings = all_settings(tree, &mut found);
    let read = text_labels::read(tree, &labels, &mut found, |file, fields| {
        parse_line(fields, names::nearest(&settings, file).is_some_and(|(_, settings)| settings.has_keypoints))
    });
    let mut used = BTreeMap::<_, BTreeSet<u32>>::new();
    for (image, file, objects) in &read {
        let folder = (tree.folder_of(*image).split, paths::folder(file));
        used.entry(folder).or_default().extend(objects.iter().map(|(number, _)| number));
    }
    let classes = name_classes(tree, &settings, &used, &mut found);
    for (image, source, objects) in read {
        let to_box = |(number, edges)| LabelBox {
            class: classes[&(paths::folder(source), number)],
            edges,
            kind: BoxKind::Ordinary,
        };
        let label = Label::Boxes(objects.into_iter().map(to_box).collect());
        found.labelled.push(Labelled { image, source, split: None, label, frame: Frame::Fractions });
    }
    add_negatives(tree, &mut found);
    follow_hints(tree, &settings, &mut found);
    Some(found)
}

fn is_line(fields: &[&str]) -> bool {
    fields.len() >= 5
        && fields::whole(fields[0]).is_some()
        && fields.iter().all(|field| fields::number(field).is_some())
}

fn parse_line(fields: &[&str], has_keypoints: bool) -> Result<(u32, [f32; 4]), String> {
    let fields = if has_keypoints { &fields[..fields.len().min(5)] } else { fields };
    match fields.len() {
        6 => return Err("has six fields, as predictions and tracks do; labels have five".to_owned()),
        count if count < 5 || count % 2 == 0 => {
            return Err(format!("has {}; a box has five, and a polygon an odd number", counted(count, "field")));
        }
        _ => {}
    }
    let class = fields::whole(fields[0])
        .ok_or_else(|| format!("starts with {}, which is no class's number", quoted(fields[0])))?;
    let fraction = |field: &&str| match fields::number(field) {
        Some(number) if number.abs() <= MAX_FRACTION => Ok(number),
        Some(_) => {
            Err(format!("has {}, which is in pixels; YOLO's numbers are fractions of the image's size", quoted(field)))
        }
        None => Err(format!("has {}, which is no number", quoted(field))),
    };
    let edges = match fields[1..].iter().map(fraction).collect::<Result<Vec<_>, _>>()?[..] {
        [x, y, width, height] => {
            [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0].map(|it| it as f32)
        }
        ref points => fields::bounds(points.iter().map(|it| *it as f32)),
    };
    Ok((class, edges))
}

fn all_settings<'a>(tree: &Tree<'a>, found: &mut Found) -> Vec<(&'a Entry, Settings)> {
    let mut files = tree.with_extension(&["yaml", "yml"]);
    files.sort_by_key(|file| !paths::stem(&file.path).to_ascii_lowercase().starts_with("data"));
    let mut all = Vec::new();
    for file in files {
        let text = tree.text(file, MAX_YAML_BYTES).unwrap_or_default().replace('\u{a0}', " ");
        if text.contains("names") {
            match settings(&text) {
                Ok(settings) => all.push((file, settings)),
                Err(why) => found.note(Gravity::Choice, &file.path, format!("its `names` are not used: {why}")),
            }
        }
    }
    all.retain(|(_, settings)| !settings.names.is_empty());
    all
}

fn settings(text: &str) -> Result<Settings, String> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Written<N> {
        names: N,
        kpt_shape: Value,
        train: Value,
        #[serde(alias = "valid", alias = "validation")]
        val: Value,
        test: Value,
    }
    // Asked for as text, a name such as `007` or `no` stays as it is written.
    fn parse<N: Default + DeserializeOwned>(text: &str, number: fn(N) -> Names) -> Result<Settings, String> {
        let Written { names, kpt_shape, train, val, test } = serde_saphyr::from_str(text)
            .map_err(|why| format!("{:.200}", why.to_string().lines().next().unwrap_or_default()))?;
        let mut hints = Vec::new();
        for (split, value) in [(Split::Train, train), (Split::Val, val), (Split::Test, test)] {
            let values = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            hints.extend(values.iter().filter_map(|path| Some((split, path.as_str()?.replace('\\', "/")))));
        }
        Ok(Settings { names: number(names), has_keypoints: !kpt_shape.is_null(), hints })
    }
    let of_map = |names: BTreeMap<String, String>| {
        names.into_iter().filter_map(|(number, name)| Some((fields::whole(&number)?, name))).collect()
    };
    parse(text, of_map).or_else(|_| parse(text, |names: Vec<String>| (0..).zip(names).collect()))
}

/// The class of each number in each folder of labels, which may have names of its own.
fn name_classes<'a>(
    tree: &Tree<'a>,
    settings: &[(&'a Entry, Settings)],
    used: &BTreeMap<(Option<Split>, &'a str), BTreeSet<u32>>,
    found: &mut Found,
) -> HashMap<(&'a str, u32), i32> {
    let needed = used.values().flatten().max().map_or(0, |highest| highest + 1);
    let mut files = tree.with_extension(&["names", "labels"]);
    files.extend(names::files_named(&tree.others, &["classes.txt", "class_names.txt"]));
    let mut lists: Vec<_> = settings.iter().map(|(file, settings)| (*file, settings.names.clone())).collect();
    for file in files {
        match tree.text(file, MAX_SMALL_FILE) {
            Ok(text) => lists.push((file, names::parse(&text, needed))),
            Err(why) => found.note(Gravity::Choice, &file.path, format!("its names are not used: {why}")),
        }
    }
    let list_for = |folder: &str| {
        let above = names::nearest(&lists[..settings.len()], folder);
        above
            .filter(|(file, _)| paths::is_within(folder, paths::folder(&file.path)))
            .or_else(|| names::nearest(&lists, folder))
    };
    let (mut classes, mut unnamed, mut seen) =
        (HashMap::default(), BTreeMap::<_, BTreeSet<u32>>::new(), HashSet::default());
    for ((_, folder), numbers) in used {
        let (file, names) = list_for(folder).map(|(file, names)| (&*file.path, names)).unzip();
        for name in names.filter(|_| seen.insert(file)).into_iter().flat_map(Names::values) {
            found.classes.number(name);
        }
        unnamed
            .entry(file)
            .or_default()
            .extend(numbers.iter().filter(|it| names.is_none_or(|names| !names.contains_key(it))));
    }
    for number in unnamed.values().flatten().collect::<BTreeSet<_>>() {
        found.classes.number(&number.to_string());
    }
    for ((_, folder), numbers) in used {
        let names = list_for(folder).map(|(_, names)| names);
        for number in numbers {
            let name = names.and_then(|names| names.get(number)).cloned().unwrap_or_else(|| number.to_string());
            classes.insert((*folder, *number), found.classes.number(&name) as i32);
        }
    }
    for (file, numbers) in unnamed {
        if let Some(file) = file.filter(|_| !numbers.is_empty()) {
            let numbers = listed(numbers.iter().map(u32::to_string));
            found.note(Gravity::Choice, file, format!("it has no name for {numbers}, so the number is the name"));
        }
    }
    classes
}

/// YOLO's tools write no file for an image with no objects.
fn add_negatives<'a>(tree: &Tree<'a>, found: &mut Found<'a>) {
    let folders: HashSet<_> = found.labelled.iter().map(|it| tree.folder_of(it.image).path).collect();
    let known: HashSet<_> = found.labelled.iter().map(|it| it.image).chain(found.spoilt.iter().copied()).collect();
    let mut negatives = BTreeMap::<_, usize>::new();
    for (image, file) in tree.images.iter().enumerate() {
        let folder = tree.folder_of(image).path;
        if folders.contains(folder) && !known.contains(&image) {
            *negatives.entry(folder).or_default() += 1;
            let label = Label::Boxes(Vec::new());
            found.labelled.push(Labelled { image, source: file.path, split: None, label, frame: Frame::Fractions });
        }
    }
    for (folder, count) in negatives {
        found.implied += count;
        let problem = format!("{} with no label file: taken for negatives, with no objects", counted(count, "image"));
        found.note(Gravity::Choice, folder, problem);
    }
}

/// A listed path counts if its end is found here. Otherwise the folders' names decide.
fn follow_hints(tree: &Tree, settings: &[(&Entry, Settings)], found: &mut Found) {
    let (mut folders, mut named_lists) = (HashMap::default(), Vec::new());
    let all_folders: BTreeSet<_> = tree.folders.iter().flat_map(|folder| paths::upwards(folder.path)).collect();
    let texts = tree.with_extension(&["txt"]);
    let labelled: HashSet<_> = found.labelled.iter().map(|it| paths::folder(it.source)).collect();
    let in_use: HashSet<_> =
        labelled.iter().filter_map(|folder| Some(&*names::nearest(settings, folder)?.0.path)).collect();
    for (file, Settings { hints, .. }) in settings.iter().filter(|(file, _)| in_use.contains(&*file.path)) {
        for (split, hint) in hints {
            let hint = hint.trim_end_matches('/');
            // `images` alone would match any split's.
            let least = hint.rsplit('/').position(|part| !paths::names_images(part)).map_or(1, |at| at + 1);
            let fit = |path: &str| {
                let shared = paths::shared_end(path, hint);
                (shared >= least)
                    .then(|| (shared, paths::shared_start(path, &file.path), std::cmp::Reverse(path.len())))
            };
            if let Some((_, list)) =
                texts.iter().filter_map(|list| Some((fit(&list.path)?, *list))).max_by_key(|(fit, _)| *fit)
            {
                named_lists.push((*split, list));
            } else if let Some((_, folder)) =
                all_folders.iter().filter_map(|folder| Some((fit(folder)?, *folder))).max()
            {
                folders.entry(folder).or_insert(*split);
            }
        }
    }
    for labelled in &mut found.labelled {
        let folder = tree.folder_of(labelled.image).path;
        let hinted = paths::upwards(folder).find_map(|it| Some((it, *folders.get(it)?)));
        // A hint at the folder above the splits does not undo them.
        let is_above_split =
            |above: &str| paths::upwards(folder).take_while(|it| *it != above).any(|it| tree.split_named(it).is_some());
        labelled.split = hinted.filter(|(above, _)| !is_above_split(above)).map(|(_, split)| split);
    }
    if named_lists.is_empty() { lists::apply(tree, found) } else { lists::assign(tree, found, &named_lists) }
}

//! What the values of a set's masks mean. It is decided once, for all of them.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    fields,
    found::Found,
    index::{MaskKind, MaskValues},
    names::{self, Names},
    paths,
    pixels::{Pixels, Storage},
    summary::{Gravity, listed, quoted},
    tree::{MAX_SMALL_FILE, Tree},
};

/// Predicted masks are written with 8 bits.
pub const MAX_CLASSES: usize = 256;
const IGNORED: u32 = 255;
/// With more than so many in one mask, numbers from 1 to N are objects.
const MOST_NESTED: usize = 3;
/// Class numbers start low. Values that start here or above are shades, chosen to be seen.
const LEAST_SHADE: u32 = 32;
const NAME_FILES: [&str; 5] = ["_classes.csv", "class_names.txt", "classes.txt", "labelmap.csv", "labelmap.txt"];
const COLOUR_FILES: [&str; 3] = ["labelmap.txt", "labelmap.csv", "class_dict.csv"];

/// The raw values that a mask has, when it is read in this way.
pub fn raw_values(pixels: &Pixels, kind: MaskKind) -> BTreeSet<u32> {
    match kind {
        MaskKind::Rgb => pixels.colours.clone(),
        MaskKind::Threshold if pixels.storage == Storage::Palette => {
            pixels.colours.iter().map(|colour| u32::from(colour >> 16 >= 128)).collect()
        }
        MaskKind::Threshold => pixels.values.iter().map(|value| u32::from(*value >= 128)).collect(),
        MaskKind::Index if pixels.storage == Storage::Bits => pixels.values.iter().map(|value| value / 255).collect(),
        MaskKind::Index => pixels.values.clone(),
    }
}

/// Also numbers the classes. `folder` holds some of the masks, none of which is a JPEG with greys.
pub fn decide(tree: &Tree, folder: &str, masks: &[&Pixels], found: &mut Found) -> Result<MaskValues, String> {
    let any = |storage| masks.iter().any(|mask| mask.storage == storage);
    let all_of = |kind| masks.iter().flat_map(|mask| raw_values(mask, kind)).collect::<BTreeSet<_>>();
    let (values, colours) = (all_of(MaskKind::Index), all_of(MaskKind::Rgb));
    let legend = legend(tree, folder)?;
    let is_legend_of_greys =
        any(Storage::GreyRgb) && colours.iter().all(|it| legend.iter().any(|(known, _)| known == it));
    let has_only = |known: [u32; 2]| colours.iter().all(|colour| known.contains(colour));
    if !any(Storage::Jpeg) && (any(Storage::Colour) || is_legend_of_greys) {
        return by_colour(folder, &colours, legend, found);
    }
    let needed = values.iter().rfind(|value| **value != IGNORED).map_or(0, |highest| highest + 1);
    // Black and white that has been resized, or was a JPEG once. Class numbers do not come so near to 255.
    let is_smoothed = values.range(240..255).next().is_some()
        && values.last() == Some(&255)
        && !any(Storage::Palette)
        && masks.iter().all(|it| it.is_two_toned);
    let is_black_and_white = has_only([0, 0xFF_FF_FF])
        && masks
            .iter()
            .all(|it| it.storage == Storage::Palette || it.values.iter().all(|value| [0, 255].contains(value)));
    let all_palettes = masks.iter().all(|it| it.storage == Storage::Palette);
    let mut names = read_names(tree, folder, if is_smoothed || any(Storage::Jpeg) { 2 } else { needed }, &legend)?;
    let two_classes = |found: &mut Found, names: &Names| {
        let given: Vec<_> = names.values().map(String::as_str).collect();
        let pair = match given[..] {
            [background, foreground] => [background, foreground],
            [only] if !only.to_lowercase().contains("background") => ["background", only],
            _ => ["background", "foreground"],
        };
        pair.map(|name| found.classes.number(name))
    };
    if any(Storage::Jpeg) || (is_smoothed && names.len() <= 2) || (is_black_and_white && !all_palettes) {
        if any(Storage::Jpeg) && !all_of(MaskKind::Threshold).contains(&1) {
            return Err("the masks are dark JPEGs, and JPEG blurs class numbers; save them as PNG".to_owned());
        }
        let [background, foreground] = two_classes(found, &names);
        return Ok(MaskValues { kind: MaskKind::Threshold, classes: vec![(0, background), (1, foreground)] });
    }
    let objects = most_objects(masks).filter(|_| names.is_empty());
    let is_pair = values.len() == 2 && values.contains(&0) && (values.contains(&255) || values.contains(&65535));
    if is_pair || objects.is_some_and(|most| most > MOST_NESTED) {
        if let Some(most) = objects.filter(|_| !is_pair) {
            found.note(
                Gravity::Choice,
                folder,
                format!(
                    "each mask numbers from 1 up, to at most {most}, so the numbers are read as instances of one \
                 foreground class; if they are classes, list their names in `classes.txt`"
                ),
            );
        }
        let [background, foreground] = two_classes(found, &names);
        let kept = values.into_iter().filter(|value| is_pair || *value != IGNORED || objects >= Some(255));
        let classes = kept.map(|value| (value, if value == 0 { background } else { foreground })).collect();
        return Ok(MaskValues { kind: MaskKind::Index, classes });
    }
    if let Some(most) = objects {
        found.note(Gravity::Choice, folder, format!(
            "each mask numbers from 1 up, to at most {most}, and the numbers are read as classes, not as instances; \
             a list of their names in `classes.txt` settles it"
        ));
    }
    let are_shades = !any(Storage::Palette)
        && values.iter().all(|value| *value == 0 || (LEAST_SHADE..=255).contains(value))
        && values.iter().all(|value| *value == 0 || !names.contains_key(value));
    if are_shades && values.contains(&IGNORED) {
        found.note(Gravity::Choice, folder, "the masks hold shades of grey, and each is read as a class, 255 too");
    }
    if are_shades && names.len() == values.len() {
        names = values.iter().copied().zip(names.into_values()).collect();
    }
    let mut all = names.clone();
    let unnamed: Vec<_> =
        values.iter().filter(|it| !names.contains_key(it)).filter(|it| are_shades || **it != IGNORED).collect();
    if !names.is_empty() && !unnamed.is_empty() {
        let numbers = listed(unnamed.iter().map(|value| value.to_string()));
        found.note(
            Gravity::Choice,
            folder,
            format!("the list of names has none for {numbers}, so the number is the name"),
        );
    }
    all.extend(unnamed.into_iter().map(|value| (*value, value.to_string())));
    all.retain(|value, _| are_shades || *value != IGNORED);
    numbered(MaskKind::Index, all.into_iter().collect(), found)
}

fn numbered(kind: MaskKind, named: Vec<(u32, String)>, found: &mut Found) -> Result<MaskValues, String> {
    if named.len() > MAX_CLASSES {
        return Err(format!(
            "the masks hold over {MAX_CLASSES} values or colours, as photographs and smoothed masks do; save them as \
             PNG with one for each class, and resize them only to the nearest pixel"
        ));
    }
    Ok(MaskValues { kind, classes: named.into_iter().map(|(raw, name)| (raw, found.classes.number(&name))).collect() })
}

fn by_colour(
    folder: &str,
    colours: &BTreeSet<u32>,
    mut named: Vec<(u32, String)>,
    found: &mut Found,
) -> Result<MaskValues, String> {
    named.sort_by_key(|(_, name)| !name.eq_ignore_ascii_case("background"));
    let is_unnamed = |colour: &&u32| named.iter().all(|(known, _)| known != *colour);
    let unnamed: Vec<_> = colours.iter().filter(is_unnamed).map(|colour| (*colour, format!("#{colour:06x}"))).collect();
    if !named.is_empty() && !unnamed.is_empty() {
        let colours = listed(unnamed.iter().map(|(_, name)| name));
        found.note(Gravity::Choice, folder, format!("the list of colours lacks {colours}, so the colour is the name"));
    }
    named.extend(unnamed);
    numbered(MaskKind::Rgb, named, found)
}

/// The highest N, if every mask has the numbers from 1 to some N without a gap, and N varies.
fn most_objects(masks: &[&Pixels]) -> Option<usize> {
    let mut counts = BTreeSet::new();
    for mask in masks {
        let is_number = |value: &&u32| **value != 0 && (**value != IGNORED || mask.values.contains(&(IGNORED - 1)));
        let numbers: Vec<_> = mask.values.iter().filter(is_number).collect();
        if numbers.last().is_some_and(|last| **last as usize != numbers.len()) {
            return None;
        }
        counts.insert(numbers.len());
    }
    counts.remove(&0);
    counts.last().copied().filter(|_| counts.len() > 1)
}

/// Colours with their names, from CVAT's lines of `name:r,g,b::` or from a table of `name,r,g,b`.
fn legend(tree: &Tree, folder: &str) -> Result<Vec<(u32, String)>, String> {
    let files: Vec<_> = names::files_named(&tree.others, &COLOUR_FILES).into_iter().map(|file| (file, ())).collect();
    let Some((file, ())) = names::nearest(&files, folder) else { return Ok(Vec::new()) };
    let blame = |why: String| format!("{}: {why}", quoted(&file.path));
    let entry = |line: &str| {
        let parts: Vec<_> = line.split([':', ',', ';', '\t', '|']).map(|part| part.trim().trim_matches('"')).collect();
        let channel = |at: usize| u8::try_from(fields::whole(parts[at])?).ok();
        let colour = |at: usize| Some(u32::from_be_bytes([0, channel(at)?, channel(at + 1)?, channel(at + 2)?]));
        (1..parts.len().saturating_sub(2)).find_map(|at| Some((colour(at)?, parts[at - 1].to_owned())))
    };
    let text = tree.text(file, MAX_SMALL_FILE).map_err(blame)?;
    let lines = fields::lines(&text).skip_while(|(_, line)| entry(line).is_none()).take(MAX_CLASSES + 1);
    lines
        .map(|(number, line)| entry(line).ok_or_else(|| blame(format!("line {number} has no name and colour"))))
        .collect()
}

/// Each split may have a list, but a value means one thing in the whole set.
fn read_names(tree: &Tree, folder: &str, needed: u32, legend: &[(u32, String)]) -> Result<Names, String> {
    let mut files: Vec<_> = names::files_named(&tree.others, &NAME_FILES).into_iter().map(|file| (file, ())).collect();
    files.retain(|(file, ())| legend.is_empty() || !paths::stem(&file.path).eq_ignore_ascii_case("labelmap"));
    let Some((nearest, ())) = names::nearest(&files, folder) else {
        return Ok((0..).zip(legend.iter().map(|(_, name)| name.clone())).collect());
    };
    let is_of_a_split =
        |path: &str| paths::name(path) == paths::name(&nearest.path) && tree.split_of_file(path).is_some();
    let mut all = BTreeMap::new();
    for (file, ()) in files.iter().filter(|(file, ())| file.path == nearest.path || is_of_a_split(&file.path)) {
        let parse = |text: String| match paths::has_extension(&file.path, &["csv"]) {
            true => names::parse_table(&text, needed),
            false => Ok(names::parse(&text, needed)),
        };
        let names = tree.text(file, MAX_SMALL_FILE).and_then(parse);
        for (value, name) in names.map_err(|why| format!("{}: {why}", quoted(&file.path)))? {
            let (known, other) = all.entry(value).or_insert((name.clone(), &file.path));
            if *known != name {
                return Err(format!(
                    "the mask value {value} is {} in {} and {} in {}; export all splits with one list of classes",
                    quoted(known),
                    quoted(other),
                    quoted(&name),
                    quoted(&file.path)
                ));
            }
        }
    }
    Ok(all.into_iter().map(|(value, (name, _))| (value, name)).collect())
}

//! One COCO file, streamed into as little memory as its boxes and shapes need.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io::{BufReader, Read},
};

use serde::Deserialize;
use serde_json::Value;

use super::{
    fields,
    index::{Rle, Runs, Shape},
    python_json::{NOT_A_NUMBER, PythonJson},
};

/// Four times COCO's own training annotations.
pub const MAX_BYTES: u64 = 2 << 30;

#[derive(Deserialize)]
pub struct CocoFile<const SHAPES: bool> {
    pub images: Option<Vec<Image>>,
    pub annotations: Option<Vec<Annotation<SHAPES>>>,
    pub categories: Option<Vec<Category>>,
}

/// With `SHAPES` unset, outlines are dropped as they are read.
pub fn parse<const SHAPES: bool>(file: &mut dyn Read) -> Result<CocoFile<SHAPES>, String> {
    let text = BufReader::with_capacity(1 << 16, PythonJson::new(file.take(MAX_BYTES)));
    serde_json::from_reader(text).map_err(|error| format!("it cannot be read as COCO ({:.200})", error.to_string()))
}

/// A number of any size, or text. `7`, `7.0` and `"7"` are one id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "Value")]
pub struct Id(pub i64);

impl From<Value> for Id {
    fn from(value: Value) -> Self {
        let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15).map(|it| it as i64);
        Self(value.as_i64().or(whole).or_else(|| value.as_str()?.trim().parse().ok()).unwrap_or_else(|| {
            let mut hash = DefaultHasher::new();
            text(&value).hash(&mut hash);
            hash.finish() as i64
        }))
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| fields::number(value.as_str()?)).filter(|number| number.abs() < NOT_A_NUMBER)
}

fn numbers(value: &Value) -> Option<Vec<f32>> {
    value.as_array()?.iter().map(|value| Some(number(value)? as f32)).collect()
}

#[derive(Deserialize)]
#[serde(from = "WrittenImage")]
pub struct Image {
    pub id: Id,
    pub name: String,
    pub width: Option<f64>,
    pub height: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenImage {
    id: Id,
    file_name: Value,
    /// LVIS has only this.
    coco_url: Value,
    width: Value,
    height: Value,
}

impl From<WrittenImage> for Image {
    fn from(WrittenImage { id, file_name, coco_url, width, height }: WrittenImage) -> Self {
        let name = text(if file_name.is_null() { &coco_url } else { &file_name });
        Self { id, name, width: number(&width), height: number(&height) }
    }
}

#[derive(Deserialize)]
#[serde(from = "WrittenCategory")]
pub struct Category {
    pub id: Id,
    pub name: String,
    pub parent: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenCategory {
    id: Value,
    name: Value,
    supercategory: Value,
}

impl From<WrittenCategory> for Category {
    fn from(WrittenCategory { id, name, supercategory }: WrittenCategory) -> Self {
        let name = Some(text(&name)).filter(|name| !name.is_empty()).unwrap_or_else(|| text(&id));
        Self { id: id.into(), name, parent: text(&supercategory) }
    }
}

#[derive(Deserialize)]
#[serde(from = "WrittenAnnotation")]
pub struct Annotation<const SHAPES: bool> {
    pub image: Id,
    pub category: Id,
    /// `None` if neither a box nor polygons give them.
    pub edges: Option<[f32; 4]>,
    pub is_crowd: bool,
    pub outline: Outline,
}

pub enum Outline {
    Absent,
    /// It merely traces the box.
    Rectangle,
    Drawn(Box<Shape>),
    Broken,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenAnnotation {
    image_id: Id,
    category_id: Id,
    bbox: Value,
    iscrowd: Value,
    segmentation: Value,
}

impl<const SHAPES: bool> From<WrittenAnnotation> for Annotation<SHAPES> {
    fn from(WrittenAnnotation { image_id, category_id, bbox, iscrowd, segmentation }: WrittenAnnotation) -> Self {
        let mut edges = match numbers(&bbox).as_deref() {
            Some(&[left, top, width, height]) => Some([left, top, left + width, top + height]),
            _ => None,
        };
        let mut outline = if SHAPES || edges.is_none() { outline(segmentation) } else { Outline::Absent };
        if let Outline::Drawn(shape) = &outline
            && !shape.polygons.is_empty()
        {
            let edges = *edges.get_or_insert_with(|| fields::bounds(shape.polygons.iter().flatten().copied()));
            if matches!(&shape.polygons[..], [only] if traces(only, edges)) {
                outline = Outline::Rectangle;
            }
        }
        let is_crowd = iscrowd == true || number(&iscrowd) == Some(1.0);
        Self { image: image_id, category: category_id, edges, is_crowd, outline }
    }
}

fn outline(segmentation: Value) -> Outline {
    let shape = match &segmentation {
        Value::Array(parts) => {
            // Some tools leave out the outer list.
            let is_flat = parts.first().is_some_and(|first| !first.is_array());
            let parts = if is_flat { std::slice::from_ref(&segmentation) } else { parts };
            let polygons: Option<Vec<_>> =
                parts.iter().map(|part| numbers(part).filter(|it| it.len() % 2 == 0)).collect();
            polygons.map(|mut polygons| {
                polygons.retain(|polygon| polygon.len() >= 6);
                Shape { polygons, ..Shape::default() }
            })
        }
        Value::Object(fields) if !fields.is_empty() => {
            let rle = Rle::deserialize(&segmentation).ok().filter(covers_its_size);
            rle.map(|rle| Shape { rle: Some(Box::new(rle)), ..Shape::default() })
        }
        _ => return Outline::Absent,
    };
    match shape {
        Some(Shape { polygons, rle: None, .. }) if polygons.is_empty() => Outline::Absent,
        Some(shape) => Outline::Drawn(Box::new(shape)),
        None => Outline::Broken,
    }
}

/// Whether its points are the box's four corners, give or take their rounding.
fn traces(polygon: &[f32], [left, top, right, bottom]: [f32; 4]) -> bool {
    let corners = [[left, top], [right, top], [right, bottom], [left, bottom]];
    let meet = |a: &[f32; 2], b: &[f32; 2]| (a[0] - b[0]).abs() <= 1.0 && (a[1] - b[1]).abs() <= 1.0;
    let (points, _) = polygon.as_chunks();
    points.iter().all(|point| corners.iter().any(|corner| meet(point, corner)))
        && corners.iter().all(|corner| points.iter().any(|point| meet(point, corner)))
}

/// A decoder would write past its picture, or leave part of it unset, if the runs did not add up.
fn covers_its_size(Rle { size: [height, width], counts }: &Rle) -> bool {
    let total = match counts {
        Runs::Plain(runs) => Some(runs.iter().map(|run| u64::from(*run)).sum()),
        Runs::Packed(text) => packed_total(text),
    };
    total == Some(u64::from(*height) * u64::from(*width))
}

/// Each run is signed, in letters of five bits from `0` up, and from the fourth on is relative to the last but one.
fn packed_total(text: &str) -> Option<u64> {
    let (mut total, mut runs, mut before) = (0, 0, [0_u32; 2]);
    let (mut value, mut bits) = (0_i64, 0);
    for letter in text.bytes() {
        let letter = letter.checked_sub(b'0').filter(|letter| *letter < 64 && bits < 40)?;
        value |= i64::from(letter & 0x1F) << bits;
        bits += 5;
        if letter & 0x20 == 0 {
            if letter & 0x10 != 0 {
                value |= -1 << bits;
            }
            let run = u32::try_from(value + if runs > 2 { before[0].into() } else { 0 }).ok()?;
            (total, runs, before) = (total + u64::from(run), runs + 1, [before[1], run]);
            (value, bits) = (0, 0);
        }
    }
    (bits == 0).then_some(total)
}

//! Pascal VOC: an XML file for each image.

use quick_xml::{Reader, escape::resolve_xml_entity, events::Event};

use super::{
    class_list, fields,
    found::{Classes, Found, Frame, Label, Labelled},
    index::{BoxKind, LabelBox, Task},
    lists,
    pairing::{ByName, ByStem},
    parallel, paths,
    summary::quoted,
    tree::{Entry, MAX_SMALL_FILE, Tree},
};

const EDGES: [&str; 4] = ["xmin", "ymin", "xmax", "ymax"];
const MAX_DEPTH: usize = 64;

#[derive(Debug, Default)]
struct Annotation {
    filename: String,
    size: [Option<f64>; 2],
    objects: Vec<Object>,
}

#[derive(Debug, Default)]
struct Object {
    name: String,
    edges: [Option<f32>; 4],
    is_difficult: bool,
}

enum Document {
    Voc(Result<Annotation, String>),
    Cvat,
    /// It is a bad label if it is named after an image.
    Other,
}

pub fn read<'a>(tree: &Tree<'a>) -> Option<Found<'a>> {
    let files = tree.with_extension(&["xml"]);
    let documents: Vec<_> = files.iter().copied().zip(parallel::map(&files, |file| open(tree, file))).collect();
    let voc = || documents.iter().filter(|(_, it)| matches!(it, Document::Voc(_))).map(|(file, _)| &*file.path);
    if voc().next().is_none() {
        let (file, _) = documents.iter().find(|(_, it)| matches!(it, Document::Cvat))?;
        let why = format!("CVAT XML is not read; export COCO or VOC in place of {}", quoted(&file.path));
        return Some(Found::foreign("cvat", tree.images.len().max(1), why));
    }
    let (by_stem, mut found) = (ByStem::new(tree, voc()), Found::new(Task::Detection, "voc"));
    let (mut paired, mut by_filename) = (Vec::new(), Vec::new());
    for (file, document) in &documents {
        let (file, images) = (&*file.path, by_stem.find(&file.path));
        match document {
            Document::Voc(Ok(annotation)) if images.len() == 1 => paired.push((file, images[0], annotation)),
            Document::Voc(Ok(annotation)) => by_filename.push((file, images, annotation)),
            Document::Voc(Err(why)) => found.leave_out(file, &images, why),
            Document::Cvat | Document::Other if images.is_empty() => {}
            Document::Cvat | Document::Other => {
                found.leave_out(file, &images, "it is not XML with the root `annotation`")
            }
        }
    }
    let mut is_taken = vec![false; tree.images.len()];
    paired.iter().for_each(|(_, image, _)| is_taken[*image] = true);
    for (file, tied, annotation) in by_filename {
        let mut named = ByName::new(tree, file).find(&annotation.filename);
        // A stale `filename` may be that of an image with a label of its own.
        named.retain(|image| !is_taken[*image] && (tied.is_empty() || tied.contains(image)));
        let images = if named.is_empty() { tied } else { named };
        paired.extend(found.only(tree, file, paths::stem(file), &images).map(|image| (file, image, annotation)));
    }

    let objects = || paired.iter().flat_map(|(_, _, annotation)| &annotation.objects);
    found.classes = Classes::sorted(objects().map(|object| &*object.name));
    let edges = |object: &Object| fields::bounds(object.edges.into_iter().flatten());
    let counts_from_one = objects().map(edges).all(|[left, top, ..]| left >= 1.0 && top >= 1.0);
    for (source, image, annotation) in paired {
        let boxes = annotation.objects.iter().map(|object| {
            let [left, top, right, bottom] = edges(object);
            // A click without a drag must not become a box of one pixel.
            let shift = f32::from(counts_from_one && fields::has_area([left, top, right, bottom]));
            let kind = if object.is_difficult { BoxKind::Difficult } else { BoxKind::Ordinary };
            LabelBox {
                class: found.classes.number(&object.name) as i32,
                edges: [left - shift, top - shift, right, bottom],
                kind,
            }
        });
        let (label, frame) = (Label::Boxes(boxes.collect()), Frame::declared(annotation.size[0], annotation.size[1]));
        found.labelled.push(Labelled { image, source, split: None, label, frame });
    }
    lists::apply(tree, &mut found);
    Some(found)
}

fn open(tree: &Tree, file: &Entry) -> Document {
    let text = tree.bytes(file, MAX_SMALL_FILE).and_then(|bytes| decode(&bytes));
    let glimpse = if text.is_err() { tree.glimpse(file, 4096) } else { String::new() };
    match root(text.as_ref().unwrap_or(&glimpse)).as_deref() {
        Some("annotation") => Document::Voc(text.and_then(|text| parse(&text))),
        Some("annotations") => Document::Cvat,
        _ => Document::Other,
    }
}

/// What is not Unicode says what it is, as files from Chinese Windows do.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let declared = || match Reader::from_reader(bytes).read_event() {
        Ok(Event::Decl(declaration)) => encoding_rs::Encoding::for_label(&declaration.encoding()?.ok()?),
        _ => None,
    };
    match str::from_utf8(bytes).err().and_then(|_| declared()).filter(|it| it.output_encoding() != encoding_rs::UTF_8) {
        Some(encoding) => Ok(encoding.decode(bytes).0.into_owned()),
        None => class_list::decode(bytes),
    }
}

fn lower_case(name: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(name.as_ref()).to_ascii_lowercase()
}

fn root(text: &str) -> Option<String> {
    let mut reader = Reader::from_str(text);
    loop {
        match reader.read_event().ok()? {
            Event::Start(tag) | Event::Empty(tag) => return Some(lower_case(tag.local_name())),
            Event::Eof => return None,
            _ => {}
        }
    }
}

fn parse(text: &str) -> Result<Annotation, String> {
    let broken = |why: &dyn ToString| format!("its XML is broken ({:.200})", why.to_string());
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let (mut annotation, mut object) = (Annotation::default(), Object::default());
    let (mut path, mut value) = (Vec::new(), String::new());
    loop {
        match reader.read_event().map_err(|why| broken(&why))? {
            Event::Start(_) if path.len() >= MAX_DEPTH => return Err(broken(&format!("over {MAX_DEPTH} levels deep"))),
            Event::Start(tag) => {
                path.push(lower_case(tag.local_name()));
                value.clear();
            }
            Event::Text(text) => value += &String::from_utf8_lossy(&text),
            Event::CData(text) => value += &String::from_utf8_lossy(&text),
            Event::GeneralRef(entity) => {
                let name = String::from_utf8_lossy(&entity);
                match (entity.resolve_char_ref().map_err(|why| broken(&why))?, resolve_xml_entity(&name)) {
                    (Some(letter), _) => value.push(letter),
                    (None, Some(text)) => value += text,
                    (None, None) => {
                        return Err(format!("it uses the XML entity {}, and those are not expanded", quoted(&name)));
                    }
                }
            }
            Event::End(_) => {
                let names: Vec<_> = path.iter().skip(1).map(String::as_str).collect();
                if names.is_empty() {
                    return Ok(annotation);
                }
                annotation.take(&names, value.trim(), &mut object)?;
                path.pop();
                value.clear();
            }
            Event::Eof => return Err(broken(&"it ends early")),
            _ => {}
        }
    }
}

impl Annotation {
    /// An element that has ended. Only an object's own name and box count, and not those of its parts.
    fn take(&mut self, path: &[&str], value: &str, object: &mut Object) -> Result<(), String> {
        match path {
            ["filename"] => self.filename = value.to_owned(),
            ["size", "width"] => self.size[0] = fields::number(value),
            ["size", "height"] => self.size[1] = fields::number(value),
            ["object", "name"] => object.name = value.to_owned(),
            ["object", "difficult"] => {
                object.is_difficult = fields::number(value) == Some(1.0) || value.eq_ignore_ascii_case("true");
            }
            ["object", "bndbox", edge] => {
                if let Some(at) = EDGES.iter().position(|known| known == edge) {
                    let number = fields::number(value)
                        .ok_or_else(|| format!("`{edge}` is {}, which is no number", quoted(value)))?;
                    object.edges[at] = Some(number as f32);
                }
            }
            ["object"] if object.name.is_empty() => return Err("an object has no `name`".to_owned()),
            ["object"] if object.edges.contains(&None) => {
                return Err(format!(
                    "the object {} has no `bndbox` with `xmin`, `ymin`, `xmax` and `ymax`",
                    quoted(&object.name)
                ));
            }
            ["object"] => self.objects.push(std::mem::take(object)),
            _ => {}
        }
        Ok(())
    }
}

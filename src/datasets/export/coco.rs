//! COCO's `annotations.json`, written as the images come.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use serde_json::{Value, json};

use super::{Classes, Part};
use crate::datasets::index::{BoxKind, LabelBox, Row};

pub(super) struct Coco {
    out: BufWriter<File>,
    first_id: usize,
    images: Vec<(String, u32, u32)>,
    boxes: usize,
}

impl Coco {
    pub fn create(path: &Path, first_id: u8) -> io::Result<Self> {
        let mut out = BufWriter::new(File::create_new(path)?);
        // pycocotools cannot score against a file without `info`.
        out.write_all(br#"{"info": {}, "licenses": [], "annotations": ["#)?;
        Ok(Self { out, first_id: first_id.into(), images: Vec::new(), boxes: 0 })
    }

    pub fn add<'a>(
        &mut self,
        name: String,
        row: &Row,
        boxes: impl Iterator<Item = (usize, &'a LabelBox)>,
        part: Part,
    ) -> io::Result<()> {
        self.images.push((name, row.width, row.height));
        // NVIDIA's loaders would train on a crowd as on one object. Scoring neither rewards nor punishes it.
        for (class, label) in boxes.filter(|(_, label)| part == Part::Val || label.kind != BoxKind::Ignored) {
            let [left, top, right, bottom] = label.edges;
            let (width, height) = (right - left, bottom - top);
            let crowd = u8::from(part == Part::Val && label.kind != BoxKind::Ordinary);
            let comma = if self.boxes > 0 { "," } else { "" };
            self.boxes += 1;
            let (id, image, category, area) = (self.boxes, self.images.len(), class + self.first_id, width * height);
            write!(self.out, r#"{comma}{{"id":{id},"image_id":{image},"category_id":{category},"iscrowd":{crowd},"#)?;
            writeln!(self.out, r#""bbox":[{left},{top},{width},{height}],"area":{area}}}"#)?;
        }
        Ok(())
    }

    pub fn finish(mut self, classes: &Classes) -> io::Result<()> {
        self.out.write_all(br#"], "images": ["#)?;
        for (id, (name, width, height)) in (1..).zip(&self.images) {
            let image = json!({ "id": id, "file_name": name, "width": width, "height": height });
            writeln!(self.out, "{}{image}", if id > 1 { "," } else { "" })?;
        }
        let category = |(id, name)| json!({ "id": id, "name": name });
        let categories: Value = (self.first_id..).zip(classes.written()).map(category).collect();
        writeln!(self.out, r#"], "categories": {categories}}}"#)?;
        self.out.flush()
    }
}

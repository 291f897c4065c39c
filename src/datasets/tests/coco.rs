use super::*;
use crate::datasets::index::Runs;

/// Each annotation is of the first image and of category 1, unless it says otherwise.
pub fn coco(names: &[&str], categories: Value, annotations: Vec<Value>) -> String {
    let image = |(at, name): (usize, &&str)| json!({"id": (1_u64 << 60) + at as u64, "file_name": name});
    let fill = |mut annotation: Value| {
        for (key, value) in
            [("image_id", json!(1_u64 << 60)), ("category_id", json!(1)), ("bbox", json!([10, 20, 30, 5]))]
        {
            annotation.as_object_mut().unwrap().entry(key).or_insert(value);
        }
        annotation
    };
    let (images, annotations): (Vec<_>, Vec<_>) =
        (names.iter().enumerate().map(image).collect(), annotations.into_iter().map(fill).collect());
    json!({"annotations": annotations, "images": images, "categories": categories}).to_string()
}

pub fn cats() -> Value {
    json!([{"id": 1, "name": "cat"}])
}

fn with(annotations: Vec<Value>) -> Set {
    let set = Set::new();
    set.images("a.jpg|b.jpg").file("result.json", coco(&["a.jpg", "b.jpg"], cats(), annotations));
    set
}

#[test]
fn ids_are_local_to_their_file_and_roboflows_parent_is_dropped_by_id() {
    let categories = json!([
        {"id": 0, "name": "cat", "supercategory": "none"}, {"id": 1, "name": "dog", "supercategory": "cat"},
        {"id": 7, "name": "cat", "supercategory": "cat"}, {"id": 9, "name": "emu", "supercategory": "emu"},
    ]);
    let set = Set::new();
    set.images("train/a.jpg|train/b.jpg|valid/a.jpg");
    set.file(
        "train/_annotations.coco.json",
        coco(&["a.jpg", "b.jpg"], categories, vec![json!({}), json!({"category_id": "7"})]),
    );
    let other = coco(
        &["a.jpg"],
        json!([{"id": 0, "name": "cat"}]),
        vec![json!({"category_id": 0.0}), json!({"category_id": 0, "iscrowd": 1})],
    );
    let reading = set.file("valid/_annotations.coco.json", utf16(&other)).read();
    assert_eq!((&*reading.classes(), &*reading.splits()), ("coco: dog 1, cat 2, emu 0", "train 2, val 1"));
    assert_eq!(reading.boxes("valid/a.jpg"), "[[1,10,20,40,25,0],[1,10,20,40,25,2]]");
}

#[test]
fn a_file_name_is_matched_by_its_longest_ending_and_ties_are_reported() {
    let set = Set::new();
    set.images("x/a.jpg|y/a.jpg|x/b.jpg|y/b.jpg|x/c d.jpg|train2017/e.jpg|val2017/e.jpg|train2017/f.jpg");
    let names = ["C:\\me\\y\\a.jpg", "b.jpg", "/data/upload/c%20d.jpg", "e.jpg", "f.jpg"];
    let reading = set.file("annotations/instances_val2017.json", coco(&names, cats(), vec![json!({})])).read();
    let labelled: Vec<_> = reading.rows.iter().filter(|row| row.split.is_some()).map(|row| &row.image).collect();
    assert_eq!(labelled, ["val2017/e.jpg", "x/c d.jpg", "y/a.jpg"]);
    reading.reports("annotations/instances_val2017.json", "fits several images: `x/b.jpg`, `y/b.jpg`");
}

#[test]
fn outlines_make_it_segmentation_unless_they_only_trace_boxes() {
    let outlined = |segmentation: Value| with(vec![json!({"segmentation": segmentation})]);
    for traced in [json!([]), json!([[]]), json!(null), json!([[10, 20, 40, 20, 40, 25, 10, 25, 10, 20]])] {
        assert_eq!(outlined(traced).read().header.task, Some(Task::Detection));
    }
    let set = outlined(json!([[10, 20, 40, 20, 40, 25], [1, 1, 2, 2, 1, 2]]));
    assert_eq!(set.read().reports("result.json", "object_detection").classes(), "coco: background 2, cat 1");
    assert_eq!(set.read().row("a.jpg").shapes[0].polygons.len(), 2);
    assert_eq!(set.read_for(Task::Detection).classes(), "coco: cat 1");
    with(vec![json!({})]).read_for(Task::Segmentation).refuses("those found are for object_detection");
}

#[test]
fn runs_must_fill_their_image_and_crowds_are_ignored() {
    let runs = |size: [u32; 2], counts: Value| json!({"segmentation": {"size": size, "counts": counts}});
    let mut crowd = runs([50, 100], json!([4000, 1000]));
    crowd["iscrowd"] = json!(true);
    // pycocotools packs the runs 1010, 5, 45, 3 and 3937 so.
    let reading = with(vec![runs([50, 100], json!("bo05]1Ndi3")), crowd]).read();
    let shapes: Vec<_> =
        reading.row("a.jpg").shapes.iter().map(|it| (it.class, it.rle.clone().unwrap().counts)).collect();
    assert_eq!(shapes, [(-1, Runs::Plain(vec![4000, 1000])), (1, Runs::Packed("bo05]1Ndi3".to_owned()))]);
    with(vec![runs([50, 100], json!("bo05"))]).read_for(Task::Segmentation).refuses("runs that fill their size");
    with(vec![runs([10, 10], json!([50, 50]))]).read().refuses("the `size` of its runs");
}

#[test]
fn a_bad_annotation_spoils_its_image_and_a_broken_file_the_set() {
    with(vec![json!({"category_id": 5})]).read().refuses("image `a.jpg`: `categories` lacks the `category_id` 5");
    with(vec![json!({}), json!({"image_id": 3})]).read().reports("result.json", "`image_id` of 1 annotation");
    let captions = coco(&["a.jpg"], json!([]), vec![json!({"caption": "a cat", "bbox": null})]);
    assert_eq!(with(vec![json!({})]).file("text.json", captions).read().classes(), "coco: cat 1");
    let text = coco(&["a.jpg"], cats(), vec![json!({"area": 123})]);
    assert_eq!(with(vec![]).file("result.json", text.replace("123", "-Infinity")).read().classes(), "coco: cat 1");
    with(vec![]).file("result.json", text.replace("[10,", "[NaN,")).read().refuses("no `bbox` of four numbers");
    with(vec![])
        .file("result.json", &text[..text.len() - 9])
        .read()
        .refuses("`result.json`: it cannot be read as COCO");
    let long = format!("\"{}\"", "x".repeat(9 << 20));
    with(vec![]).file("result.json", text.replace("\"cat\"", &long)).read().refuses("larger than 8 MiB");
    Set::new().file("result.json", text).read().refuses("labels but no images");
}

#[test]
fn an_object_with_only_a_box_is_never_background_and_many_make_it_detection() {
    let mixed = |outlined: usize| {
        let mut annotations = vec![json!({"segmentation": [[10, 20, 40, 20, 40, 25]]}); outlined];
        annotations.push(json!({"segmentation": [], "image_id": (1_u64 << 60) + 1}));
        with(annotations)
    };
    let reading = mixed(18).read();
    assert_eq!(reading.reports(".", "1 of 19 objects, so it is read for detection").classes(), "coco: cat 19");
    for reading in [mixed(19).read(), mixed(1).read_for(Task::Segmentation)] {
        let shape = &reading.reports(".", "neither learnt nor scored").row("b.jpg").shapes[0];
        assert_eq!((shape.class, &shape.polygons[0][..]), (-1, &[10., 20., 40., 20., 40., 25., 10., 25.][..]));
    }
}

//! VOC, YOLO and KITTI.

use super::*;

pub fn object(name: &str, [left, top, right, bottom]: [f32; 4], more: &str) -> String {
    let edges = format!("<xmax>{right}</xmax><xmin>{left}</xmin><ymax> {bottom} </ymax><ymin>{top}</ymin>");
    format!("<object>{more}<bndbox>{edges}</bndbox><name> {name} </name></object>")
}

pub fn voc(inside: &str) -> String {
    format!("<?xml version=\"1.0\"?>\n<annotation>{inside}</annotation>")
}

fn cat() -> String {
    object("cat", [0.0, 5.0, 20.0, 30.0], "")
}

#[test]
fn voc_gives_an_objects_own_box_clipped_to_its_image() {
    let part = "<part><name>head</name><bndbox><xmin>7</xmin></bndbox></part><difficult>1</difficult>";
    let objects = [
        object("R&amp;D &#233;", [0.0, 2.5, 120.0, 9.0], part),
        object("cat", [9.0, 9.0, 3.0, 4.0], ""),
        object("cat", [4.0, 4.0, 4.0, 9.0], ""),
    ];
    let set = Set::new();
    set.images("pics/a.jpg|pics/b.jpg|pics/c.jpg").file("any/b.xml", utf16(&voc("")));
    set.file("any/a.XML", voc(&format!("<size><width>0</width><height>0</height></size>{}", objects.concat())));
    let reading = set.read();
    assert_eq!((&*reading.classes(), reading.summary.images), ("voc: R&D é 1, cat 1", 2));
    assert_eq!(reading.boxes("pics/a.jpg"), "[[0,0,2.5,100,9,1],[1,3,4,9,9,0]]");
    reading.reports("any/a.XML", "a box has no area").reports("pics/c.jpg", "no label");
}

#[test]
fn voc_counts_from_one_only_if_no_minimum_in_the_set_is_below() {
    let set = Set::new();
    let objects = object("cat", [1.0, 5.0, 20.0, 30.0], "") + &object("cat", [7.0; 4], "");
    set.images("a.jpg|b.jpg").file("a.xml", voc(&objects));
    assert_eq!(set.read().boxes("a.jpg"), "[[0,0,4,20,30,0]]");
    assert_eq!(set.file("b.xml", voc(&cat())).read().boxes("a.jpg"), "[[0,1,5,20,30,0]]");
}

#[test]
fn voc_pairs_by_stem_and_then_by_filename() {
    let named = |name: &str| voc(&format!("<filename>{name}</filename><path>/x/c.jpg</path>{}", cat()));
    let set = Set::new();
    set.images("JPEGImages/a.jpg|JPEGImages/b.jpg|JPEGImages/c.jpg|AnnotationsVisualization/a.jpg");
    set.file("Annotations/a.xml", named("c.jpg"))
        .file("Annotations/x.xml", named("b"))
        .file("Annotations/0.xml", named("a.jpg"));
    let reading = set.read();
    assert_eq!(reading.rows.iter().map(|row| row.boxes.len()).collect::<Vec<_>>(), [1, 1, 0]);
    reading.reports("Annotations/0.xml", "no image");
}

#[test]
fn vocs_lists_give_splits() {
    let set = Set::new();
    for number in 0..10 {
        set.images(&format!("JPEGImages/{number}.jpg")).file(&format!("Annotations/{number}.xml"), voc(&cat()));
    }
    let lists = |name: &str, text: &str| set.file(&format!("ImageSets/{name}.txt"), text).read().splits();
    lists("Segmentation/val", "0\n1\n2\n3\n");
    lists("Main/cat_val", "0 1\n1 -1\n");
    lists("Main/test", "\u{feff}5\r\n6\r\n7\r\n\r\n8\r\n9\r\n");
    assert_eq!(lists("Main/trainval", "0\n1\n2\n3\n4\n"), "train 4, val 1, test 5");
    assert_eq!(lists("Main/val", "3\n4\n"), "train 3, val 2, test 5");
    assert_eq!(lists("Main/train", "0\n1\n2\n"), "train 3, val 2, test 5");
}

#[test]
fn bad_xml_is_left_out_and_no_entity_is_expanded() {
    let set = Set::new();
    for number in 0..80 {
        set.images(&format!("{number}.jpg")).file(&format!("{number}.xml"), voc(&cat()));
    }
    let entity = format!(
        "<!DOCTYPE a [<!ENTITY e \"dog\">]><annotation>{}</annotation>",
        object("&e;", [1.0, 1.0, 5.0, 5.0], "")
    );
    set.file("0.xml", entity).file("1.xml", "<annotation><object>").file("2.xml", "");
    let reading = set.file("3.xml", voc(&cat().replace(">20<", ">NaN<"))).read();
    assert_eq!((&*reading.classes(), reading.summary.problem_count), ("voc: cat 76", 4));
    reading
        .reports("0.xml", "not expanded")
        .reports("1.xml", "broken")
        .reports("2.xml", "not XML")
        .reports("3.xml", "`xmax` is `NaN`");
    let large = voc(&" ".repeat(16 << 20));
    set.file("4.xml", large).read().reports("4.xml", "larger than 16 MiB").refuses("5 of 80 images");
}

#[test]
fn xml_is_read_in_the_encoding_that_it_declares() {
    let text = voc(&object("猫狗", [0.0, 0.0, 5.0, 5.0], "")).replace("?>", " encoding=\"GBK\"?>");
    assert_eq!(
        Set::new().images("a.jpg").file("a.xml", encoding_rs::GBK.encode(&text).0).read().classes(),
        "voc: 猫狗 1"
    );
}

#[test]
fn layouts_that_are_not_read_are_named_and_never_taken_for_classes() {
    let set = || {
        let set = Set::new();
        set.images("day/a.jpg|night/b.jpg");
        set
    };
    set()
        .file("annotations.xml", "<annotations><image/></annotations>")
        .read()
        .refuses("CVAT XML is not read; export COCO or VOC");
    let labelme = json!({"shapes": [], "imagePath": "a.jpg"}).to_string();
    set().file("day/a.json", labelme).read().refuses("LabelMe JSON is not read; export COCO or VOC");
    Set::new().file("a.xml", voc(&cat())).read().refuses("labels but no images");
}

#[test]
fn a_given_type_wins_and_otherwise_the_other_reading_is_named() {
    let set = Set::new();
    set.images("cat/a.jpg|dog/b.jpg").file("cat/a.xml", voc(&cat())).file("dog/b.xml", voc(&cat()));
    assert_eq!(set.read().reports(".", "give the type image_classification").classes(), "voc: cat 2");
    assert_eq!(set.read_for(Task::Classification).classes(), "class_folders: cat 1, dog 1");
}

const BOX: &str = "0 0.5 0.5 0.2 0.4\n";

#[test]
fn yolos_labels_are_found_in_each_arrangement() {
    for (images, labels) in
        [("S/images", "S/labels"), ("images/S", "labels/S"), ("obj_S_data", "obj_S_data"), ("S_images", "S_labels")]
    {
        let set = Set::new();
        for (split, label) in [("train", BOX), ("valid", "1 0.1 0.1 0.2 0.2\n0 0.1 0.1 0.2 0.2")] {
            set.images(&format!("{}/a.jpg", images.replace('S', split)))
                .file(&format!("{}/a.TXT", labels.replace('S', split)), label);
        }
        let reading = set.read();
        assert_eq!((&*reading.classes(), &*reading.splits()), ("yolo: 0 2, 1 1", "train 1, val 1"), "{images}");
        assert_eq!(reading.boxes(&format!("{}/a.jpg", images.replace('S', "train"))), "[[0,40,15,60,35,0]]");
    }
}

#[test]
fn yolos_lines_are_boxes_polygons_or_keypoints_however_they_are_saved() {
    let read = |text: &[u8], yaml: &str| Set::new().images("a.jpg").file("a.txt", text).file("data.yaml", yaml).read();
    for text in [
        "\u{feff}\r\n0\t0.5\t0.5\t0.2\t0.4 \r\n",
        "0,0.5,0.5,0.2,0.4",
        "0;0,5;0,5;0,2;0,4",
        "class x y w h\n0.0 5e-1 .5 0.2 0.4 # a cat",
        "0 0.4 0.3 0.6 0.5 0.5 0.7",
        "0 0.4 0.3 0.6 0.5 0.5 0.7 0.5 0.6 0.5 0.5 0.5 0.4 0.45 0.4",
    ] {
        assert_eq!(read(text.as_bytes(), "").boxes("a.jpg"), "[[0,40,15,60,35,0]]", "{text}");
    }
    assert_eq!(read(&utf16(BOX), "").boxes("a.jpg"), "[[0,40,15,60,35,0]]");
    let pose = read(b"0 0.5 0.5 0.2 0.4 0.9 0.9 2 0.1 0.1 2", "names: [a]\nkpt_shape: [2, 3]");
    assert_eq!(pose.boxes("a.jpg"), "[[0,40,15,60,35,0]]");
    read(b"0 0.5 0.5 0.2 0.4 0.93", "").refuses("six fields, as predictions and tracks do");
    read(b"0 50 25 20 20", "").refuses("is in pixels");
    read(b"", "").refuses("every label file is empty");
}

#[test]
fn yolos_names_come_from_the_nearest_list() {
    let read = |file: &str, text: &str| {
        let set = Set::new();
        set.images("images/a.jpg").file("labels/a.txt", format!("{BOX}2 0.5 0.5 1 1")).file(file, text).read()
    };
    for (file, text) in [
        ("data.yaml", "nc: 3\nnames: ['label', no, 007]"),
        ("x/set.YML", "\u{feff}names:\r\n  2: 007\r\n  0: label\r\n  1: no\r\n"),
        ("obj.names", "label\nno\n007\n"),
        ("labels/classes.txt", "Classes:\r\n\r\nlabel\r\nno \r\n007"),
        ("classes.txt", "0 label\n1 no\n2 007"),
    ] {
        assert_eq!(read(file, text).classes(), "yolo: label 1, no 0, 007 1", "{text}");
    }
    assert_eq!(
        read("labels/classes.txt", "cat").reports("labels/classes.txt", "no name for `2`").classes(),
        "yolo: cat 1, 2 1"
    );

    let set = Set::new();
    set.images("train/a.jpg|val/a.jpg").file("train/a.txt", BOX).file("val/a.txt", "1 0.5 0.5 0.2 0.4");
    set.file("train/classes.txt", "cat\ndog").file("val/classes.txt", "dog\ncat");
    assert_eq!(set.read().classes(), "yolo: cat 2, dog 0");
}

#[test]
fn yolos_listed_paths_are_hints() {
    let splits = |file: &str, text: &str| {
        let set = Set::new();
        for (folder, number) in ["one", "two"].into_iter().flat_map(|folder| (0..5).map(move |number| (folder, number)))
        {
            set.images(&format!("{folder}/images/{number}.jpg")).file(&format!("{folder}/labels/{number}.txt"), BOX);
        }
        let summary = set.file(file, text).read();
        format!("{}, held out {}", summary.splits(), summary.summary.held_out)
    };
    let yaml = |paths: &str| splits("data.yaml", &format!("names: [a]\n{paths}"));
    assert_eq!(yaml("train: ../one/images\nval: C:\\me\\two\\images\\"), "train 5, val 5, held out 0");
    assert_eq!(yaml("train: [one/images, two]\nval: one/images"), "train 8, val 2, held out 2");
    assert_eq!(yaml("train: ../train/images\nval: ../valid/images"), "train 8, val 2, held out 2");
    assert_eq!(splits("valid.txt", "data/two/images/3.jpg\n"), "train 9, val 1, held out 0");
}

#[test]
fn a_handful_of_images_with_a_class_each_still_has_one_to_validate_on() {
    let set = Set::new();
    for number in 1..=3 {
        set.images(&format!("{number}.jpg")).file(&format!("{number}.txt"), format!("{BOX}{number} 0.5 0.5 1 1"));
    }
    assert_eq!(set.read().splits(), "train 2, val 1");
}

#[test]
fn only_in_yolo_is_an_image_without_a_label_file_a_negative() {
    let set = Set::new();
    set.numbered("train/images", 4)
        .numbered("test/images", 1)
        .file("train/labels/0.txt", BOX)
        .file("train/labels/1.txt", "");
    let reading = set.file("train/labels/gone.txt", BOX).file("train/labels.cache", "x").read();
    assert_eq!((reading.summary.images, reading.summary.unlabelled), (4, 1));
    reading.reports("train/images", "2 images with no label file").reports("train/labels/gone.txt", "no image");
}

#[test]
fn kitti_has_names_with_spaces_scores_and_regions_to_ignore() {
    let line =
        |name: &str, score: &str| format!("{name} 0.00 0 -1.5 10 20 30.5 40 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5{score}\r\n");
    let set = Set::new();
    set.images("training/image_2/0.png|training/image_3/0.png|testing/image_2/0.png|testing/image_2/1.png");
    set.file(
        "training/label_2/0.txt",
        [line("Car", ""), line("traffic light", " 0.9"), line("sign 30", ""), line("DontCare", "")].concat(),
    );
    set.file("training/label_2/1.txt", line("Car", "")).file("training/calib/0.txt", line("P0:", ""));
    let reading = set.read();
    assert_eq!((&*reading.classes(), reading.summary.images), ("kitti: Car 1, sign 30 1, traffic light 1", 1));
    let expected = "[[0,10,20,30.5,40,0],[2,10,20,30.5,40,0],[1,10,20,30.5,40,0],[-1,10,20,30.5,40,2]]";
    assert_eq!(reading.reports("training/label_2/1.txt", "no image").boxes("training/image_2/0.png"), expected);
    assert_eq!(Set::new().images("images/a.jpg").file("labels/a.txt", line("7", "")).read().classes(), "kitti: 7 1");
}

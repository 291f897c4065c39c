//! Class folders, CSV, and holding out.

use super::*;

#[test]
fn class_folders_are_found_at_any_depth_and_only_real_ones_are_classes() {
    let set = Set::new();
    set.images("repo/data/cat/1.JPG|repo/data/cat/deep/er/2.jpg|repo/data/Big Dog/1.jpeg|repo/data/loose.jpg")
        .images("repo/data/.ipynb_checkpoints/1.jpg|repo/docs/figure.png")
        .file("repo/data/empty/notes.txt", "");
    let reading = set.read();
    assert_eq!(reading.classes(), "class_folders: Big Dog 1, cat 2");
    assert_eq!((reading.summary.images, reading.summary.unlabelled), (3, 2));
    assert_eq!(reading.reports("repo/data/loose.jpg", "no label").row("repo/data/loose.jpg").split, None);
}

#[test]
fn splits_have_many_names_and_their_classes_are_joined_by_name() {
    for [train, val, test] in [
        ["train", "val", "test"],
        ["x/Training", "x/VALID", "x/testing"],
        ["images_train", "images_val", "images_test"],
        ["seg_train/seg_train", "validation set", "test/images"],
        ["chest_train", "chest_val", "chest_test"],
        ["images", "images_val", "images_test"],
    ] {
        let set = Set::new();
        set.images(&format!(
            "{train}/ant/1.jpg|{train}/bee/1.jpg|{val}/bee/a/1.jpg|{val}/bee/b/1.jpg|{test}/cow/1.jpg"
        ));
        let reading = set.read();
        assert_eq!(reading.classes(), "class_folders: ant 1, bee 3, cow 1", "{train}");
        assert_eq!((&*reading.splits(), reading.summary.held_out), ("train 2, val 2, test 1", 0), "{train}");
    }
}

#[test]
fn a_class_may_be_named_like_a_split_or_a_mask() {
    for (paths, classes) in [
        ("bus/1.jpg|train/1.jpg", "bus 1, train 1"),
        ("invalid/1.jpg|valid/1.jpg", "invalid 1, valid 1"),
        ("train/bus/1.jpg|train/train/1.jpg", "bus 1, train 1"),
        ("cat/1.jpg|dog/1.jpg|test/1.jpg", "cat 1, dog 1"),
        ("flask/1.jpg|test tubes/1.jpg", "flask 1, test tubes 1"),
        ("with_mask/1.jpg|without_mask/1.jpg", "with_mask 1, without_mask 1"),
        ("face/1.jpg|mask/1.jpg", "face 1, mask 1"),
    ] {
        let reading = Set::new().images(paths).read();
        assert_eq!(
            (reading.classes(), &*reading.splits()),
            (format!("class_folders: {classes}"), "train 2"),
            "{paths}"
        );
    }
    assert_eq!(Set::new().images("cat/train/1.jpg|cat/val/1.jpg|dog/train/1.jpg").read().splits(), "train 2, val 1");
}

#[test]
fn a_class_list_gives_the_order_and_in_taos_formats_empty_classes_too() {
    let set = Set::new();
    set.images("images_train/cat/1.jpg|images_train/dog/1.jpg").file("classes.txt", utf16("dog\nemu\n\ncat"));
    assert_eq!(set.read().classes(), "class_folders: dog 1, cat 1");
    let declared = Declared { task: Some(Task::Classification), is_tao: true };
    assert_eq!(set.read_as(declared).classes(), "class_folders: dog 1, emu 0, cat 1");
}

#[test]
fn what_cannot_be_trained_on_says_what_was_found() {
    Set::new().numbered("cat", 3).read().refuses("one class; classification needs two. Found only `cat`");
    Set::new().read().refuses("no images and no labels: found no files");
    for paths in [
        "1.jpg|2.jpg",
        "images/1.jpg|images/2.jpg",
        "train/1.jpg|test/1.jpg",
        "images/1.jpg|labels/x.jpg",
        "left/1.jpg|gtFine/x.jpg",
    ] {
        let reading = Set::new().images(paths).file("a.tfrecord", "").read();
        reading.refuses("no labels: found 2 images and 1 .tfrecord file");
        assert_eq!((reading.header.task, reading.rows.len(), reading.summary.problem_count), (None, 2, 1), "{paths}");
    }
    let set = Set::new();
    set.numbered("cat", 2).numbered("dog", 2);
    set.read_for(Task::Detection).refuses("those found are for image_classification, in the layout class_folders");
}

#[test]
fn a_fifth_is_held_out_with_every_class_on_both_sides_whatever_wraps_the_set() {
    let held = |wrapper: &str| {
        let set = Set::new();
        for (class, count) in [("a", 61), ("b", 2), ("c", 1), ("d", 36)] {
            set.numbered(&format!("{wrapper}{class}"), count);
        }
        let rows = set.read().rows.into_iter().filter(|row| row.held_out && row.split == Some(Split::Val));
        rows.map(|row| row.image[wrapper.len()..].to_owned()).collect::<Vec<_>>()
    };
    let chosen = held("");
    assert_eq!(
        ["a", "b", "c", "d"].map(|class| chosen.iter().filter(|it| it.starts_with(class)).count()),
        [12, 1, 0, 7]
    );
    assert_eq!(chosen, held("pets/train/"));
    assert_eq!(Set::new().numbered("val/a", 5).numbered("val/b", 5).read().splits(), "val 10");
    let set = Set::new();
    set.numbered("train/a", 5).numbered("train/b", 5).numbered("test/a", 1);
    assert_eq!(set.read().splits(), "train 8, val 2, test 1");
}

#[test]
fn copies_are_held_out_together_and_reported_across_given_splits() {
    let set = Set::new();
    for number in 0..10 {
        // Past the part that is compared first, only the start differs.
        let long = [jpeg(1, number), vec![7; 5000]].concat();
        set.file(&format!("a/{number}.jpg"), &long).file(&format!("a/{number} copy.jpg"), &long);
        set.images(&format!("b/{number}_jpg.rf.aa.jpg|b/{number}_jpg.rf.bb.jpg"));
    }
    let reading = set.read();
    assert_eq!((&*reading.splits(), reading.summary.problem_count), ("train 32, val 8", 0));
    assert!(reading.rows.chunks(2).all(|pair| pair[0].split == pair[1].split));

    let set = Set::new();
    set.images("train/b/1.jpg").file("train/a/1.jpg", jpeg(1, 77)).file("val/a/2.jpg", jpeg(1, 77));
    assert_eq!(set.read().reports("val/a/2.jpg", "duplicate of `train/a/1.jpg`").splits(), "train 2, val 1");
}

fn table(text: impl AsRef<[u8]>) -> Reading {
    Set::new().images("photos/007.jpg|photos/b.PNG|photos/c d.jpg").file("labels.CSV", text).read()
}

#[test]
fn a_table_is_read_however_it_is_saved() {
    let plain = "file,label\n007.jpg,01\nb.PNG,big cat\nc d.jpg,01\n";
    for text in [
        plain,
        "007,01\nb,big cat\nc d,01",
        "\u{feff}Label;Image\r\n01;photos\\007.jpg\r\n\r\n;\r\nbig cat ;C:\\x\\B.png\r\n\"01\";c d.jpg\r\n",
        "My pets\t\nsaved today\n\nid\tbreed\n007\t01\nb\tbig cat\nc d\t01\n",
        "sep=;\nname;size;Class Name;class_id\n007.jpg;1,5;01;0\nb.PNG;2;big cat;1\nc d.jpg;3;01;0\n",
        ",file,breed\n0,007.jpg,01\n1,b.PNG, \"big cat\"\n2,c d.jpg,01\n",
        "file,01,note,big cat\n007.jpg,1,,\nb.PNG,0,odd,TRUE\nc\u{a0}d.jpg,1.0,,0\n",
        "filename, big cat, 01\n007.jpg, 0, 1\nb.PNG, 1, 0\nc d.jpg, 0, 1\n",
    ] {
        let reading = table(text);
        assert_eq!((&*reading.classes(), reading.summary.problem_count), ("csv: 01 2, big cat 1", 0), "{text}");
    }
    assert_eq!(table(utf16(plain)).classes(), "csv: 01 2, big cat 1");
}

#[test]
fn a_table_that_is_no_classification_says_why() {
    table("file,age,breed\n007.jpg,1,a\nb.PNG,2,b\n").refuses("which of `age`, `breed` holds the label?");
    table("filename, a, b\n007.jpg, 1, 1\nb.PNG, 1, 0\n").refuses("several labels for one image are not supported");
    table("007.jpg,a\n007.jpg,b\nb.PNG,b\n").refuses("several labels for one image are not supported");
    table("x.jpg,a\ny.jpg,b\n").refuses("labels but no images");
    for text in ["filename,class,xmin,ymin,xmax,ymax\n007.jpg,a,1,2,3,4\nb.PNG,b,1,2,3,4\n", "007.jpg,1,2,3,4,a\n"] {
        assert_eq!(table(text).refuses("boxes, for object detection").summary.images, 0);
    }
}

#[test]
fn kaggles_tables_label_only_their_own_split() {
    let set = Set::new();
    set.numbered("train", 10).numbered("test", 10).file("sample_submission.csv", "id,label\n0,0\n1,0\n");
    let rows: String = (0..11).map(|number| format!("{},{number}\n", number % 2)).collect();
    set.file("train.csv", format!("label,id\n{rows}")).file("test.csv", "id\n0\n1\n");
    let reading = set.read();
    assert_eq!((&*reading.classes(), &*reading.splits()), ("csv: 0 5, 1 5", "train 8, val 2"));
    assert_eq!(reading.reports("train.csv", "no image `10`").row("test/1.jpg").split, None);
    assert_eq!(table("file,breed,split\n007.jpg,a,Train\nb.PNG,b,train\nc d.jpg,a,valid\n").splits(), "train 2, val 1");
}

#[test]
fn a_stray_file_does_not_hide_class_folders() {
    let set = Set::new();
    set.numbered("cat", 25)
        .numbered("dog", 25)
        .file("sizes.csv", "file,a,b\ncat/0.jpg,3,4\ncat/1.jpg,5,6\ncat/2.jpg,5,6\n");
    set.file("cat/0.txt", "0 0.5 0.5 1 1").file("dog/0.txt", "a good dog");
    let reading = set.read();
    assert_eq!(reading.reports(".", "layout yolo").classes(), "class_folders: cat 25, dog 25");
}

#[test]
fn classes_that_differ_in_case_or_are_never_trained_are_reported() {
    let reading = table("file,label\n007.jpg,dog\nb.PNG,Dog\nc d.jpg,cat\n");
    assert_eq!(reading.reports(".", "kept apart: `Dog`, `dog`;").classes(), "csv: Dog 1, cat 1, dog 1");
    let set = Set::new();
    set.images("train/cat/1.jpg|train/dog/1.jpg|val/Cat/1.jpg|val/emu/1.jpg");
    set.read().refuses("`val` has `Cat`, `emu`, and `train` has `cat`, `dog`").refuses("in the same letter case");
    let reading = set.images("val/dog/1.jpg").read();
    assert_eq!(reading.reports(".", "no training image has `Cat`, `emu`;").summary.refusal, None);
    assert_eq!(Set::new().images("val/cat/1.jpg|val/dog/1.jpg").read().summary.problem_count, 0);
}

#[test]
fn many_rows_with_several_labels_are_refused_for_that() {
    let refusal = table("filename, a, b\n007.jpg, 1, 1\nb.PNG, 1, 0\nc d.jpg, 0, 1\n").summary.refusal.unwrap();
    assert!(refusal.starts_with("several labels for one image are not supported"), "{refusal}");
    assert!(refusal.contains("1 of 3 images") && refusal.ends_with("`photos/007.jpg`: `a`, `b`"), "{refusal}");
}

#[test]
fn images_that_are_left_out_are_not_counted_as_found() {
    let set = Set::new();
    set.file("notes.jpg", "x").read().refuses("no images and no labels: found 1 unreadable image;");
    set.images("1.jpg|2.jpg").read().refuses("no labels: found 2 images and 1 unreadable image,");
}

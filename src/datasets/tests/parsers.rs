//! Whatever becomes of a label file, the readers end, and what they keep can be trained on.

use proptest::{
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};

use super::{
    boxes::{object, voc},
    coco::{cats, coco},
    *,
};
use crate::datasets::hold_out::{self, Candidate};

const PIECES: [&str; 20] = [
    "",
    "\n",
    "\r",
    " ",
    ",",
    ";",
    "\"",
    "-",
    "1e99",
    "NaN",
    "4294967296",
    "é",
    "\u{feff}",
    "\0",
    "<",
    "&x;",
    "[",
    "}",
    "#",
    "/../",
];

fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let runs = json!({"segmentation": {"size": [50, 100], "counts": "bo05]1Ndi3"}});
    let texts = [
        ("labels/a.xml", voc(&format!("<size><width>100</width></size>{}", object("cat", [1.0, 2.0, 30.0, 40.0], "")))),
        ("a.json", coco(&["a.jpg", "b.jpg"], cats(), vec![json!({}), json!({"iscrowd": 1})])),
        ("a.json", coco(&["a.jpg"], cats(), vec![runs, json!({"segmentation": [[1, 2, 30, 4, 5, 46]]})])),
        ("labels/a.txt", "0 0.5 0.5 0.2 0.4\n1 0.1 0.1 0.9 0.2 0.5 0.8\n".to_owned()),
        ("labels/a.txt", "big car 0 0 0 10 20 30 40 0 0 0 0 0 0 0\n".to_owned()),
        ("a.csv", "file,label,split\na.jpg,cat,train\nb,\"d,og\",val\n".to_owned()),
        ("a.csv", "file, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1\n".to_owned()),
    ];
    let files =
        [("masks/a.png", striped(SIZE, png::ColorType::Indexed, 4, &[&[0], &[0x12]])), ("images/a.jpg", jpeg(6, 0))];
    texts.into_iter().map(|(name, text)| (name, text.into_bytes())).chain(files).collect()
}

fn damage(mut bytes: Vec<u8>, edits: &[(Index, usize, Index)]) -> Vec<u8> {
    for (at, removed, piece) in edits {
        let at = at.index(bytes.len() + 1);
        bytes.splice(at..(at + removed).min(bytes.len()), piece.get(&PIECES).bytes());
    }
    bytes
}

fn edits() -> impl Strategy<Value = Vec<(Index, usize, Index)>> {
    prop::collection::vec((any::<Index>(), 0..4_usize, any::<Index>()), 0..4)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_files_give_only_sound_rows(sample in any::<Index>(), in_labels in edits(), in_names in edits()) {
        let (name, bytes) = sample.get(&samples()).clone();
        let set = Set::new();
        set.images("images/a.jpg|images/b.jpg").file(name, damage(bytes, &in_labels));
        for (name, text) in [("data.yaml", "names: [a, b]\nval: images"), ("classes.txt", "0 a\n1 b\n"), ("labelmap.txt", "a:0,0,0::\n"), ("_classes.csv", "Pixel Value,Class\n0,a\n1,b\n")] {
            set.file(name, damage(text.into(), &in_names));
        }
        let Reading { header, rows, summary } = set.read();
        prop_assert!(summary.refusal.is_some() || summary.images > 0);
        prop_assert_eq!(summary.images, rows.iter().filter(|row| row.split.is_some()).count());
        for row in rows {
            let classes = row.boxes.iter().map(|it| it.class).chain(row.shapes.iter().map(|it| it.class));
            for class in classes.chain(row.class.map(|class| class as i32)) {
                prop_assert!((-1..header.classes.len() as i32).contains(&class));
            }
            for [left, top, right, bottom] in row.boxes.iter().map(|it| it.edges) {
                prop_assert!(0.0 <= left && left < right && right <= row.width as f32);
                prop_assert!(0.0 <= top && top < bottom && bottom <= row.height as f32);
            }
        }
    }

    #[test]
    fn holding_out_never_takes_a_whole_class_or_parts_copies(
        images in prop::collection::vec(prop::collection::btree_set(0..5_u32, 0..3), 2..60),
        pairs in prop::collection::vec([any::<Index>(), any::<Index>()], 0..6),
    ) {
        let images: Vec<_> = images.into_iter().enumerate().map(|(at, classes)| (at.to_string(), Vec::from_iter(classes))).collect();
        let candidates: Vec<_> = images.iter().enumerate().map(|(place, (name, classes))| Candidate { place, name, classes }).collect();
        let copies: Vec<_> = pairs.iter().map(|pair| pair.map(|it| it.index(images.len())).to_vec()).collect();
        let held = hold_out::choose(&candidates, &copies, 5);
        prop_assert!(copies.iter().all(|pair| held.contains(&pair[0]) == held.contains(&pair[1])));
        // A single image and its copies may be taken when there is no such choice.
        let is_last_resort = held.len() <= 1 + copies.len();
        for class in held.iter().flat_map(|place| &images[*place].1).filter(|_| !is_last_resort) {
            prop_assert!(candidates.iter().any(|it| it.classes.contains(class) && !held.contains(&it.place)));
        }
    }
}

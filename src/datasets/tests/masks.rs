use png::ColorType::{self, Grayscale, Indexed, Rgb};

use super::*;

fn grey(values: &[u8]) -> Vec<u8> {
    striped(SIZE, Grayscale, 8, &values.chunks(1).collect::<Vec<_>>())
}

fn with(masks: &[Vec<u8>]) -> Set {
    let set = Set::new();
    for (number, mask) in masks.iter().enumerate() {
        set.images(&format!("images/{number}.jpg")).file(&format!("masks/{number}.png"), mask);
    }
    set
}

/// The classes, and how raw values become them.
#[track_caller]
fn meaning(reading: &Reading) -> String {
    let values = serde_json::to_value(&reading.header.mask_values).unwrap();
    format!("{}; {} {}", &reading.classes()["masks: ".len()..], values["kind"].as_str().unwrap(), values["classes"])
}

/// A grey JPEG of [`SIZE`], whose blocks of 8 by 8 pixels are flat and take these values in turn.
fn blocky_jpeg(values: &[i32]) -> Vec<u8> {
    // Each block is its change of brightness, after that change's length in four bits, and then a 0 for its end.
    let (mut bits, mut last) = (String::new(), 128);
    for value in values.iter().cycle().take(13 * 7) {
        let change = value - std::mem::replace(&mut last, *value);
        let length = (32 - change.abs().leading_zeros()) as usize;
        let coded = format!("{:016b}", if change < 0 { change + (1 << length) - 1 } else { change });
        bits += &format!("{length:04b}{}0", &coded[16 - length..]);
    }
    let bytes = bits
        .as_bytes()
        .chunks(8)
        .map(|byte| u8::from_str_radix(&format!("{:1<8}", str::from_utf8(byte).unwrap()), 2).unwrap());
    let scan: Vec<_> = bytes.flat_map(|byte| if byte == 0xFF { vec![byte, 0] } else { vec![byte] }).collect();
    let lengths = [&b"\xFF\xC4\0\x1C\0\0\0\0\x09"[..], &[0; 12], &[0, 1, 2, 3, 4, 5, 6, 7, 8]].concat();
    let ends = [&b"\xFF\xC4\0\x14\x10\x01"[..], &[0; 16]].concat();
    let frame = b"\xFF\xC0\0\x0B\x08\0\x32\0\x64\x01\x01\x11\0";
    [
        &b"\xFF\xD8\xFF\xDB\0\x43\0"[..],
        &[8; 64],
        frame,
        &lengths,
        &ends,
        b"\xFF\xDA\0\x08\x01\x01\0\0\x3F\0",
        &scan,
        b"\xFF\xD9",
    ]
    .concat()
}

#[test]
fn the_encoding_is_decided_for_the_whole_set() {
    let one =
        |kind: ColorType, bits: u8, stripes: &[&[u8]]| meaning(&with(&[striped(SIZE, kind, bits, stripes)]).read());
    let two_classes = "background 1, foreground 1; threshold [[0,0],[1,1]]";
    assert_eq!(one(Indexed, 8, &[&[0], &[1], &[255]]), "0 1, 1 1; index [[0,0],[1,1]]");
    assert_eq!(one(Indexed, 2, &[&[0], &[0xFF]]), "0 1, 3 1; index [[0,0],[3,1]]");
    assert_eq!(one(Grayscale, 16, &[&[0, 0], &[1, 44], &[0, 255]]), "0 1, 300 1; index [[0,0],[300,1]]");
    assert_eq!(one(Rgb, 8, &[&[0], &[2]]), "0 1, 2 1; index [[0,0],[2,1]]");
    assert_eq!(one(Grayscale, 8, &[&[0], &[128], &[255]]), "0 1, 128 1, 255 1; index [[0,0],[128,1],[255,2]]");
    for (kind, bits) in [(Grayscale, 1), (Grayscale, 8), (Rgb, 8)] {
        assert_eq!(one(kind, bits, &[&[0], &[255]]), two_classes);
    }
    assert_eq!(one(Indexed, 8, &[&[0], &[255]]), "background 1, foreground 1; index [[0,0],[255,1]]");
    assert_eq!(one(Rgb, 8, &[&[0], &[255, 0, 0]]), "#000000 1, #ff0000 1; rgb [[0,0],[16711680,1]]");
    assert_eq!(meaning(&with(&[grey(&[0, 255]), grey(&[0, 2])]).read()), "0 2, 2 1; index [[0,0],[2,1]]");
    assert_eq!(meaning(&with(&[grey(&[0, 3, 251, 255])]).read()), two_classes);
    assert_eq!(with(&[grey(&[0, 2, 250])]).read().classes(), "masks: 0 1, 2 1, 250 1");
    let many: Vec<u8> = (0..40).chain([255]).collect();
    assert_eq!(with(&[grey(&many)]).read().header.classes.len(), 40);
    with(&[grey(&[0])]).read().refuses("one class");
}

#[test]
fn jpeg_masks_are_cut_at_128_or_refused() {
    let reading = with(&[blocky_jpeg(&[3, 250, 0, 255, 9]), blocky_jpeg(&[1])]).read();
    assert_eq!(meaning(&reading), "background 2, foreground 1; threshold [[0,0],[1,1]]");
    with(&[blocky_jpeg(&[0, 128, 255])]).read().refuses("JPEG with more than black and white");
    with(&[blocky_jpeg(&[0, 1, 2])]).read().refuses("dark JPEGs");
}

#[test]
fn numbers_from_one_up_are_instances_past_three_unless_they_have_names() {
    let set = with(&[grey(&[0, 1]), grey(&[0, 1, 2, 3, 4])]);
    assert_eq!(
        meaning(set.read().reports("masks", "instances")),
        "background 2, foreground 2; index [[0,0],[1,1],[2,1],[3,1],[4,1]]"
    );
    assert_eq!(set.file("classes.txt", "a\nb\nc\nd\ne").read().classes(), "masks: a 2, b 2, c 1, d 1, e 1");
    assert_eq!(
        with(&[grey(&[0, 1]), grey(&[0, 1, 2, 3])]).read().reports("masks", "classes.txt").header.classes.len(),
        4
    );
    for masks in [[grey(&[0, 2]), grey(&[0, 1, 2, 3, 4])], [grey(&[0, 1, 2, 3, 4]), grey(&[1, 2, 3, 4])]] {
        assert_eq!(with(&masks).read().header.classes.len(), 5);
    }
}

#[test]
fn names_come_by_row_by_value_or_by_colour() {
    for (file, text) in [
        ("class_names.txt", "sky\r\nroad\r\n\r\nbig car\r\n"),
        ("labelmap.csv", "\u{feff}labels\nsky\nroad\nbig car"),
        ("masks/_classes.csv", "Pixel Value, Class\n0, sky\n1, road\n2, big car"),
        ("_classes.csv", "My classes\n\nNote;Class;Pixel Value\nok;road;1,0\nok;sky;0,0\n;\"big car\";2,0"),
        ("labelmap.csv", "name,remark\nsky,a\nroad,b\nbig car,c"),
        ("labelmap.csv", "name,r,g,b\nsky,0,0,0\nroad,9,9,0\nbig car,1,2,3"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nsky:0,0,0::\nroad:9,9,0::\nbig car:1,2,3::"),
    ] {
        assert_eq!(
            with(&[grey(&[0, 2])]).file(file, text).read().classes(),
            "masks: sky 1, road 0, big car 1",
            "{file}"
        );
    }
    with(&[grey(&[0, 2])]).file("_classes.csv", "0,sky\nn/a,road\n2,car").read().refuses("`road` is `n/a`");
    let set = with(&[striped(SIZE, Rgb, 8, &[&[0], &[128]])]);
    set.file("labelmap.txt", "# label:color_rgb:parts:actions\ncar:128,128,128::\nbackground:0,0,0::\n");
    assert_eq!(meaning(&set.read()), "background 1, car 1; rgb [[0,0],[8421504,1]]");

    let set = Set::new();
    for (split, names) in [("train", "0, sky\n1, road"), ("valid", "0, sky\n1, car")] {
        set.images(&format!("{split}/a.jpg"))
            .file(&format!("{split}/a_mask.png"), grey(&[0, 1]))
            .file(&format!("{split}/_classes.csv"), names);
    }
    set.read().refuses("the mask value 1 is `road`");
}

#[test]
fn masks_are_paired_in_each_arrangement_and_are_never_rows() {
    for (image, mask) in [
        ("train/a.rf.1.jpg", "train/a.rf.1_mask.png"),
        ("PNGImages/a.png", "PedMasks/a_mask.png"),
        ("face-masks/images/train/a.jpg", "face-masks/Annotations/train/a.PNG"),
        ("JPEGImages/a.jpg", "SegmentationClassPNG/a.png"),
        ("train/a.jpg", "train_labels/a_L.png"),
        ("train/a.png", "trainannot/a.png"),
        ("a.jpg", "a.png"),
        ("img/a.jpg", "gt/mask_a.png"),
        ("images/001_image.png", "masks/001_mask.png"),
        ("images/1-RGB.jpg", "masks/1.png"),
        ("images/img_1.jpg", "masks/mask_1.png"),
        ("train/1_sat.jpg", "train/1_mask.png"),
        ("leftImg8bit/train/ulm/ulm_1_leftImg8bit.png", "gtFine/train/ulm/ulm_1_gtFine_labelIds.png"),
    ] {
        let set = Set::new();
        set.images(image).file(mask, grey(&[0, 1])).file("SegmentationObject/a.png", grey(&[0, 7]));
        let reading = set.images("SegmentationClassVisualization/a.jpg").file("SegmentationClass/a.npy", "").read();
        assert_eq!((reading.rows.len(), reading.row(image).mask.as_deref()), (1, Some(mask)));
    }
    Set::new().file("masks/a.png", grey(&[0, 1])).read().refuses("labels but no images");
}

#[test]
fn a_mask_fits_its_image_upright_or_as_stored() {
    let read = |size| {
        Set::new().turned("images/a.jpg", 6).file("masks/a.png", striped(size, Grayscale, 8, &[&[0], &[1]])).read()
    };
    assert_eq!(read((50, 100)).rows[0].label_orientation, None);
    assert_eq!(read(SIZE).reports("masks/a.png", "EXIF").rows[0].label_orientation, Some(6));
    read((10, 10)).refuses("the mask's size is 10 by 10, and its image's is 50 by 100");
}

#[test]
fn masks_in_class_folders_are_no_examples_and_photographs_are_no_masks() {
    let set = Set::new();
    set.images("crack/a.jpg|hole/a.jpg").file("crack/a.png", grey(&[0, 255])).file("hole/a.png", grey(&[0]));
    assert_eq!(set.read().reports(".", "image_classification").classes(), "masks: background 2, foreground 1");
    assert_eq!(set.read_for(Task::Classification).classes(), "class_folders: crack 1, hole 1");

    let shades: Vec<u8> = (100..200).collect();
    let photograph = striped(SIZE, Grayscale, 8, &[&shades]);
    let set = Set::new();
    set.images("face/a.jpg").file("face/a.png", &photograph).file("mask/a.png", &photograph);
    assert_eq!(set.read().classes(), "class_folders: face 2, mask 1");
}

#[test]
fn a_bmp_is_read_as_a_png_is() {
    let one = |bits: u32, palette: &[u32], pixels: &[u8]| {
        let row: Vec<_> = pixels.iter().copied().cycle().take((SIZE.0 * bits).div_ceil(32) as usize * 4).collect();
        let start = 54 + 4 * palette.len() as u32;
        let head = [0, 0, start, 40, SIZE.0, SIZE.1, 1 | bits << 16, 0, 0, 0, 0, palette.len() as u32, 0];
        let head = head.iter().chain(palette).flat_map(|field| field.to_le_bytes());
        meaning(&with(&[b"BM".iter().copied().chain(head).chain(row.repeat(SIZE.1 as usize)).collect()]).read())
    };
    assert_eq!(one(1, &[0, 0xFF_FF_FF], &[0x0F]), "background 1, foreground 1; threshold [[0,0],[1,1]]");
    assert_eq!(one(8, &[0, 7, 0xFF_00_00], &[0, 2]), "0 1, 2 1; index [[0,0],[2,1]]");
    assert_eq!(one(24, &[], &[0, 0, 0, 1, 2, 3]), "#000000 1, #030201 1; rgb [[0,0],[197121,1]]");
}

#[test]
fn a_folder_of_masks_that_pairs_with_nothing_is_named() {
    let set = Set::new();
    set.images("val/images/a.jpg").file("val/masks/b.png", grey(&[0, 1]));
    set.read().refuses("`val/masks` is named like a folder of masks, but none of its files pairs");
    set.images("train/images/c.jpg").file("train/masks/c.png", grey(&[0, 1]));
    assert_eq!(set.read().reports("val/masks", "none of its files pairs").summary.images, 1);
}

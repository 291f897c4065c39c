//! Headers, orientation, and how many bad files a set may have.

use super::{
    boxes::{object, voc},
    *,
};
use crate::datasets::{index, summary::PROBLEMS_KEPT};

#[test]
fn size_and_format_come_from_the_bytes() {
    let set = Set::new();
    set.file("png.jpg", striped((3, 2), png::ColorType::Grayscale, 8, &[&[0]]))
        .file("pgm.png", "P2\n3 2\n255\n0 0 0 0 0 0\n");
    set.file("webp.jpg", b"RIFF\x16\0\0\0WEBPVP8 \x0A\0\0\0\0\0\0\x9D\x01\x2A\x03\0\x02\0");
    assert_eq!(set.read().rows.iter().map(|row| (row.width, row.height)).collect::<Vec<_>>(), [(3, 2); 3]);
}

#[test]
fn a_file_that_is_cut_off_is_unreadable_and_one_with_a_trailer_is_not() {
    let (jpeg, png) = (jpeg(1, 12345), striped(SIZE, png::ColorType::Grayscale, 8, &[&[0]]));
    let set = Set::new();
    set.file("cut.jpg", &jpeg[..jpeg.len() - 4]).file("cut.png", &png[..png.len() - 20]).file("empty.jpg", "");
    set.file("trailer.jpg", [&jpeg[..], b"video"].concat()).file("trailer.png", [&png[..], b"\n"].concat());
    let reading = set.file("page.jpg", "<html>404 not found</html>").file("phone.heic", "").read();
    assert_eq!(reading.rows.iter().map(|row| &row.image).collect::<Vec<_>>(), ["trailer.jpg", "trailer.png"]);
    reading.reports("cut.jpg", "cut off").reports("cut.png", "cut off").reports("empty.jpg", "empty");
    reading.reports("page.jpg", "not those of a JPEG").reports("phone.heic", "convert it");
}

#[test]
fn labels_are_turned_only_if_their_size_fits_only_the_stored_pixels() {
    let read = |orientation: u8, (width, height): (u32, u32)| {
        let size = format!("<size><width>{width}</width><height>{height}</height></size>");
        Set::new()
            .turned("a.jpg", orientation)
            .file("a.xml", voc(&(size + &object("cat", [0.0, 5.0, 20.0, 15.0], ""))))
            .read()
    };
    for (orientation, edges) in [(5, "5,0,15,20"), (6, "35,0,45,20"), (7, "35,80,45,100"), (8, "5,80,15,100")] {
        let reading = read(orientation, SIZE);
        assert_eq!(reading.reports("a.xml", "EXIF").boxes("a.jpg"), format!("[[0,{edges},0]]"));
        assert_eq!(
            (reading.rows[0].width, reading.rows[0].height, reading.rows[0].orientation),
            (50, 100, Some(orientation))
        );
        assert_eq!(read(orientation, (50, 100)).boxes("a.jpg"), "[[0,0,5,20,15,0]]");
    }
    assert_eq!(read(3, SIZE).boxes("a.jpg"), "[[0,0,5,20,15,0]]");
    read(1, (640, 480)).reports("a.xml", "640 by 480");
}

#[test]
fn past_a_twentieth_bad_the_set_is_refused() {
    let set = Set::new();
    set.numbered("a", 20).numbered("b", 20).file("a/0.jpg", "").file("a/1.jpg", "");
    assert_eq!(set.read().classes(), "class_folders: a 18, b 20");
    set.file("b/0.jpg", "").read().refuses("3 of 40 images, is unreadable or has a bad label");
}

#[test]
fn many_slight_problems_do_not_hide_a_grave_one() {
    let set = Set::new();
    let reading = set.numbered("x", 150).numbered("x/y", 20).numbered("x/z", 20).file("x/z/0.jpg", "").read();
    let summary = &reading.summary;
    assert_eq!(
        (summary.problems.len(), summary.problem_count, &*summary.problems[0].file),
        (PROBLEMS_KEPT, 151, "x/z/0.jpg")
    );
}

#[test]
fn the_servers_own_trouble_is_not_blamed_on_a_file() {
    let files = [Entry { path: "a.jpg".to_owned(), size: 9 }];
    let exhausted = |_: &str| Err(rustix::io::Errno::MFILE.into());
    assert!(crate::datasets::read(&files, &[], &exhausted, Declared::default()).is_err());
}

#[test]
fn an_index_is_read_back_as_it_was_written() {
    let set = Set::new();
    let Reading { header, rows, .. } =
        set.images("a.jpg|b.jpg").file("a.xml", voc(&object("cat", [0.0, 0.5, 2.0, 3.0], ""))).read();
    let mut file = Vec::new();
    index::write(&mut file, &header, &rows).unwrap();
    let expected = r#"{"type":"object_detection","layout":"voc","classes":["cat"]}
{"image":"a.jpg","width":100,"height":50,"split":"train","boxes":[[0,0.0,0.5,2.0,3.0,0]]}
{"image":"b.jpg","width":100,"height":50}
"#;
    assert_eq!(str::from_utf8(&file).unwrap(), expected);
    let (same_header, same_rows) = index::read(&file[..]).unwrap();
    assert_eq!((same_header, same_rows.map(Result::unwrap).collect::<Vec<_>>()), (header, rows));
}

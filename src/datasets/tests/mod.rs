//! Each reading that `docs/datasets.md` promises, on generated files.

mod boxes;
mod classes;
mod coco;
mod images;
mod masks;
mod parsers;

use std::{cell::Cell, fs, path::Path};

use serde_json::{Value, json};

use super::{
    Declared, Entry, Reading,
    index::{Row, Split, Task},
};

/// Width and height of the images that [`Set::images`] makes.
const SIZE: (u32, u32) = (100, 50);

struct Set {
    dir: tempfile::TempDir,
    made: Cell<u32>,
}

impl Set {
    fn new() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), made: Cell::new(0) }
    }

    fn file(&self, path: &str, contents: impl AsRef<[u8]>) -> &Self {
        let path = self.dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    /// Their paths are parted by `|`. No two have the same bytes.
    fn images(&self, paths: &str) -> &Self {
        paths.split('|').fold(self, |set, path| set.turned(path, 1))
    }

    fn turned(&self, path: &str, orientation: u8) -> &Self {
        self.file(path, jpeg(orientation, self.made.replace(self.made.get() + 1)))
    }

    /// `0.jpg`, `1.jpg` and so on.
    fn numbered(&self, folder: &str, count: usize) -> &Self {
        (0..count).fold(self, |set, number| set.images(&format!("{folder}/{number}.jpg")))
    }

    fn read(&self) -> Reading {
        self.read_as(Declared::default())
    }

    fn read_for(&self, task: Task) -> Reading {
        self.read_as(Declared { task: Some(task), is_tao: false })
    }

    fn read_as(&self, declared: Declared) -> Reading {
        fn list(root: &Path, dir: &Path) -> Vec<Entry> {
            let entry = |path: std::path::PathBuf| match path.is_dir() {
                true => list(root, &path),
                false => {
                    let size = path.metadata().unwrap().len();
                    vec![Entry { path: path.strip_prefix(root).unwrap().to_str().unwrap().to_owned(), size }]
                }
            };
            fs::read_dir(dir).unwrap().flat_map(|found| entry(found.unwrap().path())).collect()
        }
        let root = self.dir.path();
        super::read(&list(root, root), &[], &|path| fs::File::open(root.join(path)), declared).unwrap()
    }
}

/// The segments of a JPEG of [`SIZE`], around a scan that only tells it from others.
fn jpeg(orientation: u8, mark: u32) -> Vec<u8> {
    let exif =
        [&b"\xFF\xE1\0\x22Exif\0\0MM\0\x2A\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"[..], &[orientation], &[0; 6]];
    let frame = [0xFF, 0xC0, 0, 11, 8, 0, SIZE.1 as u8, 0, SIZE.0 as u8, 1, 1, 0x11, 0];
    [
        b"\xFF\xD8",
        &exif.concat()[..],
        &frame,
        b"\xFF\xDA\0\x08\x01\x01\0\0\x3F\0",
        mark.to_string().as_bytes(),
        b"\xFF\xD9",
    ]
    .concat()
}

/// A PNG with a stripe of each pixel's bytes. In a palette, index 1 is white and the others are darker.
fn striped(size: (u32, u32), kind: png::ColorType, bits: u8, stripes: &[&[u8]]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, size.0, size.1);
    encoder.set_color(kind);
    encoder.set_depth(png::BitDepth::from_u8(bits).unwrap());
    if kind == png::ColorType::Indexed {
        encoder.set_palette(
            (0..1_usize << bits).flat_map(|index| [0_u8.wrapping_sub(index as u8); 3]).collect::<Vec<_>>(),
        );
    }
    let row_bytes = (size.0 as usize * kind.samples() * usize::from(bits)).div_ceil(8);
    let rows =
        (0..size.1 as usize).flat_map(|row| stripes[row % stripes.len()].iter().copied().cycle().take(row_bytes));
    let mut writer = encoder.write_header().unwrap();
    writer.write_image_data(&rows.collect::<Vec<_>>()).unwrap();
    writer.finish().unwrap();
    file
}

/// As Windows saves text.
fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn counts<T>(pairs: impl Iterator<Item = (T, usize)>, name: impl Fn(T) -> String) -> String {
    pairs.map(|(key, count)| format!("{} {count}", name(key))).collect::<Vec<_>>().join(", ")
}

impl Reading {
    /// The layout, and each class with its count.
    #[track_caller]
    fn classes(&self) -> String {
        assert_eq!(self.summary.refusal, None);
        format!(
            "{}: {}",
            self.header.layout.as_ref().unwrap(),
            counts(self.summary.classes.iter().cloned(), |name| name)
        )
    }

    fn splits(&self) -> String {
        counts(self.summary.splits.clone().into_iter(), |split| split.name().to_owned())
    }

    #[track_caller]
    fn row(&self, image: &str) -> &Row {
        self.rows.iter().find(|row| row.image == image).unwrap()
    }

    /// As the index has them.
    #[track_caller]
    fn boxes(&self, image: &str) -> String {
        serde_json::to_string(&self.row(image).boxes).unwrap().replace(".0", "")
    }

    #[track_caller]
    fn reports(&self, file: &str, words: &str) -> &Self {
        let problems = &self.summary.problems;
        assert!(problems.iter().any(|it| it.file == file && it.problem.contains(words)), "{problems:#?}");
        self
    }

    #[track_caller]
    fn refuses(&self, words: &str) -> &Self {
        assert!(self.summary.refusal.as_ref().is_some_and(|why| why.contains(words)), "{:#?}", self.summary);
        self.reports(".", words)
    }
}

//! The category ids of a COCO file, read as the trainers' Python would read it. Blocking.

use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::Path,
};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;

use super::layout;
use crate::datasets::python_json::PythonJson;

/// Four times COCO's own training annotations.
const MAX_BYTES: u64 = 2 << 30;
/// Eight times the categories of LVIS. More would not fit in a spec.
const MAX_CATEGORIES: usize = 10_000;
const FILES_REMEMBERED: usize = 64;

/// A file's device, inode and size, and the time of its last change.
type Version = (u64, u64, u64, i64, i64);
/// Or why no trainer could read the file.
type Ids = Result<Vec<u32>, String>;

/// Annotations take seconds to read, and a client asks for a schema before each job.
static REMEMBERED: Mutex<VecDeque<(Version, Ids)>> = Mutex::new(VecDeque::new());

/// Empty if there is no such file, or it is past the limits.
pub(super) fn category_ids(dir: &Path, name: &str) -> Ids {
    let opened = layout::open(dir, name).map(cap_std::fs::File::into_std).and_then(|file| Ok((file.metadata()?, file)));
    let Some((about, file)) = opened.ok().filter(|(about, _)| about.is_file() && about.size() <= MAX_BYTES) else {
        return Ok(Vec::new());
    };
    let version = (about.dev(), about.ino(), about.size(), about.ctime(), about.ctime_nsec());
    if let Some((_, ids)) = REMEMBERED.lock().iter().find(|(known, _)| *known == version) {
        return ids.clone();
    }
    let ids = parse(file.take(MAX_BYTES)).map_err(|why| format!("`{name}` cannot be read: {why}"));
    let mut remembered = REMEMBERED.lock();
    remembered.push_front((version, ids.clone()));
    remembered.truncate(FILES_REMEMBERED);
    ids
}

fn parse(file: impl Read) -> Ids {
    #[derive(Deserialize)]
    struct Annotations {
        #[serde(default)]
        categories: Vec<Category>,
    }
    #[derive(Deserialize)]
    struct Category {
        id: Value,
    }

    let mut text = BufReader::new(PythonJson::new(file));
    if matches!(text.fill_buf(), Ok([0xEF | 0xFE | 0xFF, ..])) {
        return Err("it begins with a byte-order mark, which the trainer refuses; save it as plain UTF-8".to_owned());
    }
    let Annotations { categories } = serde_json::from_reader(text).map_err(|error| error.to_string())?;
    let whole = |Category { id }: Category| {
        let number = id.as_f64().filter(|id| id.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(id));
        number
            .map(|id| id as u32)
            .ok_or_else(|| format!("the category id {:.40} is not a number from 0 up", id.to_string()))
    };
    if categories.len() > MAX_CATEGORIES { Ok(Vec::new()) } else { categories.into_iter().map(whole).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_python_reads_is_read() {
        let text = r#"{"annotations": [{"area": NaN, "a": [-Infinity], "b": "\" NaN \\"}], "categories": [{"id": 7.0}, {"id": 0}]}"#;
        assert_eq!(parse(text.as_bytes()), Ok(vec![7, 0]));
    }

    #[test]
    fn what_a_trainer_would_fail_on_is_named() {
        for (text, words) in [
            ("\u{feff}{}", "byte-order mark"),
            (r#"{"categories": [{"id": 1}"#, "line 1 column 25"),
            (r#"{"categories": [{"id": "1"}]}"#, r#"the category id "1" is not a number"#),
            (r#"{"categories": [{"id": -1}]}"#, "from 0 up"),
        ] {
            assert!(parse(text.as_bytes()).is_err_and(|why| why.contains(words)), "{text}");
        }
    }
}

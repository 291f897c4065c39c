//! A dataset's `classes.txt`, read as people write it. The file itself is never changed.

use std::collections::{HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

use super::Role;
use crate::sys::text;

pub const FILE: &str = "classes.txt";

/// A first line that names the column is made of these.
const HEADER_WORDS: [&str; 13] = [
    "class",
    "classes",
    "classname",
    "classnames",
    "label",
    "labels",
    "name",
    "names",
    "category",
    "categories",
    "list",
    "of",
    "id",
];

/// Of the clean copy in a job's results.
pub fn copy_name(role: Role) -> String {
    format!("classes-{}.txt", role.source())
}

/// macOS writes an accent as a character of its own, and a pasted space may be a no-break one.
pub fn comparable(name: &str) -> String {
    name.nfc().map(|c| if c.is_whitespace() { ' ' } else { c }).collect()
}

/// The classes in order, each once and spelt as its folder is. A line that names a folder is always a class.
pub fn parse(bytes: &[u8], folders: &[String]) -> Result<Vec<String>, String> {
    // Reversed, so that the first of two spellings stays.
    let folders: HashMap<_, _> = folders.iter().rev().map(|folder| (comparable(folder), folder.as_str())).collect();
    let folder_of = |line: &str| folders.get(&comparable(line)).copied();
    let text = decode(bytes)?;
    let (mut classes, mut seen, mut is_first) = (Vec::new(), HashSet::new(), true);
    // Lists that were joined with `cat` have a byte-order mark in the middle.
    for line in text.lines().map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')) {
        let name = if folder_of(line).is_some() { line } else { without_comment(line) };
        if name.is_empty() || (std::mem::take(&mut is_first) && folder_of(name).is_none() && is_header(name)) {
            continue;
        }
        if seen.insert(comparable(name)) {
            classes.push(folder_of(name).unwrap_or(name).to_owned());
        }
    }
    Ok(classes)
}

/// What is not Unicode is read as Western Windows writes it, which takes in Latin-1. If that is wrong, the names
/// match no folder, and a training is refused for that.
fn decode(bytes: &[u8]) -> Result<String, String> {
    text::decode(bytes)
        .or_else(|_| text::decode(encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes).0.as_bytes()))
}

/// `C#` and `size #2` are names.
fn without_comment(line: &str) -> &str {
    let starts_comment = |&(at, _): &(usize, &str)| {
        at == 0 || (line[..at].ends_with(char::is_whitespace) && line[at + 1..].starts_with(char::is_whitespace))
    };
    line[..line.match_indices('#').find(starts_comment).map_or(line.len(), |(at, _)| at)].trim_end()
}

fn is_header(line: &str) -> bool {
    let line = line.to_lowercase();
    let mut words = line.split([' ', '_', '-', '"']).filter(|word| !word.is_empty()).peekable();
    line.ends_with(':') || (words.peek().is_some() && words.all(|word| HEADER_WORDS.contains(&word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classes(bytes: &[u8], folders: &[&str]) -> Vec<String> {
        parse(bytes, &folders.iter().map(|&folder| folder.to_owned()).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn every_way_of_writing_gives_the_same_classes() {
        let utf16: Vec<u8> = "\u{feff}dog\r\ncafé au lait\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for list in [
            "dog\ncafé au lait".as_bytes(),
            "\u{feff}dog \r\n\r\n café\u{a0}au lait\r\n".as_bytes(),
            "# pets\nClass Name\ndog  # the first\n#cat\ncafe\u{301} au lait\n".as_bytes(),
            "My pets:\ndog\ncafé au lait\n\u{feff}dog\ncafe\u{301} au lait\n".as_bytes(),
            b"class_name\ndog\ncaf\xe9 au lait\n",
            &utf16,
        ] {
            for folder in ["café au lait", "cafe\u{301} au lait"] {
                assert_eq!(classes(list, &[folder, "dog"]), ["dog", folder], "{}", list.escape_ascii());
            }
        }
    }

    #[test]
    fn a_class_is_not_taken_for_a_header_or_a_comment() {
        assert_eq!(classes(b"label\n#1\na # b\n", &["label", "#1", "a # b"]), ["label", "#1", "a # b"]);
        assert_eq!(classes(b"background\nC#\nsize #2\nname\n", &["C#"]), ["background", "C#", "size #2", "name"]);
    }

    #[test]
    fn what_is_not_text_is_refused() {
        assert!(parse(b"a\0b\0", &[]).unwrap_err().contains("save it as UTF-8"));
    }
}

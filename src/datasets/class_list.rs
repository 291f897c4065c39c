//! A dataset's `classes.txt`, read as people write it. The file itself is never changed.

use std::collections::{HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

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

/// Of the clean copy in a job's results, for its dataset in this role.
pub fn copy_name(role: &str) -> String {
    format!("classes-{role}.txt")
}

/// macOS writes an accent as a character of its own, and a pasted space may be a no-break one.
pub fn comparable(name: &str) -> String {
    name.nfc().map(|c| if c.is_whitespace() { ' ' } else { c }).collect()
}

pub struct List {
    /// In order, each once and spelt as its folder is.
    pub classes: Vec<String>,
    /// The first has no folder and no header above it, so it may be a header itself.
    pub may_start_with_title: bool,
}

/// A line that names a folder is always a class.
pub fn parse(bytes: &[u8], folders: &[String]) -> Result<List, String> {
    // Reversed, so that the first of two spellings stays.
    let folders: HashMap<_, _> = folders.iter().rev().map(|folder| (comparable(folder), folder.as_str())).collect();
    let folder_of = |line: &str| folders.get(&comparable(line)).copied();
    let text = decode(bytes)?;
    let (mut classes, mut seen, mut has_header) = (Vec::new(), HashSet::new(), false);
    // Lists that were joined with `cat` have a byte-order mark in the middle.
    for line in text.lines().map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')) {
        let name = if folder_of(line).is_some() { line } else { without_comment(line) };
        if folder_of(name).is_none() && is_decoration(name) {
            continue;
        }
        if classes.is_empty() && !has_header && folder_of(name).is_none() && is_header(name) {
            has_header = true;
        } else if seen.insert(comparable(name)) {
            classes.push(folder_of(name).unwrap_or(name).to_owned());
        }
    }
    let is_doubtful = |first: &String| folder_of(first).is_none() && !first.to_lowercase().contains("background");
    Ok(List { may_start_with_title: !has_header && classes.first().is_some_and(is_doubtful), classes })
}

/// A blank line, a rule under a header, a Markdown fence, or Excel's note of its separator.
pub(super) fn is_decoration(line: &str) -> bool {
    let is_rule = line.len() >= 3 && line.chars().all(|c| "-=".contains(c));
    line.is_empty() || is_rule || line.starts_with("```") || (line.starts_with("sep=") && line.len() == 5)
}

/// What is not Unicode is read as Western Windows writes it, which takes in Latin-1. If that is wrong, the names
/// match no folder, and a training is refused for that.
pub(super) fn decode(bytes: &[u8]) -> Result<String, String> {
    text::decode(bytes)
        .or_else(|_| text::decode(encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes).0.as_bytes()))
}

/// `C#` and `size #2` are names.
pub(super) fn without_comment(line: &str) -> &str {
    let starts_comment = |&(at, _): &(usize, &str)| {
        at == 0 || (line[..at].ends_with(char::is_whitespace) && line[at + 1..].starts_with(char::is_whitespace))
    };
    line[..line.match_indices('#').find(starts_comment).map_or(line.len(), |(at, _)| at)].trim_end()
}

pub(super) fn is_header(line: &str) -> bool {
    let line = line.to_lowercase();
    let mut words = line.split([' ', '_', '-', '"']).filter(|word| !word.is_empty()).peekable();
    line.ends_with(':') || (words.peek().is_some() && words.all(|word| HEADER_WORDS.contains(&word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classes(bytes: &[u8], folders: &[&str]) -> Vec<String> {
        parse(bytes, &folders.iter().map(|&folder| folder.to_owned()).collect::<Vec<_>>()).unwrap().classes
    }

    #[test]
    fn every_way_of_writing_gives_the_same_classes() {
        let utf16: Vec<u8> = "\u{feff}dog\r\ncafé au lait\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for list in [
            "dog\ncafé au lait".as_bytes(),
            "\u{feff}dog \r\n\r\n café\u{a0}au lait\r\n".as_bytes(),
            "# pets\nClass Name\ndog  # the first\n#cat\ncafe\u{301} au lait\n".as_bytes(),
            "My pets:\ndog\ncafé au lait\n\u{feff}dog\ncafe\u{301} au lait\n".as_bytes(),
            "```text\nsep=,\nlabels\n------\ndog\ncafé au lait\n```\n".as_bytes(),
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
        assert!(parse(b"a\0b\0", &[]).is_err_and(|error| error.contains("save it as UTF-8")));
    }
}

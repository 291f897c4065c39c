//! JSON as Python writes it, within limits that bound what a parser holds.

use std::io::{self, Read};

/// What `NaN` and `Infinity` are read as. No id or coordinate is as large.
pub const NOT_A_NUMBER: f64 = 9e9;
const STAND_IN: &[u8] = b"9e9";
/// Of one element of a top-level list, such as an annotation.
const MAX_ITEM_BYTES: usize = 8 << 20;
const MAX_ITEMS: usize = 20_000_000;

/// Turns the `NaN` and `Infinity` that Python writes into a number of the same length.
pub struct PythonJson<R> {
    file: R,
    place: Place,
    depth: usize,
    items: usize,
    item_bytes: usize,
}

#[derive(Clone, Copy)]
enum Place {
    Outside,
    /// After so many letters.
    InWord(usize),
    InString,
    AfterBackslash,
}

impl<R> PythonJson<R> {
    pub fn new(file: R) -> Self {
        Self { file, place: Place::Outside, depth: 0, items: 0, item_bytes: 0 }
    }
}

impl<R: Read> Read for PythonJson<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        for byte in &mut buffer[..count] {
            (self.place, *byte) = match (self.place, *byte) {
                (Place::InString, b'\\') => (Place::AfterBackslash, *byte),
                (Place::InString, b'"') => (Place::Outside, *byte),
                (Place::InString | Place::AfterBackslash, _) | (_, b'"') => (Place::InString, *byte),
                (Place::Outside, b'N' | b'I') => (Place::InWord(1), STAND_IN[0]),
                (Place::InWord(at), b'A'..=b'Z' | b'a'..=b'z') => {
                    (Place::InWord(at + 1), *STAND_IN.get(at).unwrap_or(&b' '))
                }
                (_, bracket @ (b'{' | b'[')) => {
                    self.depth += 1;
                    if self.depth <= 3 {
                        (self.items, self.item_bytes) = (self.items + 1, 0);
                    }
                    (Place::Outside, bracket)
                }
                (_, bracket @ (b'}' | b']')) => {
                    self.depth = self.depth.saturating_sub(1);
                    (Place::Outside, bracket)
                }
                _ => (Place::Outside, *byte),
            };
            self.item_bytes += 1;
        }
        if self.item_bytes > MAX_ITEM_BYTES {
            return Err(io::Error::other(format!("one entry is larger than {} MiB", MAX_ITEM_BYTES >> 20)));
        }
        if self.items > MAX_ITEMS {
            return Err(io::Error::other(format!("it has more than {MAX_ITEMS} entries")));
        }
        Ok(count)
    }
}

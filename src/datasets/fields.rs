//! Numbers and lines of label files, as people and spreadsheets write them.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::class_list;

/// Of a table's cells.
pub const SEPARATORS: [u8; 4] = *b",;\t|";

/// Finite. Programs that follow their machine's language write `0,5`.
pub fn number(text: &str) -> Option<f64> {
    let text = text.trim().trim_matches('"');
    let parsed = text.parse().or_else(|_| text.replace(',', ".").replace('\u{2212}', "-").parse::<f64>());
    parsed.ok().filter(|number| number.abs() < f64::from(f32::MAX))
}

/// `7` or `7.0`, as a class's number or a pixel's value.
pub fn whole(text: &str) -> Option<u32> {
    number(text).filter(|it| it.fract() == 0.0 && (0.0..f64::from(u32::MAX)).contains(it)).map(|it| it as u32)
}

/// Parted by spaces, tabs or semicolons, or else by commas.
pub fn split(line: &str) -> Vec<&str> {
    let parts = line.split(|letter: char| letter.is_whitespace() || letter == ';');
    let fields: Vec<_> = parts.map(|field| field.trim_matches(',')).filter(|field| !field.is_empty()).collect();
    if fields.len() >= 5 {
        return fields;
    }
    fields.into_iter().flat_map(|field| field.split(',')).filter(|field| !field.is_empty()).collect()
}

/// Each with its number, but for blank ones and comments.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let trimmed = text.lines().map(|line| line.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}'));
    let is_blank = |line: &str| class_list::is_decoration(line) || line.chars().all(|letter| ",;".contains(letter));
    (1..).zip(trimmed.map(class_list::without_comment)).filter(move |(_, line)| !is_blank(line))
}

/// The rows of a table, but for empty ones.
pub fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = ReaderBuilder::new();
    let reader =
        builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All).from_reader(text.as_bytes());
    let is_row = |row: &StringRecord| row.iter().any(|cell| !cell.is_empty());
    reader.into_records().map_while(Result::ok).filter(is_row)
}

/// A space before its opening quote hides the quotes from the parser.
pub fn cell(row: &StringRecord, column: usize) -> &str {
    let cell = row.get(column).unwrap_or_default().trim_start_matches('\u{feff}');
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).trim()
}

/// Left, top, right and bottom of x, y, x, y and so on.
pub fn bounds(points: impl Iterator<Item = f32>) -> [f32; 4] {
    let mut edges = [f32::MAX, f32::MAX, f32::MIN, f32::MIN];
    for (axis, value) in [0, 1].into_iter().cycle().zip(points) {
        (edges[axis], edges[axis + 2]) = (edges[axis].min(value), edges[axis + 2].max(value));
    }
    edges
}

pub fn has_area([left, top, right, bottom]: [f32; 4]) -> bool {
    right > left && bottom > top
}

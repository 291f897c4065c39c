//! Numbers and lines of label files, as people and spreadsheets write them.

use super::class_list;

/// Finite. Programs that follow their machine's language write `0,5`.
pub fn number(text: &str) -> Option<f64> {
    let text = text.trim().trim_matches('"');
    let parsed = text.parse().or_else(|_| text.replace(',', ".").replace('\u{2212}', "-").parse::<f64>());
    parsed.ok().filter(|number| number.abs() < f64::from(f32::MAX))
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

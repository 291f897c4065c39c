//! Files that give numbered classes their names.

use std::collections::BTreeMap;

use csv::StringRecord;

use super::{
    class_list,
    fields::{self, cell},
    paths,
    summary::quoted,
    tree::Entry,
};

pub type Names = BTreeMap<u32, String>;

/// A name on each line, from 0, or a number and a name. `needed` is one more than the highest number in use: a first
/// line such as `label` is a header only if the others are enough.
pub fn parse(text: &str, needed: u32) -> Names {
    let mut lines: Vec<_> = fields::lines(text).map(|(_, line)| line).collect();
    let first_numbered = lines.iter().take(4).position(|line| numbered(line).is_some());
    let rows =
        first_numbered.and_then(|first| lines[first..].iter().map(|line| numbered(line)).collect::<Option<Vec<_>>>());
    // `10 dollars` and `20 dollars` are names.
    if let Some(rows) = rows.filter(|rows| rows[0].0 <= 1 && (rows.len() > 1 || rows[0].0 == 0))
        && rows.is_sorted_by(|a, b| a.0 < b.0)
        && (rows[0].0 == 0 || first_numbered != Some(0))
    {
        return rows.into_iter().map(|(number, name)| (number, name.to_owned())).collect();
    }
    let is_header = |first: &&&str| {
        let spare = (lines.len() - 1).checked_sub(needed as usize);
        let may_be_class = ["label", "name", "id"].contains(&&*plain(first).to_lowercase());
        class_list::is_header(plain(first)) && spare.is_some_and(|spare| spare == 0 || !may_be_class)
    };
    let title = lines.iter().take(4).position(|line| line.ends_with(':'));
    let header = title.or(lines.first().filter(is_header).map(|_| 0));
    lines.drain(..header.map_or(0, |at| at + 1));
    // LabelMe's own, which stands for -1.
    lines.retain(|line| *line != "__ignore__");
    (0..).zip(lines.into_iter().map(|line| plain(line).to_owned())).collect()
}

/// A table with a column of names, and perhaps one of their numbers. One of a single column is a plain list.
pub fn parse_table(text: &str, needed: u32) -> Result<Names, String> {
    let text: String = fields::lines(text).map(|(_, line)| format!("{line}\n")).collect();
    let tables = fields::SEPARATORS.map(|separator| fields::records(&text, separator).collect::<Vec<_>>());
    let wide =
        |rows: &Vec<StringRecord>| rows.iter().filter(|row| row.iter().filter(|it| !it.is_empty()).count() > 1).count();
    let Some(mut rows) = tables.into_iter().rev().max_by_key(wide).filter(|rows| wide(rows) * 2 > rows.len()) else {
        return Ok(parse(&text, needed));
    };
    rows.retain(|row| {
        row.iter().filter(|it| !it.is_empty()).count() > 1 || row.iter().any(|it| fields::whole(it).is_some())
    });
    let columns = || 0..rows.iter().map(StringRecord::len).max().unwrap_or(0).min(64);
    let holds_numbers =
        |at: &usize| rows.iter().filter(|row| fields::whole(cell(row, *at)).is_some()).count() * 2 >= rows.len();
    let numbers = columns().find(holds_numbers);
    let is_filled = |at: &usize| Some(*at) != numbers && rows.iter().any(|row| !cell(row, *at).is_empty());
    let is_headed = |at: &usize| class_list::is_header(cell(&rows[0], *at)) && !holds_numbers(at);
    let names = columns().filter(is_filled).min_by_key(|at| (!is_headed(at), holds_numbers(at))).unwrap_or(0);
    let Some(numbers) = numbers else {
        return Ok(parse(&rows.iter().map(|row| cell(row, names)).collect::<Vec<_>>().join("\n"), needed));
    };
    let has_header = fields::whole(cell(&rows[0], numbers)).is_none();
    let entry = |row: &StringRecord| match fields::whole(cell(row, numbers)) {
        Some(number) => {
            Ok((number, Some(cell(row, names).to_owned()).filter(|it| !it.is_empty()).unwrap_or(number.to_string())))
        }
        None => Err(format!(
            "the value of {} is {}, which is no whole number",
            quoted(cell(row, names)),
            quoted(cell(row, numbers))
        )),
    };
    rows[usize::from(has_header)..].iter().map(entry).collect()
}

/// `0 cat`, `0: cat` or `0, cat`.
fn numbered(line: &str) -> Option<(u32, &str)> {
    let (number, name) = line.split_once([' ', ':', ',', ';', '\t', '|'])?;
    Some((plain(number).parse().ok()?, plain(name))).filter(|(_, name)| !name.is_empty())
}

fn plain(cell: &str) -> &str {
    cell.trim_matches(|letter: char| letter.is_whitespace() || ",;:|\"".contains(letter))
}

/// Of files in the order of preference, the one that most likely goes with a folder's labels.
pub fn nearest<'f, T>(files: &'f [(&Entry, T)], folder: &str) -> Option<&'f (&'f Entry, T)> {
    files.iter().rev().max_by_key(|(file, _)| {
        let own = paths::folder(&file.path);
        (paths::shared_start(own, folder), paths::is_within(folder, own), paths::place(own) == paths::place(folder))
    })
}

/// The files with one of these names, in the order of the names.
pub fn files_named<'a>(files: &[&'a Entry], names: &[&str]) -> Vec<&'a Entry> {
    let named = |name| files.iter().copied().filter(move |file| paths::name(&file.path).eq_ignore_ascii_case(name));
    names.iter().copied().flat_map(named).collect()
}

//! Text as words of a bash script.

use crate::sys::shell::shell_quote;

/// One word, quoted only where it must be, so that the script stays readable.
pub fn word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:=,+@%".contains(c));
    if is_plain { text.to_owned() } else { shell_quote(text) }
}

pub fn join<T: AsRef<str>>(texts: &[T]) -> String {
    texts.iter().map(|text| word(text.as_ref())).collect::<Vec<_>>().join(" ")
}

/// An absolute path, or one that begins with `$NAME` or `${NAME}`, as a word. It is empty where `NAME` is.
pub fn folder_expression(text: &str) -> Option<String> {
    let (first, rest) = text.split_at(text.find('/').unwrap_or(text.len()));
    if first.is_empty() {
        return (!rest.is_empty()).then(|| word(rest));
    }
    let name = first.strip_prefix('$')?;
    let name = name.strip_prefix('{').and_then(|name| name.strip_suffix('}')).unwrap_or(name);
    let rest = if rest.is_empty() { String::new() } else { word(rest) };
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then(|| format!("${{{name}:+${name}{rest}}}"))
}

//! Text that is safe to show. Names and messages come from jobs, servers and other users.

/// A control, or a mark that turns the text after it around.
fn steers(c: char) -> bool {
    (c.is_control() && c != '\n') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    text.replace(steers, "\u{fffd}")
}

/// The same JSON value. JSON itself escapes only the controls below the space.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if steers(c) { safe.push_str(&format!("\\u{:04x}", u32::from(c))) } else { safe.push(c) }
    }
    safe
}

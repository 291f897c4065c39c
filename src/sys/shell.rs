//! Text as a word for a shell.

/// One word for a POSIX shell, whatever the text holds.
pub fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

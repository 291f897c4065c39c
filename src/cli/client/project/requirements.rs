//! A requirements file as one text, which needs no other file of its kind to be sent with it.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};

const MAX_DEPTH: usize = 16;

pub fn read(path: &Path) -> Result<String> {
    if path.extension().is_some_and(|ending| ["toml", "lock", "yml", "yaml", "py"].iter().any(|it| ending == *it)) {
        bail!(
            "{} is not a pip requirements file. For a package in this folder, give a file with the line `-e .`; \
             `uv export` and `pip freeze` write such files too",
            path.display()
        );
    }
    with_includes(path, 0)
}

fn with_includes(path: &Path, depth: usize) -> Result<String> {
    if depth > MAX_DEPTH {
        bail!("{} includes itself with `-r`; remove that line", path.display());
    }
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    // By its byte order mark, if it has one. PowerShell's `pip freeze > FILE` writes UTF-16.
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if text.contains('\0') || (is_damaged && text.lines().any(|line| without_comment(line).contains('\u{fffd}'))) {
        bail!("{} is not UTF-8 text; save it as that", path.display());
    }
    let mut whole = String::new();
    for line in text.lines() {
        if let Some(other) = file_after(line, "-r", "--requirement") {
            whole += &with_includes(&path.with_file_name("").join(other), depth + 1)?;
        } else if let Some(other) = file_after(line, "-c", "--constraint") {
            whole += &format!("-c {}\n", path.with_file_name("").join(other).display());
        } else {
            whole.extend([line, "\n"]);
        }
    }
    Ok(whole)
}

fn without_comment(line: &str) -> &str {
    let starts_comment = |at: &usize| *at == 0 || line[..*at].ends_with(char::is_whitespace);
    line[..line.match_indices('#').map(|(at, _)| at).find(starts_comment).unwrap_or(line.len())].trim()
}

fn file_after<'a>(line: &'a str, short: &str, long: &str) -> Option<&'a str> {
    let line = without_comment(line);
    let value = line.strip_prefix(long).or_else(|| line.strip_prefix(short))?;
    let value = value.trim_start_matches(['=', ' ', '\t']).trim_matches(['"', '\'']);
    (!value.is_empty() && !value.contains("://") && !value.contains("${")).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_are_relative_to_their_file_and_any_marked_encoding_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(dir.path().join(name), bytes).unwrap();
        fs::create_dir(dir.path().join("more")).unwrap();
        write("top.txt", b"\xef\xbb\xbf-r more/a.txt # first\r\n--require-hashes\r\n# -r not.txt caf\xe9");
        write("more/a.txt", b"--requirement=b.txt\n-c pins.txt\n-r https://example.test/c.txt");
        write("more/b.txt", &"\u{feff}six==1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
        let expected =
            "six==1\n-c /more/pins.txt\n-r https://example.test/c.txt\n--require-hashes\n# -r not.txt caf\u{fffd}\n";
        assert_eq!(read(&dir.path().join("top.txt")).unwrap().replace(dir.path().to_str().unwrap(), ""), expected);
        write("more/b.txt", b"-r a.txt");
        assert!(read(&dir.path().join("top.txt")).unwrap_err().to_string().contains("includes itself"));
    }
}

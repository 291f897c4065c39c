//! File names that come from users.

/// The longest name of one file or folder on Linux file systems, in bytes.
pub const MAX_NAME_BYTES: usize = 255;

/// Accepts `a/b.txt`; refuses anything that could name a place outside the folder it is joined to.
pub fn check_relative_name(name: &str) -> Result<(), String> {
    let fault = if name.is_empty() {
        "is empty"
    } else if name.starts_with('/') {
        "is absolute"
    } else if name.contains('\0') {
        "holds a NUL character"
    } else if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        "has an empty, `.` or `..` part"
    } else if name.split('/').any(|part| part.len() > MAX_NAME_BYTES) {
        "has a part longer than 255 bytes"
    } else {
        return Ok(());
    };
    Err(format!("file name {name:?} {fault}; use a relative name such as `src/train.py`"))
}

/// The name without its ending, if that is an archive's.
pub fn archive_stem(name: &str) -> Option<&str> {
    let lower = name.to_ascii_lowercase();
    let endings = [".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar", ".zip"];
    let stem = endings.iter().find_map(|ending| lower.strip_suffix(ending)).map(|stem| &name[..stem.len()]);
    stem.filter(|stem| check_relative_name(stem).is_ok())
}

/// By the last part of any path.
pub fn names_an_archive(path: &str) -> bool {
    path.rsplit('/').next().and_then(archive_stem).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relative_names_stay_inside() {
        for name in ["a", "src/train.py", "a b/é:1", "..a/b.."] {
            assert_eq!(check_relative_name(name), Ok(()));
        }
        for name in ["", "/etc/x", "../x", "a/../../x", "a//b", "./a", "a/", "a\0", &"x".repeat(256)] {
            assert!(check_relative_name(name).is_err(), "{name:?}");
        }
    }
}

//! Job logs. The file is the truth and a byte offset is the cursor; no log bytes enter the database.

mod follow;
mod hints;
mod merge;

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
};

use crate::sys::{files::if_present, nfs};

pub use follow::Hub;
pub use merge::merge;

/// The most that is read from a file at once.
const CHUNK: usize = 64 * 1024;

/// Where the last `lines` lines begin. Each redraw of a progress bar is a line. A log that does not exist yet is empty.
pub fn tail_offset(path: &Path, lines: u64) -> io::Result<u64> {
    let Some(file) = open_if_present(path)? else { return Ok(0) };
    let length = file.metadata()?.len();
    if lines == 0 {
        return Ok(length);
    }
    let mut wanted = lines;
    let mut buffer = vec![0; CHUNK + 1];
    // The last byte belongs to the last line, whether or not it is a newline.
    let mut end = length.saturating_sub(1);
    while end > 0 {
        let start = end.saturating_sub(CHUNK as u64);
        let block = &mut buffer[..=(end - start) as usize];
        file.read_exact_at(block, start)?;
        for (index, _) in block.windows(2).enumerate().rev().filter(|(_, pair)| ends_line(pair[0], pair[1])) {
            wanted -= 1;
            if wanted == 0 {
                return Ok(start + index as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}

/// A bar goes back with a carriage return, with backspaces, or with both.
fn ends_line(byte: u8, next: u8) -> bool {
    let goes_back = |byte| matches!(byte, b'\r' | b'\x08');
    byte == b'\n' || (goes_back(byte) && !goes_back(next) && next != b'\n')
}

fn open_if_present(path: &Path) -> io::Result<Option<File>> {
    if_present(nfs::afresh(path, File::open))
}

/// Up to `limit` bytes from `offset`; none at or past the end.
fn read_from(mut file: &File, offset: u64, limit: usize) -> io::Result<Vec<u8>> {
    let available = file.metadata()?.len().saturating_sub(offset).min(limit as u64);
    let mut bytes = Vec::with_capacity(available as usize);
    if available > 0 {
        file.seek(SeekFrom::Start(offset))?;
        file.take(available).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tail(text: &str, lines: u64) -> &str {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        &text[tail_offset(file.path(), lines).unwrap() as usize..]
    }

    #[test]
    fn the_tail_counts_lines_with_or_without_a_last_newline() {
        assert_eq!(tail("a\nb\nc\n", 2), "b\nc\n");
        assert_eq!(tail("a\nb\nc", 2), "b\nc");
        assert_eq!(tail("a\n\n", 1), "\n");
        assert_eq!(tail("a\nb\n", 0), "");
        assert_eq!(tail("a\nb\n", u64::MAX), "a\nb\n");
        assert_eq!(tail("", 3), "");
        assert_eq!(tail(&"line\n".repeat(CHUNK), 20_000).len(), 100_000);
    }

    #[test]
    #[ignore = "needs NFS"]
    fn on_nfs_a_log_that_another_replica_has_begun_is_found() {
        let [here, there] = nfs::tests::two_hosts();
        assert_eq!(tail_offset(&here.join("job/log"), 0).unwrap(), 0);
        std::fs::create_dir(there.join("job")).unwrap();
        std::fs::write(there.join("job/log"), "line\n").unwrap();
        assert_eq!(tail_offset(&here.join("job/log"), 0).unwrap(), 5);
    }

    #[test]
    fn each_redraw_of_a_progress_bar_is_a_line_of_the_tail() {
        for back in ["\r", "\x08\x08\x08", "\x08\x08\r"] {
            let log = format!("start\n{}done\n", format!("50%{back}").repeat(100_000));
            assert_eq!(tail(&log, 3), format!("50%{back}50%{back}done\n"));
        }
        assert_eq!(tail("a\r\nb\r\nc\r\n", 2), "b\r\nc\r\n");
    }
}

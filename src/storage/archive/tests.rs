use std::{
    collections::BTreeMap,
    fs,
    io::{Cursor, Write},
};

use tar::EntryType::{self, Fifo, Link, Regular, Symlink};

use super::*;
use crate::storage::Folder;

const ROOMY: Limits = Limits { max_bytes: 1 << 30, max_entries: 1000 };
const CLEAN: [(&str, &str); 3] =
    [("classes.txt", "cat\nchien é\n"), ("images_train/cat/a b.JPG", "miaow"), ("images_train/chien é/1.png", "ouaf")];

/// Names are written raw, since the tar crate would refuse the bad ones. A link's text is its target.
fn tar_of(entries: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(name, kind, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let (data, target) = if kind == Regular { (text, "") } else { ("", text) };
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn tar(prefix: &str, files: &[(&str, &str)]) -> Vec<u8> {
    let names: Vec<String> = files.iter().map(|(name, _)| format!("{prefix}{name}")).collect();
    tar_of(&names.iter().zip(files).map(|(name, (_, text))| (name.as_str(), Regular, *text)).collect::<Vec<_>>())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn bzip2(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// `CLEAN`, as a `.tar.xz`. Only the decoder is built into the server.
fn clean_xz() -> Vec<u8> {
    hex::decode(
        "fd377a585a000004e6d6b446020021010c0000008f98419ce027ff00b15d00319b084859dfbebdb0d0f086ad32826fc8678f\
         ea3f06166199520586fcd45bc371a04e1de046c82f2999ab0bb7be9c49c61f02610216d6950d392831785b565e9a38d52b01\
         6526725f0c34bd7bf4a6975f9751496609691a474ff8eba69e6df07423abd99f866df8715e93d3e3ee9df00544ae405789e9\
         a9924843c526f223543f59fb939dddd0cec405ddd196cacb6012deeace62a2d4592f57af95446620f2ef26f098bc98e355bb\
         c9c8623a6f884000000000002b4cfc0756afdbd20001cd01805000008c68a6d2b1c467fb020000000004595a",
    )
    .unwrap()
}

fn zip(files: &[(&str, &str)]) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in files {
        let stored = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        writer.start_file(*name, stored).unwrap();
        writer.write_all(text.as_bytes()).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn files(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries.iter().map(|&(name, text)| (name.to_owned(), text.to_owned())).collect()
}

struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn stage(&self, archive: &[u8], limits: Limits) -> Result<Unpacked, UnpackError> {
        let mut upload = tempfile::tempfile().unwrap();
        upload.write_all(archive).unwrap();
        unpack(upload, &self.0.path().join("staging"), &limits, &["images*".to_owned(), "classes.txt".to_owned()])
    }

    fn merge(&self) {
        merge(&self.0.path().join("staging"), &self.0.path().join("dataset")).unwrap();
    }

    fn upload(self, archive: &[u8]) -> Self {
        self.stage(archive, ROOMY).unwrap();
        self.merge();
        self
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join("dataset").join(path)).unwrap()
    }

    fn dataset(&self) -> BTreeMap<String, String> {
        let entries = Folder::open(&self.0.path().join("dataset")).unwrap().list().unwrap();
        entries
            .into_iter()
            .filter(|entry| !entry.is_dir)
            .map(|entry| (entry.path.clone(), self.read(&entry.path)))
            .collect()
    }
}

fn unpacked(archive: &[u8]) -> BTreeMap<String, String> {
    Site::new().upload(archive).dataset()
}

#[track_caller]
fn refusal(archive: &[u8]) -> String {
    let site = Site::new();
    let Err(UnpackError::Invalid(message)) = site.stage(archive, ROOMY) else { panic!("not refused as invalid") };
    assert_eq!(fs::read_dir(site.0.path()).unwrap().count(), 1, "something was written beside the staging folder");
    message
}

#[test]
fn every_format_gives_the_same_dataset() {
    let plain = tar("", &CLEAN);
    let two_members = [gzip(&plain[..700]), gzip(&plain[700..])].concat();
    let padded = [gzip(&plain), vec![0; 5000]].concat();
    for archive in [gzip(&plain), two_members, padded, bzip2(&plain), clean_xz(), zip(&CLEAN), plain] {
        assert_eq!(unpacked(&archive), files(&CLEAN));
    }
    assert_eq!(Site::new().stage(&zip(&CLEAN), ROOMY).unwrap(), Unpacked { files: 3, bytes: 22 });
}

#[test]
fn a_tar_is_known_whatever_its_first_name() {
    assert_eq!(unpacked(&tar("", &[("BZh9", "x")])), files(&[("BZh9", "x")]));
}

#[test]
fn wrapping_folders_are_dropped() {
    for prefix in ["./", "pets/", "./pets/", "home/me/pets/", "images_2024/", "pets/pets/"] {
        assert_eq!(unpacked(&tar(prefix, &CLEAN)), files(&CLEAN), "{prefix}");
    }
    assert_eq!(unpacked(&tar("a/", &[("a/b/c", "x")])), files(&[("a/b/c", "x")]));
}

#[test]
fn a_lone_folder_that_the_layout_expects_is_kept() {
    for prefix in ["", "pets/"] {
        assert_eq!(unpacked(&tar(prefix, &CLEAN[1..2])), files(&CLEAN[1..2]));
    }
}

#[test]
fn a_zip_from_a_desktop_gives_the_clean_dataset() {
    let archive = zip(&[
        ("pets\\", ""),
        ("pets\\classes.txt", "\u{feff}cat \r\n\r\nchien é\r\n\r\n"),
        ("pets\\images_train\\cat\\a b.JPG", "miaow"),
        ("pets\\images_train\\cat\\Thumbs.db", "x"),
        ("pets/images_train/chien é/1.png", "ouaf"),
        ("pets/images_train/chien é/._1.png", "x"),
        ("pets/images_train/.ipynb_checkpoints/1.png", "x"),
        ("__MACOSX/pets/._classes.txt", "x"),
        (".DS_Store", "x"),
    ]);
    assert_eq!(unpacked(&archive), files(&CLEAN));
}

#[test]
fn a_class_list_in_an_unknown_encoding_is_refused_by_name() {
    assert!(refusal(&tar("", &[("classes.txt", "a\0b\0")])).starts_with("classes.txt cannot be read"));
}

#[test]
fn parts_add_up_and_the_last_needs_no_end_blocks() {
    let last = tar("", &CLEAN[1..]);
    let first = tar("", &[CLEAN[0], (CLEAN[1].0, "replaced by the later part")]);
    assert_eq!(Site::new().upload(&first).upload(&last[..last.len() - 1024]).dataset(), files(&CLEAN));
}

#[test]
fn a_cut_off_archive_is_refused() {
    let plain = tar("", &CLEAN);
    for cut in [515, 600, 1100] {
        assert!(refusal(&plain[..cut]).contains("cut off"), "{cut}");
    }
    for archive in [gzip(&plain), bzip2(&plain), clean_xz(), zip(&CLEAN)] {
        for cut in [archive.len() / 2, archive.len() - 3] {
            assert!(refusal(&archive[..cut]).contains("cut off"), "{cut} of {:?}", &archive[..2]);
        }
    }
}

#[test]
fn a_wrong_checksum_is_refused() {
    let mut gzipped = gzip(&tar("", &CLEAN));
    let checksum = gzipped.len() - 8;
    gzipped[checksum] ^= 1;
    let mut zipped = zip(&CLEAN);
    let data = zipped.windows(5).position(|bytes| bytes == b"miaow").unwrap();
    zipped[data] ^= 1;
    assert!(refusal(&gzipped).contains("corrupt"));
    assert!(refusal(&zipped).contains("a b.JPG"));
}

#[test]
fn other_files_are_refused_with_what_to_send() {
    for upload in [&b""[..], b"<html>", b"\x28\xb5\x2f\xfd....", &gzip(b"a,b\n1,2\n"), &[7; 2000]] {
        assert!(refusal(upload).contains("send a zip, or a tar"));
    }
}

#[test]
fn paths_cannot_leave() {
    for name in ["../x", "a/../../x", "/x", "C:/x"] {
        assert!(refusal(&tar("", &[(name, "x")])).contains(name));
        assert!(refusal(&zip(&[(&name.replace('/', "\\"), "x")])).contains(name));
    }
}

#[test]
fn links_cannot_leave() {
    for entries in [
        &[("link", Symlink, "..")][..],
        &[("link", Symlink, "/tmp")],
        &[("a/link", Symlink, "../../x")],
        &[("link", Link, "../x")],
        &[("link", Link, "absent")],
        &[("pets/classes.txt", Regular, ""), ("pets/link", Symlink, "..")],
        &[("link", Symlink, "."), ("link/through", Symlink, "..")],
        &[("link", Symlink, "other"), ("link/file", Regular, "x")],
    ] {
        assert!(refusal(&tar_of(entries)).contains("link\""), "{entries:?}");
    }
}

#[test]
fn a_chain_of_links_stays_inside() {
    let site = Site::new().upload(&tar_of(&[("a/top", Symlink, ".."), ("b", Symlink, "a/top/..")]));
    let dataset = site.0.path().join("dataset").canonicalize().unwrap();
    assert_eq!(dataset.join("b").canonicalize().unwrap(), dataset.join("a"));
}

#[test]
fn links_inside_keep_working() {
    let site = Site::new().upload(&tar_of(&[
        ("pets/images_val", Symlink, "../pets/images_train"),
        ("pets/images_train/a.png", Regular, "a"),
        ("pets/images_train/b.png", Link, "./pets/images_train/a.png"),
        ("pets/images_train/b.png", Link, "pets/images_train/b.png"),
    ]));
    assert_eq!(site.read("images_val/b.png"), "a");
}

#[test]
fn pipes_and_clashing_names_are_refused() {
    assert!(refusal(&tar_of(&[("pipe", Fifo, "")])).contains("\"pipe\" is a device or a pipe"));
    assert!(refusal(&tar("", &[("a", "x"), ("a/b", "x")])).contains("both as a folder"));
    assert!(refusal(&tar("", &[("a/b", "x"), ("a", "x")])).contains("both as a folder"));
    assert!(refusal(&zip(&[(&"x".repeat(300), "x")])).contains("too long"));
}

#[test]
fn limits_are_stated_when_they_are_passed() {
    for (limits, stated) in
        [(Limits { max_bytes: 21, ..ROOMY }, "21 bytes"), (Limits { max_entries: 5, ..ROOMY }, "5 entries")]
    {
        let outcome = Site::new().stage(&tar("", &CLEAN), limits);
        assert!(matches!(&outcome, Err(UnpackError::TooLarge(message)) if message.contains(stated)), "{outcome:?}");
    }
    Site::new().stage(&tar("", &CLEAN), Limits { max_bytes: 22, max_entries: 6 }).unwrap();
}

#[test]
fn endless_padding_is_refused() {
    assert!(refusal(&gzip(&vec![0; 1 << 20]).repeat(17)).contains("far too long"));
}

#[test]
fn a_file_may_not_replace_a_folder() {
    let site = Site::new().upload(&tar("", &CLEAN));
    site.stage(&tar("", &[("images_train/cat", "x")]), ROOMY).unwrap();
    let error = check_merge(&site.0.path().join("staging"), &site.0.path().join("dataset")).unwrap_err();
    assert!(error.to_string().contains("images_train/cat"));
}

#[test]
fn an_interrupted_merge_can_be_run_again() {
    let site = Site::new().upload(&tar("", &CLEAN[1..2]));
    site.stage(&tar("", &CLEAN), ROOMY).unwrap();
    fs::rename(site.0.path().join("staging/classes.txt"), site.0.path().join("dataset/classes.txt")).unwrap();
    site.merge();
    site.merge();
    assert_eq!(site.dataset(), files(&CLEAN));
    assert!(!site.0.path().join("staging").exists());
}

proptest::proptest! {
    #[test]
    fn no_series_of_archives_leads_out_of_the_dataset(
        archives in proptest::collection::vec(
            proptest::collection::vec((ODD_PATH, proptest::sample::select(&[Regular, Regular, Symlink, Symlink, Link, EntryType::Directory]), ODD_PATH), 1..5),
            1..4,
        ),
    ) {
        let site = Site::new();
        let root = site.0.path().canonicalize().unwrap();
        let (staging, dataset) = (root.join("staging"), root.join("dataset"));
        for entries in &archives {
            let entries: Vec<_> = entries.iter().map(|(name, kind, text)| (name.as_str(), *kind, text.as_str())).collect();
            match site.stage(&tar_of(&entries), ROOMY).and_then(|_| check_merge(&staging, &dataset)) {
                Ok(()) => site.merge(),
                Err(error) => proptest::prop_assert!(matches!(error, UnpackError::Invalid(_)), "{error:?}"),
            }
            crate::sys::files::if_present(fs::remove_dir_all(&staging)).unwrap();
        }
        proptest::prop_assert!(fs::read_dir(&root).unwrap().all(|entry| entry.unwrap().path() == dataset));
        let mut folders = vec![dataset.clone()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
                let path = entry.path();
                proptest::prop_assert!(path.canonicalize().ok().is_none_or(|real| real.starts_with(&dataset)), "{path:?}");
                folders.extend(entry.file_type().unwrap().is_dir().then_some(path));
            }
        }
    }

    #[test]
    fn a_damaged_archive_is_blamed_on_itself(format in 0..5_usize, at: proptest::sample::Index, byte: u8, is_cut: bool) {
        let plain = tar("", &CLEAN);
        let mut archive = match format {
            0 => gzip(&plain),
            1 => bzip2(&plain),
            2 => clean_xz(),
            3 => zip(&CLEAN),
            _ => plain,
        };
        let at = at.index(archive.len());
        if is_cut { archive.truncate(at) } else { archive[at] = byte }
        let outcome = Site::new().stage(&archive, ROOMY);
        proptest::prop_assert!(!matches!(outcome, Err(UnpackError::Io(_))), "{outcome:?}");
    }
}

/// Few names, so that entries meet. None climbs more than once, so even a faulty unpacker stays in the test's folder.
const ODD_PATH: &str = r"(\.\./)?((a|b|a|b|images|classes\.txt|\.)//?){0,2}(a|b|classes\.txt|\.)/?|(a/)?\.\.";

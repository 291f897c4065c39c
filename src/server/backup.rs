//! Copies a live installation.
//!
//! The database is copied first, at one instant. Files follow while deletions and the last step of uploads are held
//! back, so every object in the copy has its files. Attempts' records are left out: a restored server must not find,
//! or stop, the processes of the installation that it was copied from.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use cap_std::{ambient_authority, fs::Dir};

use super::installation::{Database, Locations};
use crate::{
    storage::Layout,
    store::Store,
    sys::{draft::sync_parent, files::if_present},
};

#[derive(Debug, Default, serde::Serialize)]
pub struct Copied {
    pub files: u64,
    pub bytes: u64,
}

/// Writes `data/` and `state/` in a new folder, which appears only once it is whole.
pub async fn backup(locations: &Locations, target: &Path) -> Result<Copied> {
    let data = locations.data_dir.canonicalize().ok().map(Layout::new).filter(|data| data.marker().exists());
    let data =
        data.with_context(|| format!("{} is not a data folder; set --data-dir", locations.data_dir.display()))?;
    let state = locations.state_dir.as_deref().unwrap_or(data.root()).canonicalize().context("--state-dir")?;
    ensure!(!target.exists(), "{} exists; name a new folder", target.display());
    let beside = std::path::absolute(target)?.with_file_name("").canonicalize();
    let beside = beside.with_context(|| format!("the folder that is to hold {} does not exist", target.display()))?;
    ensure!(!beside.starts_with(data.root()), "a backup cannot go inside the data folder");

    let draft = tempfile::Builder::new().prefix(".taod-backup-").tempdir_in(beside)?;
    let (data_copy, state_copy) = (draft.path().join("data"), draft.path().join("state"));
    fs::create_dir(&data_copy)?;
    DirBuilder::new().mode(0o700).create(&state_copy)?;

    let hold = data.backup_lock()?;
    hold.lock()?;
    match locations.database(&state)? {
        Database::Sqlite(file) => Store::copy_sqlite(&file, &state_copy.join("taod.db")).await?,
        Database::Postgres(url) => dump_postgres(url, &state_copy.join("postgres.dump"))?,
    }
    let mut copied = Copied::default();
    let is_key = |path: &Path| {
        path.extension().is_some_and(|extension| extension == "key") && path.parent() == Some(Path::new(""))
    };
    copy_tree(&open(&state)?, &state_copy, Path::new(""), &is_key, &mut copied)?;
    copy_tree(&open(data.root())?, &data_copy, Path::new(""), &Layout::is_backed_up, &mut copied)?;
    File::create(Layout::new(data_copy).restored_marker())?;

    rustix::fs::syncfs(File::open(draft.path())?)?;
    fs::rename(draft.path(), target).with_context(|| format!("cannot create {}", target.display()))?;
    sync_parent(target)?;
    Ok(copied)
}

fn open(path: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(path, ambient_authority())
}

fn dump_postgres(url: &str, file: &Path) -> Result<()> {
    let mut url = url::Url::parse(url).context("--database is not a valid Postgres URL")?;
    let mut dump = Command::new("pg_dump");
    // Kept out of `ps`.
    if let Some(password) = url.password() {
        dump.env("PGPASSWORD", &*percent_encoding::percent_decode_str(password).decode_utf8_lossy());
        let _ = url.set_password(None);
    }
    dump.args(["--format=custom", "--no-owner", "--dbname", url.as_str(), "--file"]).arg(file);
    let output = dump.output().context("cannot run `pg_dump`; install Postgres's client programs")?;
    if !output.status.success() {
        bail!("pg_dump failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(())
}

/// Links are copied as links. Whatever a running job removes in the meantime is passed over.
fn copy_tree(from: &Dir, to: &Path, at: &Path, wanted: &dyn Fn(&Path) -> bool, copied: &mut Copied) -> Result<()> {
    for entry in from.entries()? {
        let entry = entry?;
        let (path, copy): (PathBuf, _) = (at.join(entry.file_name()), to.join(entry.file_name()));
        if !wanted(&path) {
            continue;
        }
        let failed = || format!("cannot copy {}", path.display());
        let Some(kind) = if_present(entry.file_type()).with_context(failed)? else { continue };
        if kind.is_dir() {
            let Some(folder) = if_present(entry.open_dir()).with_context(failed)? else { continue };
            fs::create_dir(&copy).with_context(failed)?;
            copy_tree(&folder, &copy, &path, wanted, copied)?;
            // Times are part of a job's archive, whose bytes a half-finished download relies on.
            let modified = folder.dir_metadata().and_then(|folder| folder.modified()).with_context(failed)?;
            File::open(&copy).and_then(|copy| copy.set_modified(modified.into_std())).with_context(failed)?;
        } else if kind.is_symlink() {
            let link = from.read_link_contents(entry.file_name());
            if_present(link.and_then(|link| std::os::unix::fs::symlink(link, &copy))).with_context(failed)?;
        } else if kind.is_file() {
            let bytes = entry.open().and_then(|file| copy_file(file.into_std(), &copy));
            if let Some(bytes) = if_present(bytes).with_context(failed)? {
                copied.files += 1;
                copied.bytes += bytes;
            }
        }
    }
    Ok(())
}

/// As much as the file held at first, so that a growing log cannot keep the copy from ending.
fn copy_file(file: File, to: &Path) -> io::Result<u64> {
    let metadata = file.metadata()?;
    let mut copy = File::create(to)?;
    // Without setuid: the copy belongs to whoever makes the backup, who may be root.
    copy.set_permissions(Permissions::from_mode(metadata.mode() & 0o777))?;
    let bytes = io::copy(&mut io::Read::take(file, metadata.len()), &mut copy)?;
    copy.set_modified(metadata.modified()?)?;
    Ok(bytes)
}

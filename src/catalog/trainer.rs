//! Puts the bundled trainers' source where jobs can run it.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use include_dir::{Dir, include_dir};
use sha2::{Digest, Sha256};

static SOURCE: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/trainer");

/// The folder is named after its contents, so an upgrade never changes the code under a running job.
static NAME: LazyLock<String> = LazyLock::new(|| {
    let mut digest = Sha256::new();
    for file in files(&SOURCE) {
        digest.update(file.path().as_os_str().as_encoded_bytes());
        digest.update(file.contents());
    }
    format!("trainer-{}", hex::encode(&digest.finalize()[..8]))
});

fn files(dir: &'static Dir) -> Vec<&'static include_dir::File<'static>> {
    let packages = dir.dirs().filter(|dir| dir.get_file(dir.path().join("__init__.py")).is_some());
    dir.files().chain(packages.flat_map(files)).collect()
}

pub fn install(cache_dir: &Path) -> io::Result<PathBuf> {
    let dir = cache_dir.join(&*NAME);
    if dir.is_dir() {
        return Ok(dir);
    }
    fs::create_dir_all(cache_dir)?;
    let staging = tempfile::tempdir_in(cache_dir)?;
    for file in files(&SOURCE) {
        let path = staging.path().join(file.path());
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut copy = File::create(path)?;
        copy.write_all(file.contents())?;
        copy.sync_all()?;
    }
    fs::set_permissions(staging.path(), Permissions::from_mode(0o755))?;
    match fs::rename(staging.path(), &dir) {
        // Another server on the same data folder may have been quicker.
        Err(error) if !dir.is_dir() => Err(error),
        _ => Ok(dir),
    }
}

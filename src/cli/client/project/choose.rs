//! Which files the paths of `--file` stand for.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
    sync::mpsc,
};

use anyhow::{Context, Result, bail};
use ignore::{DirEntry, WalkBuilder};

use super::remark;
use crate::{
    domain::project::{MAX_BYTES, MAX_ENTRIES, too_large},
    sys::files::relative_link,
};

const REMARKS_SHOWN: usize = 5;

/// By their names in the job's folder.
pub type Chosen = BTreeMap<PathBuf, Member>;

#[derive(PartialEq, Eq)]
pub enum Member {
    Folder,
    Link(PathBuf),
    File { path: PathBuf, size: u64, mode: u32 },
}

/// A path that the user named.
struct Root {
    /// With no link in it.
    real: PathBuf,
    name: PathBuf,
}

/// A path below the current folder keeps its place, so that the command can name it as it would here.
pub fn name_for(path: &Path) -> PathBuf {
    let is_below = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    match path.file_name() {
        Some(name) if !is_below => name.into(),
        _ => path.components().filter(|part| is_below && *part != Component::CurDir).collect(),
    }
}

impl Root {
    fn new(path: &Path) -> Result<Self> {
        let name = name_for(path);
        Ok(Self { real: path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?, name })
    }

    fn name_of(&self, real: &Path) -> Option<PathBuf> {
        Some(self.name.iter().chain(real.strip_prefix(&self.real).ok()?).collect())
    }

    fn walk(&self, left_out: mpsc::Sender<(PathBuf, &'static str)>) -> ignore::Walk {
        let (mut walk, is_top) = (WalkBuilder::new(&self.real), self.name.as_os_str().is_empty());
        // In a repository, ignore files count only up to its root, as they do for git.
        walk.require_git(self.real.ancestors().any(|folder| folder.join(".git").exists()));
        walk.hidden(false).ignore(false).add_custom_ignore_filename(".taodignore");
        walk.filter_entry(move |entry| {
            let why = not_of_the_project(entry, is_top);
            why.is_none_or(|why| left_out.send((entry.path().to_owned(), why)).is_err())
                && entry.file_name() != ".git"
                && entry.file_name() != "__pycache__"
        });
        walk.build()
    }
}

/// Why it is left out although no ignore file names it.
fn not_of_the_project(entry: &DirEntry, is_top: bool) -> Option<&'static str> {
    let (name, is_file) = (entry.file_name().to_string_lossy(), entry.file_type().is_some_and(|kind| kind.is_file()));
    let holds = |name: &str| !is_file && entry.path().join(name).exists();
    if holds("pyvenv.cfg") || holds("conda-meta") {
        Some("a Python environment")
    } else if ["taod-data", "admin.key"].contains(&&*name)
        || holds("taod.db")
        || (holds("installation") && holds("users"))
    {
        Some("a server's own")
    } else if name == "taod-results" {
        Some("downloaded results")
    } else if name == "status.json" && is_top && entry.depth() == 1 {
        Some("an earlier run's curves")
    } else {
        None
    }
}

pub fn members(paths: &[PathBuf]) -> Result<Chosen> {
    let roots = paths.iter().map(|path| Root::new(path)).collect::<Result<Vec<_>>>()?;
    let (mut chosen, mut remarks) = (Chosen::new(), Vec::new());
    for (root, given) in roots.iter().zip(paths) {
        let ((sender, left_out), mut found) = (mpsc::channel(), 0);
        for entry in root.walk(sender) {
            let entry = entry.with_context(|| format!("cannot read all of {}", given.display()))?;
            let Some(name) = root.name_of(entry.path()).filter(|name| name != Path::new("")) else { continue };
            // A link that is named itself is followed.
            if entry.depth() > 0 && entry.path_is_symlink() && roots.iter().any(|other| other.name == name) {
                continue;
            }
            let Some(member) = member(&entry, &name, &roots)? else {
                remarks.push((name, "neither a file nor a link to one"));
                continue;
            };
            found += usize::from(member != Member::Folder);
            if chosen.get(&name).is_some_and(|other| *other != member) {
                bail!("two different files would both be called {}; rename one", name.display());
            }
            chosen.insert(name, member);
            if chosen.len() as u64 > MAX_ENTRIES {
                bail!(
                    "a project may hold {MAX_ENTRIES} files and folders, and the count ran out in {}; name what the \
                     job does not need in .taodignore, and send data with `taod upload`",
                    entry.path().parent().unwrap_or(given).display()
                );
            }
        }
        if found == 0 {
            bail!(
                "{} holds no file to send. If a .gitignore there or above names them, bring them back with a line \
                 such as `!*.py` in .taodignore, or name each with --file",
                given.display()
            );
        }
        remarks.extend(left_out.try_iter().filter_map(|(path, why)| Some((root.name_of(&path)?, why))));
    }
    remarks.retain(|(name, _)| !chosen.contains_key(name));
    remark_on(remarks);
    check_size(&chosen).map(|()| chosen)
}

/// `None` for a socket, a pipe or a link to nothing.
fn member(entry: &DirEntry, name: &Path, roots: &[Root]) -> Result<Option<Member>> {
    let path = entry.path();
    if name.to_str().is_none() {
        bail!("the name of {} is not UTF-8; rename it, or name it in .taodignore", path.display());
    }
    let metadata = fs::symlink_metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    if metadata.is_symlink() {
        let Ok(target) = path.canonicalize() else { return Ok(None) };
        let Some(target) = roots.iter().find_map(|root| root.name_of(&target)) else {
            bail!(
                "{0} is a link to {1}, outside the files that are sent. Name it in .taodignore, or add `--file {0}` \
                 to send what it leads to",
                name.display(),
                target.display()
            );
        };
        return Ok(Some(Member::Link(relative_link(name, &target))));
    }
    let file = || Member::File { path: path.to_owned(), size: metadata.len(), mode: metadata.mode() & 0o777 };
    Ok(if metadata.is_dir() { Some(Member::Folder) } else { metadata.is_file().then(file) })
}

fn remark_on(mut left_out: Vec<(PathBuf, &str)>) {
    left_out.sort_by_key(|(name, _)| (name.iter().count(), name.clone()));
    let mut shown: Vec<_> =
        left_out.iter().take(REMARKS_SHOWN).map(|(name, why)| format!("{} ({why})", name.display())).collect();
    shown.extend((left_out.len() > REMARKS_SHOWN).then(|| format!("and {} more", left_out.len() - REMARKS_SHOWN)));
    if !shown.is_empty() {
        remark(&format!("left out {}", shown.join(", ")));
    }
}

fn check_size(chosen: &Chosen) -> Result<()> {
    let size = |(name, member): (&PathBuf, &Member)| match member {
        Member::File { size, .. } => Some((*size, name.display().to_string())),
        Member::Folder | Member::Link(_) => None,
    };
    let files: Vec<_> = chosen.iter().filter_map(size).collect();
    if files.iter().map(|(size, _)| size).sum::<u64>() > MAX_BYTES {
        bail!(too_large(files, MAX_BYTES));
    }
    Ok(())
}

//! Finding the folders of a bucket that hold a dataset, by their objects' names alone.

use std::collections::{BTreeMap, BTreeSet};

use super::{Error, Result, Workspaces, workspaces::QUICK_RETRIES};
use crate::{
    catalog::{Network, Role, layout},
    domain::workspace::Workspace,
    sys::{cpu, names::archive_stem},
};

impl Workspaces<'_> {
    /// The folders at or below `top` that have the layout for all the roles, in `format` or else in any of the type's.
    pub async fn find_datasets(
        &self,
        workspace: &Workspace,
        top: &str,
        kind: &Network,
        format: Option<&str>,
        roles: &[Role],
    ) -> Result<Vec<String>> {
        let formats = kind.formats.iter().filter(|known| format.is_none_or(|format| format == *known));
        let expected = |format: &String| {
            let roles = roles.iter().chain(&[Role::Own]);
            roles.flat_map(|role| layout::expected(&kind.dataset_type, format, *role)).collect()
        };
        let layouts: Vec<Vec<_>> = formats.map(expected).collect();
        if layouts.is_empty() {
            let (kind, known) = (&kind.dataset_type, kind.formats.join(", "));
            return Err(Error::Invalid(format!("a dataset of type {kind} has no such format; use one of {known}")));
        }
        let listing = async {
            let client = self.engine.bucket_client(workspace, None, QUICK_RETRIES)?;
            client.list(top, self.engine.config.limits.max_archive_entries).await
        };
        let objects =
            listing.await.map_err(|fault| Error::Invalid(format!("cannot list `{top}/`: {}", fault.message)))?;
        Ok(cpu::aside(|| matching_folders(objects.iter().map(|object| object.key.as_str()), &layouts)))
    }
}

/// Only a folder's own entries are compared, since what lies deeper may be inside an archive.
fn matching_folders<'a>(keys: impl Iterator<Item = &'a str>, layouts: &[Vec<&str>]) -> Vec<String> {
    let mut entries = BTreeMap::<&str, BTreeSet<&str>>::new();
    let mut with_files = BTreeSet::new();
    for key in keys {
        let mut path = archive_stem(key).unwrap_or(key);
        with_files.extend(path.rsplit_once('/').map(|(folder, _)| folder));
        while let Some((folder, name)) = path.rsplit_once('/') {
            entries.entry(folder).or_default().insert(name);
            path = folder;
        }
    }
    let mut found: Vec<String> = Vec::new();
    for (folder, names) in entries {
        let has =
            |wanted: &&str| wanted.split(" | ").any(|path| names.contains(path.split('/').next().unwrap_or(path)));
        // A type with no known layout takes any folder that holds a file.
        let fits =
            |layout: &Vec<&str>| if layout.is_empty() { with_files.contains(folder) } else { layout.iter().all(has) };
        if layouts.iter().any(fits) {
            found.push(folder.to_owned());
        }
    }
    found
}

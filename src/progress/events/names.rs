//! What each tag of each event file is called among a job's curves.
//!
//! Writers name their folders by the time or by a count, so a name that held the folder would differ between jobs and
//! between attempts. A curve is therefore called by its tag, and by only as much of its folder as tells it apart.

use std::collections::{BTreeMap, BTreeSet, HashSet};

#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub attempt: u32,
    /// Empty, or ending in `/`.
    pub folder: &'a str,
    pub tag: &'a str,
}

pub(super) fn folder_of(path: &str) -> &str {
    &path[..path.rfind('/').map_or(0, |slash| slash + 1)]
}

/// One name for each source. `folders` are all those that hold an event file.
pub(super) fn names(sources: &[Source], folders: &HashSet<&str>) -> Vec<String> {
    let places: Vec<_> = sources.iter().map(|source| (source.attempt, ungrouped(source, folders))).collect();
    let mut rivals = BTreeMap::<_, BTreeSet<_>>::new();
    for (attempt, (folder, tag)) in &places {
        rivals.entry((*attempt, tag.as_str())).or_default().insert(*folder);
    }
    let mut labels = BTreeMap::new();
    for ((attempt, tag), folders) in &rivals {
        labels.extend(differences(folders).map(|(folder, label)| ((*attempt, *tag, folder), label)));
    }
    let used: HashSet<_> = labels.iter().map(|((_, tag, _), label)| (*tag, label.as_str())).collect();
    let name = |(attempt, (folder, tag)): &(u32, (&str, String))| {
        let (own, last) = (&labels[&(*attempt, tag.as_str(), *folder)], folder.rsplit('/').nth(1).unwrap_or_default());
        // A resumed run that has not yet validated goes on with `train/loss`.
        let label = if own.is_empty() && used.contains(&(tag.as_str(), last)) { last } else { own };
        if label.is_empty() { tag.clone() } else { format!("{label}/{tag}") }
    };
    places.iter().map(name).collect()
}

/// `add_scalars("loss", {"val": ...})` writes the tag `loss` into a subfolder of its writer's: `loss_val` from
/// PyTorch, and `loss/val` from tensorboardX. This gives the writer's folder and `loss/val`.
fn ungrouped<'a>(&Source { folder, tag, .. }: &Source<'a>, folders: &HashSet<&str>) -> (&'a str, String) {
    let starts = [format!("{}_", tag.replace('/', "_")), format!("{tag}/")];
    let mut above = [0].into_iter().chain(folder.match_indices('/').map(|(slash, _)| slash + 1));
    let grouped = above.find_map(|length| {
        let (writers, rest) = folder.split_at(length);
        let key = starts.iter().find_map(|start| rest.strip_prefix(start))?.strip_suffix('/')?;
        folders.contains(writers).then(|| (writers, format!("{tag}/{key}")))
    });
    grouped.unwrap_or_else(|| (folder, tag.to_owned()))
}

/// Each folder, and its path without the beginning and the end that all of them share.
fn differences<'a>(folders: &BTreeSet<&'a str>) -> impl Iterator<Item = (&'a str, String)> {
    let paths: Vec<Vec<_>> = folders.iter().map(|folder| folder.split_terminator('/').collect()).collect();
    let (first, shortest) = (&paths[0], paths.iter().map(Vec::len).min().unwrap_or(0));
    let head = (0..shortest).take_while(|&at| paths.iter().all(|path| path[at] == first[at])).count();
    let is_shared = |back: &usize| paths.iter().all(|path| path[path.len() - back] == first[first.len() - back]);
    let tail = (1..=shortest - head).take_while(is_shared).count();
    folders.iter().copied().zip(paths).map(move |(folder, path)| (folder, path[head..path.len() - tail].join("/")))
}

//! Images that are copies of each other.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hasher},
    io::{BufRead, BufReader},
};

use super::{parallel, paths, picture::TAIL_BYTES, tree::Tree};

/// Groups of identical files, by their places in `images`. Only files of one size and ending are read whole.
pub fn identical(tree: &Tree, images: &[usize]) -> Vec<Vec<usize>> {
    let outline = |at: usize| {
        let image = &tree.images[images[at]];
        Some((image.size, tree.pictures()[images[at]].as_ref().ok()?.tail))
    };
    let alike = groups((0..images.len()).map(|at| (outline(at), at))).concat();
    let hashes = parallel::map(&alike, |&at| {
        let image = &tree.images[images[at]];
        Some((outline(at), if image.size > TAIL_BYTES { hash(tree, image.path)? } else { 0 }))
    });
    groups(hashes.into_iter().zip(alike))
}

/// Roboflow's augmented copies of one image share the name before `.rf.`.
pub fn augmented(tree: &Tree, images: &[usize]) -> Vec<Vec<usize>> {
    let original = |image: &usize| Some(paths::name(tree.images[*image].path).split_once(".rf.")?.0);
    groups(images.iter().map(original).zip(0..))
}

fn groups<K: Ord>(keyed: impl Iterator<Item = (Option<K>, usize)>) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<K, Vec<usize>>::new();
    for (key, at) in keyed.filter_map(|(key, at)| Some((key?, at))) {
        groups.entry(key).or_default().push(at);
    }
    let mut groups: Vec<_> = groups.into_values().filter(|group| group.len() > 1).collect();
    groups.sort_unstable();
    groups
}

fn hash(tree: &Tree, path: &str) -> Option<u64> {
    let (mut reader, mut hash) = (BufReader::with_capacity(1 << 16, tree.open(path).ok()?), DefaultHasher::new());
    while let bytes @ [_, ..] = reader.fill_buf().ok()? {
        hash.write(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Some(hash.finish())
}

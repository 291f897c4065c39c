//! Names of classes and files that every loader reads as they are meant.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Serialize;

use super::{Form, Scheme};

/// Of what NVIDIA's specs take for a KITTI class, less room for a number.
const KITTI_CHARS: usize = 34;
/// Within a file name's 255 bytes, with a number and an ending.
const NAME_BYTES: usize = 200;

/// A model's classes in the order of their numbers, each as the data has it and as it is written.
#[derive(Debug, Default, Serialize)]
pub struct Classes(Vec<(String, String)>);

impl Classes {
    /// Joined by name.
    pub fn new<'a>(form: Form, names: impl IntoIterator<Item = &'a String>) -> Self {
        let (mut seen, mut taken) = (HashSet::new(), BTreeSet::new());
        let names = names.into_iter().filter(|name| seen.insert(*name));
        let mut classes: Vec<_> =
            names.map(|name| (name.clone(), unique(&mut taken, class_name(form, name)))).collect();
        if matches!(form, Form::Folders | Form::Kitti) {
            // As the TensorFlow networks number them.
            classes.sort_by(|(_, a), (_, b)| a.cmp(b));
        }
        Self(classes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn written(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(|(_, written)| written.as_str())
    }

    /// A line for each of the model's outputs. `None` where the network numbers them itself, and writes such a list.
    pub fn by_output(&self, scheme: Scheme) -> Option<String> {
        let unused = std::iter::repeat_n("background", scheme.first_id.into());
        let names = unused.chain(self.0.iter().map(|(name, _)| name.as_str()));
        (scheme.form != Form::Kitti).then(|| super::lines(names.map(|name| name.replace(['\n', '\r'], " "))))
    }

    pub(super) fn name(&self, number: usize) -> &str {
        &self.0[number].1
    }

    pub(super) fn numbers(&self, names: &[String]) -> Vec<Option<usize>> {
        let known: HashMap<_, _> = self.0.iter().map(|(name, _)| name).zip(0..).collect();
        names.iter().map(|name| known.get(name).copied()).collect()
    }
}

fn class_name(form: Form, name: &str) -> String {
    match form {
        Form::Kitti => {
            let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c.to_ascii_lowercase() } else { '_' };
            name.chars().take(KITTI_CHARS).map(plain).collect()
        }
        Form::Folders | Form::Coco | Form::Masks => plain(name),
    }
}

/// Means nothing to a glob, a spec or a list of lines.
fn plain(name: &str) -> String {
    let is_odd = |c: char| c.is_control() || "/\\*?[]${}".contains(c);
    let name = name[..name.floor_char_boundary(NAME_BYTES)].trim().replace(is_odd, "_");
    if name.is_empty() || name.starts_with('.') { format!("_{name}") } else { name }
}

fn unique(taken: &mut BTreeSet<String>, wanted: String) -> String {
    let (mut name, mut number) = (wanted.clone(), taken.len());
    while !taken.insert(name.clone()) {
        number += 1;
        name = format!("{wanted}-{number}");
    }
    name
}

/// The images of a part lie in one folder, and are paired with their labels by stem.
#[derive(Default)]
pub(super) struct Stems(BTreeSet<String>);

impl Stems {
    /// Its own stem, or if that is taken its whole path.
    pub fn add(&mut self, path: &str) -> String {
        let name = path.rsplit('/').next().unwrap_or(path);
        let own = plain(name.rsplit_once('.').map_or(name, |(stem, _)| stem));
        let wanted = if self.0.contains(&own) { plain(&path.replace('.', "_")) } else { own };
        unique(&mut self.0, wanted)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }
}

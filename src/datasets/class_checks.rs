//! Classes that are likely slips: two spellings of one, and those that nothing teaches.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    found::Found,
    index::Split,
    paths,
    summary::{Gravity, listed},
};

/// Reports them, given each image's split and classes. Gives a refusal if validation could score nothing.
pub fn check<'k>(images: impl Iterator<Item = (Option<Split>, &'k [u32])>, found: &mut Found) -> Option<String> {
    let mut by_split = BTreeMap::<_, BTreeSet<u32>>::new();
    images.for_each(|(split, classes)| by_split.entry(split).or_default().extend(classes));
    let used: BTreeSet<_> = by_split.values().flatten().copied().collect();
    let name = |class: &u32| &*found.classes.names[*class as usize];

    let mut spellings = BTreeMap::<_, Vec<_>>::new();
    used.iter().map(name).for_each(|name| spellings.entry(paths::folded(name)).or_default().push(name));
    let alike: Vec<_> = spellings.into_values().filter(|names| names.len() > 1).flatten().collect();
    if !alike.is_empty() {
        let problem = format!(
            "some classes differ only in letter case, and are kept apart: {}; to join them, spell them alike",
            listed(&alike)
        );
        found.problems.add(Gravity::Choice, "", problem);
    }

    // A set with no training images is for evaluation.
    let trained = by_split.get(&Some(Split::Train))?;
    if used.len() > trained.len() {
        let untrained = listed(used.difference(trained).map(name));
        let problem = format!("no training image has {untrained}; a model learns only the classes in `train`");
        found.problems.add(Gravity::Choice, "", problem);
    }
    let validated = by_split.get(&Some(Split::Val)).filter(|it| !it.is_empty() && it.is_disjoint(trained))?;
    Some(format!(
        "no validation image has a class that training has: `val` has {}, and `train` has {}; give a class the same \
         name in both{}",
        listed(validated.iter().map(name)),
        if trained.is_empty() { "none".to_owned() } else { listed(trained.iter().map(name)) },
        if alike.is_empty() { "" } else { ", in the same letter case" }
    ))
}

//! Splits that are given as lists of images, such as VOC's `ImageSets/Main/train.txt`.

use super::{
    fields,
    found::Found,
    index::{Split, Task},
    pairing::ByName,
    paths,
    summary::{Gravity, counted},
    tree::{Entry, MAX_LIST_FILE, Tree},
};

/// Gives a split to the labelled images that the dataset's lists name.
pub fn apply(tree: &Tree, found: &mut Found) {
    let is_for_task = |file: &&Entry| {
        let task = paths::name(paths::folder(&file.path)).to_ascii_lowercase();
        !["layout", "action"].contains(&&*task)
    };
    let texts = tree.with_extension(&["txt"]).into_iter().filter(is_for_task);
    let (both, mut lists): (Vec<_>, Vec<_>) =
        texts.partition(|file| paths::stem(&file.path).eq_ignore_ascii_case("trainval"));
    lists.retain(|file| paths::split_word(paths::stem(&file.path)).is_some());
    // VOC has lists for each task, which disagree.
    let own = if found.task == Some(Task::Segmentation) { "segmentation" } else { "main" };
    let is_own = |file: &&Entry| paths::name(paths::folder(&file.path)).eq_ignore_ascii_case(own);
    let has_own = lists.iter().chain(&both).any(is_own);
    let mut lists: Vec<_> =
        lists.into_iter().filter_map(|file| Some((paths::split_word(paths::stem(&file.path))?, file))).collect();
    lists.sort_by_key(|(split, _)| *split);
    let has_train = lists.first().is_some_and(|(split, _)| *split == Split::Train);
    let has_val = lists.iter().any(|(split, _)| *split == Split::Val);
    lists.extend(both.into_iter().filter(|_| !has_train || !has_val).map(|file| (Split::Train, file)));
    lists.retain(|(_, file)| !has_own || is_own(file));
    assign(tree, found, &lists);
}

/// An image stays in the first split that names it, so a `val` that repeats `train` leaves a fifth to be held out.
pub fn assign(tree: &Tree, found: &mut Found, lists: &[(Split, &Entry)]) {
    if lists.is_empty() {
        return;
    }
    let mut splits = vec![None; tree.images.len()];
    for (split, file) in lists {
        let text = tree.text(file, MAX_LIST_FILE).unwrap_or_else(|why| {
            found.note(Gravity::Choice, &file.path, format!("this list of a split is not used: {why}"));
            String::new()
        });
        let (by_name, mut repeated) = (ByName::new(tree, &file.path), 0);
        for (_, line) in fields::lines(&text) {
            // A label or a mask's path may follow the name.
            let first = line.split([' ', '\t', ',', ';']).next().unwrap_or(line);
            let images =
                [line, first].into_iter().map(|name| by_name.find(name.trim_matches('"'))).find(|it| !it.is_empty());
            for image in images.into_iter().flatten() {
                repeated += usize::from(*splits[image].get_or_insert(*split) != *split);
            }
        }
        if repeated > 0 && !paths::stem(&file.path).eq_ignore_ascii_case("trainval") {
            let problem = format!("it lists {} of an earlier split, where they stay", counted(repeated, "image"));
            found.note(Gravity::Choice, &file.path, problem);
        }
    }
    let is_used = found.labelled.iter().any(|it| splits[it.image].is_some());
    let mut unlisted = 0;
    for labelled in &mut found.labelled {
        labelled.split = labelled.split.or(splits[labelled.image]);
        unlisted += usize::from(labelled.split.or(tree.folder_of(labelled.image).split).is_none());
    }
    if is_used && unlisted > 0 && lists.iter().any(|(split, _)| *split == Split::Train) {
        let problem = format!("no list of a split names {}; they are trained on", counted(unlisted, "labelled image"));
        found.note(Gravity::Choice, paths::folder(&lists[0].1.path), problem);
    }
}

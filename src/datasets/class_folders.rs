//! A folder of images for each class, perhaps under splits and under folders that wrap them.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    class_list,
    found::{Classes, Found, Frame, Label, Labelled},
    index::{Split, Task},
    lists, paths,
    tree::{MAX_SMALL_FILE, Tree},
};

/// What a repository keeps pictures in, beside its data.
const ASIDES: [&str; 12] = [
    "assets",
    "doc",
    "docs",
    "examples",
    "figs",
    "figures",
    "notebooks",
    "output",
    "outputs",
    "results",
    "runs",
    "static",
];

/// A folder with images somewhere in it.
#[derive(Default)]
struct Node<'a> {
    path: &'a str,
    images: Vec<usize>,
    children: BTreeMap<&'a str, Node<'a>>,
}

impl Node<'_> {
    fn name(&self) -> &str {
        paths::name(self.path)
    }

    fn is_leaf(&self) -> bool {
        self.children.is_empty()
    }

    fn all_images(&self) -> Vec<usize> {
        self.images.iter().copied().chain(self.children.values().flat_map(Node::all_images)).collect()
    }
}

/// `keeps_listed` keeps a class that `classes.txt` names and no folder does, as TAO's networks do.
pub fn read<'a>(tree: &Tree<'a>, keeps_listed: bool, masks: &[usize]) -> Option<Found<'a>> {
    let (mut top, masks) = (Node::default(), BTreeSet::from_iter(masks.iter().copied()));
    for (number, image) in tree.images.iter().enumerate().filter(|(number, _)| !masks.contains(number)) {
        let mut node = &mut top;
        for (end, _) in image.path.match_indices('/') {
            let path = &image.path[..end];
            node = node.children.entry(path).or_insert_with(|| Node { path, ..Node::default() });
        }
        node.images.push(number);
    }
    let mut search = Search { tree, classes: Vec::new() };
    search.descend(&top, None);
    let names: Vec<_> = search.classes.iter().map(|(class, _)| class.name().to_owned()).collect();
    let mut found = Found::new(Task::Classification, "class_folders");
    found.masks.extend(masks);
    found.classes = in_order(tree, paths::folder(search.classes.first()?.0.path), &names, keeps_listed);
    for (class, split) in search.classes {
        let number = found.classes.number(class.name());
        for image in class.all_images() {
            // Some sets have their splits inside each class.
            let below = paths::upwards(tree.folder_of(image).path).take_while(|folder| *folder != class.path);
            let split = split.or(below.filter_map(|folder| tree.split_named(folder)).last());
            found.labelled.push(Labelled {
                image,
                source: class.path,
                split,
                label: Label::Class(number),
                frame: Frame::Pixels,
            });
        }
    }
    if found.labelled.iter().all(|it| it.split.is_none()) {
        lists::apply(tree, &mut found);
    }
    // Said outright, since a class named `train` or `valid` is no split.
    for labelled in &mut found.labelled {
        labelled.split.get_or_insert(Split::Train);
    }
    Some(found)
}

struct Search<'n, 'a> {
    tree: &'n Tree<'a>,
    classes: Vec<(&'n Node<'a>, Option<Split>)>,
}

impl<'n, 'a> Search<'n, 'a> {
    fn descend(&mut self, node: &'n Node<'a>, split: Option<Split>) {
        let split_of = |child: &Node| self.tree.split_named(child.path);
        let (mut splits, mut others): (Vec<_>, Vec<_>) = node.children.values().partition(|it| split_of(it).is_some());
        splits.sort_by_key(|child| split_of(child));
        let has_train = splits.first().is_some_and(|first| split_of(first) == Some(Split::Train));
        let images: Vec<_> = others.extract_if(.., |child| paths::names_images(child.name())).collect();
        let holders: Vec<_> = images.iter().copied().filter(|child| !child.is_leaf()).collect();
        if splits.iter().any(|child| !child.is_leaf()) && (split.is_none() || others.is_empty()) {
            // In TAO's layout, `images` is `images_train` if there is none.
            for child in holders.into_iter().filter(|_| !has_train) {
                self.descend(child, split);
            }
            for child in splits {
                self.descend(child, self.tree.split_named(child.path));
            }
            return;
        }
        // Beside `images`, a folder of labels or masks is no class.
        if !images.is_empty() {
            others.retain(|child| !paths::names_labels(child.name()));
        }
        if !holders.is_empty() {
            return holders.into_iter().for_each(|child| self.descend(child, split));
        }
        // Trains are a class beside buses, and `valid` is one beside `invalid`. Beside both, `test` is new images.
        let is_new_images = |only| split.is_none() && split_of(only) == Some(Split::Test) && others.len() > 1;
        if !others.is_empty() && (split.is_some() || matches!(splits[..], [only] if !is_new_images(only))) {
            others.append(&mut splits);
        }
        let data: Vec<_> = others.iter().copied().filter(|it| !ASIDES.contains(&&*it.name().to_lowercase())).collect();
        match data[..] {
            [only] if self.wraps(only) => self.descend(only, split),
            // Images and their masks, whose names did not pair.
            [a, b]
                if paths::names_only_labels(a.name()) != paths::names_only_labels(b.name()) && !are_opposites(a, b) => {
            }
            // One folder beside `images` is more likely previews than the only class.
            [] | [_] if !images.is_empty() => {}
            _ => self.classes.extend(others.into_iter().map(|class| (class, split))),
        }
    }

    /// Whether a folder that has no sibling holds the classes, and is not one.
    fn wraps(&self, folder: &Node) -> bool {
        let is_known = self.classes.iter().any(|(class, _)| class.name() == folder.name());
        !is_known && (folder.children.len() > 1 || folder.all_images().len() > 2 * folder.images.len())
    }
}

/// As `masks` and `no_masks` are.
fn are_opposites(a: &Node, b: &Node) -> bool {
    paths::names_labels(a.name()) && paths::names_labels(b.name())
}

/// As the nearest `classes.txt` lists them, and else sorted.
fn in_order(tree: &Tree, parent: &str, folders: &[String], keeps_listed: bool) -> Classes {
    let is_list = |path: &str| paths::name(path) == class_list::FILE && paths::is_within(parent, paths::folder(path));
    let file = tree.others.iter().filter(|file| is_list(&file.path)).max_by_key(|file| file.path.len());
    let list = file.and_then(|file| class_list::parse(&tree.bytes(file, MAX_SMALL_FILE).ok()?, folders).ok());
    let (folders, mut classes) = (BTreeSet::from_iter(folders), Classes::default());
    let listed = list.iter().flat_map(|list| &list.classes).filter(|name| keeps_listed || folders.contains(name));
    for name in listed.chain(folders.iter().copied()) {
        classes.number(name);
    }
    classes
}

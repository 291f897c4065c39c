//! Finding the image that a label is for. Each search gives all the best matches: none, one, or a tie.

use foldhash::HashSet;

use super::{index::Split, paths, tree::Tree};

/// More images of one name than this are not compared one by one for every label.
const MOST_COMPARED: usize = 1000;

fn best<S: Ord>(images: impl Iterator<Item = usize>, score: impl Fn(usize) -> S) -> Vec<usize> {
    let mut images: Vec<_> = images.collect();
    if images.len() > 1 {
        let top = images.iter().map(|image| score(*image)).max();
        images.retain(|image| Some(score(*image)) == top);
    }
    images
}

fn differ(a: Option<Split>, b: Option<Split>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}

/// For layouts with a label file for each image, named after it.
pub struct ByStem<'t> {
    tree: &'t Tree<'t>,
    /// The places that have labels. Their images take none from elsewhere.
    labelled: HashSet<String>,
}

impl<'t> ByStem<'t> {
    pub fn new<'p>(tree: &'t Tree<'t>, labels: impl Iterator<Item = &'p str>) -> Self {
        let folders: HashSet<_> = labels.map(paths::folder).collect();
        Self { tree, labelled: folders.into_iter().map(paths::place).collect() }
    }

    /// `a.txt` and `a.jpg.txt` are both for `a.jpg`.
    pub fn find(&self, label: &str) -> Vec<usize> {
        self.find_as(label, paths::stem(label), &|_| true)
    }

    pub fn find_as(&self, label: &str, stem: &str, may_be: &dyn Fn(usize) -> bool) -> Vec<usize> {
        let (tree, folder) = (self.tree, paths::folder(label));
        let mut alike = tree.with_stem(stem);
        if alike.iter().all(|image| !may_be(*image)) && paths::is_image(stem) {
            alike = tree.with_stem(paths::stem(stem));
        }
        let score = |image: usize| {
            let (theirs, path) = (tree.folder_of(image), tree.images[image].path);
            let closeness = paths::shared_start(theirs.path, folder) + paths::shared_end(theirs.path, folder);
            // KITTI's labels are for the left camera.
            let is_usual = theirs.is_named_images && !theirs.path.ends_with("image_3");
            let is_exact = paths::stem(path) == stem || paths::name(path) == stem;
            (std::cmp::Reverse(theirs.label_parts), theirs.path == folder, closeness, is_usual, is_exact)
        };
        let place = paths::place(folder);
        let here = &alike[alike.partition_point(|image| tree.folder_of(*image).place < place)..];
        let here = here.iter().copied().take_while(|image| tree.folder_of(*image).place == place);
        let found = best(here.filter(|image| may_be(*image)), score);
        if !found.is_empty() || alike.len() > MOST_COMPARED {
            return found;
        }
        let split = tree.split_at(folder);
        let is_free = |image: &usize| {
            let theirs = tree.folder_of(*image);
            may_be(*image) && !differ(theirs.split, split) && !self.labelled.contains(&theirs.place)
        };
        best(alike.iter().copied().filter(is_free), score)
    }
}

/// For a file that names its images, by a path that may be another machine's, by name or by stem.
pub struct ByName<'t> {
    tree: &'t Tree<'t>,
    file: &'t str,
    split: Option<Split>,
    /// Its split has a folder of images, so that a namesake in another split's is another image.
    has_own_images: bool,
}

impl<'t> ByName<'t> {
    pub fn new(tree: &'t Tree<'t>, file: &'t str) -> Self {
        let split = tree.split_of_file(file);
        Self { tree, file, split, has_own_images: tree.folders.iter().any(|folder| folder.split == split) }
    }

    pub fn find(&self, name: &str) -> Vec<usize> {
        let name = name.trim().replace('\\', "/");
        let found = self.find_written(&name);
        // Label Studio writes URLs.
        if found.is_empty() && name.contains('%') {
            return self.find_written(&percent_encoding::percent_decode_str(&name).decode_utf8_lossy());
        }
        found
    }

    fn find_written(&self, name: &str) -> Vec<usize> {
        let tree = self.tree;
        let has_extension = paths::is_image(name);
        let alike = tree.with_stem(if has_extension { paths::stem(name) } else { paths::name(name) });
        if alike.len() > MOST_COMPARED {
            let endings = std::iter::successors(Some(name), |rest| Some(rest.split_once('/')?.1));
            let mut tried = endings.flat_map(|ending| {
                paths::upwards(paths::folder(self.file)).map(move |above| format!("{above}/{ending}"))
            });
            let found = tried.find_map(|path| tree.image_at(path.trim_start_matches('/')));
            return found.map_or_else(|| alike[..2].to_vec(), |image| vec![image]);
        }
        let shared_folders = |image: usize| paths::shared_end(tree.folder_of(image).path, paths::folder(name));
        let is_another = |image: usize| {
            let theirs = tree.folder_of(image).split;
            let is_named = || paths::folder(name).split('/').any(|part| paths::split_named(part) == theirs);
            self.has_own_images && differ(theirs, self.split) && !is_named()
        };
        let score = |image: usize| {
            let (theirs, own_name) = (tree.folder_of(image), paths::name(tree.images[image].path));
            (
                (paths::shared_end(own_name, name), shared_folders(image)),
                (std::cmp::Reverse(theirs.label_parts), theirs.split == self.split),
                (paths::shared_start(theirs.path, self.file), own_name == paths::name(name), theirs.is_named_images),
            )
        };
        best(alike.iter().copied().filter(|image| !is_another(*image)), score)
    }
}

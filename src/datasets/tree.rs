//! A dataset's files as the readers see them. They open none but through here.

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    sync::OnceLock,
};

use foldhash::{HashMap, HashMapExt};

use super::{
    class_list,
    index::Split,
    parallel, paths,
    picture::{self, Picture},
};

/// Of a file that labels one image, or that names the classes.
pub const MAX_SMALL_FILE: u64 = 16 << 20;
/// Of a table or a list with a line for each image.
pub const MAX_LIST_FILE: u64 = 256 << 20;

/// Enough files of one kind to tell that a set has labels but no images, without reading a whole corpus of texts.
const MOST_WITHOUT_IMAGES: usize = 50;

#[derive(Clone, Debug)]
pub struct Entry {
    pub path: String,
    pub size: u64,
}

/// Opens a regular file of the dataset, and nothing outside it.
pub type Open<'a> = &'a (dyn Fn(&str) -> io::Result<File> + Sync);

pub struct Image<'a> {
    pub path: &'a str,
    pub size: u64,
    folder: usize,
}

/// One that holds images.
pub struct ImageFolder<'a> {
    pub path: &'a str,
    /// As [`paths::place`] gives it.
    pub place: String,
    pub split: Option<Split>,
    /// How many parts of its path are named like labels or masks.
    pub label_parts: usize,
    pub is_named_images: bool,
}

pub struct Tree<'a> {
    /// In the order of their paths. An image is known by its place here.
    pub images: Vec<Image<'a>>,
    pub others: Vec<&'a Entry>,
    pub folders: Vec<ImageFolder<'a>>,
    /// By folded stem, and each in the order of the folders' places.
    by_stem: HashMap<String, Vec<usize>>,
    split_folders: HashMap<&'a str, Split>,
    pictures: OnceLock<Vec<Result<Picture, String>>>,
    open: Open<'a>,
    /// The server's own trouble, such as too many open files, for which no file is to blame.
    fault: OnceLock<io::Error>,
}

impl<'a> Tree<'a> {
    pub fn new(entries: &'a [Entry], open: Open<'a>) -> Self {
        let mut entries: Vec<_> = entries.iter().filter(|entry| !paths::is_skipped(&entry.path)).collect();
        entries.sort_by_key(|entry| &entry.path);
        let split_folders = split_folders(&entries);
        let (images, others): (Vec<_>, _) = entries.into_iter().partition(|entry| paths::is_image(&entry.path));
        let (by_stem, pictures, fault) = (HashMap::with_capacity(images.len()), OnceLock::new(), OnceLock::new());
        let mut tree =
            Self { images: Vec::new(), others, folders: Vec::new(), by_stem, split_folders, pictures, open, fault };
        let mut numbers = HashMap::new();
        for Entry { path, size } in images {
            let folder = *numbers.entry(paths::folder(path)).or_insert_with_key(|&path| {
                tree.folders.push(ImageFolder {
                    path,
                    place: paths::place(path),
                    split: tree.split_at(path),
                    label_parts: path.split('/').filter(|part| paths::names_labels(part)).count(),
                    is_named_images: path.split('/').any(paths::names_images),
                });
                tree.folders.len() - 1
            });
            tree.by_stem.entry(paths::folded(paths::stem(path))).or_default().push(tree.images.len());
            tree.images.push(Image { path, size: *size, folder });
        }
        for alike in tree.by_stem.values_mut() {
            alike.sort_by_key(|image| &tree.folders[tree.images[*image].folder].place);
        }
        tree
    }

    /// Of each image. The first call reads them all, and any other waits for it.
    pub fn pictures(&self) -> &[Result<Picture, String>] {
        self.pictures
            .get_or_init(|| parallel::map(&self.images, |image| picture::read(&self.open(image.path)?, image.size)))
    }

    pub fn folder_of(&self, image: usize) -> &ImageFolder<'a> {
        &self.folders[self.images[image].folder]
    }

    pub fn with_stem(&self, stem: &str) -> &[usize] {
        self.by_stem.get(&paths::folded(stem)).map_or(&[], Vec::as_slice)
    }

    pub fn image_at(&self, path: &str) -> Option<usize> {
        self.images.binary_search_by_key(&path, |image| image.path).ok()
    }

    pub fn with_extension(&self, extensions: &[&str]) -> Vec<&'a Entry> {
        let most = if self.images.is_empty() { MOST_WITHOUT_IMAGES } else { usize::MAX };
        self.others.iter().copied().filter(|file| paths::has_extension(&file.path, extensions)).take(most).collect()
    }

    /// Whether this very folder is named as a split.
    pub fn split_named(&self, folder: &str) -> Option<Split> {
        self.split_folders.get(folder).copied()
    }

    /// The innermost split that holds the folder.
    pub fn split_at(&self, folder: &str) -> Option<Split> {
        paths::upwards(folder).find_map(|folder| self.split_named(folder))
    }

    /// Of a file that labels many images: `instances_val.json`, or `val/result.json`.
    pub fn split_of_file(&self, path: &str) -> Option<Split> {
        paths::split_mentioned(paths::stem(path)).map(|(split, _)| split).or_else(|| self.split_at(paths::folder(path)))
    }

    pub fn open(&self, path: &str) -> Result<File, String> {
        (self.open)(path).map_err(|error| {
            let why = format!("it cannot be opened: {error}");
            if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) {
                self.fault.get_or_init(|| error);
            }
            why
        })
    }

    /// Up to `most` bytes from the start.
    pub fn head(&self, file: &Entry, most: u64) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::with_capacity(file.size.min(most) as usize);
        self.open(&file.path)?.take(most).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        Ok(bytes)
    }

    /// Enough of a file's text to recognise it by.
    pub fn glimpse(&self, file: &Entry, most: u64) -> String {
        let head = self.head(file, most).unwrap_or_default();
        encoding_rs::UTF_8.decode(&head).0.replace('\r', "\n")
    }

    pub fn bytes(&self, file: &Entry, limit: u64) -> Result<Vec<u8>, String> {
        if file.size > limit {
            return Err(format!("it is larger than {} MiB, the limit for such a file", limit >> 20));
        }
        self.head(file, limit)
    }

    pub fn text(&self, file: &Entry, limit: u64) -> Result<String, String> {
        class_list::decode(&self.bytes(file, limit)?)
    }

    pub fn finish(self) -> io::Result<()> {
        self.fault.into_inner().map_or(Ok(()), Err)
    }
}

/// `chest_train` is a split only beside another such as `chest_val`.
fn split_folders<'a>(entries: &[&'a Entry]) -> HashMap<&'a str, Split> {
    let mut folders: Vec<_> = entries.iter().map(|entry| paths::folder(&entry.path)).collect();
    folders.dedup();
    let mut folders: Vec<_> = folders.into_iter().flat_map(paths::upwards).collect();
    folders.sort_unstable();
    folders.dedup();
    let mut families = HashMap::<_, Vec<_>>::new();
    for folder in folders {
        if let Some((split, other_words)) = paths::split_mentioned(paths::name(folder)) {
            families.entry((paths::folder(folder), other_words)).or_default().push((folder, split));
        }
    }
    let are_splits = |family: &Vec<(&str, Split)>| {
        paths::split_named(paths::name(family[0].0)).is_some() || family.iter().any(|(_, split)| *split != family[0].1)
    };
    families.into_values().filter(are_splits).flatten().collect()
}

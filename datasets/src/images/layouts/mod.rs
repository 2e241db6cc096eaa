//! The layouts of labelled images on disk, and how they are told apart.

mod cifar;
mod class_folders;
mod columns;
pub(super) mod gtsrb;
mod image_index;
mod labels;
mod mnist;
pub(super) mod records;
mod table;
mod tables;

use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

use super::decode::looks_like_picture;
use super::set::Sample;
use crate::split::{LayoutRules, SplitName};
use crate::walk::{Listing, get_file_name, survey};
use crate::{Error, ImageOptions};

/// Where the archives of well-known sets keep their data.
const WRAPPERS: [&str; 5] = [
    "GTSRB/Final_Training/Images",
    "Final_Training/Images",
    "MNIST/raw",
    "cifar-10-batches-bin",
    "cifar-100-binary",
];

/// The most nested directories with one entry that are entered. Links could form a loop.
const MAX_WRAPPER_DEPTH: usize = 8;

struct Layout {
    name: &'static str,
    /// Lists a directory with the given entries, or returns `None` if it has another layout.
    open: fn(&Path, &Listing, Request) -> Result<Option<Found>, Error>,
    source: LabelSource,
}

/// Where a layout keeps its labels.
#[derive(PartialEq)]
enum LabelSource {
    Records,
    Table,
    Directories,
}

const TABLE: Layout = Layout {
    name: "a table",
    open: tables::open_directory,
    source: LabelSource::Table,
};

/// The first layout that matches a directory is used.
const LAYOUTS: [Layout; 5] = [
    Layout {
        name: "IDX files",
        open: |_, top, _| mnist::open(&top.files),
        source: LabelSource::Records,
    },
    Layout {
        name: "CIFAR files",
        open: |_, top, _| cifar::open(&top.files),
        source: LabelSource::Records,
    },
    TABLE,
    Layout {
        name: "split directories",
        open: class_folders::open_splits,
        source: LabelSource::Directories,
    },
    Layout {
        name: "class directories",
        open: class_folders::open_classes,
        source: LabelSource::Directories,
    },
];

/// What the caller has stated about a data set.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub options: &'a ImageOptions,
    pub rules: LayoutRules,
    /// The classes, if a run or the training split has already defined them.
    pub classes: Option<&'a [String]>,
    /// Separate validation data, which replaces the layout's own and may lie inside it.
    pub val_data: Option<&'a Path>,
}

/// The splits that a set brings along. A set without any is all `train`.
pub(super) struct Found {
    pub train: Option<Part>,
    pub val: Option<Part>,
}

/// One split, as its files describe it.
#[derive(Default)]
pub(super) struct Part {
    /// The directory or file that it comes from.
    pub path: PathBuf,
    /// The header of the table column that holds its labels, if there is one.
    pub label_column: Option<String>,
    pub classes: Vec<Class>,
    /// Their labels index [`Self::classes`].
    pub samples: Vec<Sample>,
    /// What is wrong, beyond the content of the images.
    pub errors: Vec<Error>,
    pub digits: bool,
}

#[derive(Clone)]
pub(super) struct Class {
    pub name: String,
    /// The directory or file that names it.
    pub path: PathBuf,
}

impl<'a> Request<'a> {
    pub(super) fn new(options: &'a ImageOptions, rules: LayoutRules) -> Self {
        Self {
            options,
            rules,
            classes: options.classes.as_deref(),
            val_data: options.val_data.as_deref(),
        }
    }

    /// Returns the request for a validation split that has the classes of `train`.
    pub(super) fn for_validation(self, class_names: &'a [String]) -> Self {
        Self {
            classes: self.classes.or(Some(class_names).filter(|c| !c.is_empty())),
            val_data: None,
            ..self
        }
    }

    fn is_current(self) -> bool {
        self.rules == LayoutRules::Current
    }

    /// Whether it is still open that each image has exactly one class.
    fn is_task_open(self) -> bool {
        self.is_current() && !self.options.is_single_label && self.classes.is_none()
    }

    fn is_class(self, name: &str) -> bool {
        let name: String = name.nfc().collect();
        self.classes.is_some_and(|classes| classes.contains(&name))
    }

    /// Lists the entries of `directory`, without the separate validation data.
    fn list_entries(self, directory: &Path, errors: &mut Vec<Error>) -> Listing {
        let mut listing = survey(directory, 1, errors);
        if let Some(Ok(val_data)) = self.val_data.map(Path::canonicalize) {
            let is_other = |path: &PathBuf| {
                path.file_name() != val_data.file_name()
                    || !path.canonicalize().is_ok_and(|path| path == val_data)
            };
            listing.folders.retain(is_other);
            listing.files.retain(is_other);
        }
        listing
    }

    /// Returns the only directory of `listing`, if it merely wraps the data as `seg_train/seg_train`
    /// does. A known class is no wrapper.
    fn find_wrapper(self, listing: &Listing) -> Option<&Path> {
        let [inner] = &listing.folders[..] else {
            return None;
        };
        let is_image = |file: &PathBuf| looks_like_picture(file).unwrap_or(true);
        let is_wrapper = self.is_current()
            && !self.is_class(&get_file_name(inner))
            && !listing.files.iter().any(is_image);
        let holds_data = || {
            let contents = survey(inner, 1, &mut Vec::new());
            !contents.folders.is_empty() || contents.files.iter().any(|f| tables::is_table(f))
        };
        (is_wrapper && holds_data()).then_some(inner)
    }
}

impl Part {
    fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            ..Self::default()
        }
    }

    /// Adds a class, and returns its label.
    fn add_class(&mut self, name: &str, path: &Path) -> u32 {
        // macOS stores an accent apart from its letter, and other systems do not.
        let (name, path) = (name.nfc().collect(), path.to_owned());
        self.classes.push(Class { name, path });
        self.classes.len() as u32 - 1
    }

    /// Returns the distinct class names, sorted.
    pub(super) fn list_class_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.classes.iter().map(|c| c.name.clone()).collect();
        names.sort();
        names.dedup();
        names
    }
}

/// Recognizes the layout at `path`. Returns its name and its samples.
pub(super) fn find(path: &Path, request: Request) -> Result<(&'static str, Found), Error> {
    let metadata = path.metadata().map_err(|cause| Error::io(path, cause))?;
    if !metadata.is_dir() {
        return Ok((TABLE.name, tables::open_file(path, request)?));
    }
    let (mut root, mut errors) = (path.to_owned(), Vec::new());
    for _ in 0..MAX_WRAPPER_DEPTH {
        let mut wrapped = WRAPPERS.iter().map(|inner| root.join(inner));
        root = wrapped.find(|inner| inner.is_dir()).unwrap_or(root);
        let top = request.list_entries(&root, &mut errors);
        let is_split =
            |inner: &&Path| SplitName::from_name(&get_file_name(inner), request.rules).is_some();
        let wrapper = request.find_wrapper(&top).filter(|inner| !is_split(inner));
        for layout in &LAYOUTS {
            if wrapper.is_some() && layout.source == LabelSource::Directories {
                break;
            }
            if let Some(mut found) = (layout.open)(&root, &top, request)? {
                // A broken link beside a table matters only if the table lists it.
                let part = found.train.as_mut().or(found.val.as_mut());
                if let Some(part) = part.filter(|_| layout.source != LabelSource::Table) {
                    part.errors.splice(..0, errors);
                }
                return Ok((layout.name, found));
            }
        }
        root = wrapper.map_or(root, Path::to_owned);
    }
    Err(Error::layout(&root, "directories are nested too deeply"))
}

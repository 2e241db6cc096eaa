//! Selects the tables that list a data set.

use std::path::{Path, PathBuf};

use super::class_folders::{count_subdirectories, name_directories};
use super::columns::LabelColumns;
use super::table::{Table, read_text};
use super::{Found, Request};
use crate::Error;
use crate::images::splits::SplitPaths;
use crate::split::{SplitName, split_words};
use crate::walk::{Listing, get_file_name, get_file_stem, is_named};

/// A directory with one of these words in its name holds images of any class.
const IMAGE_WORDS: &[&str] = &["images", "imgs"];

/// A table with one of these words in its name holds a model's output or placeholder labels.
const OUTPUT_WORDS: &[&str] = &[
    "submission",
    "pred",
    "preds",
    "prediction",
    "predictions",
    "results",
];

pub(super) fn is_table(path: &Path) -> bool {
    has_extension(path, &["csv", "tsv"])
}

/// Lists the set of the table at `path`.
pub(super) fn open_file(path: &Path, request: Request) -> Result<Found, Error> {
    if !is_table(path) && !has_extension(path, &["txt"]) {
        return Err(Error::layout(path, "not a directory or a CSV file"));
    }
    let split = SplitName::from_name(&get_file_stem(path), request.rules);
    require_table(path, split, request)?.list()
}

/// Lists the set of the tables in `root`, or returns `None` if they are notes beside directories.
pub(super) fn open_directory(
    root: &Path,
    top: &Listing,
    request: Request,
) -> Result<Option<Found>, Error> {
    let mut files: Vec<_> = top.files.iter().filter(|f| is_table(f)).cloned().collect();
    // The labels of Kaggle's `sample_submission.csv` are placeholders.
    files.retain(|file| !(request.is_current() && has_word(file, &["submission"])));
    if files.is_empty() {
        return Ok(None);
    }
    let stems: Vec<_> = files.iter().map(|file| get_file_stem(file)).collect();
    let named = SplitPaths::new(&files, &stems, request.rules);
    let read_labelled = |file, split| Table::read(file, split, request).filter(Table::has_labels);
    let train = named.select(SplitName::Train)?;
    let train = train.and_then(|file| read_labelled(file, Some(SplitName::Train)));
    let val = match request.val_data {
        Some(_) => None,
        None => named.select_validation()?,
    };
    let train = match (train, val) {
        (Some(train), Some((file, split))) => {
            let val = match split {
                SplitName::Test => read_labelled(file, Some(split))
                    .filter(|test| !request.is_current() || has_same_labels(&train, test)),
                _ => Some(require_table(file, Some(split), request)?),
            };
            if let Some(val) = val {
                if split == SplitName::Test && request.is_current() && train.has_validation_rows() {
                    return train.list().map(Some);
                }
                let train = match request.is_current() {
                    true => train.list()?.train,
                    false => train.list_as_one()?,
                };
                let val = val.list_as_one()?;
                return Ok(Some(Found { train, val }));
            }
            Some(train)
        }
        (train, _) => train,
    };

    let is_requested = request.options.label_column.is_some();
    let directories = name_directories(top, request);
    // One directory inside a split directory may only repeat its name.
    let min_class_count = 1 + usize::from(request.is_current());
    let mut subdirectory_counts = count_subdirectories(&directories, request);
    if !is_requested && subdirectory_counts.any(|count| count >= min_class_count) {
        return open_contradicting(top, request);
    }
    if let Some(train) = train {
        return train.list().map(Some);
    }
    let class_count = match request.is_current() {
        true => (directories.list(None))
            .filter(|d| !has_word(d, IMAGE_WORDS))
            .count(),
        false => top.folders.len(),
    };
    // Beside directories that could be classes, a table could list predictions or class names.
    let has_classes = class_count >= 2 && !is_requested;
    let candidates = (named.entries.iter())
        .filter(|(file, _)| !has_classes || is_named(&file.with_extension(""), &["labels"]))
        .filter_map(|&(file, split)| read_labelled(file, split))
        .filter(|table| {
            !has_classes || table.columns.index.is_none() || table.count_rows() > class_count
        });
    let mut candidates: Vec<_> = candidates.take(2).collect();
    if let [first, second] = &candidates[..] {
        let (first, second) = (first.path.display(), second.path.display());
        let problem = format!("both {first} and {second} list images: pass one as --data");
        return Err(Error::layout(root, problem));
    }
    let list_table = |table: Table| match val.is_some_and(|(file, _)| file == table.path) {
        true => table.list_as_one().map(|val| Found { train: None, val }),
        false => table.list(),
    };
    match candidates.pop() {
        Some(table) => list_table(table).map(Some),
        None => open_contradicting(top, request),
    }
}

/// Lists the table in `top` whose labels contradict the directories, which are then no classes.
/// It is an error if the table may hold something other than the labels of the whole set.
pub(super) fn open_contradicting(top: &Listing, request: Request) -> Result<Option<Found>, Error> {
    if !request.is_current() {
        return Ok(None);
    }
    let is_candidate = |file: &&PathBuf| is_table(file) && !has_word(file, OUTPUT_WORDS);
    let files: Vec<_> = top.files.iter().filter(is_candidate).cloned().collect();
    let stems: Vec<_> = files.iter().map(|file| get_file_stem(file)).collect();
    let named = SplitPaths::new(&files, &stems, request.rules);
    let tables = named.entries.iter().filter_map(|&(file, split)| {
        let is_training = split == Some(SplitName::Train);
        let table =
            (is_training || split.is_none()).then(|| Table::read(file, split, request))??;
        let has_label_column = !matches!(table.columns.labels, LabelColumns::Unknown(_));
        let is_primary = table.columns.has_label_header()
            && (is_training || is_named(&file.with_extension(""), &["labels", "metadata"]));
        (table.has_labels() && (is_training || has_label_column) && table.contradicts_directories())
            .then_some((table, is_primary))
    });
    let tables: Vec<_> = tables.collect();
    // Using the table would drop the validation directory, or train on it.
    let has_validation_directory = || {
        let mut directories = name_directories(top, request);
        (directories.entries).retain(|entry| entry.1 != Some(SplitName::Train));
        count_subdirectories(&directories, request).any(|count| count > 0)
    };
    match &tables[..] {
        [(table, true)] if !has_validation_directory() => table.list().map(Some),
        [(table, _), ..] if request.is_task_open() => {
            let problem = "the labels of this table disagree with the directories of its images: \
                pass the table as --data, or pass --task classification if the directories are \
                the classes";
            Err(Error::layout(table.path, problem))
        }
        _ => Ok(None),
    }
}

/// A test table may have all columns of the training table but its labels.
fn has_same_labels(train: &Table, test: &Table) -> bool {
    let is_feature = |header: &&str| {
        !train.list_label_headers().contains(header)
            && train.columns.header.iter().any(|other| other == *header)
    };
    let headers = test.list_label_headers();
    headers.is_empty() || !headers.iter().all(is_feature)
}

fn require_table<'a>(
    path: &'a Path,
    split: Option<SplitName>,
    request: Request<'a>,
) -> Result<Table<'a>, Error> {
    let problem = "no images are listed: expected rows with a label and the path, file name or id \
                   of an image in or below the table's directory";
    Table::read(path, split, request).ok_or_else(|| {
        read_text(path)
            .err()
            .unwrap_or_else(|| Error::layout(path, problem))
    })
}

fn has_word(path: &Path, words: &[&str]) -> bool {
    let own_words = split_words(&get_file_name(path));
    own_words.iter().any(|word| words.contains(&word.as_str()))
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    (path.extension()).is_some_and(|extension| is_named(extension.as_ref(), extensions))
}

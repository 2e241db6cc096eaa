//! Data sets with a directory of images for each class, alone or inside split directories.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Found, MAX_WRAPPER_DEPTH, Part, Request, tables};
use crate::images::decode::looks_like_picture;
use crate::images::set::{Origin, Sample};
use crate::images::splits::SplitPaths;
use crate::split::SplitName;
use crate::walk::{Listing, get_file_name, is_named, survey};
use crate::{Error, is_segmentation};

const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];

/// Returns the directories of `top` with the splits that they are named for.
pub(super) fn name_directories<'a>(top: &'a Listing, request: Request) -> SplitPaths<'a> {
    let names: Vec<_> = top.folders.iter().map(|d| get_file_name(d)).collect();
    SplitPaths::new(&top.folders, &names, request.rules)
}

/// Returns the number of directories in each split directory, inside any wrappers.
pub(super) fn count_subdirectories(
    splits: &SplitPaths,
    request: Request,
) -> impl Iterator<Item = usize> {
    let named = splits
        .entries
        .iter()
        .filter(|entry| is_labeled_split(entry.1));
    // What cannot be listed is reported when the classes are read.
    named.map(move |entry| unwrap(entry.0, request, &mut Vec::new()).1.folders.len())
}

/// `pred/` is a split only beside another split. Beside `prey/` it is a class.
fn is_labeled_split(split: Option<SplitName>) -> bool {
    split.is_some_and(|split| split != SplitName::Unlabeled)
}

/// Lists `root`, which holds `top`, if its directories are splits.
pub(super) fn open_splits(
    root: &Path,
    top: &Listing,
    request: Request,
) -> Result<Option<Found>, Error> {
    let mut splits = name_directories(top, request);
    if !are_splits(&splits, request) {
        return Ok(None);
    }
    reject_segmentation(root, request)?;
    let train_path = splits.select(SplitName::Train)?;
    let mut train = (train_path.map(|path| open_split(path, request))).transpose()?;
    let class_names = train.as_ref().map_or(Vec::new(), Part::list_class_names);
    let val_request = request.for_validation(&class_names);
    let mut val = None;
    if request.val_data.is_none() {
        if train.is_some()
            && request.is_current()
            && splits.select(SplitName::Validation)?.is_none()
        {
            (splits.entries).retain(|(path, split)| {
                *split != Some(SplitName::Test) || has_labels(path, val_request)
            });
        }
        let selected = splits.select_validation()?;
        val = (selected.map(|(path, _)| open_split(path, val_request))).transpose()?;
    }
    if let Some(Part { errors, .. }) = &mut train {
        refuse_strays(top.files.clone(), errors);
        let other_training = splits.list(Some(SplitName::Train));
        let other_training = other_training.filter(|&path| Some(path) != train_path);
        for directory in splits.list(None).chain(other_training) {
            refuse_strays(survey(directory, usize::MAX, errors).files, errors);
        }
    }
    Ok(Some(Found { train, val }))
}

/// Lists `root`, which holds `top`, with a class for each directory.
pub(super) fn open_classes(
    root: &Path,
    top: &Listing,
    request: Request,
) -> Result<Option<Found>, Error> {
    reject_segmentation(root, request)?;
    if request.is_task_open()
        && let [first, second, ..] = &top.folders[..]
        && let Some(shared) = find_shared_subdirectories(&top.folders)
    {
        let problem = format!(
            "`{}` and `{}` both hold only the directories {shared:?}, so either level could be \
             the classes: pass one split as --data and another as --val-data, or pass --task \
             classification if the outer directories are the classes",
            get_file_name(first),
            get_file_name(second)
        );
        return Err(Error::layout(root, problem));
    }
    let is_unlabeled = |path: &&PathBuf| is_named(path, &["unlabeled", "unlabelled"]);
    if request.is_task_open()
        && let Some(directory) = top.folders.iter().find(is_unlabeled)
    {
        let problem = "this directory may hold images without labels: move it out of the data \
                       set, or pass --task classification if it is a class";
        return Err(Error::layout(directory, problem));
    }
    let train = Some(list_classes(Part::new(root), top, request));
    Ok(Some(Found { train, val: None }))
}

/// Beside `bus/` and `car/`, a `train/` with no directories inside is one more class.
fn are_splits(splits: &SplitPaths, request: Request) -> bool {
    let has = |split| splits.list(split).next().is_some();
    let has_pair = has(Some(SplitName::Train))
        && (has(Some(SplitName::Validation)) || has(Some(SplitName::Test)));
    splits.entries.iter().any(|entry| is_labeled_split(entry.1))
        && (!has(None)
            || (has_pair && request.is_task_open())
            || count_subdirectories(splits, request).any(|count| count > 0))
}

fn reject_segmentation(root: &Path, request: Request) -> Result<(), Error> {
    let problem = "found images with masks, which is data for --task segmentation and a U-Net; \
                   pass --task classification if the directories are classes";
    match request.is_task_open() && is_segmentation(root) {
        true => Err(Error::layout(root, problem)),
        false => Ok(()),
    }
}

/// Returns the names of the two or more directories that each of `directories` consists of.
fn find_shared_subdirectories(directories: &[PathBuf]) -> Option<Vec<String>> {
    let list_names = |directory: &PathBuf| {
        let mut listing = survey(directory, 1, &mut Vec::new());
        if listing.folders.len() < 2 {
            return None;
        }
        keep_images(&mut listing.files, &mut Vec::new());
        let names = listing
            .folders
            .iter()
            .map(|d| get_file_name(d).into_owned());
        listing.files.is_empty().then(|| Vec::from_iter(names))
    };
    let mut shared = list_names(directories.first()?)?;
    let is_same = |other| list_names(other).is_some_and(|names| names == shared);
    let is_shared = directories[1..].iter().all(is_same);
    shared.truncate(3);
    is_shared.then_some(shared)
}

/// Enters the wrapper directories of `directory`. Returns the innermost one and its entries.
fn unwrap(directory: &Path, request: Request, errors: &mut Vec<Error>) -> (PathBuf, Listing) {
    let mut directory = directory.to_owned();
    let mut listing = request.list_entries(&directory, errors);
    for _ in 0..MAX_WRAPPER_DEPTH {
        let Some(inner) = request.find_wrapper(&listing) else {
            break;
        };
        directory = inner.to_owned();
        listing = request.list_entries(&directory, errors);
    }
    (directory, listing)
}

/// Whether a test directory has a table or class directories. `test/unknown/` is no class.
fn has_labels(directory: &Path, request: Request) -> bool {
    let (directory, listing) = unwrap(directory, request, &mut Vec::new());
    match &listing.folders[..] {
        [_, _, ..] => true,
        [only] if request.is_class(&get_file_name(only)) => true,
        _ => !matches!(
            tables::open_directory(&directory, &listing, request),
            Ok(None)
        ),
    }
}

/// Lists a split directory, which holds class directories or a table.
fn open_split(directory: &Path, request: Request) -> Result<Part, Error> {
    let mut part = Part::new(directory);
    let (directory, listing) = unwrap(directory, request, &mut part.errors);
    let found = match request.is_current() && listing.folders.len() < 2 {
        true => tables::open_directory(&directory, &listing, request)?,
        false => tables::open_contradicting(&listing, request)?,
    };
    if let Some(Found { train, val }) = found
        && let Some(part) = train.or(val)
    {
        return Ok(part);
    }
    Ok(list_classes(part, &listing, request))
}

/// Returns `part` with a class for each directory of `listing`.
fn list_classes(mut part: Part, listing: &Listing, request: Request) -> Part {
    refuse_strays(listing.files.clone(), &mut part.errors);
    let list_images = |directory: &PathBuf| {
        let mut errors = Vec::new();
        let mut files = survey(directory, usize::MAX, &mut errors).files;
        keep_images(&mut files, &mut errors);
        (files, errors)
    };
    let contents: Vec<_> = listing.folders.par_iter().map(list_images).collect();
    for (directory, (images, errors)) in listing.folders.iter().zip(contents) {
        part.errors.extend(errors);
        let Some(name) = directory.file_name().and_then(|name| name.to_str()) else {
            (part.errors).push(Error::layout(directory, "a class name must be UTF-8"));
            continue;
        };
        let label = match request.is_current() {
            true => part.add_class(&name.replace(NO_BREAK_SPACES, " "), directory),
            false => part.add_class(name, directory),
        };
        let origins = images.into_iter().map(Origin::File);
        (part.samples).extend(origins.map(|origin| Sample { origin, label }));
    }
    part
}

/// Adds an error for each image among `files`, which belong to no class.
fn refuse_strays(mut files: Vec<PathBuf>, errors: &mut Vec<Error>) {
    let problem = "this image is in no class directory (CLASS/, train/CLASS/ or val/CLASS/): move \
                   it into one or out of the data set, or pass a table of its labels as --data";
    keep_images(&mut files, errors);
    errors.extend(files.iter().map(|stray| Error::layout(stray, problem)));
}

fn keep_images(files: &mut Vec<PathBuf>, errors: &mut Vec<Error>) {
    files.retain(|file| looks_like_picture(file).map_err(|error| errors.push(error)) == Ok(true));
}

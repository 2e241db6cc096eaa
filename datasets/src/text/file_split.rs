//! Assigns the files of a text to training and validation by their names.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::json_lines::is_json;
use crate::split::{LayoutRules, SplitName, split_words};
use crate::walk::get_file_stem;

/// Prefixes of the validation words that are also common names in a source tree.
const SOURCE_WORDS: [&str; 3] = ["dev", "eval", "validate"];

/// Returns the split of each of the `files` in `root` whose path names one.
pub(super) fn name_files(
    root: &Path,
    files: &[PathBuf],
    rules: LayoutRules,
) -> HashMap<PathBuf, SplitName> {
    let paths: Vec<_> = (files.iter())
        .map(|file| file.strip_prefix(root).unwrap_or(file))
        .collect();
    let splits = match rules {
        LayoutRules::Format1 => paths.into_iter().map(name_format_1_split).collect(),
        LayoutRules::Current => name_splits(&paths, true),
    };
    let named = files.iter().zip(splits);
    (named.filter_map(|(file, split)| split.map(|split| (file.clone(), split)))).collect()
}

/// Returns the training files and the validation files among `files`. Test files are left out,
/// unless they are all that can validate.
pub(super) fn split_files(
    files: Vec<PathBuf>,
    named_splits: &HashMap<PathBuf, SplitName>,
    rules: LayoutRules,
) -> [Vec<PathBuf>; 2] {
    let is_training = |file| named_splits.get(file) == Some(&SplitName::Train);
    if rules == LayoutRules::Format1 && !files.iter().any(is_training) {
        return [files, Vec::new()];
    }
    let [mut train, mut val, mut test] = [const { Vec::new() }; 3];
    for file in files {
        match named_splits.get(&file) {
            Some(SplitName::Validation) => val.push(file),
            Some(SplitName::Test) => test.push(file),
            _ => train.push(file),
        }
    }
    [train, if val.is_empty() { test } else { val }]
}

/// Returns the split of each of the relative `paths`. The outermost split name decides, so
/// `train/test.txt` is for training.
fn name_splits(paths: &[&Path], is_top_level: bool) -> Vec<Option<SplitName>> {
    // For each entry of the directory, the indices of its files and their paths inside it.
    let mut entries: BTreeMap<&Path, (Vec<usize>, Vec<&Path>)> = BTreeMap::new();
    for (index, path) in paths.iter().enumerate() {
        let mut components = path.iter();
        if let Some(name) = components.next() {
            let (indices, inner_paths) = entries.entry(name.as_ref()).or_default();
            indices.push(index);
            inner_paths.push(components.as_path());
        }
    }
    let is_file = |inner_paths: &[&Path]| inner_paths[0].as_os_str().is_empty();
    let names = entries.iter().map(|(name, (_, inner_paths))| {
        // The extension of `corpus.valid` is its split.
        let extension = name.extension().unwrap_or_default().to_string_lossy();
        let is_split = SplitName::from_word(&extension, LayoutRules::Current).is_some();
        match is_file(inner_paths) && !is_split {
            true => get_file_stem(name),
            false => name.to_string_lossy(),
        }
    });
    let names: Vec<_> = names.collect();
    let named = SplitName::from_siblings(&names, LayoutRules::Current);
    let has_training = named.contains(&Some(SplitName::Train));
    let mut splits = vec![None; paths.len()];
    for (((entry, (indices, inner_paths)), name), split) in entries.iter().zip(&names).zip(named) {
        // `lib/is_valid.py` is source code, and `data/book_valid.txt` is a split.
        let is_corpus = is_top_level || is_json(entry) || entry.extension() == Some("txt".as_ref());
        let is_validation = is_corpus && has_validation_suffix(name);
        let split = split.or(is_validation.then_some(SplitName::Validation));
        let is_source_word = |word: &String| SOURCE_WORDS.iter().any(|w| word.starts_with(w));
        // A `test` or an `eval.py` deep inside a source tree is a part of the text.
        let is_split = |&split: &SplitName| match split {
            SplitName::Test => is_top_level || has_training,
            SplitName::Validation
                if !is_validation && split_words(name).iter().any(is_source_word) =>
            {
                is_top_level || has_training
            }
            _ => split != SplitName::Unlabeled,
        };
        let inner_splits = match split.filter(is_split) {
            None if !is_file(inner_paths) => {
                name_splits(inner_paths, is_top_level && entries.len() == 1)
            }
            split => vec![split; indices.len()],
        };
        for (&index, split) in indices.iter().zip(inner_splits) {
            splits[index] = split;
        }
    }
    splits
}

/// Whether `name` ends in the word `val`, `valid` or `validation`, and names no other split.
fn has_validation_suffix(name: &str) -> bool {
    let last_word = split_words(name).pop().unwrap_or_default();
    ["val", "valid", "validation"].contains(&last_word.as_str())
        && SplitName::from_name_beside_training(name).is_some()
}

/// Format 1 looks at the first directory and at the file's stem.
fn name_format_1_split(path: &Path) -> Option<SplitName> {
    let names = path.iter().take(1).chain(path.file_stem());
    let named: Vec<_> = names
        .filter_map(|name| SplitName::from_word(name.to_str()?, LayoutRules::Format1))
        .collect();
    let by_priority = [SplitName::Validation, SplitName::Test, SplitName::Train];
    by_priority.into_iter().find(|split| named.contains(split))
}

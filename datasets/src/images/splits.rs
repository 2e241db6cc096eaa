//! Selects the directories or tables that hold the training split and the validation split.

use std::path::{Path, PathBuf};

use crate::Error;
use crate::split::{LayoutRules, SplitName};
use crate::walk::get_file_stem;

/// Directories or tables, each with the split that its name stands for.
pub(super) struct SplitPaths<'a> {
    pub entries: Vec<(&'a PathBuf, Option<SplitName>)>,
    rules: LayoutRules,
}

impl<'a> SplitPaths<'a> {
    /// `names` has the name of each of `paths`, which are siblings.
    pub(super) fn new(paths: &'a [PathBuf], names: &[impl AsRef<str>], rules: LayoutRules) -> Self {
        let entries = paths.iter().zip(SplitName::from_siblings(names, rules));
        Self {
            entries: entries.collect(),
            rules,
        }
    }

    pub(super) fn list(&self, split: Option<SplitName>) -> impl Iterator<Item = &'a PathBuf> {
        let entries = self.entries.iter().filter(move |entry| entry.1 == split);
        entries.map(|entry| entry.0)
    }

    /// Returns the path of `split`. Of several, `train` is preferred to `train_2019`.
    pub(super) fn select(&self, split: SplitName) -> Result<Option<&'a PathBuf>, Error> {
        let mut candidates: Vec<_> = self.list(Some(split)).collect();
        let is_plain =
            |path: &&PathBuf| SplitName::from_word(&get_file_stem(path), self.rules).is_some();
        if candidates.iter().any(is_plain) {
            candidates.retain(is_plain);
        }
        let [first, second, ..] = candidates[..] else {
            return Ok(candidates.pop());
        };
        let (name, flag) = match split {
            SplitName::Train => ("training", "--data"),
            _ => ("validation", "--val-data"),
        };
        let problem = format!(
            "both {} and {} could be the {name} split: name one with {flag}",
            first.display(),
            second.display()
        );
        Err(Error::layout(
            first.parent().unwrap_or(Path::new("")),
            problem,
        ))
    }

    /// Returns the validation split, or else the test split, with its name.
    pub(super) fn select_validation(&self) -> Result<Option<(&'a PathBuf, SplitName)>, Error> {
        for split in [SplitName::Validation, SplitName::Test] {
            if let Some(path) = self.select(split)? {
                return Ok(Some((path, split)));
            }
        }
        Ok(None)
    }
}

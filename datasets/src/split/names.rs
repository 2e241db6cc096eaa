//! Recognizes the names of splits, for directories, tables, table cells and text files.

use std::collections::{HashMap, HashSet};

use super::LayoutRules;

/// The split that a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SplitName {
    Train,
    Validation,
    Test,
    /// Inputs for prediction, which are neither trained on nor scored.
    Unlabeled,
}

/// Each split with its words in format 1, and with the words added since.
const SPLIT_WORDS: [(SplitName, &[&str], &[&str]); 4] = [
    (SplitName::Train, &["train", "training"], &["trn"]),
    (
        SplitName::Validation,
        &["val", "valid", "validation"],
        &["validate", "dev", "eval", "evaluation", "holdout"],
    ),
    (SplitName::Test, &["test"], &["testing", "tst"]),
    (
        SplitName::Unlabeled,
        &[],
        &["pred", "predict", "prediction", "unlabeled", "unlabelled"],
    ),
];

/// Words that say nothing about the subject of the data, as in `Training_Set`.
const GENERIC_WORDS: &[&str] = &[
    "set", "data", "dataset", "split", "images", "image", "imgs", "img", "labels", "files", "dir",
    "folder", "part", "shard", "of",
];

impl SplitName {
    /// Parses a name that is one split word and nothing else, in any letter case.
    pub(crate) fn from_word(word: &str, rules: LayoutRules) -> Option<Self> {
        let contains = |words: &[&str]| words.iter().any(|other| word.eq_ignore_ascii_case(other));
        let is_match = |(_, original, added): &&(_, &[&str], &[&str])| {
            contains(original) || (rules == LayoutRules::Current && contains(added))
        };
        SPLIT_WORDS.iter().find(is_match).map(|entry| entry.0)
    }

    /// Parses a name that is a split whatever lies beside it: `dev`, `Training_Set`, `val2017`.
    pub(crate) fn from_name(name: &str, rules: LayoutRules) -> Option<Self> {
        Self::from_siblings(&[name], rules)[0]
    }

    /// Parses a name as if a training split lay beside it, which confirms every other split.
    pub(crate) fn from_name_beside_training(name: &str) -> Option<Self> {
        Self::from_siblings(&[name, "train"], LayoutRules::Current)[0]
    }

    /// Whether two names have the same specific words, as `extra_labels` and `extra_images` do.
    pub(crate) fn has_same_words(first: &str, second: &str) -> bool {
        let (split, subject) = parse_name(first);
        (split.is_some() || !subject.is_empty()) && (split, subject) == parse_name(second)
    }

    /// Returns the split of each of `names`, which are the entries of one directory without their
    /// extensions. A name with other words is a split only if a sibling confirms it:
    /// `seg_train` beside `seg_test` is one, and `steam_train` beside `bus` is not.
    pub(crate) fn from_siblings(
        names: &[impl AsRef<str>],
        rules: LayoutRules,
    ) -> Vec<Option<Self>> {
        let names = names.iter().map(AsRef::as_ref);
        if rules == LayoutRules::Format1 {
            return names.map(|name| Self::from_word(name, rules)).collect();
        }
        let parsed: Vec<_> = names.map(parse_name).collect();
        let mut splits_by_subject: HashMap<_, HashSet<_>> = HashMap::new();
        for (split, subject) in parsed.iter().filter(|(split, _)| split.is_some()) {
            splits_by_subject.entry(subject).or_default().insert(*split);
        }
        for (split, subject) in &parsed {
            // `corpus` confirms `corpus_val`, but `steam` does not confirm `steam_train`.
            if let Some(splits) = splits_by_subject.get_mut(subject)
                && split.is_none()
            {
                splits.insert(Some(Self::Train));
            }
        }
        let is_confirmed =
            |subject: &String| subject.is_empty() || splits_by_subject[subject].len() > 1;
        let has_training = (parsed.iter())
            .any(|(split, subject)| *split == Some(Self::Train) && is_confirmed(subject));
        let confirm = |(split, subject): &(Option<Self>, String)| {
            split.filter(|&split| is_confirmed(subject) || (has_training && split != Self::Train))
        };
        parsed.iter().map(confirm).collect()
    }
}

/// Returns the only split that the words of `name` mention, and its other specific words.
fn parse_name(name: &str) -> (Option<SplitName>, String) {
    let (mut splits, mut subject) = (Vec::new(), String::new());
    for word in split_words(name) {
        let stems = GENERIC_WORDS
            .iter()
            .filter_map(|end| word.strip_suffix(end));
        let mut stems = std::iter::once(word.as_str()).chain(stems);
        match stems.find_map(|stem| SplitName::from_word(stem, LayoutRules::Current)) {
            Some(split) => splits.push(split),
            None if GENERIC_WORDS.contains(&word.as_str()) => {}
            None => subject += &word,
        }
    }
    splits.dedup();
    (
        splits.first().copied().filter(|_| splits.len() == 1),
        subject,
    )
}

/// Returns the runs of letters in `name` in lower case, also divided as in `camelCase`.
pub(crate) fn split_words(name: &str) -> Vec<String> {
    let (mut words, mut previous) = (Vec::<String>::new(), ' ');
    for character in name.chars() {
        if character.is_alphabetic() {
            let is_hump = previous.is_lowercase() && character.is_uppercase();
            match words.last_mut() {
                Some(word) if previous.is_alphabetic() && !is_hump => {
                    word.extend(character.to_lowercase());
                }
                _ => words.push(character.to_lowercase().collect()),
            }
        }
        previous = character;
    }
    words
}

//! The class that a table cell stands for, and labels that belong to another task.

use std::collections::{BTreeSet, HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

use super::{Class, Request};
use crate::images::format::has_picture_extension;

/// What pandas, R, databases and spreadsheets write for a missing value.
const MISSING_MARKERS: &[&str] = &[
    "", "NaN", "nan", "NAN", "-nan", "-NaN", "n/a", "N/A", "N/a", "n.a.", "<NA>", "\\N", "#N/A",
    "#NA", "#NV", "#NULL!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#DIV/0!",
];
/// Markers of a missing value that are also plausible class names.
const AMBIGUOUS_MARKERS: &[&str] = &["None", "NA", "NULL", "null", "-", "?"];

/// Characters that separate the labels of one cell, other than a space.
const LIST_DELIMITERS: [char; 3] = ['|', ';', ','];

/// Replaces each run of white space with one space, and removes invisible characters.
fn normalize_spaces(name: &str) -> String {
    let visible = name.replace(['\0', '\u{200b}', '\u{2060}', '\u{feff}'], "");
    Vec::from_iter(visible.split_whitespace()).join(" ")
}

/// Parses a number with a decimal point, a decimal comma or a signed exponent.
fn parse_decimal(text: &str) -> Option<f64> {
    // Three digits after a comma could be a group of thousands.
    let is_decimal = match text.split_once(',') {
        Some((_, fraction)) => fraction.len() != 3,
        None => [".", "e-", "E-", "e+", "E+"]
            .iter()
            .any(|marker| text.contains(marker)),
    };
    let number = is_decimal.then(|| text.replace(',', ".").parse().ok())?;
    number.filter(|number: &f64| number.is_finite())
}

/// Returns the one spelling of a cell: with plain spaces, and with `1.0` as `1`.
pub(super) fn normalize_label(cell: &str) -> String {
    let label = normalize_spaces(cell);
    match parse_decimal(&label) {
        // Adding zero turns -0 into 0.
        Some(number) if number.fract() == 0.0 => (number + 0.0).to_string(),
        _ => label,
    }
}

pub(super) fn is_missing(label: &str) -> bool {
    MISSING_MARKERS.contains(&label)
}

/// Parses a cell of a one-hot or a boolean column.
pub(super) fn parse_boolean(cell: &str) -> Option<bool> {
    match normalize_label(cell).to_lowercase().as_str() {
        "1" | "true" | "yes" => Some(true),
        "0" | "false" | "no" => Some(false),
        _ => None,
    }
}

/// Returns the class of a label cell, or why it has none.
pub(super) fn parse_label(cell: &str, request: Request) -> Result<String, String> {
    let label = normalize_label(cell);
    if is_missing(&label) {
        return Err(format!(
            "`{cell}` is a missing label: label the row or remove it"
        ));
    }
    if AMBIGUOUS_MARKERS.contains(&label.as_str())
        && !request.options.is_single_label
        && !request.is_class(&label)
    {
        return Err(format!(
            "`{cell}` may be a missing label: label the row or remove it, or pass --task \
             classification if it is a class"
        ));
    }
    Ok(label)
}

/// Explains why `classes` are the targets of another task, if they are.
pub(super) fn describe_other_task(classes: &[Class]) -> Option<String> {
    let names: Vec<_> = classes.iter().map(|class| class.name.as_str()).collect();
    let find = |is_match: fn(&str) -> bool| names.iter().copied().find(|name| is_match(name));
    let fraction = find(|name| parse_decimal(name).is_some());
    let mask = || find(|name| has_picture_extension(name.as_ref()));
    let (name, kind, task) = (fraction.map(|name| (name, "a fractional target", "regression")))
        .or_else(|| Some((mask()?, "a mask file", "segmentation")))
        .or_else(|| Some((find_label_list(&names)?, "a list of labels", "multi-label")))?;
    Some(format!(
        "the label `{name}` looks like {kind}, which is data for --task {task}; pass --task \
         classification if each distinct value is a class"
    ))
}

/// Returns a label that consists of several labels. `big cat` does not, beside `dog` or `cat`.
fn find_label_list<'a>(names: &[&'a str]) -> Option<&'a str> {
    let has_delimiters = names.iter().any(|name| name.contains(LIST_DELIMITERS));
    let split_parts = |name: &&'a str| -> BTreeSet<&'a str> {
        let parts = name.split(|c| LIST_DELIMITERS.contains(&c) || (c == ' ' && !has_delimiters));
        let parts = parts.map(|part| part.trim_matches([' ', '[', ']', '(', ')', '\'', '"']));
        parts.filter(|part| !part.is_empty()).collect()
    };
    let part_sets: Vec<_> = names.iter().map(split_parts).collect();
    let distinct_sets: HashSet<_> = part_sets.iter().collect();
    let mut part_counts: HashMap<&str, usize> = HashMap::new();
    for part in part_sets.iter().flatten() {
        *part_counts.entry(part).or_default() += 1;
    }
    let is_list = |parts: &BTreeSet<&str>| {
        let is_label = |part: &&str| distinct_sets.contains(&BTreeSet::from([*part]));
        let extends_label =
            |part: &&str| distinct_sets.contains(&(parts - &BTreeSet::from([*part])));
        // More labels than words can only be combinations.
        let is_combination = names.len() > part_counts.len() && parts.iter().any(extends_label);
        let shares_part = has_delimiters && parts.iter().any(|part| part_counts[part] > 1);
        parts.len() > 1 && (parts.iter().all(is_label) || is_combination || shares_part)
    };
    let mut lists = names.iter().zip(&part_sets);
    lists
        .find(|(_, parts)| is_list(parts))
        .map(|(name, _)| *name)
}

/// Describes each pair of labels that differ only in letter case, or since format 2 in character
/// width or a final period. Single letters may differ so.
pub(super) fn describe_misspellings(classes: &[Class], request: Request) -> Vec<String> {
    let mut spellings = HashMap::new();
    let describe = |Class { name, .. }: &Class| {
        let key = match request.is_current() {
            true => name.trim_end_matches('.').nfkc().collect(),
            false => name.clone(),
        };
        let first = spellings.entry(key.to_lowercase()).or_insert(name.clone());
        (first != name && name.chars().count() > 1).then(|| {
            format!(
                "the labels `{first}` and `{name}` differ only in letter case, character width \
                 or a final period: use one spelling"
            )
        })
    };
    let mut problems: Vec<_> = classes.iter().filter_map(describe).collect();
    if request.is_task_open() {
        problems.extend(describe_padded_numbers(classes));
    }
    problems
}

/// Describes each pair of labels that are one integer with and without leading zeros.
fn describe_padded_numbers(classes: &[Class]) -> impl Iterator<Item = String> {
    let mut spellings = HashMap::new();
    classes.iter().filter_map(move |Class { name, .. }| {
        let first = *spellings.entry(name.parse::<u64>().ok()?).or_insert(name);
        (first != name).then(|| {
            format!(
                "the labels `{first}` and `{name}` are the same number: use one spelling, or \
                 pass --task classification if they are different classes"
            )
        })
    })
}

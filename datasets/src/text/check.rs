//! Reports every problem of a text.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::corpus::Corpus;
use super::document::group_by_document;
use super::selection::count_characters;
use super::tokenizer::Alphabet;
use super::{check_parts, scan_files};
use crate::split::{LayoutRules, NOT_SCORED};
use crate::{Error, Problem, Report, SplitMode};

/// Reads every file of a text, and lists all that is wrong. The classes are its characters, and
/// the counts are in characters. `per_class` is empty.
///
/// # Errors
///
/// If `path` cannot be listed, or holds no files.
pub fn check_text(path: &Path) -> Result<Report, Error> {
    check_text_with(path, None)
}

/// As [`check_text`], with `val_data` as [`TextOptions::val_data`](crate::TextOptions::val_data).
///
/// # Errors
///
/// If a path cannot be listed, or holds no files.
pub fn check_text_with(path: &Path, val_data: Option<&Path>) -> Result<Report, Error> {
    let corpus = Corpus::find(path, val_data, LayoutRules::Current)?;
    let note = |file: &PathBuf| Problem::warning(file, "taken for a note, and not read".into());
    let mut problems: Vec<_> = corpus.notes.iter().map(note).collect();
    let mut alphabet = Alphabet::default();
    let (documents, errors) = scan_files(corpus, Some(&mut alphabet));
    problems.extend(errors.into_iter().map(Problem::from));
    problems.extend(
        check_parts(&documents, SplitMode::New)
            .err()
            .map(Problem::from),
    );

    let selection = documents.select(SplitMode::New)?;
    let unused = selection.assignment.list_duplicates();
    let unused: HashMap<_, _> = unused.map(<(usize, usize)>::from).collect();
    let mut paths_by_content = HashMap::new();
    for (index, file) in documents.files.iter().enumerate() {
        if let Some(original) = paths_by_content.insert(file.content, &file.path) {
            let remark = unused.get(&index).map_or("", |_| NOT_SCORED);
            let message = format!("{} has the same content{remark}", original.display());
            problems.push(Problem::warning(&file.path, message));
        }
    }
    let [train, val] = [&selection.training, &selection.validation].map(|spans| {
        let separator_count = group_by_document(spans).count().saturating_sub(1);
        count_characters(spans) + separator_count
    });
    if let Err(error) = selection.assignment.check_validation(path, "characters") {
        problems.push(error.into());
    } else if val < 2 && !documents.files.is_empty() {
        let problem = format!("{} characters are too few to hold a tenth out", train + val);
        problems.push(Error::layout(path, problem).into());
    }
    Ok(Report {
        classes: alphabet.characters().map(String::from).collect(),
        train,
        val,
        per_class: Vec::new(),
        problems,
    })
}

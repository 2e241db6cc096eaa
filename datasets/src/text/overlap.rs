//! Finds the characters of a text that a run, or one of its ancestors, trained on.

use std::collections::HashMap;
use std::ops::Range;

use super::blocks::BlockIndex;
use super::document::{Document, Span};
use super::json_lines::is_json;
use crate::split::{Role, SampleNamer, SampleRecord, TextExtent};
use crate::{Error, Split};

/// What a run knows of the characters of one document.
#[derive(Default)]
pub(super) struct Overlap {
    /// The ranges that were trained on. They may overlap, and are in no order.
    trained: Vec<Range<usize>>,
    /// The range that the run validates on.
    pub validation: Range<usize>,
}

impl Overlap {
    /// Returns the parts of `span` that were not trained on, in order.
    pub(super) fn subtract_from<'a>(mut self, span: &Span<'a>) -> Vec<Span<'a>> {
        let Range { mut start, end } = span.characters;
        self.trained.sort_unstable_by_key(|range| range.start);
        let mut remainder = Vec::new();
        for range in self.trained.into_iter().chain(std::iter::once(end..end)) {
            if start < range.start.min(end) {
                remainder.push(span.document.slice(start..range.start.min(end)));
            }
            start = start.max(range.end);
        }
        remainder
    }
}

/// Returns the overlap of each of `documents` with `runs`. The validation range is the first run's.
pub(super) fn find_overlaps<'a>(
    documents: &[&Document],
    namer: SampleNamer,
    runs: impl Iterator<Item = &'a Split>,
) -> Result<Vec<Overlap>, Error> {
    let mut results = runs.map(|run| compare(documents, namer, run));
    let mut overlaps = results.next().transpose()?.unwrap_or_default();
    for result in results {
        for (overlap, other) in overlaps.iter_mut().zip(result?) {
            overlap.trained.extend(other.trained);
        }
    }
    Ok(overlaps)
}

/// Recognizes a whole file, then a file that was appended to, and then single passages.
fn compare(
    documents: &[&Document],
    namer: SampleNamer,
    split: &Split,
) -> Result<Vec<Overlap>, Error> {
    // The first record of a content wins, and training records come first.
    let by_content: HashMap<_, _> = split.samples.iter().rev().map(|s| (s.content, s)).collect();
    let by_name: HashMap<_, _> = split.samples.iter().map(|s| (&s.name, s)).collect();
    let matcher = split.text_blocks.as_ref().map(BlockIndex::create_matcher);
    let only_record = split.samples.first().filter(|_| split.samples.len() == 1);
    let (mut overlaps, mut edited, mut is_same_text) = (Vec::new(), Vec::new(), false);
    for (index, document) in documents.iter().enumerate() {
        let namesake = by_name.get(&namer.name_file(&document.path)).copied();
        let prefix = match (by_content.get(&document.content), namesake.or(only_record)) {
            (Some(record), _) => record.text,
            (None, Some(record)) => match_prefix(document, record)?,
            (None, None) => None,
        };
        // Format 1 trained on a JSON file's raw text, whose positions are not those of its records.
        let is_raw_json = split.rules != document.rules && is_json(&document.path);
        if is_raw_json && prefix.is_none() {
            let raw = Document::scan(&document.path, split.rules, |_| {})?;
            let record = by_content.get(&raw.content);
            is_same_text |= record.is_some();
            edited.extend(record.filter(|r| r.role != Role::Validation).map(|_| index));
        }
        let known = prefix.unwrap_or_default();
        let mut trained = Vec::new();
        let unknown = known.character_count..document.character_count;
        if let Some(matcher) = matcher.as_ref().filter(|_| !unknown.is_empty()) {
            (document.slice(unknown.clone()))
                .inspect(matcher.search(unknown.start, &mut trained))?;
        }
        if prefix.is_some() || !trained.is_empty() {
            is_same_text = true;
        } else if namesake.is_some_and(|record| record.role != Role::Validation) {
            edited.push(index);
        }
        trained.push(0..known.trained_count);
        overlaps.push(Overlap {
            trained,
            validation: known.trained_count..known.character_count,
        });
    }
    // What is left of an edited training file may be too short for a block. If nothing at all is
    // recognized, though, this is another text with the same file names.
    for index in edited.into_iter().filter(|_| is_same_text) {
        (overlaps[index].trained).push(0..documents[index].character_count);
    }
    Ok(overlaps)
}

/// Returns the extent of `record` if `document` starts with its text.
fn match_prefix(document: &Document, record: &SampleRecord) -> Result<Option<TextExtent>, Error> {
    let Some(extent) = (record.text).filter(|text| text.character_count < document.character_count)
    else {
        return Ok(None);
    };
    let prefix_hash = document.slice(0..extent.character_count).compute_hash()?;
    Ok((prefix_hash == record.content).then_some(extent))
}

//! A text file with its identity, and ranges of its characters.

use std::ops::Range;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_128;

use super::corpus::read_text;
use crate::Error;
use crate::split::{ContentHash, LayoutRules, Role, SampleNamer, SampleRecord, TextExtent};

/// A readable text file.
#[derive(Clone)]
pub(super) struct Document {
    pub path: PathBuf,
    /// Of the decoded text, so that the encoding and the line ends do not matter.
    pub content: ContentHash,
    pub character_count: usize,
    pub rules: LayoutRules,
}

/// A range of a document's characters.
pub(super) struct Span<'a> {
    pub document: &'a Document,
    pub characters: Range<usize>,
}

impl Document {
    /// Reads the file at `path` to its end, and passes its text to `inspect` in parts.
    pub(super) fn scan(
        path: &Path,
        rules: LayoutRules,
        mut inspect: impl FnMut(&str),
    ) -> Result<Self, Error> {
        let (mut hasher, mut character_count) = (XxHash3_128::new(), 0);
        read_text(path, rules, |text| {
            hasher.write(text.as_bytes());
            character_count += text.chars().count();
            inspect(text);
            Ok(())
        })?;
        Ok(Self {
            path: path.to_owned(),
            content: ContentHash::from(&hasher),
            character_count,
            rules,
        })
    }

    /// Returns the record of this document if its first `trained_count` characters are trained on.
    pub(super) fn to_record(&self, namer: SampleNamer, trained_count: usize) -> SampleRecord {
        SampleRecord {
            name: namer.name_file(&self.path),
            content: self.content,
            role: match trained_count {
                0 => Role::Validation,
                _ => Role::Train,
            },
            text: Some(TextExtent {
                character_count: self.character_count,
                trained_count,
            }),
            ..SampleRecord::default()
        }
    }

    pub(super) fn slice(&self, characters: Range<usize>) -> Span<'_> {
        Span {
            document: self,
            characters,
        }
    }
}

impl Span<'_> {
    /// Passes the span's text to `consume` in parts.
    pub(super) fn inspect(&self, mut consume: impl FnMut(&str)) -> Result<(), Error> {
        read_spans(std::slice::from_ref(self), |text, _| {
            consume(text);
            Ok(())
        })
    }

    pub(super) fn compute_hash(&self) -> Result<ContentHash, Error> {
        let mut hasher = XxHash3_128::new();
        self.inspect(|text| hasher.write(text.as_bytes()))?;
        Ok(ContentHash::from(&hasher))
    }
}

/// Divides `spans` into the runs that belong to one document.
pub(super) fn group_by_document<'a, 'b>(
    spans: &'a [Span<'b>],
) -> impl Iterator<Item = &'a [Span<'b>]> {
    spans.chunk_by(|a, b| std::ptr::eq(a.document, b.document))
}

/// Passes the text of `spans` to `consume` in parts, each with its file. Consecutive spans of one
/// document must be in order, and share one pass over its file.
pub(super) fn read_spans(
    spans: &[Span],
    mut consume: impl FnMut(&str, &Path) -> Result<(), Error>,
) -> Result<(), Error> {
    for mut spans in group_by_document(spans) {
        let (path, mut part_end) = (&spans[0].document.path, 0);
        read_text(path, spans[0].document.rules, |text| {
            let (part_start, character_count) = (part_end, text.chars().count());
            part_end += character_count;
            let find_offset = |position: usize| match position.saturating_sub(part_start) {
                index if index >= character_count => text.len(),
                index => text
                    .char_indices()
                    .nth(index)
                    .map_or(0, |(offset, _)| offset),
            };
            while let [Span { characters, .. }, rest @ ..] = spans
                && characters.start < part_end
            {
                consume(
                    &text[find_offset(characters.start)..find_offset(characters.end)],
                    path,
                )?;
                if characters.end > part_end {
                    break;
                }
                spans = rest;
            }
            Ok(())
        })?;
    }
    Ok(())
}

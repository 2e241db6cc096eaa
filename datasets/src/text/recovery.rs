//! Reconstructs the split of a format-1 language run from its text.

use std::path::Path;

use burn_dataset::Dataset;

use super::document::Span;
use super::selection::count_characters;
use super::{TextOptions, encode_spans, scan_corpus};
use crate::split::LayoutRules;
use crate::{Error, Recovery, SplitChecksums, TextData, Tokenizer, Tokens};

/// The number of tokens that are decoded at a time.
const DECODED_TOKEN_COUNT: usize = 1 << 16;

impl TextData {
    /// Repeats the split of a run that stored no [`Split`](crate::Split), and verifies it against
    /// `checksums`. `tokenizer` is the run's.
    ///
    /// # Errors
    ///
    /// As [`TextData::open_skipping_bad`].
    pub fn recover_split(
        path: &Path,
        tokenizer: &Tokenizer,
        checksums: &SplitChecksums,
    ) -> Result<Recovery, Error> {
        let options = TextOptions {
            tokenizer: Some(tokenizer.clone()),
            skip_bad: true,
            val_data: None,
        };
        let (documents, ..) = scan_corpus(path, &options, LayoutRules::Format1)?;
        let spans = documents.files.iter();
        let spans: Vec<Span> = spans.map(|f| f.slice(0..f.character_count)).collect();
        let (training, validation) = spans.split_at(documents.training_count);
        let (tokens, first_count) = encode_spans(&documents, tokenizer, [training, validation])?;
        let token_boundary = match documents.has_validation() {
            true => first_count,
            false => checksums.sample_counts[0].min(tokens.len()),
        };
        let parts: [Tokens; 2] = tokens.split_at(token_boundary).into();
        let to_recovery =
            match checksums.compare(parts.each_ref().map(|p| (p.len(), p.fingerprint()))) {
                [true, true] => Recovery::Exact,
                [true, false] => Recovery::Partial,
                [false, true] if documents.has_validation() => Recovery::Partial,
                _ => return Ok(Recovery::Unrelated),
            };
        let mut boundary = count_characters(training);
        if !documents.has_validation() {
            // A tokenizer may normalize, so each part gives only an estimate. The later one is safe.
            let [before, after] = parts.each_ref().map(|part| count_decoded(part, tokenizer));
            boundary = before?.max(boundary.saturating_sub(after?));
        }
        let assignment = documents.split_at(boundary, false).into_assignment(None);
        let mut selection = documents.select_spans(assignment)?;
        selection.index_training_text()?;
        let mut split = selection.assignment.split;
        split.rules = LayoutRules::Format1;
        let has_duplicates = selection.assignment.summary.excluded_count > 0;
        split.token_boundary =
            (!documents.has_validation() && !has_duplicates).then_some(token_boundary);
        Ok(to_recovery(split))
    }
}

fn count_decoded(tokens: &Tokens, tokenizer: &Tokenizer) -> Result<usize, Error> {
    let counts = (0..tokens.len()).step_by(DECODED_TOKEN_COUNT).map(|start| {
        let ids: Vec<_> = tokens.ids(start..start + DECODED_TOKEN_COUNT).collect();
        Ok(tokenizer.decode(&ids)?.chars().count())
    });
    counts.sum()
}

//! Encodes a long text piece by piece, to the ids of encoding it whole.
//!
//! A piece ends after a word, and only where a trial shows that what follows leaves the tokens
//! before it alone. The next is encoded behind the end of the last, whose tokens are then dropped,
//! since some tokenizers treat the start of a text differently. Where no word ends, as in DNA or a
//! run of digits, a piece ends at a token that does not depend on where the text starts or stops.

use crate::{Error, Tokenizer};

/// The usual length of a piece.
pub(super) const BYTES: usize = 1 << 18;

/// The bytes on each side of a cut that are taken to bear on it.
const MARGIN: usize = 256;

/// The places that are tried for a cut, before waiting for more text.
const TRIALS: usize = 64;

/// The bytes on each side of a cut inside a word. That is more than a token has, or one of
/// WordPiece's words of up to 100 characters.
const WORD_MARGIN: usize = 1024;

/// The most text that is held without a cut. Encoding takes about 40 times its size.
const MAX_PIECE_BYTES: usize = 8 << 20;

pub(crate) struct Pieces<'a> {
    tokenizer: &'a Tokenizer,
    bytes: usize,
    /// The end of the last piece, and all text since.
    text: String,
    /// The bytes and the tokens of that end.
    done: (usize, usize),
    /// The length of `text` at which to look for a cut.
    due: usize,
}

impl<'a> Pieces<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, bytes: usize) -> Self {
        Self {
            tokenizer,
            bytes,
            text: String::new(),
            done: (0, 0),
            due: bytes,
        }
    }

    /// Takes more text, and returns the ids that have become certain.
    pub(crate) fn push(&mut self, text: &str) -> Result<Vec<u32>, Error> {
        if self.tokenizer.is_by_character() {
            return self.tokenizer.encode(text);
        }
        self.text.push_str(text);
        if self.text.len() < self.due {
            return Ok(Vec::new());
        }
        for cut in self.word_ends().take(TRIALS).collect::<Vec<_>>() {
            let start = self.text.floor_char_boundary(cut - MARGIN);
            let before = self.tokenizer.encode(&self.text[start..cut])?;
            let around = &self.text[start..self.text.ceil_char_boundary(cut + MARGIN)];
            if self.tokenizer.encode(around)?.starts_with(&before) {
                let ids = self.ids(cut)?;
                self.text.drain(..start);
                (self.done, self.due) = ((cut - start, before.len()), self.bytes);
                return Ok(ids);
            }
        }
        if let Some(ids) = self.cut_inside_word()? {
            return Ok(ids);
        }
        if self.text.len() >= MAX_PIECE_BYTES {
            // No boundary is independent of its context, so the next piece starts a new text.
            let ids = self.ids(self.text.len())?;
            *self = Self::new(self.tokenizer, self.bytes);
            return Ok(ids);
        }
        self.due = MAX_PIECE_BYTES.min(2 * self.text.len());
        Ok(Vec::new())
    }

    /// Returns the ids up to about [`WORD_MARGIN`] before the end, and keeps a suffix of the text
    /// that encodes to the same ids from there on.
    fn cut_inside_word(&mut self) -> Result<Option<Vec<u32>>, Error> {
        let text = self.text.as_str();
        if text.len() < self.done.0 + 4 * WORD_MARGIN {
            return Ok(None);
        }
        let mut ids = self.ids(text.len())?;
        let cut = text.floor_char_boundary(text.len() - WORD_MARGIN);
        let context = &text[..text.floor_char_boundary(cut - WORD_MARGIN)];
        // In a repeated pattern, only a start that is aligned with its tokens reproduces them.
        for (start, _) in context.char_indices().rev().take(WORD_MARGIN / 4) {
            let suffix = self.tokenizer.encode(&text[start..])?;
            // Two ends, since a Unigram model's first tokens can depend on the length of a pattern.
            let (mut stable_count, mut prefix_count) = (suffix.len(), 0);
            for end in [cut, text.floor_char_boundary(cut - 1)] {
                let prefix = self.tokenizer.encode(&text[start..end])?;
                let common = prefix.iter().zip(&suffix).take_while(|(a, b)| a == b);
                (stable_count, prefix_count) = (stable_count.min(common.count()), prefix.len());
            }
            // The first tokens may differ from those in context, and the last are not yet certain.
            let pending_count = suffix.len() - stable_count;
            let verified_count = (suffix.len() - stable_count / 2).min(ids.len());
            if 2 * stable_count >= prefix_count
                && pending_count <= verified_count
                && ids.ends_with(&suffix[suffix.len() - verified_count..])
            {
                ids.truncate(ids.len() - pending_count);
                self.text.drain(..start);
                (self.done, self.due) = ((cut - start, stable_count), self.bytes);
                return Ok(Some(ids));
            }
        }
        Ok(None)
    }

    /// The remaining ids.
    pub(crate) fn finish(self) -> Result<Vec<u32>, Error> {
        self.ids(self.text.len())
    }

    fn ids(&self, end: usize) -> Result<Vec<u32>, Error> {
        let ids = self.tokenizer.encode(&self.text[..end])?;
        Ok(ids.into_iter().skip(self.done.1).collect())
    }

    /// The ends of words with a margin of new text on both sides, last first.
    fn word_ends(&self) -> impl Iterator<Item = usize> {
        let text = &self.text[..self
            .text
            .floor_char_boundary(self.text.len().saturating_sub(MARGIN))];
        let pairs = text.char_indices().rev().zip(text.chars().rev().skip(1));
        pairs
            .take_while(|((at, _), _)| *at >= self.done.0 + MARGIN)
            .filter(|((_, next), last)| last.is_alphanumeric() && !next.is_alphanumeric())
            .map(|((at, _), _)| at)
    }
}

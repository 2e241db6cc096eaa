//! Finds passages of a training text in another text, by the rolling block hashes of rsync.
//! Whitespace is ignored, so that a text is still found after it has been re-wrapped.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::document::Span;
use crate::Error;

/// In characters other than whitespace. A shorter block would match common phrases.
const MIN_BLOCK_LENGTH: usize = 48;

/// Blocks grow with the text, so that an index has about this many at most, plus one per file.
const MAX_BLOCK_COUNT: usize = 1 << 20;

/// Odd, so that no character's term vanishes modulo 2⁶⁴.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The hashes of consecutive blocks of a training text. Any passage of twice the block length
/// contains a whole block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlockIndex {
    block_length: usize,
    hashes: Vec<u64>,
}

/// The Rabin-Karp hash of the last `length` characters.
struct RollingHash {
    window: VecDeque<char>,
    length: usize,
    /// [`MULTIPLIER`] to the power of `length`.
    outgoing_factor: u64,
    value: u64,
}

impl RollingHash {
    fn new(length: usize) -> Self {
        Self {
            window: VecDeque::new(),
            length,
            outgoing_factor: MULTIPLIER.wrapping_pow(length as u32),
            value: 0,
        }
    }

    /// Appends `character`, and returns the hash once the window is full.
    fn push(&mut self, character: char) -> Option<u64> {
        self.value = (self.value.wrapping_mul(MULTIPLIER)).wrapping_add(character.into());
        if self.window.len() == self.length {
            let outgoing = self.window.pop_front().map_or(0, u64::from);
            self.value = (self.value).wrapping_sub(outgoing.wrapping_mul(self.outgoing_factor));
        }
        self.window.push_back(character);
        (self.window.len() == self.length).then_some(self.value)
    }
}

impl BlockIndex {
    /// Creates an empty index for a training text of `character_count` characters.
    pub(super) fn new(character_count: usize) -> Self {
        Self {
            block_length: MIN_BLOCK_LENGTH.max(character_count / MAX_BLOCK_COUNT),
            hashes: Vec::new(),
        }
    }

    /// Returns a function that indexes one passage of `character_count` characters, given in
    /// consecutive parts. The last block ends with the passage, and may overlap the one before.
    pub(super) fn index_passage(&mut self, character_count: usize) -> impl FnMut(&str) {
        let mut rolling = RollingHash::new(self.block_length);
        let (mut remaining_count, mut hashed_count) = (character_count, 0_usize);
        let mut unindexed_hash = None;
        move |text| {
            for character in text.chars() {
                remaining_count = remaining_count.saturating_sub(1);
                let mut ends_block = false;
                if !character.is_whitespace() {
                    unindexed_hash = rolling.push(character);
                    hashed_count += 1;
                    ends_block = hashed_count == self.block_length;
                }
                if ends_block || remaining_count == 0 {
                    self.hashes.extend(unindexed_hash.take());
                    hashed_count = 0;
                }
            }
        }
    }

    pub(super) fn create_matcher(&self) -> BlockMatcher {
        BlockMatcher {
            block_length: self.block_length,
            hashes: self.hashes.iter().copied().collect(),
        }
    }
}

/// A [`BlockIndex`] in the form for searching.
pub(super) struct BlockMatcher {
    block_length: usize,
    hashes: HashSet<u64>,
}

impl BlockMatcher {
    /// Returns whether half of `span` or more consists of indexed blocks. A block counts only if it
    /// occurs once, since a text that repeats itself is no excerpt of another.
    pub(super) fn is_excerpt(&self, span: &Span) -> Result<bool, Error> {
        let mut rolling = RollingHash::new(self.block_length);
        let (mut match_counts, mut character_count) = (HashMap::new(), 0);
        span.inspect(|text| {
            for character in text.chars().filter(|character| !character.is_whitespace()) {
                character_count += 1;
                if let Some(hash) = rolling.push(character).filter(|h| self.hashes.contains(h)) {
                    *match_counts.entry(hash).or_insert(0) += 1;
                }
            }
        })?;
        let block_count = match_counts.values().filter(|&&count| count == 1).count();
        Ok(block_count > 0 && 2 * block_count * self.block_length >= character_count)
    }

    /// Returns a function that searches a text from the character at `position` on, given in
    /// consecutive parts, and appends the passages that it finds to `matches`.
    ///
    /// Each match is widened by a block on both sides, which covers the part of a training passage
    /// that is too short to be a whole block.
    pub(super) fn search(
        &self,
        mut position: usize,
        matches: &mut Vec<Range<usize>>,
    ) -> impl FnMut(&str) {
        let mut rolling = RollingHash::new(self.block_length);
        let margin = self.block_length.saturating_sub(1);
        // The positions of the characters of a block and of the margin before it.
        let mut positions = VecDeque::new();
        let mut trailing_count = 0;
        move |text| {
            for character in text.chars() {
                let mut is_match = false;
                if !character.is_whitespace() {
                    positions.push_back(position);
                    if positions.len() > self.block_length + margin {
                        positions.pop_front();
                    }
                    is_match = (rolling.push(character)).is_some_and(|h| self.hashes.contains(&h));
                }
                position += 1;
                match matches.last_mut() {
                    Some(last) if trailing_count > 0 || (is_match && last.end >= positions[0]) => {
                        last.end = position;
                    }
                    _ if is_match => matches.push(positions[0]..position),
                    _ => {}
                }
                if is_match {
                    trailing_count = margin;
                } else if !character.is_whitespace() {
                    trailing_count = trailing_count.saturating_sub(1);
                }
            }
        }
    }
}

//! Tokens to batches of windows.

use std::num::NonZeroUsize;
use std::ops::Range;

use burn_dataset::Dataset;
use rand::RngExt;

use crate::loader::share::Partition;
use crate::random::Stream;
use crate::{Error, Order, Share, Tokens};

/// Windows of one length, with the token that follows each place.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenBatch {
    /// `[samples, length]`.
    pub tokens: Vec<i32>,
    /// `[samples, length]`: `tokens`, one place on.
    pub next: Vec<i32>,
    /// The windows in this batch.
    pub samples: usize,
    /// The tokens of a window.
    pub length: usize,
}

/// Cuts a text into windows that do not overlap.
///
/// [`Order::Shuffled`] gives whole windows, from an offset and in an order drawn for each epoch.
/// [`Order::Sequential`] predicts each token after the first once, so it may end with a batch of
/// one shorter window.
#[derive(Clone)]
pub struct TokenLoader {
    tokens: Tokens,
    context: usize,
    batch_size: NonZeroUsize,
    order: Order,
    share: Share,
    /// The whole windows of an epoch.
    windows: usize,
    /// The tokens that these leave unpredicted.
    rest: usize,
}

impl TokenLoader {
    /// A loader of windows of `context` tokens.
    ///
    /// # Errors
    ///
    /// If there are too few tokens: training needs one more than `context`, and evaluation two.
    pub fn new(
        tokens: Tokens,
        context: NonZeroUsize,
        batch_size: NonZeroUsize,
        order: Order,
    ) -> Result<Self, Error> {
        let (context, count) = (context.get(), tokens.len());
        let windows = match order {
            Order::Sequential if count < 2 => Err(format!(
                "the text is too short: evaluation needs 2 tokens, and has {count}"
            )),
            Order::Sequential => Ok((count - 1) / context),
            Order::Shuffled { .. } if count <= context => Err(format!(
                "the text is too short for a context of {context}: training needs more tokens than that, and has {count}"
            )),
            // As many as fit behind any offset below the context, so that all epochs are alike.
            Order::Shuffled { .. } => Ok((count / context - 1).max(1)),
        };
        let windows = windows.map_err(|problem| Error::layout(tokens.source(), problem))?;
        let rest = count - 1 - windows * context;
        Ok(Self {
            tokens,
            context,
            batch_size,
            order,
            share: Share::default(),
            windows,
            rest,
        })
    }

    /// Loads only this process's part of each batch.
    #[must_use]
    pub fn with_share(self, share: Share) -> Self {
        Self { share, ..self }
    }

    /// The numbers of the batches that are only [stand-ins](Share).
    pub fn stand_ins(&self) -> Vec<usize> {
        let sizes = (0..self.batches()).map(|batch| self.shape(batch)[0]);
        self.partition().stand_ins(sizes)
    }

    /// The samples of each batch of an epoch, in order. All epochs are alike in this.
    pub fn batch_sizes(&self) -> Vec<usize> {
        self.batch_shapes().map(|[samples, _]| samples).collect()
    }

    /// The `[samples, length]` of each batch of an epoch, in order.
    pub fn batch_shapes(&self) -> impl Iterator<Item = [usize; 2]> {
        let parts = (0..self.batches()).filter_map(|batch| self.part(batch));
        parts.map(|(places, length)| [places.len(), length])
    }

    /// The batches of `epoch`.
    pub fn epoch(&self, epoch: usize) -> impl Iterator<Item = Result<TokenBatch, Error>> + use<> {
        self.epoch_from(epoch, 0)
    }

    /// [`TokenLoader::epoch`] without the batches before `first_batch`.
    pub fn epoch_from(
        &self,
        epoch: usize,
        first_batch: usize,
    ) -> impl Iterator<Item = Result<TokenBatch, Error>> + use<> {
        let (offset, keys) = match self.order {
            Order::Sequential => (0, None),
            Order::Shuffled { seed } => {
                let mut rng = Stream::Shuffle { epoch }.rng(seed);
                (rng.random_range(0..=self.rest), Some(rng.random()))
            }
        };
        let loader = self.clone();
        (first_batch..self.batches()).filter_map(move |batch| {
            let (places, length) = loader.part(batch)?;
            let cut = |shift: usize| {
                let windows = places
                    .clone()
                    .map(|at| keys.map_or(at, |keys| permute(at, loader.windows, keys)));
                let starts = windows.map(|window| offset + window * loader.context + shift);
                starts
                    .flat_map(|start| loader.tokens.ids(start..start + length))
                    .map(|id| id as i32)
                    .collect()
            };
            Some(Ok(TokenBatch {
                tokens: cut(0),
                next: cut(1),
                samples: places.len(),
                length,
            }))
        })
    }

    /// The places in the epoch of the windows that are loaded for a batch, and their length.
    fn part(&self, batch: usize) -> Option<(Range<usize>, usize)> {
        let [samples, length] = self.shape(batch);
        let first = batch
            .saturating_mul(self.batch_size.get())
            .min(self.windows);
        let part = self.partition().select_range(samples)?;
        Some((first + part.start..first + part.end, length))
    }

    fn partition(&self) -> Partition {
        self.share.partition(self.batch_size, self.order)
    }

    fn batches(&self) -> usize {
        self.windows.div_ceil(self.batch_size.get())
            + usize::from(self.order == Order::Sequential && self.rest > 0)
    }

    fn shape(&self, batch: usize) -> [usize; 2] {
        match self
            .windows
            .saturating_sub(batch.saturating_mul(self.batch_size.get()))
        {
            0 => [1, self.rest],
            left => [left.min(self.batch_size.get()), self.context],
        }
    }
}

/// The place of `index` in a shuffle of `0..count` that needs no table: a Feistel network over
/// the next power of four, applied until it lands below `count`.
fn permute(index: usize, count: usize, keys: [u64; 8]) -> usize {
    let half = count.ilog2() / 2 + 1;
    let mut place = index as u64;
    loop {
        let (mut left, mut right) = (place >> half, place & ((1 << half) - 1));
        for key in keys {
            let mixed = (right ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            (left, right) = (right, left ^ mixed >> (64 - half));
        }
        place = left << half | right;
        if place < count as u64 {
            return place as usize;
        }
    }
}

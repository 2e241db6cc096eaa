//! Which samples of a batch go to which of several processes.

use std::num::NonZeroUsize;
use std::ops::Range;

use crate::Order;

/// One process's part of each batch. By default it is the whole.
///
/// The parts of a batch are disjoint, and differ by at most one sample. BatchNorm cannot train on
/// one sample, so where whole batches have two for each process, a short one is cut into fewer
/// parts, though none larger than those of a whole batch. Under [`Order::Sequential`] a process
/// without a part skips the batch. Under [`Order::Shuffled`] it must still take a step, so it gets
/// the first part as a *stand-in*, which is to count for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    rank: usize,
    ranks: usize,
}

impl Default for Share {
    fn default() -> Self {
        Self::new(0, 1)
    }
}

impl Share {
    /// That of process number `rank`, from zero, of `ranks`.
    ///
    /// # Panics
    /// If there is no such process.
    pub fn new(rank: usize, ranks: usize) -> Self {
        assert!(rank < ranks, "there is no rank {rank} among {ranks}");
        Self { rank, ranks }
    }

    /// Applies it to batches of up to `batch_size` samples for all processes together.
    pub(crate) fn partition(self, batch_size: NonZeroUsize, order: Order) -> Partition {
        Partition {
            share: self,
            batch_size: batch_size.get(),
            order,
            omits_single_sample: false,
        }
    }
}

/// A [`Share`] of one loader's batches.
#[derive(Clone, Copy)]
pub(crate) struct Partition {
    pub share: Share,
    /// For all processes together.
    pub batch_size: usize,
    pub order: Order,
    /// Whether parts of two leave the last sample of an odd batch out, or as a part of its own.
    pub omits_single_sample: bool,
}

impl Partition {
    /// Returns the indices of `rank`'s part in a batch of `size`, which may be none.
    fn compute_range(self, rank: usize, size: usize) -> Range<usize> {
        let ranks = self.share.ranks;
        let min_part = (self.batch_size / ranks).clamp(1, 2);
        let max_part = self.batch_size.div_ceil(ranks);
        let size = match (min_part, max_part, size) {
            (2, 2, 3..) if self.omits_single_sample => size - size % 2,
            _ => size,
        };
        let parts = (size / min_part)
            .max(size.div_ceil(max_part))
            .clamp(1, ranks);
        let start = |rank: usize| size.min(rank * (size / parts) + rank.min(size % parts));
        start(rank)..start(rank + 1)
    }

    /// Returns the indices that this process loads of a batch of `size`, if any.
    pub(crate) fn select_range(self, size: usize) -> Option<Range<usize>> {
        match self.compute_range(self.share.rank, size) {
            own if !own.is_empty() => Some(own),
            _ if self.order == Order::Sequential => None,
            _ => Some(self.compute_range(0, size)),
        }
    }

    /// What it loads of batches of these sizes.
    pub(crate) fn sizes(self, sizes: Vec<usize>) -> Vec<usize> {
        let size = |size| Some(self.select_range(size)?.len());
        sizes.into_iter().filter_map(size).collect()
    }

    /// What it loads of these batches, from its batch number `first` on.
    pub(crate) fn cut(self, batches: Vec<Vec<usize>>, first: usize) -> Vec<Vec<usize>> {
        let cut = |batch: Vec<usize>| Some(batch[self.select_range(batch.len())?].to_vec());
        batches.into_iter().filter_map(cut).skip(first).collect()
    }

    /// The numbers of the batches, of these sizes, for which it loads a stand-in.
    pub(crate) fn stand_ins(self, sizes: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let is_idle = |size| {
            self.order != Order::Sequential && self.compute_range(self.share.rank, size).is_empty()
        };
        let idle = sizes.into_iter().enumerate();
        idle.filter_map(|(number, size)| is_idle(size).then_some(number))
            .collect()
    }
}

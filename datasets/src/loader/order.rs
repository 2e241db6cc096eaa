//! Which samples go into which batch.

use std::num::NonZeroUsize;

use rand::seq::SliceRandom;

use crate::random::Stream;

/// The order in which an epoch visits the samples. None comes twice, and no batch exceeds the
/// batch size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// As the data set lists them, for evaluation. A random crop then uses seed 0.
    Sequential,
    /// Shuffled anew for each epoch, for training. BatchNorm cannot train on one sample, so a
    /// last batch of one takes another from the batch before it, or at batch size 2 is omitted.
    Shuffled {
        /// Decides the order and the augmentation.
        seed: u64,
    },
}

impl Order {
    pub(crate) fn seed(self) -> u64 {
        match self {
            Self::Sequential => 0,
            Self::Shuffled { seed } => seed,
        }
    }

    pub(crate) fn batch_sizes(self, samples: usize, batch_size: NonZeroUsize) -> Vec<usize> {
        let mut sizes: Vec<usize> = (0..samples)
            .step_by(batch_size.get())
            .map(|start| batch_size.get().min(samples - start))
            .collect();
        match (self, &mut sizes[..]) {
            (Self::Shuffled { .. }, [.., before @ (3..), last @ 1]) => {
                (*before, *last) = (*before - 1, 2)
            }
            (Self::Shuffled { .. }, [.., 2, 1]) => _ = sizes.pop(),
            _ => {}
        }
        sizes
    }

    /// The sample indices of each batch of an epoch.
    pub(crate) fn batches(
        self,
        samples: usize,
        batch_size: NonZeroUsize,
        epoch: usize,
    ) -> Vec<Vec<usize>> {
        let mut indices: Vec<usize> = (0..samples).collect();
        if let Self::Shuffled { seed } = self {
            indices.shuffle(&mut Stream::Shuffle { epoch }.rng(seed));
        }
        self.split(indices.into_iter(), batch_size)
    }

    /// Cuts `indices`, as they come, into batches of [`Order::batch_sizes`].
    pub(crate) fn split(
        self,
        mut indices: impl ExactSizeIterator<Item = usize>,
        batch_size: NonZeroUsize,
    ) -> Vec<Vec<usize>> {
        self.batch_sizes(indices.len(), batch_size)
            .into_iter()
            .map(|size| indices.by_ref().take(size).collect())
            .collect()
    }
}

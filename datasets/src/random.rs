//! Random numbers addressed by what they are for, so that no draw depends on which came before.

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;

/// One independent sequence of random numbers.
pub(crate) enum Stream {
    /// Which pictures of a class go to validation.
    Split { label: u32 },
    /// The order of an epoch.
    Shuffle { epoch: usize },
    /// The augmentation of one sample in one epoch.
    Augment { epoch: usize, sample: usize },
    /// One generated picture.
    Shape { sample: usize },
    /// How the batch that starts with this sample is mixed in one epoch.
    Mix { epoch: usize, sample: usize },
}

impl Stream {
    /// The start of this sequence under `seed`.
    pub(crate) fn rng(self, seed: u64) -> ChaCha8Rng {
        let (purpose, epoch, index) = match self {
            Self::Split { label } => (0, 0, label as usize),
            Self::Shuffle { epoch } => (1, epoch, 0),
            Self::Augment { epoch, sample } => (2, epoch, sample),
            Self::Shape { sample } => (3, 0, sample),
            Self::Mix { epoch, sample } => (4, epoch, sample),
        };
        let words = [seed, purpose, epoch as u64, 0].map(u64::to_le_bytes);
        let mut rng = ChaCha8Rng::from_seed(std::array::from_fn(|i| words[i / 8][i % 8]));
        rng.set_stream(index as u64);
        rng
    }
}

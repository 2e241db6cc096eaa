//! Where a tensor's channels are, for the caller and for the kernels.

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use crate::raw::Raw;

/// Which dimension holds the channels, or features.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channels {
    /// As in images and volumes.
    Second,
    /// As in sequences of tokens.
    Last,
}

impl Channels {
    /// For operations that work in any layout: that which costs no copy between Smolder's layers.
    pub(crate) fn of_rank(rank: usize) -> Self {
        if rank >= 4 { Self::Second } else { Self::Last }
    }

    /// Contiguous, with the channels last.
    pub(crate) fn to_kernel(self, tensor: Raw, dtype: DType) -> Raw {
        match self {
            Self::Second => tensor.channels_last(dtype),
            Self::Last => tensor.dense(dtype),
        }
    }

    /// As [`to_kernel`](Self::to_kernel), in the type that the tensor's device computes it in.
    pub(crate) fn admit(self, tensor: Raw) -> Raw {
        let dtype = tensor.compute_dtype(tensor.dtype());
        self.to_kernel(tensor, dtype)
    }

    pub(crate) fn to_caller(self, tensor: Raw) -> Raw {
        match self {
            Self::Second => tensor.channels_first(),
            Self::Last => tensor,
        }
    }

    /// The kernels' form of a shape.
    pub(crate) fn shape(self, shape: &[usize]) -> Vec<usize> {
        let mut shape = shape.to_vec();
        if self == Self::Second {
            shape[1..].rotate_left(1);
        }
        shape
    }
}

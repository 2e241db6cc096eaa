//! A table of vectors, one for each token.

mod kernels;

use burn::config::Config;
use burn::module::{Initializer, Module, Param};
use burn::tensor::{DType, Device, Int, Tensor};

use crate::{Channels, autodiff::Op, initial, raw::Raw};

/// Configures an [`Embedding`].
#[derive(Config, Debug)]
pub struct EmbeddingConfig {
    /// Rows of the table.
    pub tokens: usize,
    /// The length of a row.
    pub features: usize,
    /// How the table starts.
    #[config(default = "Initializer::Normal { mean: 0.0, std: 0.02 }")]
    pub initializer: Initializer,
}

/// Its gradient is summed in a fixed order, and into that of a tied output layer if there is one.
#[derive(Module, Debug)]
pub struct Embedding {
    /// `[tokens, features]`
    pub weight: Param<Tensor<2>>,
}

impl EmbeddingConfig {
    /// Creates the layer.
    pub fn init(&self, device: &Device) -> Embedding {
        let shape = [self.tokens, self.features];
        let weight = initial::weight(&self.initializer, shape, [None; 2], device);
        Embedding { weight }
    }
}

impl Embedding {
    /// From `[batch, length]` to `[batch, length, features]`. A token outside the table gives NaNs.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let ([batch, length], shape, mut op) = (tokens.dims(), self.weight.dims(), Op::new());
        let (table, edge) = op.input(self.weight.val());
        let (table, tokens) = (
            Channels::Last.admit(table),
            Raw::from(tokens).dense(DType::I32),
        );
        let dtype = table.dtype();
        let vectors = kernels::gather(
            &table,
            &tokens,
            table.empty(&[batch, length, shape[1]], dtype),
        );
        op.finish(vectors, move |gradient, gradients| {
            let earlier = gradients
                .take(&edge)
                .map(|sum| sum.dense(dtype).into_writable());
            let sum = earlier.unwrap_or_else(|| gradient.filled(&shape, dtype, 0.0));
            gradients.give(
                &edge,
                kernels::scatter(&gradient.dense(dtype), &tokens, sum),
            );
        })
    }
}

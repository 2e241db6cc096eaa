//! GPT-2 (Radford et al., 2019).

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use smolder_layers::backend::Raw;
use smolder_layers::{
    Activation, Dropout, Embedding, EmbeddingConfig, KeyValueCache, LayerNorm, LinearConfig,
    add_repeated, catch_kernel_failure, linear_cross_entropy, narrow,
};
use smolder_training::checkpoint;

use super::Model;
use crate::transformer::{Block, BlockConfig};
use crate::{Entry, Task};

macro_rules! row {
    ($name:literal, $depth:literal, $width:literal, $heads:literal, $tokens:literal, $context:literal, $repository:expr) => {
        Entry {
            repository: $repository,
            // The output layer is the token embedding, so what comes last on its own is this norm.
            head: "norm",
            ..Entry::new(
                $name,
                Task::Language,
                [$tokens, 1, $context],
                |sizes, device| {
                    let config = GptConfig::new(sizes.classes, sizes.size, $depth, $width, $heads);
                    Model::Gpt(config.with_dropout(sizes.rate(0.1)).init(device))
                },
            )
        }
    };
}

#[rustfmt::skip]
pub(super) const TABLE: &[Entry] = &[
    row!("gpt2",       12, 768, 12, 50257, 1024, Some("openai-community/gpt2")),
    row!("distilgpt2",  6, 768, 12, 50257, 1024, Some("distilbert/distilgpt2")),
    row!("gpt_nano",    4, 128,  4,   256,  128, None),
];

/// Configures a [`Gpt`].
#[derive(Config, Debug)]
pub struct GptConfig {
    /// The size of the vocabulary.
    pub tokens: usize,
    /// The most tokens that it sees at once.
    pub context: usize,
    /// The number of blocks.
    pub depth: usize,
    /// Features of a token.
    pub width: usize,
    /// Heads of attention, which must divide the width.
    pub heads: usize,
    /// On the embeddings and on each residual branch.
    #[config(default = 0.1)]
    pub dropout: f64,
}

/// A language model whose output layer is its token embedding. Its checkpointed blocks are its
/// transformer blocks.
#[derive(Module, Debug)]
pub struct Gpt {
    wte: Embedding,
    wpe: Embedding,
    dropout: Dropout,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

/// What a [`Gpt`] remembers of the tokens so far while it samples. It starts as its default.
#[derive(Clone, Debug, Default)]
pub struct GptCache(Vec<KeyValueCache>);

impl GptConfig {
    /// Creates the model.
    pub fn init(&self, device: &Device) -> Gpt {
        let block = BlockConfig {
            width: self.width,
            heads: self.heads,
            causal: true,
            activation: Activation::GeluTanh,
            epsilon: 1e-5,
            dropout: self.dropout,
            last_deviation: 0.02 / (2.0 * self.depth as f64).sqrt(),
        };
        Gpt {
            wte: EmbeddingConfig::new(self.tokens, self.width).init(device),
            wpe: EmbeddingConfig::new(self.context, self.width).init(device),
            dropout: Dropout::new(self.dropout),
            blocks: (0..self.depth).map(|_| block.init(device)).collect(),
            norm: block.norm(device),
        }
    }
}

impl Gpt {
    /// From `[batch, length]` tokens to the `[batch, length, tokens]` logits of the next ones.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        self.logits(self.features(tokens))
    }

    /// The mean cross-entropy of the `next` token after each, without the logits existing whole.
    pub fn loss(&self, tokens: Tensor<2, Int>, next: Tensor<2, Int>) -> Tensor<1> {
        linear_cross_entropy(self.features(tokens), self.wte.weight.val(), next, 0.0)
    }

    /// `[batch, length, width]`, before the output layer.
    ///
    /// # Panics
    /// If there are more tokens than the context holds.
    pub fn features(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let x = self.dropout.forward(self.embed(tokens, 0));
        self.norm.forward(
            self.blocks
                .iter()
                .fold(x, |x, block| checkpoint(block, x, Block::forward)),
        )
    }

    /// The `[batch, tokens]` logits of what follows those in `cache` and then `tokens`, which it
    /// adds to the cache. It is for a model off the autodiff device.
    ///
    /// # Panics
    /// If together they are more than the context holds.
    pub fn next_logits(&self, tokens: Tensor<2, Int>, cache: &mut GptCache) -> Tensor<2> {
        cache
            .0
            .resize_with(self.blocks.len(), KeyValueCache::default);
        let length = tokens.dims()[1];
        let mut x = self.embed(tokens, cache.0.first().map_or(0, KeyValueCache::tokens));
        for (block, cache) in self.blocks.iter().zip(&mut cache.0) {
            x = block.forward_with(x, |qkv| cache.attend(qkv, block.heads));
        }
        self.logits(self.norm.forward(narrow(x, 1, length - 1..length)))
            .squeeze_dim(1)
    }

    /// The rows of the position table: the most tokens that the model sees at once. Loading a
    /// longer table increases it.
    pub fn context_length(&self) -> usize {
        self.wpe.weight.lazy_shape()[0]
    }

    /// As [`try_generate`](Self::try_generate), without the `Result`.
    ///
    /// # Panics
    /// If the device fails.
    pub fn generate(
        &self,
        prompt: &[u32],
        choose: impl FnMut(&[f32]) -> Option<u32>,
    ) -> impl Iterator<Item = u32> {
        (self.try_generate(prompt, choose))
            .map(|token| token.unwrap_or_else(|error| panic!("Gpt::generate: {error}")))
    }

    /// The tokens that follow `prompt`, which must not be empty, until `choose` gives none for the
    /// logits of the next. When the context is full, its later half is read again.
    ///
    /// A device failure, such as a kernel that did not compile, is yielded in place of a token.
    pub fn try_generate(
        &self,
        prompt: &[u32],
        mut choose: impl FnMut(&[f32]) -> Option<u32>,
    ) -> impl Iterator<Item = Result<u32, smolder_layers::Error>> {
        let (context, device) = (self.context_length(), self.wpe.weight.lazy_device());
        let mut window = prompt[prompt.len().saturating_sub(context)..].to_vec();
        let (mut cache, mut read) = (GptCache::default(), 0);
        std::iter::from_fn(move || {
            if window.len() > context {
                window.drain(..window.len() - context.div_ceil(2));
                (cache, read) = (GptCache::default(), 0);
            }
            let unread: Vec<_> = window[read..].iter().map(|&token| token as i32).collect();
            let unread = TensorData::new(unread, [1, window.len() - read]);
            let logits = catch_kernel_failure(&device, || {
                let logits = self.next_logits(Tensor::from_data(unread, &device), &mut cache);
                Raw::from(logits).dense(DType::F32).into_data()
            });
            let token = match logits.flatten() {
                Ok(logits) => choose(&logits.iter().collect::<Vec<_>>())?,
                Err(error) => {
                    // The cache may hold the failed kernel's output.
                    (cache, read) = (GptCache::default(), 0);
                    return Some(Err(error));
                }
            };
            read = window.len();
            window.push(token);
            Some(Ok(token))
        })
    }

    fn embed(&self, tokens: Tensor<2, Int>, first: usize) -> Tensor<3> {
        let (end, context) = (first + tokens.dims()[1], self.wpe.weight.dims()[0]);
        assert!(
            end <= context,
            "{end} tokens are more than this model's context of {context}"
        );
        add_repeated(
            self.wte.forward(tokens),
            narrow(self.wpe.weight.val(), 0, first..end),
        )
    }

    fn logits(&self, features: Tensor<3>) -> Tensor<3> {
        let mut output = LinearConfig::new(1, 1)
            .with_bias(false)
            .init(&features.device());
        output.weight = self.wte.weight.clone();
        output.forward(features)
    }
}

//! A causal transformer of Smolder's layers, with each block wrapped.

use burn::module::Module;
use burn::tensor::{Device, Int, Tensor};
use smolder_layers::{
    Activation, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig,
    add_repeated, attention, cross_entropy,
};
use smolder_training::checkpoint;

use crate::{CONTEXT, DEPTH, HEADS, TOKENS, WIDTH};

#[derive(Module, Debug)]
struct Block {
    norm1: LayerNorm,
    qkv: Linear,
    out: Linear,
    norm2: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(device: &Device) -> Self {
        Self {
            norm1: LayerNormConfig::new(WIDTH).init(device),
            qkv: LinearConfig::new(WIDTH, 3 * WIDTH).init(device),
            out: LinearConfig::new(WIDTH, WIDTH).init(device),
            norm2: LayerNormConfig::new(WIDTH).init(device),
            up: LinearConfig::new(WIDTH, 4 * WIDTH)
                .with_activation(Activation::Gelu)
                .init(device),
            down: LinearConfig::new(4 * WIDTH, WIDTH).init(device),
        }
    }

    fn attend(&self, x: Tensor<3>) -> Tensor<3> {
        let attended = attention(self.qkv.forward(self.norm1.forward(x.clone())), HEADS, true);
        self.out.forward_add(attended, x)
    }

    fn feed(&self, x: Tensor<3>) -> Tensor<3> {
        let hidden = self.up.forward(self.norm2.forward(x.clone()));
        self.down.forward_add(hidden, x)
    }
}

#[derive(Module, Debug)]
pub struct Transformer {
    tokens: Embedding,
    places: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl Transformer {
    pub fn new(device: &Device) -> Self {
        Self {
            tokens: EmbeddingConfig::new(TOKENS, WIDTH).init(device),
            places: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            blocks: (0..DEPTH).map(|_| Block::new(device)).collect(),
            norm: LayerNormConfig::new(WIDTH).init(device),
            head: LinearConfig::new(WIDTH, TOKENS).init(device),
        }
    }

    pub fn loss(&self, tokens: Tensor<2, Int>, next: Tensor<2, Int>) -> Tensor<1> {
        let mut x = add_repeated(self.tokens.forward(tokens), self.places.weight.val());
        for block in &self.blocks {
            x = checkpoint(block, x, Block::attend);
            x = checkpoint(block, x, Block::feed);
        }
        let logits = self.head.forward(self.norm.forward(x));
        cross_entropy(logits.swap_dims(1, 2), next, 0.0)
    }
}

//! A causal transformer of stock Burn layers.

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::tensor::activation::{gelu, softmax};
use burn::tensor::{Bool, Device, Int, Tensor};

use crate::{CONTEXT, DEPTH, HEADS, TOKENS, WIDTH};

fn attention(qkv: Tensor<3>) -> Tensor<3> {
    let ([batch, length, _], size) = (qkv.dims(), WIDTH / HEADS);
    let [q, k, v] = [0, 1, 2].map(|part| {
        let part = qkv.clone().narrow(2, part * WIDTH, WIDTH);
        part.reshape([batch, length, HEADS, size]).swap_dims(1, 2)
    });
    let future = Tensor::<2, Bool>::tril_mask([length, length], 0, &qkv.device());
    let scores = (q / (size as f32).sqrt()).matmul(k.transpose());
    let weights = softmax(scores.mask_fill(future.unsqueeze(), f32::NEG_INFINITY), 3);
    weights.matmul(v).swap_dims(1, 2).flatten(2, 3)
}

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
            up: LinearConfig::new(WIDTH, 4 * WIDTH).init(device),
            down: LinearConfig::new(4 * WIDTH, WIDTH).init(device),
        }
    }

    fn attend(&self, x: Tensor<3>) -> Tensor<3> {
        let attended = attention(self.qkv.forward(self.norm1.forward(x.clone())));
        x + self.out.forward(attended)
    }

    fn feed(&self, x: Tensor<3>) -> Tensor<3> {
        let hidden = gelu(self.up.forward(self.norm2.forward(x.clone())));
        x + self.down.forward(hidden)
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
        let mut x = self.tokens.forward(tokens) + self.places.weight.val().unsqueeze();
        for block in &self.blocks {
            x = block.attend(x);
            x = block.feed(x);
        }
        let logits = self.head.forward(self.norm.forward(x)).flatten(0, 1);
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        cross_entropy.forward(logits, next.flatten(0, 1))
    }
}

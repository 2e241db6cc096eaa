//! The Vision Transformer (Dosovitskiy et al., 2021).

use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};
use smolder_layers::{
    Activation, Conv2d, ConvConfig, Dropout, LayerNorm, Linear, LinearConfig, add_repeated, concat,
    narrow, pixels_to_tokens,
};
use smolder_training::checkpoint;

use super::Model;
use crate::transformer::{Block, BlockConfig, NORMAL};
use crate::{Entry, Sizes, preprocessing::Recipe};

pub(crate) const PATCH: usize = 16;
const DEPTH: usize = 12;

macro_rules! row {
    ($repository:literal, $width:literal, $heads:literal) => {
        Entry::imagenet($repository, "head", |sizes, device| {
            build($width, $heads, sizes, device)
        })
        .recipe(Recipe::SYMMETRIC)
        .least(PATCH)
    };
}

#[rustfmt::skip]
pub(super) const TABLE: &[Entry] = &[
    row!("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",  192,  3),
    row!("timm/vit_small_patch16_224.augreg_in21k_ft_in1k", 384,  6),
    row!("timm/vit_base_patch16_224.augreg2_in21k_ft_in1k", 768, 12),
];

/// A ViT, for pictures of the size that it was made for. Its checkpointed blocks are its
/// transformer blocks.
#[derive(Module, Debug)]
pub struct Vit {
    cls_token: Param<Tensor<3>>,
    pos_embed: Param<Tensor<3>>,
    patch_embed: Patches,
    dropout: Dropout,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

#[derive(Module, Debug)]
struct Patches {
    proj: Conv2d,
}

/// Returns the image size that gives `token_count` tokens, the class token included.
pub(crate) fn compute_image_size(token_count: usize) -> usize {
    PATCH * token_count.saturating_sub(1).isqrt()
}

fn init_positions(shape: [usize; 2], hidden_size: usize, device: &Device) -> Param<Tensor<3>> {
    let [rows, columns] = shape.map(|side| side / PATCH);
    NORMAL.init([1, 1 + rows * columns, hidden_size], device)
}

fn build(width: usize, heads: usize, sizes: Sizes, device: &Device) -> Model {
    let block = BlockConfig {
        width,
        heads,
        causal: false,
        activation: Activation::Gelu,
        epsilon: 1e-6,
        dropout: sizes.rate(0.1),
        last_deviation: 0.02,
    };
    let patches = ConvConfig::new(sizes.channels, width, PATCH)
        .with_stride(PATCH)
        .with_bias(true);
    Model::from(Vit {
        cls_token: Initializer::Zeros.init([1, 1, width], device),
        pos_embed: init_positions([sizes.size; 2], width, device),
        patch_embed: Patches {
            proj: patches.with_initializer(NORMAL).init(device),
        },
        dropout: Dropout::new(block.dropout),
        blocks: (0..DEPTH).map(|_| block.init(device)).collect(),
        norm: block.norm(device),
        head: LinearConfig::new(width, sizes.classes)
            .with_initializer(NORMAL)
            .init(device),
    })
}

impl Vit {
    /// Replaces the position embeddings by random ones for images of `[height, width]`.
    pub(crate) fn with_input_shape(self, shape: [usize; 2], device: &Device) -> Self {
        let pos_embed = init_positions(shape, self.pos_embed.lazy_shape()[2], device);
        Self { pos_embed, ..self }
    }

    pub(super) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let class_token = narrow(self.tokens(images), 1, 0..1);
        self.head
            .forward(self.norm.forward(class_token))
            .squeeze_dim(1)
    }

    pub(super) fn features(&self, images: Tensor<4>) -> Tensor<4> {
        let [batch, _, height, width] = images.dims();
        let [rows, columns] = [height / PATCH, width / PATCH];
        let patches = self
            .norm
            .forward(narrow(self.tokens(images), 1, 1..1 + rows * columns));
        let features = patches.dims()[2];
        patches
            .reshape([batch, rows, columns, features])
            .permute([0, 3, 1, 2])
    }

    fn tokens(&self, images: Tensor<4>) -> Tensor<3> {
        let patches = pixels_to_tokens(self.patch_embed.proj.forward(images));
        let [batch, count, width] = patches.dims();
        assert_eq!(
            1 + count,
            self.pos_embed.dims()[1],
            "this ViT was made for pictures of another size"
        );
        let zeros = Tensor::zeros([batch, 1, width], (&patches.device(), patches.dtype()));
        let tokens = concat(vec![add_repeated(zeros, self.cls_token.val()), patches], 1);
        let x = self
            .dropout
            .forward(add_repeated(tokens, self.pos_embed.val()));
        self.blocks
            .iter()
            .fold(x, |x, block| checkpoint(block, x, Block::forward))
    }
}

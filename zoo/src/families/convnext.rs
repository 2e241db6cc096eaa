//! ConvNeXt (Liu et al., 2022).

use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};
use smolder_layers::Activation::{Gelu, Identity};
use smolder_layers::{
    Channels, Conv2d, ConvConfig, Dropout, LayerNorm, LayerNormConfig, Linear, LinearConfig, Mlp,
    global_avg_pool, scale_channels,
};
use smolder_training::checkpoint;

use super::{Model, conv};
use crate::{Entry, Sizes, preprocessing::Recipe, transformer::NORMAL};

macro_rules! row {
    ($repository:literal, $width:literal, $third_depth:literal, $stochastic_depth:literal, $crop:literal) => {
        Entry::imagenet($repository, "head.fc", |sizes, device| {
            build(
                $width,
                [3, 3, $third_depth, 3],
                $stochastic_depth,
                sizes,
                device,
            )
        })
        .recipe(Recipe::bicubic($crop))
        .least(32)
    };
}

#[rustfmt::skip]
pub(super) const TABLE: &[Entry] = &[
    row!("timm/convnext_tiny.in12k_ft_in1k",     96,  9, 0.1, 0.95),
    row!("timm/convnext_small.in12k_ft_in1k",    96, 27, 0.4, 0.95),
    row!("timm/convnext_base.fb_in22k_ft_in1k", 128, 27, 0.5, 0.875),
];

/// A ConvNeXt. Its checkpointed blocks are its residual blocks.
#[derive(Module, Debug)]
pub struct ConvNext {
    stem: (Conv2d, LayerNorm),
    stages: Vec<Stage>,
    head: Head,
}

#[derive(Module, Debug)]
struct Stage {
    downsample: Option<(LayerNorm, Conv2d)>,
    blocks: Vec<Block>,
}

#[derive(Module, Debug)]
struct Block {
    gamma: Param<Tensor<1>>,
    conv_dw: Conv2d,
    norm: LayerNorm,
    mlp: Mlp,
    stochastic_depth: Dropout,
}

#[derive(Module, Debug)]
struct Head {
    norm: LayerNorm,
    fc: Linear,
}

fn build(
    width: usize,
    depths: [usize; 4],
    stochastic_depth: f64,
    sizes: Sizes,
    device: &Device,
) -> Model {
    let norm = |channels| {
        LayerNormConfig::new(channels)
            .with_epsilon(1e-6)
            .with_channels(Channels::Second)
            .init(device)
    };
    let biased = |conv: ConvConfig| conv.with_bias(true).with_initializer(NORMAL).init(device);
    let patches =
        |inputs, outputs, side| biased(ConvConfig::new(inputs, outputs, side).with_stride(side));
    let last = (depths.iter().sum::<usize>() - 1) as f64;
    let mut rates = (0..).map(|block| sizes.rate(stochastic_depth) * f64::from(block) / last);
    let stages = depths.into_iter().enumerate().map(|(stage, depth)| {
        let width = width << stage;
        let mlp = LinearConfig::new(width, 4 * width)
            .with_channels(Channels::Second)
            .with_activation(Gelu)
            .with_initializer(NORMAL);
        let block = |rate| Block {
            gamma: Initializer::Constant { value: 1e-6 }.init([width], device),
            conv_dw: biased(conv(width, width, 7, 1).with_groups(width)),
            norm: norm(width),
            mlp: mlp.init_mlp(device),
            stochastic_depth: Dropout::stochastic_depth(rate),
        };
        Stage {
            downsample: (stage > 0).then(|| (norm(width / 2), patches(width / 2, width, 2))),
            blocks: rates.by_ref().take(depth).map(block).collect(),
        }
    });
    Model::from(ConvNext {
        stem: (patches(sizes.channels, width, 4), norm(width)),
        stages: stages.collect(),
        head: Head {
            norm: norm(8 * width),
            fc: LinearConfig::new(8 * width, sizes.classes)
                .with_initializer(NORMAL)
                .init(device),
        },
    })
}

impl ConvNext {
    pub(super) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.head.fc.forward(
            self.head
                .norm
                .forward(global_avg_pool(self.features(images))),
        )
    }

    pub(super) fn features(&self, images: Tensor<4>) -> Tensor<4> {
        let mut x = self.stem.1.forward(self.stem.0.forward(images));
        for stage in &self.stages {
            if let Some((norm, conv)) = &stage.downsample {
                x = conv.forward(norm.forward(x));
            }
            x = stage
                .blocks
                .iter()
                .fold(x, |x, block| checkpoint(block, x, Block::forward));
        }
        x
    }
}

impl Block {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let y = self
            .mlp
            .forward(self.norm.forward(self.conv_dw.forward(x.clone())));
        let y = self.stochastic_depth.forward(y);
        scale_channels(y, self.gamma.val(), Some(x), Identity)
    }
}

//! A U-Net (Ronneberger et al., 2015) of residual blocks, for pictures and for volumes.

use burn::config::Config;
use burn::module::{Initializer, Module};
use burn::tensor::{Device, Tensor};
use smolder_layers::Activation::Relu;
use smolder_layers::{
    BatchNorm, Conv, ConvTranspose, ConvTransposeConfig, GroupNorm, GroupNormConfig, narrow,
};
use smolder_training::checkpoint;

use super::{Model, conv, norm};
use crate::{Entry, Sizes, Task, UNetLayout};

pub(crate) fn config(sizes: Sizes) -> UNetConfig {
    UNetConfig::new(sizes.channels, sizes.classes)
}

pub(super) const TABLE: &[Entry] = &[
    Entry::new(
        "unet2d",
        Task::Segmentation,
        [2, 3, 256],
        |sizes, device| Model::UNet2d(config(sizes).init(device)),
    ),
    Entry::new("unet3d", Task::Segmentation, [2, 1, 96], |sizes, device| {
        Model::UNet3d(config(sizes).init(device))
    })
    .for_volumes(),
];

/// Configures a [`UNet`].
#[derive(Config, Debug)]
pub struct UNetConfig {
    /// Channels of the input.
    pub channels: usize,
    /// Classes, with the background.
    pub classes: usize,
    /// The channels of each level. Each after the first is downsampled.
    #[config(default = "vec![32, 64, 128, 256]")]
    pub widths: Vec<usize>,
    /// The stride along depth, height and width into each level after the first. A 2D model ignores
    /// the depth's, and a level without an entry has a stride of 2.
    #[config(default = "Vec::new()")]
    pub strides: Vec<[usize; 3]>,
    /// Normalises each sample by itself, which suits batches of one or two.
    #[config(default = false)]
    pub instance_norm: bool,
}

/// A U-Net over tensors of rank `D`: 4 for pictures and 5 for volumes. Its checkpointed blocks are
/// each level on the way down, the bottom, and each level on the way up.
#[derive(Module, Debug)]
pub struct UNet<const D: usize> {
    down: Vec<Block<D>>,
    bottom: Block<D>,
    /// From the deepest level.
    up: Vec<Level<D>>,
    head: Conv<D>,
}

#[derive(Module, Debug)]
struct Level<const D: usize> {
    enlarge: ConvTranspose<D>,
    merge: Block<D>,
}

#[derive(Module, Debug)]
struct Block<const D: usize> {
    conv1: Conv<D>,
    norm1: Norm,
    conv2: Conv<D>,
    norm2: Norm,
    skip: Conv<D>,
}

#[derive(Module, Debug)]
enum Norm {
    Batch(BatchNorm),
    Instance(GroupNorm),
}

impl UNetConfig {
    /// Sets the widths, strides and normalization to those of `layout`.
    #[must_use]
    pub fn with_layout(self, layout: UNetLayout) -> Self {
        Self {
            widths: layout.widths(),
            strides: layout.strides(),
            instance_norm: layout.instance_norm,
            ..self
        }
    }

    /// Creates the model.
    pub fn init<const D: usize>(&self, device: &Device) -> UNet<D> {
        let norm = |channels| match self.instance_norm {
            true => Norm::Instance(
                GroupNormConfig::instance(channels)
                    .with_activation(Relu)
                    .init(device),
            ),
            false => Norm::Batch(norm(channels, Relu, device)),
        };
        // With no norm behind it, a 1 × 1 convolution must not raise the variance.
        let gentle = Initializer::KaimingUniform {
            gain: 3f64.powf(-0.5),
            fan_out_only: false,
        };
        let point = |inputs, outputs| conv(inputs, outputs, 1, 1).with_initializer(gentle.clone());
        let get_strides = |level: usize| {
            let strides = self.strides.get(level).unwrap_or(&[2; 3]);
            Some(strides[5 - D..].to_vec())
        };
        let block = |inputs, outputs, strides: Option<Vec<usize>>| Block {
            conv1: conv(inputs, outputs, 3, 1)
                .with_strides(strides.clone())
                .init(device),
            norm1: norm(outputs),
            conv2: conv(outputs, outputs, 3, 1).init(device),
            norm2: norm(outputs),
            skip: point(inputs, outputs).with_strides(strides).init(device),
        };
        let level = |(level, pair): (usize, &[usize])| Level {
            enlarge: ConvTransposeConfig::new(pair[1], pair[0], 2, 2)
                .with_kernels(get_strides(level))
                .with_strides(get_strides(level))
                .init(device),
            merge: block(2 * pair[0], pair[0], None),
        };
        let (first, last) = (self.widths[0], self.widths[self.widths.len() - 1]);
        let pairs = self.widths.windows(2).enumerate();
        let deeper =
            (pairs.clone()).map(|(level, pair)| block(pair[0], pair[1], get_strides(level)));
        UNet {
            down: [block(self.channels, first, None)]
                .into_iter()
                .chain(deeper)
                .collect(),
            bottom: block(last, last, None),
            up: pairs.rev().map(level).collect(),
            head: point(first, self.classes).with_bias(true).init(device),
        }
    }
}

impl<const D: usize> UNet<D> {
    /// From `[batch, channels, ..]` of any size to `[batch, classes, ..]` logits of the same size.
    pub fn forward(&self, input: Tensor<D>) -> Tensor<D> {
        self.head.forward(self.features(input))
    }

    /// The last map before the head, at the input's size.
    pub fn features(&self, mut x: Tensor<D>) -> Tensor<D> {
        let mut skips = Vec::new();
        for block in &self.down {
            x = checkpoint(block, x, Block::forward);
            skips.push(x.clone());
        }
        skips.pop();
        x = checkpoint(&self.bottom, x, Block::forward);
        let levels = self.up.iter().zip(skips.into_iter().rev());
        levels.fold(x, |x, (level, skip)| {
            checkpoint(level, (x, skip), Level::forward)
        })
    }
}

impl<const D: usize> Level<D> {
    fn forward(&self, (x, skip): (Tensor<D>, Tensor<D>)) -> Tensor<D> {
        // An odd size was rounded up on the way down.
        let x = (2..D).fold(self.enlarge.forward(x), |x, dim| {
            narrow(x, dim, 0..skip.dims()[dim])
        });
        let merge = &self.merge;
        let y = merge.conv1.forward_joined(x.clone(), skip.clone());
        merge.finish(y, merge.skip.forward_joined(x, skip))
    }
}

impl<const D: usize> Block<D> {
    fn forward(&self, x: Tensor<D>) -> Tensor<D> {
        self.finish(self.conv1.forward(x.clone()), self.skip.forward(x))
    }

    /// From the two convolutions that read the block's input.
    fn finish(&self, y: Tensor<D>, shortcut: Tensor<D>) -> Tensor<D> {
        let y = self.conv2.forward(match &self.norm1 {
            Norm::Batch(norm) => norm.forward(y),
            Norm::Instance(norm) => norm.forward(y),
        });
        match &self.norm2 {
            Norm::Batch(norm) => norm.forward_add(y, shortcut),
            Norm::Instance(norm) => norm.forward_add(y, shortcut),
        }
    }
}

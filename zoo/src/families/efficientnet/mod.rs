//! Networks of inverted residual blocks: the MobileNets and EfficientNet.

mod tables;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_layers::Activation::{self, Identity};
use smolder_layers::{
    BatchNorm, Conv2d, Dropout, Linear, LinearConfig, global_avg_pool, squeeze_excite,
};
use smolder_training::checkpoint;

use super::{Model, conv, dense, norm};
use crate::Sizes;
pub(super) use tables::TABLE;

struct Layout {
    stem: usize,
    stages: Vec<Vec<Row>>,
    /// Outside the blocks.
    activation: Activation,
    /// After each of a squeeze-and-excitation's two layers.
    excitation: [Activation; 2],
    features: usize,
    ending: Ending,
    dropout: f64,
    stochastic_depth: f64,
}

struct Row {
    kernel: usize,
    expanded: usize,
    outputs: usize,
    /// Zero for a block without squeeze-and-excitation.
    squeezed: usize,
    activation: Activation,
    stride: usize,
}

/// Where the last 1 × 1 convolution stands.
enum Ending {
    BeforePool,
    /// With this many channels. The features then come from a last stage.
    AfterPool(usize),
}

/// A MobileNet or an EfficientNet. Its checkpointed blocks are the stem, then each block.
#[derive(Module, Debug)]
pub struct EfficientNet {
    conv_stem: Conv2d,
    bn1: BatchNorm,
    blocks: Vec<Vec<Block>>,
    conv_head: Conv2d,
    bn2: Option<BatchNorm>,
    classifier: Linear,
    dropout: Dropout,
}

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has a few dozen")]
enum Block {
    Inverted(Inverted),
    /// An inverted block that does not expand.
    Separable(Separable),
    Plain(Plain),
}

#[derive(Module, Debug)]
struct Inverted {
    conv_pw: Conv2d,
    bn1: BatchNorm,
    conv_dw: Conv2d,
    bn2: BatchNorm,
    se: Option<Excite>,
    conv_pwl: Conv2d,
    bn3: BatchNorm,
    /// Only a block with a residual connection has it.
    stochastic_depth: Option<Dropout>,
}

#[derive(Module, Debug)]
struct Separable {
    conv_dw: Conv2d,
    bn1: BatchNorm,
    se: Option<Excite>,
    conv_pw: Conv2d,
    bn2: BatchNorm,
    stochastic_depth: Option<Dropout>,
}

#[derive(Module, Debug)]
struct Plain {
    conv: Conv2d,
    bn1: BatchNorm,
}

#[derive(Module, Debug)]
struct Excite {
    conv_reduce: Conv2d,
    conv_expand: Conv2d,
}

impl Layout {
    fn build(&self, sizes: Sizes, device: &Device) -> Model {
        let count = self.stages.iter().flatten().count() as f64;
        let (mut channels, mut number) = (self.stem, -1.0);
        let mut block = |row: &Row| {
            number += 1.0;
            let rate = sizes.rate(self.stochastic_depth) * number / count;
            self.block(
                std::mem::replace(&mut channels, row.outputs),
                row,
                rate,
                device,
            )
        };
        let mut blocks: Vec<Vec<_>> = self
            .stages
            .iter()
            .map(|stage| stage.iter().map(&mut block).collect())
            .collect();
        let (last, bn1) = (
            conv(channels, self.features, 1, 1).init(device),
            norm(self.features, self.activation, device),
        );
        let (conv_head, bn2, width) = match self.ending {
            Ending::BeforePool => (last, Some(bn1), self.features),
            Ending::AfterPool(hidden) => {
                blocks.push(vec![Block::Plain(Plain { conv: last, bn1 })]);
                (
                    dense(self.features, hidden, self.activation, device),
                    None,
                    hidden,
                )
            }
        };
        Model::from(EfficientNet {
            conv_stem: conv(sizes.channels, self.stem, 3, 2).init(device),
            bn1: norm(self.stem, self.activation, device),
            blocks,
            conv_head,
            bn2,
            classifier: LinearConfig::new(width, sizes.classes).init(device),
            dropout: Dropout::new(sizes.rate(self.dropout)),
        })
    }

    fn block(&self, inputs: usize, row: &Row, rate: f64, device: &Device) -> Block {
        let Row {
            kernel,
            expanded,
            outputs,
            squeezed,
            activation,
            stride,
        } = *row;
        let conv_dw = conv(expanded, expanded, kernel, stride)
            .with_groups(expanded)
            .init(device);
        let se = (squeezed > 0).then(|| Excite {
            conv_reduce: dense(expanded, squeezed, self.excitation[0], device),
            conv_expand: dense(squeezed, expanded, self.excitation[1], device),
        });
        let (project, last) = (
            conv(expanded, outputs, 1, 1).init(device),
            norm(outputs, Identity, device),
        );
        let stochastic_depth =
            (stride == 1 && inputs == outputs).then(|| Dropout::stochastic_depth(rate));
        let bn1 = norm(expanded, activation, device);
        if expanded == inputs {
            return Block::Separable(Separable {
                conv_dw,
                bn1,
                se,
                conv_pw: project,
                bn2: last,
                stochastic_depth,
            });
        }
        Block::Inverted(Inverted {
            conv_pw: conv(inputs, expanded, 1, 1).init(device),
            bn1,
            conv_dw,
            bn2: norm(expanded, activation, device),
            se,
            conv_pwl: project,
            bn3: last,
            stochastic_depth,
        })
    }
}

impl EfficientNet {
    pub(super) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let mut x = global_avg_pool(self.features(images));
        if self.bn2.is_none() {
            x = self
                .conv_head
                .forward(x.unsqueeze_dims(&[2, 3]))
                .flatten(1, 3);
        }
        self.classifier.forward(self.dropout.forward(x))
    }

    pub(super) fn features(&self, images: Tensor<4>) -> Tensor<4> {
        let stem = Block::Plain(Plain {
            conv: self.conv_stem.clone(),
            bn1: self.bn1.clone(),
        });
        let blocks = [&stem].into_iter().chain(self.blocks.iter().flatten());
        let x = blocks.fold(images, |x, block| checkpoint(block, x, Block::forward));
        match &self.bn2 {
            Some(norm) => norm.forward(self.conv_head.forward(x)),
            None => x,
        }
    }
}

impl Block {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let (y, se, project, norm, stochastic_depth) = match self {
            Self::Plain(b) => return b.bn1.forward(b.conv.forward(x)),
            Self::Separable(b) => (
                b.bn1.forward(b.conv_dw.forward(x.clone())),
                &b.se,
                &b.conv_pw,
                &b.bn2,
                &b.stochastic_depth,
            ),
            Self::Inverted(b) => {
                let expanded = b.bn1.forward(b.conv_pw.forward(x.clone()));
                (
                    b.bn2.forward(b.conv_dw.forward(expanded)),
                    &b.se,
                    &b.conv_pwl,
                    &b.bn3,
                    &b.stochastic_depth,
                )
            }
        };
        let y = project.forward(match se {
            Some(se) => squeeze_excite(y, [&se.conv_reduce, &se.conv_expand], None, Identity),
            None => y,
        });
        match stochastic_depth {
            Some(dropout) if dropout.is_active(&y) => dropout.forward_add(norm.forward(y), x),
            Some(_) => norm.forward_add(y, x),
            None => norm.forward(y),
        }
    }
}

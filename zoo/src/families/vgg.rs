//! VGG (Simonyan and Zisserman, 2015), with its dense layers as convolutions.

use burn::module::Module;
use burn::tensor::{Device, Tensor, module::adaptive_avg_pool2d};
use smolder_layers::Activation::{Identity, Relu};
use smolder_layers::{
    BatchNorm, Conv2d, ConvConfig, Dropout, Linear, LinearConfig, global_avg_pool, max_pool,
};
use smolder_training::checkpoint;

use super::{Model, conv, norm};
use crate::{Entry, Sizes, named::Named, preprocessing::Recipe};

/// The side of the map that the first dense layer reads.
const SIDE: usize = 7;

macro_rules! row {
    ($repository:literal, $depths:expr, $normalised:literal) => {
        Entry::imagenet($repository, "head.fc", |sizes, device| {
            build($depths, $normalised, sizes, device)
        })
        .recipe(Recipe::TORCHVISION)
        .least(32)
    };
}

#[rustfmt::skip]
pub(super) const TABLE: &[Entry] = &[
    row!("timm/vgg11.tv_in1k",    [1, 1, 2, 2, 2], false),
    row!("timm/vgg13.tv_in1k",    [2, 2, 2, 2, 2], false),
    row!("timm/vgg16.tv_in1k",    [2, 2, 3, 3, 3], false),
    row!("timm/vgg19.tv_in1k",    [2, 2, 4, 4, 4], false),
    row!("timm/vgg11_bn.tv_in1k", [1, 1, 2, 2, 2], true),
    row!("timm/vgg13_bn.tv_in1k", [2, 2, 2, 2, 2], true),
    row!("timm/vgg16_bn.tv_in1k", [2, 2, 3, 3, 3], true),
    row!("timm/vgg19_bn.tv_in1k", [2, 2, 4, 4, 4], true),
];

/// A VGG. Its checkpointed blocks are its five stages.
#[derive(Module, Debug)]
pub struct Vgg {
    features: Named<Layer>,
    /// The layers in each stage.
    #[module(skip)]
    stages: [usize; 5],
    pre_logits: Dense,
    head: Head,
}

#[derive(Module, Debug)]
enum Layer {
    Conv(Conv2d),
    Norm(BatchNorm),
}

#[derive(Module, Debug)]
struct Dense {
    fc1: Conv2d,
    fc2: Conv2d,
    dropout: Dropout,
}

#[derive(Module, Debug)]
struct Head {
    fc: Linear,
}

fn build(depths: [usize; 5], normalised: bool, sizes: Sizes, device: &Device) -> Model {
    // PyTorch's keys count the activations and pools too.
    let (mut features, mut key, mut channels) = (Vec::new(), 0, sizes.channels);
    for (depth, width) in depths.into_iter().zip([64, 128, 256, 512, 512]) {
        for _ in 0..depth {
            let conv = conv(std::mem::replace(&mut channels, width), width, 3, 1).with_bias(true);
            let conv = Layer::Conv(
                conv.with_activation(if normalised { Identity } else { Relu })
                    .init(device),
            );
            for layer in [conv]
                .into_iter()
                .chain(normalised.then(|| Layer::Norm(norm(width, Relu, device))))
            {
                features.push((key.to_string(), layer));
                key += 1;
            }
            key += 1;
        }
        key += 1;
    }
    let dense = |inputs, kernel| {
        ConvConfig::new(inputs, 4096, kernel)
            .with_bias(true)
            .with_activation(Relu)
            .init(device)
    };
    Model::from(Vgg {
        features: Named(features),
        stages: depths.map(|depth| depth * (1 + usize::from(normalised))),
        pre_logits: Dense {
            fc1: dense(512, SIDE),
            fc2: dense(4096, 1),
            dropout: Dropout::new(sizes.rate(0.5)),
        },
        head: Head {
            fc: LinearConfig::new(4096, sizes.classes).init(device),
        },
    })
}

impl Vgg {
    pub(super) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let (mut x, Dense { fc1, fc2, dropout }) = (self.features(images), &self.pre_logits);
        let [_, _, height, width] = x.dims();
        if height.min(width) < SIDE {
            x = adaptive_avg_pool2d(x, [height.max(SIDE), width.max(SIDE)]);
        }
        let x = fc2.forward(dropout.forward(fc1.forward(x)));
        self.head.fc.forward(dropout.forward(global_avg_pool(x)))
    }

    pub(super) fn features(&self, images: Tensor<4>) -> Tensor<4> {
        let mut layers = self.features.modules().cloned();
        self.stages.into_iter().fold(images, |x, count| {
            let stage: Vec<_> = layers.by_ref().take(count).collect();
            checkpoint(&stage, x, |stage, x| {
                let x = stage.iter().fold(x, |x, layer| match layer {
                    Layer::Conv(conv) => conv.forward(x),
                    Layer::Norm(norm) => norm.forward(x),
                });
                max_pool(x, 2, 2, 0)
            })
        })
    }
}

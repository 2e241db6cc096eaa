//! DenseNet (Huang et al., 2017). Each layer's features exist once, so memory is linear in depth.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_layers::Activation::Relu;
use smolder_layers::{BatchNorm, Conv2d, Linear, LinearConfig, avg_pool, concat, global_avg_pool};
use smolder_training::checkpoint;

use super::{Model, conv, norm, resnet::stem};
use crate::{Entry, Sizes, named::Named};

macro_rules! row {
    ($repository:literal, $growth:literal, $depths:expr) => {
        Entry::imagenet($repository, "classifier", |sizes, device| {
            build($growth, $depths, sizes, device)
        })
        .least(32)
    };
}

#[rustfmt::skip]
pub(super) const TABLE: &[Entry] = &[
    row!("timm/densenet121.ra_in1k", 32, [6, 12, 24, 16]),
    row!("timm/densenet161.tv_in1k", 48, [6, 12, 36, 24]),
    row!("timm/densenet169.tv_in1k", 32, [6, 12, 32, 32]),
    row!("timm/densenet201.tv_in1k", 32, [6, 12, 48, 32]),
];

/// A DenseNet. Its checkpointed blocks are the stem, then each dense block.
#[derive(Module, Debug)]
pub struct DenseNet {
    features: Features,
    classifier: Linear,
}

#[derive(Module, Debug)]
struct Features {
    conv0: Conv2d,
    norm0: BatchNorm,
    denseblock1: Named<Layer>,
    transition1: Transition,
    denseblock2: Named<Layer>,
    transition2: Transition,
    denseblock3: Named<Layer>,
    transition3: Transition,
    denseblock4: Named<Layer>,
    norm5: BatchNorm,
}

#[derive(Module, Debug)]
struct Layer {
    norm1: BatchNorm,
    conv1: Conv2d,
    norm2: BatchNorm,
    conv2: Conv2d,
}

#[derive(Module, Debug)]
struct Transition {
    norm: BatchNorm,
    conv: Conv2d,
}

fn build(growth: usize, depths: [usize; 4], sizes: Sizes, device: &Device) -> Model {
    let layer = |inputs| Layer {
        norm1: norm(inputs, Relu, device),
        conv1: conv(inputs, 4 * growth, 1, 1).init(device),
        norm2: norm(4 * growth, Relu, device),
        conv2: conv(4 * growth, growth, 3, 1).init(device),
    };
    let mut channels = 4 * growth;
    let [
        (denseblock1, first),
        (denseblock2, second),
        (denseblock3, third),
        (denseblock4, last),
    ] = depths.map(|depth| {
        let inputs = channels / 2;
        channels = inputs + depth * growth;
        let layers = (0..depth).map(|index| {
            (
                format!("denselayer{}", index + 1),
                layer(inputs + index * growth),
            )
        });
        (Named(layers.collect()), channels)
    });
    let transition = |inputs| Transition {
        norm: norm(inputs, Relu, device),
        conv: conv(inputs, inputs / 2, 1, 1).init(device),
    };
    Model::from(DenseNet {
        features: Features {
            conv0: conv(sizes.channels, 2 * growth, 7, 2).init(device),
            norm0: norm(2 * growth, Relu, device),
            denseblock1,
            transition1: transition(first),
            denseblock2,
            transition2: transition(second),
            denseblock3,
            transition3: transition(third),
            denseblock4,
            norm5: norm(last, Relu, device),
        },
        classifier: LinearConfig::new(last, sizes.classes).init(device),
    })
}

impl DenseNet {
    pub(super) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.classifier
            .forward(global_avg_pool(self.features(images)))
    }

    pub(super) fn features(&self, images: Tensor<4>) -> Tensor<4> {
        let f = &self.features;
        let mut x = stem(&f.conv0, &f.norm0, images);
        for (block, Transition { norm, conv }) in [
            (&f.denseblock1, &f.transition1),
            (&f.denseblock2, &f.transition2),
            (&f.denseblock3, &f.transition3),
        ] {
            x = avg_pool(conv.forward(norm.forward(checkpoint(block, x, grow))), 2);
        }
        f.norm5.forward(checkpoint(&f.denseblock4, x, grow))
    }
}

fn grow(block: &Named<Layer>, x: Tensor<4>) -> Tensor<4> {
    let mut features = vec![x];
    for layer in block.modules() {
        let narrow = layer
            .conv1
            .forward(layer.norm1.forward(concat(features.clone(), 1)));
        features.push(layer.conv2.forward(layer.norm2.forward(narrow)));
    }
    concat(features, 1)
}

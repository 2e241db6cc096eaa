//! A small classifier of grey pictures, such as traffic signs.

use burn::module::{Initializer, Module};
use burn::tensor::{Device, Tensor};
use smolder_layers::Activation::{Identity, Relu};
use smolder_layers::{BatchNorm, Conv2d, Linear, LinearConfig, flatten, max_pool};
use smolder_training::checkpoint;

use super::{Model, conv, norm};
use crate::{Entry, Sizes, Task, preprocessing::Recipe};

pub(super) const TABLE: &[Entry] =
    &[
        Entry::new("trafficnet", Task::Classification, [43, 1, 32], build)
            .recipe(Recipe {
                crop: None,
                ..Recipe::TORCHVISION
            })
            .least(8),
    ];

/// Six convolutions and three dense layers. Its checkpointed blocks are its three stages.
#[derive(Module, Debug)]
pub struct TrafficNet {
    stages: Vec<Stage>,
    fc1: Linear,
    fc2: Linear,
    head: Linear,
}

#[derive(Module, Debug)]
struct Stage {
    conv1: Conv2d,
    conv2: Conv2d,
    norm: BatchNorm,
}

/// Returns the image size that gives `fc1` this many input features.
pub(crate) fn compute_image_size(feature_count: usize) -> usize {
    8 * (feature_count / 128).isqrt()
}

fn init_fc1([height, width]: [usize; 2], device: &Device) -> Linear {
    LinearConfig::new(128 * (height / 8) * (width / 8), 128).init(device)
}

fn build(sizes: Sizes, device: &Device) -> Model {
    let initializer = Initializer::KaimingNormal {
        gain: 2f64.sqrt(),
        fan_out_only: false,
    };
    let conv = |inputs, outputs| {
        let config = conv(inputs, outputs, 3, 1)
            .with_bias(true)
            .with_activation(Relu);
        config.with_initializer(initializer.clone()).init(device)
    };
    let stage = |(inputs, width)| Stage {
        conv1: conv(inputs, width),
        conv2: conv(width, width),
        norm: norm(width, Identity, device),
    };
    Model::from(TrafficNet {
        stages: [(sizes.channels, 32), (32, 64), (64, 128)]
            .map(stage)
            .into(),
        fc1: init_fc1([sizes.size; 2], device),
        fc2: LinearConfig::new(128, 128).init(device),
        head: LinearConfig::new(128, sizes.classes).init(device),
    })
}

impl TrafficNet {
    /// Replaces the first dense layer by a random one for images of `[height, width]`.
    pub(crate) fn with_input_shape(self, shape: [usize; 2], device: &Device) -> Self {
        let fc1 = init_fc1(shape, device);
        Self { fc1, ..self }
    }

    pub(super) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.head.forward(
            self.fc2
                .forward(self.fc1.forward(flatten(self.features(images)))),
        )
    }

    pub(super) fn features(&self, images: Tensor<4>) -> Tensor<4> {
        self.stages.iter().fold(images, |x, stage| {
            checkpoint(stage, x, |s, x| {
                max_pool(s.norm.forward(s.conv2.forward(s.conv1.forward(x))), 2, 2, 0)
            })
        })
    }
}

//! Checkpointing, memory, the optimisers and the step.

mod accumulate;
mod budget;
mod checkpoint;
mod class_weights;
mod compact;
mod controls;
mod dtypes;
mod elementwise;
mod freeze;
mod graphs;
mod host_memory;
mod interruption;
mod learner;
mod long_run;
mod memory;
mod metrics;
mod optimizers;
mod overfit;
mod panics;
mod resume;
mod saturation;
mod step;
mod stock;
mod uploads;
mod vocabulary;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_layers::Activation::Relu;
use smolder_layers::{
    BatchNorm, BatchNormConfig, Conv2d, ConvConfig, Linear, LinearConfig, Normalization,
    global_avg_pool,
};
use smolder_training::{Algorithm, Batch, ImageClassification, OptimizerConfig, checkpoint};

use crate::support::formula::{each_tensor, fill, integers};
use crate::support::values;

const WIDTH: usize = 16;

#[derive(Module, Debug)]
struct Residual {
    conv1: Conv2d,
    norm1: BatchNorm,
    conv2: Conv2d,
    norm2: BatchNorm,
}

impl Residual {
    fn new(device: &Device) -> Self {
        let norm = BatchNormConfig::new(WIDTH).with_activation(Relu);
        Self {
            conv1: ConvConfig::new(WIDTH, WIDTH, 1).init(device),
            norm1: norm.init(device),
            conv2: ConvConfig::new(WIDTH, WIDTH, 3)
                .with_padding(1)
                .init(device),
            norm2: norm.init(device),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let y = self
            .conv2
            .forward(self.norm1.forward(self.conv1.forward(x.clone())));
        self.norm2.forward_add(y, x)
    }
}

/// A small classifier of Smolder's layers.
#[derive(Module, Debug)]
struct Net {
    stem: Conv2d,
    blocks: Vec<Residual>,
    head: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        fill(Self {
            stem: ConvConfig::new(3, WIDTH, 3).with_padding(1).init(device),
            blocks: (0..4).map(|_| Residual::new(device)).collect(),
            head: LinearConfig::new(WIDTH, 4).init(device),
        })
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let run = |x, block| checkpoint(block, x, Residual::forward);
        let features = self.blocks.iter().fold(self.stem.forward(images), run);
        self.head.forward(global_avg_pool(features))
    }
}

/// Unlike the adaptive ones, it does not blow a gradient's rounding up to a whole step.
fn sgd() -> OptimizerConfig {
    OptimizerConfig::new().with_algorithm(Algorithm::Nesterov)
}

/// How far each value has moved.
fn moved(end: &[f32], start: &[f32]) -> Vec<f32> {
    end.iter()
        .zip(start)
        .map(|(end, start)| end - start)
        .collect()
}

fn task<M>(forward: fn(&M, Tensor<4>) -> Tensor<2>, size: usize) -> ImageClassification<M> {
    let normalization = Normalization {
        mean: vec![0.5; 3],
        deviation: vec![0.25; 3],
    };
    ImageClassification::new(forward, size, normalization)
}

fn batch(number: usize, samples: usize, size: usize) -> Batch {
    let pixels = integers(&format!("pixels {number}"), 256, samples * size * size * 3);
    let labels = integers(&format!("labels {number}"), 4, samples);
    ImageClassification::<()>::batch(pixels.iter().map(|&byte| byte as u8).collect(), &labels)
}

/// All weights and running statistics, one after another.
fn state(module: &impl Module) -> Vec<f32> {
    let mut all = Vec::new();
    each_tensor(module.valid(), |_, tensor| {
        all.extend(values(tensor.into_raw()));
        None
    });
    all
}

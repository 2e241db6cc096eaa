//! A file for each family. A new classifier needs its `TABLE`, `forward` and `features`, and a line
//! in the list at the end of this file.

mod convnext;
mod densenet;
mod efficientnet;
pub(crate) mod gpt;
mod resnet;
pub(crate) mod trafficnet;
pub(crate) mod unet;
pub(crate) mod unet_layout;
mod vgg;
pub(crate) mod vit;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use smolder_layers::{Activation, BatchNorm, BatchNormConfig, Conv2d, ConvConfig};

use crate::{Entry, Gpt, UNet};

/// Any model of the zoo.
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant, reason = "a program holds few models")]
pub enum Model {
    /// For [`Task::Classification`](crate::Task).
    Classifier(Classifier),
    /// For the segmentation of pictures.
    UNet2d(UNet<4>),
    /// For the segmentation of volumes.
    UNet3d(UNet<5>),
    /// For [`Task::Language`](crate::Task).
    Gpt(Gpt),
}

/// A convolution that keeps the size, or divides it by its stride.
fn conv(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> ConvConfig {
    ConvConfig::new(inputs, outputs, kernel)
        .with_stride(stride)
        .with_padding(kernel / 2)
}

fn norm(channels: usize, activation: Activation, device: &Device) -> BatchNorm {
    BatchNormConfig::new(channels)
        .with_activation(activation)
        .init(device)
}

/// A dense layer that timm stores as a 1 × 1 convolution.
fn dense(inputs: usize, outputs: usize, activation: Activation, device: &Device) -> Conv2d {
    conv(inputs, outputs, 1, 1)
        .with_bias(true)
        .with_activation(activation)
        .init(device)
}

macro_rules! classifiers {
    ($($file:ident::$family:ident),* $(,)?) => {
        pub(crate) const TABLES: &[&[Entry]] = &[$($file::TABLE,)* unet::TABLE, gpt::TABLE];

        $(use $file::$family;)*

        /// Any of the zoo's image classifiers.
        #[derive(Module, Debug)]
        #[non_exhaustive]
        #[allow(clippy::large_enum_variant, reason = "a program holds few models")]
        pub enum Classifier {
            $(#[doc = concat!("A model of the ", stringify!($family), " family.")] $family($family),)*
        }

        impl Classifier {
            /// From `[batch, channels, height, width]` to `[batch, classes]` logits.
            pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
                match self {
                    $(Self::$family(model) => model.forward(images),)*
                }
            }

            /// The last `[batch, features, height, width]` map before the head. For a ViT that is
            /// the grid of its patches' tokens.
            pub fn features(&self, images: Tensor<4>) -> Tensor<4> {
                match self {
                    $(Self::$family(model) => model.features(images),)*
                }
            }
        }

        $(impl From<$family> for Model {
            fn from(model: $family) -> Self {
                Self::Classifier(Classifier::$family(model))
            }
        })*
    };
}

classifiers! {
    resnet::ResNet,
    convnext::ConvNext,
    efficientnet::EfficientNet,
    vit::Vit,
    vgg::Vgg,
    densenet::DenseNet,
    trafficnet::TrafficNet,
}

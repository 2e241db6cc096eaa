//! Architectures and their pretrained weights, on Burn and Smolder's layers.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use smolder_zoo::Sizes;
//!
//! let (entry, device) = (smolder_zoo::find("resnet18")?, Device::flex());
//! let model = entry.classifier(Sizes { classes: 10, ..entry.sizes }, &device)?;
//! let logits = model.forward(Tensor::zeros([1, 3, 64, 64], &device));
//! assert_eq!(logits.dims(), [1, 10]);
//! # Ok::<(), smolder_zoo::Error>(())
//! ```

mod error;
mod families;
pub mod hub;
mod named;
mod preprocessing;
mod registry;
mod transformer;
mod weights;

pub use error::Error;
pub use families::gpt::{Gpt, GptCache, GptConfig};
pub use families::unet::{UNet, UNetConfig};
pub use families::unet_layout::UNetLayout;
pub use families::{Classifier, Model};
pub use preprocessing::{Interpolation, PixelRange, Preprocessing};
pub use registry::{Entry, Sizes, Task, entries, find};
pub use weights::metadata::identify_model;
pub use weights::{Head, Metadata};

//! Infers a model's sizes from the shapes of its tensors.

use burn::tensor::Device;
use smolder_layers::keys;

use super::{Shapes, channels, positions};
use crate::families::{trafficnet, vit};
use crate::{Entry, Sizes, Task};

/// Returns `defaults` with the classes and channels that `shapes` determine. For a language model
/// those are the vocabulary size and the length of the position table.
pub(super) fn infer_sizes(entry: &Entry, shapes: &Shapes, defaults: Sizes) -> Sizes {
    let get_dimension = |key: &str, axis: usize| shapes.get(key)?.get(axis).copied();
    if entry.task == Task::Language {
        return Sizes {
            classes: get_dimension("wte.weight", 0).unwrap_or(defaults.classes),
            size: get_dimension(positions::GPT_TABLE, 0).unwrap_or(defaults.size),
            ..defaults
        };
    }
    // Parameters are initialized lazily, so this allocates no weights.
    let model_shapes = keys::shapes(&(entry.build)(entry.sizes, &Device::flex()));
    let channels = channels::find_first_conv(&model_shapes).and_then(|key| get_dimension(key, 1));
    Sizes {
        classes: get_dimension(&entry.head_weight_key(), 0).unwrap_or(defaults.classes),
        channels: channels.unwrap_or(defaults.channels),
        ..defaults
    }
}

/// Returns the image size for the families whose weights depend on it.
pub(super) fn infer_image_size(shapes: &Shapes) -> Option<usize> {
    let get_columns = |key: &str| shapes.get(key)?.get(1).copied();
    (get_columns(positions::VIT_TABLE).map(vit::compute_image_size))
        .or_else(|| get_columns("fc1.weight").map(trafficnet::compute_image_size))
}

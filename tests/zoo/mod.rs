//! The zoo against timm and transformers. The scripts in `reference/` made the values.

mod checkpoints;
mod config;
mod families;
mod metadata;
mod pretrained;
mod registry;
mod weights;

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::{DType, Device, TensorData};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::Value;
use smolder_layers::{backend::Raw, keys};
use smolder_zoo::{Model, Sizes, find};

use crate::support::{formula::integers, values};

fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

/// The model without dropout, at its own sizes as `change` leaves them.
fn create(name: &str, device: &Device, change: impl FnOnce(&mut Sizes)) -> Model {
    let entry = find(name).unwrap();
    let mut sizes = Sizes {
        dropout: false,
        ..entry.sizes
    };
    change(&mut sizes);
    entry.create(sizes, device).unwrap()
}

type Tensors = BTreeMap<String, TensorData>;

fn collect_tensors(model: Model) -> Tensors {
    let tensors = keys::tensors(&model).into_iter();
    tensors
        .map(|(key, it)| (key, it.into_raw().dense(DType::F32).into_data().unwrap()))
        .collect()
}

/// Writes f32 `tensors` as another program would: with no metadata and no checksum.
fn write_foreign(file: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(key, data)| {
        let view = TensorView::new(Dtype::F32, data.shape().to_vec(), data.as_bytes());
        (key, view.unwrap())
    });
    safetensors::serialize_to_file(views, None, file).unwrap();
}

/// All of a small tensor, and 64 values from all over a large one.
fn sample(tensor: impl Into<Raw>) -> Vec<f32> {
    sample_of(values(tensor))
}

fn sample_of(all: Vec<f32>) -> Vec<f32> {
    if all.len() <= 64 {
        return all;
    }
    let places = integers("places", all.len(), 64);
    places.into_iter().map(|at| all[at as usize]).collect()
}

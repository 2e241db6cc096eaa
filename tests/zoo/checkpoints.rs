//! Checkpoints as other programs save them. `reference/checkpoints.py` wrote the `.pth` files.

use std::path::Path;

use burn::tensor::{Device, Tensor, TensorData};
use smolder_zoo::{Error, Head, Model, Sizes, find};

use super::{Tensors, collect_tensors, create, write_foreign};
use crate::support::formula::{fill, noise};
use crate::support::{alone, assert_close, values};

macro_rules! checkpoint {
    ($name:literal) => {
        include_bytes!(concat!("../reference/checkpoints/", $name, ".pth")).as_slice()
    };
}

fn create_trafficnet(channels: usize) -> Model {
    create("trafficnet", &Device::flex(), |sizes| {
        (sizes.classes, sizes.channels) = (2, channels);
    })
}

fn load(file: &Path, channels: usize) -> Result<(Model, Head), Error> {
    find("trafficnet")?.load(create_trafficnet(channels), file)
}

#[test]
fn pytorch_checkpoints_load_in_each_layout() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("checkpoint");
        for (layout, bytes) in [
            ("plain", checkpoint!("plain")),
            ("legacy", checkpoint!("legacy")),
            ("lightning", checkpoint!("lightning")),
            ("ddp", checkpoint!("ddp")),
            ("ema", checkpoint!("ema")),
        ] {
            std::fs::write(&file, bytes).unwrap();
            let sizes = find("trafficnet").unwrap().sizes_in(&file).unwrap();
            assert_eq!((sizes.classes, sizes.channels), (2, 1), "{layout}");
            let (model, head) = load(&file, 1).unwrap();
            assert_eq!(head, Head::Loaded, "{layout}");
            for (index, (key, data)) in collect_tensors(model).into_iter().enumerate() {
                let is_expected = |(position, value): (usize, f32)| match key.as_str() {
                    "head.weight" => value == position as f32,
                    _ => value == (index + 1) as f32 / 64.0,
                };
                assert!(data.iter().enumerate().all(is_expected), "{layout}: {key}");
            }
        }
    });
}

#[test]
fn empty_truncated_and_corrupt_pytorch_checkpoints_are_rejected() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (file, plain) = (directory.path().join("bad.pth"), checkpoint!("plain"));
        // 0.0, 128.0 and 1.0 in f16: the start of the head's weight.
        let offset = plain.windows(6).position(|it| it == b"\0\0\0\x58\0\x3c");
        let mut corrupt = plain.to_vec();
        corrupt[offset.unwrap()] = 1;
        for (bytes, cause) in [
            (checkpoint!("empty"), "holds no tensors"),
            (&plain[..plain.len() / 2], "damaged"),
            (&corrupt[..], "head.weight"),
        ] {
            std::fs::write(&file, bytes).unwrap();
            let message = load(&file, 1).unwrap_err().to_string();
            assert!(
                message.contains(cause) && message.contains("bad.pth"),
                "{message}"
            );
        }
    });
}

#[test]
fn wrapper_prefixes_are_removed_from_safetensors_keys() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("wrapped");
        let expected = collect_tensors(fill(create_trafficnet(1)));
        for prefix in ["module.", "_orig_mod.", "_orig_mod.module."] {
            let add_prefix = |(key, data)| (format!("{prefix}{key}"), data);
            write_foreign(
                &file,
                &expected.clone().into_iter().map(add_prefix).collect(),
            );
            let (model, head) = load(&file, 1).unwrap();
            assert!(
                head == Head::Loaded && collect_tensors(model) == expected,
                "{prefix}"
            );
        }
    });
}

#[test]
fn a_headless_file_loads_the_body_but_half_a_head_is_rejected() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("headless");
        let mut body = collect_tensors(fill(create_trafficnet(1)));
        body.remove("head.weight");
        write_foreign(&file, &body);
        let message = load(&file, 1).unwrap_err().to_string();
        assert!(message.contains("missing: head.weight"), "{message}");

        body.remove("head.bias");
        write_foreign(&file, &body);
        let (model, head) = load(&file, 1).unwrap();
        let mut loaded = collect_tensors(model);
        loaded.retain(|key, _| !key.starts_with("head."));
        assert!(head == Head::Replaced && loaded == body);
    });
}

#[test]
fn a_gpt_without_its_final_norm_is_rejected() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("gpt");
        let create_gpt = || create("gpt_nano", &Device::flex(), |_| ());
        let mut tensors: Tensors = collect_tensors(create_gpt());
        tensors.retain(|key, _| !key.starts_with("norm."));
        write_foreign(&file, &tensors);
        let error = find("gpt_nano")
            .unwrap()
            .load(create_gpt(), &file)
            .unwrap_err();
        assert!(
            error.to_string().contains("missing: norm.weight"),
            "{error}"
        );
    });
}

/// Returns the logits for a gray image that is repeated over `channels`.
fn compute_gray_logits(model: &Model, channels: usize) -> Vec<f32> {
    let gray: Vec<f32> = noise("gray", &[8 * 8]).iter().collect();
    let images = TensorData::new(gray.repeat(channels), [1, channels, 8, 8]);
    let images = Tensor::from_data(images, &Device::flex());
    match model {
        Model::Classifier(model) => values(model.forward(images)),
        Model::UNet2d(model) => values(model.forward(images)),
        _ => panic!("expected a model for images"),
    }
}

#[test]
fn input_convolutions_adapt_from_and_to_one_channel() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("weights");
        for name in ["trafficnet", "unet2d"] {
            let entry = find(name).unwrap();
            let create_with = |channels| {
                let sizes = Sizes {
                    channels,
                    size: 8,
                    ..entry.sizes
                };
                entry.create(sizes, &Device::flex()).unwrap()
            };
            for (from, to) in [(1, 3), (3, 1)] {
                let original = fill(create_with(from));
                write_foreign(&file, &collect_tensors(original.clone()));
                assert_eq!(entry.sizes_in(&file).unwrap().channels, from);
                let (adapted, _) = entry.load(create_with(to), &file).unwrap();
                assert_close(
                    &compute_gray_logits(&adapted, to),
                    &compute_gray_logits(&original, from),
                    1e-5,
                    &format!("{name} from {from} to {to} channels"),
                );
            }
            let message = entry.load(create_with(2), &file).unwrap_err().to_string();
            assert!(message.contains("misshapen"), "{message}");
        }
    });
}

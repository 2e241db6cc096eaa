use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::tensor::{DType, Device};
use burn_store::{FloatCastAdapter, ModuleSnapshot, SafetensorsStore};
use serde_json::Value;
use smolder_zoo::{Error, Head, Metadata, Model, Sizes, find};

use super::registry::{digest, references};
use super::{collect_tensors, create, parse, sample_of, write_foreign};
use crate::support::formula::{each_tensor, fill};
use crate::support::{alone, assert_close, floats, on_each_device, values};

fn saved(folder: &Path, name: &str, dtype: DType) -> (Model, PathBuf) {
    let model = fill(create(name, &Device::flex(), |sizes| sizes.classes = 7));
    let file = folder.join(name);
    let store = SafetensorsStore::from_file(&file)
        .skip_enum_variants(true)
        .overwrite(true);
    model
        .save_into(&mut store.with_to_adapter(FloatCastAdapter::to(dtype)))
        .unwrap();
    (model, file)
}

fn load(name: &str, classes: usize, file: &Path) -> Result<(Model, Head), Error> {
    let model = create(name, &Device::flex(), |sizes| sizes.classes = classes);
    find(name).unwrap().load(model, file)
}

/// The values of the tensors whose keys are `wanted`.
fn gather(model: Model, wanted: impl Fn(&str) -> bool) -> Vec<f32> {
    let mut all = Vec::new();
    each_tensor(model, |key, tensor| {
        let tensor = tensor.into_raw();
        assert_eq!(tensor.dtype(), DType::F32, "{key}");
        if wanted(key) {
            all.extend(values(tensor));
        }
        None
    });
    all
}

/// The keys and shapes in the header of a safetensors file.
fn header(file: &Path) -> impl Iterator<Item = (String, Vec<usize>)> {
    let bytes = std::fs::read(file).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let json = &rest[..u64::from_le_bytes(*length) as usize];
    let mut tensors: BTreeMap<String, Value> = serde_json::from_slice(json).unwrap();
    tensors.remove("__metadata__");
    tensors
        .into_iter()
        .map(|(key, mut it)| (key, serde_json::from_value(it["shape"].take()).unwrap()))
}

#[test]
fn an_export_has_pytorchs_keys_and_loads_again() {
    on_each_device(|target| {
        let (folder, references) = (tempfile::tempdir().unwrap(), references());
        for name in [
            "resnet18",
            "mobilenetv3_small_100",
            "vit_tiny_patch16_224",
            "densenet121",
            "unet3d",
            "gpt_nano",
        ] {
            let (entry, file) = (find(name).unwrap(), folder.path().join(name));
            let fresh = || create(name, &target.device, |_| ());
            let original = fill(fresh());
            entry.export(&original, &file).unwrap();
            assert_eq!(references[name]["keys"], digest(header(&file)), "{name}");
            let (loaded, head) = entry.load(fresh(), &file).unwrap();
            assert_eq!(head, Head::Loaded);
            let [got, want] = [loaded, original].map(|model| gather(model, |_| true));
            assert_close(&got, &want, 0.0, &format!("{name} on {}", target.name));
        }
    });
}

/// Exports the model at the size `from`, and gives the tensor `key` of one that loads it at `to`.
fn resized(name: &str, key: &str, from: usize, to: usize) -> Result<Vec<f32>, Error> {
    let (entry, folder) = (find(name).unwrap(), tempfile::tempdir().unwrap());
    let file = folder.path().join(name);
    let at = |size| create(name, &Device::flex(), |sizes| sizes.size = size);
    entry.export(&fill(at(from)), &file)?;
    Ok(gather(entry.load(at(to), &file)?.0, |found| found == key))
}

#[test]
fn a_vits_positions_are_resized_as_timm_does() {
    alone(|| {
        let references = parse(include_str!("../reference/positions.json"));
        for size in [32, 64, 144] {
            let got = resized("vit_tiny_patch16_224", "pos_embed", 80, size).unwrap();
            let want = floats(&references[size.to_string()]);
            assert_close(&sample_of(got), &want, 1e-5, &format!("at {size}"));
        }
    });
}

/// Resampling is separable, so one axis after the other gives timm's result for both.
#[test]
fn a_vits_positions_are_resized_through_a_rectangular_grid() {
    alone(|| {
        let (entry, directory) = (
            find("vit_tiny_patch16_224").unwrap(),
            tempfile::tempdir().unwrap(),
        );
        let file = directory.path().join("model.safetensors");
        let create_at = |shape: [usize; 2]| {
            let size = shape[0].max(shape[1]);
            let metadata = Metadata {
                shape: (shape[0] != shape[1]).then(|| shape.into()),
                ..Metadata::new(
                    entry,
                    Sizes {
                        size,
                        ..entry.sizes
                    },
                )
            };
            let model = entry.create_with_shape(metadata.sizes, &shape, &Device::flex());
            (model.unwrap(), metadata)
        };
        let (model, mut metadata) = create_at([80, 80]);
        let mut model = fill(model);
        for shape in [[32, 80], [32, 32]] {
            entry
                .export_with_metadata(&model, &metadata, &file)
                .unwrap();
            (model, metadata) = create_at(shape);
            model = entry.load_for(model, &file, &metadata).unwrap().0;
        }
        let expected = floats(&parse(include_str!("../reference/positions.json"))["32"]);
        let actual = sample_of(gather(model, |key| key == "pos_embed"));
        assert_close(&actual, &expected, 1e-5, "pos_embed");
    });
}

#[test]
fn a_gpt_keeps_all_position_rows_at_a_shorter_context_and_rejects_a_longer() {
    alone(|| {
        let at = |context| resized("gpt_nano", "wpe.weight", 32, context);
        assert_eq!(at(8).unwrap(), at(32).unwrap());
        let message = at(33).unwrap_err().to_string();
        assert!(message.contains("misshapen: wpe.weight"), "{message}");
    });
}

#[test]
fn only_a_head_of_another_size_is_replaced() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let body = |model| gather(model, |key| !key.starts_with("fc."));
        for (dtype, tolerance) in [(DType::F32, 0.0), (DType::F16, 1e-3)] {
            let (original, file) = saved(folder.path(), "resnet18", dtype);
            for (classes, expected) in [(7, Head::Loaded), (3, Head::Replaced)] {
                let (model, head) = load("resnet18", classes, &file).unwrap();
                assert_eq!(head, expected);
                assert_close(&body(model), &body(original.clone()), tolerance, "the body");
            }
        }
    });
}

#[test]
fn a_file_that_does_not_fit_is_named_with_the_cause() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let [small, large] =
            ["resnet18", "resnet34"].map(|name| saved(folder.path(), name, DType::F16).1);
        let cut = folder.path().join("cut");
        std::fs::write(&cut, &std::fs::read(&small).unwrap()[..100_000]).unwrap();
        let empty = folder.path().join("empty");
        std::fs::write(&empty, "").unwrap();
        for (model, file, cause) in [
            ("resnet34", &small, "missing: layer1.2."),
            ("resnet18", &large, "extra: layer1.2."),
            ("resnet50", &large, "misshapen: layer1.0.conv1.weight"),
            ("resnet18", &cut, "damaged"),
            ("resnet18", &empty, "damaged"),
            ("resnet18", &folder.path().to_owned(), "not a file"),
        ] {
            let message = load(model, 7, file).unwrap_err().to_string();
            assert!(
                message.contains(cause) && message.contains(file.to_str().unwrap()),
                "{message}"
            );
        }
    });
}

#[test]
fn sizes_come_from_the_header_alone_under_either_naming() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        for (name, size) in [("trafficnet", None), ("gpt_nano", Some(24))] {
            let (entry, file) = (find(name).unwrap(), folder.path().join(name));
            let want = Sizes {
                classes: 7,
                size: size.unwrap_or(entry.sizes.size),
                ..entry.sizes
            };
            entry
                .export(&entry.create(want, &Device::flex()).unwrap(), &file)
                .unwrap();
            let bytes = std::fs::read(&file).unwrap();
            let end = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
            std::fs::write(&file, &bytes[..end]).unwrap();
            assert_eq!(entry.sizes_in(&file).unwrap(), want);
            for damaged in [&bytes[..end / 2], &bytes[..5], &[0xff; 64]] {
                std::fs::write(&file, damaged).unwrap();
                let message = entry.sizes_in(&file).unwrap_err().to_string();
                assert!(message.contains("damaged"), "{message}");
            }
        }
    });
}

#[test]
fn values_that_are_no_weights_are_named() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let file = saved(folder.path(), "resnet18", DType::F32).1;
        let whole = std::fs::read(&file).unwrap();
        let replaced = |from: &[u8], to: &[u8]| {
            let at = whole
                .windows(from.len())
                .position(|window| window == from)
                .unwrap();
            [&whole[..at], to, &whole[at + from.len()..]].concat()
        };
        let ending = |value: f32| [&whole[..whole.len() - 4], &value.to_le_bytes()].concat();
        for (bytes, cause) in [
            (ending(f32::NAN), "not finite"),
            (ending(f32::INFINITY), "not finite"),
            (replaced(b"\"F32\"", b"\"I32\""), "no type for weights"),
        ] {
            std::fs::write(&file, bytes).unwrap();
            let message = load("resnet18", 7, &file).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }

        let mut tensors = collect_tensors(create("resnet18", &Device::flex(), |it| it.classes = 7));
        tensors.insert("fc.bias".into(), [0f32; 3].into());
        write_foreign(&file, &tensors);
        let message = load("resnet18", 7, &file).unwrap_err().to_string();
        assert!(message.contains("misshapen: fc.bias"), "{message}");
    });
}

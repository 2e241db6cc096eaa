//! `--weights` with files that other programs wrote.

use std::fs;
use std::path::Path;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::json;

use super::metadata::{read_rows, read_settings, train_classifier};
use super::{assert_refused, json, photos};

const TRAIN: &str = "train --device cpu --data photos --batch-size 4 --steps 1 --lr 0";
const PREDICT: &str = "predict photos/dark/0.ppm --device cpu";

/// Writes the tensors of `weights` to `file` after `edit`, with no metadata and no checksum.
pub fn write_foreign<'a>(
    weights: &'a [u8],
    file: &Path,
    edit: impl FnOnce(&mut Vec<(String, TensorView<'a>)>),
) {
    let mut tensors = SafeTensors::deserialize(weights).unwrap().tensors();
    edit(&mut tensors);
    safetensors::serialize_to_file(tensors, None, file).unwrap();
}

#[test]
fn a_headless_gray_ddp_checkpoint_trains_but_does_not_predict() {
    let flags = "--model mobilenetv3_small_100 --image-size 16";
    let directory = train_classifier(flags);
    let directory = directory.path();
    let weights = fs::read(directory.join("run/model.safetensors")).unwrap();
    let gray_stem = [0.25f32.to_le_bytes(); 16 * 9];
    write_foreign(&weights, &directory.join("backbone"), |tensors| {
        tensors.retain(|(key, _)| !key.starts_with("classifier."));
        for (key, view) in tensors {
            if key == "conv_stem.weight" {
                let data = gray_stem.as_flattened();
                *view = TensorView::new(Dtype::F32, vec![16, 1, 3, 3], data).unwrap();
            }
            key.insert_str(0, "module.");
        }
    });
    json(
        directory,
        &format!("{TRAIN} {flags} --weights backbone --out tuned"),
    );
    let stem = read_rows(
        &directory.join("tuned/model.safetensors"),
        "conv_stem.weight",
    );
    assert_eq!(stem.concat(), gray_stem.as_flattened());
    json(directory, "predict tuned photos/dark/0.ppm --device cpu");

    let predict = format!("{PREDICT} --weights backbone");
    assert_refused(directory, &predict, "pass --model");
    assert_refused(
        directory,
        &format!("{predict} --model mobilenetv3_small_100"),
        "has no head",
    );
}

#[test]
fn a_pytorch_checkpoint_is_fine_tuned() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    photos(directory);
    let checkpoint = include_bytes!("../../../tests/reference/checkpoints/ddp.pth");
    fs::write(directory.join("ddp.pth"), checkpoint).unwrap();
    json(
        directory,
        &format!("{TRAIN} --model trafficnet --weights ddp.pth --out run"),
    );
    let head = read_rows(&directory.join("run/model.safetensors"), "head.weight");
    let expected = (0..256u16).flat_map(|value| f32::from(value).to_le_bytes());
    assert!(head.concat().into_iter().eq(expected));
}

#[test]
fn a_config_beside_the_weights_gives_their_model_preprocessing_and_classes() {
    let directory = train_classifier("--model trafficnet --image-size 8");
    let directory = directory.path();
    let weights = fs::read(directory.join("run/model.safetensors")).unwrap();
    fs::create_dir(directory.join("timm")).unwrap();
    write_foreign(&weights, &directory.join("timm/model.safetensors"), |_| ());
    let mut config = json!({
        "architecture": "trafficnet",
        "label_names": ["dark", "light"],
        "pretrained_cfg": {
            "input_size": [1, 8, 8], "interpolation": "bilinear", "crop_mode": "squash",
            "crop_pct": 1.0, "mean": [0.5], "std": [0.5],
        },
    });
    fs::write(directory.join("timm/config.json"), config.to_string()).unwrap();
    assert_eq!(
        json(
            directory,
            &format!("{PREDICT} --weights timm/model.safetensors")
        ),
        json(directory, "predict run photos/dark/0.ppm --device cpu")
    );

    config["pretrained_cfg"]["mean"] = json!([0.25]);
    fs::write(directory.join("timm/config.json"), config.to_string()).unwrap();
    json(directory, &format!("{TRAIN} --weights timm --out tuned"));
    let settings = read_settings(&directory.join("tuned"));
    assert_eq!(
        settings["preprocessing"]["normalization"]["mean"],
        json!([0.25])
    );
}

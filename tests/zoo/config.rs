//! The `config.json` of timm or transformers beside a weights file.

use std::fs;
use std::path::PathBuf;

use burn::tensor::TensorData;
use serde_json::{Value, json};
use smolder_layers::Normalization;
use smolder_zoo::{Interpolation, Metadata, Preprocessing, find, identify_model};
use tempfile::TempDir;

use super::write_foreign;

/// Writes tensors of these `shapes`, which is all that metadata depends on, beside JSON `files`.
fn write_repository(shapes: &[(&str, &[usize])], files: &[(&str, Value)]) -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("model.safetensors");
    let tensors = shapes.iter().map(|&(key, shape)| {
        let zeros = vec![0f32; shape.iter().product()];
        (key.to_owned(), TensorData::new(zeros, shape.to_vec()))
    });
    write_foreign(&file, &tensors.collect());
    for (name, json) in files {
        fs::write(file.with_file_name(name), json.to_string()).unwrap();
    }
    (directory, file)
}

fn read_resnet(channels: usize, config: Value) -> Result<Metadata, String> {
    let shapes: [(_, &[usize]); 2] = [
        ("conv1.weight", &[64, channels, 7, 7]),
        ("fc.weight", &[2, 512]),
    ];
    let (_directory, file) = write_repository(&shapes, &[("config.json", config)]);
    let metadata = find("resnet18").unwrap().read_metadata(&file);
    metadata.map_err(|error| error.to_string())
}

fn read_vit(config: Value, processor: Value) -> Result<Metadata, String> {
    let shapes: [(_, &[usize]); 2] = [
        ("vit.embeddings.cls_token", &[1, 1, 192]),
        ("classifier.weight", &[11, 192]),
    ];
    let files = [
        ("config.json", config),
        ("preprocessor_config.json", processor),
    ];
    let (_directory, file) = write_repository(&shapes, &files);
    let metadata = identify_model(&file).and_then(|entry| entry.read_metadata(&file));
    metadata.map_err(|error| error.to_string())
}

fn build_preprocessing(
    size: usize,
    crop: Option<f32>,
    interpolation: Interpolation,
    [mean, deviation]: [&[f32]; 2],
) -> Option<Preprocessing> {
    Some(Preprocessing {
        size,
        crop,
        interpolation,
        normalization: Normalization {
            mean: mean.into(),
            deviation: deviation.into(),
        },
        auto_contrast: false,
        keep_elongated: false,
        composite_alpha: true,
        pixel_range: smolder_zoo::PixelRange::PerImage,
    })
}

#[test]
fn a_timm_config_gives_size_preprocessing_and_class_names() {
    let fields = json!({
        "input_size": [3, 160, 160], "test_input_size": [3, 288, 288], "interpolation": "bilinear",
        "crop_pct": 0.9, "mean": [0.25, 0.5, 0.75], "std": [1, 2, 3],
    });
    let current = json!({
        "architecture": "resnet18", "label_names": ["cat", "dog"], "pretrained_cfg": fields,
    });
    let mut legacy = fields.clone();
    legacy["architecture"] = "resnet18".into();
    legacy["labels"] = json!({ "1": "dog", "0": "cat" });
    let statistics: [&[f32]; 2] = [&[0.25, 0.5, 0.75], &[1.0, 2.0, 3.0]];
    for config in [current.clone(), legacy] {
        let metadata = read_resnet(3, config).unwrap();
        assert_eq!(metadata.classes, ["cat", "dog"]);
        assert_eq!(metadata.sizes.size, 160);
        let expected = build_preprocessing(160, Some(0.9), Interpolation::Bilinear, statistics);
        assert_eq!(metadata.preprocessing, expected);
    }

    let mut gray = current;
    gray["pretrained_cfg"]["crop_mode"] = "squash".into();
    gray["pretrained_cfg"]["crop_pct"] = 1.0.into();
    gray["model_args"] = json!({ "img_size": 96 });
    let expected = build_preprocessing(96, None, Interpolation::Bilinear, [&[0.5], &[2.0]]);
    assert_eq!(read_resnet(1, gray).unwrap().preprocessing, expected);
}

#[test]
fn a_config_that_cannot_be_followed_is_rejected_and_an_unrelated_one_ignored() {
    for (key, value, cause) in [
        (
            "architecture",
            json!("resnet34"),
            "of resnet34, not of resnet18",
        ),
        (
            "label_names",
            json!(["a", "b", "c"]),
            "3 names for 2 classes",
        ),
        (
            "pretrained_cfg",
            json!({ "input_size": [3, 64, 96] }),
            "`input_size` is 64x96",
        ),
        (
            "pretrained_cfg",
            json!({ "crop_mode": "border" }),
            "`crop_mode` border",
        ),
        (
            "pretrained_cfg",
            json!({ "interpolation": "lanczos" }),
            "lanczos",
        ),
        (
            "pretrained_cfg",
            json!({ "std": [1, 0, 1] }),
            "deviation of zero",
        ),
    ] {
        let mut config = json!({ "architecture": "resnet18" });
        config[key] = value;
        let message = read_resnet(3, config).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    let metadata = read_resnet(3, json!({ "editor": "vim" })).unwrap();
    assert_eq!((metadata.preprocessing, metadata.sizes.size), (None, 224));
}

#[test]
fn a_transformers_config_gives_model_preprocessing_and_class_names() {
    let name_classes = |prefix: &str| -> Value {
        (0..11)
            .map(|index| (index.to_string(), format!("{prefix}{index}")))
            .collect()
    };
    let mut config = json!({
        "model_type": "vit", "hidden_size": 192, "num_attention_heads": 3, "image_size": 64,
        "id2label": name_classes("class "),
    });
    let metadata = read_vit(config.clone(), json!({ "size": 64 })).unwrap();
    assert_eq!(metadata.model, "vit_tiny_patch16_224");
    assert_eq!(
        [&metadata.classes[2], &metadata.classes[10]],
        ["class 2", "class 10"]
    );
    let expected = build_preprocessing(64, None, Interpolation::Bilinear, [&[0.5; 3]; 2]);
    assert_eq!(metadata.preprocessing, expected);

    config["id2label"] = name_classes("LABEL_");
    let processor = json!({
        "size": { "shortest_edge": 80 }, "resample": 3, "do_normalize": false,
        "do_center_crop": true, "crop_size": { "height": 64, "width": 64 },
    });
    let metadata = read_vit(config.clone(), processor).unwrap();
    let expected = build_preprocessing(
        64,
        Some(0.8),
        Interpolation::Bicubic,
        [&[0.0; 3], &[1.0; 3]],
    );
    assert_eq!(
        (metadata.preprocessing, metadata.classes.len()),
        (expected, 0)
    );

    // These tensors would load, and give wrong logits.
    config["num_attention_heads"] = 6.into();
    let message = read_vit(config, json!({})).unwrap_err();
    assert!(message.contains("6 heads"), "{message}");
}

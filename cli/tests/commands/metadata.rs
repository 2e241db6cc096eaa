//! A weights file alone gives the results of its run, and a fine-tuned run inherits its meaning.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tasks::squares;
use super::{assert_refused, json, photos};

const TRAIN: &str = "train --device cpu --batch-size 4 --steps 1";

/// Returns the rows of an f32 tensor in a safetensors file, as bytes.
pub fn read_rows(file: &Path, key: &str) -> Vec<Vec<u8>> {
    let bytes = fs::read(file).unwrap();
    let tensor = SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensor(key)
        .unwrap();
    let row_length = tensor.data().len() / tensor.shape()[0];
    tensor.data().chunks(row_length).map(Vec::from).collect()
}

pub fn read_settings(run_directory: &Path) -> Value {
    serde_json::from_slice(&fs::read(run_directory.join("run.json")).unwrap()).unwrap()
}

/// Returns a temporary directory with `photos`, and a `run` that has taken one step on them.
pub fn train_classifier(flags: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    photos(directory.path());
    json(
        directory.path(),
        &format!("{TRAIN} {flags} --data photos --out run"),
    );
    directory
}

/// Returns `export.safetensors` and copies of both weights files of `run`, all outside the run.
fn detach_weights(directory: &Path) -> [&'static str; 3] {
    json(directory, "export run --out export.safetensors");
    for name in ["model.safetensors", "best.safetensors"] {
        fs::copy(directory.join("run").join(name), directory.join(name)).unwrap();
    }
    [
        "export.safetensors",
        "model.safetensors",
        "best.safetensors",
    ]
}

#[test]
fn classifier_weights_keep_their_size_preprocessing_and_classes() {
    // Neither the size nor the missing crop is the model's default.
    let directory =
        train_classifier("--model mobilenetv3_small_100 --image-size 40 --augment none");
    let directory = directory.path();
    let images = "photos/light/0.ppm photos/dark/3.ppm --device cpu";
    let expected = json(directory, &format!("predict run {images}"));
    for weights in detach_weights(directory).into_iter().chain(["run"]) {
        let actual = json(directory, &format!("predict --weights {weights} {images}"));
        assert_eq!(actual, expected, "{weights}");
    }
    let predict = format!("predict --model resnet18 --weights export.safetensors {images}");
    assert_refused(
        directory,
        &predict,
        "of mobilenetv3_small_100, not of resnet18",
    );

    let assert_inherited = || {
        let [parent, child] = ["run", "tuned"].map(|run| read_settings(&directory.join(run)));
        for key in ["model", "sizes", "preprocessing"] {
            assert_eq!(child[key], parent[key]);
        }
    };
    json(
        directory,
        &format!("{TRAIN} --weights export.safetensors --data photos --out tuned"),
    );
    assert_inherited();
    fs::remove_file(directory.join("export.safetensors")).unwrap();
    json(directory, "train --resume tuned --device cpu --steps 2");
    assert_inherited();
}

#[test]
fn fine_tuning_a_run_matches_head_rows_by_class_name() {
    let directory = train_classifier("--model trafficnet --image-size 8");
    let directory = directory.path();
    // `light` moves from row 1 to row 0.
    fs::rename(
        directory.join("photos/dark"),
        directory.join("photos/night"),
    )
    .unwrap();
    json(
        directory,
        &format!("{TRAIN} --weights run --seed 1 --lr 0 --data photos --out tuned"),
    );
    assert_eq!(
        read_settings(&directory.join("tuned"))["classes"],
        json!(["light", "night"])
    );
    for key in ["head.weight", "head.bias"] {
        let [parent, child] = ["run", "tuned"]
            .map(|run| read_rows(&directory.join(run).join("model.safetensors"), key));
        assert!(
            child[0] == parent[1] && !parent.contains(&child[1]),
            "{key}"
        );
    }
}

#[test]
fn every_reader_verifies_the_checksum() {
    let directory = train_classifier("--model trafficnet --image-size 8");
    let directory = directory.path();
    json(directory, "export run --out export.safetensors");
    for file in ["run/model.safetensors", "export.safetensors"] {
        let mut bytes = fs::read(directory.join(file)).unwrap();
        let offset = bytes.len() - 4;
        bytes[offset] ^= 1;
        fs::write(directory.join(file), bytes).unwrap();
        for command in [
            &format!("{TRAIN} --data photos --out tuned"),
            "predict photos/dark/0.ppm --device cpu",
            "export --out copy.safetensors",
        ] {
            let line = format!("{command} --model trafficnet --weights {file}");
            assert_refused(directory, &line, "checksum");
        }
    }
}

#[test]
fn unet_weights_keep_their_channels_patch_size_and_labels() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    squares(&directory.join("data"));
    json(
        directory,
        &format!("{TRAIN} --model unet2d --patch-size 16 --data data --out run"),
    );
    let predict = |model: &str, output: &str| {
        json(
            directory,
            &format!("predict {model} data/images/9.pgm --device cpu --out {output}"),
        );
        let mask = image::open(directory.join(output).join("9.png")).unwrap();
        mask.into_luma8().into_raw()
    };
    let expected = predict("run", "expected");
    assert!(expected.iter().any(|label| [7, 200].contains(label)));
    for weights in detach_weights(directory) {
        let actual = predict(&format!("--weights {weights}"), &format!("{weights}.masks"));
        assert!(actual == expected, "{weights}");
    }

    // The labels become 0, 200 and 201, so label 200 moves from row 2 to row 1.
    for file in fs::read_dir(directory.join("data/masks")).unwrap() {
        let file = file.unwrap().path();
        let bytes = fs::read(&file).unwrap().into_iter();
        let relabeled: Vec<_> = bytes
            .map(|byte| if byte == 7 { 201 } else { byte })
            .collect();
        fs::write(file, relabeled).unwrap();
    }
    let flags = "--weights export.safetensors --seed 1 --lr 0 --data data --out tuned";
    json(directory, &format!("{TRAIN} {flags}"));
    assert_eq!(read_settings(&directory.join("tuned"))["sizes"]["size"], 16);
    let [parent, child] = ["run", "tuned"].map(|run| {
        read_rows(
            &directory.join(run).join("model.safetensors"),
            "head.weight",
        )
    });
    assert!(child[0] == parent[0] && child[1] == parent[2] && !parent.contains(&child[2]));
}

#[test]
fn gpt_weights_keep_their_tokenizer_and_all_position_rows() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let text: String = (0..400)
        .map(|number| format!("{} ", number * number))
        .collect();
    fs::write(directory.join("text.txt"), text).unwrap();
    let train = format!("{TRAIN} --data text.txt --weight-decay 0");
    json(
        directory,
        &format!("{train} --model gpt_nano --context 32 --out run"),
    );
    let generate = |model: &str| {
        json(
            directory,
            &format!("generate {model} --device cpu --prompt 16 --tokens 40"),
        )
    };
    let expected = generate("run");
    for weights in detach_weights(directory) {
        assert_eq!(
            generate(&format!("--weights {weights}")),
            expected,
            "{weights}"
        );
    }

    json(
        directory,
        &format!("{train} --weights export.safetensors --context 8 --out short"),
    );
    fs::remove_file(directory.join("export.safetensors")).unwrap();
    json(directory, "train --resume short --device cpu --steps 2");
    json(directory, "export short --out short.safetensors");
    let original = read_rows(&directory.join("model.safetensors"), "wpe.weight");
    for (file, key) in [
        ("short/model.safetensors", "wpe.weight"),
        ("short.safetensors", "transformer.wpe.weight"),
    ] {
        let rows = read_rows(&directory.join(file), key);
        assert!(
            rows.len() == 32 && rows[8..] == original[8..] && rows[0] != original[0],
            "{file}"
        );
    }
    json(
        directory,
        &format!("{train} --weights short --context 32 --out long"),
    );
    json(
        directory,
        &format!("{train} --weights short --out inherited"),
    );
    assert_eq!(
        read_settings(&directory.join("inherited"))["sizes"]["size"],
        8
    );
}

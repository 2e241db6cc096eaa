//! Input shapes, mirroring and bit depth of a classifier's images.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{assert_refused, json, number, smolder};

const TRAIN: &str = "train --data data --device cpu --batch-size 8";
const RESNET: &str = "--model resnet18 --image-size 16";

/// Writes 16 training and 8 validation PGM files, alternating between two classes, with
/// `level(index, x)` in column `x`. If `is_16_bit`, their maximum value is 65535.
fn write_images(
    directory: &Path,
    [height, width]: [usize; 2],
    is_16_bit: bool,
    level: impl Fn(usize, usize) -> u16,
) {
    for index in 0..24 {
        let max = if is_16_bit { 65535 } else { 255 };
        let mut bytes = format!("P5 {width} {height} {max}\n").into_bytes();
        for offset in 0..height * width {
            let noise = (offset * offset * (2 * index + 1) + index) % 29;
            let value = level(index, offset % width) + noise as u16;
            bytes.extend(&value.to_be_bytes()[usize::from(!is_16_bit)..]);
        }
        let split = if index < 16 { "train" } else { "val" };
        let class_directory = directory.join(format!("data/{split}/{}", index % 2));
        fs::create_dir_all(&class_directory).unwrap();
        fs::write(class_directory.join(format!("{index}.pgm")), bytes).unwrap();
    }
}

/// One class is bright on the left, and the other on the right.
fn write_mirrored_classes(directory: &Path) {
    let level = |index: usize, x: usize| 13 * [x, 15 - x][index % 2] as u16;
    write_images(directory, [16, 16], false, level);
}

fn read_settings(run_directory: &Path) -> Value {
    serde_json::from_slice(&fs::read(run_directory.join("run.json")).unwrap()).unwrap()
}

#[test]
fn only_flip_and_strong_mirror_images() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    write_mirrored_classes(directory);
    let train = |run: &str, flags: &str| {
        let line = format!("{TRAIN} --model trafficnet --image-size 8 --out {run} {flags}");
        number(&json(directory, &line)["val_loss"])
    };
    assert!(train("basic", "--steps 40") < 0.1);
    assert!(train("flip", "--steps 40 --flip") > 0.3);
    train("strong", "--steps 1 --augment strong");
    assert_eq!(read_settings(&directory.join("strong"))["flip"], true);
}

#[test]
fn a_resumed_run_without_a_stored_flip_mirrors_its_random_crops() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    write_mirrored_classes(directory);
    let train = format!("{TRAIN} {RESNET} --schedule constant --flip");
    let expected = json(directory, &format!("{train} --steps 4 --out whole"));
    json(directory, &format!("{train} --steps 2 --out run"));
    let mut settings = read_settings(&directory.join("run"));
    settings["flags"]
        .as_object_mut()
        .unwrap()
        .remove("flip")
        .unwrap();
    settings.as_object_mut().unwrap().remove("flip").unwrap();
    fs::write(directory.join("run/run.json"), settings.to_string()).unwrap();
    json(directory, "train --resume run --device cpu --steps 3");
    let actual = json(directory, "train --resume run --device cpu --steps 4");
    assert_eq!(actual["val_loss"], expected["val_loss"]);
}

#[test]
fn evaluation_sees_the_ends_of_wide_images() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    write_images(directory, [8, 64], false, |_, _| 0);
    json(directory, &format!("{TRAIN} {RESNET} --steps 1 --out run"));
    let predict = || json(directory, "predict run data/val/0/16.pgm --device cpu")[0]["top"].take();
    let without_defect = predict();
    write_images(directory, [8, 64], false, |_, x| 200 * u16::from(x < 4));
    assert_ne!(predict(), without_defect);
}

#[test]
fn the_default_shape_follows_elongated_images_and_is_stored() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    write_images(directory, [8, 32], false, |index, _| {
        99 * (index % 2) as u16
    });
    let outcome = smolder(
        directory,
        &format!("{TRAIN} --model trafficnet --steps 1 --out run"),
    );
    assert!(
        outcome.err.contains("preprocessing: image size 16x64"),
        "{}",
        outcome.err
    );
    let resumed = json(directory, "train --resume run --device cpu --steps 2");
    let scored = json(directory, "eval run --data data --device cpu");
    assert_eq!(scored["loss"], resumed["val_loss"]);

    json(directory, "export run --out model.safetensors");
    let predict = |source| {
        json(
            directory,
            &format!("predict {source} data/val/0 --device cpu"),
        )
    };
    assert_eq!(predict("--weights model.safetensors"), predict("run"));
    json(
        directory,
        &format!("{TRAIN} --weights model.safetensors --steps 1 --out tuned"),
    );
    assert_eq!(
        read_settings(&directory.join("tuned"))["shape"],
        json!([16, 64])
    );
}

#[test]
fn size_flags_take_a_side_for_each_axis() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let plan = "plan --device cpu --memory 4GiB --batch-size 2 --model";
    let plan_weights =
        |flags: &str| number(&json(directory, &format!("{plan} {flags}"))["breakdown"]["weights"]);
    assert_eq!(
        plan_weights("trafficnet --image-size 32x128"),
        plan_weights("trafficnet --image-size 64")
    );
    for (flags, cause) in [
        ("resnet18 --image-size 8x8x8", "HxW"),
        ("unet3d --patch-size 16x32", "DxHxW"),
        ("vgg11 --image-size 16x64", "needs 32 or more"),
        ("resnet18 --image-size 32x", "--image-size"),
    ] {
        assert_refused(directory, &format!("{plan} {flags}"), cause);
    }
}

#[test]
fn the_range_of_16_bit_images_is_stored_and_applied() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    // The classes differ only in brightness, and would both be level 0 of 255.
    write_images(directory, [8, 8], true, |index, _| 70 * (index % 2) as u16);
    let train = format!("{TRAIN} --model trafficnet --image-size 8");
    let trained = json(directory, &format!("{train} --steps 30 --out run"));
    assert_eq!(trained["val_accuracy"], 1.0);
    let scored = json(directory, "eval run --data data --device cpu");
    assert_eq!(scored["loss"], trained["val_loss"]);

    write_images(directory, [8, 8], true, |index, x| {
        if index < 8 { 0 } else { 9000 * x as u16 }
    });
    let train = format!("{train} --steps 1 --out mixed");
    assert_refused(directory, &train, "--pixel-range per-image");
    json(directory, &format!("{train} --pixel-range per-image"));
}

//! The scores of `train`, `eval` and `report` leave out what a run trained on.

use std::fs;
use std::path::Path;

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde_json::{Value, json};

use super::{assert_refused, json, number, smolder, tasks::squares};

const TRAIN: &str = "train --model trafficnet --device cpu --data noise --image-size 8 --augment none --batch-size 8";

fn write_noise_image(file: &Path, rng: &mut ChaCha8Rng) {
    let pixels = (0..8 * 8 * 3).map(|_| rng.random::<u8>());
    let bytes: Vec<u8> = b"P6 8 8 255\n".iter().copied().chain(pixels).collect();
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, bytes).unwrap();
}

/// Writes 20 images of random pixels into each of two classes, which a model can only memorize.
fn write_noise_images(directory: &Path, seed: u64) {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    for (class, index) in ["a", "b"].iter().flat_map(|c| (0..20).map(move |i| (c, i))) {
        write_noise_image(
            &directory.join(format!("noise/{class}/{index}.ppm")),
            &mut rng,
        );
    }
}

/// Returns the names of the samples with `role` in the split of `run`.
fn list_samples(run: &Path, role: &str) -> Vec<String> {
    let split: Value = serde_json::from_slice(&fs::read(run.join("split.json")).unwrap()).unwrap();
    let samples = split["samples"].as_array().unwrap().iter();
    (samples.filter(|sample| sample["role"] == role))
        .map(|sample| sample["name"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn added_damaged_or_replaced_images_never_bring_training_images_into_a_score() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    write_noise_images(directory, 0);
    let trained = json(directory, &format!("{TRAIN} --epochs 3 --out run"));
    let evaluate = "eval run --device cpu --data noise";

    let added = directory.join("noise/a/added.ppm");
    write_noise_image(&added, &mut ChaCha8Rng::seed_from_u64(1));
    let scored = json(directory, evaluate);
    let expected = json!({ "validation": 8, "new": 1, "excluded": 32, "unit": "images" });
    assert_eq!(
        (&scored["samples"], &scored["split"]),
        (&9.into(), &expected)
    );
    assert_eq!(
        json(directory, "report run --device cpu")["evaluation"]["samples"],
        9
    );
    fs::remove_file(added).unwrap();

    for name in &list_samples(&directory.join("run"), "train")[..2] {
        fs::write(directory.join("noise").join(name), "").unwrap();
    }
    let resume = "train --resume run --device cpu --skip-bad";
    assert_eq!(json(directory, resume)["val_loss"], trained["val_loss"]);

    write_noise_images(directory, 2);
    let expected = json!({ "validation": 0, "new": 40, "excluded": 0, "unit": "images" });
    assert_eq!(json(directory, evaluate)["split"], expected);
    fs::write(directory.join("noise/a/0.ppm"), "").unwrap();
    assert_refused(directory, resume, "same names but other contents");
}

#[test]
fn fine_tuning_validates_on_nothing_that_the_initial_weights_trained_on() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    write_noise_images(directory, 0);
    json(directory, &format!("{TRAIN} --steps 1 --out parent"));
    let expected = list_samples(&directory.join("parent"), "validation");
    json(directory, "export parent --out exported.safetensors");
    for (weights, run) in [
        ("parent", "first"),
        ("first/best.safetensors", "second"),
        ("exported.safetensors", "third"),
    ] {
        json(
            directory,
            &format!("{TRAIN} --steps 1 --seed 5 --weights {weights} --out {run}"),
        );
        assert_eq!(list_samples(&directory.join(run), "validation"), expected);
    }
}

#[test]
fn an_appended_line_is_scored_with_the_validation_text_only() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let text = &include_str!("splits.rs")[..1000];
    fs::write(directory.join("book.txt"), text).unwrap();
    let train = "train --model gpt_nano --device cpu --data book.txt --context 8 --steps 1";
    json(directory, &format!("{train} --batch-size 2 --out run"));
    fs::write(directory.join("book.txt"), format!("{text}a line\n")).unwrap();
    let scored = json(directory, "eval run --device cpu --data book.txt");
    let expected = json!({ "validation": 100, "new": 7, "excluded": 900, "unit": "characters" });
    assert_eq!(
        (number(&scored["samples"]), &scored["split"]),
        (106.0, &expected)
    );
    assert_refused(
        directory,
        "train --resume run --device cpu",
        "other contents",
    );
}

#[test]
fn a_case_in_both_splits_is_reported_by_train_and_not_scored() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    for split in ["train", "val"] {
        squares(&directory.join("data").join(split));
    }
    let train = "train --model unet2d --device cpu --data data --patch-size 16 --steps 1 --out run";
    assert_refused(directory, train, "all 10 candidates are training data");
    for part in ["images", "masks"] {
        fs::remove_file(directory.join(format!("data/train/{part}/9.pgm"))).unwrap();
    }
    let outcome = smolder(directory, train);
    assert!(
        outcome.success && outcome.err.contains("9 validation case(s) left out"),
        "{}",
        outcome.err
    );
    assert_eq!(
        json(directory, "eval run --device cpu --data data")["samples"],
        1
    );
}

#[test]
fn an_image_that_failed_to_decode_may_be_replaced_before_a_resume() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    write_noise_images(directory, 0);
    // The two ends are intact, so only decoding finds the damage.
    let file = directory.join("noise/a/damaged.png");
    image::RgbImage::new(8, 8).save(&file).unwrap();
    let mut bytes = fs::read(&file).unwrap();
    bytes[44..50].fill(0xff);
    fs::write(&file, bytes).unwrap();
    assert_refused(
        directory,
        &format!("{TRAIN} --epochs 2 --out run"),
        "--resume run",
    );
    write_noise_image(&file, &mut ChaCha8Rng::seed_from_u64(1));
    assert_eq!(
        json(directory, "train --resume run --device cpu")["steps"],
        10
    );
}

#[test]
fn a_tokenizer_with_other_tokens_than_the_initial_weights_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    fs::write(directory.join("book.txt"), "abc".repeat(20)).unwrap();
    fs::write(directory.join("other.txt"), "bcd".repeat(20)).unwrap();
    fs::write(directory.join("other.json"), r#"{"characters": "bcd"}"#).unwrap();
    let train = "train --model gpt_nano --device cpu --context 8 --batch-size 2 --steps 1";
    json(directory, &format!("{train} --data book.txt --out run"));
    let tune = format!("{train} --data other.txt --weights run --tokenizer other.json --out tuned");
    assert_refused(directory, &tune, "its token 0 is \"b\"");
}

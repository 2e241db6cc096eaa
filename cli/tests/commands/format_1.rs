//! Runs and weights of format 1 open, score and resume as in the release that wrote them.
//! `tests/reference/format_1.py` writes the archive, with that release's binary.

use std::fs;
use std::path::Path;

use flate2::read::GzDecoder;
use serde_json::Value;
use tempfile::TempDir;

use super::{assert_refused, json, number};

const ARCHIVE: &[u8] = include_bytes!("../../../tests/reference/format_1.tar.gz");

/// Extracts the archive without the runs other than `runs`, and returns the release's results.
fn extract_fixtures(runs: &[&str]) -> (TempDir, Value) {
    let directory = tempfile::tempdir().unwrap();
    let mut archive = tar::Archive::new(GzDecoder::new(ARCHIVE));
    for entry in archive.entries().unwrap() {
        let mut entry = entry.unwrap();
        let path = entry.path().unwrap().into_owned();
        let inside_runs = path.strip_prefix("./runs");
        if inside_runs.map_or(true, |path| runs.iter().any(|run| path.starts_with(run))) {
            entry.unpack_in(&directory).unwrap();
        }
    }
    let expected = fs::read(directory.path().join("expected.json")).unwrap();
    (directory, serde_json::from_slice(&expected).unwrap())
}

/// The order of a sum, and so its last bits, depends on the processor.
#[track_caller]
fn assert_same_value(actual: &Value, expected: &Value) {
    let error = (number(actual) - number(expected)).abs();
    assert!(
        error <= 2e-5 * number(expected).abs(),
        "expected {expected}, got {actual}"
    );
}

fn check_run(name: &str) {
    let (directory, expected) = extract_fixtures(&[name]);
    let (directory, expected) = (directory.path(), &expected["runs"][name]);
    let data = expected["data"].as_str().unwrap();
    let arguments = format!("runs/{name} --device cpu --data {data}");
    let check_score = |flags: &str, key: &str| {
        let scored = json(directory, &format!("eval {arguments}{flags}"));
        assert_eq!(scored["samples"], expected["samples"]);
        assert_same_value(&scored["loss"], &expected[key]);
    };
    check_score("", "loss");
    check_score(" --best", "best_loss");
    let resumed = json(directory, &format!("train --resume {arguments} --steps 6"));
    assert_same_value(&resumed["val_loss"], &expected["resumed_loss"]);
    // The resume has stored the split.
    assert!(directory.join(format!("runs/{name}/split.json")).exists());
    check_score("", "resumed_loss");
    let again = json(directory, &format!("train --resume {arguments}"));
    assert_eq!(again["val_loss"], resumed["val_loss"]);
}

#[test]
fn classifier_runs_score_and_resume_to_the_same_values() {
    check_run("classifier");
    check_run("compact");
}

#[test]
fn segmentation_runs_score_and_resume_to_the_same_values() {
    check_run("unet2d");
    check_run("unet3d");
}

#[test]
fn language_runs_score_and_resume_to_the_same_values() {
    check_run("characters");
    check_run("bpe");
}

#[test]
fn runs_and_exports_predict_the_same_and_have_a_report() {
    let (directory, expected) = extract_fixtures(&["classifier", "compact"]);
    let directory = directory.path();
    for (source, expected) in expected["predictions"].as_object().unwrap() {
        let actual = &json(
            directory,
            &format!("predict --device cpu {source} photos/dark/0.ppm"),
        )[0]["top"];
        assert_eq!(actual[0]["label"], expected[0]["label"]);
        assert_same_value(&actual[0]["probability"], &expected[0]["probability"]);
    }
    // A weights file of format 1 takes its classes and preprocessing from the run.json beside it.
    let predict = |source| {
        json(
            directory,
            &format!("predict --device cpu {source} photos/dark/0.ppm"),
        )
    };
    assert_eq!(
        predict("--weights runs/classifier/model.safetensors"),
        predict("runs/classifier")
    );
    let report = json(
        directory,
        "report runs/classifier --device cpu --data photos",
    );
    assert_eq!(
        report["evaluation"]["samples"],
        expected["runs"]["classifier"]["samples"]
    );

    // At a learning rate of 0, only the loaded weights decide the loss.
    let train = "train --model trafficnet --device cpu --data photos --image-size 8 --steps 1 --lr 0 --freeze";
    let tuned = json(
        directory,
        &format!("{train} --weights classifier.safetensors --out tuned"),
    );
    assert_same_value(&tuned["val_loss"], &expected["runs"]["classifier"]["loss"]);
}

fn append(file: &Path, text: &str) {
    fs::write(file, fs::read_to_string(file).unwrap() + text).unwrap();
}

#[test]
fn changed_data_is_scored_without_training_samples_or_refused() {
    let (directory, expected) =
        extract_fixtures(&["classifier", "compact", "characters", "unet3d"]);
    let (directory, expected) = (directory.path(), &expected["runs"]);
    append(&directory.join("book.txt"), "a new tree\n");
    let scored = json(
        directory,
        "eval runs/characters --device cpu --data book.txt",
    );
    assert_eq!(
        number(&scored["samples"]),
        number(&expected["characters"]["samples"]) + 11.0
    );
    assert_refused(
        directory,
        "train --resume runs/characters --device cpu --data book.txt",
        "has changed",
    );

    fs::remove_file(directory.join("split_photos/train/dark/0.ppm")).unwrap();
    let scored = json(
        directory,
        "eval runs/compact --device cpu --data split_photos",
    );
    assert_same_value(&scored["loss"], &expected["compact"]["loss"]);

    let evaluate = "eval runs/classifier --device cpu --data photos";
    let [added, removed] =
        ["added", "9"].map(|name| directory.join(format!("photos/dark/{name}.ppm")));
    fs::copy(directory.join("split_photos/val/dark/0.ppm"), &added).unwrap();
    assert_eq!(json(directory, evaluate)["samples"], 4 + 1);
    fs::rename(&removed, &added).unwrap();
    assert_refused(directory, evaluate, "has changed");
    let tune = "train --weights runs/classifier --device cpu --data photos --out tuned";
    assert_refused(directory, tune, "cannot be kept out of validation");
    fs::rename(added, removed).unwrap();

    for (run, data, file) in [
        ("classifier", "photos", "dark/3.ppm"),
        ("unet3d", "volumes", "imagesTr/case1.nii.gz"),
    ] {
        fs::write(directory.join(data).join(file), "").unwrap();
        let resume = format!("train --resume runs/{run} --device cpu --data {data} --skip-bad");
        assert_same_value(
            &json(directory, &resume)["val_loss"],
            &expected[run]["loss"],
        );
    }
}

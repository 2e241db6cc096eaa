//! The data flags of `train`, `check`, `eval` and `report`.

use std::fs;

use super::{SMALL, assert_refused, json, photos, smolder};

#[test]
fn data_flags_are_stored_and_apply_from_any_directory() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    photos(directory);
    // The validation table repeats one training row.
    for (name, numbers) in [("first.csv", 0..3), ("second.csv", 2..5)] {
        let rows =
            numbers.map(|n| format!("photos/dark/{n}.ppm,x,None\nphotos/light/{n}.ppm,y,1.5\n"));
        let table = format!("file,site,grade\n{}", rows.collect::<String>());
        fs::write(directory.join(name), table).unwrap();
    }
    let flags = "--val-data second.csv --label-column grade";
    let train = format!(
        "train --model trafficnet --device cpu --image-size 8 --steps 1 --out run --data first.csv {flags}"
    );
    assert_refused(directory, &train, "--task regression");
    let checked = json(
        directory,
        &format!("check first.csv {flags} --task classification"),
    );
    assert_eq!([&checked["train"], &checked["val"]], [6, 4]);
    let outcome = smolder(directory, &format!("{train} --task classification"));
    for expected in [
        "classes: `1.5`, `None`",
        "labels in `grade`",
        "validation on second.csv",
    ] {
        assert!(
            outcome.success && outcome.err.contains(expected),
            "{}",
            outcome.err
        );
    }

    let elsewhere = &directory.join("photos");
    let resumed = json(elsewhere, "train --resume ../run --device cpu --steps 2");
    let scored = json(elsewhere, "eval ../run --device cpu --data ../first.csv");
    assert_eq!(
        (&scored["samples"], &scored["loss"]),
        (&4.into(), &resumed["val_loss"])
    );
    assert_eq!(
        json(elsewhere, "report ../run --device cpu")["evaluation"]["samples"],
        4
    );
    let evaluate_trained = "eval run --device cpu --data second.csv --val-data first.csv";
    assert_refused(
        directory,
        evaluate_trained,
        "all 6 candidates are training data",
    );
}

#[test]
fn flags_of_another_task_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    photos(directory);
    for (flags, expected) in [
        (
            "--task multi-label",
            "--task multi-label is not implemented",
        ),
        (
            "--task segmentation",
            "--task segmentation does not apply to resnet18",
        ),
        ("--mask-threshold 128", "--mask-threshold does not apply"),
        ("--val-data absent", "absent"),
    ] {
        assert_refused(directory, &format!("{SMALL} --out run {flags}"), expected);
    }
    assert_refused(
        directory,
        "check photos --task regression",
        "not implemented",
    );
}

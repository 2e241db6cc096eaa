//! Each task from files to a run, and from the run to scores and predictions.

use std::fs;
use std::path::Path;

use smolder_datasets::read_image;

use super::{assert_refused, json, metrics, number, photos, smolder};

#[test]
fn eval_scores_the_validation_images_of_its_own_data_and_all_of_other_data() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    let trained = json(
        folder,
        "train --model trafficnet --device cpu --data photos --augment strong --batch-size 4 --out run",
    );
    fs::rename(folder.join("photos"), folder.join("moved")).unwrap();
    let own = json(folder, "eval run --device cpu --data moved");
    assert_eq!(
        (&own["samples"], &own["loss"], &own["accuracy"]),
        (&2.into(), &trained["val_loss"], &trained["val_accuracy"])
    );

    // A missing class shifts no label.
    fs::remove_dir_all(folder.join("moved/dark")).unwrap();
    for number in 0..5 {
        let file = folder.join(format!("moved/light/{number}.ppm"));
        let mut bytes = fs::read(&file).unwrap();
        bytes[11..].reverse();
        fs::write(file, bytes).unwrap();
    }
    let other = json(folder, "eval run --device cpu --data moved --batch-size 2");
    let counts = [0, 1].map(|class| number(&other["per_class"][class]["samples"]));
    assert_eq!((counts, &other["top5"]), ([0.0, 5.0], &1.0.into()));
    let files = (0..5).map(|number| format!(" moved/light/{number}.ppm"));
    let guesses = json(
        folder,
        &format!("predict run --device cpu{}", files.collect::<String>()),
    );
    let right = guesses
        .as_array()
        .unwrap()
        .iter()
        .filter(|guess| guess["top"][0]["label"] == "light");
    assert_eq!(right.count() as f64 / 5.0, number(&other["accuracy"]));

    for stray in ["notes.txt", ".hidden.ppm", "scan.nii"] {
        fs::write(folder.join("moved/light").join(stray), "no picture").unwrap();
    }
    assert_eq!(
        json(folder, "predict run --device cpu moved/light"),
        guesses
    );
    fs::create_dir(folder.join("empty")).unwrap();
    assert_refused(folder, "predict run --device cpu empty", "no picture");

    fs::rename(folder.join("moved/light"), folder.join("moved/grey")).unwrap();
    assert_refused(folder, "eval run --device cpu --data moved", "grey");
}

#[test]
fn a_bad_file_is_found_by_check_stops_a_run_and_is_listed_when_skipped() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    let sound = json(folder, "check photos");
    assert_eq!(
        (
            &sound["classes"][1],
            number(&sound["train"]) + number(&sound["val"])
        ),
        (&"light".into(), 10.0)
    );
    fs::write(folder.join("photos/dark/cut.ppm"), "P6 9 8 255\nabc").unwrap();
    let checked = smolder(folder, "check photos --json");
    assert!(
        !checked.success && checked.out.contains("cut.ppm"),
        "{}",
        checked.out
    );

    let train = "train --model trafficnet --device cpu --data photos --steps 2 --out run";
    assert_refused(folder, train, "cut.ppm");
    let skipped = &json(folder, &format!("{train} --skip-bad"))["skipped"];
    assert!(skipped[0].as_str().unwrap().ends_with("cut.ppm") && skipped[1].is_null());
    assert_refused(
        folder,
        "train --model unet2d --device cpu --data photos --out other",
        "looks like classification data",
    );
}

/// Pictures of several sizes, whose bright and dark squares have the labels 7 and 200.
pub fn squares(folder: &Path) {
    for number in 0..10 {
        let (width, height) = (14 + 2 * number, 26 - number);
        let kinds = (0..width * height).map(|at| (at % width / 5 + at / width / 4 + number) % 3);
        for (part, values) in [("images", [120, 250, 10]), ("masks", [0, 7, 200])] {
            let header = format!("P5 {width} {height} 255\n").into_bytes();
            let bytes = header
                .into_iter()
                .chain(kinds.clone().map(|kind| values[kind]));
            fs::create_dir_all(folder.join(part)).unwrap();
            fs::write(
                folder.join(format!("{part}/{number}.pgm")),
                bytes.collect::<Vec<u8>>(),
            )
            .unwrap();
        }
    }
}

#[test]
fn a_unet_learns_masks_and_predicts_them_with_their_own_labels_and_size() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    squares(&folder.join("data"));
    assert_eq!(
        json(folder, "check data")["classes"],
        serde_json::json!(["0", "7", "200"])
    );
    let train = "train --device cpu --data data --patch-size 16 --batch-size 4 --augment none --epochs 10 --out run";
    assert_refused(folder, &format!("{train} --model unet3d"), "unet2d");
    let dice = &json(folder, &format!("{train} --model unet2d"))["val_dice"];
    assert!(
        number(dice) > 0.95 && metrics(&folder.join("run")).last().unwrap()["val_dice"] == *dice,
        "{dice}"
    );
    let scored = json(folder, "eval run --device cpu --data data");
    assert_eq!(
        (
            &scored["dice"],
            &scored["samples"],
            &scored["per_class"][2]["label"]
        ),
        (dice, &2.into(), &200.into())
    );

    let predict = "predict run --device cpu data/images/9.pgm";
    assert_refused(folder, predict, "--out");
    json(folder, &format!("{predict} --out masks"));
    let [got, want] =
        ["masks/9.png", "data/masks/9.pgm"].map(|file| read_image(&folder.join(file)).unwrap());
    let same = got
        .pixels()
        .zip(want.pixels())
        .filter(|(got, want)| got == want)
        .count();
    assert!(
        got.dimensions() == (32, 17) && same > 32 * 17 * 95 / 100,
        "{same}"
    );
    assert_refused(folder, &format!("{predict} --out masks"), "exists");

    let count = fs::read_dir(folder.join("data/images")).unwrap().count();
    for out in ["data/images/first", "second"] {
        let masks = json(
            folder,
            &format!("predict run --device cpu data/images --out {out}"),
        );
        assert_eq!(masks.as_array().unwrap().len(), count);
    }
}

#[test]
fn a_gpt_learns_a_text_and_goes_on_with_it_past_its_context() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let line = "zwölf·Boxkämpfer·jagten.\n";
    fs::write(folder.join("plain.txt"), line.repeat(150)).unwrap();
    fs::write(
        folder.join("windows.txt"),
        format!("\u{feff}{}", line.repeat(150).replace('\n', "\r\n")),
    )
    .unwrap();
    let train =
        "train --model gpt_nano --device cpu --context 12 --batch-size 8 --no-dropout --steps 120";
    let [plain, windows] = ["plain", "windows"]
        .map(|name| json(folder, &format!("{train} --data {name}.txt --out {name}")));
    assert!(
        number(&plain["val_loss"]) < 0.5 && plain["val_loss"] == windows["val_loss"],
        "{plain} {windows}"
    );
    let scored = json(folder, "eval plain --device cpu --data windows.txt");
    assert_eq!(
        (&scored["loss"], &scored["samples"]),
        (&plain["val_loss"], &374.into())
    );

    let generate = |flags: &str| {
        json(
            folder,
            &format!("generate plain --device cpu --prompt zwö --tokens 47 {flags}"),
        )["text"]
            .clone()
    };
    assert_eq!(generate("--temperature 0"), line.repeat(2));
    assert_eq!(generate("--temperature 9 --top-k 1"), line.repeat(2));
    let wild = generate("--temperature 9");
    assert!(wild == generate("--temperature 9") && wild != generate("--temperature 9 --seed 1"));
    assert_refused(folder, "generate plain --device cpu --prompt Q", "'Q'");
    let from_weights = "generate --device cpu --model gpt_nano --weights plain/model.safetensors --prompt zwö --tokens 47 --temperature 0";
    assert_eq!(json(folder, from_weights)["text"], line.repeat(2));
    assert_refused(folder, "predict plain plain.txt", "generate");

    // Loaded weights bring their tokenizer, though this text has fewer characters.
    fs::write(folder.join("part.txt"), "jagen.\n".repeat(50)).unwrap();
    let tune = "train --model gpt_nano --device cpu --context 12 --steps 1 --data part.txt --out tuned --weights plain/model.safetensors";
    json(folder, tune);
    json(
        folder,
        "generate tuned --device cpu --prompt zwö --tokens 1",
    );
}

#[test]
fn accumulated_batches_train_as_one_large_batch() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("text.txt"), &include_str!("tasks.rs")[..500]).unwrap();
    let losses = [("12", "whole"), ("4 --accumulate 3", "parts")].map(|(batch, run)| {
        json(folder, &format!("train --model gpt_nano --device cpu --context 16 --no-dropout --optimizer nesterov --epochs 2 --data text.txt --batch-size {batch} --out {run}"));
        metrics(&folder.join(run)).iter().filter_map(|line| line["loss"].as_f64()).collect::<Vec<_>>()
    });
    let same = losses[0]
        .iter()
        .zip(&losses[1])
        .filter(|(whole, parts)| (*whole - *parts).abs() < 1e-5);
    assert!(losses[0].len() == 6 && same.count() == 6, "{losses:?}");
}

//! How a run reads its masks and channels is stored, and used by the other commands.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use image::{GrayImage, Luma, Rgb, RgbImage};
use serde_json::json;

use super::{assert_refused, json};

const TRAIN: &str = "train --model unet2d --device cpu --data data --batch-size 2 --out run";

/// Writes five cases of two channel files, with masks in vertical stripes of `colors`.
fn create_data(directory: &Path, colors: [[u8; 3]; 4]) {
    let [images, masks] = ["data/images", "data/truth"].map(|name| directory.join(name));
    fs::create_dir_all(&images).unwrap();
    fs::create_dir_all(&masks).unwrap();
    for case in 0..5 {
        for channel in 0..2 {
            let get_level = |x, y| Luma([(x / 4 * 50 + (y * 7 + case + channel) % 13) as u8]);
            let file = images.join(format!("c{case}_000{channel}.png"));
            GrayImage::from_fn(16, 16, get_level).save(file).unwrap();
        }
        let mask = RgbImage::from_fn(16, 16, |x, _| Rgb(colors[x as usize / 4]));
        mask.save(masks.join(format!("c{case}.png"))).unwrap();
    }
}

/// Predicts all cases with `source`, and returns the colors in the mask of the first.
fn predict_colors(directory: &Path, source: &str) -> BTreeSet<[u8; 3]> {
    json(
        directory,
        &format!("predict {source} data/images --device cpu --out masks{source}"),
    );
    let masks = directory.join(format!("masks{source}"));
    assert_eq!(fs::read_dir(&masks).unwrap().count(), 5);
    let mask = image::open(masks.join("c0.png")).unwrap().into_rgb8();
    mask.pixels().map(|pixel| pixel.0).collect()
}

#[test]
fn colors_channel_files_and_the_ignore_label_are_stored() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let [black, red, void] = [[0, 0, 0], [200, 0, 0], [224, 224, 192]];
    create_data(directory, [black, void, red, red]);
    fs::rename(directory.join("data/truth"), directory.join("data/masks")).unwrap();
    json(
        directory,
        &format!("{TRAIN} --steps 12 --lr 0.003 --ignore-label #e0e0c0"),
    );
    let scores = json(directory, "eval run --device cpu --data data");
    assert_eq!(scores["per_class"].as_array().unwrap().len(), 2, "{scores}");
    json(directory, "export run --out weights.safetensors");
    for source in ["run", "--weights=weights.safetensors"] {
        assert_eq!(predict_colors(directory, source), [black, red].into());
    }
}

#[test]
fn a_resumed_run_keeps_its_threshold_and_mask_directory() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    create_data(directory, [0, 40, 200, 255].map(|level| [level; 3]));
    assert_refused(directory, &format!("{TRAIN} --steps 1"), "--masks");
    let flags = "--masks data/truth --mask-threshold 128";
    assert_eq!(
        json(directory, &format!("check data {flags}"))["classes"],
        json!(["0", "255"])
    );
    json(directory, &format!("{TRAIN} {flags} --steps 1"));
    json(directory, "train --resume run --steps 2");
    let scores = json(
        directory,
        "eval run --device cpu --data data --masks data/truth",
    );
    assert_eq!(scores["per_class"][1]["label"], 255, "{scores}");
}

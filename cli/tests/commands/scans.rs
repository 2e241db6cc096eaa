//! A U-Net's preprocessing and architecture, from `train` to the commands that use its run.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::{assert_refused, json, number, smolder};

const TRAIN: &str = "train --device cpu --data fit --out run";

/// Writes case `name` of the data set in `directory` as f32 NIfTI-1 files. `dims` and `spacing` are
/// along x, y and z, and `sample` gives the value and the label at a position in millimeters from
/// the center.
fn write_case(
    directory: &Path,
    name: usize,
    dims: [usize; 3],
    spacing: [f32; 3],
    sample: impl Fn([f32; 3]) -> [f32; 2],
) {
    let mut header = vec![0; 352];
    let mut put = |at: usize, field: &[u8]| header[at..][..field.len()].copy_from_slice(field);
    let [width, height, depth] = dims;
    put(0, &348i32.to_le_bytes());
    put(
        40,
        [3, width, height, depth]
            .map(|n| (n as i16).to_le_bytes())
            .as_flattened(),
    );
    put(70, [16i16, 32].map(i16::to_le_bytes).as_flattened());
    put(80, spacing.map(f32::to_le_bytes).as_flattened());
    put(108, &352f32.to_le_bytes());
    put(344, b"n+1");
    for (part, subdirectory) in ["images", "masks"].into_iter().enumerate() {
        let values = (0..width * height * depth).flat_map(|offset| {
            let index = [
                offset % width,
                offset / width % height,
                offset / width / height,
            ];
            let position =
                [0, 1, 2].map(|i| (index[i] as f32 + 0.5 - dims[i] as f32 / 2.0) * spacing[i]);
            sample(position)[part].to_le_bytes()
        });
        let bytes: Vec<_> = header.iter().copied().chain(values).collect();
        fs::create_dir_all(directory.join(subdirectory)).unwrap();
        fs::write(directory.join(format!("{subdirectory}/{name}.nii")), bytes).unwrap();
    }
}

/// Samples a textured body of radius 5 with an organ of radius 3, which differs with `name`.
fn sample_body(name: usize, [outside, body, organ]: [f32; 3], [x, y, z]: [f32; 3]) -> [f32; 2] {
    let texture = 15.0 * (7.0 * x + 3.0 * y + 5.0 * z + name as f32).sin();
    match x.hypot(y).hypot(z) {
        ..3.0 => [organ + texture, 1.0],
        ..5.0 => [body + texture, 0.0],
        _ => [outside, 0.0],
    }
}

fn train(directory: &Path, flags: &str) -> String {
    let outcome = smolder(directory, &format!("{TRAIN} {flags}"));
    assert!(outcome.success, "{}", outcome.err);
    outcome.err
}

fn evaluate(directory: &Path, data: &str) -> [f64; 2] {
    let scores = json(directory, &format!("eval run --device cpu --data {data}"));
    [&scores["loss"], &scores["dice"]].map(number)
}

fn read_settings(run: &Path) -> Value {
    serde_json::from_slice(&fs::read(run.join("run.json")).unwrap()).unwrap()
}

#[test]
fn cropping_the_background_changes_no_score() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let write = |data: &str, name, side| {
        let sample = |position| sample_body(name, [0.0, 100.0, 200.0], position);
        write_case(&directory.join(data), name, [side; 3], [1.0; 3], sample);
    };
    (0..3).for_each(|name| write("fit", name, 24));
    write("whole", 3, 24);
    write("cropped", 3, 12);
    let log = train(directory, "--model unet3d --steps 8");
    assert!(
        log.contains("foreground") && log.contains("--patch-size 10 "),
        "{log}"
    );
    assert_eq!(evaluate(directory, "whole"), evaluate(directory, "cropped"));
}

#[test]
fn ct_padding_changes_no_score_or_mask() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let write = |data: &str, name, padding| {
        write_case(
            &directory.join(data),
            name,
            [14, 14, 8],
            [1.0; 3],
            |[x, y, z]| {
                let outside = if x.hypot(y) > 5.5 { padding } else { -1000.0 };
                sample_body(name, [outside, 40.0, 240.0], [x, y, z])
            },
        );
    };
    (0..3).for_each(|name| write("fit", name, -1000.0));
    write("air", 3, -1000.0);
    write("padded", 3, -3024.0);
    let log = train(directory, "--model unet3d --steps 20 --lr 0.003");
    assert!(log.contains("CT clipped to [225, 255]"), "{log}");
    let expected = evaluate(directory, "air");
    assert!(expected[1] > 0.7, "{expected:?}");
    assert_eq!(evaluate(directory, "padded"), expected);

    json(directory, "export run --out exported.safetensors");
    let predict = |model: &str, data: &str| {
        json(
            directory,
            &format!("predict {model} {data}/images/3.nii --device cpu --out {data}/out"),
        );
        fs::read(directory.join(data).join("out/3.nii")).unwrap()
    };
    assert!(predict("run", "air") == predict("--weights exported.safetensors", "padded"));

    // The other data, patch size and batch size would give another window and architecture.
    (4..6).for_each(|name| write("more", name, -1000.0));
    let flags = "--patch-size 6 --batch-size 4 --steps 1 --device cpu --data more --out tuned";
    json(
        directory,
        &format!("train --weights exported.safetensors {flags}"),
    );
    let [parent, child] = ["run", "tuned"].map(|run| read_settings(&directory.join(run)));
    for key in ["scan_preprocessing", "unet"] {
        assert!(
            parent[key].is_object() && parent[key] == child[key],
            "{key}"
        );
    }
}

#[test]
fn another_voxel_spacing_scores_about_the_same() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    // Two disks that differ only in their size.
    let write = |data: &str, name: usize, spacing: f32| {
        let side = (32.0 / spacing) as usize;
        let (sin, cos) = (name as f32 * 2.4).sin_cos();
        write_case(
            &directory.join(data),
            name,
            [side, side, 1],
            [spacing, spacing, 5.0],
            |[x, y, _]| {
                let is_inside =
                    |offset: f32, radius| (x - offset * cos).hypot(y - offset * sin) < radius;
                let label = f32::from(is_inside(-10.0, 3.5)) + 2.0 * f32::from(is_inside(6.0, 7.0));
                [100.0 + 100.0 * label.min(1.0) + 5.0 * (x * y).sin(), label]
            },
        );
    };
    (0..10).for_each(|name| write("fit", name, 1.0));
    write("fine", 10, 0.5);
    write("coarse", 10, 2.0);
    train(
        directory,
        "--model unet2d --patch-size 24 --batch-size 4 --steps 60 --lr 0.003",
    );
    for data in ["fine", "coarse"] {
        let [_, dice] = evaluate(directory, data);
        assert!(dice > 0.85, "{data}: {dice}");
    }
    json(
        directory,
        "predict run coarse/images/10.nii --device cpu --out masks",
    );
    let mask = fs::read(directory.join("masks/10.nii")).unwrap();
    assert_eq!(mask[42..46], [16, 0, 16, 0]);
    json(directory, "report run --device cpu --data coarse");
}

#[test]
fn thick_slices_get_their_own_strides_and_plan_agrees() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    for name in 0..3 {
        write_case(
            &directory.join("fit"),
            name,
            [30, 32, 8],
            [0.25, 0.25, 0.8],
            |position| sample_body(name, [50.0 + position[0], 100.0, 200.0], position),
        );
    }
    let line = format!("{TRAIN} --model unet3d --steps 1");
    let refusal = smolder(directory, &format!("{line} --memory 1MiB")).err;
    let flags = "--patch-size 8x32x32 --spacing 0.8x0.25x0.25";
    let network = format!("4 levels with strides 1x2x2 2x2x2 1x2x2, instance norm ({flags})");
    assert!(refusal.contains(&network), "{refusal}");

    let plan = |flags: &str| {
        json(
            directory,
            &format!("plan --model unet3d --device cpu {flags}"),
        )
    };
    let min_mib = number(&plan(flags)["min_mib"]).ceil();
    assert!(
        refusal.contains(&format!("--memory {min_mib}MiB")),
        "{min_mib}: {refusal}"
    );
    // Such a small patch gets two levels in place of the default four.
    let [planned, default] = ["--patch-size 8 --spacing 1x1x1", "--patch-size 8"]
        .map(|flags| number(&plan(flags)["min_mib"]));
    assert!(planned < default / 2.0, "{planned} {default}");
    assert_refused(directory, "plan --model unet3d --spacing 1x1", "--spacing");

    let line = format!("{line} --memory {}MiB", min_mib - 1.0);
    let refusal = smolder(directory, &line).err;
    let remedy = refusal
        .lines()
        .find(|line| line.starts_with("  --patch-size"));
    json(
        directory,
        &format!("{line} {}", remedy.expect(&refusal).trim()),
    );
    json(directory, "train --resume run --steps 2");
}

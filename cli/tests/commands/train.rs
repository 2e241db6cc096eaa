//! What `train` makes of its flags, good and bad.

use std::fs;

use serde_json::Value;

use super::{Outcome, SMALL, assert_refused, command, json, metrics, photos, smolder};

#[test]
fn the_readmes_command_learns() {
    let readme = include_str!("../../../README.md");
    let line = readme
        .lines()
        .find_map(|line| line.strip_prefix("cargo run --release -- "))
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let result = json(folder.path(), &format!("{line} --device cpu"));
    assert!(result["val_accuracy"].as_f64().unwrap() > 0.9, "{result}");
}

#[test]
fn a_run_logs_each_step_repeats_bit_for_bit_and_its_weights_load() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    json(
        folder,
        &format!("{SMALL} --steps 4 --recompute all --out a"),
    );
    let lines = metrics(&folder.join("a"));
    let outline = lines.iter().map(|line| {
        let keys = if line["loss"].is_number() {
            ["loss", "lr", "step"]
        } else {
            ["val_loss", "val_accuracy", "peak_mib"]
        };
        assert!(keys.iter().all(|key| line[key].is_number()), "{line}");
        format!("{} {}/{}", keys[0], line["step"], line["epoch"])
    });
    let expected = [
        "loss 1/1",
        "loss 2/1",
        "loss 3/1",
        "val_loss 3/1",
        "loss 4/2",
        "val_loss 4/2",
    ];
    assert_eq!(outline.collect::<Vec<_>>(), expected);
    let settings: Value =
        serde_json::from_slice(&fs::read(folder.join("a/run.json")).unwrap()).unwrap();
    assert_eq!(
        (&settings["format"], &settings["classes"][1]),
        (&2.into(), &"light".into())
    );

    let last = &json(
        folder,
        &format!("{SMALL} --steps 4 --recompute none --out b"),
    )["val_loss"];
    assert_eq!(last, &lines[5]["val_loss"]);
    let other = &json(folder, &format!("{SMALL} --steps 4 --seed 1 --out c"))["val_loss"];
    assert_ne!(other, last);

    // With loaded weights, and no random crop, the first loss no longer depends on the start.
    let first_loss = |flags: &str, run: &str| {
        json(
            folder,
            &format!("{SMALL} --steps 1 --augment none {flags}--out {run}"),
        );
        metrics(&folder.join(run))[0]["loss"].clone()
    };
    let from_a = first_loss("--weights a/model.safetensors ", "d");
    assert_eq!(from_a, first_loss("--weights b/model.safetensors ", "e"));
    assert_ne!(from_a, first_loss("", "f"));
}

#[test]
fn class_weights_change_the_loss_and_must_fit_the_data() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    // One batch holds all pictures, so it has both classes.
    let whole = SMALL.replace("--batch-size 3", "--batch-size 8 --steps 1");
    let flags = ["", " --class-weights balanced", " --class-weights 1,9"];
    let [plain, even, uneven] = [0, 1, 2].map(|run| {
        json(folder, &format!("{whole} --out {run}{}", flags[run]));
        let lines = metrics(&folder.join(run.to_string()));
        lines[0]["loss"].as_f64().unwrap()
    });
    assert!((plain - even).abs() < 1e-5, "{plain} {even}");
    assert!((plain - uneven).abs() > 1e-3, "{plain} {uneven}");
    let line = format!("{SMALL} --out other --class-weights 1,2,3");
    assert_refused(folder, &line, "the data has 2 classes");
}

#[test]
fn freezing_trains_from_a_stage_on_and_names_the_stages_when_it_is_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    json(folder, &format!("{SMALL} --steps 1 --out a"));
    let tuned = format!("{SMALL} --steps 2 --weights a/model.safetensors");
    let peaks = ["--freeze --out b", "--freeze layer4 --out c", "--out d"].map(|flags| {
        json(folder, &format!("{tuned} {flags}"))["peak_mib"]
            .as_f64()
            .unwrap()
    });
    json(
        folder,
        &format!("{tuned} --freeze --out e").replace("--batch-size 3", "--batch-size 1"),
    );
    assert!(peaks.is_sorted_by(|less, more| less < more), "{peaks:?}");
    assert_refused(
        folder,
        &format!("{tuned} --freeze layer5 --out run"),
        "layer4, fc",
    );
}

#[test]
fn loaded_layers_without_batch_norm_start_at_a_lower_rate() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    for (model, tuned) in [("vit_tiny_patch16_224", 1e-4), ("trafficnet", 1e-3)] {
        let weights = format!("--weights {model}0/model.safetensors ");
        let starts = [
            ("", 1e-3),
            (&weights, tuned),
            (&format!("{weights}--freeze "), 1e-3),
        ];
        for (number, (flags, want)) in starts.into_iter().enumerate() {
            let run = format!("{model}{number}");
            let line = SMALL.replace("resnet18", model);
            json(
                folder,
                &format!("{line} --steps 1 --schedule constant {flags}--out {run}"),
            );
            let rate = metrics(&folder.join(&run))[0]["lr"].as_f64().unwrap();
            assert!((rate / want - 1.0).abs() < 1e-9, "{rate} for {run}");
        }
    }
}

#[test]
fn bad_input_is_named_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    fs::write(folder.join("notes.txt"), "keep").unwrap();
    let refused = |line: &str, named: &str| {
        assert_refused(folder, line, named);
        assert!(!folder.join("run").exists(), "{line}");
    };
    for (flags, named) in [
        ("--model resnet5 --data photos", "resnet50"),
        ("--model resnet18 --data nowhere", "nowhere"),
        ("--model resnet18 --data photos --device cuda:7", "--device"),
        ("--model resnet18 --data photos --device tpu", "--device"),
        (
            "--model resnet18 --data photos --device cpu --precision bf16",
            "--precision",
        ),
        (
            "--model resnet18 --data photos --batch-size 0",
            "--batch-size",
        ),
        (
            "--model resnet18 --data photos --batch-size 60000 --image-size 8000",
            "--image-size",
        ),
        ("--model resnet18 --data photos --epochs 0", "--epochs"),
        ("--model resnet18 --data photos --lr -1", "--lr"),
        ("--model resnet18 --data photos --lr nan", "--lr"),
        (
            "--model resnet18 --data photos --label-smoothing 1",
            "--label-smoothing",
        ),
        ("--model gpt2 --data photos", "language model"),
        ("--model resnet18 --data builtin:cats", "builtin:shapes"),
        ("--model resnet18 --data photos --memory 4", "4GiB"),
        (
            "--model resnet18 --data photos --memory 20MiB",
            "does not fit",
        ),
        ("--model resnet18 --data photos --batch-size many", "auto"),
        (
            "--model resnet18 --data photos --accumulate 0",
            "--accumulate",
        ),
        (
            "--model resnet18 --data photos --clip-norm 0",
            "--clip-norm",
        ),
        ("--model resnet18 --data photos --freeze", "--pretrained"),
        ("--model resnet18 --data photos --batch-size 1", "BatchNorm"),
        (
            "--model vit_tiny_patch16_224 --data photos --image-size 8",
            "--image-size",
        ),
        (
            "--model resnet18 --data photos --image-size 16 --recompute 0-9",
            "--recompute: block 9",
        ),
        (
            "--model resnet18 --data photos --weights absent.safetensors",
            "absent.safetensors",
        ),
        (
            "--model resnet18 --data photos --weights notes.txt",
            "notes.txt",
        ),
    ] {
        refused(&format!("train {flags} --out run"), named);
    }
    refused(&format!("{SMALL} --out photos"), "photos is not empty");
    refused(&format!("{SMALL} --out notes.txt"), "notes.txt");
    assert_eq!(
        fs::read_to_string(folder.join("notes.txt")).unwrap(),
        "keep"
    );
    fs::write(folder.join("photos/dark/broken.jpg"), "").unwrap();
    refused(&format!("{SMALL} --out run"), "broken.jpg");
}

#[test]
fn the_dashboard_needs_a_terminal() {
    let folder = tempfile::tempdir().unwrap();
    photos(folder.path());
    let line = format!("{SMALL} --out run --tui");
    assert_refused(folder.path(), &line, "--tui needs a terminal");
}

#[test]
fn a_run_that_diverges_stops_and_saves_no_weights() {
    let folder = tempfile::tempdir().unwrap();
    photos(folder.path());
    let outcome = smolder(folder.path(), &format!("{SMALL} --lr 1e30 --out run"));
    assert!(
        !outcome.success && outcome.err.contains("not finite at step"),
        "{}",
        outcome.err
    );
    assert!(!folder.path().join("run/model.safetensors").exists());
}

/// As if the launcher were of another MPI, or the build had none.
#[test]
fn one_of_several_processes_that_cannot_reach_the_others_trains_nothing() {
    let folder = tempfile::tempdir().unwrap();
    photos(folder.path());
    let mut command = command(folder.path(), &format!("{SMALL} --out run"));
    command.env("SLURM_STEP_NUM_TASKS", "4");
    #[cfg(feature = "mpi")]
    command.envs(super::ranks::LOOPBACK);
    let Outcome { success, err, .. } = Outcome::of(command);
    assert!(!success && err.contains("SLURM_STEP_NUM_TASKS=4"), "{err}");
    assert!(!folder.path().join("run").exists());
}

//! Runs that are killed, signalled or short of disk, and what they resume to.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use serde_json::Value;

use super::{Outcome, assert_refused, command, json, metrics, number, photos, smolder};

/// With dropout, augmentation and a save in most steps, so that a kill often meets one.
const TRAIN: &str = "train --model gpt_nano --device cpu --data text.txt --context 8 --batch-size 3 --accumulate 2 --epochs 3 --ema 0.9 --save-every 2";

pub fn with_text() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("text.txt"),
        &include_str!("resume.rs")[..400],
    )
    .unwrap();
    folder
}

/// All that a run leaves, but for its memory, which a resumed process counts anew.
pub fn remains(run: &Path) -> (Vec<Value>, [Vec<u8>; 2]) {
    let mut lines = metrics(run);
    lines
        .iter_mut()
        .for_each(|line| _ = line.as_object_mut().unwrap().remove("peak_mib"));
    (
        lines,
        ["model.safetensors", "best.safetensors"].map(|name| fs::read(run.join(name)).unwrap()),
    )
}

fn start(folder: &Path, line: &str) -> Child {
    command(folder, line)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

pub fn wait_for_lines(run: &Path, lines: usize) {
    let start = Instant::now();
    while fs::read_to_string(run.join("metrics.jsonl")).map_or(0, |text| text.lines().count())
        < lines
    {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "the run does not get on"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn killed_at_twenty_random_moments_a_run_resumes_to_the_same_bits() {
    let folder = with_text();
    let folder = folder.path();
    json(folder, &format!("{TRAIN} --out whole"));
    let want = remains(&folder.join("whole"));
    let (mut random, mut in_a_save) = (ChaCha8Rng::seed_from_u64(1), 0);
    for number in 0..20 {
        let (run, mut child) = (
            folder.join(number.to_string()),
            start(folder, &format!("{TRAIN} --out {number}")),
        );
        wait_for_lines(&run, random.random_range(1..want.0.len()));
        std::thread::sleep(Duration::from_micros(random.random_range(0..15_000)));
        child.kill().unwrap();
        child.wait().unwrap();
        in_a_save += usize::from(run.join(".saving").exists());
        let plan = ["--recompute all", "--memory 1GiB"][number % 2];
        json(
            folder,
            &format!("train --resume {number} --device cpu {plan}"),
        );
        assert!(remains(&run) == want, "run {number} differs");
    }
    assert!(in_a_save > 0, "no kill met a save");
}

#[cfg(unix)]
#[test]
fn a_signal_saves_the_very_step_and_no_second_process_gets_in() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    let train = "train --model trafficnet --device cpu --data photos --batch-size 2 --augment strong --schedule constant";
    for (run, signal) in [("a", "-INT"), ("b", "-TERM")] {
        let mut child = start(folder, &format!("{train} --steps 100000 --out {run}"));
        wait_for_lines(&folder.join(run), 7);
        assert_refused(folder, &format!("train --resume {run}"), "another process");
        Command::new("sh")
            .args([
                "-c",
                &format!("kill {signal} {0}; kill {signal} {0}", child.id()),
            ])
            .status()
            .unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(130));
        let step = number(&metrics(&folder.join(run)).last().unwrap()["step"]) as usize;
        let steps = format!("--steps {}", step + 5);
        let resumed = smolder(
            folder,
            &format!("train --resume {run} --device cpu {steps}"),
        );
        assert!(
            resumed.err.contains(&format!("after step {step} ")),
            "{}",
            resumed.err
        );
        json(folder, &format!("{train} {steps} --out {run}2"));
        assert!(remains(&folder.join(run)) == remains(&folder.join(format!("{run}2"))));
    }
}

#[cfg(unix)]
#[test]
fn a_save_that_cannot_be_written_leaves_the_last_one() {
    let folder = with_text();
    let folder = folder.path();
    let train = TRAIN.replace("--epochs 3", "--schedule constant --epochs");
    let train = |epochs, run| {
        json(
            folder,
            &format!(
                "{} --out {run}",
                train.replace("--epochs", &format!("--epochs {epochs}"))
            ),
        )
    };
    train(2, "whole");
    train(1, "run");
    // The state is larger than this limit on a file.
    let mut limited = Command::new("sh");
    let line =
        "trap '' XFSZ; ulimit -f 10000; exec \"$0\" train --resume run --device cpu --epochs 2";
    limited
        .args(["-c", line, env!("CARGO_BIN_EXE_smolder")])
        .current_dir(folder);
    let Outcome { success, err, .. } = Outcome::of(limited);
    assert!(!success && err.contains("state.safetensors"), "{err}");
    json(folder, "train --resume run --device cpu");
    assert!(remains(&folder.join("run")) == remains(&folder.join("whole")));
}

#[test]
fn a_resume_names_what_changed_or_is_damaged_and_touches_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    let train =
        "train --model trafficnet --device cpu --data photos --epochs 2 --lr 1e-3 --out run";
    let first = json(folder, train);
    let want = remains(&folder.join("run"));
    assert_refused(folder, train, "--resume run");
    let resume = "train --resume run --device cpu";
    assert_eq!(
        json(folder, &format!("{train} --resume run"))["val_loss"],
        first["val_loss"]
    );
    assert_refused(
        folder,
        &format!("{resume} --model resnet18"),
        "it was trafficnet, and is resnet18",
    );
    assert_refused(
        folder,
        &format!("{resume} --compact-state"),
        "--compact-state",
    );
    assert_refused(folder, "train --resume photos", "run.json");

    let (picture, state) = (
        folder.join("photos/dark/0.ppm"),
        folder.join("run/state.safetensors"),
    );
    fs::copy(&picture, picture.with_file_name("new.ppm")).unwrap();
    assert_refused(folder, resume, "1 sample(s) are new, such as dark/new.ppm");
    fs::remove_file(picture.with_file_name("new.ppm")).unwrap();
    let sound = fs::read(&state).unwrap();
    let (mut flipped, mut newer) = (sound.clone(), sound.clone());
    flipped[sound.len() / 2] ^= 1;
    newer[sound
        .windows(9)
        .position(|text| text == br#"format\":"#)
        .unwrap()
        + 9] = b'3';
    for (bytes, named) in [
        (&sound[..sound.len() / 2], "damaged"),
        (&flipped, "checksum"),
        (&newer, "format is 3"),
    ] {
        fs::write(&state, bytes).unwrap();
        assert_refused(folder, resume, named);
    }
    let weights = folder.join("run/best.safetensors");
    let mut bytes = want.1[1].clone();
    bytes[want.1[1].len() / 2] ^= 1;
    fs::write(&weights, bytes).unwrap();
    assert_refused(
        folder,
        "eval run --best --device cpu --data photos",
        "checksum",
    );
    fs::write(&weights, &want.1[1]).unwrap();
    fs::write(&state, &sound).unwrap();
    assert_refused(folder, &format!("{resume} --epochs 1"), "has taken 2");
    json(folder, resume);
    fs::remove_file(&state).unwrap();
    assert_refused(folder, resume, "missing");
    assert!(remains(&folder.join("run")) == want);
}

/// The best evaluation and the patience that is left do not come from the metrics.
#[test]
fn a_run_whose_metrics_are_short_or_gone_resumes_to_the_same_weights() {
    let folder = with_text();
    let folder = folder.path();
    let train = "train --model gpt_nano --device cpu --data text.txt --context 8 --batch-size 8 --no-dropout --schedule constant --epochs 500";
    let whole = json(folder, &format!("{train} --patience 3 --out whole"));
    let want = remains(&folder.join("whole"));
    json(folder, &format!("{train} --patience 2 --out first"));
    let log = fs::read(folder.join("first/metrics.jsonl")).unwrap();
    for (run, kept) in [("short", Some(log.len() / 2)), ("gone", None)] {
        fs::create_dir(folder.join(run)).unwrap();
        for file in fs::read_dir(folder.join("first")).unwrap().flatten() {
            fs::copy(file.path(), folder.join(run).join(file.file_name())).unwrap();
        }
        let file = folder.join(run).join("metrics.jsonl");
        kept.map_or_else(
            || fs::remove_file(&file),
            |kept| fs::write(&file, &log[..kept]),
        )
        .unwrap();
        let line = format!("train --resume {run} --device cpu --patience 3");
        let Outcome { success, err, .. } = smolder(folder, &line);
        assert!(success && err.contains("metrics.jsonl lacks"), "{err}");
        let (lines, weights) = remains(&folder.join(run));
        assert!(weights == want.1 && lines.iter().all(|line| want.0.contains(line)));
        assert_eq!(lines.last().unwrap()["step"], whole["steps"]);
    }
}

#[test]
fn a_resume_takes_a_mended_picture_but_not_other_pictures_under_the_same_names() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    json(
        folder,
        "train --model trafficnet --device cpu --data photos --steps 1 --out run",
    );
    let repaint = |class: &str, number: usize| {
        let file = folder.join(format!("photos/{class}/{number}.ppm"));
        let mut bytes = fs::read(&file).unwrap();
        *bytes.last_mut().unwrap() += 1;
        fs::write(file, bytes).unwrap();
    };
    (0..2).for_each(|number| repaint("dark", number));
    json(folder, "train --resume run --device cpu --steps 2");
    for class in ["dark", "light"] {
        (0..5).for_each(|number| repaint(class, number));
    }
    assert_refused(folder, "train --resume run --device cpu", "other contents");
}

#[test]
fn a_configuration_file_gives_flags_that_the_command_line_overrides() {
    let folder = with_text();
    let folder = folder.path();
    let config = "\u{feff}model = 'gpt_nano'\r\ndata = 'text.txt'\r\nbatch_size = 4\r\ncontext = 8\r\nno-dropout = true\r\nepochs = 9\r\nlr = 0.5\r\n";
    fs::write(folder.join("run.toml"), config).unwrap();
    json(
        folder,
        "train --config run.toml --device cpu --steps 3 --lr 1e-3 --out a",
    );
    json(
        folder,
        "train --model gpt_nano --data text.txt --batch-size 4 --context 8 --no-dropout --device cpu --steps 3 --lr 1e-3 --out b",
    );
    assert!(remains(&folder.join("a")) == remains(&folder.join("b")));
    for (text, named) in [
        ("epocs = 3", "did you mean `epochs`"),
        ("lr = 'fast'", "--lr"),
        ("lr = ", "run.toml"),
    ] {
        fs::write(folder.join("run.toml"), text).unwrap();
        assert_refused(
            folder,
            "train --config run.toml --model gpt_nano --data text.txt --out c",
            named,
        );
    }
}

#[test]
fn patience_ends_a_run_and_its_best_weights_are_kept() {
    let folder = with_text();
    let folder = folder.path();
    json(
        folder,
        "train --model gpt_nano --device cpu --data text.txt --context 8 --batch-size 8 --no-dropout --epochs 500 --schedule constant --patience 3 --out run",
    );
    let losses: Vec<_> = metrics(&folder.join("run"))
        .iter()
        .filter_map(|line| line["val_loss"].as_f64())
        .collect();
    let best = losses[losses.len() - 4];
    assert!(
        losses.len() < 100 && losses.iter().all(|&loss| loss >= best),
        "{losses:?}"
    );
    assert_eq!(
        json(folder, "eval run --best --device cpu --data text.txt")["loss"],
        best
    );
}

#[test]
fn a_run_goes_on_past_a_file_that_went_bad_and_past_divergence() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    json(
        folder,
        "train --model trafficnet --device cpu --data photos --batch-size 4 --optimizer nesterov --epochs 1 --out run",
    );
    let resume = "train --resume run --device cpu";
    fs::write(folder.join("photos/dark/2.ppm"), "P6 9 8 255\n").unwrap();
    assert_refused(folder, &format!("{resume} --epochs 2"), "2.ppm");
    json(folder, &format!("{resume} --epochs 2 --skip-bad"));
    assert_refused(
        folder,
        &format!("{resume} --epochs 4 --lr 1e20"),
        "not finite at step",
    );
    json(folder, &format!("{resume} --lr 1e-3"));
}

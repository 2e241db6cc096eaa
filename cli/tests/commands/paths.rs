//! Unusual paths: runs inside their data, names that are not UTF-8, pipes and devices.

use std::fs;
use std::path::Path;

use super::tasks::squares;
use super::{json, photos};

/// Writes a data directory for each task, and returns its model flags and its name.
pub fn create_tasks(root: &Path) -> [(&'static str, &'static str); 3] {
    photos(root);
    squares(&root.join("squares"));
    fs::create_dir(root.join("text")).unwrap();
    let text: String = (0..150)
        .map(|number| format!("{} ", number * number))
        .collect();
    fs::write(root.join("text/squares.txt"), text).unwrap();
    [
        ("trafficnet --batch-size 2", "photos"),
        ("unet2d --patch-size 16 --batch-size 2", "squares"),
        ("gpt_nano --context 8 --batch-size 2", "text"),
    ]
}

#[test]
fn a_run_inside_its_data_directory_resumes_even_without_its_metrics() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    for (model, data) in create_tasks(root) {
        let expected = json(root, &format!("check {data}"));
        for run in ["run", "runs/today/first"].map(|name| format!("{data}/{name}")) {
            let train = format!("train --model {model} --data {data} --device cpu");
            json(root, &format!("{train} --steps 1 --out {run}"));
            fs::remove_file(root.join(&run).join("metrics.jsonl")).unwrap();
            assert_eq!(json(root, &format!("check {data}")), expected, "{run}");
            let resumed = json(
                root,
                &format!("train --resume {run} --device cpu --steps 2"),
            );
            assert_eq!(resumed["steps"], 2);
        }
    }
}

// Other systems refuse such names.
#[cfg(target_os = "linux")]
#[test]
fn paths_that_are_not_utf8_resume_and_are_found_by_report() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
    let root = tempfile::tempdir().unwrap();
    // A run stores absolute paths, so each of them has this component.
    let root = &root.path().join(OsStr::from_bytes(b"caf\xe9"));
    for (index, (model, data)) in create_tasks(root).into_iter().enumerate() {
        let train = format!("train --model {model} --data {data} --device cpu --steps 1");
        json(root, &format!("{train} --out base{index}"));
        let mut files = format!("--weights base{index}/model.safetensors");
        if data == "text" {
            files += &format!(" --tokenizer base{index}/tokenizer.json");
        }
        json(root, &format!("{train} {files} --out {index}"));
        let resume = format!("train --resume {index} --device cpu --steps 2");
        assert_eq!(json(root, &resume)["steps"], 2);
        // Without a checkpoint, a resume reads the initial weights and the tokenizer again.
        for name in ["state.safetensors", "model.safetensors", "tokenizer.json"] {
            drop(fs::remove_file(root.join(index.to_string()).join(name)));
        }
        assert_eq!(json(root, &resume)["steps"], 2);
        if data != "text" {
            let report = json(root, &format!("report {index} --device cpu"));
            assert_eq!(report["evaluation"]["samples"], 2, "{report}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_endless_file_is_refused_and_a_pipe_is_read() {
    use super::{Outcome, assert_refused};
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    photos(root);
    assert_refused(
        root,
        "train --config /dev/zero",
        "--config /dev/zero: the file exceeds",
    );
    let mut piped = std::process::Command::new("sh");
    let line = "echo 'steps = 1' | \"$0\" train --config /dev/stdin --model trafficnet --device cpu --data photos --out run --json";
    piped
        .args(["-c", line, env!("CARGO_BIN_EXE_smolder")])
        .current_dir(root);
    let Outcome { out, err, .. } = Outcome::of(piped);
    assert!(out.contains("\"steps\":1,"), "{err}");

    assert_refused(root, "predict run --device cpu /dev/zero", "size limit");
    for (name, line, cause) in [
        ("report.html", "report run", "exists"),
        (
            "model.safetensors",
            "predict run photos",
            "not a regular file",
        ),
        (
            "state.safetensors",
            "train --resume run",
            "not a regular file",
        ),
        ("run.json", "train --resume run", "size limit of 256 MiB"),
    ] {
        let file = root.join("run").join(name);
        drop(fs::remove_file(&file));
        std::os::unix::fs::symlink("/dev/zero", file).unwrap();
        assert_refused(root, &format!("{line} --device cpu"), cause);
    }
}

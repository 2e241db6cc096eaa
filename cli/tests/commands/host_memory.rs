//! The memory of the whole process, as Linux reports and limits it.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use super::{Outcome, assert_refused, command, json, number};

/// The program's code, its threads and its index of the data set.
const OVERHEAD_MIB: f64 = 48.0;

/// Runs a command that must succeed. Returns its JSON and its peak resident size in MiB.
fn measure_resident(directory: &Path, line: &str) -> (Value, f64) {
    let mut command = command(directory, &format!("{line} --json"));
    // The kernels' scratch memory grows with the thread count.
    command.env("RAYON_NUM_THREADS", "2");
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut peak_kib = 0.0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        peak_kib = field.map_or(peak_kib, |field| {
            field.replace("kB", "").trim().parse().unwrap()
        });
        std::thread::sleep(Duration::from_millis(2));
    }
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "{line}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(peak_kib > 0.0, "{line} ended before its first sample");
    (
        serde_json::from_slice(&output.stdout).unwrap(),
        peak_kib / 1024.0,
    )
}

/// Runs a command on the CPU with `ulimit -v` at `limit_mib`.
fn run_with_address_limit(directory: &Path, limit_mib: usize, line: &str) -> Outcome {
    let script = format!(
        "ulimit -v {} && exec \"$0\" \"$@\" --device cpu",
        limit_mib * 1024
    );
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &script, env!("CARGO_BIN_EXE_smolder")])
        .args(line.split(' '));
    shell.current_dir(directory).env("RAYON_NUM_THREADS", "2");
    Outcome::of(shell)
}

fn write_pgm(path: &Path, side: usize, level: impl Fn(usize) -> usize) {
    let mut bytes = format!("P5 {side} {side} 255\n").into_bytes();
    bytes.extend((0..side * side).map(|index| level(index) as u8));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[test]
fn image_caches_stay_inside_the_budget_and_change_no_result() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    // 180 MB when decoded.
    for index in 0..120 {
        let path = directory.join(format!("images/{}/{index}.pgm", index % 2));
        write_pgm(&path, 700, |pixel| {
            pixel / 700 / (index + 1) + pixel % 700 / 8
        });
    }
    let train = "train --model trafficnet --data images --device cpu --batch-size 8 --epochs 2";
    let (expected, unlimited) = measure_resident(directory, &format!("{train} --out unlimited"));
    assert!(
        unlimited > 140.0,
        "the default budget caches every image: {unlimited}"
    );
    for (flag, budget) in [("memory", 32.0), ("host-memory", 110.0)] {
        let line = format!("{train} --out {flag} --{flag} {budget}MiB");
        let (actual, resident) = measure_resident(directory, &line);
        assert!(resident <= budget + OVERHEAD_MIB, "{line}: {resident}");
        assert_eq!(actual["val_loss"], expected["val_loss"], "{line}");
    }
    json(
        directory,
        "train --resume host-memory --device cpu --epochs 3 --host-memory 1GiB",
    );
}

#[test]
fn case_caches_stay_inside_the_budget_and_change_no_result() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    // 150 MB when decoded. Validation cases are small, since the model sees all of each.
    for (split, count, side) in [("train", 128, 300), ("val", 2, 16)] {
        for index in 0..count {
            let path = |part| directory.join(format!("cases/{split}/{part}/{split}{index}.pgm"));
            write_pgm(&path("images"), side, |pixel| {
                pixel % side + pixel / side * index
            });
            write_pgm(&path("masks"), side, |pixel| pixel % side / 8 % 2);
        }
    }
    let step = "--model unet2d --device cpu --patch-size 16 --batch-size 8";
    let train = format!("train {step} --data cases --steps 24");
    let (expected, unlimited) = measure_resident(directory, &format!("{train} --out unlimited"));
    let budget = (number(&expected["peak_mib"]) + 16.0).ceil();
    assert!(
        unlimited > budget + 1.5 * OVERHEAD_MIB,
        "{unlimited} for {budget}"
    );
    let line = format!("{train} --out limited --memory {budget}MiB");
    let (actual, resident) = measure_resident(directory, &line);
    assert!(resident <= budget + OVERHEAD_MIB, "{line}: {resident}");
    assert_eq!(actual["val_loss"], expected["val_loss"]);
}

#[test]
fn scratch_memory_and_saves_stay_inside_the_budget() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    super::photos(directory);
    // Weights and moments are most of this model's peak, so a copy of them would exceed it.
    let step = "--model resnet18 --device cpu --image-size 32 --batch-size 4";
    let (plan, _) = measure_resident(directory, &format!("plan {step} --classes 2"));
    let budget = number(&plan["min_mib"]);
    let line = format!("train {step} --data photos --steps 2 --out run --memory {budget}MiB");
    let (_, resident) = measure_resident(directory, &line);
    assert!(resident <= budget + OVERHEAD_MIB, "{line}: {resident}");
}

#[test]
fn planned_host_memory_bounds_the_measured_heap() {
    for model in [
        "trafficnet --batch-size 32",
        "unet3d --patch-size 16",
        "gpt_nano --batch-size 8 --context 128",
        "mobilenetv2_100 --image-size 64 --batch-size 8",
    ] {
        let flags = format!("--model {model} --device cpu");
        let planned = number(&json(Path::new("."), &format!("plan {flags}"))["host_mib"]);
        let bench = json(Path::new("."), &format!("bench {flags} --rounds 1"));
        // `gemm` keeps a buffer of the L2 cache's size for each thread, which the plan leaves out.
        let thread_count = std::thread::available_parallelism().unwrap().get() + 1;
        let (measured, excluded) = (number(&bench["host_mib"]), 2.0 * thread_count as f64);
        assert!(
            (planned / 2.0..=planned + excluded).contains(&measured),
            "{model}: planned {planned}, measured {measured}"
        );
    }
}

#[test]
fn plan_answers_without_address_space_for_the_weights_or_the_activations() {
    let plan = |flags: &str| -> Value {
        let outcome = run_with_address_limit(Path::new("."), 1500, &format!("plan --json {flags}"));
        assert!(outcome.success, "{flags}: {}", outcome.err);
        serde_json::from_str(&outcome.out).unwrap()
    };
    let huge = plan("--model trafficnet --image-size 8000 --memory 1GiB");
    // The first dense layer has 128 × 1000² × 128 weights, which take 62,500 MiB.
    assert_eq!(
        (&huge["fits"], number(&huge["max_batch_size"])),
        (&false.into(), 0.0)
    );
    assert_eq!(
        number(&huge["breakdown"]["weights"]).floor(),
        62_501.0,
        "{huge}"
    );

    let flags = "--model resnet18 --batch-size 256";
    let (limited, unlimited) = (
        plan(flags),
        json(Path::new("."), &format!("plan {flags} --device cpu")),
    );
    assert!(
        number(&limited["budget_mib"]) < 1500.0 && limited["fits"] == false,
        "{limited}"
    );
    let ratio = number(&limited["min_mib"]) / number(&unlimited["min_mib"]);
    assert!((0.9..=1.1).contains(&ratio), "{limited} {unlimited}");
}

#[test]
fn train_and_bench_refuse_what_the_budget_or_the_host_cannot_hold() {
    let directory = tempfile::tempdir().unwrap();
    let large_weights = "--model trafficnet --image-size 4000 --batch-size 2";
    let large_batch = "--model resnet18 --image-size 224 --batch-size 512";
    for command in ["bench", "train --data builtin:shapes --out run"] {
        for (flags, budget, expected) in [
            (large_weights, " --memory 1GiB", "does not fit in 1024 MiB"),
            (large_weights, "", "does not fit in"),
            (
                large_weights,
                " --memory 1TiB",
                "MiB of host memory, and only",
            ),
            (
                large_batch,
                " --memory 1TiB",
                "MiB of host memory, and only",
            ),
        ] {
            let line = format!("{command} {flags}{budget}");
            let Outcome { success, err, .. } =
                run_with_address_limit(directory.path(), 1500, &line);
            assert!(!success && err.contains(expected), "{line}: {err}");
        }
    }
}

#[test]
fn a_tokenizer_is_read_from_a_pipe_but_not_without_end() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let text: String = (0..2000u32)
        .map(|index| ['a', 'b', 'c'][index.count_ones() as usize % 3])
        .collect();
    fs::write(directory.join("text.txt"), text).unwrap();
    let train =
        "train --model gpt_nano --data text.txt --context 8 --batch-size 2 --steps 1 --out run";
    let endless =
        run_with_address_limit(directory, 1500, &format!("{train} --tokenizer /dev/zero"));
    assert!(
        !endless.success && endless.err.contains("/dev/zero") && endless.err.contains("128 MiB"),
        "{}",
        endless.err
    );
    assert_refused(
        directory,
        &format!("{train} --host-memory 4"),
        "--host-memory",
    );

    let mut command = command(
        directory,
        &format!("{train} --device cpu --tokenizer /dev/stdin"),
    );
    let mut child = command
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(br#"{"characters": "abcde"}"#)
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && messages.contains("vocabulary of 5"),
        "{messages}"
    );
}

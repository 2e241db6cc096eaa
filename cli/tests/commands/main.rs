//! The command line, as a user meets it.

mod budget;
mod checkpoints;
mod completions;
mod divergence;
mod format_1;
#[cfg(target_os = "linux")]
mod host_memory;
mod layouts;
mod manual;
mod masks;
mod metadata;
#[cfg(target_os = "linux")]
mod names;
mod paths;
mod pixels;
mod predict;
#[cfg(feature = "mpi")]
mod ranks;
mod report;
mod resume;
mod scans;
#[cfg(target_os = "linux")]
mod signals;
mod splits;
mod survey;
mod tasks;
mod train;
mod weights;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

struct Outcome {
    success: bool,
    out: String,
    err: String,
}

impl Outcome {
    fn of(mut command: Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            success: output.status.success(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }
}

/// `smolder` in `folder`, as on a machine with no GPU.
fn command(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_smolder"));
    command.args(line.split(' ')).current_dir(folder);
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn smolder(folder: &Path, line: &str) -> Outcome {
    Outcome::of(command(folder, line))
}

fn json(folder: &Path, line: &str) -> Value {
    let outcome = smolder(folder, &format!("{line} --json"));
    assert!(outcome.success, "{}", outcome.err);
    serde_json::from_str(&outcome.out).unwrap()
}

#[track_caller]
fn assert_refused(folder: &Path, line: &str, named: &str) {
    let Outcome { success, out, err } = smolder(folder, line);
    assert!(
        !success && out.is_empty() && err.contains(named) && !err.contains("panicked"),
        "{line}: {err}"
    );
}

fn metrics(run: &Path) -> Vec<Value> {
    let text = fs::read_to_string(run.join("metrics.jsonl")).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Five pictures in each of two classes.
fn photos(folder: &Path) {
    for (class, level) in [("dark", 20u8), ("light", 200)] {
        let folder = folder.join("photos").join(class);
        fs::create_dir_all(&folder).unwrap();
        for number in 0..5 {
            let pixels = (0..9 * 8 * 3).map(|index| level + (index * (number + 3) % 41) as u8);
            let bytes: Vec<u8> = b"P6 9 8 255\n".iter().copied().chain(pixels).collect();
            fs::write(folder.join(format!("{number}.ppm")), bytes).unwrap();
        }
    }
}

const SMALL: &str =
    "train --model resnet18 --data photos --image-size 16 --batch-size 3 --device cpu";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

//! What a closing terminal and Ctrl-C do to a run, and to the screen.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::resume::wait_for_lines;
use super::tasks::squares;
use super::{assert_refused, command, number, photos, smolder};

const SMOLDER: &str = env!("CARGO_BIN_EXE_smolder");
const TRAIN: &str =
    "train --model trafficnet --device cpu --data photos --batch-size 2 --steps 100000 --out run";

/// Runs `line` until it has taken some steps, whatever signals the tests were started to ignore.
fn start(folder: &Path, line: &[&str]) -> Child {
    photos(folder);
    let mut command = Command::new("env");
    command.arg("--default-signal").args(line);
    command.current_dir(folder).env("TERM", "xterm");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let child = command.stderr(Stdio::null()).spawn().unwrap();
    wait_for_lines(&folder.join("run"), 3);
    child
}

fn send(child: &Child, signal: &str) {
    let kill = format!("kill {signal} {}", child.id());
    let status = Command::new("sh").args(["-c", &kill]).status();
    assert!(status.unwrap().success());
}

#[test]
fn a_hang_up_saves_a_run_whose_output_is_redirected_and_under_nohup_changes_nothing() {
    for wrapper in ["env", "nohup"] {
        let folder = tempfile::tempdir().unwrap();
        let (folder, run) = (folder.path(), folder.path().join("run"));
        let line: Vec<_> = [wrapper, SMOLDER]
            .into_iter()
            .chain(TRAIN.split(' '))
            .collect();
        let mut child = start(folder, &line);
        send(&child, "-HUP");
        if wrapper == "nohup" {
            let log = fs::read_to_string(run.join("metrics.jsonl")).unwrap();
            wait_for_lines(&run, log.lines().count() + 12);
            send(&child, "-TERM");
        }
        assert_eq!(child.wait().unwrap().code(), Some(130), "{wrapper}");
        let step = number(&super::metrics(&run).last().unwrap()["step"]);
        let resumed = smolder(
            folder,
            &format!("train --resume run --device cpu --steps {step}"),
        );
        let expected = format!("after step {step} ");
        assert!(resumed.err.contains(&expected), "{}", resumed.err);
    }
}

/// `script` gives the run a terminal, which turns the byte into a signal and echoes it.
#[test]
fn ctrl_c_is_echoed_inside_the_bar_where_clearing_it_reaches() {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("stty cols 60 rows 20; exec '{SMOLDER}' {TRAIN}");
    let mut child = start(folder.path(), &["script", "-qec", &line, "/dev/null"]);
    let (mut keys, mut screen) = (child.stdin.take().unwrap(), String::new());
    keys.write_all(b"\x03").unwrap();
    let mut output = child.stdout.take().unwrap();
    output.read_to_string(&mut screen).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130), "{screen}");
    let (_, end) = screen.split_once("stopping to save").unwrap();
    assert!(
        end.contains("stopped and saved") && !end.contains("/100000 "),
        "{end}"
    );
    // Wherever the echo falls between drawings, the cursor is at the start of a line.
    let screen = screen.replace("^C", "");
    let drawings: Vec<_> = screen
        .split("\x1b[1A")
        .filter(|it| it.contains('░'))
        .collect();
    assert!(!drawings.is_empty(), "{screen:?}");
    for drawing in drawings {
        // What follows the return must not write over the figures. The first drawing has none.
        let padding = drawing.len() - drawing.trim_end_matches(' ').len();
        let is_indented = drawing.contains(" epoch") || !drawing.contains("epoch");
        assert!(is_indented && padding <= 1, "{drawing:?}");
        assert!(drawing.trim_end_matches(' ').ends_with('\r'), "{drawing:?}");
    }
}

/// A run of two steps, whose one validation case has so many windows that it takes minutes.
pub fn create_long_evaluation(directory: &Path) -> &'static str {
    squares(&directory.join("data/train"));
    for part in ["images", "masks"] {
        let part = directory.join("data/val").join(part);
        let pixels = [b"P5 3000 3000 255\n".to_vec(), vec![0; 3000 * 3000]].concat();
        fs::create_dir_all(&part).unwrap();
        fs::write(part.join("large.pgm"), pixels).unwrap();
    }
    "train --model unet2d --device cpu --data data --patch-size 16 --batch-size 2 --steps 2 --out run"
}

/// The state is committed after the evaluation's first batch.
pub fn wait_for_evaluation(directory: &Path) {
    let start = Instant::now();
    while !directory.join("run/model.safetensors").exists() {
        assert!(start.elapsed().as_secs() < 60, "the steps were not saved");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The run of [`create_long_evaluation`] has saved both steps, and has not finished evaluating.
pub fn assert_saved_before_evaluation(directory: &Path) {
    assert_eq!(super::metrics(&directory.join("run")).len(), 2);
    let shorter = "train --resume run --device cpu --steps 1";
    assert_refused(directory, shorter, "the run has taken 2");
}

#[test]
fn sigterm_and_sigkill_inside_one_large_case_lose_no_step() {
    for (signal, status) in [("-TERM", Some(130)), ("-KILL", None)] {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        let mut train = command(directory, create_long_evaluation(directory));
        let mut child = train.stderr(Stdio::null()).spawn().unwrap();
        wait_for_evaluation(directory);
        send(&child, signal);
        assert_eq!(child.wait().unwrap().code(), status);
        assert_saved_before_evaluation(directory);
    }
}

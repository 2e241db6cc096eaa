//! Control characters in class names, file names and generated text.

use std::fs;
use std::process::Command;

use super::{Outcome, json, photos, smolder};

const NAME: &str = "a\n99.9%_forged\r\u{1b}[2J\u{9b}\u{202e}";
const ESCAPED: &str = r"a\n99.9%_forged\r\u{1b}[2J\u{9b}\u{202e}";

#[test]
fn names_are_escaped_in_results_notes_and_errors_and_are_exact_in_json() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    photos(root);
    let class_directory = root.join("photos").join(NAME);
    fs::rename(root.join("photos/dark"), &class_directory).unwrap();
    fs::write(class_directory.join(format!("{NAME}.ppm")), "P6 9 8 255\n").unwrap();
    let train = "train --model trafficnet --device cpu --data photos --steps 1";
    for line in [
        format!("{train} --out refused"),
        format!("{train} --skip-bad --out {NAME}"),
        "check photos".to_owned(),
        format!("eval {NAME} --device cpu --data photos --skip-bad"),
        format!("predict {NAME} --device cpu photos"),
        format!("report {NAME} --device cpu"),
        format!("export {NAME} --out {NAME}.safetensors"),
        format!("check photos {NAME}"),
        format!("plan --model {NAME}"),
    ] {
        let Outcome { out, err, .. } = smolder(root, &line);
        let printed = out + &err;
        let is_raw = printed.contains(['\r', '\u{1b}', '\u{9b}', '\u{202e}']);
        let is_forged = printed.contains("\n99.9%");
        assert!(
            printed.contains(ESCAPED) && !is_raw && !is_forged,
            "{printed:?}"
        );
    }
    let Outcome { out, .. } = smolder(root, "check photos --json");
    let result: serde_json::Value = serde_json::from_str(&out).unwrap();
    assert!(out.is_ascii() && result["classes"][0] == NAME, "{out:?}");
}

/// `script` gives the command a terminal.
#[test]
fn generated_text_is_escaped_on_a_terminal_and_exact_in_a_pipe() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    let prompt = "a\u{1b}\tb";
    fs::write(root.join("text.txt"), prompt.repeat(100)).unwrap();
    json(
        root,
        "train --model gpt_nano --device cpu --data text.txt --context 8 --batch-size 2 --steps 1 --out run",
    );
    let generate = "generate run --device cpu --tokens 0 --prompt";
    assert_eq!(
        smolder(root, &format!("{generate} {prompt}")).out,
        format!("{prompt}\n")
    );
    let line = format!("'{}' {generate} '{prompt}'", env!("CARGO_BIN_EXE_smolder"));
    let mut terminal = Command::new("script");
    terminal
        .args(["-qec", &line, "/dev/null"])
        .current_dir(root);
    let screen = Outcome::of(terminal).out;
    assert!(screen.contains("a\\u{1b}\tb"), "{screen:?}");
}

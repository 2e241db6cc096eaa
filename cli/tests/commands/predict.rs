//! `smolder predict` with bad files among its inputs.

use std::fs;

use serde_json::Value;

use super::paths::create_tasks;
use super::{command, json};

#[test]
fn bad_inputs_are_reported_and_the_others_keep_their_predictions() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    let [classifier, unet, _] = create_tasks(root);
    for ((model, data), inputs, bad_file, flags) in [
        (classifier, "photos/dark", "1a.ppm", ""),
        (unet, "squares/images", "1a.pgm", " --out masks"),
    ] {
        let train = format!("train --model {model} --data {data} --device cpu");
        json(root, &format!("{train} --steps 1 --out {data}.run"));
        let predict = format!("predict {data}.run --device cpu --batch-size 1{flags} {inputs}");
        let expected = json(root, &predict);
        let mut bad_names = vec![bad_file, "absent.png"];
        fs::write(root.join(inputs).join(bad_file), "P5 9 8 255\nabc").unwrap();
        #[cfg(unix)]
        {
            std::os::unix::fs::symlink("nowhere", root.join(inputs).join("link.png")).unwrap();
            bad_names.push("link.png");
        }
        for (flag, status) in [("", 1), (" --skip-bad", 0)] {
            drop(fs::remove_dir_all(root.join("masks")));
            let line = format!("{predict} absent.png --json{flag}");
            let output = command(root, &line).output().unwrap();
            let notes = String::from_utf8(output.stderr).unwrap();
            assert_eq!(output.status.code(), Some(status), "{notes}");
            assert!(bad_names.iter().all(|name| notes.contains(name)), "{notes}");
            assert_eq!(
                serde_json::from_slice::<Value>(&output.stdout).unwrap(),
                expected
            );
        }
    }
    assert_eq!(fs::read_dir(root.join("masks")).unwrap().count(), 10);
}

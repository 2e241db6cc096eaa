//! The page that `smolder report` writes.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use smolder_training::{Event, RunFolder};

use super::tasks::squares;
use super::{assert_refused, json, photos};

const REPORT: &str = "report run --device cpu";
const TRAIN: &str = "train --model trafficnet --device cpu --data photos --steps 2 --out run";
const HOSTILE: &str = "\"'><script>alert(1)&amp;";
const ESCAPED: &str = "&quot;'&gt;&lt;script&gt;alert(1)&amp;amp;";

/// The result and the page, which must stand alone.
fn report(folder: &Path, flags: &str) -> (Value, String) {
    let result = json(folder, &format!("{REPORT}{flags}"));
    let page = fs::read_to_string(folder.join(result["file"].as_str().unwrap())).unwrap();
    assert!(!page.contains("<script") && !page.contains("href=") && !page.contains("NaN%"));
    assert_eq!(page.matches("src=\"").count(), pictures(&page));
    (result, page)
}

fn pictures(page: &str) -> usize {
    page.matches("src=\"data:image/png;base64,iVBOR").count()
}

// Windows allows no such names.
#[cfg(unix)]
#[test]
fn mistakes_are_pictured_and_hostile_names_stay_text() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    let class = format!("class{HOSTILE}");
    fs::rename(
        folder.join("photos/dark"),
        folder.join("photos").join(&class),
    )
    .unwrap();
    json(folder, TRAIN);
    let scored = json(folder, "eval run --device cpu --data photos");
    let (own, _) = report(folder, "");
    assert_eq!(
        own["evaluation"],
        json!({ "samples": 2, "accuracy": scored["accuracy"] })
    );
    assert_eq!(own["notes"], json!([]));

    // Of one picture under two labels, exactly one is a mistake.
    for class in [class.as_str(), "light"] {
        let class = folder.join("other").join(class);
        fs::create_dir_all(&class).unwrap();
        let image = format!("P6 9 8 255\n{}", "x".repeat(9 * 8 * 3));
        fs::write(class.join(format!("file{HOSTILE}.ppm")), image).unwrap();
    }
    fs::write(folder.join("other/light/cut.ppm"), "P6 9 8 255\nabc").unwrap();
    let (other, page) = report(folder, " --data other");
    assert_eq!(
        (&other["evaluation"]["accuracy"], pictures(&page)),
        (&0.5.into(), 1)
    );
    for text in [
        &format!("class{ESCAPED}"),
        &format!("file{ESCAPED}"),
        "cut.ppm",
        "not exactly",
    ] {
        assert!(page.contains(text), "{text}");
    }
    assert_eq!(report(folder, " --samples 1").0["evaluation"]["samples"], 1);
}

#[test]
fn only_an_earlier_report_in_its_usual_place_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    json(folder, TRAIN);
    assert!(report(folder, "").1 == report(folder, "").1);
    report(folder, " --out copy.html");
    for file in ["copy.html", "run/run.json"] {
        assert_refused(folder, &format!("{REPORT} --out {file}"), "exists");
    }
    assert_refused(folder, &format!("{REPORT} --data nowhere"), "nowhere");
    assert_refused(folder, "report photos", "run.json");
    fs::write(folder.join("run/report.html"), "mine").unwrap();
    assert_refused(folder, REPORT, "exists");
    assert_eq!(fs::read(folder.join("run/report.html")).unwrap(), b"mine");
}

#[test]
fn a_long_live_run_whose_data_is_gone_has_a_small_page_with_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    photos(folder);
    json(folder, TRAIN);
    fs::remove_dir_all(folder.join("photos")).unwrap();
    let mut lines = String::new();
    for step in 1..=200_000 {
        let loss = 1 + step % 7;
        writeln!(
            lines,
            r#"{{"step":{step},"epoch":1,"loss":{loss},"lr":0.1}}"#
        )
        .unwrap();
    }
    fs::write(
        folder.join("run/metrics.jsonl"),
        lines + r#"{"step":200001,"ep"#,
    )
    .unwrap();
    let file = folder.join("run/run.json");
    let mut settings: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    settings["memory"] = json!({ "fixed_mib": 100, "budget_mib": 512, "phases": [
        { "name": "block 1", "pass": "forward", "peak_mib": 300 },
        { "name": HOSTILE, "pass": "backward", "peak_mib": 480 },
    ] });
    fs::write(file, settings.to_string()).unwrap();

    let (result, page) = report(folder, "");
    assert_eq!(
        (&result["steps"], &result["evaluation"]),
        (&200_000.into(), &Value::Null)
    );
    for text in ["does not exist", "<polyline", "480 MiB", ESCAPED] {
        assert!(page.contains(text), "{text}");
    }
    assert!(page.len() < 50_000 && !page.contains("damaged"));

    fs::write(folder.join("run/metrics.jsonl"), "").unwrap();
    assert!(report(folder, "").1.contains("No step"));
}

#[test]
fn a_unets_page_has_each_case_with_both_masks() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    squares(&folder.join("data"));
    let trained = json(
        folder,
        "train --model unet2d --device cpu --data data --patch-size 16 --batch-size 4 --steps 2 --out run",
    );
    let (result, page) = report(folder, "");
    assert_eq!(
        result["evaluation"],
        json!({ "samples": 2, "dice": trained["val_dice"] })
    );
    assert_eq!(pictures(&page), 6);
}

#[test]
fn a_gpts_page_has_its_text_as_text_with_or_without_the_data() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("text.txt"), HOSTILE.repeat(100)).unwrap();
    json(
        folder,
        "train --model gpt_nano --device cpu --data text.txt --context 12 --batch-size 4 --steps 2 --out run",
    );
    assert!(report(folder, "").1.contains(ESCAPED));
    fs::remove_file(folder.join("text.txt")).unwrap();
    let (result, page) = report(folder, "");
    let text = result["evaluation"]["texts"][0]["text"].as_str().unwrap();
    assert!(text.len() == 320 && page.contains("does not exist"));
}

#[test]
fn a_library_run_has_a_page_with_its_curves_and_settings_even_without_metrics() {
    let directory = tempfile::tempdir().unwrap();
    let (directory, run) = (directory.path(), directory.path().join("run"));
    let mut writer = RunFolder::create(&run, &json!({ "model": "my own" })).unwrap();
    for step in 1..=3 {
        let (epoch, loss, lr) = (1, 1.0 / step as f32, 0.1);
        writer
            .log(&Event::Step {
                step,
                epoch,
                loss,
                lr,
            })
            .unwrap();
    }
    let (result, page) = report(directory, "");
    assert_eq!(
        (&result["steps"], &result["evaluation"]),
        (&3.into(), &Value::Null)
    );
    assert!(page.contains("<polyline") && page.contains("my own") && !page.contains("damaged"));
    assert_refused(directory, "predict run a.png", "a Rust program");

    drop(writer);
    fs::remove_file(run.join("metrics.jsonl")).unwrap();
    let (result, page) = report(directory, "");
    assert!(result["steps"] == 0 && page.contains("no metrics.jsonl"));
}

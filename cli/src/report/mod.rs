//! `smolder report`

mod chart;
mod classes;
mod confusion;
mod curves;
mod masks;
mod memory;
mod metrics;
mod page;
mod samples;
mod slice;
mod summary;
mod task;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use maud::html;
use serde_json::{Value, json};
use smolder_training::RunFolder;

use crate::flags::{DataFlags, InferenceFlags, within};
use crate::output::{Output, note};
use crate::train::parse_stored_path;
use crate::weights::Trained;
use metrics::Metrics;
use task::Findings;

/// Write one self-contained HTML page about a run: its curves, its memory and its predictions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  smolder report runs/photos")]
pub struct Flags {
    /// The folder of a run, which may still be training
    run: PathBuf,
    /// Data of the run's kind [default: what it trained on]
    #[arg(long)]
    data: Option<PathBuf>,
    #[command(flatten)]
    layout: DataFlags,
    /// A file that does not exist yet [default: RUN/report.html, in place of an earlier report]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The most pictures or cases to evaluate [default: 10000 pictures, or 24 cases to segment]
    #[arg(long, value_name = "N", value_parser = within(1, 100_000_000))]
    samples: Option<usize>,
    #[command(flatten)]
    inference: InferenceFlags,
    #[command(flatten)]
    output: Output,
}

pub fn run(flags: &Flags) -> Result<()> {
    flags.inference.limit_loaders();
    let settings: Value = RunFolder::settings(&flags.run)?;
    // `smolder train` writes both keys. A Rust program's run has the settings of its choice.
    let is_from_command = settings["flags"].is_object() && settings["samples_per_step"].is_u64();
    let trained = match Trained::of_run(&flags.run, false) {
        Err(_) if !is_from_command => None,
        trained => Some(trained?),
    };
    let usual = flags.run.join("report.html");
    let out = flags.out.as_ref().unwrap_or(&usual);
    let replaces = *out == usual && page::is_report(out);
    ensure!(
        replaces || out.symlink_metadata().is_err(),
        "--out: {} exists, and a report replaces only an earlier RUN/report.html",
        out.display()
    );

    let metrics = Metrics::read(&flags.run.join("metrics.jsonl"))?;
    let run_data = parse_stored_path(&settings["flags"]["data"]);
    let data = flags.data.as_deref().or(run_data.as_deref());
    let findings = match &trained {
        Some(trained) => task::examine(flags, trained, data)?,
        None => describe_missing_model(flags)?,
    };
    let folder = flags.run.canonicalize()?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let body = html! {
        (summary::header(&name, trained.as_ref(), run_data.as_deref(), &metrics))
        (curves::section(&metrics))
        (memory::section(&settings["memory"]))
        (findings.section)
        (summary::settings(&settings))
    };
    write(out, &page::document(&name, body), replaces)
        .with_context(|| format!("--out: cannot write {}", out.display()))?;

    let result = json!({
        "file": out.to_string_lossy(),
        "steps": metrics.step,
        "evaluation": findings.figures,
        "notes": findings.notes,
    });
    flags
        .output
        .print_lines(&result, [format!("report saved in {}", out.display())])
}

/// The section that replaces the predictions for a run that a Rust program wrote.
fn describe_missing_model(flags: &Flags) -> Result<Findings> {
    let reason = "run.json does not describe a model of the zoo, so there are no predictions";
    ensure!(flags.data.is_none(), "--data: {reason}");
    note(reason);
    Ok(Findings {
        section: html! { section { h2 { "Predictions" } p.note { (reason) "." } } },
        notes: vec![reason.to_owned()],
        ..Findings::default()
    })
}

fn write(path: &Path, page: &str, replaces: bool) -> std::io::Result<()> {
    // Writing over the old one would follow a link to some other file.
    if replaces {
        fs::remove_file(path)?;
    }
    let mut file = File::create_new(path)?;
    // Half a page would stand in the way of the next try.
    file.write_all(page.as_bytes())
        .inspect_err(|_| drop(fs::remove_file(path)))
}

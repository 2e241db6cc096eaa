//! `smolder check`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use smolder_datasets::{Report, check_images_with, check_segmentation_with, check_text_with};
use smolder_zoo::{Entry, Task};

use crate::escape::escape_error;
use crate::flags::{DataFlags, detect_task};
use crate::output::Output;

/// Say what a data set holds, and all that is wrong with it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  smolder check photos")]
pub struct Flags {
    /// Pictures, images with masks, or text, as `train` takes them
    data: PathBuf,
    /// Decides the validation part, where the data has none
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    layout: DataFlags,
    #[command(flatten)]
    output: Output,
}

/// Adds to an error about `data` that it seems meant for another kind of model.
pub fn explain(error: anyhow::Error, data: &Path, model: &Entry) -> anyhow::Error {
    if !error.is::<smolder_datasets::Error>() || !data.exists() || detect_task(data) == model.task {
        return error;
    }
    let mut lines = escape_error(&error);
    lines.0.push(format!(
        "{} is a {} model, and {} looks like {} data",
        model.name,
        model.task,
        data.display(),
        detect_task(data)
    ));
    lines.into()
}

pub fn run(flags: &Flags) -> Result<()> {
    let Flags {
        data,
        seed,
        layout,
        output,
    } = flags;
    let task = layout.resolve_task(data)?;
    let (unit, report) = match task {
        Task::Segmentation => {
            let options = layout.to_segmentation_options(*seed, false);
            ("cases", check_segmentation_with(data, &options))
        }
        Task::Language => (
            "characters",
            check_text_with(data, layout.val_data.as_deref()),
        ),
        Task::Classification => {
            let options = layout.to_image_options(*seed, false);
            ("images", check_images_with(data, &options))
        }
    };
    let Report {
        classes,
        train,
        val,
        per_class,
        problems,
    } = report.unwrap_or_else(|error| Report {
        problems: vec![error.into()],
        ..Report::default()
    });

    let counts = || classes.iter().zip(&per_class);
    let result = json!({
        "task": task,
        "classes": classes,
        "train": train,
        "val": val,
        "per_class": counts().map(|(name, [train, val])| json!({ "class": name, "train": train, "val": val })).collect::<Vec<_>>(),
        "problems": problems.iter().map(|problem| json!({ "file": problem.file.to_string_lossy(), "message": problem.message, "fatal": problem.fatal })).collect::<Vec<_>>(),
    });
    let mut lines = vec![format!(
        "{task}: {} classes, {train} training and {val} validation {unit}",
        classes.len()
    )];
    lines.extend(counts().map(|(name, [train, val])| format!("{train:9}{val:9}  {name}")));
    lines.extend(problems.iter().map(|problem| {
        let kind = if problem.fatal { "error" } else { "warning" };
        format!("{kind}: {}: {}", problem.file.display(), problem.message)
    }));
    output.print_lines(&result, lines)?;
    let fatal = problems.iter().filter(|problem| problem.fatal).count();
    ensure!(
        fatal == 0,
        "{}: {fatal} problem(s) would stop a run",
        data.display()
    );
    Ok(())
}

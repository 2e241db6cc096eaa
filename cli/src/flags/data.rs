//! The flags that state what a data layout leaves open.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use serde_json::Value;
use smolder_datasets::{
    IgnoreLabel, ImageOptions, SegmentationOptions, TextOptions, Tokenizer, is_segmentation,
    is_text,
};
use smolder_zoo::{Entry, Task};

use crate::pictures::is_built_in;
use crate::train::parse_stored_path;

#[derive(Clone, Default, clap::Args)]
pub struct DataFlags {
    /// The task, where the model and the data do not settle it
    #[arg(long, ignore_case = true)]
    task: Option<TaskFlag>,
    /// Validation data, in place of the data's own validation split or a held-out part
    #[arg(long, value_name = "PATH")]
    pub val_data: Option<PathBuf>,
    /// The directory of the masks that belong to the images in the data
    #[arg(long, value_name = "PATH")]
    pub masks: Option<PathBuf>,
    /// The header of the table column that holds the labels
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// The mask value that is left out of the loss, Dice and predictions [default: the `ignore`
    /// label of dataset.json, or 255 beside the labels 0 to N]
    #[arg(long, value_name = "N|none", allow_negative_numbers = true)]
    ignore_label: Option<IgnoreLabel>,
    /// Read masks as binary, with the foreground from this gray level
    #[arg(long, value_name = "N")]
    mask_threshold: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TaskFlag {
    /// One class for each image
    Classification,
    /// Any number of classes for each image (not implemented yet)
    MultiLabel,
    /// A number for each image (not implemented yet)
    Regression,
    /// A class for each pixel or voxel
    Segmentation,
    /// The next token of a text
    Language,
}

impl TaskFlag {
    fn to_task(self) -> Result<Task> {
        let name = match self {
            Self::Classification => return Ok(Task::Classification),
            Self::Segmentation => return Ok(Task::Segmentation),
            Self::Language => return Ok(Task::Language),
            Self::MultiLabel => "multi-label",
            Self::Regression => "regression",
        };
        bail!(
            "--task {name} is not implemented yet: the available tasks are classification, \
             segmentation and language"
        )
    }
}

/// Returns the task that the files at `data_path` look like.
pub fn detect_task(data_path: &Path) -> Task {
    match () {
        () if is_segmentation(data_path) => Task::Segmentation,
        () if is_text(data_path) => Task::Language,
        () => Task::Classification,
    }
}

impl DataFlags {
    /// Iterates over the given flags that apply to one task only, with that task.
    fn list_task_flags(&self) -> impl Iterator<Item = (&'static str, Task)> {
        let flags = [
            self.label_column
                .as_ref()
                .map(|_| ("--label-column", Task::Classification)),
            self.masks.as_ref().map(|_| ("--masks", Task::Segmentation)),
            self.ignore_label
                .map(|_| ("--ignore-label", Task::Segmentation)),
            self.mask_threshold
                .map(|_| ("--mask-threshold", Task::Segmentation)),
        ];
        flags.into_iter().flatten()
    }

    /// Returns the task that the flags state or imply, or else that the data looks like.
    pub fn resolve_task(&self, data_path: &Path) -> Result<Task> {
        let stated = self.task.map(TaskFlag::to_task).transpose()?;
        let implied = self.list_task_flags().next().map(|(_, task)| task);
        let task = stated.or(implied).unwrap_or_else(|| detect_task(data_path));
        self.validate(task, data_path, &format!("the task {task}"))?;
        Ok(task)
    }

    /// Fails if a flag does not apply to `model`, or to the data at `data_path`.
    pub fn check_model(&self, model: &Entry, data_path: &Path) -> Result<()> {
        let subject = format!("{}, a {} model", model.name, model.task);
        self.validate(model.task, data_path, &subject)
    }

    fn validate(&self, task: Task, data_path: &Path, subject: &str) -> Result<()> {
        if let Some(stated) = self.task.map(TaskFlag::to_task).transpose()? {
            ensure!(
                stated == task,
                "--task {stated} does not apply to {subject}"
            );
        }
        for (flag, flag_task) in self.list_task_flags() {
            ensure!(flag_task == task, "{flag} does not apply to {subject}");
        }
        ensure!(
            !is_built_in(data_path) || (self.val_data.is_none() && self.label_column.is_none()),
            "--val-data and --label-column do not apply to {}",
            data_path.display()
        );
        Ok(())
    }

    /// Fills the flags that are not given from the `flags` of a run's `run.json`. Its paths apply
    /// only if `data_path` is the run's own data. The run's case format holds its mask flags.
    pub fn with_stored(&self, stored: &Value, data_path: &Path) -> Self {
        let resolve = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let is_own_data = parse_stored_path(&stored["data"])
            .is_some_and(|path| resolve(&path) == resolve(data_path));
        let get_path = |key: &str| parse_stored_path(&stored[key]).filter(|_| is_own_data);
        let stored_task = || TaskFlag::from_str(stored["task"].as_str()?, true).ok();
        let stored_column = || stored["label-column"].as_str().map(str::to_owned);
        Self {
            task: self.task.or_else(stored_task),
            val_data: self.val_data.clone().or_else(|| get_path("val-data")),
            masks: self.masks.clone().or_else(|| get_path("masks")),
            label_column: self.label_column.clone().or_else(stored_column),
            ..self.clone()
        }
    }

    pub fn to_image_options(&self, seed: u64, skip_bad: bool) -> ImageOptions {
        ImageOptions {
            seed,
            skip_bad,
            val_data: self.val_data.clone(),
            label_column: self.label_column.clone(),
            is_single_label: self.task == Some(TaskFlag::Classification),
            ..ImageOptions::default()
        }
    }

    pub fn to_segmentation_options(&self, seed: u64, skip_bad: bool) -> SegmentationOptions {
        SegmentationOptions {
            seed,
            skip_bad,
            val_data: self.val_data.clone(),
            masks: self.masks.clone(),
            ignore_label: self.ignore_label.unwrap_or_default(),
            mask_threshold: self.mask_threshold,
            ..SegmentationOptions::default()
        }
    }

    pub fn to_text_options(&self, tokenizer: Option<Tokenizer>, skip_bad: bool) -> TextOptions {
        TextOptions {
            tokenizer,
            skip_bad,
            val_data: self.val_data.clone(),
        }
    }
}

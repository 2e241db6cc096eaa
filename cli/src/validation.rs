//! The samples of a data set that a run's model may be scored on.

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use smolder_datasets::{
    ImageData, ImageOptions, SegmentationData, SegmentationOptions, Split, SplitMode, SplitSummary,
    TextData,
};
use smolder_training::RunFolder;
use smolder_zoo::Task;

use crate::flags::DataFlags;
use crate::pictures;
use crate::stored_split::{SPLIT_FILE, SplitSource};
use crate::weights::Trained;

/// Opens data with a run's classes, so that `val` holds only samples that it did not train on.
pub struct Source<'a> {
    trained: &'a Trained,
    path: &'a Path,
    layout: DataFlags,
    skip_bad: bool,
    split: Split,
    /// Of the data that was opened last.
    summary: RefCell<SplitSummary>,
}

impl<'a> Source<'a> {
    pub fn new(
        run_directory: &Path,
        trained: &'a Trained,
        path: &'a Path,
        layout: &DataFlags,
        skip_bad: bool,
    ) -> Result<Self> {
        let settings: Value = RunFolder::settings(run_directory)?;
        let layout = layout.with_stored(&settings["flags"], path);
        let source = SplitSource::open(run_directory)?;
        let split = source.load_for_exclusion(path, layout.val_data.as_deref())?;
        let split = split.with_context(|| {
            format!(
                "{} has changed since the run trained on it, and the run has no {SPLIT_FILE} to \
                 identify its training samples. Restore the data, or name data that it never saw",
                path.display()
            )
        })?;
        Ok(Self {
            trained,
            path,
            layout,
            skip_bad,
            split,
            summary: RefCell::default(),
        })
    }

    pub fn open_images(&self) -> Result<ImageData> {
        let run = &self.trained.description;
        let options = ImageOptions {
            classes: Some(run.classes.clone()),
            ..self.layout.to_image_options(run.seed, self.skip_bad)
        };
        let images = pictures::open(self.path, &options, SplitMode::Evaluate(&self.split))?;
        self.summary.replace(images.summary.clone());
        Ok(images)
    }

    pub fn open_cases(&self) -> Result<SegmentationData> {
        let run = &self.trained.description;
        let options = SegmentationOptions {
            labels: Some(run.labels.clone()),
            format: Some(run.case_format.clone()),
            ..self.layout.to_segmentation_options(run.seed, self.skip_bad)
        };
        let mode = SplitMode::Evaluate(&self.split);
        let cases = SegmentationData::open_split(self.path, &options, mode)?;
        self.summary.replace(cases.summary.clone());
        Ok(cases.with_preprocessing(&run.parse_scan_preprocessing()?)?)
    }

    pub fn open_text(&self) -> Result<TextData> {
        let tokenizer = Some(self.trained.tokenizer()?);
        let options = self.layout.to_text_options(tokenizer, self.skip_bad);
        let text = TextData::open_split(self.path, &options, SplitMode::Evaluate(&self.split))?;
        self.summary.replace(text.summary.clone());
        Ok(text)
    }

    /// Returns whether the opened data has samples to score that are not in the run's split.
    pub fn has_new_samples(&self) -> bool {
        self.summary.borrow().new_count > 0
    }

    /// Returns the counts of the opened data, as a sentence.
    pub fn describe_counts(&self) -> String {
        let (summary, unit) = (self.summary.borrow(), self.get_unit());
        format!(
            "{} of the run's validation {unit} and {} new {unit} are scored; {} that it trained on are not",
            summary.own_count, summary.new_count, summary.excluded_count
        )
    }

    /// Returns the counts of the opened data, with their unit.
    pub fn serialize_counts(&self) -> Value {
        let mut counts = json!(*self.summary.borrow());
        counts["unit"] = self.get_unit().into();
        counts
    }

    fn get_unit(&self) -> &'static str {
        match self.trained.entry.task {
            Task::Classification => "images",
            Task::Segmentation => "cases",
            Task::Language => "characters",
        }
    }
}

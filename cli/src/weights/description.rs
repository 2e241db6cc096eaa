//! What a run knows of its model and its data.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use smolder_datasets::{CaseFormat, PatchSize, ScanPreprocessing, Tokenizer};
use smolder_training::{RunFolder, SlidingWindow};
use smolder_zoo::{Entry, Metadata, Preprocessing, Sizes, Task};

/// What `run.json` says of the model and of its data.
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub model: String,
    pub sizes: Sizes,
    /// As [`Metadata::shape`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<usize>>,
    /// Whether a classifier's training images are mirrored. In format 1, which lacks it, every
    /// random crop of a flippable data set is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flip: Option<bool>,
    /// Their names, in the order of the model's outputs. A language model has a tokenizer instead.
    pub classes: Vec<String>,
    /// The value that stands for each class in a mask.
    pub labels: Vec<i64>,
    /// A classifier's.
    pub preprocessing: Option<Preprocessing>,
    /// As [`Metadata::unet`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unet: Option<smolder_zoo::UNetLayout>,
    /// As [`Metadata::scan_preprocessing`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scan_preprocessing: Option<serde_json::Value>,
    /// How a U-Net's images and masks are decoded.
    #[serde(default = "CaseFormat::format_1", skip_serializing_if = "is_absent")]
    pub case_format: CaseFormat,
    /// The rows of a GPT's position table, which loaded weights can make longer than its context.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position_count: Option<usize>,
    pub batch_size: NonZeroUsize,
    /// It decides the held-out part of the data.
    pub seed: u64,
    /// Of the training and the validation part.
    pub fingerprints: [u32; 2],
    /// Of the contents of some training pictures.
    pub spot_checks: Vec<u32>,
    /// In the training and the validation part.
    pub samples: [usize; 2],
    /// The files that were left out of them as bad.
    pub skipped: usize,
}

/// Whether `format` is the one that applies when none is stored.
fn is_absent(format: &CaseFormat) -> bool {
    *format == CaseFormat::format_1()
}

impl Description {
    /// Reads and validates the `run.json` in `run_directory`, and finds its model.
    pub fn read(run_directory: &Path) -> Result<(&'static Entry, Self)> {
        let (description, run) = (
            RunFolder::settings::<Self>(run_directory)?,
            run_directory.display(),
        );
        let entry = smolder_zoo::find(&description.model).with_context(|| run.to_string())?;
        (description.validate(entry))
            .map_err(|cause| anyhow!("{run}: run.json does not fit {}: {cause}", entry.name))?;
        Ok((entry, description))
    }

    /// Returns what the run's weights files and exports store.
    pub fn to_metadata(&self, tokenizer: Option<&Tokenizer>) -> Metadata {
        Metadata {
            model: self.model.clone(),
            sizes: self.sizes,
            shape: self.shape.clone(),
            preprocessing: self.preprocessing.clone(),
            unet: self.unet,
            scan_preprocessing: self.scan_preprocessing.clone(),
            case_format: (!is_absent(&self.case_format))
                .then(|| serde_json::json!(self.case_format)),
            classes: self.classes.clone(),
            labels: self.labels.clone(),
            tokenizer: tokenizer.map(|it| String::from_utf8_lossy(&it.to_bytes()).into_owned()),
            split: None,
        }
    }

    /// As [`Metadata::input_shape`].
    pub fn input_shape(&self, axes: usize) -> Vec<usize> {
        self.to_metadata(None).input_shape(axes)
    }

    pub fn sliding_window(&self, batch_size: NonZeroUsize) -> SlidingWindow<PatchSize> {
        let Sizes {
            channels, classes, ..
        } = self.sizes;
        let side = PatchSize::from(&self.input_shape(3)[..]);
        SlidingWindow {
            side,
            batch_size,
            channels,
            classes,
        }
    }

    /// Returns how a U-Net's inputs are preprocessed.
    pub fn parse_scan_preprocessing(&self) -> Result<ScanPreprocessing> {
        Ok(ScanPreprocessing::from_json(
            self.scan_preprocessing.as_ref(),
        )?)
    }

    fn validate(&self, entry: &Entry) -> Result<(), String> {
        self.to_metadata(None).validate(entry)?;
        let (has_classes, channels) = (!self.classes.is_empty(), self.sizes.channels);
        let (is_valid, requirement) = match entry.task {
            Task::Classification => (
                has_classes && self.preprocessing.is_some() && matches!(channels, 1 | 3),
                "a classifier needs `classes`, `preprocessing`, and 1 or 3 channels",
            ),
            Task::Segmentation => (
                has_classes && !self.labels.is_empty(),
                "a U-Net needs `classes` and `labels`",
            ),
            Task::Language => (
                (self.position_count).is_none_or(|count| count >= self.sizes.size),
                "`position_count` must be at least the context",
            ),
        };
        is_valid.then_some(()).ok_or_else(|| requirement.to_owned())
    }
}

//! What a weights file says about its model's inputs and outputs.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::file::{self, Header, unreadable};
use super::{config, sizes, transformers};
use crate::{Entry, Error, Preprocessing, Sizes, Task};

/// Bounds what a damaged header can make a reader allocate.
const MAX_CLASSES: usize = 1 << 24;
const MAX_CHANNELS: usize = 1 << 16;
const MAX_IMAGE_SIZE: usize = 8192;

/// What is needed to use a model's weights: its name, input size, preprocessing and classes.
/// Smolder stores it in every weights file that it writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metadata {
    /// The [`Entry::name`] of the model.
    pub model: String,
    /// For a language model, `size` is the training context. Its position table may be longer.
    pub sizes: Sizes,
    /// The side of each axis of an image or a patch, outermost first, unless they are all equal.
    /// `sizes.size` is the longest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<usize>>,
    /// A classifier's preprocessing, if it is known.
    pub preprocessing: Option<Preprocessing>,
    /// A U-Net's strides and normalization. `None` is four levels with BatchNorm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unet: Option<crate::UNetLayout>,
    /// A U-Net's preprocessing, which `smolder_datasets::ScanPreprocessing::from_json` parses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scan_preprocessing: Option<serde_json::Value>,
    /// A U-Net's serialized `smolder_datasets::CaseFormat`. Without one, that of format 1 applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub case_format: Option<serde_json::Value>,
    /// The class name of each output, or empty if the names are unknown.
    pub classes: Vec<String>,
    /// The mask value of each output of a segmentation model, or empty if they are unknown.
    pub labels: Vec<i64>,
    /// The contents of a language model's `tokenizer.json`, if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<String>,
    /// Hashes of the data that the weights were trained on, as an anonymized `Split` in JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<String>,
}

impl Metadata {
    /// Creates metadata with only the model's name and `sizes`.
    pub fn new(entry: &Entry, sizes: Sizes) -> Self {
        Self {
            model: entry.name.to_owned(),
            sizes,
            shape: None,
            preprocessing: None,
            unet: None,
            scan_preprocessing: None,
            case_format: None,
            classes: Vec::new(),
            labels: Vec::new(),
            tokenizer: None,
            split: None,
        }
    }

    /// Returns the side of each of the model's [`axes`](Entry::axes), outermost first.
    pub fn input_shape(&self, axes: usize) -> Vec<usize> {
        (self.shape.clone()).unwrap_or_else(|| vec![self.sizes.size; axes])
    }

    /// Checks that the fields are in range and agree with each other.
    ///
    /// # Errors
    /// A description of the first field that does not.
    pub fn validate(&self, entry: &Entry) -> Result<(), String> {
        let Sizes {
            classes,
            channels,
            size,
            ..
        } = self.sizes;
        let max_size = match entry.task {
            Task::Language => MAX_CLASSES,
            _ => MAX_IMAGE_SIZE,
        };
        for (name, value, min, max) in [
            ("number of classes", classes, 1, MAX_CLASSES),
            ("number of channels", channels, 1, MAX_CHANNELS),
            ("input size", size, entry.least_size, max_size),
        ] {
            if !(min..=max).contains(&value) {
                return Err(format!("the {name} is {value}, expected {min} to {max}"));
            }
        }
        let shape = self.input_shape(entry.axes);
        if !entry.accepts_shape(&shape) || shape.iter().max() != Some(&size) {
            return Err(format!(
                "the input shape is {shape:?}, expected {} sides from {} to {size}",
                entry.axes, entry.least_size
            ));
        }
        for (name, count) in [("names", self.classes.len()), ("labels", self.labels.len())] {
            if count != 0 && count != classes {
                return Err(format!("there are {count} {name} for {classes} classes"));
            }
        }
        (self.preprocessing.as_ref()).map_or(Ok(()), |it| it.validate(self.sizes))
    }
}

/// Returns the metadata in `file` itself, or that in the `run.json` beside a format-1 run file.
fn read_stored(file: &Path, header: &Header) -> Result<Option<Metadata>, Error> {
    let Some(smolder) = &header.smolder else {
        return Ok(None);
    };
    let value: serde_json::Value =
        (smolder.parse_metadata()).map_err(|cause| unreadable(file, cause))?;
    // A library user's run stores settings and metadata of any form, so neither is required to parse.
    if !value.is_null() {
        return Ok(serde_json::from_value(value).ok());
    }
    let settings = file::read_optional_text(&file.with_file_name("run.json"))?;
    Ok(settings.and_then(|json| serde_json::from_str(&json).ok()))
}

/// Returns the metadata of `file`, whose `model` may name another entry than `entry`.
pub(crate) fn read(entry: &Entry, file: &Path) -> Result<Metadata, Error> {
    let header = file::read_header(file)?;
    let stored = read_stored(file, &header)?;
    let shapes = transformers::with_own_keys(header.shapes);
    let defaults = stored.as_ref().map_or(entry.sizes, |stored| stored.sizes);
    let mut sizes = sizes::infer_sizes(entry, &shapes, defaults);
    let has_head = shapes.contains_key(&entry.head_weight_key());
    let validate = |metadata: Metadata| match metadata.validate(entry) {
        Err(cause) if metadata.model == entry.name => Err(unreadable(
            file,
            format_args!("its header is invalid: {cause}"),
        )),
        _ => Ok(metadata),
    };
    let mut metadata = match stored {
        Some(stored) => {
            // A language model's position table may be longer than its training context.
            sizes.size = sizes.size.min(stored.sizes.size);
            validate(Metadata { sizes, ..stored })?
        }
        None => {
            let mut metadata = validate(Metadata::new(entry, sizes))?;
            config::apply(entry, file, has_head, &mut metadata)?;
            metadata
        }
    };
    if entry.task == Task::Language && metadata.tokenizer.is_none() {
        metadata.tokenizer = file::read_optional_text(&file.with_file_name("tokenizer.json"))?;
    }
    Ok(metadata)
}

/// Returns the model that the metadata in `file`, or the `config.json` beside it, names.
///
/// # Errors
/// If the file cannot be read, names no model, or names one that is not in the zoo.
pub fn identify_model(file: &Path) -> Result<&'static Entry, Error> {
    let name = match read_stored(file, &file::read_header(file)?)? {
        Some(stored) => Some(stored.model),
        None => config::read_architecture(file)?,
    };
    crate::find(&name.ok_or_else(|| Error::UnnamedModel(file.to_owned()))?)
}

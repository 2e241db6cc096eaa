//! The `config.json` that timm or transformers saves beside a weights file.

mod timm;
mod transformers;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use smolder_layers::Normalization;

use super::Metadata;
use super::file::{read_optional_text, unreadable};
use crate::{Entry, Error, Task};

const CONFIG: &str = "config.json";

enum Config {
    Timm(timm::Config),
    Transformers(transformers::Config),
}

fn read_json<T: DeserializeOwned>(file: &Path) -> Result<Option<T>, Error> {
    let parse = |text: String| serde_json::from_str(&text).map_err(|cause| unreadable(file, cause));
    read_optional_text(file)?.map(parse).transpose()
}

/// Returns `None` if `file` does not exist, or is another program's configuration.
fn read_config(file: &Path) -> Result<Option<Config>, Error> {
    // Another program's file need not be strict JSON: Python writes `NaN`, for example.
    let names_model = |text: &String| {
        ["\"architecture\"", "\"model_type\""]
            .iter()
            .any(|key| text.contains(key))
    };
    let Some(text) = read_optional_text(file)?.filter(names_model) else {
        return Ok(None);
    };
    let json: Value = serde_json::from_str(&text).map_err(|cause| unreadable(file, cause))?;
    let config = if json["architecture"].is_string() {
        timm::Config::parse(&json).map(Config::Timm)
    } else if json["model_type"].is_string() {
        transformers::Config::deserialize(&json).map(Config::Transformers)
    } else {
        return Ok(None);
    };
    config.map(Some).map_err(|cause| unreadable(file, cause))
}

/// Returns the name of the model that the configuration beside `weights` describes.
pub(super) fn read_architecture(weights: &Path) -> Result<Option<String>, Error> {
    let config = read_config(&weights.with_file_name(CONFIG))?;
    Ok(config.map(|config| match config {
        Config::Timm(config) => config.architecture,
        Config::Transformers(config) => config.find_model_name(),
    }))
}

/// Adds to `metadata` what the configuration beside `weights` says.
pub(super) fn apply(
    entry: &Entry,
    weights: &Path,
    has_head: bool,
    metadata: &mut Metadata,
) -> Result<(), Error> {
    // Neither library has a segmentation model of the zoo.
    if entry.task == Task::Segmentation {
        return Ok(());
    }
    let file = weights.with_file_name(CONFIG);
    match read_config(&file)? {
        Some(Config::Timm(config)) => {
            (config.apply(metadata)).map_err(|cause| unreadable(&file, cause))?;
        }
        Some(Config::Transformers(config)) => config.apply(metadata, &file)?,
        None => return Ok(()),
    }
    // transformers gives unnamed classes these names, also when it saves a timm model.
    let is_placeholder = |(index, name): (usize, &String)| *name == format!("LABEL_{index}");
    if !has_head || metadata.classes.iter().enumerate().all(is_placeholder) {
        metadata.classes.clear();
    }
    if metadata.model == entry.name {
        metadata.validate(entry).map_err(|cause| {
            let weights = weights.display();
            unreadable(&file, format_args!("it does not fit {weights}: {cause}"))
        })?;
    }
    Ok(())
}

/// Class names, as a list or by index.
#[derive(Deserialize)]
#[serde(untagged)]
enum ClassNames {
    List(Vec<String>),
    ByIndex(BTreeMap<String, String>),
}

impl ClassNames {
    /// Returns `class_count` names, or more if an index is out of range. An index without a name
    /// is named by its number.
    fn into_list(self, class_count: usize) -> Vec<String> {
        match self {
            Self::List(names) => names,
            Self::ByIndex(mut names) => {
                let indices = (0..class_count).map(|index| index.to_string());
                let indexed = indices.map(|index| names.remove(&index).unwrap_or(index));
                let indexed: Vec<_> = indexed.collect();
                indexed.into_iter().chain(names.into_values()).collect()
            }
        }
    }
}

/// A mean or a standard deviation: one value for all channels, or one for each.
#[derive(Deserialize)]
#[serde(untagged)]
enum ChannelValues {
    Scalar(f32),
    List(Vec<f32>),
}

impl ChannelValues {
    /// Values for another number of channels are averaged, as in timm's `resolve_input_data_config`.
    fn broadcast(self, channels: usize) -> Vec<f32> {
        match self {
            Self::List(values) if values.len() == channels => values,
            Self::List(values) => vec![values.iter().sum::<f32>() / values.len() as f32; channels],
            Self::Scalar(value) => vec![value; channels],
        }
    }
}

fn build_normalization(mean: ChannelValues, std: ChannelValues, channels: usize) -> Normalization {
    Normalization {
        mean: mean.broadcast(channels),
        deviation: std.broadcast(channels),
    }
}

fn require_square(field: &str, height: usize, width: usize) -> Result<usize, String> {
    (height == width).then_some(height).ok_or_else(|| {
        format!("`{field}` is {height}x{width}, but only square inputs are supported")
    })
}

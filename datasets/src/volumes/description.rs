//! The label names and channel names in `dataset.json`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::Error;
use crate::walk::{children, is_named};

/// What a data set's `dataset.json` says. It is empty if there is none.
#[derive(Default)]
pub(super) struct Description {
    /// The name of each label value.
    pub label_names: BTreeMap<i64, String>,
    /// In the order of the channels.
    pub channel_names: Vec<String>,
}

impl Description {
    pub(super) fn read(root: &Path) -> Result<Self, Error> {
        let files = children(root)?.files;
        let Some(file) = files.iter().find(|file| is_named(file, &["dataset.json"])) else {
            return Ok(Self::default());
        };
        let bytes = fs::read(file).map_err(|cause| Error::io(file, cause))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let json: Value =
            serde_json::from_str(&text).map_err(|error| Error::decode(file, error))?;
        let channels = json.get("channel_names").unwrap_or(&json["modality"]);
        Ok(Self {
            label_names: parse_names(&json["labels"]),
            channel_names: parse_names(channels).into_values().collect(),
        })
    }

    /// Returns the label that nnU-Net excludes from training and evaluation.
    pub(super) fn get_ignore_label(&self) -> Option<i64> {
        let mut names = self.label_names.iter();
        Some(
            *names
                .find(|(_, name)| name.eq_ignore_ascii_case("ignore"))?
                .0,
        )
    }
}

/// The Decathlon maps numbers to names, and nnU-Net's `labels` names to numbers.
fn parse_names(object: &Value) -> BTreeMap<i64, String> {
    let parse_entry = |(key, value): (&String, &Value)| match (key.parse(), value) {
        (Ok(number), Value::String(name)) => Some((number, name.clone())),
        (_, Value::String(number)) => Some((number.parse().ok()?, key.clone())),
        _ => Some((value.as_i64()?, key.clone())),
    };
    let entries = object.as_object().into_iter().flatten();
    entries.filter_map(parse_entry).collect()
}

//! The decisions about how a data set's files are decoded, which a run stores.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::nifti::is_nifti;
use super::pairing::without_extension;
use super::tiff::is_stack;

/// Selects the mask value that is excluded from the loss, the Dice score and predictions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IgnoreLabel {
    /// The label named `ignore` in `dataset.json`, or else 255 if the others are 0 to N, N ≥ 1.
    #[default]
    Auto,
    /// Every value is a class.
    None,
    /// This value. In color masks it is `0xRRGGBB`.
    Value(i64),
}

impl FromStr for IgnoreLabel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = match text.strip_prefix('#') {
            _ if text.eq_ignore_ascii_case("none") => return Ok(Self::None),
            _ if text.eq_ignore_ascii_case("auto") => return Ok(Self::Auto),
            Some(digits) if digits.len() == 6 => i64::from_str_radix(digits, 16),
            _ => text.parse(),
        };
        let expected = "expected an integer, a color such as #e0e0c0, or `none`";
        value.map(Self::Value).map_err(|_| expected.to_owned())
    }
}

impl fmt::Display for IgnoreLabel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::None => formatter.write_str("none"),
            Self::Value(value) => value.fmt(formatter),
        }
    }
}

/// How the files of a case are decoded, and how predicted masks are encoded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CaseFormat {
    /// Whether the rules of run format 1 apply: a TIFF is its first page in RGB, alpha is dropped,
    /// every NIfTI file has three axes, and split names must match exactly.
    pub is_format_1: bool,
    /// Whether most cases are NIfTI volumes, so that a file of one slice is a volume too.
    pub has_nifti_volumes: bool,
    /// The suffix of each channel's file name, if a case has several files.
    pub channel_suffixes: Vec<String>,
    /// The mask value that belongs to no class.
    pub ignore_label: Option<i64>,
    /// The level from which a pixel of a binary mask is foreground.
    pub mask_threshold: Option<f64>,
    /// The label of the thresholded foreground, if a trained model determines it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub foreground_label: Option<i64>,
    /// For color masks, the `0xRRGGBB` color of each label.
    pub colors: Vec<i64>,
    /// For masks with a palette, each index that occurs and its `0xRRGGBB` color.
    pub palette: Vec<(i64, i64)>,
}

impl CaseFormat {
    /// Returns the format of runs and weights that store none.
    pub fn format_1() -> Self {
        Self {
            is_format_1: true,
            ..Self::default()
        }
    }

    /// Describes what differs from one image file with plain labels, if anything does.
    pub fn describe(&self) -> Option<String> {
        let suffixes = self.channel_suffixes.join(", ");
        let parts = [
            (!suffixes.is_empty()).then(|| format!("channels from the files {suffixes}")),
            (!self.colors.is_empty()).then(|| "a class for each mask color".to_owned()),
            (self.mask_threshold).map(|level| format!("masks are foreground from level {level}")),
            (self.ignore_label).map(|value| format!("label {} is ignored", self.name_value(value))),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| parts.join("; "))
    }

    /// Replaces the channel files of each case among `files` by the file of its first channel.
    pub fn group_channel_files(&self, files: &[PathBuf]) -> Vec<PathBuf> {
        let mut visited = BTreeSet::new();
        let first_files = files.iter().filter_map(|file| {
            let mut channel_files = self.list_channel_files(file);
            let is_grouped = channel_files.len() > 1;
            let first_file = channel_files.swap_remove(0);
            (!is_grouped || visited.insert(first_file.clone())).then_some(first_file)
        });
        first_files.collect()
    }

    /// Returns the file name of the mask that is predicted for the image `file`.
    pub fn get_mask_name(&self, file: &Path) -> PathBuf {
        let name = match self.split_channel_name(file) {
            Some(("", extension)) => {
                let file = std::path::absolute(file).unwrap_or_default();
                let directory = file.parent().and_then(Path::file_name).unwrap_or_default();
                format!("{}{extension}", directory.display()).into()
            }
            Some((case, extension)) => format!("{case}{extension}").into(),
            None => PathBuf::from(file.file_name().unwrap_or_default()),
        };
        match () {
            () if is_nifti(file) => name,
            () if !self.is_format_1 && is_stack(file) => name.with_extension("tif"),
            () => without_extension(&name).with_added_extension("png"),
        }
    }

    /// Returns the files of the case that `file` belongs to, in the order of their channels.
    pub(super) fn list_channel_files(&self, file: &Path) -> Vec<PathBuf> {
        let Some((case, extension)) = self.split_channel_name(file) else {
            return vec![file.to_owned()];
        };
        let to_path = |suffix| file.with_file_name(format!("{case}{suffix}{extension}"));
        self.channel_suffixes.iter().map(to_path).collect()
    }

    /// Returns what precedes and what follows the channel suffix in the name of `file`.
    fn split_channel_name<'a>(&self, file: &'a Path) -> Option<(&'a str, &'a str)> {
        let name = file.file_name()?.to_str()?;
        let stem_length = without_extension(Path::new(name)).as_os_str().len();
        let (stem, extension) = name.split_at_checked(stem_length)?;
        let mut suffixes = self.channel_suffixes.iter();
        let case = suffixes.find_map(|suffix| stem.strip_suffix(suffix.as_str()))?;
        Some((case, extension))
    }

    /// Formats a mask value as a color or as a number, whichever the masks hold.
    pub(super) fn name_value(&self, value: i64) -> String {
        match self.colors.is_empty() {
            true => value.to_string(),
            false => name_color(value),
        }
    }

    /// Returns the label of the foreground of thresholded masks.
    pub(super) fn get_foreground_label(&self) -> i64 {
        let is_8_bit = self.mask_threshold.is_some_and(|level| level > 1.0);
        match self.foreground_label {
            Some(label) => label,
            None if is_8_bit && self.ignore_label != Some(255) => 255,
            None => 1,
        }
    }
}

pub(super) fn name_color(color: i64) -> String {
    format!("#{color:06x}")
}

//! The values of one mask, and their conversion to labels and classes.

use super::format::{CaseFormat, name_color};
use super::raster::unpack_color;

/// The most labels of a data set, so that a class takes a byte.
pub(super) const MAX_LABELS: usize = 256;

/// The class of voxels with the ignore label. In a data set of 256 labels it is an ordinary class.
pub const IGNORED_CLASS: u8 = u8::MAX;

/// Stands for the ignore label in the result of [`MaskValues::to_labels`].
pub(super) const IGNORED_LABEL: i64 = i64::MIN;

/// The remedy for masks whose values were interpolated or compressed.
pub(super) const THRESHOLD_HINT: &str = "if the masks are binary, pass --mask-threshold with the level from which a pixel is foreground";

/// A mask saved with a slope misses its whole numbers by up to half of that slope.
const ROUNDING: f64 = 0.01;

/// Multiplies an 8-bit gray level into its `0xRRGGBB` color.
const GRAY: i64 = 0x01_01_01;

/// What the values of a mask are.
#[derive(Clone, Default, PartialEq)]
pub(super) enum ValueKind {
    /// Gray levels, or the numbers of a NIfTI file.
    #[default]
    Levels,
    /// Palette indices, with the color of each of [`MaskValues::values`].
    Indices(Vec<i64>),
    /// `0xRRGGBB` colors.
    Colors,
}

/// The distinct values of a mask, in the order of their first occurrence.
#[derive(Clone, Default)]
pub(super) struct MaskValues {
    pub values: Vec<i64>,
    pub kind: ValueKind,
    /// The highest gray level before any threshold, and at least 0.
    pub max_level: f64,
    /// The file's whole palette, including unused entries.
    palette: Vec<[u8; 3]>,
}

impl MaskValues {
    /// Returns the color of each value.
    pub(super) fn to_colors(&self) -> Result<Vec<i64>, String> {
        let to_color = |&level| match level {
            0..256 => Ok(level * GRAY),
            _ => Err(format!(
                "the masks are in color, but this has the gray level {level}"
            )),
        };
        match &self.kind {
            ValueKind::Levels => self.values.iter().map(to_color).collect(),
            ValueKind::Indices(colors) => Ok(colors.clone()),
            ValueKind::Colors => Ok(self.values.clone()),
        }
    }

    /// Returns the palette entries in use, apart from the ignore label's and those of a gray ramp.
    pub(super) fn list_palette(&self, format: &CaseFormat) -> Vec<(i64, i64)> {
        let ValueKind::Indices(colors) = &self.kind else {
            return Vec::new();
        };
        let entries = self.values.iter().copied().zip(colors.iter().copied());
        let is_ramp = entries.clone().all(|(index, color)| color == index * GRAY);
        (entries.filter(|&(index, _)| !is_ramp && Some(index) != format.ignore_label)).collect()
    }

    /// Returns the label of each value, or [`IGNORED_LABEL`].
    pub(super) fn to_labels(&self, format: &CaseFormat) -> Result<Vec<i64>, String> {
        let is_ignored = |value| Some(value) == format.ignore_label;
        if !format.colors.is_empty() && format.mask_threshold.is_none() {
            let to_label = |color| match format.colors.iter().position(|&known| known == color) {
                _ if is_ignored(color) => Ok(IGNORED_LABEL),
                Some(label) => Ok(label as i64),
                None => Err(format!(
                    "the color {} is not among those of the training set's color masks",
                    name_color(color)
                )),
            };
            return self.to_colors()?.into_iter().map(to_label).collect();
        }
        if self.kind == ValueKind::Colors {
            return Err("this mask is in color, but the training masks are not".to_owned());
        }
        for (index, color) in self.list_palette(format) {
            let conflicts = |entry: &&(i64, i64)| entry.0 == index && entry.1 != color;
            if let Some(&(_, expected)) = format.palette.iter().find(conflicts) {
                return Err(format!(
                    "palette index {index} is {} here, but {} in other masks. Save all masks as RGB \
                     if the colors are the classes, or as gray levels if the indices are; \
                     {THRESHOLD_HINT}",
                    name_color(color),
                    name_color(expected)
                ));
            }
            // Two indices may share a color, if this file's palette agrees that they do.
            let is_permuted = |&&(other_index, other_color): &&(i64, i64)| {
                other_color == color
                    && match self.palette.get(other_index as usize) {
                        Some(&own_color) => own_color != unpack_color(color),
                        None => !format.palette.contains(&(index, color)),
                    }
            };
            if let Some((other_index, _)) = format.palette.iter().find(is_permuted) {
                return Err(format!(
                    "the color {} has palette index {index} here, but {other_index} in other masks. \
                     Save all masks as RGB if the colors are the classes, or as gray levels if the \
                     indices are; {THRESHOLD_HINT}",
                    name_color(color)
                ));
            }
        }
        let to_label = |&value| {
            if is_ignored(value) {
                IGNORED_LABEL
            } else {
                value
            }
        };
        Ok(self.values.iter().map(to_label).collect())
    }
}

/// Collects the distinct values of a mask, after the threshold if there is one.
pub(super) struct ValueIndexer<'a> {
    format: &'a CaseFormat,
    values: Vec<i64>,
    max_level: f64,
    /// The previous value and its index, since neighbors mostly have the same.
    last: Option<(f64, u8)>,
}

impl<'a> ValueIndexer<'a> {
    pub(super) fn new(format: &'a CaseFormat) -> Self {
        Self {
            format,
            values: Vec::new(),
            max_level: 0.0,
            last: None,
        }
    }

    /// Returns the index of `value` among the distinct values. The threshold applies to `level`.
    #[inline]
    pub(super) fn get_index(&mut self, value: f64, level: f64) -> Result<u8, String> {
        match self.last {
            Some((last, index)) if last == value => Ok(index),
            _ => self.insert_value(value, level),
        }
    }

    fn insert_value(&mut self, value: f64, level: f64) -> Result<u8, String> {
        self.max_level = self.max_level.max(level);
        let is_integer = (value - value.round()).abs() <= ROUNDING;
        let integer = is_integer.then_some(value.round() as i64);
        let label = match (self.format.mask_threshold, integer) {
            (_, Some(label)) if integer == self.format.ignore_label => label,
            (Some(threshold), _) if level >= threshold => self.format.get_foreground_label(),
            (Some(threshold), _) if level < threshold => 0,
            (_, Some(label)) => label,
            (_, None) => {
                let value = value as f32;
                return Err(format!(
                    "the label {value} is no whole number; {THRESHOLD_HINT}"
                ));
            }
        };
        let index = self.values.iter().position(|&known| known == label);
        let index = index.unwrap_or_else(|| {
            self.values.push(label);
            self.values.len() - 1
        });
        let index = u8::try_from(index).map_err(|_| {
            format!(
                "this mask has over {MAX_LABELS} values, so it may be interpolated; {THRESHOLD_HINT}"
            )
        })?;
        self.last = Some((value, index));
        Ok(index)
    }

    /// Returns the values as gray levels.
    pub(super) fn into_levels(self) -> MaskValues {
        MaskValues {
            values: self.values,
            kind: ValueKind::Levels,
            max_level: self.max_level,
            palette: Vec::new(),
        }
    }

    /// Returns the values as indices into `palette`.
    pub(super) fn into_indices(self, palette: &[i64]) -> MaskValues {
        let get_color = |&index| palette.get(index as usize).copied().unwrap_or_default();
        let kind = match self.format.mask_threshold {
            Some(_) => ValueKind::Levels,
            None => ValueKind::Indices(self.values.iter().map(get_color).collect()),
        };
        MaskValues {
            kind,
            palette: palette.iter().copied().map(unpack_color).collect(),
            ..self.into_levels()
        }
    }

    /// Returns the values as colors.
    pub(super) fn into_colors(self) -> MaskValues {
        let kind = match self.format.mask_threshold {
            Some(_) => ValueKind::Levels,
            None => ValueKind::Colors,
        };
        MaskValues {
            kind,
            ..self.into_levels()
        }
    }
}

/// Returns the class of each of `mask_labels` among the sorted `labels`.
pub(super) fn to_classes(mask_labels: &[i64], labels: &[i64]) -> Result<Vec<u8>, String> {
    let to_class = |label| match labels.binary_search(label) {
        Ok(class) => Ok(class as u8),
        Err(_) if *label == IGNORED_LABEL => Ok(IGNORED_CLASS),
        Err(_) => Err(format!(
            "the label {label} is not among the training labels {labels:?}"
        )),
    };
    mask_labels.iter().map(to_class).collect()
}

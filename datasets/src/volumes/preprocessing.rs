//! The preprocessing of a data set's scans, which a model is trained and used with.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Size;
use super::foreground::Region;
use super::grid::Grid;
use super::intensity::Intensity;
use crate::Error;

/// How images are normalized, cropped and resampled, after nnU-Net (Isensee et al., 2021).
///
/// [`SegmentationData::estimate_preprocessing`](crate::SegmentationData::estimate_preprocessing)
/// derives it from the training cases. The default standardizes each channel over all of its
/// voxels, and keeps the file's grid.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ScanPreprocessing {
    /// The normalization of each channel, or empty to standardize over all voxels.
    pub intensities: Vec<Intensity>,
    /// Whether the empty margin of an image is cropped off, and predicted as background.
    pub crops_margin: bool,
    /// The voxel spacing to resample to, in the order of [`Case::shape`](crate::Case::shape), or
    /// empty to keep that of each file.
    pub spacing: Vec<f32>,
}

impl ScanPreprocessing {
    /// Parses what [`to_json`](Self::to_json) returned. `None`, as in weights that store no
    /// preprocessing, gives the default.
    ///
    /// # Errors
    ///
    /// If `json` has another structure, or a value is out of range.
    pub fn from_json(json: Option<&Value>) -> Result<Self, Error> {
        let fail = |cause: &dyn fmt::Display| {
            Error::Invalid(format!(
                "the stored `scan_preprocessing` is invalid: {cause}"
            ))
        };
        let parsed = json.map(Self::deserialize).transpose();
        let parsed = parsed.map_err(|cause| fail(&cause))?.unwrap_or_default();
        parsed.validate().map_err(|cause| fail(&cause))?;
        Ok(parsed)
    }

    /// Returns the form that runs and weights store, which is `None` for the default.
    pub fn to_json(&self) -> Option<Value> {
        (*self != Self::default()).then(|| serde_json::json!(self))
    }

    /// Returns the preprocessing for fine-tuning a model that was trained with this one, on data
    /// for which `estimated` was estimated. It keeps all that still suits the data: a channel gets
    /// the estimated normalization if it changes from or to CT, or if its mean is outside the window.
    #[must_use]
    pub fn adapt_to(&self, estimated: &Self) -> Self {
        let adapt_channel = |(channel, &new): (usize, &Intensity)| {
            let old = self.intensities.get(channel).copied().unwrap_or(new);
            let is_suitable = match (old, new) {
                (Intensity::Ct { min, max, .. }, Intensity::Ct { mean, .. }) => {
                    (min..=max).contains(&mean)
                }
                (Intensity::PerScan { .. }, Intensity::PerScan { .. }) => true,
                _ => false,
            };
            if is_suitable { old } else { new }
        };
        let channels = estimated.intensities.iter().enumerate();
        Self {
            intensities: match self.intensities.is_empty() {
                true => Vec::new(),
                false => channels.map(adapt_channel).collect(),
            },
            crops_margin: self.crops_margin && estimated.crops_margin,
            spacing: self.spacing.clone(),
        }
    }

    fn validate(&self) -> Result<(), String> {
        if let Some(intensity) = self.intensities.iter().find(|it| !it.is_valid()) {
            return Err(format!(
                "expected min <= mean <= max and std > 0, got {intensity:?}"
            ));
        }
        let spacing = &self.spacing;
        let is_positive = spacing.iter().all(|&step| step.is_normal() && step > 0.0);
        match is_positive && matches!(spacing.len(), 0 | 2 | 3) {
            true => Ok(()),
            false => Err(format!(
                "expected a positive spacing of 2 or 3 axes, got {spacing:?}"
            )),
        }
    }

    /// Returns the grid of a scan of `size`, whose foreground is in `region`.
    pub(super) fn create_grid(
        &self,
        size: Size,
        channels: usize,
        region: Region,
        spacing: Option<[f64; 3]>,
    ) -> Result<Grid, String> {
        self.validate()?;
        let expected = self.intensities.len();
        if expected != 0 && expected != channels {
            return Err(format!(
                "this image has {channels} channel(s), and the model takes {expected}"
            ));
        }
        let region = match self.crops_margin {
            true => region,
            false => Region::whole(size),
        };
        let grid = Grid::new(size, region, spacing);
        match self.spacing.is_empty() {
            true => Ok(grid),
            false => grid.with_spacing(&self.spacing, channels),
        }
    }
}

impl fmt::Display for ScanPreprocessing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<_> = self.intensities.iter().map(Intensity::to_string).collect();
        if parts.iter().all(|part| *part == parts[0]) {
            parts.truncate(1);
        } else {
            for (channel, part) in parts.iter_mut().enumerate() {
                *part = format!("channel {channel} {part}");
            }
        }
        if parts.is_empty() {
            parts.push("standardized over each whole image".to_owned());
        }
        if self.crops_margin {
            parts.push("empty margins cropped".to_owned());
        }
        if !self.spacing.is_empty() {
            let steps: Vec<_> = self.spacing.iter().map(f32::to_string).collect();
            parts.push(format!("resampled to a spacing of {}", steps.join("x")));
        }
        write!(f, "{}", parts.join("; "))
    }
}

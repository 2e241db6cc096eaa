//! The grid on which a model sees a scan: a box of the file's voxels, resampled.

use std::array::from_fn;

use super::foreground::Region;
use super::resample::Resampling;
use super::{Size, voxels};

/// An axis whose spacing is over this many times that of both others has thick slices.
const ANISOTROPY_THRESHOLD: f64 = 3.0;
/// A spacing that is this many times off on every axis is taken for an error in the header.
const MAX_SPACING_RATIO: f64 = 50.0;
/// The maximum number of resampled values over all channels, which is also that of a file.
const MAX_VALUE_COUNT: f64 = 1e9;

/// Maps the voxels of a file to those of the model's input, and back.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    /// The size in the file.
    pub input_size: Size,
    region: Region,
    resampling: Resampling,
    /// The spacing of the model's voxels, if the file states one.
    pub spacing: Option<[f64; 3]>,
}

impl Grid {
    /// Creates a grid that crops to `region` and keeps the file's `spacing`.
    pub(super) fn new(input_size: Size, region: Region, spacing: Option<[f64; 3]>) -> Self {
        Self {
            input_size,
            region,
            resampling: Resampling {
                from: region.size,
                to: region.size,
                nearest_axis: None,
            },
            spacing,
        }
    }

    /// Resamples the last two or all three axes to `steps`, unless the file states no spacing.
    pub(super) fn with_spacing(self, steps: &[f32], channels: usize) -> Result<Self, String> {
        let Some(spacing) = self.spacing else {
            return Ok(self);
        };
        let from = self.region.size;
        let target: [f64; 3] = from_fn(|axis| {
            let step = steps.iter().nth_back(2 - axis);
            step.map_or(spacing[axis], |&step| step.into())
        });
        let coarse_axis = find_coarse_axis(spacing).or(find_coarse_axis(target));
        let lengths: [f64; 3] = from_fn(|axis| {
            (from[axis] as f64 * spacing[axis] / target[axis])
                .round()
                .max(1.0)
        });
        let is_implausible = (3 - steps.len()..3)
            .all(|axis| (spacing[axis] / target[axis]).ln().abs() > MAX_SPACING_RATIO.ln());
        if is_implausible {
            return Err(format!(
                "its voxel spacing {spacing:.4?} differs from the model's {target:.4?} by a factor \
                 of over {MAX_SPACING_RATIO}: check the spacing and its unit in the header"
            ));
        }
        if lengths.iter().product::<f64>() * channels as f64 > MAX_VALUE_COUNT {
            return Err(format!(
                "resampling from its voxel spacing {spacing:.3?} to {target:.3?} exceeds \
                 {MAX_VALUE_COUNT} values: check the spacing and its unit in the header"
            ));
        }
        Ok(Self {
            resampling: Resampling {
                from,
                to: lengths.map(|length| length as usize),
                nearest_axis: coarse_axis.filter(|_| steps.len() == 3),
            },
            spacing: Some(target),
            ..self
        })
    }

    /// Returns the size of the model's input.
    pub(super) fn size(&self) -> &Size {
        &self.resampling.to
    }

    /// Returns whether the model sees the file's own voxels.
    pub(super) fn is_identity(&self) -> bool {
        self.region.size == self.input_size && *self.size() == self.input_size
    }

    /// Maps `values` of shape `[channels, input_size..]` to the model's grid.
    pub(super) fn transform_image(&self, values: Vec<f32>) -> Vec<f32> {
        self.resampling.resample_image(self.crop(values))
    }

    /// Maps the `classes` of the file's voxels to the model's grid.
    pub(super) fn transform_mask(&self, classes: Vec<u8>) -> Vec<u8> {
        self.resampling.resample_mask(self.crop(classes))
    }

    /// Maps one channel back to the file's grid, with its minimum in the cropped margin.
    pub(super) fn restore_channel(&self, values: Vec<f32>) -> Vec<f32> {
        let min = values.iter().copied().fold(f32::INFINITY, f32::min);
        self.pad(self.resampling.inverse().resample_image(values), min)
    }

    /// Maps `classes` back to the file's grid, with the background in the cropped margin.
    pub(super) fn restore_mask(&self, classes: Vec<u8>) -> Vec<u8> {
        self.pad(self.resampling.inverse().resample_mask(classes), 0)
    }

    fn crop<T: Copy>(&self, values: Vec<T>) -> Vec<T> {
        if self.region.size == self.input_size {
            return values;
        }
        let channels = values.chunks_exact(voxels(self.input_size));
        let mut cropped = Vec::with_capacity(channels.len() * voxels(self.region.size));
        for channel in channels {
            for row in self.region.rows(self.input_size) {
                cropped.extend_from_slice(&channel[row]);
            }
        }
        cropped
    }

    fn pad<T: Copy>(&self, values: Vec<T>, fill: T) -> Vec<T> {
        if self.region.size == self.input_size {
            return values;
        }
        let mut padded = vec![fill; voxels(self.input_size)];
        let sources = values.chunks_exact(self.region.size[2]);
        for (row, source) in self.region.rows(self.input_size).zip(sources) {
            padded[row].copy_from_slice(source);
        }
        padded
    }
}

/// Returns the axis with thick slices, if there is one.
pub(super) fn find_coarse_axis(spacing: [f64; 3]) -> Option<usize> {
    (0..3).find(|&axis| spacing[axis] > ANISOTROPY_THRESHOLD * find_max_of_others(spacing, axis))
}

/// Returns the larger spacing of the two axes other than `axis`.
pub(super) fn find_max_of_others(spacing: [f64; 3], axis: usize) -> f64 {
    spacing[(axis + 1) % 3].max(spacing[(axis + 2) % 3])
}

//! Estimates a data set's preprocessing from the statistics of its training cases.

use std::array::from_fn;

use super::grid::{find_coarse_axis, find_max_of_others};
use super::intensity::{Intensity, MIN_BRIGHT_FRACTION, PERCENTILES, compute_moments};
use super::preprocessing::ScanPreprocessing;
use super::statistics::LabelStatistics;
use super::survey::Entry;
use crate::{Error, SegmentationData};

/// Margins are cropped only if they hold at most this fraction of each foreground label.
const MAX_CROPPED_FRACTION: f64 = 0.01;
/// The quantile of the spacings along an axis with thick slices.
const COARSE_AXIS_QUANTILE: f64 = 0.1;
/// The fraction of the cases that must be mostly signal for noise to be excluded.
const MIN_BRIGHT_CASE_FRACTION: f64 = 0.95;

impl SegmentationData {
    /// Estimates the preprocessing from the training cases, or from `val` if there are none.
    pub fn estimate_preprocessing(&self) -> ScanPreprocessing {
        let cases = match self.train.entries.is_empty() {
            true => &self.val,
            false => &self.train,
        };
        let training_set = TrainingSet {
            entries: &cases.entries,
            foreground_labels: self.labels.get(1..).unwrap_or_default(),
        };
        let estimate_channel =
            |channel| training_set.estimate_intensity(channel, self.channel_names.get(channel));
        ScanPreprocessing {
            intensities: (0..self.channels).map(estimate_channel).collect(),
            crops_margin: training_set.has_unlabeled_margins(),
            spacing: training_set.estimate_spacing(self.axes),
        }
    }

    /// Applies `preprocessing` to the cases of both splits, and updates `median_shape` to that of
    /// the preprocessed cases.
    ///
    /// # Errors
    ///
    /// If it is for another number of channels, or a resampled case would be over the size limit.
    pub fn with_preprocessing(mut self, preprocessing: &ScanPreprocessing) -> Result<Self, Error> {
        [self.train, self.val] =
            crate::Cases::apply_preprocessing([self.train, self.val], preprocessing)?;
        let sizes: Vec<_> = self.train.sizes().chain(self.val.sizes()).collect();
        let compute_median = |axis: usize| {
            let lengths = sizes.iter().map(|size| size[axis] as f64);
            compute_quantile(lengths, 0.5).ceil() as usize
        };
        self.median_shape = (3 - self.axes..3).map(compute_median).collect();
        Ok(self)
    }
}

struct TrainingSet<'a> {
    entries: &'a [Entry],
    foreground_labels: &'a [i64],
}

impl TrainingSet<'_> {
    /// Returns the statistics of each foreground label in `entry`, with the label.
    fn select_foreground<'a>(
        &self,
        entry: &'a Entry,
    ) -> impl Iterator<Item = (i64, &'a LabelStatistics)> {
        let labels = entry.labels.iter().copied().zip(&entry.statistics.labels);
        labels.filter(|(label, _)| self.foreground_labels.contains(label))
    }

    /// Returns the largest fraction of a foreground label's voxels that `count_voxels` counts.
    fn find_max_fraction(&self, count_voxels: impl Fn(&Entry, &LabelStatistics) -> f64) -> f64 {
        let mut sums = std::collections::BTreeMap::<_, (f64, f64)>::new();
        for entry in self.entries {
            for (label, statistics) in self.select_foreground(entry) {
                let (counted, total) = sums.entry(label).or_default();
                *counted += count_voxels(entry, statistics);
                *total += statistics.count as f64;
            }
        }
        let fractions = sums.into_values().map(|(counted, total)| counted / total);
        fractions.fold(0.0, f64::max)
    }

    fn has_unlabeled_margins(&self) -> bool {
        self.find_max_fraction(|_, label| (label.count - label.inside_count) as f64)
            <= MAX_CROPPED_FRACTION
    }

    fn estimate_spacing(&self, axes: usize) -> Vec<f32> {
        let spacings = self
            .entries
            .iter()
            .filter_map(|entry| entry.statistics.spacing);
        if spacings.clone().next().is_none() {
            return Vec::new();
        }
        let compute_spacing = |axis: usize, quantile| {
            compute_quantile(spacings.clone().map(|spacing| spacing[axis]), quantile)
        };
        let mut target = from_fn(|axis| compute_spacing(axis, 0.5));
        if let Some(axis) = find_coarse_axis(target).filter(|_| axes == 3) {
            let in_plane = find_max_of_others(target, axis);
            target[axis] = compute_spacing(axis, COARSE_AXIS_QUANTILE).max(in_plane);
        }
        target[3 - axes..].iter().map(|&step| step as f32).collect()
    }

    fn estimate_intensity(&self, channel: usize, name: Option<&String>) -> Intensity {
        let channels = (self.entries.iter()).map(|entry| &entry.statistics.channels[channel]);
        let name = name.map(|name| name.to_lowercase()).unwrap_or_default();
        let hounsfield_count = channels.clone().filter(|it| it.is_hounsfield).count();
        let is_ct = name
            .split(|c: char| !c.is_alphabetic())
            .any(|word| word == "ct")
            || (name != "zscore" && 2 * hounsfield_count > self.entries.len());
        if is_ct && let Some(window) = self.estimate_window(channel) {
            return window;
        }
        // With a margin, so that an unseen case is not near the threshold either.
        let bright = channels.filter(|it| it.noise.bright_fraction >= 2.0 * MIN_BRIGHT_FRACTION);
        let bright_case_fraction = bright.count() as f64 / self.entries.len() as f64;
        let dim_label_fraction = self.find_max_fraction(|entry, label| {
            let threshold = entry.statistics.channels[channel].noise.threshold;
            let samples = &label.samples[channel];
            let dim_count = samples
                .iter()
                .filter(|value| value.abs() < threshold)
                .count();
            label.count as f64 * dim_count as f64 / samples.len().max(1) as f64
        });
        Intensity::PerScan {
            excludes_noise: bright_case_fraction >= MIN_BRIGHT_CASE_FRACTION
                && dim_label_fraction < 0.5,
        }
    }

    /// Returns the CT window of the labeled voxels, in which each case has the same weight.
    fn estimate_window(&self, channel: usize) -> Option<Intensity> {
        let mut samples = Vec::new();
        for entry in self.entries {
            let total: usize = self.select_foreground(entry).map(|(_, it)| it.count).sum();
            for (_, label) in self.select_foreground(entry) {
                let values = &label.samples[channel];
                let weight = label.count as f64 / (total * values.len()) as f64;
                samples.extend(values.iter().map(|&value| (value, weight)));
            }
        }
        samples.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let (last, total) = (
            samples.last()?.0,
            samples.iter().map(|it| it.1).sum::<f64>(),
        );
        let select_quantile = |quantile: f64| {
            let mut remaining = quantile * total;
            let found = samples.iter().find(|(_, weight)| {
                remaining -= weight;
                remaining <= 0.0
            });
            found.map_or(last, |sample| sample.0)
        };
        let [min, max] = PERCENTILES.map(select_quantile);
        let clipped = samples
            .iter()
            .map(|&(value, weight)| (value.clamp(min, max), weight));
        let (mean, std) = compute_moments(clipped);
        let std = if min < max {
            std as f32
        } else {
            min.abs().max(1.0) / 100.0
        };
        // Where a label has one constant value, clipping at it would merge it with its surroundings.
        let [low_margin, high_margin] = [(min, 0.05), (max, 0.95)].map(|(bound, quantile)| {
            if select_quantile(quantile) == bound {
                std
            } else {
                0.0
            }
        });
        Some(Intensity::Ct {
            min: min - low_margin,
            max: max + high_margin,
            mean: mean as f32,
            std,
        })
    }
}

/// Returns the linearly interpolated `quantile` of `values`, of which there is at least one.
fn compute_quantile(values: impl Iterator<Item = f64>, quantile: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    let rank = quantile * (values.len() - 1) as f64;
    let (low, high) = (values[rank as usize], values[rank.ceil() as usize]);
    low + (high - low) * rank.fract()
}

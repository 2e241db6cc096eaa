//! Intensity normalization of one channel.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::foreground::Foreground;

/// The percentiles that bound a CT window and the values in a scan's mean and deviation.
pub(super) const PERCENTILES: [f64; 2] = [0.005, 0.995];
/// Standardized values are clipped to this magnitude. Clipping at [`PERCENTILES`] instead would
/// remove the contrast of small lesions.
const MAX_Z_SCORE: f32 = 10.0;
/// Magnitudes below this fraction of the upper percentile are the noise of the air around a body.
const NOISE_FRACTION: f32 = 0.1;
/// With a smaller fraction of the foreground above the noise threshold, nothing is taken for noise.
pub(super) const MIN_BRIGHT_FRACTION: f32 = 0.05;
/// The voxels from which a scan's mean and deviation are estimated, to about 1% of the deviation.
const SAMPLE_COUNT: usize = 1 << 14;

/// How the values of one channel are normalized.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "scheme", rename_all = "snake_case")]
pub enum Intensity {
    /// For Hounsfield units: `(clamp(value, min, max) - mean) / std`, alike for all scans.
    Ct {
        /// The 0.5 percentile of the labeled training voxels.
        min: f32,
        /// Their 99.5 percentile.
        max: f32,
        /// Their mean.
        mean: f32,
        /// Their standard deviation.
        std: f32,
    },
    /// Each scan is standardized over its own foreground.
    PerScan {
        /// Whether voxels below a tenth of the 99.5 percentile are left out of the foreground.
        excludes_noise: bool,
    },
}

impl Intensity {
    /// Normalizes the `values` of a whole `channel`, whose scan has this `foreground`.
    pub(super) fn normalize(self, values: &mut [f32], foreground: &Foreground, channel: usize) {
        let background = foreground.backgrounds[channel];
        match self {
            Self::Ct {
                min,
                max,
                mean,
                std,
            } => {
                let scale = std.recip();
                for value in values {
                    let is_missing = background.is_no_data(*value);
                    let clipped = if is_missing {
                        min
                    } else {
                        value.clamp(min, max)
                    };
                    *value = (clipped - mean) * scale;
                }
            }
            Self::PerScan { excludes_noise } => {
                let mut samples = foreground.sample(channel, values, SAMPLE_COUNT);
                if excludes_noise {
                    let noise = Noise::estimate(&samples);
                    if noise.bright_fraction >= MIN_BRIGHT_FRACTION {
                        samples.retain(|value| value.abs() >= noise.threshold);
                    }
                }
                let (mean, std) = compute_robust_moments(&mut samples, background.level());
                let scale = std.recip();
                for value in values {
                    let z_score = (f64::from(background.replace_no_data(*value)) - mean) * scale;
                    *value = (z_score as f32).clamp(-MAX_Z_SCORE, MAX_Z_SCORE);
                }
            }
        }
    }

    /// Returns whether the parameters are finite and in order.
    pub(super) fn is_valid(self) -> bool {
        match self {
            Self::Ct {
                min,
                max,
                mean,
                std,
            } => {
                (max - min).is_finite()
                    && (min..=max).contains(&mean)
                    && std.is_normal()
                    && std > 0.0
            }
            Self::PerScan { .. } => true,
        }
    }
}

impl fmt::Display for Intensity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ct {
                min,
                max,
                mean,
                std,
            } => write!(
                f,
                "CT clipped to [{min:.0}, {max:.0}] with mean {mean:.1} and deviation {std:.1}"
            ),
            Self::PerScan { .. } => write!(f, "standardized over each image's foreground"),
        }
    }
}

/// The division of a channel's foreground into noise and signal.
#[derive(Clone, Copy)]
pub(super) struct Noise {
    /// The minimum magnitude of the signal.
    pub threshold: f32,
    /// The fraction of the samples that reach it.
    pub bright_fraction: f32,
}

impl Noise {
    pub(super) fn estimate(samples: &[f32]) -> Self {
        let mut magnitudes: Vec<_> = samples.iter().map(|value| value.abs()).collect();
        let mut threshold = 0.0;
        // The second percentile no longer depends on the amount of air in the field of view.
        for _ in 0..2 {
            threshold = NOISE_FRACTION * select_quantile(&mut magnitudes, PERCENTILES[1]);
            magnitudes.retain(|&magnitude| magnitude >= threshold);
        }
        Self {
            threshold,
            bright_fraction: magnitudes.len() as f32 / samples.len().max(1) as f32,
        }
    }
}

/// Returns the nearest-rank `quantile` of `values`, or zero if there are none.
fn select_quantile(values: &mut [f32], quantile: f64) -> f32 {
    let Some(last) = values.len().checked_sub(1) else {
        return 0.0;
    };
    let rank = (quantile * last as f64).round() as usize;
    *values.select_nth_unstable_by(rank, f32::total_cmp).1
}

/// Returns the mean and the deviation of `samples` after winsorizing them at [`PERCENTILES`]. For
/// constant samples, it returns those that map the `background` to 0 and the samples to ±1.
fn compute_robust_moments(samples: &mut [f32], background: f32) -> (f64, f64) {
    let [low, high] = PERCENTILES.map(|quantile| select_quantile(samples, quantile));
    if low >= high {
        let contrast = (f64::from(high) - f64::from(background)).abs();
        return (
            background.into(),
            if contrast > 0.0 { contrast } else { 1.0 },
        );
    }
    compute_moments(samples.iter().map(|value| (value.clamp(low, high), 1.0)))
}

/// Returns the mean and the deviation of pairs of a value and its weight.
pub(super) fn compute_moments(samples: impl Iterator<Item = (f32, f64)> + Clone) -> (f64, f64) {
    let total: f64 = samples.clone().map(|(_, weight)| weight).sum();
    let terms = samples.map(|(value, weight)| (f64::from(value), weight));
    let mean = terms
        .clone()
        .map(|(value, weight)| weight * value)
        .sum::<f64>()
        / total;
    let squares = terms.map(|(value, weight)| weight * (value - mean).powi(2));
    (mean, (squares.sum::<f64>() / total).sqrt())
}

/// Standardizes a channel over all of its voxels, with zero in place of NaN and infinity.
pub(super) fn standardize(values: &mut [f32]) {
    for value in values.iter_mut() {
        *value = if value.is_finite() { *value } else { 0.0 };
    }
    let (mean, std) = compute_moments(values.iter().map(|&value| (value, 1.0)));
    // Rounding in the mean gives a constant channel a tiny variance.
    let is_constant = values.iter().all(|&value| value == values[0]);
    let scale = if is_constant { 0.0 } else { std.recip() };
    for value in values {
        *value = ((f64::from(*value) - mean) * scale) as f32;
    }
}

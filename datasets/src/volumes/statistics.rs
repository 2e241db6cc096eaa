//! The summary of one case, from which the preprocessing of a data set is estimated.

use super::foreground::{Foreground, Region, sample_channel};
use super::intensity::Noise;
use super::scan::Scan;
use super::voxels;

/// The voxels of a channel that are sampled to characterize it.
const CHANNEL_SAMPLE_COUNT: usize = 2048;
/// The intensities that are kept for all labels of a volume together.
const VOLUME_SAMPLE_COUNT: usize = 4096;
/// The intensities that are kept for each label of a 2D image, and at least for that of a volume.
const LABEL_SAMPLE_COUNT: usize = 32;

/// The geometry and the intensities of a case.
#[derive(Clone, Default)]
pub(super) struct CaseStatistics {
    pub has_non_finite: bool,
    pub spacing: Option<[f64; 3]>,
    /// The bounding box of the image's foreground.
    pub region: Region,
    pub channels: Vec<ChannelStatistics>,
    /// In the order of the mask's labels.
    pub labels: Vec<LabelStatistics>,
}

#[derive(Clone)]
pub(super) struct ChannelStatistics {
    pub is_hounsfield: bool,
    pub noise: Noise,
}

/// The voxels of one label.
#[derive(Clone, Default)]
pub(super) struct LabelStatistics {
    pub count: usize,
    /// How many are inside [`CaseStatistics::region`].
    pub inside_count: usize,
    /// For each channel, the finite values at evenly spread voxels.
    pub samples: Vec<Vec<f32>>,
}

impl CaseStatistics {
    /// Summarizes `scan`, whose mask has one of `label_count` indices for each voxel.
    pub(super) fn measure(scan: &Scan, label_count: usize, indices: &[u8]) -> Self {
        let foreground = Foreground::detect(&scan.values, scan.size);
        let channels = scan.values.chunks_exact(voxels(scan.size));
        let measure_channel = |(channel, values)| ChannelStatistics {
            is_hounsfield: is_hounsfield(&sample_channel(values, scan.size, CHANNEL_SAMPLE_COUNT)),
            noise: Noise::estimate(&foreground.sample(channel, values, CHANNEL_SAMPLE_COUNT)),
        };
        let sample_count = match scan.axes() {
            3 => LABEL_SAMPLE_COUNT.max(VOLUME_SAMPLE_COUNT / label_count.max(1)),
            _ => LABEL_SAMPLE_COUNT,
        };
        let mut labels = vec![LabelStatistics::default(); label_count];
        for (label, length) in split_runs(indices) {
            labels[label].count += length;
        }
        let inside = foreground.region.rows(scan.size);
        for (label, length) in inside.flat_map(|row| split_runs(&indices[row])) {
            labels[label].inside_count += length;
        }
        let offsets = select_offsets(indices, &labels, sample_count);
        for (label, offsets) in labels.iter_mut().zip(offsets) {
            let gather = |values: &[f32]| {
                let samples = offsets.iter().map(|&offset| values[offset]);
                samples.filter(|value| value.is_finite()).collect()
            };
            label.samples = channels.clone().map(gather).collect();
        }
        Self {
            has_non_finite: (scan.values.iter()).fold(false, |any, value| any | !value.is_finite()),
            spacing: scan.spacing(),
            region: foreground.region,
            channels: channels.enumerate().map(measure_channel).collect(),
            labels,
        }
    }
}

/// Returns the index and the length of each run of equal `indices`.
fn split_runs(indices: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    (indices.chunk_by(u8::eq)).map(|run| (usize::from(run[0]), run.len()))
}

/// Returns, for each label, the offsets of up to `sample_count` of its voxels at equal intervals.
fn select_offsets(
    indices: &[u8],
    labels: &[LabelStatistics],
    sample_count: usize,
) -> Vec<Vec<usize>> {
    let mut offsets = vec![Vec::new(); labels.len()];
    let (mut seen_counts, mut start) = (vec![0; labels.len()], 0);
    for (label, length) in split_runs(indices) {
        let (total, seen) = (labels[label].count, seen_counts[label]);
        loop {
            let rank = (2 * offsets[label].len() + 1) * total / (2 * sample_count.min(total));
            if rank >= seen + length {
                break;
            }
            offsets[label].push(start + rank - seen);
        }
        seen_counts[label] += length;
        start += length;
    }
    offsets
}

/// Returns whether `samples` have the peaks of air and of soft tissue in Hounsfield units.
fn is_hounsfield(samples: &[f32]) -> bool {
    let count_between = |low: f32, high: f32| {
        let is_inside = |value: &&f32| (low..=high).contains(*value) && **value != 0.0;
        samples.iter().filter(is_inside).count()
    };
    let (air, tissue) = (count_between(-1100.0, -900.0), count_between(-200.0, 300.0));
    // Signed data with a wide distribution also has values below air, and CT has none.
    let has_air_peak = air > samples.len() / 200 && air > 4 * count_between(-1400.0, -1200.0);
    has_air_peak && tissue > samples.len() / 50
}

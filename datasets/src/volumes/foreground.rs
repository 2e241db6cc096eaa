//! Separates the content of a scan from its empty background and its no-data values.

use std::array::from_fn;

use super::{Size, offset, places, voxels};

/// Values up to this are air in Hounsfield units, or padding.
const MAX_AIR: f32 = -900.0;
/// The usual no-data values, such as -999, -3024, 9999 and 65535, lie outside this open interval.
const SENTINEL_BOUNDS: [f32; 2] = [-999.0, 9999.0];
/// Below this number of foreground samples, every voxel is sampled.
const MIN_SAMPLE_COUNT: usize = 256;

/// An axis-aligned box of voxels.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Region {
    pub start: Size,
    pub size: Size,
}

impl Region {
    pub(super) fn whole(size: Size) -> Self {
        Self {
            start: [0; 3],
            size,
        }
    }

    /// Returns the bounding box of the voxels that are `is_selected`, if there are any.
    fn enclose(values: &[f32], size: Size, is_selected: impl Fn(f32) -> bool) -> Option<Self> {
        let rows = values.chunks_exact(size[2]).enumerate();
        let spans = rows.filter_map(|(index, row)| {
            let first = row.iter().position(|&value| is_selected(value))?;
            let last = row.iter().rposition(|&value| is_selected(value))?;
            Some(Self {
                start: [index / size[1], index % size[1], first],
                size: [1, 1, last + 1 - first],
            })
        });
        spans.reduce(Self::union)
    }

    fn union(self, other: Self) -> Self {
        let start: Size = from_fn(|axis| self.start[axis].min(other.start[axis]));
        let end = |region: Self, axis: usize| region.start[axis] + region.size[axis];
        Self {
            start,
            size: from_fn(|axis| end(self, axis).max(end(other, axis)) - start[axis]),
        }
    }

    /// Returns the offsets of each row of the region in a grid of `size`.
    pub(super) fn rows(self, size: Size) -> impl Iterator<Item = std::ops::Range<usize>> {
        let [depth, height, width] = self.size;
        places([depth, height, 1]).map(move |row| {
            let start = offset(from_fn(|axis| self.start[axis] + row[axis]), size);
            start..start + width
        })
    }

    /// Returns up to `count` values of the region, spread by a low-discrepancy sequence, which
    /// unlike a constant stride cannot align with rows or slices.
    fn sample(self, values: &[f32], size: Size, count: usize) -> Vec<f32> {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let (total, [_, height, width]) = (voxels(self.size), self.size);
        if total <= count {
            return self
                .rows(size)
                .flat_map(|row| &values[row])
                .copied()
                .collect();
        }
        let get_sample = |number: u64| {
            let fraction = u128::from(number.wrapping_mul(GOLDEN_RATIO));
            let index = ((fraction * total as u128) >> 64) as usize;
            let (row, x) = (index / width, index % width);
            let position = [row / height, row % height, x];
            values[offset(from_fn(|axis| self.start[axis] + position[axis]), size)]
        };
        (0..count as u64).map(get_sample).collect()
    }
}

/// The values of one channel that carry no content.
#[derive(Clone, Copy)]
pub(super) struct Background {
    /// The low and the high no-data value. NaN, which equals no value, stands for none.
    sentinels: [f32; 2],
    /// The minimum inside the margin of zeros and no-data values, unless nothing else is there.
    minimum: Option<f32>,
}

impl Background {
    /// Returns the background of a channel, and the bounding box of its other voxels.
    fn detect(values: &[f32], size: Size) -> (Self, Option<Region>) {
        let mut background = Self {
            sentinels: find_sentinels(values, size),
            minimum: None,
        };
        let Some(outer) = Region::enclose(values, size, |value| !background.is_margin(value))
        else {
            return (background, None);
        };
        let row_minima = (outer.rows(size))
            .map(|row| find_range(&values[row], |value| background.replace_no_data(value))[0]);
        background.minimum = row_minima.reduce(f32::min);
        let inner = Region::enclose(values, size, |value| !background.is_margin(value));
        background.minimum = inner.and(background.minimum);
        (background, inner.or(Some(outer)))
    }

    /// Returns whether `value` is NaN, infinite or a sentinel.
    pub(super) fn is_no_data(&self, value: f32) -> bool {
        !value.is_finite() | (value == self.sentinels[0]) | (value == self.sentinels[1])
    }

    /// Returns zero for a no-data value, and any other unchanged.
    pub(super) fn replace_no_data(&self, value: f32) -> f32 {
        if self.is_no_data(value) { 0.0 } else { value }
    }

    /// Returns the value of the background's voxels.
    pub(super) fn level(&self) -> f32 {
        self.minimum.unwrap_or(0.0)
    }

    fn contains(&self, value: f32) -> bool {
        self.is_no_data(value) || value == 0.0 || Some(value) == self.minimum
    }

    fn is_margin(&self, value: f32) -> bool {
        value <= MAX_AIR || self.contains(value)
    }
}

/// The background of each channel of a scan, and the bounding box of everything else.
pub(super) struct Foreground {
    pub backgrounds: Vec<Background>,
    /// The whole scan if all of it is background.
    pub region: Region,
    size: Size,
}

impl Foreground {
    /// Analyzes `values` of shape `[channels, size..]`.
    pub(super) fn detect(values: &[f32], size: Size) -> Self {
        let channels = values.chunks_exact(voxels(size));
        let (backgrounds, regions): (_, Vec<_>) =
            (channels.map(|channel| Background::detect(channel, size))).unzip();
        let region = regions.into_iter().flatten().reduce(Region::union);
        Self {
            backgrounds,
            region: region.unwrap_or(Region::whole(size)),
            size,
        }
    }

    /// Returns the foreground values among about `count` voxels of one channel's `values`.
    pub(super) fn sample(&self, channel: usize, values: &[f32], count: usize) -> Vec<f32> {
        let is_foreground = |value: &f32| !self.backgrounds[channel].contains(*value);
        let mut samples = self.region.sample(values, self.size, count);
        samples.retain(is_foreground);
        if samples.len() >= MIN_SAMPLE_COUNT {
            return samples;
        }
        let region = self.region.rows(self.size).flat_map(|row| &values[row]);
        region.copied().filter(is_foreground).collect()
    }
}

/// Returns up to `count` values from all over one channel.
pub(super) fn sample_channel(values: &[f32], size: Size, count: usize) -> Vec<f32> {
    Region::whole(size).sample(values, size, count)
}

/// Returns the minimum and the maximum of `map` over `values`, skipping NaN.
fn find_range(values: &[f32], map: impl Fn(f32) -> f32) -> [f32; 2] {
    // Independent lanes let the compiler vectorize the reduction.
    const LANES: usize = 8;
    let (mut low, mut high) = ([f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
    let mut update = |chunk: &[f32]| {
        for ((low, high), &value) in low.iter_mut().zip(&mut high).zip(chunk) {
            let value = map(value);
            *low = if value < *low { value } else { *low };
            *high = if value > *high { value } else { *high };
        }
    };
    let (chunks, remainder) = values.as_chunks::<LANES>();
    chunks.iter().for_each(|chunk| update(chunk));
    update(remainder);
    [
        low.into_iter().fold(f32::INFINITY, f32::min),
        high.into_iter().fold(f32::NEG_INFINITY, f32::max),
    ]
}

/// Returns the minimum and the maximum, each if it is a no-data value and else NaN. Such a value
/// is outside [`SENTINEL_BOUNDS`], and over twice as far from zero as the next.
fn find_sentinels(values: &[f32], size: Size) -> [f32; 2] {
    let find_range_without = |excluded: f32| {
        find_range(values, |value| {
            match value.is_finite() & (value != excluded) {
                true => value,
                false => f32::NAN,
            }
        })
    };
    let [min, max] = find_range_without(f32::NAN);
    let is_low = min <= SENTINEL_BOUNDS[0] && find_range_without(min)[0] > min / 2.0;
    // A saturated object is as bright, but unlike padding it does not fill half of the corners.
    let corners = places([2; 3]).map(|corner| from_fn(|axis| corner[axis] * (size[axis] - 1)));
    let corner_count = corners
        .filter(|&corner| values[offset(corner, size)] == max)
        .count();
    let is_high =
        max >= SENTINEL_BOUNDS[1] && corner_count >= 4 && find_range_without(max)[1] < max / 2.0;
    [(is_low, min), (is_high, max)].map(|(is_sentinel, value)| match is_sentinel {
        true => value,
        false => f32::NAN,
    })
}

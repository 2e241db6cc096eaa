//! Where a training patch lies, and how it is varied.

use std::array::from_fn;

use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};

use super::cut::{Corner, copy};
use super::geometry::{distance, rotation};
use super::{Size, offset, places, voxels};
use crate::Case;

/// The share of patches that are aimed at a foreground voxel.
const FOREGROUND: f64 = 0.5;
/// The share of augmented patches that are turned and zoomed. The rest stay as sharp as the
/// windows of an evaluation.
const WARPED: f64 = 0.5;
const MAX_DEGREES: f64 = 15.0;
const MAX_ZOOM: f64 = 1.15;
const MAX_GAIN: f32 = 1.15;
const MAX_SHIFT: f32 = 0.1;

/// How training patches are varied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PatchAugment {
    /// Plain cuts.
    None,
    /// Small turns and zooms, and changes of contrast and brightness.
    Basic,
    /// [`PatchAugment::Basic`], and each axis mirrored half of the time. It is wrong for data
    /// where left and right are different labels.
    Mirrored,
}

impl PatchAugment {
    /// Cuts a random patch of `case` into `values` and `classes`, which hold zeros.
    pub(super) fn cut(
        self,
        case: &Case,
        patch: Size,
        rng: &mut impl Rng,
        values: &mut [f32],
        classes: &mut [i32],
    ) {
        let corner = self.corner(case, patch, rng);
        let mask = case.classes().unwrap_or_default();
        match self.steps(case, rng) {
            Some(steps) => warp(case, corner, patch, steps, values, classes),
            None => {
                copy(case.values(), case.size(), corner, patch, values);
                copy(mask, case.size(), corner, patch, classes);
            }
        }
        if self != Self::None {
            for channel in values.chunks_exact_mut(voxels(patch)) {
                let gain = MAX_GAIN.powf(rng.random_range(-1.0..1.0));
                let shift = rng.random_range(-MAX_SHIFT..MAX_SHIFT);
                channel
                    .iter_mut()
                    .for_each(|value| *value = *value * gain + shift);
            }
        }
    }

    /// The patch stays inside the case, or the case inside the patch.
    fn corner(self, case: &Case, patch: Size, rng: &mut impl Rng) -> Corner {
        let size = case.size();
        let class = case
            .spots
            .choose(rng)
            .filter(|_| rng.random_bool(FOREGROUND));
        let spot = class.and_then(|spots| spots.choose(rng));
        let spot = spot.map(|at| {
            [
                at / (size[1] * size[2]),
                at / size[2] % size[1],
                at % size[2],
            ]
        });
        from_fn(|axis| {
            let (side, room) = (patch[axis] as i64, size[axis] as i64 - patch[axis] as i64);
            let at = match spot {
                // Where a window of an evaluation has it.
                _ if room <= 0 && self == Self::None => room / 2,
                _ if room <= 0 => rng.random_range(room..=0),
                Some(spot) => {
                    (spot[axis] as i64 - rng.random_range(side / 4..side - side / 4)).clamp(0, room)
                }
                None => rng.random_range(0..=room),
            };
            at as isize
        })
    }

    /// The step in the case for a step along each axis of the patch, unless it is a plain cut.
    fn steps(self, case: &Case, rng: &mut impl Rng) -> Option<[[f64; 3]; 3]> {
        let warped = self != Self::None && rng.random_bool(WARPED);
        if !warped && self != Self::Mirrored {
            return None;
        }
        let [turn, zoom] = from_fn(|_| {
            if warped {
                rng.random_range(-1.0..1.0)
            } else {
                0.0
            }
        });
        // Turning in millimetres keeps shapes true where slices are thick.
        let spacing = case.grid.spacing.unwrap_or([1.0; 3]);
        let pivot = match case.scan.axes() {
            3 => from_fn(|_| rng.random_range(-1.0..1.0)),
            _ => [1.0, 0.0, 0.0],
        };
        let (sin, cos) = (turn * MAX_DEGREES.to_radians() / 2.0).sin_cos();
        let [b, c, d] = pivot.map(|part| part * sin / distance(pivot, [0.0; 3]));
        let turned = rotation([cos, b, c, d]);
        Some(from_fn(|axis| {
            let sign = if self == Self::Mirrored && rng.random() {
                -1.0
            } else {
                1.0
            };
            from_fn(|i| sign * MAX_ZOOM.powf(zoom) * turned[axis][i] * spacing[axis] / spacing[i])
        }))
    }
}

/// Resamples about the patch's middle: values linearly, and classes from the nearest voxel.
fn warp(
    case: &Case,
    corner: Corner,
    patch: Size,
    steps: [[f64; 3]; 3],
    values: &mut [f32],
    classes: &mut [i32],
) {
    let size = case.size();
    let (mask, area) = (case.classes().unwrap_or_default(), voxels(patch));
    let last = size.map(|length| (length - 1) as f64);
    let middle = patch.map(|side| (side - 1) as f64 / 2.0);
    let channels: Vec<_> = case.values().chunks_exact(voxels(size)).collect();
    places(patch).enumerate().for_each(|(target, place)| {
        let [z, y, x] = from_fn(|i| place[i] as f64 - middle[i]);
        let at: [f64; 3] = from_fn(|i| {
            corner[i] as f64 + middle[i] + z * steps[0][i] + y * steps[1][i] + x * steps[2][i]
        });
        if !(0..3).all(|i| (-0.5..last[i] + 0.5).contains(&at[i])) {
            return;
        }
        let at: [f64; 3] = from_fn(|i| at[i].clamp(0.0, last[i]));
        classes[target] = mask[offset(at.map(|at| (at + 0.5) as usize), size)].into();
        let low = at.map(|at| at as usize);
        let high: Size = from_fn(|i| (low[i] + 1).min(size[i] - 1));
        let mix = |axis: usize, [first, second]: [f32; 2]| {
            first + (second - first) * (at[axis] - low[axis] as f64) as f32
        };
        let ends = |axis: usize| [low[axis], high[axis]];
        for (channel, source) in channels.iter().enumerate() {
            let row = |z, y| mix(2, ends(2).map(|x| source[offset([z, y, x], size)]));
            let slice = |z| mix(1, ends(1).map(|y| row(z, y)));
            values[channel * area + target] = mix(0, ends(0).map(slice));
        }
    });
}

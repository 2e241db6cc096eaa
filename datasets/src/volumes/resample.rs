//! Resampling of images and masks between two grids that cover the same box.

use std::array::from_fn;

use super::{Size, offset, places, voxels};

/// The mapping from the voxels of one grid to those of another.
#[derive(Clone, Copy)]
pub(super) struct Resampling {
    pub from: Size,
    pub to: Size,
    /// The axis along which the nearest slice is taken, since slices are too thick to interpolate.
    pub nearest_axis: Option<usize>,
}

impl Resampling {
    pub(super) fn inverse(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            ..self
        }
    }

    /// Returns, for each target voxel along `axis`, the source voxel at or before its center and
    /// the distance from that voxel.
    fn locate(self, axis: usize) -> impl Iterator<Item = (usize, f32)> {
        let ratio = self.from[axis] as f64 / self.to[axis] as f64;
        (0..self.to[axis]).map(move |index| {
            let center = (index as f64 + 0.5) * ratio - 0.5;
            let center = center.clamp(0.0, (self.from[axis] - 1) as f64);
            match self.nearest_axis == Some(axis) {
                true => (center.round() as usize, 0.0),
                false => (center as usize, center.fract() as f32),
            }
        })
    }

    /// Resamples `values` of shape `[channels, from..]` with a Catmull-Rom spline.
    pub(super) fn resample_image(self, mut values: Vec<f32>) -> Vec<f32> {
        let mut size = self.from;
        // Axes that shrink come first, so no intermediate is larger than the input or the output.
        let mut axes = [0, 1, 2];
        axes.sort_by_key(|&axis| self.to[axis] > self.from[axis]);
        for axis in axes
            .into_iter()
            .filter(|&axis| self.from[axis] != self.to[axis])
        {
            values = self.resample_axis(&values, axis, size[axis + 1..].iter().product());
            size[axis] = self.to[axis];
        }
        values
    }

    /// Resamples along `axis`, on which consecutive voxels are `stride` values apart.
    fn resample_axis(self, values: &[f32], axis: usize, stride: usize) -> Vec<f32> {
        let length = self.from[axis];
        let compute_taps = |(index, t): (usize, f32)| {
            let starts: [usize; 4] =
                from_fn(|tap| (index + tap).saturating_sub(1).min(length - 1) * stride);
            let weights = [
                ((2.0 - t) * t - 1.0) * t,
                (3.0 * t - 5.0) * t * t + 2.0,
                ((4.0 - 3.0 * t) * t + 1.0) * t,
                (t - 1.0) * t * t,
            ];
            (starts, weights.map(|weight| weight / 2.0))
        };
        let taps: Vec<_> = self.locate(axis).map(compute_taps).collect();
        let mut output = vec![0.0; values.len() / length * taps.len()];
        let blocks = values.chunks_exact(length * stride);
        for (source, target) in blocks.zip(output.chunks_exact_mut(taps.len() * stride)) {
            for ((starts, weights), line) in taps.iter().zip(target.chunks_exact_mut(stride)) {
                let lines = starts.map(|start| &source[start..start + stride]);
                for (index, value) in line.iter_mut().enumerate() {
                    *value = (0..4).map(|tap| weights[tap] * lines[tap][index]).sum();
                }
            }
        }
        output
    }

    /// Gives each target voxel the class whose linearly interpolated one-hot encoding is largest.
    pub(super) fn resample_mask(self, classes: Vec<u8>) -> Vec<u8> {
        if self.from == self.to {
            return classes;
        }
        let neighbors: [Vec<_>; 3] = from_fn(|axis| {
            let add_next =
                |(index, t): (usize, f32)| [(index, 1.0 - t), (index + usize::from(t > 0.0), t)];
            self.locate(axis).map(add_next).collect()
        });
        let mut output = Vec::with_capacity(voxels(self.to));
        for [z, y, _] in places([self.to[0], self.to[1], 1]) {
            let rows: [_; 4] = from_fn(|row| {
                let ((z, z_weight), (y, y_weight)) =
                    (neighbors[0][z][row / 2], neighbors[1][y][row % 2]);
                (
                    &classes[offset([z, y, 0], self.from)..],
                    z_weight * y_weight,
                )
            });
            output.extend(neighbors[2].iter().map(|columns| {
                select_majority(from_fn(|corner| {
                    let ((row, row_weight), (x, x_weight)) =
                        (rows[corner / 2], columns[corner % 2]);
                    (row[x], row_weight * x_weight)
                }))
            }));
        }
        output
    }
}

/// Returns the class with the largest total weight. A tie goes by position, so it favors no class.
fn select_majority(votes: [(u8, f32); 8]) -> u8 {
    if votes.iter().all(|vote| vote.0 == votes[0].0) {
        return votes[0].0;
    }
    let totals = votes.map(|(class, _)| {
        let matching = votes.iter().filter(|vote| vote.0 == class);
        (class, matching.map(|vote| vote.1).sum::<f32>())
    });
    let select_larger =
        |best: (u8, f32), other: (u8, f32)| if other.1 > best.1 { other } else { best };
    totals.into_iter().fold(totals[0], select_larger).0
}

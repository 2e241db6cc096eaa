//! The logits of overlapping windows to one prediction.

use super::cut::{Corner, rows};
use super::grid::Grid;
use super::mask::MAX_LABELS;
use super::{Size, offset, voxels};
use crate::{Error, Windows};

/// A Gaussian's deviation, as a share of the window's side.
const SIGMA: f32 = 0.125;

/// What a model makes of a whole case.
#[derive(Clone, Debug, PartialEq)]
pub struct Prediction {
    /// The likeliest class of each voxel of the file, in [`Case::input_shape`](crate::Case::input_shape).
    pub classes: Vec<u8>,
    /// The mean cross-entropy of the preprocessed voxels that are not ignored, if the case has a mask.
    pub loss: Option<f64>,
}

/// Averages the logits of [`Windows`], with weights that fall from a window's middle.
///
/// Slices are settled once no window reaches them any more, so it holds the logits of only one
/// window's depth.
pub struct Blend<'a> {
    windows: &'a Windows<'a>,
    classes: usize,
    /// The weight of each place along each axis of a window.
    weights: [Vec<f32>; 3],
    /// A ring of slices, each `[height, classes + 1, width]`: weighted logits, and then the weight.
    sums: Vec<f32>,
    /// The windows added so far.
    added: usize,
    /// The classes of the settled slices.
    settled: Vec<u8>,
    /// Their summed cross-entropy.
    loss: f64,
    /// The number of voxels in that sum.
    scored_count: usize,
}

/// Returns the length of [`Blend::sums`] for a case of this size.
fn count_sums([depth, height, width]: Size, patch: Size, classes: usize) -> usize {
    depth.min(patch[0]) * height * (classes + 1) * width
}

/// Returns the bytes that a [`Blend`] holds for a case on `grid`.
pub(super) fn blend_bytes(grid: &Grid, patch: Size, classes: usize) -> usize {
    let restored_bytes = match grid.is_identity() {
        true => 0,
        false => 2 * voxels(grid.input_size),
    };
    let size = *grid.size();
    count_sums(size, patch, classes) * size_of::<f32>() + voxels(size) + restored_bytes
}

impl<'a> Blend<'a> {
    pub(super) fn new(windows: &'a Windows<'a>, classes: usize) -> Result<Self, Error> {
        let fail = |problem| Err(Error::layout(windows.case.file(), problem));
        let mask = windows.case.classes().unwrap_or_default().iter();
        let scored = mask.filter(|&&class| !windows.case.is_ignored(class));
        let highest = scored.max().map_or(0, |&class| usize::from(class));
        if !(highest + 1..=MAX_LABELS).contains(&classes) {
            return fail(format!(
                "{classes} classes are fewer than this case has, or over {MAX_LABELS}"
            ));
        }
        let length = count_sums(windows.case.size(), windows.patch, classes);
        let mut sums = Vec::new();
        if sums.try_reserve_exact(length).is_err() {
            return fail(format!(
                "the host has too little memory to blend {classes} classes"
            ));
        }
        sums.resize(length, 0.0);
        let weights = windows.patch.map(|side| {
            let from_middle = |at: usize| ((at as f32 + 0.5) / side as f32 - 0.5) / SIGMA;
            (0..side)
                .map(|at| (-0.5 * from_middle(at).powi(2)).exp())
                .collect()
        });
        Ok(Self {
            windows,
            classes,
            weights,
            sums,
            added: 0,
            settled: Vec::new(),
            loss: 0.0,
            scored_count: 0,
        })
    }

    /// Adds the model's output for the next batch, `[batch_size, classes, patch..]`.
    ///
    /// # Errors
    ///
    /// If `logits` has another length, or if all batches have been added.
    pub fn add(&mut self, logits: &[f32]) -> Result<(), Error> {
        let Windows {
            corners,
            batch_size,
            patch,
            ..
        } = self.windows;
        let length = self.classes * voxels(*patch);
        if logits.len() != batch_size * length {
            let (found, expected) = (logits.len(), batch_size * length);
            return Err(Error::Invalid(format!(
                "a batch of windows has {expected} logits, not {found}"
            )));
        }
        if self.added == corners.len() {
            return Err(Error::Invalid(
                "more batches of logits than of windows".into(),
            ));
        }
        for (&corner, logits) in corners[self.added..]
            .iter()
            .zip(logits.chunks_exact(length))
        {
            self.settle(corner[0].max(0).unsigned_abs());
            self.add_window(corner, logits);
            self.added += 1;
        }
        Ok(())
    }

    /// The prediction.
    ///
    /// # Errors
    ///
    /// If a batch has not been added.
    pub fn finish(mut self) -> Result<Prediction, Error> {
        if self.added < self.windows.corners.len() {
            return Err(Error::Invalid(
                "fewer batches of logits than of windows".into(),
            ));
        }
        let case = self.windows.case;
        self.settle(case.size()[0]);
        drop(self.sums);
        let loss = (case.classes()).map(|_| self.loss / self.scored_count.max(1) as f64);
        Ok(Prediction {
            classes: case.grid.restore_mask(self.settled),
            loss,
        })
    }

    /// Where the sums of a row of the case start.
    fn row(&self, z: usize, y: usize) -> usize {
        let [_, height, width] = self.windows.case.size();
        (z % self.windows.patch[0] * height + y) * (self.classes + 1) * width
    }

    fn add_window(&mut self, corner: Corner, logits: &[f32]) {
        let (patch, size) = (self.windows.patch, self.windows.case.size());
        for (from, [z, y, x], length) in rows(corner, patch, size) {
            let across = self.weights[0][from[0]] * self.weights[1][from[1]];
            let weights = self.weights[2][from[2]..][..length]
                .iter()
                .map(|weight| weight * across);
            let start = self.row(z, y);
            let mut sums = self.sums[start..].chunks_exact_mut(size[2]);
            for (logits, sums) in logits.chunks_exact(voxels(patch)).zip(&mut sums) {
                let terms = weights.clone().zip(&logits[offset(from, patch)..]);
                (sums[x..].iter_mut().zip(terms))
                    .for_each(|(sum, (weight, logit))| *sum += weight * logit);
            }
            let totals = sums.next().unwrap_or_default();
            (totals[x..].iter_mut().zip(weights)).for_each(|(total, weight)| *total += weight);
        }
    }

    /// Decides the slices before `end`, and clears their place in the ring.
    fn settle(&mut self, end: usize) {
        let [_, height, width] = self.windows.case.size();
        for row in self.settled.len() / width..end * height {
            let start = self.row(row / height, row % height);
            let sums = &mut self.sums[start..][..(self.classes + 1) * width];
            for x in 0..width {
                let logit = |class: usize| sums[class * width + x] / sums[self.classes * width + x];
                let best = (1..self.classes).fold(0, |best, class| {
                    if logit(class) > logit(best) {
                        class
                    } else {
                        best
                    }
                });
                if let Some(mask) = self.windows.case.classes()
                    && !self.windows.case.is_ignored(mask[row * width + x])
                {
                    self.scored_count += 1;
                    let total: f32 = (0..self.classes)
                        .map(|class| (logit(class) - logit(best)).exp())
                        .sum();
                    self.loss +=
                        f64::from(total.ln() + (logit(best) - logit(mask[row * width + x].into())));
                }
                self.settled.push(best as u8);
            }
            sums.fill(0.0);
        }
    }
}

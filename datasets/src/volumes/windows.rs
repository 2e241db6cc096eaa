//! The windows that cover a case.

use std::num::NonZeroUsize;

use super::cut::{Corner, PatchSize, copy, resolve_patch};
use super::{Size, places, voxels};
use crate::{Blend, Case, Error};

/// Patches that cover a case and overlap by half or more, in batches of one size.
///
/// ```no_run
/// # use smolder_datasets::{Case, Error, Windows};
/// # fn model(values: &[f32]) -> Vec<f32> { unimplemented!() }
/// # fn main() -> Result<(), Error> {
/// let case = Case::read("scan.nii.gz".as_ref())?;
/// let windows = Windows::new(&case, 96, 2.try_into().unwrap())?;
/// let mut blend = windows.blend(3)?;
/// for values in windows.batches() {
///     blend.add(&model(&values))?;
/// }
/// case.write_mask(&blend.finish()?.classes, &[0, 1, 4], "masks".as_ref())?;
/// # Ok(())
/// # }
/// ```
pub struct Windows<'a> {
    pub(super) case: &'a Case,
    pub(super) patch: Size,
    pub(super) batch_size: usize,
    /// In the order of the slowest axis.
    pub(super) corners: Vec<Corner>,
}

impl<'a> Windows<'a> {
    /// Creates windows of size `patch`. Along an axis shorter than that, the case lies in the middle.
    ///
    /// # Errors
    ///
    /// If a batch would be empty or over 2,000 million values.
    pub fn new(
        case: &'a Case,
        patch: impl Into<PatchSize>,
        batch_size: NonZeroUsize,
    ) -> Result<Self, Error> {
        let batch_size = batch_size.get();
        let patch = resolve_patch(
            patch.into(),
            case.scan.axes(),
            batch_size.saturating_mul(case.channels()),
        )?;
        let [z, y, x] = std::array::from_fn(|axis| starts(case.size()[axis], patch[axis]));
        let corners = places([z.len(), y.len(), x.len()])
            .map(|[i, j, k]| [z[i], y[j], x[k]])
            .collect();
        Ok(Self {
            case,
            patch,
            batch_size,
            corners,
        })
    }

    /// The values of each batch, `[batch_size, channels, patch..]`. Zeros fill up the last.
    pub fn batches(&self) -> impl ExactSizeIterator<Item = Vec<f32>> {
        let length = self.case.channels() * voxels(self.patch);
        self.corners.chunks(self.batch_size).map(move |corners| {
            let mut batch = vec![0.0; self.batch_size * length];
            for (&corner, values) in corners.iter().zip(batch.chunks_exact_mut(length)) {
                copy(
                    self.case.values(),
                    self.case.size(),
                    corner,
                    self.patch,
                    values,
                );
            }
            batch
        })
    }

    /// Starts to gather the outputs of a model with that many `classes`.
    ///
    /// # Errors
    ///
    /// If there are over 256 classes or fewer than the mask has, or too many for the host's memory.
    pub fn blend(&self, classes: usize) -> Result<Blend<'_>, Error> {
        Blend::new(self, classes)
    }
}

/// Evenly spread, from one end of an axis to the other.
fn starts(length: usize, side: usize) -> Vec<isize> {
    if length <= side {
        return vec![(length as isize - side as isize) / 2];
    }
    let room = length - side;
    let steps = room.div_ceil((side / 2).max(1));
    (0..=steps)
        .map(|step| (step * room / steps) as isize)
        .collect()
}

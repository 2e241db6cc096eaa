//! Patches out of a case. What lies outside the case stays as it was, which pads with zeros.

use std::array::from_fn;

use super::{Size, offset, places, voxels};
use crate::Error;

/// The most values of a batch of patches.
const MAX_VALUES: usize = 2_000_000_000;

/// Where a patch's first voxel lies in its case.
pub(super) type Corner = [isize; 3];

/// The depth, height and width of a patch. A 2D patch ignores the depth.
///
/// It converts from the side of a square or cube, `[height, width]` or `[depth, height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchSize(pub [usize; 3]);

impl From<usize> for PatchSize {
    fn from(side: usize) -> Self {
        Self([side; 3])
    }
}

impl From<[usize; 2]> for PatchSize {
    fn from([height, width]: [usize; 2]) -> Self {
        Self([1, height, width])
    }
}

impl From<[usize; 3]> for PatchSize {
    fn from(sides: [usize; 3]) -> Self {
        Self(sides)
    }
}

impl From<&[usize]> for PatchSize {
    /// Takes the last three `sides`, with 1 for each that is missing.
    fn from(sides: &[usize]) -> Self {
        Self([2, 1, 0].map(|index| sides.iter().nth_back(index).copied().unwrap_or(1)))
    }
}

/// Returns the size of `patch` on data with `axes`, after checking that of a batch of `copies`.
pub(super) fn resolve_patch(patch: PatchSize, axes: usize, copies: usize) -> Result<Size, Error> {
    let [depth, height, width] = patch.0;
    let size = [if axes == 3 { depth } else { 1 }, height, width];
    match size.into_iter().fold(copies, usize::saturating_mul) {
        1..=MAX_VALUES => Ok(size),
        _ => Err(Error::Invalid(format!(
            "a batch of patches with sides {:?} would be empty or over {} million values",
            &size[3 - axes..],
            MAX_VALUES / 1_000_000
        ))),
    }
}

/// The rows that a patch shares with its case: the start of each in the patch and in the case,
/// and its length.
pub(super) fn rows(
    corner: Corner,
    patch: Size,
    case: Size,
) -> impl Iterator<Item = (Size, Size, usize)> {
    let in_patch = corner.map(|at| at.min(0).unsigned_abs());
    let in_case = corner.map(|at| at.max(0).unsigned_abs());
    let [depth, height, width] = from_fn(|i| (patch[i] - in_patch[i]).min(case[i] - in_case[i]));
    places([depth, height, 1]).map(move |row| {
        (
            from_fn(|i| in_patch[i] + row[i]),
            from_fn(|i| in_case[i] + row[i]),
            width,
        )
    })
}

/// Copies each channel of a patch at `corner` from `source` into `target`.
pub(super) fn copy<S: Copy, T: From<S>>(
    source: &[S],
    case: Size,
    corner: Corner,
    patch: Size,
    target: &mut [T],
) {
    for (source, target) in source
        .chunks_exact(voxels(case))
        .zip(target.chunks_exact_mut(voxels(patch)))
    {
        for (to, from, length) in rows(corner, patch, case) {
            let row = &source[offset(from, case)..][..length];
            (target[offset(to, patch)..].iter_mut().zip(row))
                .for_each(|(to, &from)| *to = from.into());
        }
    }
}

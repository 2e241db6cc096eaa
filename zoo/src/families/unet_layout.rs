//! Chooses a U-Net's patch size, depth and strides, by the rules of nnU-Net (Isensee et al., 2021).

use serde::{Deserialize, Serialize};

/// The maximum number of levels after the first.
const MAX_DOWNSAMPLINGS: usize = 5;
/// An axis is halved only if that leaves at least this many voxels.
const MIN_FEATURE_MAP_SIDE: usize = 4;
const FIRST_WIDTH: usize = 32;
const MAX_WIDTH: usize = 320;
/// Up to this batch size, the statistics of a batch are too noisy for BatchNorm.
const MAX_INSTANCE_NORM_BATCH_SIZE: usize = 2;

/// The depth, strides and normalization of a [`UNet`](crate::UNet).
///
/// ```
/// use smolder_zoo::UNetLayout;
///
/// // Thick slices are halved only once the other axes are about as coarse.
/// let spacing = [3.6, 0.625, 0.625];
/// let patch = UNetLayout::plan_patch(&[20, 320, 320], &spacing, 96 * 96 * 96);
/// assert_eq!(patch, [20, 192, 192]);
/// let layout = UNetLayout::plan(&patch, &spacing, 2);
/// assert_eq!(layout.strides()[..3], [[1, 2, 2], [1, 2, 2], [2, 2, 2]]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UNetLayout {
    /// For each downsampling, whether it halves the depth, the height and the width. The first that
    /// halves none ends the encoder.
    halved_axes: [[bool; 3]; MAX_DOWNSAMPLINGS],
    /// Whether the model has instance normalization in place of BatchNorm.
    pub instance_norm: bool,
}

impl UNetLayout {
    /// Returns the layout for batches of `batch_size` patches. `patch` and the voxel `spacing` have
    /// two or three axes, outermost first. An empty `spacing` is isotropic.
    ///
    /// # Panics
    /// If `patch` has more than three axes.
    pub fn plan(patch: &[usize], spacing: &[f32], batch_size: usize) -> Self {
        let (mut sides, mut spacing) = (patch.to_vec(), spacing.to_vec());
        spacing.resize(patch.len(), 1.0);
        let mut halved_axes = [[false; 3]; MAX_DOWNSAMPLINGS];
        for is_halved in &mut halved_axes {
            let mut axes: Vec<_> = (0..patch.len())
                .filter(|&axis| sides[axis] >= 2 * MIN_FEATURE_MAP_SIDE)
                .collect();
            let finest = axes
                .iter()
                .map(|&axis| spacing[axis])
                .fold(f32::MAX, f32::min);
            axes.retain(|&axis| spacing[axis] < 2.0 * finest);
            // A level that halves only one short axis is not worth its weights.
            if matches!(axes[..], [axis] if sides[axis] < 3 * MIN_FEATURE_MAP_SIDE) {
                break;
            }
            for axis in axes {
                is_halved[3 - patch.len() + axis] = true;
                sides[axis] = sides[axis].div_ceil(2);
                spacing[axis] *= 2.0;
            }
        }
        Self {
            halved_axes,
            instance_norm: batch_size <= MAX_INSTANCE_NORM_BATCH_SIZE,
        }
    }

    /// Returns the patch for cases of `median_shape` at `spacing`: that shape, shortened along its
    /// physically longest axis until it has at most `max_voxel_count` voxels. Each side is a
    /// multiple of the total stride along its axis.
    ///
    /// # Panics
    /// As [`plan`](Self::plan).
    pub fn plan_patch(
        median_shape: &[usize],
        spacing: &[f32],
        max_voxel_count: usize,
    ) -> Vec<usize> {
        let mut sides = median_shape.to_vec();
        loop {
            let strides = Self::plan(&sides, spacing, 1).strides();
            let round_up = |(axis, side): (usize, &usize)| {
                let along_axis = strides.iter().map(|level| level[3 - sides.len() + axis]);
                side.next_multiple_of(along_axis.product())
            };
            let patch: Vec<_> = sides.iter().enumerate().map(round_up).collect();
            let voxel_count = patch.iter().copied().fold(1, usize::saturating_mul);
            let extents = (sides.iter().enumerate())
                .filter(|(_, side)| **side > 1)
                .map(|(axis, &side)| (axis, side as f32 * spacing.get(axis).unwrap_or(&1.0)));
            let longest = extents.clone().map(|it| it.1).fold(0.0, f32::max);
            // Axes of equal extent shrink together, so that a square slice gets a square patch.
            let axes: Vec<_> = extents.filter(|it| it.1 == longest).collect();
            if voxel_count <= max_voxel_count || axes.is_empty() {
                return patch;
            }
            for (axis, _) in axes {
                sides[axis] -= (sides[axis] / 1024).max(1);
            }
        }
    }

    /// Returns the stride along depth, height and width into each level after the first.
    pub fn strides(&self) -> Vec<[usize; 3]> {
        let levels = self
            .halved_axes
            .iter()
            .take_while(|axes| axes.contains(&true));
        levels
            .map(|axes| axes.map(|is_halved| 1 + usize::from(is_halved)))
            .collect()
    }

    /// Returns the channels of each level.
    pub fn widths(&self) -> Vec<usize> {
        let levels = 0..=self.strides().len();
        levels
            .map(|level| MAX_WIDTH.min(FIRST_WIDTH << level))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::UNetLayout;

    #[test]
    fn a_small_median_shape_is_rounded_up_to_its_total_stride() {
        let patch = UNetLayout::plan_patch(&[36, 50, 35], &[1.0; 3], 96 * 96 * 96);
        assert_eq!(patch, [40, 56, 40]);
        let layout = UNetLayout::plan(&patch, &[], 2);
        assert_eq!(layout.strides(), [[2; 3]; 3]);
        assert_eq!(layout.widths(), [32, 64, 128, 256]);
        assert!(layout.instance_norm && !UNetLayout::plan(&patch, &[], 3).instance_norm);
    }

    #[test]
    fn a_large_median_shape_is_shortened_to_the_voxel_limit() {
        let patch = UNetLayout::plan_patch(&[482, 512, 512], &[1.0; 3], 96 * 96 * 96);
        assert_eq!(patch, [96; 3]);
        let patch = UNetLayout::plan_patch(&[20, 320, 320], &[3.6, 0.625, 0.625], 96 * 96 * 96);
        assert_eq!(patch, [20, 192, 192]);
        assert_eq!(
            UNetLayout::plan_patch(&[40, 4000], &[], 256 * 256),
            [40, 1632]
        );
        assert_eq!(UNetLayout::plan_patch(&[9, 9], &[], 0), [1, 1]);
    }

    #[test]
    fn coarse_axes_are_halved_late_and_short_axes_stop_early() {
        let layout = UNetLayout::plan(&[10, 256, 224], &[5.0, 1.5625, 1.5625], 2);
        let expected = [[1, 2, 2], [2, 2, 2], [1, 2, 2], [1, 2, 2], [1, 2, 2]];
        assert_eq!(layout.strides(), expected);
        assert_eq!(UNetLayout::plan(&[7, 11], &[], 8).widths(), [32]);
    }
}

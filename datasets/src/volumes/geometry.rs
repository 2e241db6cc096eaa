//! Where a volume's voxels lie in space, and the one order in which all volumes are held.

use std::array::from_fn;

use nifti::NiftiHeader;

use super::{Size, places, voxels};

/// How far two unit vectors may differ and still be one direction: about one degree.
const TOLERANCE: f64 = 0.02;

/// A volume's grid in the scanner's space, whose axes point right, anterior and superior.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    /// Voxels along each of the file's axes, fastest first.
    dims: [usize; 3],
    /// The unit vector of each of the file's axes.
    directions: [[f64; 3]; 3],
    /// The distance between voxels along each of the file's axes.
    steps: [f64; 3],
    origin: [f64; 3],
    /// The unit of `steps` and `origin`, in millimeters.
    unit: f64,
    /// Whether the header says anything about directions.
    stated: bool,
}

impl Geometry {
    /// From the sform, or else the qform, as nibabel has it.
    pub(super) fn new(header: &NiftiHeader, dims: [usize; 3]) -> Self {
        let steps = from_fn(|axis| match header.pixdim[axis + 1].abs() {
            step if step.is_normal() => f64::from(step),
            _ => 1.0,
        });
        let unstated = Self {
            dims,
            directions: [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]],
            steps,
            origin: [0.0; 3],
            // NIfTI's codes for meters and micrometers.
            unit: match header.xyzt_units & 0x07 {
                1 => 1e3,
                3 => 1e-3,
                _ => 1.0,
            },
            stated: false,
        };
        let rows = [header.srow_x, header.srow_y, header.srow_z];
        let column = |axis: usize| rows.map(|row| f64::from(row[axis]));
        let lengths: [f64; 3] = from_fn(|axis| distance(column(axis), [0.0; 3]));
        let sform = Self {
            directions: from_fn(|axis| column(axis).map(|part| part / lengths[axis])),
            steps: lengths,
            origin: column(3),
            stated: header.sform_code != 0,
            ..unstated
        };

        let [b, c, d] = [header.quatern_b, header.quatern_c, header.quatern_d].map(f64::from);
        let mut directions = rotation([(1.0 - b * b - c * c - d * d).max(0.0).sqrt(), b, c, d]);
        if header.pixdim[0] < 0.0 {
            directions[2] = directions[2].map(|part| -part);
        }
        let qform = Self {
            directions,
            origin: [header.quatern_x, header.quatern_y, header.quatern_z].map(f64::from),
            stated: header.qform_code != 0,
            ..unstated
        };
        let sound = |form: &Self| {
            form.stated
                && form
                    .directions
                    .as_flattened()
                    .iter()
                    .all(|part| part.is_finite())
        };
        [sform, qform].into_iter().find(sound).unwrap_or(unstated)
    }

    /// For the held axes (superior, anterior, right): the nearest of the file's axes, and whether
    /// that runs the other way.
    fn axes(&self) -> [(usize, bool); 3] {
        let fit = |order: &[usize; 3]| {
            (0..3)
                .map(|i| self.directions[order[i]][2 - i].abs())
                .sum::<f64>()
        };
        let orders = [
            [0, 1, 2],
            [0, 2, 1],
            [1, 0, 2],
            [1, 2, 0],
            [2, 0, 1],
            [2, 1, 0],
        ];
        let best = orders
            .into_iter()
            .max_by(|a, b| fit(a).total_cmp(&fit(b)))
            .unwrap_or([2, 1, 0]);
        from_fn(|i| (best[i], self.directions[best[i]][2 - i] < 0.0))
    }

    /// The size as held.
    pub(super) fn size(&self) -> Size {
        self.axes().map(|(axis, _)| self.dims[axis])
    }

    /// The distance between voxels along each held axis, in millimeters.
    pub(super) fn spacing(&self) -> [f64; 3] {
        self.axes().map(|(axis, _)| self.steps[axis] * self.unit)
    }

    /// Returns the file offsets of each held row.
    fn row_offsets(&self) -> impl Iterator<Item = impl Iterator<Item = usize> + use<>> + use<> {
        let file_strides = [1, self.dims[0], self.dims[0] * self.dims[1]];
        let (axes, size) = (self.axes(), self.size());
        let get_offset = move |axis: usize, index: usize| {
            let (file_axis, is_reversed) = axes[axis];
            let index = if is_reversed {
                size[axis] - 1 - index
            } else {
                index
            };
            index * file_strides[file_axis]
        };
        places([size[0], size[1], 1]).map(move |[z, y, _]| {
            let start = get_offset(0, z) + get_offset(1, y);
            (0..size[2]).map(move |x| start + get_offset(2, x))
        })
    }

    /// Reorders each channel of `values` from the file's axes to the held ones.
    pub(super) fn hold<T: Copy>(&self, values: &mut [T]) {
        if self.axes() == [(2, false), (1, false), (0, false)] {
            return;
        }
        for channel in values.chunks_exact_mut(voxels(self.dims)) {
            let stored = channel.to_vec();
            for (row, offsets) in channel
                .chunks_exact_mut(self.size()[2])
                .zip(self.row_offsets())
            {
                (row.iter_mut().zip(offsets)).for_each(|(value, offset)| *value = stored[offset]);
            }
        }
    }

    /// The reverse of [`Geometry::hold`], for one channel.
    pub(super) fn store(&self, held: &[u8]) -> Vec<u8> {
        let mut stored = vec![0; held.len()];
        (self.row_offsets().flatten().zip(held))
            .for_each(|(offset, &value)| stored[offset] = value);
        stored
    }

    /// Why `mask` cannot go with an image of this geometry.
    pub(super) fn conflict(&self, mask: &Self) -> Option<String> {
        let turned =
            (0..3).any(|axis| distance(self.directions[axis], mask.directions[axis]) > TOLERANCE);
        let (ours, theirs) = (self.code(), mask.code());
        if !(self.stated && mask.stated && turned) {
            let [ours, theirs] = [self, mask].map(
                |Self {
                     dims: [x, y, z], ..
                 }| format!("{x}×{y}×{z}"),
            );
            (ours != theirs)
                .then(|| format!("the mask's shape is {theirs}, but its image's is {ours}"))
        } else if ours == theirs {
            Some("the mask's orientation is tilted against its image's".to_owned())
        } else {
            Some(format!(
                "the mask's orientation is {theirs}, but its image's is {ours}"
            ))
        }
    }

    /// Describes how the origin or the voxel size of `mask` differs from this image's. A mask that
    /// states no geometry takes its image's.
    pub(super) fn describe_misalignment(&self, mask: &Self) -> Option<String> {
        let min_step = self.steps.into_iter().fold(f64::INFINITY, f64::min);
        let (property, expected, actual) = if !mask.stated {
            return None;
        } else if distance(self.steps, mask.steps) > TOLERANCE * min_step {
            ("voxel size", self.steps, mask.steps)
        } else if self.stated && distance(self.origin, mask.origin) > min_step / 2.0 {
            ("origin", self.origin, mask.origin)
        } else {
            return None;
        };
        Some(format!(
            "the mask's {property} is {actual:.2?}, but its image's is {expected:.2?}: resample \
             the mask to the image's grid, or copy the image's header if the voxels are aligned"
        ))
    }

    /// Where each of the file's axes points, such as `RAS`.
    fn code(&self) -> String {
        let mut code = ['?'; 3];
        for ((axis, reversed), letters) in
            self.axes()
                .into_iter()
                .zip([['S', 'I'], ['A', 'P'], ['R', 'L']])
        {
            code[axis] = letters[usize::from(reversed)];
        }
        code.iter().collect()
    }
}

/// Where a unit quaternion turns each of the three axes.
pub(super) fn rotation([a, b, c, d]: [f64; 4]) -> [[f64; 3]; 3] {
    [
        [
            a * a + b * b - c * c - d * d,
            2.0 * (b * c + a * d),
            2.0 * (b * d - a * c),
        ],
        [
            2.0 * (b * c - a * d),
            a * a + c * c - b * b - d * d,
            2.0 * (c * d + a * b),
        ],
        [
            2.0 * (b * d + a * c),
            2.0 * (c * d - a * b),
            a * a + d * d - b * b - c * c,
        ],
    ]
}

pub(super) fn distance(a: [f64; 3], b: [f64; 3]) -> f64 {
    (0..3).map(|i| (a[i] - b[i]).powi(2)).sum::<f64>().sqrt()
}

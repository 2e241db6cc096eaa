//! An image or a mask as read from any kind of file, in the held order.

use std::io;
use std::path::{Path, PathBuf};

use super::format::CaseFormat;
use super::header::Header;
use super::mask::{MaskValues, ValueIndexer, to_classes};
use super::nifti::{self, is_nifti};
use super::raster::Raster;
use super::{Size, mask_image, voxels};
use crate::Error;

/// An image with its own intensities.
#[derive(Clone)]
pub(super) struct Scan {
    /// `[1, height, width]` if there are two axes.
    pub size: Size,
    /// `[channels, size..]`. Some may be NaN or infinite.
    pub values: Vec<f32>,
    /// Only a NIfTI file has one.
    pub header: Option<Header>,
    axes: usize,
}

pub(super) struct Mask {
    pub values: MaskValues,
    /// For each voxel, an index into `values`.
    pub indices: Vec<u8>,
    /// How its origin or voxel size differs from the image's.
    pub misalignment: Option<String>,
}

impl Scan {
    /// Reads `path`, with the other channel files of its case if `format` has such.
    pub(super) fn read(path: &Path, format: &CaseFormat) -> Result<Self, Error> {
        Self::read_files(&format.list_channel_files(path), format)
    }

    /// Reads one or more `files` on the same grid, and concatenates their channels.
    pub(super) fn read_files(files: &[PathBuf], format: &CaseFormat) -> Result<Self, Error> {
        let mut scan = Self::read_file(&files[0], format)?;
        for file in &files[1..] {
            let channel = Self::read_file(file, format)?;
            let is_aligned = match (&scan.header, &channel.header) {
                (Some(Header { geometry, .. }), Some(other)) => {
                    geometry.conflict(&other.geometry).is_none()
                        && geometry.describe_misalignment(&other.geometry).is_none()
                }
                (first, other) => first.is_none() && other.is_none(),
            };
            if !is_aligned || channel.size != scan.size {
                let first = files[0].display();
                let problem = format!("this channel differs from {first} in shape or geometry");
                return Err(Error::layout(file, problem));
            }
            scan.values.reserve_exact(channel.values.len());
            scan.values.extend(channel.values);
        }
        // Gray and color images can then be mixed in a data set.
        if scan.header.is_none() && scan.axes == 2 && scan.channels() == 1 {
            scan.values = scan.values.repeat(3);
        }
        Ok(scan)
    }

    fn read_file(path: &Path, format: &CaseFormat) -> Result<Self, Error> {
        let (mut size, values, header) = if is_nifti(path) {
            let (header, mut values) = nifti::read(path, |value| Ok(value as f32))?;
            header.geometry.hold(&mut values);
            (header.geometry.size(), values, Some(header))
        } else {
            let raster = Raster::read(path, format)?;
            (raster.size, raster.values, None)
        };
        if !values.iter().any(|value| value.is_finite()) {
            return Err(Error::decode(path, "every voxel is NaN or infinite"));
        }
        let is_2d = match &header {
            None => size[0] == 1,
            Some(_) if format.is_format_1 || format.has_nifti_volumes => false,
            Some(_) => is_single_slice(size),
        };
        if is_2d {
            size = move_slice_axis(size, size);
        }
        Ok(Self {
            size,
            values,
            header,
            axes: if is_2d { 2 } else { 3 },
        })
    }

    pub(super) fn axes(&self) -> usize {
        self.axes
    }

    pub(super) fn channels(&self) -> usize {
        self.values.len() / voxels(self.size)
    }

    /// The distance between voxels along each axis of `size`, if the file states it.
    pub(super) fn spacing(&self) -> Option<[f64; 3]> {
        let geometry = self.header.as_ref()?.geometry;
        Some(match self.axes {
            2 => move_slice_axis(geometry.spacing(), geometry.size()),
            _ => geometry.spacing(),
        })
    }

    /// Reads the mask of this image.
    pub(super) fn read_mask(&self, path: &Path, format: &CaseFormat) -> Result<Mask, Error> {
        let fail = |problem: String| Err(Error::layout(path, problem));
        let ((values, indices), misalignment) = match (&self.header, is_nifti(path)) {
            (Some(Header { geometry, .. }), true) => {
                let (header, values, mut indices) = read_nifti_mask(path, format)?;
                if let Some(conflict) = geometry.conflict(&header.geometry) {
                    return fail(conflict);
                }
                if header.channels > 1 {
                    let channels = header.channels;
                    return fail(format!("a mask has one channel, and this has {channels}"));
                }
                geometry.hold(&mut indices);
                (
                    (values, indices),
                    geometry.describe_misalignment(&header.geometry),
                )
            }
            (None, false) => {
                let (size, mask) = mask_image::read(path, format)?;
                if size != self.size {
                    let [mask, image] = [size, self.size].map(|size| match size {
                        [1, height, width] => format!("{width}×{height}"),
                        [depth, height, width] => format!("{width}×{height}×{depth}"),
                    });
                    return fail(format!(
                        "the mask's shape is {mask}, but its image's is {image}"
                    ));
                }
                (mask, None)
            }
            _ => return fail("a mask must be a NIfTI file if and only if its image is".into()),
        };
        if let Some(threshold) = format.mask_threshold
            && threshold > 1.0
            && values.max_level == 1.0
        {
            return fail(format!(
                "this mask has only the levels 0 and 1, so --mask-threshold {threshold} would erase \
                 its foreground: scale it like the other masks"
            ));
        }
        Ok(Mask {
            values,
            indices,
            misalignment,
        })
    }

    /// Reads the mask of this image, as the class of each voxel among `labels`.
    pub(super) fn read_classes(
        &self,
        path: &Path,
        labels: &[i64],
        format: &CaseFormat,
    ) -> Result<Vec<u8>, Error> {
        let mut mask = self.read_mask(path, format)?;
        let table = (mask.values.to_labels(format))
            .and_then(|mask_labels| to_classes(&mask_labels, labels))
            .map_err(|problem| Error::layout(path, problem))?;
        (mask.indices.iter_mut()).for_each(|index| *index = table[usize::from(*index)]);
        Ok(mask.indices)
    }

    /// Encodes `classes`, on the grid of this image's file, as the content of the mask file `path`.
    pub(super) fn encode_mask(
        &self,
        classes: &[u8],
        labels: &[i64],
        format: &CaseFormat,
        path: &Path,
    ) -> io::Result<Vec<u8>> {
        let compress = path
            .extension()
            .is_some_and(|e| e.eq_ignore_ascii_case("gz"));
        match &self.header {
            Some(header) => nifti::encode(header, classes, labels, compress),
            None => mask_image::encode(self.size, classes, labels, format),
        }
    }
}

pub(super) fn is_single_slice(size: Size) -> bool {
    size.iter().filter(|&&length| length == 1).count() == 1
}

/// Moves the element of the first axis of length 1 in `size` to the front. The voxels' order is
/// the same for the resulting axes.
fn move_slice_axis<T>(mut elements: [T; 3], size: Size) -> [T; 3] {
    let axis = size.iter().position(|&length| length == 1);
    elements[..=axis.unwrap_or_default()].rotate_right(1);
    elements
}

fn read_nifti_mask(
    path: &Path,
    format: &CaseFormat,
) -> Result<(Header, MaskValues, Vec<u8>), Error> {
    let mut indexer = ValueIndexer::new(format);
    let (header, indices) = nifti::read(path, |value| indexer.get_index(value, value))?;
    Ok((header, indexer.into_levels(), indices))
}

/// Checks a mask without its image, and returns its size.
pub(super) fn check_mask(path: &Path, format: &CaseFormat) -> Result<Size, Error> {
    match is_nifti(path) {
        true => Ok(read_nifti_mask(path, format)?.0.geometry.size()),
        false => Ok(mask_image::read(path, format)?.0),
    }
}

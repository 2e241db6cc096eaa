//! The aspect ratio and the value range of a training set, from a sample of its files.

use std::path::Path;

use super::decode::{decode_file, read_properties};
use super::depth::{Decoded, MIN_IMAGE_COVERAGE, round_to_full_scale};
use super::window::MAX_ORDINARY_ASPECT;
use crate::{Error, Images, PixelRange};

const SAMPLE_COUNT: usize = 128;
/// The fraction of a full scale that a set must span to be scaled by it.
const MIN_SET_COVERAGE: f32 = 0.5;
/// An image is an outlier if it exceeds the range of 90% of the images by this many times its span.
const MAX_RANGE_EXTENSION: f32 = 4.0;
/// An image that keeps fewer of the 255 levels has lost its content.
const MIN_LEVEL_COUNT: f32 = 8.0;

/// What up to 128 evenly spaced files of a set have in common. Unreadable files are left out.
pub struct ImageStatistics<'a> {
    /// Width over height, in ascending order.
    aspect_ratios: Vec<f64>,
    /// The files of more than 8 bits a sample, with their labels.
    deep_files: Vec<(&'a Path, u32)>,
}

struct ImageRange<'a> {
    file: &'a Path,
    label: u32,
    min: f32,
    max: f32,
}

impl<'a> ImageStatistics<'a> {
    /// Reads the headers of the sampled files.
    pub fn new(images: &'a Images) -> Self {
        let (mut aspect_ratios, mut deep_files) = (Vec::new(), Vec::new());
        for (file, label) in images.sample_files(SAMPLE_COUNT) {
            if let Ok(properties) = read_properties(file) {
                aspect_ratios.push(properties.aspect_ratio);
                deep_files.extend(properties.is_deep.then_some((file, label)));
            }
        }
        aspect_ratios.sort_by(f64::total_cmp);
        Self {
            aspect_ratios,
            deep_files,
        }
    }

    /// Returns the median of width over height, if three quarters of the images are
    /// [elongated](crate::Loader::with_keep_elongated) in the same direction.
    pub fn elongated_aspect_ratio(&self) -> Option<f64> {
        let ratios = &self.aspect_ratios;
        let last = ratios.len().checked_sub(1)?;
        let is_wide = ratios[last / 4] > MAX_ORDINARY_ASPECT;
        let is_tall = ratios[last - last / 4] < 1.0 / MAX_ORDINARY_ASPECT;
        (is_wide || is_tall).then(|| ratios[last / 2])
    }

    /// Decodes the files of more than 8 bits, and returns their range without outliers. The range
    /// that a model was trained with, `inherited`, stays where it suits them.
    ///
    /// # Errors
    ///
    /// [`Error::MixedRanges`] if one range would leave images of several classes nearly flat.
    pub fn measure_range(&self, inherited: PixelRange) -> Result<PixelRange, Error> {
        let inherited = match inherited {
            PixelRange::Nominal => [Some([0.0, 65535.0]), Some([0.0, 1.0])],
            PixelRange::PerImage => [None; 2],
            PixelRange::Fixed { uint16, float } => [uint16, float],
        };
        let mut by_type = [Vec::new(), Vec::new()];
        for &(file, label) in &self.deep_files {
            if let Ok((Decoded::Deep(image), _)) = decode_file(file)
                && let Some([min, max]) = image.measure_range()
            {
                by_type[usize::from(!image.is_uint16())].push(ImageRange {
                    file,
                    label,
                    min,
                    max,
                });
            }
        }
        // Beside 8-bit images, which are not stretched, the others should not be either.
        let min_coverage = match self.deep_files.len() < self.aspect_ratios.len() {
            true => MIN_IMAGE_COVERAGE,
            false => MIN_SET_COVERAGE,
        };
        let choose_range = |index: usize| {
            let Some(measured) = merge_ranges(&by_type[index]) else {
                return Ok(None);
            };
            let range = inherited[index].filter(|&range| is_suitable(range, measured));
            let range = range.unwrap_or_else(|| round_to_full_scale(measured, min_coverage));
            check_contrast(&by_type[index], range).map(|()| Some(range))
        };
        Ok(match (choose_range(0)?, choose_range(1)?) {
            (None, None) => PixelRange::PerImage,
            (uint16, float) => PixelRange::Fixed { uint16, float },
        })
    }
}

/// Returns the union of the ranges, without those of outlying images.
fn merge_ranges(images: &[ImageRange]) -> Option<[f32; 2]> {
    let last = images.len().checked_sub(1)?;
    let mut minima: Vec<_> = images.iter().map(|image| image.min).collect();
    let mut maxima: Vec<_> = images.iter().map(|image| image.max).collect();
    minima.sort_by(f32::total_cmp);
    maxima.sort_by(|a, b| b.total_cmp(a));
    let (min, max) = (minima[last / 10], maxima[last / 10]);
    let margin = match max > min {
        true => MAX_RANGE_EXTENSION * (max - min),
        false => f32::INFINITY,
    };
    Some([
        minima.into_iter().find(|&value| value >= min - margin)?,
        maxima.into_iter().find(|&value| value <= max + margin)?,
    ])
}

/// Returns whether `[min, max]` fills a quarter of `range`, and exceeds it by a tenth at most.
fn is_suitable(range: [f32; 2], [min, max]: [f32; 2]) -> bool {
    let span = range[1] - range[0];
    max - min >= span / 4.0 && min >= range[0] - span / 10.0 && max <= range[1] + span / 10.0
}

/// Low contrast in a single class is no error, since it then tells that class from the others.
fn check_contrast(images: &[ImageRange], [min, max]: [f32; 2]) -> Result<(), Error> {
    let min_span = (max - min) * MIN_LEVEL_COUNT / 255.0;
    let loses_content =
        |image: &&ImageRange| image.max > image.min && image.max - image.min < min_span;
    let flattened: Vec<_> = images.iter().filter(loses_content).collect();
    match flattened
        .iter()
        .find(|image| image.label != flattened[0].label)
    {
        Some(image) if 10 * flattened.len() >= images.len() => Err(Error::MixedRanges {
            file: image.file.to_owned(),
            image_range: [image.min, image.max],
            set_range: [min, max],
        }),
        _ => Ok(()),
    }
}

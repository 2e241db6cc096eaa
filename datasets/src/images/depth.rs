//! Images with more than 8 bits a sample, and how their values are scaled to bytes.

use image::{DynamicImage, ImageBuffer};

/// The fraction of an image's values at each end that may be outliers.
const OUTLIER_FRACTION: f32 = 0.005;
/// Percentiles are computed over about this many values.
const PERCENTILE_SAMPLE_COUNT: usize = 1 << 14;
/// The usual markers of missing data, beside NaN, infinity and the ends of the float range.
const NO_DATA_VALUES: [f32; 2] = [-9999.0, -32768.0];
/// The maximum values of normalized floats, and of 8, 10, 12, 14 and 16 bits.
const FULL_SCALES: [f32; 6] = [1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0];
/// The fraction of a full scale that a single image must span to be scaled by it.
pub(super) const MIN_IMAGE_COVERAGE: f32 = 0.125;

/// The values that become 0 and 255 in an image of more than 8 bits a sample. Values outside are
/// clipped. An 8-bit image is never rescaled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PixelRange {
    /// 0 to 65535 for unsigned 16-bit samples, and 0 to 1 for all others.
    Nominal,
    /// The smallest bit depth that holds the image's values, or else their own range.
    PerImage,
    /// One `[min, max]` for each sample type, and [`Self::PerImage`] for a type that has none.
    Fixed {
        /// For unsigned 16-bit samples.
        uint16: Option<[f32; 2]>,
        /// For floats, and for signed or wider integers.
        float: Option<[f32; 2]>,
    },
}

pub(super) enum Samples {
    Uint16(Vec<u16>),
    Float(Vec<f32>),
}

/// Interleaved gray or RGB samples, with alpha last if `channel_count` is even.
pub(super) struct DeepImage {
    pub width: u32,
    pub height: u32,
    pub channel_count: usize,
    pub samples: Samples,
}

/// An image at the depth of its file.
pub(super) enum Decoded {
    Bytes(DynamicImage),
    Deep(DeepImage),
}

impl From<DynamicImage> for Decoded {
    fn from(image: DynamicImage) -> Self {
        let (width, height) = (image.width(), image.height());
        let channel_count = image.color().channel_count().into();
        let samples = match image {
            DynamicImage::ImageLuma16(image) => Samples::Uint16(image.into_raw()),
            DynamicImage::ImageLumaA16(image) => Samples::Uint16(image.into_raw()),
            DynamicImage::ImageRgb16(image) => Samples::Uint16(image.into_raw()),
            DynamicImage::ImageRgba16(image) => Samples::Uint16(image.into_raw()),
            DynamicImage::ImageRgb32F(image) => Samples::Float(image.into_raw()),
            DynamicImage::ImageRgba32F(image) => Samples::Float(image.into_raw()),
            image => return Self::Bytes(image),
        };
        Self::Deep(DeepImage {
            width,
            height,
            channel_count,
            samples,
        })
    }
}

/// Returns 0 to the smallest full scale that holds `[min, max]`, if that spans at least
/// `min_coverage` of it, so that such data gives the same bytes as its 8-bit version. Otherwise
/// returns `[min, max]`, made non-empty.
pub(super) fn round_to_full_scale([min, max]: [f32; 2], min_coverage: f32) -> [f32; 2] {
    match FULL_SCALES
        .into_iter()
        .find(|&scale| min >= 0.0 && max <= scale)
    {
        Some(scale) if min == max || max - min >= min_coverage * scale => [0.0, scale],
        _ => [min, max.max(min.next_up())],
    }
}

impl DeepImage {
    pub fn is_uint16(&self) -> bool {
        matches!(self.samples, Samples::Uint16(_))
    }

    /// Scales the samples to bytes.
    pub fn quantize(&self, range: PixelRange) -> DynamicImage {
        let nominal = [0.0, if self.is_uint16() { 65535.0 } else { 1.0 }];
        let fixed = match range {
            PixelRange::Nominal => Some(nominal),
            PixelRange::PerImage => None,
            PixelRange::Fixed { uint16, .. } if self.is_uint16() => uint16,
            PixelRange::Fixed { float, .. } => float,
        };
        let measure = || {
            Some(round_to_full_scale(
                self.measure_range()?,
                MIN_IMAGE_COVERAGE,
            ))
        };
        let ranges = [fixed.or_else(measure).unwrap_or(nominal), nominal];
        let bytes = match &self.samples {
            Samples::Uint16(values) => self.scale(values, ranges),
            Samples::Float(values) => self.scale(values, ranges),
        };
        let (width, height) = (self.width, self.height);
        match self.channel_count {
            1 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageLuma8),
            2 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageLumaA8),
            3 => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageRgb8),
            _ => ImageBuffer::from_raw(width, height, bytes).map(DynamicImage::ImageRgba8),
        }
        .expect("a decoder returns every sample of every pixel")
    }

    fn scale<T: Copy + Into<f32>>(&self, values: &[T], ranges: [[f32; 2]; 2]) -> Vec<u8> {
        // The cast saturates, and maps NaN to 0.
        let [scale_color, scale_alpha] = ranges.map(|[min, max]| {
            let gain = 255.0 / (max - min);
            move |&value: &T| ((value.into() - min) * gain + 0.5) as u8
        });
        let mut bytes: Vec<u8> = values.iter().map(scale_color).collect();
        if self.channel_count.is_multiple_of(2) {
            for index in (self.channel_count - 1..values.len()).step_by(self.channel_count) {
                bytes[index] = scale_alpha(&values[index]);
            }
        }
        bytes
    }

    /// Returns `[min, max]` of the color samples without outliers and missing data, if any is left.
    pub fn measure_range(&self) -> Option<[f32; 2]> {
        match &self.samples {
            Samples::Uint16(values) => {
                // In data of 12 bits or fewer, the maximum of the type is padding or an overlay.
                let others = values.iter().filter(|&&value| value < u16::MAX).max();
                let is_padded = others.is_some_and(|max| (1..4096).contains(max));
                self.find_extremes(values, |value| !is_padded || value < 65535.0)
            }
            Samples::Float(values) => self.find_extremes(values, |value| {
                value.abs() < 1e30 && !NO_DATA_VALUES.contains(&value)
            }),
        }
    }

    /// The range covers the percentiles and every block of 2 x 2 pixels. So a hot or dead pixel is
    /// an outlier, but a small bright object is not.
    fn find_extremes<T: Copy + Into<f32>>(
        &self,
        values: &[T],
        is_valid: impl Fn(f32) -> bool,
    ) -> Option<[f32; 2]> {
        let pixel_stride = self.channel_count;
        let row_stride = self.width as usize * pixel_stride;
        let color_count = if pixel_stride < 3 { 1 } else { 3 };
        let get = |index: usize| Some(values[index].into()).filter(|&value| is_valid(value));

        let step = (values.len() / pixel_stride / PERCENTILE_SAMPLE_COUNT) | 1;
        let pixels = (0..values.len()).step_by(step * pixel_stride);
        let colors = pixels.flat_map(|start| start..start + color_count);
        let mut sampled: Vec<f32> = colors.filter_map(get).collect();
        let last = sampled.len().checked_sub(1)?;
        let outlier_count = (OUTLIER_FRACTION * sampled.len() as f32) as usize;
        let [mut min, mut max] = [outlier_count, last - outlier_count]
            .map(|rank| *sampled.select_nth_unstable_by(rank, f32::total_cmp).1);

        for row in (row_stride..values.len()).step_by(row_stride) {
            for pixel in (row + pixel_stride..row + row_stride).step_by(pixel_stride) {
                for index in pixel..pixel + color_count {
                    if get(index).is_none_or(|value| (min..=max).contains(&value)) {
                        continue;
                    }
                    let offsets = [0, pixel_stride, row_stride, row_stride + pixel_stride];
                    if let [Some(a), Some(b), Some(c), Some(d)] = offsets.map(|it| get(index - it))
                    {
                        max = max.max(a.min(b).min(c).min(d));
                        min = min.min(a.max(b).max(c).max(d));
                    }
                }
            }
        }
        Some([min, max])
    }
}

//! Image files other than NIfTI, as planes of values.

use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, Rgb, Rgb32FImage};

use super::format::CaseFormat;
use super::tiff::Tiff;
use super::{Size, voxels};
use crate::images::alpha::choose_background;
use crate::images::decode::{orientation, read_header, read_image_with, read_whole};
use crate::{Decoding, Error};

pub(super) type Failure = Box<dyn std::error::Error>;

/// An upright image, or a stack of them.
pub(super) struct Raster {
    pub size: Size,
    /// `[channels, size..]`
    pub values: Vec<f32>,
    /// The value of an opaque pixel, if the file declares its last channel to be alpha.
    pub alpha_max: Option<f32>,
    /// The `0xRRGGBB` color of each value, if these are palette indices.
    pub palette: Vec<i64>,
}

impl Raster {
    /// Reads an image. Transparency is composited, and a gray file has one channel.
    pub(super) fn read(path: &Path, format: &CaseFormat) -> Result<Self, Error> {
        let bytes = read_whole(path)?;
        let to_error = |error| Error::decode(path, error);
        let tiff = Tiff::open(path, &bytes, format).map_err(to_error)?;
        if let Some(tiff) = tiff.filter(|tiff| !tiff.is_indexed_image()) {
            let mut raster = tiff.decode(bytes).map_err(to_error)?;
            if raster.is_transparent() {
                raster.composite_alpha();
            }
            return Ok(raster);
        }
        let decoder = read_header(path, &bytes).ok();
        let color = decoder.as_ref().map(ImageDecoder::color_type);
        let has_alpha = !format.is_format_1 && color.is_some_and(|color| color.has_alpha());
        // A microscope may use only the lowest of 16 bits, which rounding to 8 would lose.
        let is_deep = color.is_some_and(|color| color.bytes_per_pixel() > color.channel_count());
        let image = match decoder {
            Some(decoder) if is_deep || has_alpha => decode_upright(path, decoder)?,
            _ => read_image_with(path, &Decoding::NOMINAL)?.into(),
        };
        let channels: &[usize] = match (color.is_none_or(|color| color.has_color()), has_alpha) {
            (true, true) => &[0, 1, 2, 3],
            (true, false) => &[0, 1, 2],
            (false, true) => &[0, 3],
            (false, false) => &[0],
        };
        let size = get_size(&image);
        let (samples, stride) = match has_alpha {
            true => (image.into_rgba32f().into_raw(), 4),
            false => (image.into_rgb32f().into_raw(), 3),
        };
        let mut values = Vec::with_capacity(channels.len() * voxels(size));
        for &channel in channels {
            values.extend(samples.chunks_exact(stride).map(|pixel| pixel[channel]));
        }
        let mut raster = Self {
            size,
            values,
            alpha_max: has_alpha.then_some(1.0),
            palette: Vec::new(),
        };
        raster.composite_alpha();
        Ok(raster)
    }

    pub(super) fn channels(&self) -> usize {
        self.values.len() / voxels(self.size)
    }

    /// Whether the declared alpha channel is mostly opaque or transparent. TIFF writers declare any
    /// fourth band as alpha by default, also one of infrared.
    fn is_transparent(&self) -> bool {
        let alpha = &self.values[self.values.len() - voxels(self.size)..];
        let count = |level| alpha.iter().filter(|&&value| value == level).count();
        self.alpha_max.is_some_and(|max| {
            let opaque_count = count(max);
            opaque_count > 0 && 2 * (opaque_count + count(0.0)) > alpha.len()
        })
    }

    /// Composites the other channels on a background, scaled to `0..=1`, and removes alpha.
    fn composite_alpha(&mut self) {
        let Some(max) = self.alpha_max.take() else {
            return;
        };
        self.values.iter_mut().for_each(|value| *value /= max);
        let pixel_count = voxels(self.size);
        let alpha = self.values.split_off(self.values.len() - pixel_count);
        let (last_channel, values) = (self.channels() - 1, &mut self.values);
        let pixels = alpha.iter().enumerate().map(|(offset, &alpha)| {
            let get = |channel: usize| values[channel.min(last_channel) * pixel_count + offset];
            [get(0), get(1), get(2), alpha]
        });
        if let Some(background) = choose_background(pixels) {
            for (value, alpha) in values.iter_mut().zip(alpha.iter().cycle()) {
                *value = *value * alpha + background * (1.0 - alpha);
            }
        }
    }

    pub(super) fn apply_orientation(&mut self, orientation: Orientation) {
        if orientation == Orientation::NoTransforms {
            return;
        }
        let [_, height, width] = self.size;
        for plane in self.values.chunks_exact_mut(height * width) {
            let get_pixel = |x, y| Rgb([plane[y as usize * width + x as usize]; 3]);
            let mut image: DynamicImage =
                Rgb32FImage::from_fn(width as u32, height as u32, get_pixel).into();
            image.apply_orientation(orientation);
            self.size[1..].copy_from_slice(&get_size(&image)[1..]);
            let image = image.into_rgb32f();
            (plane.iter_mut().zip(image.pixels())).for_each(|(value, pixel)| *value = pixel[0]);
        }
    }
}

pub(super) fn get_size(image: &DynamicImage) -> Size {
    [1, image.height() as usize, image.width() as usize]
}

/// Decodes an image, and rotates it as its metadata says.
pub(super) fn decode_upright(
    path: &Path,
    mut decoder: impl ImageDecoder,
) -> Result<DynamicImage, Error> {
    let orientation = orientation(&mut decoder);
    let mut image =
        DynamicImage::from_decoder(decoder).map_err(|error| Error::decode(path, error))?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// Returns `0xRRGGBB`.
pub(super) fn pack_color([red, green, blue]: [u8; 3]) -> i64 {
    u32::from_be_bytes([0, red, green, blue]).into()
}

/// The inverse of [`pack_color`].
pub(super) fn unpack_color(color: i64) -> [u8; 3] {
    let [_, channels @ ..] = (color as u32).to_be_bytes();
    channels
}

/// Unpacks rows of `width` samples of 1, 2, 4 or 8 bits. Each row starts at a byte.
pub(super) fn unpack_samples(
    packed: &[u8],
    width: usize,
    bit_depth: usize,
) -> impl Iterator<Item = u8> {
    let rows = packed.chunks_exact((width * bit_depth).div_ceil(8));
    rows.flat_map(move |row| {
        (0..width).map(move |x| row[x * bit_depth / 8] << (x * bit_depth % 8) >> (8 - bit_depth))
    })
}

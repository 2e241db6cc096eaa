//! Decodes and encodes masks in image formats other than NIfTI.

use std::io::{self, Cursor};
use std::path::Path;

use image::codecs::bmp::BmpDecoder;
use image::codecs::png::PngEncoder;
use image::{DynamicImage, ExtendedColorType, GrayImage, ImageDecoder, ImageEncoder, ImageFormat};
use tiff::encoder::colortype::{Gray8, Gray16, RGB8};

use super::format::CaseFormat;
use super::mask::{MaskValues, THRESHOLD_HINT, ValueIndexer};
use super::raster::{
    Failure, Raster, decode_upright, get_size, pack_color, unpack_color, unpack_samples,
};
use super::tiff::{Tiff, encode_stack};
use super::{Size, voxels};
use crate::Error;
use crate::images::decode::{orientation, read_header, read_whole};

/// The distinct values of a mask, and for each pixel an index into them.
type IndexedMask = (MaskValues, Vec<u8>);

/// The palette index of each pixel, and the `0xRRGGBB` color of each index.
type IndexedImage = (Vec<u8>, Vec<i64>);

/// Reads the palette indices, gray levels or colors of a mask, upright.
pub(super) fn read(path: &Path, format: &CaseFormat) -> Result<(Size, IndexedMask), Error> {
    let bytes = read_whole(path)?;
    let to_error = |error| Error::decode(path, error);
    if let Some(tiff) = Tiff::open(path, &bytes, format).map_err(to_error)? {
        let mut raster = tiff.decode(bytes).map_err(to_error)?;
        if raster.alpha_max.is_some() {
            let (channel_count, strides) = (raster.channels(), [1, voxels(raster.size)]);
            apply_alpha(&mut raster.values, channel_count, strides, format).map_err(to_error)?;
        }
        return Ok((
            raster.size,
            index_raster(&raster, format).map_err(to_error)?,
        ));
    }
    let mut decoder = read_header(path, &bytes)?;
    let (width, height) = decoder.dimensions();
    let indexed = match image::guess_format(&bytes) {
        Ok(ImageFormat::Jpeg) if format.mask_threshold.is_none() => Err(format!(
            "JPEG does not preserve label values: save masks as PNG, or, {THRESHOLD_HINT}"
        )
        .into()),
        Ok(ImageFormat::Png) => read_png_indices(&bytes),
        Ok(ImageFormat::Gif) => read_gif_indices(&bytes, (width, height)),
        Ok(ImageFormat::Bmp) => read_bmp_indices(&bytes),
        _ => Ok(None),
    };
    let Some((indices, palette)) = indexed.map_err(to_error)? else {
        let image = decode_upright(path, decoder)?;
        return Ok((
            get_size(&image),
            index_image(image, format).map_err(to_error)?,
        ));
    };
    let image = GrayImage::from_raw(width, height, indices);
    let mut image: DynamicImage = image
        .ok_or_else(|| to_error("pixels are missing".into()))?
        .into();
    image.apply_orientation(orientation(&mut decoder));
    let mask = index_palette(image.as_bytes().iter().copied(), &palette, format);
    Ok((get_size(&image), mask.map_err(to_error)?))
}

/// Sets the colors of transparent pixels to 0, or all colors to alpha if every visible pixel is
/// black. Alpha is the last channel, and `strides` are those of a pixel and of a channel.
fn apply_alpha<T: Copy + Default + PartialEq>(
    samples: &mut [T],
    channel_count: usize,
    [pixel_stride, channel_stride]: [usize; 2],
    format: &CaseFormat,
) -> Result<(), Failure> {
    let (zero, alpha_offset) = (T::default(), (channel_count - 1) * channel_stride);
    let pixels = (0..samples.len() / channel_count).map(|pixel| pixel * pixel_stride);
    let list_colors = |pixel: usize| (pixel..pixel + alpha_offset).step_by(channel_stride);
    let is_visible = |pixel: &usize| samples[pixel + alpha_offset] != zero;
    if format.is_format_1 || pixels.clone().all(|pixel| is_visible(&pixel)) {
        return Ok(());
    }
    let is_black = |pixel| list_colors(pixel).all(|offset| samples[offset] == zero);
    let is_alpha_only = pixels.clone().filter(is_visible).all(is_black);
    if !is_alpha_only
        && format.mask_threshold.is_none()
        && pixels.clone().filter(is_visible).any(is_black)
    {
        return Err("this mask has transparent pixels, opaque black and other colors, so black may \
                    be the background or a class. Save it without alpha, or pass --mask-threshold 1 \
                    if all but black and transparent pixels are the same foreground"
            .into());
    }
    for pixel in pixels {
        let alpha = samples[pixel + alpha_offset];
        if is_alpha_only || alpha == zero {
            list_colors(pixel).for_each(|offset| samples[offset] = alpha);
        }
    }
    Ok(())
}

fn index_raster(raster: &Raster, format: &CaseFormat) -> Result<IndexedMask, Failure> {
    let planes: Vec<_> = raster.values.chunks_exact(voxels(raster.size)).collect();
    match planes[..raster.channels() - usize::from(raster.alpha_max.is_some())] {
        [indices] if !raster.palette.is_empty() => index_palette(
            indices.iter().map(|&index| index as u8),
            &raster.palette,
            format,
        ),
        [levels] => index_levels(levels.iter().copied(), format),
        [red, green, blue] if red == green && red == blue => {
            index_levels(red.iter().copied(), format)
        }
        [red, green, blue]
            if raster
                .values
                .iter()
                .all(|&value| f32::from(value as u8) == value) =>
        {
            let get_color = |offset: usize| [red, green, blue].map(|plane| plane[offset] as u8);
            index_colors((0..red.len()).map(get_color), format)
        }
        _ => Err(format!(
            "a mask has one band or 8-bit colors, and this has {} bands",
            planes.len()
        )
        .into()),
    }
}

fn index_image(mut image: DynamicImage, format: &CaseFormat) -> Result<IndexedMask, Failure> {
    /// Returns the first channel of `samples`, if all color channels are equal.
    fn get_gray_levels<T: Copy + PartialEq>(
        samples: &[T],
        stride: usize,
    ) -> Option<impl Iterator<Item = T>> {
        let pixels = samples.chunks_exact(stride);
        let is_gray = stride < 3 || pixels.clone().all(|p| p[0] == p[1] && p[0] == p[2]);
        is_gray.then(|| pixels.map(|pixel| pixel[0]))
    }
    let stride = usize::from(image.color().channel_count());
    let strides = [stride, 1];
    match &mut image {
        DynamicImage::ImageLumaA8(buffer) => apply_alpha(buffer, stride, strides, format)?,
        DynamicImage::ImageRgba8(buffer) => apply_alpha(buffer, stride, strides, format)?,
        DynamicImage::ImageLumaA16(buffer) => apply_alpha(buffer, stride, strides, format)?,
        DynamicImage::ImageRgba16(buffer) => apply_alpha(buffer, stride, strides, format)?,
        DynamicImage::ImageRgba32F(buffer) => apply_alpha(buffer, stride, strides, format)?,
        _ => {}
    }
    if let Some(flat) = image.as_flat_samples_u8()
        && let Some(levels) = get_gray_levels(flat.samples, stride)
    {
        return index_levels(levels, format);
    }
    if let Some(flat) = image.as_flat_samples_u16()
        && let Some(levels) = get_gray_levels(flat.samples, stride)
    {
        return index_levels(levels, format);
    }
    if let Some(flat) = image.as_flat_samples_f32()
        && let Some(levels) = get_gray_levels(flat.samples, stride)
    {
        return index_levels(levels, format);
    }
    index_colors(image.into_rgb8().pixels().map(|pixel| pixel.0), format)
}

/// Indexes pairs of a value and the level that a threshold applies to.
fn index_pixels(
    pixels: impl Iterator<Item = (f64, f64)>,
    format: &CaseFormat,
) -> Result<(ValueIndexer<'_>, Vec<u8>), Failure> {
    let mut indexer = ValueIndexer::new(format);
    let mut indices = Vec::with_capacity(pixels.size_hint().0);
    for (value, level) in pixels {
        indices.push(indexer.get_index(value, level)?);
    }
    Ok((indexer, indices))
}

fn index_levels(
    levels: impl Iterator<Item: Into<f64>>,
    format: &CaseFormat,
) -> Result<IndexedMask, Failure> {
    let (indexer, indices) =
        index_pixels(levels.map(Into::into).map(|level| (level, level)), format)?;
    Ok((indexer.into_levels(), indices))
}

fn index_colors(
    colors: impl Iterator<Item = [u8; 3]>,
    format: &CaseFormat,
) -> Result<IndexedMask, Failure> {
    let pixels = colors.map(|color| (pack_color(color) as f64, get_level(color)));
    let (indexer, indices) = index_pixels(pixels, format)?;
    Ok((indexer.into_colors(), indices))
}

fn index_palette(
    pixels: impl Iterator<Item = u8>,
    palette: &[i64],
    format: &CaseFormat,
) -> Result<IndexedMask, Failure> {
    let levels: [f64; 256] = std::array::from_fn(|index| {
        get_level(unpack_color(
            palette.get(index).copied().unwrap_or_default(),
        ))
    });
    let pixels = pixels.map(|index| (f64::from(index), levels[usize::from(index)]));
    let (indexer, indices) = index_pixels(pixels, format)?;
    Ok((indexer.into_indices(palette), indices))
}

/// The brightest channel, so that a threshold separates any saturated color from black.
fn get_level([red, green, blue]: [u8; 3]) -> f64 {
    red.max(green).max(blue).into()
}

fn pack_palette(colors: &[u8]) -> Vec<i64> {
    colors
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(pack_color)
        .collect()
}

fn read_png_indices(bytes: &[u8]) -> Result<Option<IndexedImage>, Failure> {
    let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info()?;
    if reader.info().color_type != png::ColorType::Indexed {
        return Ok(None);
    }
    let palette = pack_palette(reader.info().palette.as_deref().unwrap_or_default());
    let mut packed = vec![
        0;
        reader
            .output_buffer_size()
            .ok_or("the image is too large")?
    ];
    let frame = reader.next_frame(&mut packed)?;
    let indices = unpack_samples(&packed, frame.width as usize, frame.bit_depth as usize);
    Ok(Some((indices.collect(), palette)))
}

fn read_gif_indices(bytes: &[u8], size: (u32, u32)) -> Result<Option<IndexedImage>, Failure> {
    let mut decoder = gif::Decoder::new(bytes)?;
    let frame = decoder.read_next_frame()?;
    let frame = frame.filter(|frame| (frame.width.into(), frame.height.into()) == size);
    let indices = frame
        .ok_or("the first frame does not cover the image")?
        .buffer
        .to_vec();
    Ok(Some((indices, pack_palette(decoder.palette()?))))
}

/// The decoder gives only the colors at most depths, so each color is first set to its index.
fn read_bmp_indices(bytes: &[u8]) -> Result<Option<IndexedImage>, Failure> {
    let decoder = BmpDecoder::new(Cursor::new(bytes))?;
    let Some(palette) = decoder.get_palette() else {
        return Ok(None);
    };
    let read_field = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|i| bytes[at + i])) as usize;
    let (pixel_offset, header_size) = (read_field(10), read_field(14));
    let mut bytes = bytes.to_vec();
    let entries = bytes
        .get_mut(14 + header_size..pixel_offset)
        .ok_or("the palette is missing")?;
    let entries = entries.chunks_exact_mut(if header_size == 12 { 3 } else { 4 });
    (entries.zip(0..=u8::MAX)).for_each(|(entry, index)| entry[..3].fill(index));
    let indices = image::load_from_memory(&bytes)?.into_luma8().into_raw();
    Ok(Some((indices, pack_palette(palette.as_flattened()))))
}

/// Encodes `classes` as their colors in `format`, or else as their `labels`. One slice becomes a
/// PNG file, and several a TIFF file.
pub(super) fn encode(
    size: Size,
    classes: &[u8],
    labels: &[i64],
    format: &CaseFormat,
) -> io::Result<Vec<u8>> {
    let to_samples = |&label: &i64| {
        let color = || format.colors.get(usize::try_from(label).ok()?);
        let samples = match format.colors.is_empty() {
            true => u16::try_from(label).ok().map(|level| vec![level]),
            false => color().map(|&color| unpack_color(color).map(u16::from).to_vec()),
        };
        samples.ok_or_else(|| io::Error::other(format!("an image cannot hold the label {label}")))
    };
    let table = labels
        .iter()
        .map(to_samples)
        .collect::<io::Result<Vec<_>>>()?;
    let samples = classes
        .iter()
        .flat_map(|&class| &table[usize::from(class)])
        .copied();
    let is_wide = table.iter().flatten().any(|&sample| sample > 255);
    let to_bytes = || {
        samples
            .clone()
            .map(|sample| sample as u8)
            .collect::<Vec<_>>()
    };
    if size[0] > 1 {
        let stack = match () {
            () if is_wide => encode_stack::<Gray16>(size, &samples.collect::<Vec<_>>()),
            () if format.colors.is_empty() => encode_stack::<Gray8>(size, &to_bytes()),
            () => encode_stack::<RGB8>(size, &to_bytes()),
        };
        return stack.map_err(io::Error::other);
    }
    let (pixels, color) = match () {
        () if is_wide => (
            samples.flat_map(u16::to_ne_bytes).collect(),
            ExtendedColorType::L16,
        ),
        () if format.colors.is_empty() => (to_bytes(), ExtendedColorType::L8),
        () => (to_bytes(), ExtendedColorType::Rgb8),
    };
    let mut bytes = Vec::new();
    let encoder = PngEncoder::new(&mut bytes);
    (encoder.write_image(&pixels, size[2] as u32, size[1] as u32, color))
        .map_err(io::Error::other)?;
    Ok(bytes)
}

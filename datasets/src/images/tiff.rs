//! What the `image` crate does not do for TIFF files: palettes, gray with alpha or of few bits,
//! signed, wide and float samples, and a check without decoding.

use std::fs::File;
use std::io::{BufReader, Cursor, Seek};
use std::path::Path;

use image::metadata::Orientation;
use image::{Rgb, RgbImage};
use tiff::ColorType::{Gray, Multiband, RGB, RGBA};
use tiff::TiffResult;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::{ExtraSamples, PhotometricInterpretation, SampleFormat, Tag};

use super::decode::check_size;
use super::depth::{Decoded, DeepImage, PixelRange, Samples};
use crate::Error;

const PALETTE: u16 = PhotometricInterpretation::RGBPalette.to_u16();
const GREY: u16 = PhotometricInterpretation::BlackIsZero.to_u16();
const UNSIGNED: u16 = SampleFormat::Uint.to_u16();
const UNSPECIFIED: u16 = ExtraSamples::Unspecified.to_u16();

type FileDecoder = Decoder<Cursor<Vec<u8>>>;

/// Whether the header is of a common kind, and all the data it points to lies within `length`.
pub(super) fn looks_sound(path: &Path, mut file: &File, length: u64) -> bool {
    let mut check = || -> TiffResult<bool> {
        file.rewind()?;
        let mut decoder = Decoder::new(BufReader::new(file))?;
        let (width, height) = decoder.dimensions()?;
        let (Gray(1 | 8 | 16 | 32) | RGB(8 | 16 | 32) | RGBA(8 | 16 | 32)) = decoder.colortype()?
        else {
            return Ok(false);
        };
        let mut either =
            |a, b| (decoder.get_tag_u64_vec(a)).or_else(|_| decoder.get_tag_u64_vec(b));
        let starts = either(Tag::StripOffsets, Tag::TileOffsets)?;
        let sizes = either(Tag::StripByteCounts, Tag::TileByteCounts)?;
        let inside = |(start, size): (&u64, u64)| start.saturating_add(size) <= length;
        Ok(starts.iter().zip(sizes).all(inside) && check_size(path, width, height).is_ok())
    };
    check().unwrap_or(false)
}

/// Whether the `image` crate refuses the first page, although the `tiff` crate can read it.
pub(super) fn is_unusual(bytes: &[u8]) -> bool {
    Decoder::new(Cursor::new(bytes)).is_ok_and(|mut decoder| {
        let meaning = decoder.get_tag_unsigned::<u16>(Tag::PhotometricInterpretation);
        let formats = decoder.get_tag_u16_vec(Tag::SampleFormat);
        meaning.is_ok_and(|meaning| meaning == PALETTE)
            || formats.is_ok_and(|formats| formats.iter().any(|&format| format != UNSIGNED))
            || matches!(
                decoder.colortype(),
                Ok(Gray(2 | 4 | 32..) | RGB(32..) | RGBA(32..) | Multiband { .. })
            )
    })
}

/// The samples of a TIFF that [`is_unusual`], and how to turn them upright.
pub(super) fn decode(path: &Path, mut bytes: Vec<u8>) -> Result<(Decoded, Orientation), Error> {
    let fail = |error| Error::decode(path, error);
    let has_palette = relabel_palette(&mut bytes).map_err(fail)?;
    let mut decoder = Decoder::new(Cursor::new(bytes)).map_err(fail)?;
    let (width, height) = decoder.dimensions().map_err(fail)?;
    check_size(path, width, height)?;
    let orientation = decoder.get_tag_unsigned(Tag::Orientation).ok();
    let orientation = orientation.and_then(Orientation::from_exif);
    let (bits, channel_count) = match decoder.colortype().map_err(fail)? {
        Gray(bits) => (bits, 1),
        Multiband {
            bit_depth,
            num_samples,
        } => (bit_depth, num_samples.into()),
        RGB(bits) => (bits, 3),
        RGBA(bits) => (bits, 4),
        other => return Err(Error::decode(path, format!("{other:?} is not supported"))),
    };
    let is_multiband = matches!(
        decoder.colortype(),
        Ok(Multiband {
            num_samples: 3..,
            ..
        })
    );
    let image = match (bits, channel_count) {
        (1 | 2 | 4 | 8, 1) if has_palette || bits < 8 => {
            Decoded::Bytes(read_indexed(path, decoder, bits.into(), has_palette)?.into())
        }
        (8 | 16 | 32 | 64, _) if !has_palette && !is_multiband => {
            read_samples(decoder, channel_count).map_err(fail)?
        }
        _ => {
            let problem = format!(
                "a TIFF with {channel_count} bands of {bits} bits is not supported: \
                 expected gray or RGB, with 8, 16, 32 or 64 bits"
            );
            return Err(Error::decode(path, problem));
        }
    };
    Ok((image, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// Converts samples of any type to `f32`.
pub(crate) fn convert_to_f32(samples: DecodingResult) -> Vec<f32> {
    macro_rules! convert {
        ($($variant:ident)*) => {
            match samples {
                DecodingResult::F32(values) => values,
                DecodingResult::F16(values) => values.into_iter().map(f32::from).collect(),
                $(DecodingResult::$variant(values) => values.iter().map(|&it| it as f32).collect(),)*
            }
        };
    }
    convert!(U8 U16 U32 U64 I8 I16 I32 I64 F64)
}

/// Reads gray or RGB samples of whole bytes, with alpha if `stored_count` is even.
fn read_samples(mut decoder: FileDecoder, stored_count: usize) -> TiffResult<Decoded> {
    let (width, height) = decoder.dimensions()?;
    let extra_samples = decoder.get_tag_u16_vec(Tag::ExtraSamples);
    let is_extra_band =
        stored_count == 2 && extra_samples.is_ok_and(|kinds| kinds == [UNSPECIFIED]);
    let channel_count = stored_count - usize::from(is_extra_band);
    // The caller has bounded the size.
    let mut limits = Limits::default();
    limits.decoding_buffer_size = usize::MAX;
    let mut stored = DecodingResult::U8(Vec::new());
    let layout = (decoder.with_limits(limits)).read_image_to_buffer(&mut stored)?;

    let pixel_count = width as usize * height as usize;
    let [pixel_stride, channel_stride] = match layout.planes {
        1 => [stored_count, 1],
        _ => [1, pixel_count],
    };
    let indices = (0..pixel_count).flat_map(|pixel| {
        (0..channel_count).map(move |channel| pixel * pixel_stride + channel * channel_stride)
    });
    let is_8_bit = matches!(stored, DecodingResult::U8(_));
    let samples = match stored {
        DecodingResult::U8(values) => Samples::Uint16(
            indices
                .map(|index| 257 * u16::from(values[index]))
                .collect(),
        ),
        DecodingResult::U16(values) => Samples::Uint16(indices.map(|it| values[it]).collect()),
        other => {
            let values = convert_to_f32(other);
            Samples::Float(indices.map(|index| values[index]).collect())
        }
    };
    let image = DeepImage {
        width,
        height,
        channel_count,
        samples,
    };
    Ok(match is_8_bit {
        true => Decoded::Bytes(image.quantize(PixelRange::Nominal)),
        false => Decoded::Deep(image),
    })
}

/// Reads packed indices into the file's palette, or else into evenly spaced gray levels.
fn read_indexed(
    path: &Path,
    mut decoder: FileDecoder,
    bits: usize,
    has_palette: bool,
) -> Result<RgbImage, Error> {
    let fail = |error| Error::decode(path, error);
    let (width, height) = decoder.dimensions().map_err(fail)?;
    let colours = 1 << bits;
    let grey = |entry: usize| (entry % colours * 0xffff / (colours - 1)) as u16;
    let palette = match has_palette {
        true => decoder.get_tag_u16_vec(Tag::ColorMap).map_err(fail)?,
        false => (0..3 * colours).map(grey).collect(),
    };
    if palette.len() != 3 * colours {
        return Err(Error::decode(path, "the palette has the wrong length"));
    }

    let row = (width as usize * bits).div_ceil(8);
    let mut packed = vec![0; row * height as usize];
    decoder.read_image_bytes(&mut packed).map_err(fail)?;
    Ok(RgbImage::from_fn(width, height, |x, y| {
        let bit = x as usize * bits;
        let index = usize::from(packed[y as usize * row + bit / 8] << (bit % 8) >> (8 - bits));
        Rgb([0, 1, 2].map(|channel| (palette[channel * colours + index] >> 8) as u8))
    }))
}

/// Makes the indices of a palette readable as gray levels. Returns whether there was a palette.
fn relabel_palette(bytes: &mut [u8]) -> TiffResult<bool> {
    let mut decoder = Decoder::new(Cursor::new(&*bytes))?;
    let has_palette = decoder.get_tag_unsigned::<u16>(Tag::PhotometricInterpretation)? == PALETTE;
    if let Some(directory) = decoder.ifd_pointer().filter(|_| has_palette) {
        relabel_as_gray(bytes, directory.0);
    }
    Ok(has_palette)
}

/// Sets `PhotometricInterpretation` to gray in the directory at `offset`. The `tiff` crate refuses
/// a palette and drops the bands after RGB, but returns all samples of a gray page.
pub(crate) fn relabel_as_gray(bytes: &mut [u8], offset: u64) {
    let to_bytes = match bytes.starts_with(b"MM") {
        true => u16::to_be_bytes,
        false => u16::to_le_bytes,
    };
    // A count, and then entries of a tag, a type, a count and a value. BigTIFF's are wider.
    let is_big = bytes[2..4] == to_bytes(43);
    let (count_size, entry_size, value_offset) = if is_big { (8, 20, 12) } else { (2, 12, 8) };
    let entries = bytes
        .get_mut(offset as usize + count_size..)
        .unwrap_or_default();
    let tag = to_bytes(Tag::PhotometricInterpretation.to_u16());
    if let Some(entry) = entries
        .chunks_exact_mut(entry_size)
        .find(|entry| entry[..2] == tag)
    {
        entry[value_offset..][..2].copy_from_slice(&to_bytes(GREY));
    }
}

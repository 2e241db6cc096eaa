//! Picture files to pixels.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use image::codecs::pnm::PnmDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageDecoder, ImageFormat, ImageReader, RgbImage};

use super::depth::{Decoded, PixelRange};
use super::format::{has_picture_extension, has_picture_signature};
use super::{alpha, jpeg, tiff, webp};
use crate::Error;
use crate::split::{Anchors, ContentHash};

const MAX_PIXELS: u64 = 150_000_000;

/// Enough for most headers, with a camera's metadata.
const HEAD_BYTES: usize = 32 * 1024;

/// The size limit of an image that is read from a pipe.
const MAX_STREAM_BYTES: u64 = 256 << 20;

const PNG_END: &[u8] = b"IEND\xae\x42\x60\x82";

/// How a file's samples become 8-bit RGB.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decoding {
    /// Whether transparent images are composited on a contrasting background. If not, alpha is
    /// dropped.
    pub composite_alpha: bool,
    /// How samples of more than 8 bits are scaled.
    pub range: PixelRange,
}

impl Decoding {
    /// Drops alpha, and scales by the range of the sample type.
    pub const NOMINAL: Self = Self {
        composite_alpha: false,
        range: PixelRange::Nominal,
    };
}

impl Default for Decoding {
    fn default() -> Self {
        Self {
            composite_alpha: true,
            range: PixelRange::PerImage,
        }
    }
}

/// Decodes a JPEG, PNG, WebP, BMP, GIF, TIFF or PNM file by its content, turns it upright as its
/// EXIF data says, and converts it to 8-bit RGB with the default [`Decoding`].
///
/// # Errors
///
/// If the file is unreadable, in another format, damaged, or over 150 million pixels.
pub fn read_image(path: &Path) -> Result<RgbImage, Error> {
    read_image_with(path, &Decoding::default())
}

pub(crate) fn read_image_with(path: &Path, decoding: &Decoding) -> Result<RgbImage, Error> {
    let (decoded, orientation) = decode_file(path)?;
    let mut image = match decoded {
        Decoded::Bytes(image) => image,
        Decoded::Deep(image) => image.quantize(decoding.range),
    };
    image.apply_orientation(orientation);
    Ok(match decoding.composite_alpha {
        true => alpha::composite(image),
        false => image.into_rgb8(),
    })
}

/// Returns a file's samples at their own depth, and how to turn them upright.
pub(super) fn decode_file(path: &Path) -> Result<(Decoded, Orientation), Error> {
    let mut bytes = read_whole(path)?;
    let format = format_of(path, &bytes)?;
    if format == ImageFormat::WebP {
        webp::unblend_first_frame(&mut bytes);
    }
    let (image, orientation) = match format {
        ImageFormat::Jpeg => jpeg::decode(path, &bytes)?,
        ImageFormat::Tiff if tiff::is_unusual(&bytes) => return tiff::decode(path, bytes),
        _ => {
            let mut decoder = read_header(path, &bytes)?;
            let orientation = orientation(&mut decoder);
            let image = DynamicImage::from_decoder(decoder).map_err(|e| Error::decode(path, e))?;
            (image, orientation)
        }
    };
    Ok((image.into(), orientation))
}

pub(super) struct Properties {
    /// Width over height of the upright image.
    pub aspect_ratio: f64,
    /// Whether a sample has more than 8 bits.
    pub is_deep: bool,
}

/// Reads a file's properties from its header, or by decoding it where only [`tiff`] can.
pub(super) fn read_properties(path: &Path) -> Result<Properties, Error> {
    let bytes = read_whole(path)?;
    let ((width, height), orientation, is_deep) = match read_header(path, &bytes) {
        Ok(mut decoder) => {
            let color = decoder.color_type();
            let is_deep = color.bytes_per_pixel() > color.channel_count();
            (decoder.dimensions(), orientation(&mut decoder), is_deep)
        }
        Err(_) => match decode_file(path)? {
            (Decoded::Bytes(image), orientation) => (image.dimensions(), orientation, false),
            (Decoded::Deep(image), orientation) => ((image.width, image.height), orientation, true),
        },
    };
    let aspect_ratio = f64::from(width) / f64::from(height);
    // The EXIF orientations from 5 on swap the axes.
    let exponent = if orientation.to_exif() < 5 { 1 } else { -1 };
    Ok(Properties {
        aspect_ratio: aspect_ratio.powi(exponent),
        is_deep,
    })
}

/// Finds what [`read_image`] would refuse, as far as the header and the end of the file show it.
/// Returns the hashes that identify the file.
pub(crate) fn check_image(path: &Path) -> Result<(ContentHash, Anchors), Error> {
    // The two ends of a valid file nearly always suffice, which spares decoding the whole set.
    let (file, head) = read_head(path)?;
    let format = format_of(path, &head)?;
    if !looks_sound(path, format, &file, &head).unwrap_or(false) {
        check_whole_file(path, format)?;
    }
    match head.len() {
        HEAD_BYTES => ContentHash::from_open_file(file, &head).map_err(|e| Error::io(path, e)),
        _ => Ok((ContentHash::from_bytes(&head), Anchors::from_bytes(&head))),
    }
}

fn check_whole_file(path: &Path, format: ImageFormat) -> Result<(), Error> {
    // Long metadata and appended data are common in JPEGs, and no reason to decode them all.
    let bytes = read_whole(path)?;
    match format {
        ImageFormat::Jpeg => jpeg::read_header(path, &bytes).map(drop),
        ImageFormat::Png if bytes.windows(PNG_END.len()).rev().any(|w| w == PNG_END) => {
            read_header(path, &bytes).map(drop)
        }
        _ => decode_file(path).map(drop),
    }
}

/// Whether `head` holds a sound header, and the file ends where and as its format says.
fn looks_sound(path: &Path, format: ImageFormat, file: &File, head: &[u8]) -> io::Result<bool> {
    let length = || match head.len() {
        HEAD_BYTES => file.metadata().map(|metadata| metadata.len()),
        whole => Ok(whole as u64),
    };
    let stated = |at: usize| {
        let field = head.get(at..).and_then(<[u8]>::first_chunk);
        field.map_or(0, |field| u64::from(u32::from_le_bytes(*field)))
    };
    let ends_well = match format {
        ImageFormat::Jpeg => {
            return Ok(ends_with(file, head, &jpeg::END)? && jpeg::looks_sound(path, head));
        }
        ImageFormat::Tiff => return Ok(tiff::looks_sound(path, file, length()?)),
        ImageFormat::Png => ends_with(file, head, PNG_END)?,
        ImageFormat::Gif => ends_with(file, head, b"\0;")?,
        ImageFormat::Bmp => stated(2) == length()?,
        ImageFormat::WebP => stated(4) + 8 == length()?,
        ImageFormat::Pnm => pnm_length(head) == Some(length()?),
        _ => false,
    };
    Ok(ends_well && read_header(path, head).is_ok())
}

/// The length of the file that a binary PNM header describes.
fn pnm_length(head: &[u8]) -> Option<u64> {
    let decoder = PnmDecoder::new(Cursor::new(head)).ok()?;
    let pixels = decoder.total_bytes();
    decoder.into_inner().0.position().checked_add(pixels)
}

/// Whether a file is meant as a picture, by its name or its content. It may still be broken.
pub(crate) fn looks_like_picture(path: &Path) -> Result<bool, Error> {
    if has_picture_extension(path) {
        return Ok(true);
    }
    let (_, head) = read_head(path)?;
    Ok(has_picture_signature(&head) || read_header(path, &head).is_ok())
}

fn format_of(path: &Path, bytes: &[u8]) -> Result<ImageFormat, Error> {
    let problem = match image::guess_format(bytes) {
        Ok(format) if format.reading_enabled() => return Ok(format),
        // BigTIFF, which the decoder reads but the guess does not know.
        _ if matches!(bytes.get(..4), Some(b"II+\0" | b"MM\0+")) => return Ok(ImageFormat::Tiff),
        _ if matches!(bytes.get(4..12), Some(b"ftypavif" | b"ftypavis")) => {
            "AVIF is not supported: convert the image to PNG or JPEG, for example with `avifdec`"
        }
        _ if bytes.is_empty() => "the file is empty",
        _ => "not a JPEG, PNG, WebP, BMP, GIF, TIFF or PNM picture",
    };
    Err(Error::decode(path, problem))
}

pub(crate) fn read_header<'a>(
    path: &Path,
    bytes: &'a [u8],
) -> Result<impl ImageDecoder + use<'a>, Error> {
    let decoder = ImageReader::with_format(Cursor::new(bytes), format_of(path, bytes)?)
        .into_decoder()
        .map_err(|error| Error::decode(path, error))?;
    let (width, height) = decoder.dimensions();
    check_size(path, width, height)?;
    Ok(decoder)
}

/// Refuses a size that a header should not be trusted with.
pub(crate) fn check_size(path: &Path, width: u32, height: u32) -> Result<(), Error> {
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        let limit = MAX_PIXELS / 1_000_000;
        let problem = format!("{width}×{height} is empty or over {limit} million pixels");
        return Err(Error::decode(path, problem));
    }
    Ok(())
}

/// Broken metadata counts as none, since it is no reason to refuse sound pixels.
pub(crate) fn orientation(decoder: &mut impl ImageDecoder) -> Orientation {
    // Some programs keep JPEG's prefix in other formats, whose decoders do not expect it.
    let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
    exif.strip_prefix(b"Exif\0\0")
        .and_then(Orientation::from_exif_chunk)
        .or_else(|| decoder.orientation().ok())
        .unwrap_or(Orientation::NoTransforms)
}

pub(crate) fn read_whole(path: &Path) -> Result<Vec<u8>, Error> {
    // A pipe or a device need not end.
    let max_bytes = if path.is_file() {
        u64::MAX
    } else {
        MAX_STREAM_BYTES
    };
    let bytes = crate::read_bounded(path, max_bytes).map_err(|cause| Error::io(path, cause))?;
    if format_of(path, &bytes)? == ImageFormat::Jpeg && !jpeg::is_whole(&bytes) {
        return jpeg::restore_end(path, bytes);
    }
    Ok(bytes)
}

fn read_head(path: &Path) -> Result<(File, Vec<u8>), Error> {
    let read = |file: File| {
        let mut head = Vec::with_capacity(HEAD_BYTES);
        (&file).take(HEAD_BYTES as u64).read_to_end(&mut head)?;
        Ok((file, head))
    };
    File::open(path)
        .and_then(read)
        .map_err(|cause| Error::io(path, cause))
}

fn ends_with(mut file: &File, head: &[u8], end: &[u8]) -> io::Result<bool> {
    if head.len() < HEAD_BYTES {
        return Ok(head.ends_with(end));
    }
    let mut tail = vec![0; end.len()];
    file.seek(SeekFrom::End(-(end.len() as i64)))?;
    file.read_exact(&mut tail)?;
    Ok(tail == end)
}

//! JPEG files. The `image` crate decodes them leniently, and fills what is damaged with grey.

use std::ops::RangeInclusive;
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::decode::check_size;
use crate::Error;

/// The marker that closes a JPEG.
pub(super) const END: [u8; 2] = [0xff, 0xd9];
const BASELINE_FRAME: RangeInclusive<u8> = 0xc0..=0xc1;
const START_OF_FRAME: RangeInclusive<u8> = 0xc0..=0xc2;
const START_OF_SCAN: RangeInclusive<u8> = 0xda..=0xda;

type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

/// A decoder that has read the header, and the picture's width and height.
pub(super) fn read_header<'a>(
    path: &Path,
    bytes: &'a [u8],
) -> Result<(Decoder<'a>, [u32; 2]), Error> {
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(|e| damaged(path, e))?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    check_size(path, width as u32, height as u32)?;
    Ok((decoder, [width as u32, height as u32]))
}

/// The pixels, and how to turn them upright.
pub(super) fn decode(path: &Path, bytes: &[u8]) -> Result<(DynamicImage, Orientation), Error> {
    let decoded = decode_strictly(path, bytes)?;
    // A lost disk sector reads as zeros, which are valid codes. They give themselves away when
    // they complete the picture early, so that the end of its data is not missed.
    if cut_if_hollow(bytes).is_some_and(|cut| decode_strictly(path, &cut).is_ok()) {
        return Err(damaged(path, "part of its data has turned to zeros"));
    }
    Ok(decoded)
}

fn decode_strictly(path: &Path, bytes: &[u8]) -> Result<(DynamicImage, Orientation), Error> {
    let (mut decoder, [width, height]) = read_header(path, bytes)?;
    // Strict only from here on, since padding between the header's segments harms no pixel.
    decoder.set_options(decoder.options().set_strict_mode(true));
    let mut image = RgbImage::new(width, height);
    decoder
        .decode_into(&mut image)
        .map_err(|e| damaged(path, e))?;
    let orientation = (decoder.exif()).and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok((
        image.into(),
        orientation.unwrap_or(Orientation::NoTransforms),
    ))
}

/// A baseline JPEG without the last few bytes of its data, if that has a long run of zeros.
fn cut_if_hollow(bytes: &[u8]) -> Option<Vec<u8>> {
    const CUT: usize = 16;
    let is_hollow = |data: &[u8]| data.as_chunks().0.contains(&[0; 128]);
    find_segment(bytes, BASELINE_FRAME)?;
    let scan = find_segment(bytes, START_OF_SCAN).filter(|scan| is_hollow(scan))?;
    let data = &scan[..scan.windows(2).position(|w| w == END)?];
    // Zeros after the data are padding.
    let data = &data[..data.iter().rposition(|byte| (1..0xff).contains(byte))?];
    is_hollow(data).then(|| [&bytes[..bytes.len() - scan.len() + data.len() - CUT], &END].concat())
}

fn damaged(path: &Path, cause: impl ToString) -> Error {
    let cause = cause.to_string();
    Error::decode(
        path,
        format!("the JPEG is damaged: {}", cause.trim().trim_matches('"')),
    )
}

/// Whether a JPEG reaches its end marker.
pub(super) fn is_whole(bytes: &[u8]) -> bool {
    // Cameras append data, so the marker need not come last.
    find_segment(bytes, START_OF_SCAN).is_some_and(|scan| scan.windows(2).rev().any(|w| w == END))
}

/// Appends the end marker to a JPEG that lacks it, unless any of its data is missing too.
pub(super) fn restore_end(path: &Path, mut bytes: Vec<u8>) -> Result<Vec<u8>, Error> {
    let create_error = || Error::decode(path, "the file is truncated");
    let length = find_end_of_scans(&bytes).ok_or_else(create_error)?;
    bytes.truncate(length);
    // The decoder pads a short progressive scan with zero bits. Only a complete one gives the same
    // pixels when one bits follow it instead, which are stuffed as `ff 00`.
    let padded = [&bytes[..], &[0xff, 0].repeat(4), &END].concat();
    bytes.extend(END);
    match [&bytes, &padded].map(|candidate| decode_strictly(path, candidate)) {
        [Ok(first), Ok(second)] if first == second => Ok(bytes),
        _ => Err(create_error()),
    }
}

/// Returns the offset at which the scans end, if their headers cover every bit of every
/// coefficient. A progressive JPEG that is cut between two scans decodes without an error.
fn find_end_of_scans(bytes: &[u8]) -> Option<usize> {
    let component_count = usize::from(*find_segment(bytes, START_OF_FRAME)?.get(7)?);
    let is_baseline = find_segment(bytes, BASELINE_FRAME).is_some();
    let mut offset = bytes.len() - find_segment(bytes, START_OF_SCAN)?.len() - 2;
    let mut coefficient_count = 0;
    while coefficient_count < 64 * component_count {
        let scan = find_segment(&bytes[offset..], START_OF_SCAN)?;
        let scan_components = usize::from(*scan.get(2)?);
        let header_length = 6 + 2 * scan_components;
        let &[first, last, approximation] = scan.get(..header_length)?.last_chunk()?;
        coefficient_count += scan_components
            * match (is_baseline, approximation & 0xf) {
                (true, _) => 64,
                (false, 0) => usize::from(last.checked_sub(first)?) + 1,
                (false, _) => 0,
            };
        // Entropy-coded data ends at any marker other than a stuffed byte or a restart.
        let data = &scan[header_length..];
        let is_marker = |pair: &[u8]| pair[0] == 0xff && !matches!(pair[1], 0 | 0xd0..=0xd7);
        let data_length = data.windows(2).position(is_marker).unwrap_or(data.len());
        offset = bytes.len() - data.len() + data_length;
    }
    // An interrupted download may be filled with zeros, which are valid codes. One may be data.
    let last_nonzero = bytes[..offset].iter().rposition(|&byte| byte != 0)?;
    Some(offset.min(last_nonzero + 2))
}

/// Whether `head` describes an 8-bit picture of a fair size. [`read_header`] takes longer than
/// opening the file does, since it builds the Huffman tables.
pub(super) fn looks_sound(path: &Path, head: &[u8]) -> bool {
    let Some(&[_, _, 8, a, b, c, d, ..]) = find_segment(head, START_OF_FRAME) else {
        return false;
    };
    let [height, width] = [[a, b], [c, d]].map(u16::from_be_bytes);
    check_size(path, width.into(), height.into()).is_ok()
}

/// What follows the first of `markers`, unless the picture's data comes before it.
fn find_segment(mut rest: &[u8], markers: RangeInclusive<u8>) -> Option<&[u8]> {
    loop {
        rest = match *rest {
            [0xff, marker, ..] if markers.contains(&marker) => return Some(&rest[2..]),
            [0xff, marker, ..] if START_OF_SCAN.contains(&marker) => return None,
            // Segments are stepped over, since a thumbnail inside one has markers of its own.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..)?
            }
            // Padding, or a marker without a body.
            [_, ..] => &rest[1..],
            [] => return None,
        };
    }
}

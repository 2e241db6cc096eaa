//! TIFF files that are arrays of numbers: several pages, any number of bands, any sample type.

use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek};
use std::path::Path;

use image::metadata::Orientation;
use tiff::TiffResult;
use tiff::decoder::{Decoder, DecodingResult};
use tiff::encoder::{Compression, TiffEncoder, colortype::ColorType};
use tiff::tags::{PhotometricInterpretation as Photometric, Tag};

use super::Size;
use super::format::CaseFormat;
use super::header::MAX_VALUES;
use super::raster::{Failure, Raster, pack_color, unpack_samples};
use crate::images::decode::{check_size, read_header};
use crate::images::tiff::{convert_to_f32, relabel_as_gray};

/// The bits of `NewSubfileType` that mark a reduced-resolution copy and a transparency mask.
const AUXILIARY_PAGE: u32 = 0b101;

/// The tags of a page that say what its samples are.
#[derive(Clone, Copy, PartialEq)]
struct PageFormat {
    width: u32,
    height: u32,
    band_count: usize,
    bit_depth: usize,
    photometric: Option<Photometric>,
}

/// The pages of a file that hold data.
pub(super) struct Tiff {
    format: PageFormat,
    /// The index of each page in the file, and the offset of its directory.
    pages: Vec<(usize, u64)>,
}

impl Tiff {
    /// Lists the pages of `bytes`. Returns `None` for a file that the `image` crate reads in full.
    pub(super) fn open(
        path: &Path,
        bytes: &[u8],
        format: &CaseFormat,
    ) -> Result<Option<Self>, Failure> {
        let Ok(mut decoder) = Decoder::new(Cursor::new(bytes)) else {
            return Ok(None);
        };
        let tiff = Self::list_pages(&mut decoder, format.is_format_1)?;
        let page = tiff.format;
        check_size(path, page.width, page.height).map_err(|_| "the image is empty or too large")?;
        let is_unsupported = || read_header(path, bytes).is_err();
        let is_array = match page.photometric {
            _ if format.is_format_1 => {
                page.band_count == 1
                    && page.bit_depth >= 8
                    && !tiff.has_palette()
                    && is_unsupported()
            }
            _ if tiff.pages.len() > 1 => true,
            Some(Photometric::RGB) if page.band_count > 3 => true,
            _ => is_unsupported(),
        };
        Ok(is_array.then_some(tiff))
    }

    /// Skips thumbnails and the levels of a pyramid.
    fn list_pages(
        decoder: &mut Decoder<impl Read + Seek>,
        first_only: bool,
    ) -> Result<Self, Failure> {
        let get_offset = |decoder: &mut Decoder<_>| decoder.ifd_pointer().map_or(0, |at| at.0);
        let format = read_page_format(decoder)?;
        let (mut pages, mut index) = (vec![(0, get_offset(decoder))], 0);
        while !first_only && decoder.more_images() {
            decoder.next_image()?;
            index += 1;
            let flags: Option<u32> = decoder.find_tag_unsigned(Tag::NewSubfileType)?;
            let page = read_page_format(decoder)?;
            let is_smaller = page.width < format.width && page.height < format.height;
            if is_smaller || flags.is_some_and(|flags| flags & AUXILIARY_PAGE != 0) {
                continue;
            }
            if page != format {
                let number = index + 1;
                return Err(
                    format!("page {number} differs from page 1 in size or sample type").into(),
                );
            }
            pages.push((index, get_offset(decoder)));
        }
        Ok(Self { format, pages })
    }

    fn has_palette(&self) -> bool {
        self.format.photometric == Some(Photometric::RGBPalette)
    }

    /// Whether this is a single page whose samples are palette indices.
    pub(super) fn is_indexed_image(&self) -> bool {
        self.has_palette() && self.pages.len() == 1
    }

    /// Decodes all pages of `bytes`, upright. Palette indices are returned with their palette.
    pub(super) fn decode(&self, mut bytes: Vec<u8>) -> Result<Raster, Failure> {
        let PageFormat {
            band_count,
            bit_depth,
            photometric,
            ..
        } = self.format;
        let (width, height) = (self.format.width as usize, self.format.height as usize);
        if (width * height * band_count) as u64 * self.pages.len() as u64 > MAX_VALUES {
            return Err(format!("the file has over {MAX_VALUES} values").into());
        }
        let is_rgb = photometric == Some(Photometric::RGB);
        if self.has_palette() || is_rgb && band_count > 3 {
            (self.pages.iter()).for_each(|&(_, offset)| relabel_as_gray(&mut bytes, offset));
        }
        let mut decoder = Decoder::new(Cursor::new(bytes))?;
        let channel_page_count = count_channel_pages(&mut decoder, self)?;
        let orientation = decoder.get_tag_unsigned(Tag::Orientation).ok();
        let extra_samples = decoder.find_tag_unsigned_vec::<u16>(Tag::ExtraSamples)?;
        let has_alpha = match extra_samples.as_deref() {
            Some([1 | 2]) => band_count == if is_rgb { 4 } else { 2 },
            None => is_rgb && band_count == 4,
            Some(_) => false,
        };
        let palette = match self.has_palette() {
            true => read_palette(&mut decoder)?,
            false => Vec::new(),
        };
        let mut channels = vec![Vec::new(); band_count * channel_page_count];
        for (position, &(index, _)) in self.pages.iter().enumerate() {
            decoder.seek_to_image(index)?;
            let bands = &mut channels[position % channel_page_count * band_count..][..band_count];
            self.append_page(&mut decoder, bands)?;
        }
        let mut raster = Raster {
            size: [self.pages.len() / channel_page_count, height, width],
            values: channels.concat(),
            alpha_max: (has_alpha && channel_page_count == 1).then_some(match bit_depth {
                ..=16 => ((1 << bit_depth) - 1) as f32,
                _ => 1.0,
            }),
            palette,
        };
        if let Some(orientation) = orientation.and_then(Orientation::from_exif) {
            raster.apply_orientation(orientation);
        }
        Ok(raster)
    }

    /// Appends each band of the decoder's current page to its element of `bands`.
    fn append_page(
        &self,
        decoder: &mut Decoder<impl Read + Seek>,
        bands: &mut [Vec<f32>],
    ) -> Result<(), Failure> {
        let PageFormat {
            band_count,
            bit_depth,
            ..
        } = self.format;
        let width = self.format.width as usize;
        let mut buffer = DecodingResult::U8(Vec::new());
        // The decoder's own limit, of 256 MiB, keeps an absurd header from allocating.
        let layout = decoder.read_image_to_buffer(&mut buffer)?;
        let samples = match buffer {
            DecodingResult::U8(packed) if matches!(bit_depth, 1 | 2 | 4) && band_count == 1 => {
                // As in the `image` crate, white is 255.
                let scale = if self.has_palette() {
                    1
                } else {
                    255 / ((1 << bit_depth) - 1)
                };
                let samples = unpack_samples(&packed, width, bit_depth);
                samples.map(|sample| f32::from(sample * scale)).collect()
            }
            _ if !matches!(bit_depth, 8 | 16 | 32 | 64) => {
                return Err(format!("TIFF samples of {bit_depth} bits are not supported").into());
            }
            samples => convert_to_f32(samples),
        };
        let pixel_count = width * self.format.height as usize;
        if samples.len() != pixel_count * band_count {
            return Err("a page is over 256 MiB, or its bands are in an unsupported layout".into());
        }
        for (band, values) in bands.iter_mut().enumerate() {
            match layout.planes > 1 {
                true => values.extend(&samples[band * pixel_count..][..pixel_count]),
                false => values.extend(samples[band..].iter().step_by(band_count)),
            }
        }
        Ok(())
    }
}

/// Whether `path` is a TIFF file with several slices.
pub(super) fn is_stack(path: &Path) -> bool {
    let count_slices = || -> Result<usize, Failure> {
        let mut decoder = Decoder::new(BufReader::new(File::open(path)?))?;
        let tiff = Tiff::list_pages(&mut decoder, false)?;
        decoder.seek_to_image(0)?;
        Ok(tiff.pages.len() / count_channel_pages(&mut decoder, &tiff)?)
    };
    // Reading a pipe would consume it.
    path.is_file() && count_slices().is_ok_and(|slice_count| slice_count > 1)
}

/// Encodes `samples` as a TIFF file with a page for each slice of `size`.
pub(super) fn encode_stack<C: ColorType>(size: Size, samples: &[C::Inner]) -> TiffResult<Vec<u8>>
where
    [C::Inner]: tiff::encoder::TiffValue,
{
    let mut bytes = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes)?.with_compression(Compression::Packbits);
    for page in samples.chunks_exact(samples.len() / size[0]) {
        encoder.write_image::<C>(size[2] as u32, size[1] as u32, page)?;
    }
    Ok(bytes.into_inner())
}

fn read_page_format(decoder: &mut Decoder<impl Read + Seek>) -> TiffResult<PageFormat> {
    let (width, height) = decoder.dimensions()?;
    let bit_depths = decoder.find_tag_unsigned_vec::<u16>(Tag::BitsPerSample)?;
    let band_count = decoder.find_tag_unsigned::<u16>(Tag::SamplesPerPixel)?;
    let photometric = decoder.find_tag_unsigned(Tag::PhotometricInterpretation)?;
    Ok(PageFormat {
        width,
        height,
        band_count: band_count.map_or(1, usize::from),
        bit_depth: bit_depths
            .and_then(|all| all.first().copied())
            .map_or(1, usize::from),
        photometric: photometric.and_then(Photometric::from_u16),
    })
}

fn read_palette(decoder: &mut Decoder<impl Read + Seek>) -> TiffResult<Vec<i64>> {
    let map = decoder.get_tag_u16_vec(Tag::ColorMap)?;
    let color_count = map.len() / 3;
    let get_color = |index| [0, 1, 2].map(|band| (map[band * color_count + index] >> 8) as u8);
    Ok((0..color_count)
        .map(|index| pack_color(get_color(index)))
        .collect())
}

/// Returns how many consecutive pages are the channels of one slice, from the ImageJ or OME
/// description of the decoder's first page.
fn count_channel_pages(
    decoder: &mut Decoder<impl Read + Seek>,
    tiff: &Tiff,
) -> Result<usize, Failure> {
    let description = decoder
        .get_tag_ascii_string(Tag::ImageDescription)
        .unwrap_or_default();
    let parse_count = |key: &str| {
        let (_, rest) = description.split_once(key)?;
        rest.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse::<usize>()
            .ok()
    };
    let page_count = tiff.pages.len();
    let (count, is_interleaved) = match () {
        () if page_count == 1 || tiff.format.band_count > 1 => return Ok(1),
        () if description.starts_with("ImageJ") => (parse_count("\nchannels="), true),
        () => (
            parse_count(" SizeC=\""),
            description.contains("DimensionOrder=\"XYC"),
        ),
    };
    match count.unwrap_or(1) {
        count if count == 1 || count == page_count => Ok(count),
        count if is_interleaved && page_count.is_multiple_of(count) => Ok(count),
        count => Err(format!(
            "the {page_count} pages hold {count} channels in an unsupported order: save the stack \
             in the order XYCZT"
        )
        .into()),
    }
}

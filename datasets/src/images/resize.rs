//! Antialiased resampling of a window of a picture.

use std::cell::RefCell;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer, SrcCropping};
use image::RgbImage;

use crate::Error;

thread_local! {
    /// Kept for its scratch buffer.
    static RESIZER: RefCell<Resizer> = RefCell::new(Resizer::new());
}

/// Resamples `window` of `image` into the RGB bytes `out`, of the given width and height.
pub(super) fn resize(
    image: &RgbImage,
    window: CropBox,
    filter: FilterType,
    [width, height]: [u32; 2],
    out: &mut [u8],
) -> Result<(), Error> {
    let options = ResizeOptions {
        algorithm: ResizeAlg::Convolution(filter),
        cropping: SrcCropping::Crop(window),
        mul_div_alpha: false,
    };
    let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image)
        .map_err(Error::transform)?;
    let mut target = TypedImage::from_buffer(width, height, out).map_err(Error::transform)?;
    RESIZER
        .with_borrow_mut(|resizer| resizer.resize_typed(&source, &mut target, &options))
        .map_err(Error::transform)
}

/// [`resize`] in Pillow's order, across and then down, which is the slower one. Bicubic overshoot
/// is clipped between the passes, so at a sharp edge the order is worth ten levels or more.
pub(super) fn resize_like_pillow(
    image: &RgbImage,
    window: CropBox,
    filter: FilterType,
    [width, height]: [u32; 2],
    out: &mut [u8],
) -> Result<(), Error> {
    // The first pass also covers the rows beyond the window that the second one's filter reaches.
    let reach = 2.0 * (window.height / f64::from(height)).max(1.0);
    let top = (window.top - reach).floor().max(0.0);
    let bottom = (window.top + window.height + reach).ceil();
    let rows = bottom.min(f64::from(image.height())) - top;

    let mut narrow = RgbImage::new(width, rows as u32);
    let across = CropBox {
        top,
        height: rows,
        ..window
    };
    resize(image, across, filter, [width, rows as u32], &mut narrow)?;
    let down = CropBox {
        left: 0.0,
        top: window.top - top,
        width: f64::from(width),
        height: window.height,
    };
    resize(&narrow, down, filter, [width, height], out)
}

/// Resamples all of `image` into what the horizontal and vertical margins leave of `out`, and
/// fills the margins by repeating its edges.
pub(super) fn resize_with_margins(
    image: &RgbImage,
    [[left, right], [top, bottom]]: [[u32; 2]; 2],
    filter: FilterType,
    [width, height]: [u32; 2],
    out: &mut [u8],
) -> Result<(), Error> {
    let inner = [width - left - right, height - top - bottom];
    let mut resized = RgbImage::new(inner[0], inner[1]);
    let window = super::window::whole([image.width(), image.height()].map(f64::from));
    resize(image, window, filter, inner, &mut resized)?;

    let [inner_width, inner_height] = inner.map(|side| side as usize);
    let (source, _) = resized.as_chunks::<3>();
    let rows = out.as_chunks_mut::<3>().0.chunks_exact_mut(width as usize);
    for (y, row) in rows.enumerate() {
        let source_y = y.saturating_sub(top as usize).min(inner_height - 1);
        let source_row = &source[source_y * inner_width..][..inner_width];
        let (before, rest) = row.split_at_mut(left as usize);
        let (middle, after) = rest.split_at_mut(inner_width);
        before.fill(source_row[0]);
        middle.copy_from_slice(source_row);
        after.fill(source_row[inner_width - 1]);
    }
    Ok(())
}

//! Alpha compositing on a background that keeps the content visible.

use image::{DynamicImage, Rgb, RgbImage, Rgba};

/// A color within this distance of white or black, in every channel, would vanish on it.
const MIN_CONTRAST: f32 = 0.125;
/// The largest fraction of the content that may vanish on the background.
const MAX_HIDDEN_FRACTION: f64 = 0.25;

/// Returns the gray level to composite `pixels` on: white, or black if much of the content is
/// white, or mid-gray if much of it is black too. All values are RGBA from 0 to 1.
///
/// Returns `None` if alpha is the same everywhere. It then holds no content, and is to be dropped.
pub(crate) fn choose_background(pixels: impl Iterator<Item = [f32; 4]>) -> Option<f32> {
    let [mut total, mut white, mut black] = [0.0; 3];
    let (mut min_alpha, mut max_alpha) = (f32::INFINITY, f32::NEG_INFINITY);
    for [color @ .., alpha] in pixels {
        (min_alpha, max_alpha) = (min_alpha.min(alpha), max_alpha.max(alpha));
        let weight = f64::from(alpha);
        total += weight;
        if color.iter().all(|&level| level > 1.0 - MIN_CONTRAST) {
            white += weight;
        } else if color.iter().all(|&level| level < MIN_CONTRAST) {
            black += weight;
        }
    }
    let background = match [white, black].map(|weight| weight > MAX_HIDDEN_FRACTION * total) {
        [false, _] => 1.0,
        [true, false] => 0.0,
        [true, true] => 0.5,
    };
    (min_alpha < max_alpha).then_some(background)
}

/// Converts an 8-bit image to RGB, on the background that [`choose_background`] returns.
pub(super) fn composite(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    let (pixels, _) = image.as_chunks::<4>();
    let normalize = |pixel: &[u8; 4]| pixel.map(|level| f32::from(level) / 255.0);
    // Most images with an alpha channel are opaque, and this test is much faster.
    let is_opaque = pixels.iter().all(|pixel| pixel[3] == u8::MAX);
    let background = (!is_opaque).then(|| choose_background(pixels.iter().map(normalize)));
    let Some(background) = background.flatten() else {
        return DynamicImage::from(image).into_rgb8();
    };
    let background = (255.0 * background).round() as u16;
    let mut output = RgbImage::new(image.width(), image.height());
    for (target, &Rgba([color @ .., alpha])) in output.pixels_mut().zip(image.pixels()) {
        let alpha = u16::from(alpha);
        let blend = |level: u8| (u16::from(level) * alpha + background * (255 - alpha) + 127) / 255;
        *target = Rgb(color.map(|level| blend(level) as u8));
    }
    output
}

//! Affine warps, after Pillow's `Image.transform` with a bilinear filter.

use image::{Rgb, RgbImage};

/// What shows where the picture has moved away: ImageNet's mean colour.
const FILL: Rgb<u8> = Rgb([124, 116, 104]);

/// Turns the picture counterclockwise about its middle.
pub(super) fn rotate(image: &mut RgbImage, degrees: f32) {
    let (sin, cos) = degrees.to_radians().sin_cos();
    let [across, down] = sides(image).map(|side| side / 2.0);
    warp(image, |x, y| {
        let (x, y) = (x - across, y - down);
        [cos * x - sin * y + across, sin * x + cos * y + down]
    });
}

pub(super) fn shear(image: &mut RgbImage, [across, down]: [f32; 2]) {
    warp(image, |x, y| [x + across * y, y + down * x]);
}

/// Moves the picture left and up, by shares of its sides.
pub(super) fn translate(image: &mut RgbImage, [across, down]: [f32; 2]) {
    let [width, height] = sides(image);
    warp(image, |x, y| [x + across * width, y + down * height]);
}

fn sides(image: &RgbImage) -> [f32; 2] {
    [image.width() as f32, image.height() as f32]
}

/// Gives each pixel the colour at the point that `source` maps its middle to.
fn warp(image: &mut RgbImage, source: impl Fn(f32, f32) -> [f32; 2]) {
    let [width, height] = sides(image);
    let (pixels, row) = (image.as_chunks::<3>().0, image.width() as usize);
    // The two pixels that a point lies between, and the second one's weight in 256ths.
    let between = |at: f32, side: f32| {
        let at = ((at - 0.5).max(0.0) * 256.0 + 0.5) as u32;
        let pair = [0, 1].map(|step| (at / 256 + step).min(side as u32 - 1) as usize);
        (pair, at % 256)
    };
    *image = RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [x, y] = source(x as f32 + 0.5, y as f32 + 0.5);
        if !((0.0..width).contains(&x) && (0.0..height).contains(&y)) {
            return FILL;
        }
        let (([left, right], across), (rows, down)) = (between(x, width), between(y, height));
        let [upper, lower] = rows.map(|y| [pixels[y * row + left], pixels[y * row + right]]);
        let blend = |a: u32, b: u32, weight: u32| a * (256 - weight) + b * weight;
        Rgb(std::array::from_fn(|channel| {
            let line = |[a, b]: [[u8; 3]; 2]| blend(a[channel].into(), b[channel].into(), across);
            (blend(line(upper), line(lower), down) >> 16) as u8
        }))
    });
}

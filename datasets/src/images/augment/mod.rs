//! The strong augmentation of one picture, as timm does it.

pub(crate) mod colour;
mod geometry;

use image::RgbImage;
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

/// The operations of RandAugment that a picture may get, each with a chance of a half.
const LAYERS: usize = 2;
const MAGNITUDE: f32 = 0.9;
const MAGNITUDE_DEVIATION: f32 = 0.05;
const ERASE_CHANCE: f64 = 0.25;

/// An operation at a strength from -1 to 1. Those without a direction ignore the sign.
type Operation = fn(&mut RgbImage, f32);

/// timm's `rand-m9-mstd0.5-inc1`, in its order. None of them mirrors.
pub(crate) const OPERATIONS: [Operation; 15] = [
    |image, _| colour::auto_contrast(image),
    |image, _| colour::equalize(image),
    |image, _| colour::map(image, |level| 255 - level),
    |image, strength| geometry::rotate(image, 30.0 * strength),
    |image, strength| colour::posterize(image, 4 - (4.0 * strength.abs()) as u32),
    |image, strength| colour::solarize(image, 256 - (256.0 * strength.abs()) as u32),
    |image, strength| colour::lift_shadows(image, (110.0 * strength.abs()) as u8),
    |image, strength| colour::saturation(image, factor(strength)),
    |image, strength| colour::contrast(image, factor(strength)),
    |image, strength| colour::brightness(image, factor(strength)),
    |image, strength| colour::sharpness(image, factor(strength)),
    |image, strength| geometry::shear(image, [0.3 * strength, 0.0]),
    |image, strength| geometry::shear(image, [0.0, 0.3 * strength]),
    |image, strength| geometry::translate(image, [0.45 * strength, 0.0]),
    |image, strength| geometry::translate(image, [0.0, 0.45 * strength]),
];

fn factor(strength: f32) -> f32 {
    1.0 + 0.9 * strength
}

/// RandAugment, and then random erasing.
pub(crate) fn strong(image: &mut RgbImage, rng: &mut impl Rng) {
    for _ in 0..LAYERS {
        let operation = OPERATIONS[rng.random_range(0..OPERATIONS.len())];
        let noise: f32 = rng.sample(StandardNormal);
        let strength = (MAGNITUDE + MAGNITUDE_DEVIATION * noise).clamp(0.0, 1.0);
        if rng.random() {
            operation(image, if rng.random() { strength } else { -strength });
        }
    }
    if rng.random_bool(ERASE_CHANCE) {
        erase(image, rng);
    }
}

/// Fills 2% to a third of the picture with noise, at an aspect ratio from 3:10 to 10:3.
pub(crate) fn erase(image: &mut RgbImage, rng: &mut impl Rng) {
    let [width, height] = [image.width(), image.height()].map(|side| side as usize);
    for _ in 0..10 {
        let area = (width * height) as f64 * rng.random_range(0.02..1.0 / 3.0);
        let aspect = 0.3f64.powf(rng.random_range(-1.0..1.0));
        let [w, h] = [area * aspect, area / aspect].map(|square| square.sqrt().round() as usize);
        if w < width && h < height {
            let [left, top] = [width - w, height - h].map(|room| rng.random_range(0..=room));
            for row in image.chunks_exact_mut(3 * width).skip(top).take(h) {
                rng.fill_bytes(&mut row[3 * left..3 * (left + w)]);
            }
            return;
        }
    }
}

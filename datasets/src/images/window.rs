//! Which part of a picture a crop keeps.

use fast_image_resize::CropBox;
use rand::{Rng, RngExt};

/// The least share of the area that a random crop keeps. ImageNet recipes use 0.08, which is too
/// harsh for a few epochs on a small set.
const MIN_AREA: f64 = 0.35;
/// The most that one side of a random crop exceeds the other by.
const MAX_ASPECT: f64 = 4.0 / 3.0;

/// Photographs of 4:3 and 3:2 are below this aspect ratio, and 16:9 frames are above it.
pub(super) const MAX_ORDINARY_ASPECT: f64 = 1.6;

/// Returns whether an image is elongated, by itself or relative to the `output`, so that a crop
/// would cut off much of it. Both are `[width, height]`.
pub(super) fn is_elongated([width, height]: [f64; 2], output: [f64; 2]) -> bool {
    let exceeds = |ratio: f64| ratio.max(1.0 / ratio) > MAX_ORDINARY_ASPECT;
    exceeds(width / height) || exceeds(width * output[1] / (height * output[0]))
}

/// The whole picture.
pub(super) fn whole([width, height]: [f64; 2]) -> CropBox {
    window([0.0, width], [0.0, height])
}

/// What is left by resizing the image to cover `output / fraction` and cutting out the middle
/// `output` pixels, rounded as torchvision rounds. Working this out in the source's coordinates
/// spares resizing the margins.
pub(super) fn center(sides: [f64; 2], output: [f64; 2], fraction: f32) -> CropBox {
    // The axis that needs the larger scale, which for a square output is the shorter side.
    let tight = usize::from(sides[1] * output[0] < sides[0] * output[1]);
    // An f32 holds 0.8 as a little more, which must not make 224 / 0.8 into 279.
    let resized_tight = (output[tight] / f64::from(fraction) + 1e-3).floor();
    let [across, down] = [0, 1].map(|axis| {
        let (side, size) = (sides[axis], output[axis]);
        let resized = (resized_tight * side / sides[tight]).floor().max(size);
        let start = ((resized - size) / 2.0).round_ties_even();
        [start * side / resized, size * side / resized]
    });
    window(across, down)
}

/// The window of torchvision's `RandomResizedCrop`, with aspect ratios around `output_aspect`.
pub(super) fn random([width, height]: [f64; 2], output_aspect: f64, rng: &mut impl Rng) -> CropBox {
    for _ in 0..10 {
        let area = width * height * rng.random_range(MIN_AREA..1.0);
        let aspect = output_aspect * MAX_ASPECT.powf(rng.random_range(-1.0..1.0));
        let [w, h] = [area * aspect, area / aspect].map(|square| square.sqrt().round());
        if (1.0..=width).contains(&w) && (1.0..=height).contains(&h) {
            let mut start = |room: f64| f64::from(rng.random_range(0..=room as u32));
            return window([start(width - w), w], [start(height - h), h]);
        }
    }
    // Too narrow a picture for chance to fit a window in: take the largest from its middle.
    let middle = |side: f64, other: f64| {
        let kept = side.min((other * MAX_ASPECT).round().max(1.0));
        [((side - kept) / 2.0).floor(), kept]
    };
    window(
        middle(width, height * output_aspect),
        middle(height, width / output_aspect),
    )
}

/// Most of the picture, in its own proportions.
pub(super) fn jitter(sides: [f64; 2], rng: &mut impl Rng) -> CropBox {
    let share = rng.random_range(0.8..1.0f64).sqrt();
    let [across, down] =
        sides.map(|side| [rng.random::<f64>() * (1.0 - share) * side, share * side]);
    window(across, down)
}

/// Returns random margins before and after an image, which take up to an eighth of `side` together.
pub(super) fn sample_margins(side: u32, rng: &mut impl Rng) -> [u32; 2] {
    let total = rng.random_range(0..=side / 8);
    let before = rng.random_range(0..=total);
    [before, total - before]
}

fn window([left, width]: [f64; 2], [top, height]: [f64; 2]) -> CropBox {
    CropBox {
        left,
        top,
        width,
        height,
    }
}

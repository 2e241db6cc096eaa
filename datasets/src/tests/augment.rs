use image::{Rgb, RgbImage};
use proptest::prelude::*;

use super::{noise, rng, seeded};
use crate::ImageBatch;
use crate::images::augment::{OPERATIONS, erase, strong};
use crate::loader::mix::mix;

/// The `x`, `y` and channel of the levels in [`TIMM`].
const PLACES: [(u32, u32, usize); 5] =
    [(8, 7, 2), (20, 15, 1), (27, 9, 0), (12, 23, 2), (37, 27, 0)];

/// Some levels and the mean level of the picture below, after timm's `AugmentOp` with a bilinear
/// filter: each operation at magnitude 7, and then each at magnitude 9, negated.
const TIMM: [([u8; 5], f64); 30] = [
    ([30, 0, 176, 99, 241], 121.0),
    ([35, 0, 203, 115, 255], 144.3),
    ([204, 215, 100, 156, 50], 141.7),
    ([89, 66, 162, 89, 124], 113.8),
    ([0, 0, 128, 64, 192], 81.1),
    ([51, 40, 100, 156, 50], 95.8),
    ([128, 117, 155, 176, 205], 158.7),
    ([32, 22, 163, 77, 235], 115.0),
    ([13, 0, 183, 92, 255], 115.7),
    ([83, 65, 252, 161, 255], 173.8),
    ([37, 11, 155, 81, 205], 113.2),
    ([51, 88, 164, 189, 124], 115.7),
    ([127, 126, 155, 196, 124], 114.2),
    ([141, 79, 124, 189, 124], 121.8),
    ([169, 78, 155, 104, 124], 118.4),
    ([30, 0, 176, 99, 241], 121.0),
    ([35, 0, 203, 115, 255], 144.3),
    ([204, 215, 100, 156, 50], 141.7),
    ([159, 79, 138, 106, 124], 114.3),
    ([0, 0, 128, 0, 128], 52.6),
    ([204, 215, 100, 156, 50], 138.2),
    ([150, 139, 155, 198, 205], 171.7),
    ([74, 62, 143, 126, 165], 109.9),
    ([98, 96, 118, 107, 128], 110.1),
    ([9, 7, 29, 18, 38], 21.0),
    ([68, 77, 155, 121, 205], 113.1),
    ([141, 127, 142, 99, 167], 109.4),
    ([134, 79, 155, 178, 205], 108.6),
    ([104, 96, 73, 104, 123], 104.4),
    ([104, 97, 124, 62, 205], 109.0),
];

#[test]
fn each_operation_matches_timm() {
    let picture = RgbImage::from_fn(40, 30, |x, y| {
        Rgb([
            20 + 5 * x,
            40 + x * y % 150,
            30 + (x / 4 + y / 3) % 2 * 90 + 3 * y,
        ]
        .map(|l| l as u8))
    });
    for (case, (levels, mean)) in TIMM.into_iter().enumerate() {
        let mut image = picture.clone();
        OPERATIONS[case % 15](&mut image, [0.7, -0.9][case / 15]);
        for ((x, y, channel), level) in PLACES.into_iter().zip(levels) {
            assert!(
                image[(x, y)][channel].abs_diff(level) <= 1,
                "case {case} at {x}, {y}"
            );
        }
        let ours = image.iter().map(|&level| f64::from(level)).sum::<f64>() / 3600.0;
        assert!((ours - mean).abs() < 0.3, "case {case}: {ours}");
    }
}

#[test]
fn about_a_fifth_of_the_pictures_stay_as_they_are() {
    // Two operations at a half each, and erasing at a quarter, leave 3 in 16.
    let picture = RgbImage::from_fn(24, 24, |x, y| {
        Rgb([x * x / 3, 9 * y, x * y / 3].map(|l| l as u8))
    });
    let is_unchanged = |&seed: &u64| {
        let mut image = picture.clone();
        strong(&mut image, &mut rng(seed));
        image == picture
    };
    let unchanged = (0..1600).filter(is_unchanged).count();
    assert!((255..345).contains(&unchanged), "{unchanged}");
}

/// Mixes a black, a grey and a white picture, and returns the share and the pictures.
fn mixed(size: usize, seed: u64) -> (f32, Vec<Vec<u8>>) {
    let mut batch = ImageBatch {
        pixels: [0, 100, 255]
            .map(|level| vec![level; 3 * size * size])
            .concat(),
        labels: vec![4, 5, 6],
        samples: vec![0, 1, 2],
        size,
        mixed: None,
    };
    let mix = mix(&mut batch, [size; 2], &mut rng(seed));
    assert_eq!(mix.labels, [6, 5, 4]);
    (
        mix.share,
        batch
            .pixels
            .chunks(3 * size * size)
            .map(Vec::from)
            .collect(),
    )
}

#[test]
fn half_of_the_batches_are_blended_and_half_are_cut() {
    let is_cut = |&seed: &u64| {
        mixed(16, seed).1[0]
            .iter()
            .all(|level| [0, 255].contains(level))
    };
    let cut = (0..400).filter(is_cut).count();
    assert!((170..235).contains(&cut), "{cut}");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_share_is_how_much_of_the_other_picture_shows(size in 1..20usize, seed: u64) {
        let (share, pictures) = mixed(size, seed);
        for (picture, expected) in pictures.iter().zip([255.0 * share, 100.0, 255.0 - 255.0 * share]) {
            let mean = picture.iter().map(|&level| f32::from(level)).sum::<f32>() / picture.len() as f32;
            prop_assert!((mean - expected).abs() < 0.501, "{mean} for {expected}");
        }
    }

    #[test]
    fn erasing_fills_one_box_of_a_fair_size(seed: u64) {
        let mut image = RgbImage::new(60, 60);
        erase(&mut image, &mut rng(seed));
        let changed = image.enumerate_pixels().filter(|item| item.2.0 != [0; 3]);
        let changed: Vec<_> = changed.map(|(x, y, _)| (x, y)).collect();
        let (first, last) = (changed[0], changed[changed.len() - 1]);
        prop_assert_eq!(changed.len() as u32, (last.0 - first.0 + 1) * (last.1 - first.1 + 1));
        prop_assert!((60..1260).contains(&changed.len()));
    }

    #[test]
    fn no_operation_changes_the_size_however_small(side in 1..6u32, strength in -1.0..=1.0f32) {
        for operation in OPERATIONS {
            let mut image = noise(side, side, 0);
            operation(&mut image, strength);
            prop_assert_eq!(image.dimensions(), (side, side));
        }
    }
}

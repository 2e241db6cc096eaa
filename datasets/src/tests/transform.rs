use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};
use proptest::prelude::*;

use super::{noise, rng, seeded};
use crate::Interpolation::{Bicubic, Bilinear};
use crate::{Crop, Interpolation, Transform};

fn apply(image: &RgbImage, size: u32, crop: Crop, filter: Interpolation, seed: u64) -> RgbImage {
    let transform = Transform {
        size: size as usize,
        crop,
        interpolation: filter,
    };
    let mut out = RgbImage::new(size, size);
    transform
        .apply(image, false, &mut rng(seed), &mut out)
        .unwrap();
    out
}

#[track_caller]
fn assert_close(a: &RgbImage, b: &RgbImage) {
    let worst = a.iter().zip(b.iter()).map(|(a, b)| a.abs_diff(*b)).max();
    assert!(worst <= Some(2), "off by {worst:?}");
}

#[test]
fn whole_is_an_antialiased_resize() {
    let image = noise(70, 45, 0);
    for (ours, theirs) in [
        (Bilinear, FilterType::Triangle),
        (Bicubic, FilterType::CatmullRom),
    ] {
        let expected = imageops::resize(&image, 16, 16, theirs);
        assert_close(&apply(&image, 16, Crop::Whole, ours, 0), &expected);
    }
}

#[test]
fn center_rounds_as_torchvision_does() {
    // The source, the fraction, and torchvision's resized size and crop corner for a size of 16.
    let cases = [
        ((64, 48), 0.875, (24, 18), (4, 1)),
        ((40, 51), 0.8, (20, 25), (2, 4)),
        ((47, 40), 0.8, (23, 20), (4, 2)),
        ((9, 12), 1.0, (16, 21), (0, 2)),
    ];
    for (source, fraction, resized, corner) in cases {
        let image = noise(source.0, source.1, 0);
        let resized = imageops::resize(&image, resized.0, resized.1, FilterType::Triangle);
        let expected = imageops::crop_imm(&resized, corner.0, corner.1, 16, 16).to_image();
        let actual = apply(&image, 16, Crop::Center { fraction }, Bilinear, 0);
        assert_close(&actual, &expected);
    }
}

#[test]
fn center_clips_overshoot_in_the_order_pillow_does() {
    let mut image = noise(20, 20, 0);
    image
        .iter_mut()
        .for_each(|level| *level = *level / 128 * 255);
    let across = imageops::resize(&image, 32, 20, FilterType::CatmullRom);
    let down = imageops::resize(&across, 32, 32, FilterType::CatmullRom);
    let expected = imageops::crop_imm(&down, 8, 8, 16, 16).to_image();
    let actual = apply(&image, 16, Crop::Center { fraction: 0.5 }, Bicubic, 0);
    assert_close(&actual, &expected);
}

#[test]
fn random_crops_span_their_range_and_half_are_mirrored() {
    // A pixel's colour is its position, so the corners of the result show the window.
    let image = RgbImage::from_fn(100, 100, |x, y| Rgb([x as u8, y as u8, 0]));
    let (mut mirrored, mut least, mut most) = (0, 1.0f32, 0.0f32);
    for seed in 0..100 {
        let out = apply(&image, 100, Crop::Random { flip: true }, Bilinear, seed);
        let (first, last) = (out[(0, 0)], out[(99, 99)]);
        let [width, height] = [0, 1].map(|c| f32::from(first[c].abs_diff(last[c]) + 1) / 100.0);
        assert!((0.73..1.37).contains(&(width / height)));
        assert!(first[1] < last[1], "upside down");
        mirrored += u32::from(first[0] > last[0]);
        (least, most) = (least.min(width * height), most.max(width * height));
    }
    assert!((35..65).contains(&mirrored), "{mirrored}");
    assert!((0.34..0.4).contains(&least) && most > 0.9, "{least} {most}");
}

#[test]
fn without_flips_nothing_is_mirrored() {
    let image = RgbImage::from_fn(20, 20, |x, _| Rgb([x as u8; 3]));
    for seed in 0..32 {
        let out = apply(&image, 8, Crop::Random { flip: false }, Bilinear, seed);
        assert!(out[(0, 0)][0] < out[(7, 0)][0]);
    }
}

fn apply_with_shape(image: &RgbImage, shape: [usize; 2], crop: Crop, seed: u64) -> RgbImage {
    let transform = Transform {
        size: shape,
        crop,
        interpolation: Bilinear,
    };
    let mut output = RgbImage::new(shape[1] as u32, shape[0] as u32);
    (transform.apply(image, true, &mut rng(seed), &mut output)).unwrap();
    output
}

#[test]
fn every_crop_keeps_all_edges_of_an_elongated_image() {
    let crops = [
        Crop::Center { fraction: 0.875 },
        Crop::Jitter,
        Crop::Random { flip: false },
    ];
    for (width, height, shape) in [
        (128, 32, [64, 64]),
        (32, 128, [128, 32]),
        (64, 64, [32, 128]),
    ] {
        // The red and green levels mark the first and last 4 columns and rows.
        let mark = |at: u32, side: u32| {
            if at < 4 {
                0
            } else if at < side - 4 {
                128
            } else {
                255
            }
        };
        let image = RgbImage::from_fn(width, height, |x, y| {
            Rgb([mark(x, width), mark(y, height), 0])
        });
        let mut distinct = std::collections::HashSet::new();
        for (crop, seed) in crops
            .iter()
            .flat_map(|&crop| (0..10).map(move |seed| (crop, seed)))
        {
            let output = apply_with_shape(&image, shape, crop, seed);
            assert_eq!(output[(0, 0)], Rgb([0, 0, 0]));
            assert_eq!(output.pixels().next_back(), Some(&Rgb([255, 255, 0])));
            distinct.insert(output.into_raw());
        }
        assert!(distinct.len() > 5, "training results must vary");
    }
}

#[test]
fn photographs_are_cropped_as_without_keep_elongated() {
    for image in [noise(40, 30, 0), noise(20, 30, 0)] {
        for crop in [
            Crop::Center { fraction: 0.875 },
            Crop::Random { flip: true },
        ] {
            let expected = apply(&image, 16, crop, Bilinear, 1);
            assert_eq!(apply_with_shape(&image, [16; 2], crop, 1), expected);
        }
    }
}

#[test]
fn center_covers_a_rectangular_result() {
    let image = noise(60, 60, 0);
    let resized = imageops::resize(&image, 30, 30, FilterType::Triangle);
    let expected = imageops::crop_imm(&resized, 3, 7, 24, 16).to_image();
    let actual = apply_with_shape(&image, [16, 24], Crop::Center { fraction: 0.8 }, 0);
    assert_close(&actual, &expected);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_pixel_is_written_whatever_the_shape(
        width in prop_oneof![1..4u32, 1..200u32],
        height in prop_oneof![1..4u32, 1..200u32],
        size in 1..24u32,
        fraction in prop_oneof![Just(1.0), 0.01..1.0f32],
        seed: u64,
    ) {
        let colour = Rgb([200, 100, 50]);
        let image = RgbImage::from_pixel(width, height, colour);
        for crop in [Crop::Whole, Crop::Center { fraction }, Crop::Random { flip: true }] {
            let out = apply(&image, size, crop, Bicubic, seed);
            assert_close(&out, &RgbImage::from_pixel(size, size, colour));
        }
    }
}

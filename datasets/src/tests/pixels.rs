//! Bit depth and transparency.

use std::io::Cursor;

use image::ImageFormat::{Gif, Png, Tiff, WebP};
use image::{DynamicImage, ImageBuffer, Luma, LumaA, Rgb, RgbImage, Rgba, RgbaImage};
use tiff::encoder::{TiffEncoder, TiffValue, colortype};

use super::tree::Tree;
use super::{assert_fails, encode};
use crate::{Decoding, Error, ImageData, ImageStatistics, PixelRange, image_files};

const SIDE: u32 = 32;

fn decode(bytes: &[u8], decoding: Decoding) -> RgbImage {
    let tree = Tree::new(&["a/"]);
    let images = image_files(vec![tree.write("image", bytes).path().join("image")]);
    images.with_decoding(decoding).get(0).unwrap().image
}

/// A gradient over all 256 levels, shifted by `offset`.
fn compute_level(x: u32, y: u32, offset: u32) -> u8 {
    (8 * y + x / 4 + offset) as u8
}

fn create_gradient() -> RgbImage {
    RgbImage::from_fn(SIDE, SIDE, |x, y| Rgb([compute_level(x, y, 0); 3]))
}

/// The gradient as a 16-bit PNG, with its levels spread from `min` to `max`.
fn encode_gradient([min, max]: [u32; 2], offset: u32) -> Vec<u8> {
    let spread = |level: u8| (min + (u32::from(level) * (max - min) + 127) / 255) as u16;
    let image = ImageBuffer::from_fn(SIDE, SIDE, |x, y| {
        Luma([spread(compute_level(x, y, offset))])
    });
    encode(image, Png)
}

fn encode_tiff<C: colortype::ColorType>(convert: impl Fn(u8) -> C::Inner) -> Vec<u8>
where
    [C::Inner]: TiffValue,
{
    let gradient = create_gradient();
    let levels = gradient.iter().step_by(3 / C::BITS_PER_SAMPLE.len());
    let values: Vec<_> = levels.map(|&level| convert(level)).collect();
    let mut bytes = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes).unwrap();
    encoder.write_image::<C>(SIDE, SIDE, &values).unwrap();
    bytes.into_inner()
}

/// Measures a training set of `files`, which alternate between two classes.
fn measure(files: &[Vec<u8>], inherited: PixelRange) -> Result<PixelRange, Error> {
    let tree = Tree::new(&["val/0/a.png", "val/1/b.png"]);
    for (index, bytes) in files.iter().enumerate() {
        tree.write(&format!("train/{}/{index}.png", index % 2), bytes);
    }
    let data = ImageData::open(tree.path(), &Default::default())?;
    ImageStatistics::new(&data.train).measure_range(inherited)
}

fn create_set(range: impl Fn(u32) -> [u32; 2]) -> Vec<Vec<u8>> {
    Vec::from_iter((0..20).map(|index| encode_gradient(range(index), 8 * index)))
}

fn fix_uint16(min: f32, max: f32) -> PixelRange {
    PixelRange::Fixed {
        uint16: Some([min, max]),
        float: None,
    }
}

#[track_caller]
fn assert_is_gradient(actual: &RgbImage, tolerance: u8) {
    let expected = create_gradient();
    let errors = actual
        .iter()
        .zip(expected.iter())
        .map(|(a, b)| a.abs_diff(*b));
    assert!(errors.max().unwrap() <= tolerance);
}

#[test]
fn each_bit_depth_gives_the_bytes_of_its_8_bit_version() {
    for max in [255, 1023, 4095, 16383, 65535] {
        let files = create_set(|_| [0, max]);
        let range = measure(&files, PixelRange::PerImage).unwrap();
        assert_eq!(range, fix_uint16(0.0, max as f32));
        for range in [range, PixelRange::PerImage] {
            let decoding = Decoding {
                range,
                ..Decoding::default()
            };
            assert_is_gradient(&decode(&files[0], decoding), 0);
        }
    }
}

#[test]
fn a_narrow_range_is_stretched_before_it_is_quantized() {
    let files = create_set(|_| [30_000, 30_510]);
    let decoding = Decoding {
        range: measure(&files, PixelRange::PerImage).unwrap(),
        ..Decoding::default()
    };
    assert_is_gradient(&decode(&files[0], decoding), 2);
}

#[test]
fn one_range_keeps_differences_in_brightness() {
    let files = create_set(|index| [0, [255, 1023][index as usize % 2]]);
    assert_eq!(
        measure(&files, PixelRange::PerImage).unwrap(),
        fix_uint16(0.0, 1023.0)
    );
}

#[test]
fn outliers_do_not_widen_the_range_but_small_objects_do() {
    let paint = |side: u32, value: u16| {
        let repaint = |png: Vec<u8>| {
            let mut image = image::load_from_memory(&png).unwrap().into_luma16();
            (0..side * side).for_each(|index| image[(index % side, index / side)] = Luma([value]));
            encode(image, Png)
        };
        let files = Vec::from_iter(create_set(|_| [0, 1023]).into_iter().map(repaint));
        measure(&files, PixelRange::PerImage).unwrap()
    };
    assert_eq!(paint(1, 60_000), fix_uint16(0.0, 1023.0));
    assert_eq!(paint(8, 65_535), fix_uint16(0.0, 1023.0));
    assert_eq!(paint(2, 4000), fix_uint16(0.0, 4095.0));

    let files = create_set(|index| [0, if index == 3 { 65_535 } else { 1023 }]);
    assert_eq!(
        measure(&files, PixelRange::PerImage).unwrap(),
        fix_uint16(0.0, 1023.0)
    );
}

#[test]
fn mixed_bit_depths_within_classes_are_an_error() {
    let files = create_set(|index| [0, if index < 10 { 1023 } else { 65_535 }]);
    assert_fails(
        measure(&files, PixelRange::PerImage),
        &[".png", "65535", "nearly flat"],
    );
}

#[test]
fn an_inherited_range_stays_only_if_it_suits_the_data() {
    let files = create_set(|_| [0, 1023]);
    let suitable = fix_uint16(0.0, 2000.0);
    assert_eq!(measure(&files, suitable).unwrap(), suitable);
    for unsuitable in [PixelRange::Nominal, fix_uint16(0.0, 255.0)] {
        assert_eq!(
            measure(&files, unsuitable).unwrap(),
            fix_uint16(0.0, 1023.0)
        );
    }
}

#[test]
fn nominal_decoding_equals_the_image_crates_conversion() {
    let image = ImageBuffer::from_fn(256, 256, |x, y| LumaA([(256 * y + x) as u16, x as u16]));
    let actual = decode(&encode(image.clone(), Png), Decoding::NOMINAL);
    assert!(actual == DynamicImage::from(image).into_rgb8());
}

#[test]
fn tiffs_of_float_signed_and_wide_samples_are_read() {
    for (tiff, tolerance) in [
        (
            encode_tiff::<colortype::Gray32Float>(|it| f32::from(it) / 255.0),
            0,
        ),
        (encode_tiff::<colortype::Gray64Float>(f64::from), 0),
        (encode_tiff::<colortype::RGB32Float>(f32::from), 0),
        (
            encode_tiff::<colortype::Gray32>(|it| 1_000_000 * u32::from(it)),
            2,
        ),
        (
            encode_tiff::<colortype::GrayI16>(|it| 8 * i16::from(it) - 1000),
            2,
        ),
    ] {
        assert_is_gradient(&decode(&tiff, Decoding::default()), tolerance);
    }
    for no_data in [f32::NAN, -9999.0, f32::MIN] {
        let convert = |level: u8| if level < 16 { no_data } else { level.into() };
        let actual = decode(
            &encode_tiff::<colortype::Gray32Float>(convert),
            Decoding::default(),
        );
        assert_eq!(
            [actual[(9, 1)], actual[(0, 20)]],
            [Rgb([0; 3]), Rgb([160; 3])]
        );
    }
}

#[test]
fn ink_of_any_color_stays_visible_on_a_transparent_background() {
    let [black, white, red] = [[0; 3], [255; 3], [200, 0, 0]];
    for (inks, background) in [
        ([black, black], white),
        ([red, black], white),
        ([white, white], black),
        ([white, black], [128; 3]),
    ] {
        // The transparent pixel has the color of the ink, so only alpha holds the drawing.
        let pixel = |x: u32, _| {
            let [red, green, blue] = inks[x as usize % 2];
            Rgba([red, green, blue, if x < 2 { 255 } else { 0 }])
        };
        let image = RgbaImage::from_fn(3, 1, pixel);
        let deep = DynamicImage::from(image.clone()).into_rgba16();
        let files = [Png, WebP, Tiff, Gif].map(|format| encode(image.clone(), format));
        for file in files.into_iter().chain([encode(deep, Png)]) {
            let actual = decode(&file, Decoding::default());
            assert_eq!(actual.into_raw(), [inks[0], inks[1], background].concat());
        }
    }
}

#[test]
fn partial_alpha_blends_and_uniform_alpha_is_dropped() {
    let decode_alphas = |alphas: [u8; 2]| {
        let image = RgbaImage::from_fn(2, 1, |x, _| Rgba([55, 55, 55, alphas[x as usize]]));
        decode(&encode(image, Png), Decoding::default())[(0, 0)]
    };
    assert_eq!(decode_alphas([51, 255]), Rgb([215; 3]));
    assert_eq!(decode_alphas([0, 0]), Rgb([55; 3]));
}

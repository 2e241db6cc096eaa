use image::ImageFormat::{self, Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP};
use image::codecs::webp::WebPEncoder;
use image::{ImageBuffer, ImageEncoder, Luma, Rgb, RgbImage, Rgba, RgbaImage, imageops};
use proptest::prelude::*;

use super::{assert_fails, encode, noise, seeded};
use crate::{Error, read_image};

const FORMATS: [ImageFormat; 7] = [Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP];

/// 24 x 16 pixels of noise, from Pillow's `save(quality=60, progressive=True)`.
const PROGRESSIVE_JPEG: &[u8] = include_bytes!("progressive.jpg");

fn read(bytes: &[u8]) -> Result<RgbImage, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("photo.jpg");
    std::fs::write(&path, bytes).unwrap();
    read_image(&path)
}

/// `jpeg` with a metadata segment that holds `body`.
fn with_segment(jpeg: &[u8], body: &[u8]) -> Vec<u8> {
    let length = (body.len() as u16 + 2).to_be_bytes();
    [&jpeg[..2], &[0xff, 0xe1], &length, body, &jpeg[2..]].concat()
}

#[test]
fn the_content_decides_the_format() {
    let image = noise(7, 5, 0);
    for format in [Bmp, Gif, Png, Pnm, Tiff, WebP] {
        assert_eq!(read(&encode(image.clone(), format)).unwrap(), image);
    }
}

#[test]
fn other_colour_types_become_rgb() {
    let deep = ImageBuffer::from_pixel(1, 1, Luma([200u16 * 257]));
    assert_eq!(read(&encode(deep, Png)).unwrap()[(0, 0)], Rgb([200; 3]));
    let clear = RgbaImage::from_pixel(1, 1, Rgba([1, 2, 3, 0]));
    assert_eq!(read(&encode(clear, Png)).unwrap()[(0, 0)], Rgb([1, 2, 3]));
}

#[test]
fn exif_orientation_applies() {
    let jpeg = encode(noise(16, 8, 0), Jpeg);
    let turn_right = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let upright = read(&with_segment(&jpeg, turn_right)).unwrap();
    assert_eq!(upright, imageops::rotate90(&read(&jpeg).unwrap()));

    for exif in [&turn_right[..], &turn_right[6..]] {
        let (image, mut webp) = (noise(16, 8, 0), Vec::new());
        let mut encoder = WebPEncoder::new_lossless(&mut webp);
        encoder.set_exif_metadata(exif.to_vec()).unwrap();
        image.write_with_encoder(encoder).unwrap();
        assert_eq!(read(&webp).unwrap(), imageops::rotate90(&image));
    }
}

#[test]
fn a_thumbnail_does_not_hide_truncation() {
    let thumbnail = encode(noise(8, 8, 1), Jpeg);
    let jpeg = with_segment(&encode(noise(32, 32, 0), Jpeg), &thumbnail);
    assert_eq!(read(&jpeg).unwrap().dimensions(), (32, 32));
    assert_fails(read(&jpeg[..jpeg.len() - 99]), &["photo.jpg", "truncated"]);
}

#[test]
fn data_after_a_jpeg_is_ignored() {
    let jpeg = encode(noise(8, 8, 0), Jpeg);
    let longer = [&jpeg[..], b"maker's notes"].concat();
    assert_eq!(read(&longer).unwrap(), read(&jpeg).unwrap());
}

#[test]
fn a_jpeg_without_its_end_marker_is_read_only_if_it_is_complete() {
    let trailers: [&[u8]; 4] = [
        b"",
        &[0; 999],
        b"\0\0\x01\x0atrailer\0",
        b"\xff\xe9\xffdata",
    ];
    for jpeg in [&encode(noise(24, 16, 0), Jpeg), PROGRESSIVE_JPEG] {
        let (expected, data) = (read(jpeg).unwrap(), &jpeg[..jpeg.len() - 2]);
        for trailer in trailers {
            assert_eq!(read(&[data, trailer].concat()).unwrap(), expected);
        }
        // A zero byte is a valid encoding of two blocks, so it can complete the last ones.
        for (trailer, min_missing) in [(trailers[0], 1), (trailers[1], 120)] {
            for length in 3..=data.len() - min_missing {
                let result = read(&[&data[..length], trailer].concat());
                assert!(result.is_err(), "{length} of {} bytes", data.len());
                assert_fails(result, &["photo.jpg", "truncated"]);
            }
        }
    }
}

#[test]
fn damage_in_the_middle_of_a_jpeg_is_named() {
    let jpeg = encode(noise(96, 96, 0), Jpeg);
    for start in (1000..jpeg.len() - 1500).step_by(500) {
        let (before, after) = (&jpeg[..start], &jpeg[start + 512..]);
        for middle in [&[][..], &[0; 512]] {
            assert_fails(
                read(&[before, middle, after].concat()),
                &["photo.jpg", "damaged"],
            );
        }
    }
}

#[test]
fn padding_in_a_jpeg_is_no_damage() {
    let jpeg = with_segment(&encode(noise(32, 32, 0), Jpeg), b"ab");
    for at in [8, jpeg.len() - 2] {
        let padded = [&jpeg[..at], &[0; 600], &jpeg[at..]].concat();
        assert_eq!(read(&padded).unwrap(), read(&jpeg).unwrap());
    }
}

/// A big-endian TIFF of 3×1 pixels, with 16 colours whose channels are `[i, 2 * i, 255 - i]`.
fn tiff(meaning: u16, bits: u16, samples: u16, pixels: &[u8]) -> Vec<u8> {
    let entry = |tag: u16, count: u16, value: [u16; 2]| [tag, 3, 0, count, value[0], value[1]];
    let one = |tag, value| entry(tag, 1, [value, 0]);
    let entries = [
        one(256, 3),
        one(257, 1),
        entry(258, samples, [bits; 2]),
        one(262, meaning),
        one(273, 206),
        one(277, samples),
        one(279, pixels.len() as u16),
        entry(320, 48, [0, 110]),
    ];
    let palette = (0..16)
        .chain((0..16).map(|i| 2 * i))
        .chain((240..256).rev());
    let words = [0x4d4d, 42, 0, 8, 8]
        .into_iter()
        .chain(entries.concat())
        .chain([0, 0]);
    let words = words.chain(palette.map(|level| level * 257));
    words
        .flat_map(u16::to_be_bytes)
        .chain(pixels.iter().copied())
        .collect()
}

#[test]
fn tiffs_with_a_palette_or_unusual_grey_are_read() {
    let pixels = |tiff: Vec<u8>| read(&tiff).unwrap().into_raw();
    let coloured = [1, 2, 254, 15, 30, 240, 7, 14, 248];
    assert_eq!(pixels(tiff(3, 4, 1, &[0x1f, 0x70])), coloured);
    assert_eq!(
        pixels(tiff(1, 4, 1, &[0x1f, 0x70])),
        [[17; 3], [255; 3], [119; 3]].concat()
    );
    assert_eq!(
        pixels(tiff(1, 8, 2, &[1, 255, 2, 255, 3, 0])),
        [[1; 3], [2; 3], [255; 3]].concat()
    );
    assert_fails(read(&tiff(3, 8, 1, &[0; 3])), &["photo.jpg", "palette"]);
}

#[test]
fn an_animation_keeps_the_colour_of_transparent_pixels() {
    let still = encode(RgbaImage::from_pixel(1, 1, Rgba([1, 2, 3, 0])), WebP);
    let chunk =
        |name: &[u8], body: &[u8]| [name, &(body.len() as u32).to_le_bytes(), body].concat();
    let chunks = [
        b"WEBP".to_vec(),
        chunk(b"VP8X", &[0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        chunk(b"ANIM", &[0; 6]),
        chunk(b"ANMF", &[&[0; 16], &still[12..]].concat()),
    ];
    assert_eq!(
        read(&chunk(b"RIFF", &chunks.concat())).unwrap()[(0, 0)],
        Rgb([1, 2, 3])
    );
}

#[test]
fn what_is_no_picture_is_named() {
    assert_fails(read(b""), &["photo.jpg", "empty"]);
    assert_fails(read(b"<html>404</html>"), &["photo.jpg", "not a JPEG"]);
    assert_fails(
        read(b"\0\0\0\x20ftypavif\0\0\0\0"),
        &["photo.jpg", "AVIF", "convert"],
    );
    assert_fails(read_image("absent.png".as_ref()), &["absent.png"]);
}

#[test]
fn absurd_dimensions_are_refused() {
    let words = ["photo.jpg", "60000×60000", "150 million"];
    assert_fails(read(b"P6 60000 60000 255 "), &words);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn truncation_never_changes_pixels_silently(kept in 0.0..1.0) {
        for format in FORMATS {
            let bytes = encode(noise(16, 15, 0), format);
            match read(&bytes[..(bytes.len() as f64 * kept) as usize]) {
                Ok(image) => prop_assert!(image == read(&bytes).unwrap(), "{format:?}"),
                failure => assert_fails(failure, &["photo.jpg"]),
            }
        }
    }

    #[test]
    fn a_damaged_byte_never_panics(place: prop::sample::Index, byte: u8) {
        for format in FORMATS {
            let mut bytes = encode(noise(8, 8, 0), format);
            *place.get_mut(&mut bytes) = byte;
            if let failure @ Err(_) = read(&bytes) {
                assert_fails(failure, &["photo.jpg"]);
            }
        }
    }
}

//! Sets of pictures with masks.

use std::io::Cursor;
use std::path::Path;

use burn_dataset::Dataset;
use image::codecs::bmp::BmpEncoder;
use image::{ExtendedColorType, GrayImage, ImageBuffer, ImageFormat, Luma};
use tempfile::tempdir;

use super::volumes::{all, write};
use super::{assert_fails, encode, noise};
use crate::{Case, SegmentationData, SegmentationOptions, is_segmentation};

/// Of a mask of 3×2.
const INDICES: [u8; 6] = [0, 1, 3, 3, 0, 1];
const COLOURS: [[u8; 3]; 4] = [[9, 9, 9], [200, 0, 0], [0, 0, 0], [0, 50, 0]];

fn grey(levels: [u8; 6]) -> GrayImage {
    GrayImage::from_raw(3, 2, levels.to_vec()).unwrap()
}

fn deep(levels: [u16; 6]) -> Vec<u8> {
    encode(
        ImageBuffer::<Luma<u16>, _>::from_raw(3, 2, levels.to_vec()).unwrap(),
        ImageFormat::Png,
    )
}

fn palette_png(depth: png::BitDepth, packed: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, 3, 2);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_depth(depth);
    encoder.set_palette(COLOURS.as_flattened());
    encoder
        .write_header()
        .unwrap()
        .write_image_data(packed)
        .unwrap();
    bytes
}

fn pair(root: &Path, image: &str, mask: &str, bytes: &[u8]) {
    write(&root.join(image), encode(noise(3, 2, 0), ImageFormat::Png));
    write(&root.join(mask), bytes);
}

#[test]
fn a_mask_gives_its_indices_or_levels_and_is_written_with_them() {
    let (mut gif, mut bmp) = (Vec::new(), Vec::new());
    let frame = gif::Frame::from_indexed_pixels(3, 2, INDICES, None);
    gif::Encoder::new(&mut gif, 3, 2, COLOURS.as_flattened())
        .unwrap()
        .write_frame(&frame)
        .unwrap();
    BmpEncoder::new(&mut bmp)
        .encode_with_palette(&INDICES, 3, 2, ExtendedColorType::L8, Some(&COLOURS))
        .unwrap();
    let rgb = image::DynamicImage::from(grey(INDICES)).into_rgb8();
    let mut tiff = Cursor::new(Vec::new());
    let mut encoder = tiff::encoder::TiffEncoder::new(&mut tiff).unwrap();
    encoder
        .write_image::<tiff::encoder::colortype::GrayI32>(3, 2, &[0, 1, 999, 999, 0, 1])
        .unwrap();
    // The same BMP with four bits to a pixel, bottom row first.
    let mut packed = bmp.clone();
    packed[28] = 4;
    packed.splice(bmp.len() - 8.., [0x30, 0x10, 0, 0, 0x01, 0x30, 0, 0]);
    let masks = [
        (tiff.into_inner(), 999),
        (packed, 3),
        (palette_png(png::BitDepth::Eight, &INDICES), 3),
        (
            palette_png(png::BitDepth::Two, &[0b0001_1100, 0b1100_0100]),
            3,
        ),
        (gif, 3),
        (bmp, 3),
        (encode(grey([0, 1, 254, 254, 0, 1]), ImageFormat::Tiff), 254),
        (encode(rgb, ImageFormat::Png), 3),
        (deep([0, 1, 999, 999, 0, 1]), 999),
    ];
    for (bytes, highest) in masks {
        let root = tempdir().unwrap();
        pair(root.path(), "images/a.b.jpg", "masks/a.b.png", &bytes);
        let data = all(root.path());
        assert_eq!(
            (data.axes, data.channels, &data.labels[..]),
            (2, 3, &[0, 1, highest][..])
        );
        let case = data.val.get(0).unwrap();
        assert_eq!(
            (case.shape(), case.classes().unwrap()),
            (&[2, 3][..], &[0, 1, 2, 2, 0, 1][..])
        );

        let file = case
            .write_mask(&[2, 1, 0, 0, 0, 2], &data.labels, &root.path().join("out"))
            .unwrap();
        assert!(file.ends_with("out/a.b.png"));
        let expected = match highest {
            999 => image::load_from_memory(&deep([999, 1, 0, 0, 0, 999])).unwrap(),
            _ => grey([highest as u8, 1, 0, 0, 0, highest as u8]).into(),
        };
        assert_eq!(image::open(file).unwrap(), expected);
    }
}

#[test]
fn a_dark_picture_of_sixteen_bits_keeps_its_contrast() {
    let root = tempdir().unwrap();
    let file = root.path().join("cells.png");
    write(&file, deep([3, 3, 3, 9, 9, 9]));
    let expected = [-1.0, -1.0, -1.0, 1.0, 1.0, 1.0].repeat(3);
    assert_eq!(Case::read(&file).unwrap().values(), expected);
}

#[test]
fn masks_without_exact_labels_or_of_another_shape_are_named() {
    let faults = [
        (encode(grey(INDICES), ImageFormat::Jpeg), "JPEG"),
        (
            encode(GrayImage::new(2, 3), ImageFormat::Png),
            "2×3, but its image's is 3×2",
        ),
        (Vec::new(), "empty"),
    ];
    for (bytes, words) in faults {
        let root = tempdir().unwrap();
        pair(root.path(), "images/a.png", "masks/a.png", &bytes);
        assert_fails(
            SegmentationData::open_all(root.path(), &SegmentationOptions::default()),
            &["masks/a.png", words],
        );
    }
}

#[test]
fn folders_go_by_their_usual_names() {
    let mask = encode(grey(INDICES), ImageFormat::Png);
    let layouts = [
        [
            "Train/Images",
            "Train/Masks",
            "VALID/images",
            "VALID/labels",
        ],
        [
            "images/training",
            "annotations/training",
            "images/validation",
            "annotations/validation",
        ],
        ["train_images", "train_masks", "test_images", "test_masks"],
        ["imagesTr", "labelsTr", "imagesTs", "labelsTs"],
    ];
    for [images, masks, val_images, val_masks] in layouts {
        let root = tempdir().unwrap();
        pair(
            root.path(),
            &format!("{images}/é 1.PNG"),
            &format!("{masks}/é 1.png"),
            &mask,
        );
        pair(
            root.path(),
            &format!("{images}/in/b.png"),
            &format!("{masks}/in/b_mask.png"),
            &mask,
        );
        pair(
            root.path(),
            &format!("{val_images}/v.png"),
            &format!("{val_masks}/v.png"),
            &mask,
        );
        let distinct_image = encode(grey([9, 8, 7, 6, 5, 4]), ImageFormat::Png);
        write(&root.path().join(val_images).join("v.png"), distinct_image);
        assert!(is_segmentation(root.path()));
        let data = SegmentationData::open(root.path(), &SegmentationOptions::default()).unwrap();
        assert_eq!(
            (data.train.len(), data.val.len(), all(root.path()).val.len()),
            (2, 1, 3)
        );
        assert!(data.val.get(0).unwrap().file().ends_with("v.png"));
    }
}

#[test]
fn unclear_layouts_are_errors() {
    let mask = encode(grey(INDICES), ImageFormat::Png);
    let extras = [
        ("images/loose.png", "none of the split directories"),
        ("images/train/a.jpg", "same name"),
        ("labels/train/a.png", "keep one"),
        ("images/val/a.png", "no directory of masks"),
    ];
    for (extra, words) in extras {
        let root = tempdir().unwrap();
        pair(
            root.path(),
            "images/train/a.png",
            "masks/train/a.png",
            &mask,
        );
        write(&root.path().join(extra), &mask);
        assert_fails(
            SegmentationData::open_all(root.path(), &SegmentationOptions::default()),
            &[words],
        );
    }
    let classes = tempdir().unwrap();
    pair(
        classes.path(),
        "train/mask/a.png",
        "train/bare/a.png",
        &mask,
    );
    assert!(!is_segmentation(classes.path()));
}

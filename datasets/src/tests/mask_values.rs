//! What the values of masks mean: ignore labels, colors, palettes and thresholds.

use burn_dataset::Dataset;
use image::imageops::{FilterType, resize};
use image::{GrayImage, ImageFormat, Luma, Rgb, RgbImage, Rgba, RgbaImage};
use tempfile::{TempDir, tempdir};

use super::volumes::{all, write};
use super::{assert_fails, encode, noise};
use crate::{
    CaseFormat, Dice, Error, IGNORED_CLASS, IgnoreLabel, SegmentationData, SegmentationOptions,
};

const SIDE: u32 = 24;

fn create_data_set(masks: impl IntoIterator<Item = Vec<u8>>) -> TempDir {
    let root = tempdir().unwrap();
    for (mask, index) in masks.into_iter().zip(0..) {
        let image = encode(noise(SIDE, SIDE, index), ImageFormat::Png);
        write(&root.path().join(format!("images/{index}.png")), image);
        write(&root.path().join(format!("masks/{index}.png")), mask);
    }
    root
}

/// Returns the element of `values` for column `x`, in stripes of equal width.
fn select_stripe<T: Copy>(values: &[T], x: u32) -> T {
    values[x as usize * values.len() / SIDE as usize]
}

fn encode_levels(levels: &[u8]) -> Vec<u8> {
    let image = GrayImage::from_fn(SIDE, SIDE, |x, _| Luma([select_stripe(levels, x)]));
    encode(image, ImageFormat::Png)
}

fn create_stripes(colors: &[[u8; 3]]) -> RgbImage {
    RgbImage::from_fn(SIDE, SIDE, |x, _| Rgb(select_stripe(colors, x)))
}

fn encode_indices(indices: &[u8], palette: &[[u8; 3]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, SIDE, SIDE);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(palette.as_flattened());
    let pixels: Vec<_> = (0..SIDE * SIDE)
        .map(|offset| select_stripe(indices, offset % SIDE))
        .collect();
    encoder
        .write_header()
        .unwrap()
        .write_image_data(&pixels)
        .unwrap();
    bytes
}

fn open_with(
    root: &TempDir,
    configure: impl FnOnce(&mut SegmentationOptions),
) -> Result<SegmentationData, Error> {
    let mut options = SegmentationOptions::default();
    configure(&mut options);
    SegmentationData::open_all(root.path(), &options)
}

/// Returns the class of each stripe of the case at `index`.
fn list_stripes(data: &SegmentationData, index: usize) -> Vec<u8> {
    let mut row = data.val.get(index).unwrap().classes().unwrap()[..SIDE as usize].to_vec();
    row.dedup();
    row
}

#[test]
fn label_255_is_ignored_only_after_consecutive_labels() {
    let cases: [(&[u8], &[u8]); 5] = [
        (&[0, 255, 1], &[0, IGNORED_CLASS, 1]),
        (&[0, 1, 2, 255], &[0, 1, 2, IGNORED_CLASS]),
        (&[0, 255], &[0, 1]),
        (&[0, 128, 255], &[0, 1, 2]),
        (&[1, 2, 255], &[0, 1, 2]),
    ];
    for (levels, expected) in cases {
        let root = create_data_set([encode_levels(levels)]);
        assert_eq!(list_stripes(&all(root.path()), 0), expected, "{levels:?}");
    }
    let root = create_data_set([encode_indices(&[0, 255, 1], &[[9, 0, 0]; 256])]);
    assert_eq!(all(root.path()).labels, [0, 1]);
}

#[test]
fn options_and_stored_formats_override_the_255_rule() {
    let root = create_data_set([encode_levels(&[0, 255, 1])]);
    let get_labels = |ignore_label, format| {
        let data = open_with(&root, |it| {
            (it.ignore_label, it.format) = (ignore_label, format)
        });
        data.unwrap().labels
    };
    assert_eq!(get_labels(IgnoreLabel::None, None), [0, 1, 255]);
    assert_eq!(get_labels(IgnoreLabel::Value(1), None), [0, 255]);
    for format in [CaseFormat::format_1(), CaseFormat::default()] {
        assert_eq!(get_labels(IgnoreLabel::Auto, Some(format)), [0, 1, 255]);
    }
    assert_eq!(
        get_labels(IgnoreLabel::Auto, Some(all(root.path()).format)),
        [0, 1]
    );
}

#[test]
fn the_ignore_label_of_dataset_json_is_no_class() {
    let root = create_data_set([encode_levels(&[2, 0, 1])]);
    let description = r#"{"labels": {"background": 0, "disk": 1, "ignore": 2}}"#;
    write(&root.path().join("dataset.json"), description);
    let data = all(root.path());
    assert_eq!(data.names, ["background", "disk"]);
    assert_eq!(list_stripes(&data, 0), [IGNORED_CLASS, 0, 1]);
    let data = open_with(&root, |it| it.ignore_label = IgnoreLabel::None).unwrap();
    assert_eq!(data.names, ["background", "disk", "ignore"]);
}

#[test]
fn dice_skips_ignored_voxels() {
    let mut dice = Dice::new(2);
    dice.add(&[1, 1, 0, 1, 0], &[1, 0, 0, IGNORED_CLASS, IGNORED_CLASS]);
    assert_eq!(dice.per_class(), [Some(2.0 / 3.0); 2]);
    let mut dice = Dice::new(256);
    dice.add(&[255], &[255]);
    assert_eq!(dice.mean(), Some(1.0));
}

#[test]
fn binary_masks_that_mix_1_and_255_need_a_flag() {
    let root = create_data_set([encode_levels(&[0, 1]), encode_levels(&[255, 0])]);
    assert_fails(
        open_with(&root, |_| ()),
        &["masks/1.png", "--mask-threshold 1", "--ignore-label"],
    );
    assert_fails(
        open_with(&root, |it| it.mask_threshold = Some(128.0)),
        &["masks/0.png", "erase"],
    );
    let data = open_with(&root, |it| it.mask_threshold = Some(1.0)).unwrap();
    assert_eq!(
        [0, 1].map(|index| list_stripes(&data, index)),
        [[0, 1], [1, 0]]
    );
}

#[test]
fn each_color_is_a_class_and_is_written_back() {
    let [black, red, blue, white] = [[0, 0, 0], [255, 0, 0], [0, 0, 255], [255; 3]];
    let encode_colors = |colors: &[[u8; 3]]| encode(create_stripes(colors), ImageFormat::Png);
    let root = create_data_set([
        encode_colors(&[red, black, blue]),
        encode_indices(&[0, 1], &[red, black]),
        encode_levels(&[0]),
    ]);
    let data = all(root.path());
    assert_eq!(data.names, ["#000000", "#0000ff", "#ff0000"]);
    assert_eq!(
        [0, 1, 2].map(|index| list_stripes(&data, index)),
        [&[2, 0, 1][..], &[2, 0], &[0]]
    );
    let case = data.val.get(0).unwrap();
    let file = case.write_mask(
        case.classes().unwrap(),
        &data.labels,
        &root.path().join("out"),
    );
    let actual = image::open(file.unwrap()).unwrap().into_rgb8();
    assert_eq!(actual, create_stripes(&[red, black, blue]));

    let ignoring = open_with(&root, |it| it.ignore_label = "#0000ff".parse().unwrap());
    assert_eq!(list_stripes(&ignoring.unwrap(), 0), [1, 0, IGNORED_CLASS]);
    write(&root.path().join("masks/2.png"), encode_levels(&[0, 1]));
    assert_fails(open_with(&root, |_| ()), &["masks/2.png", "#010101"]);

    let on_white = create_data_set([encode_colors(&[white, red, white])]);
    assert_eq!(all(on_white.path()).names, ["#ffffff", "#ff0000"]);
    assert_fails(
        open_with(&on_white, |it| it.format = Some(data.format)),
        &["#ffffff"],
    );
    assert_fails(
        open_with(&on_white, |it| it.format = Some(CaseFormat::format_1())),
        &["in color"],
    );
}

#[test]
fn palettes_must_agree_across_files() {
    let [black, red, blue] = [[0, 0, 0], [255, 0, 0], [0, 0, 255]];
    let root = create_data_set([
        encode_indices(&[0, 1], &[black, red]),
        encode_indices(&[0, 2], &[black, black, blue]),
    ]);
    assert_eq!(all(root.path()).labels, [0, 1, 2]);
    write(
        &root.path().join("masks/1.png"),
        encode_indices(&[0, 1], &[black, blue]),
    );
    assert_fails(
        open_with(&root, |_| ()),
        &["masks/1.png", "index 1", "#0000ff", "#ff0000"],
    );
}

#[test]
fn interpolated_and_jpeg_masks_need_a_threshold() {
    let create_disk = |side: u32| {
        let is_inside = |x: u32, y: u32| {
            (x as f32 / side as f32 - 0.5).hypot(y as f32 / side as f32 - 0.5) < 0.3
        };
        GrayImage::from_fn(side, side, |x, y| Luma([255 * u8::from(is_inside(x, y))]))
    };
    let resize_disk = |side, filter| resize(&create_disk(side), SIDE, SIDE, filter);
    let masks = [
        (
            encode(resize_disk(17, FilterType::CatmullRom), ImageFormat::Png),
            "interpolated",
        ),
        (
            encode(resize_disk(48, FilterType::Triangle), ImageFormat::Png),
            "interpolated",
        ),
        (encode(create_disk(SIDE), ImageFormat::Jpeg), "JPEG"),
    ];
    for (mask, cause) in masks {
        let levels = image::load_from_memory(&mask).unwrap().into_luma8();
        let expected: Vec<_> = levels.iter().map(|&level| u8::from(level >= 128)).collect();
        let root = create_data_set([mask]);
        assert_fails(
            open_with(&root, |_| ()),
            &["masks/0.png", cause, "--mask-threshold"],
        );
        let data = open_with(&root, |it| it.mask_threshold = Some(128.0)).unwrap();
        assert_eq!(data.labels, [0, 255]);
        assert_eq!(data.val.get(0).unwrap().classes().unwrap(), expected);
        assert_fails(
            open_with(&root, |it| it.mask_threshold = Some(f64::NAN)),
            &["--mask-threshold", "NaN"],
        );
    }
}

#[test]
fn thin_or_many_classes_are_not_taken_for_interpolation() {
    let mut lanes = [0; SIDE as usize];
    (lanes[4], lanes[9], lanes[14], lanes[19]) = (1, 2, 3, 4);
    let regions = [0, 30, 60, 90, 120, 150, 180, 210];
    for (levels, label_count) in [(&lanes[..], 5), (&regions, 8)] {
        let root = create_data_set([encode_levels(levels)]);
        assert_eq!(all(root.path()).labels.len(), label_count);
    }
}

#[test]
fn evaluation_masks_of_0_and_255_need_a_flag() {
    let root = create_data_set([encode_levels(&[0, 255])]);
    for ignore_label in [None, Some(255)] {
        let evaluate = |mask_threshold| {
            open_with(&root, |it| {
                it.format = Some(CaseFormat {
                    ignore_label,
                    ..CaseFormat::default()
                });
                (it.labels, it.mask_threshold) = (Some(vec![0, 1]), mask_threshold);
            })
        };
        assert_fails(
            evaluate(None),
            &["--mask-threshold 1", "--ignore-label 255"],
        );
        for threshold in [1.0, 128.0] {
            assert_eq!(list_stripes(&evaluate(Some(threshold)).unwrap(), 0), [0, 1]);
        }
    }
}

#[test]
fn validation_masks_of_0_and_255_need_a_flag() {
    let training = create_data_set([encode_levels(&[0, 1, 2])]);
    let validation = create_data_set([encode_levels(&[0, 255])]);
    let options = SegmentationOptions {
        val_data: Some(validation.path().to_owned()),
        ..SegmentationOptions::default()
    };
    assert_fails(
        SegmentationData::open(training.path(), &options),
        &["only 0 and 255", "--mask-threshold 1"],
    );
}

#[test]
fn transparent_pixels_are_background() {
    let [clear, hidden_white] = [[0; 4], [255, 255, 255, 0]];
    let [black, red] = [[0, 0, 0, 255], [255, 0, 0, 255]];
    for file_format in [ImageFormat::Png, ImageFormat::Tiff] {
        let create_masks = |colors: &[[u8; 4]]| {
            let image = RgbaImage::from_fn(SIDE, SIDE, |x, _| Rgba(select_stripe(colors, x)));
            create_data_set([encode(image, file_format)])
        };
        for foreground in [red, black] {
            let root = create_masks(&[clear, hidden_white, foreground]);
            assert_eq!(list_stripes(&all(root.path()), 0), [0, 1]);
        }
        let root = create_masks(&[hidden_white, black, red]);
        assert_fails(
            open_with(&root, |_| ()),
            &["transparent", "--mask-threshold 1"],
        );
        let data = open_with(&root, |it| it.mask_threshold = Some(1.0));
        assert_eq!(list_stripes(&data.unwrap(), 0), [0, 1]);

        let root = create_masks(&[hidden_white, black]);
        let data = open_with(&root, |it| it.format = Some(CaseFormat::format_1()));
        assert_eq!(list_stripes(&data.unwrap(), 0), [1, 0]);
    }
}

#[test]
fn binary_masks_with_compression_noise_need_a_threshold() {
    let mut levels = [0; SIDE as usize];
    levels[12..].fill(255);
    (levels[10], levels[13]) = (1, 254);
    let root = create_data_set([encode_levels(&levels)]);
    assert_fails(
        open_with(&root, |_| ()),
        &["compressed", "--mask-threshold 128"],
    );
}

#[test]
fn permuted_palettes_are_errors() {
    let [black, red, blue] = [[0, 0, 0], [255, 0, 0], [0, 0, 255]];
    let root = create_data_set([
        encode_indices(&[0, 1], &[black, red, blue]),
        encode_indices(&[0, 2], &[black, blue, red]),
    ]);
    assert_fails(
        open_with(&root, |_| ()),
        &["#ff0000", "index 1", "--mask-threshold"],
    );
}

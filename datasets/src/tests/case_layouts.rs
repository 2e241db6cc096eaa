//! Where the images and masks of segmentation data may be.

use std::path::Path;

use burn_dataset::Dataset;
use image::{GrayImage, ImageFormat, Luma};
use tempfile::{TempDir, tempdir};

use super::volumes::write;
use super::{assert_fails, encode, noise};
use crate::{
    CaseFormat, Error, SegmentationData, SegmentationOptions, is_segmentation, scans_among,
};

/// Writes, for each line of `IMAGE MASK` or `IMAGE`, five cases with their number in place of `#`.
fn create_layout(lines: &[&str]) -> TempDir {
    let root = tempdir().unwrap();
    let mask = encode(
        GrayImage::from_fn(3, 2, |x, _| Luma([x as u8])),
        ImageFormat::Png,
    );
    for (line, line_index) in lines.iter().zip(0..) {
        for case in 0..5 {
            let image = encode(noise(3, 2, 5 * line_index + case), ImageFormat::Png);
            for (name, bytes) in line.split(' ').zip([&image, &mask]) {
                write(
                    &root.path().join(name.replace('#', &case.to_string())),
                    bytes,
                );
            }
        }
    }
    root
}

/// Asserts that the images of the first of `lines` are for training and those of the second for
/// validation, or that a fifth is held out if there is only one line.
#[track_caller]
fn assert_split(data: Result<SegmentationData, Error>, lines: &[&str]) {
    let data = data.unwrap_or_else(|error| panic!("{lines:?}: {error}"));
    let expected = if lines.len() == 1 { (4, 1) } else { (5, 5) };
    assert_eq!((data.train.len(), data.val.len()), expected, "{lines:?}");
    assert_eq!(data.labels, [0, 1, 2]);
    for (cases, line) in [data.train, data.val].iter().zip(lines) {
        let image = line.split(' ').next().unwrap();
        let is_expected =
            |file: &Path| (0..5).any(|case| file.ends_with(image.replace('#', &case.to_string())));
        assert!(is_expected(cases.get(0).unwrap().file()), "{lines:?}");
    }
}

fn open_default(root: &TempDir) -> Result<SegmentationData, Error> {
    SegmentationData::open(root.path(), &SegmentationOptions::default())
}

#[test]
fn common_layouts_are_recognized_with_their_splits() {
    let layouts: [&[&str]; 18] = [
        &[
            "train/images/#.png train/masks/#.png",
            "val/#.png val/#_mask.png",
        ],
        &[
            "train/#.png train/#_mask.png",
            "val/images/#.png val/masks/#.png",
        ],
        &["c#/images/c#.png c#/masks/c#.png"],
        &[
            "train/c#/images/a.png train/c#/masks/b.png",
            "val/c#/images/a.png val/c#/masks/b.png",
        ],
        &[
            "train/#.png trainannot/#.png",
            "val/#.png valannot/#.png",
            "test/#.png testannot/#.png",
        ],
        &[
            "train/#.png train_labels/#_L.png",
            "test/#.png test_labels/#_L.png",
        ],
        &[
            "A_Training_Data/#.jpg A_Training_GroundTruth/#_Segmentation.png",
            "A_Test_Data/#.jpg A_Test_GroundTruth/#_Segmentation.png",
        ],
        &[
            "Training_Set/images/#.png Training_Set/masks/#.png",
            "dev/images/#.png dev/masks/#.png",
            "test/images/#.png",
        ],
        &[
            "images/train2017/#.png masks/train2017/#.png",
            "images/val2017/#.png masks/val2017/#.png",
        ],
        &[
            "seg_train/img/#.png seg_train/gt/#.png",
            "seg_test/img/#.png seg_test/gt/#.png",
        ],
        &[
            "Training_Set/S#/S#.png Training_Set/S#/S#_seg.png",
            "Validation_Set/S#/S#.png Validation_Set/S#/S#_seg.png",
        ],
        &[
            "train/#_sat.jpg train/#_mask.png",
            "valid/#_sat.jpg valid/#_mask.png",
            "test/#_sat.jpg",
        ],
        &["case_#/imaging.png case_#/segmentation.png"],
        &["case_#/scan.png case_#/Mask.png"],
        &["volume-#.png segmentation-#.png"],
        &["#.jpg #.png"],
        &["images/img#.png masks/mask#.png"],
        &["images/train_#/a.png masks/train_#/a.png"],
    ];
    for lines in layouts {
        let root = create_layout(lines);
        assert!(is_segmentation(root.path()), "{lines:?}");
        assert_split(open_default(&root), lines);
    }
}

#[test]
fn test_images_without_masks_are_not_used() {
    let layouts = [
        ["train/#.png train_masks/#_mask.png", "test/#.png"],
        ["train/#.png train/#_mask.png", "test/#.png"],
        ["imagesTr/#.png labelsTr/#.png", "imagesTs/#.png"],
    ];
    for lines in layouts {
        let root = create_layout(&lines);
        write(&root.path().join("labelsTs/readme.txt"), "withheld");
        assert_split(open_default(&root), &lines[..1]);
    }
}

#[test]
fn class_directories_are_not_segmentation_data() {
    let layouts: [&[&str]; 4] = [
        &["with_mask/#_with_mask.png", "without_mask/#.png"],
        &[
            "train/mask/mask_#.png",
            "train/bare/#.png",
            "val/mask/#.png",
        ],
        &["cat/#.jpg", "cat/other#.png", "dog/#.jpg"],
        &["eyes/#.png", "eyes/#_L.png"],
    ];
    for lines in layouts {
        assert!(!is_segmentation(create_layout(lines).path()), "{lines:?}");
    }
}

#[test]
fn unmatched_files_beside_cases_are_errors() {
    let extras = [
        ("train/9.png", "no mask"),
        ("train/9_mask.png", "no image"),
        ("val/9.png", "no mask"),
        (
            "more/#.png more/#_mask.png",
            "none of the split directories",
        ),
    ];
    for (extra, cause) in extras {
        let root = create_layout(&["train/#.png train/#_mask.png", extra]);
        assert_fails(open_default(&root), &[cause]);
    }
}

#[test]
fn options_name_the_masks_and_the_validation_data() {
    let layouts: [(&[&str], &str, Option<&str>); 8] = [
        (&["data/#.png truth/#.png"], "truth", None),
        (&["data/#.png data/truth/#.png"], "data/truth", None),
        (&["data/photos/#.png data/truth/#.png"], "data/truth", None),
        (
            &[
                "data/train/#.png truth/#.png",
                "data/val/v#.png truth/v#.png",
            ],
            "truth",
            None,
        ),
        (
            &[
                "data/train/#.png truth/train/#.png",
                "data/val/#.png truth/val/#.png",
            ],
            "truth",
            None,
        ),
        (
            &["data/#.png truth/#.png", "other/v#.png truth/v#.png"],
            "truth",
            Some("other"),
        ),
        (
            &[
                "data/images/#.png data/masks/#.png",
                "other/#.png other/#_gt.png",
            ],
            "",
            Some("other"),
        ),
        (
            &[
                "data/#.png data/#_gt.png",
                "data/other/#.png data/other/#_gt.png",
            ],
            "",
            Some("data/other"),
        ),
    ];
    for (lines, masks, val_data) in layouts {
        let root = create_layout(lines);
        let options = SegmentationOptions {
            masks: (!masks.is_empty()).then(|| root.path().join(masks)),
            val_data: val_data.map(|path| root.path().join(path)),
            ..SegmentationOptions::default()
        };
        assert_split(
            SegmentationData::open(&root.path().join("data"), &options),
            lines,
        );
    }
}

#[test]
fn a_format_1_run_keeps_exact_split_names() {
    let lines = [
        "train/images/#.png train/masks/#.png",
        "dev/images/#.png dev/masks/#.png",
    ];
    let root = create_layout(&lines);
    let options = SegmentationOptions {
        format: Some(CaseFormat::format_1()),
        ..SegmentationOptions::default()
    };
    assert_split(SegmentationData::open(root.path(), &options), &lines[..1]);
}

#[test]
fn masks_beside_their_images_are_not_inputs_for_prediction() {
    let root = create_layout(&["#.png #_mask.png"]);
    let expected: Vec<_> = (0..5)
        .map(|case| root.path().join(format!("{case}.png")))
        .collect();
    assert_eq!(scans_among(&[root.path().to_owned()]).0, expected);
}

#[test]
fn labeled_cases_outside_the_splits_are_errors() {
    let layouts = [
        [
            "images/train/#.png masks/train/#.png",
            "images/more/#.png masks/more/#.png",
        ],
        [
            "train/images/#.png train/masks/#.png",
            "more/images/#.png more/masks/#.png",
        ],
    ];
    for lines in layouts {
        assert_fails(
            open_default(&create_layout(&lines)),
            &["more", "none of the split directories"],
        );
    }
}

#[test]
fn another_data_set_beside_decathlon_directories_is_not_read() {
    let lines = [
        "imagesTr/#.png labelsTr/#.png",
        "dense/images/#.png dense/masks/#.png",
    ];
    assert_split(open_default(&create_layout(&lines)), &lines[..1]);
}

#[test]
fn pascal_voc_uses_its_split_lists() {
    let lines = [
        "JPEGImages/t#.jpg SegmentationClass/t#.png",
        "JPEGImages/v#.jpg SegmentationClass/v#.png",
        "JPEGImages/detection#.jpg",
    ];
    let root = create_layout(&lines);
    let lists = root.path().join("ImageSets/Segmentation");
    write(&root.path().join("Annotations/t0.xml"), "<annotation/>");
    write(&lists.join("train.txt"), "t0\nt1\nt2\nt3\nt4\n");
    write(&lists.join("val.txt"), "v0\r\nv1\r\nv2\r\nv3\r\nv4\r\n");
    assert_split(open_default(&root), &lines[..2]);
    write(&lists.join("train.txt"), "t0\n");
    assert_fails(open_default(&root), &["t1.png", "none of the split lists"]);
    write(&lists.join("train.txt"), "detection0\n");
    assert_fails(open_default(&root), &["train.txt", "detection0"]);
}

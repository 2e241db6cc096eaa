//! Sets of NIfTI volumes, and what can be wrong with them.

use std::fs;
use std::io::Write;
use std::path::Path;

use burn_dataset::Dataset;
use flate2::write::GzEncoder;
use nifti::{NiftiObject, RandomAccessNiftiVolume, ReaderOptions};
use proptest::prelude::*;
use tempfile::{TempDir, tempdir};

use super::{assert_fails, seeded};
use crate::{
    Case, Cases, SegmentationData, SegmentationOptions, check_segmentation, is_segmentation,
};

/// A NIfTI file, laid out here from the standard.
#[derive(Clone)]
pub(super) struct Volume {
    pub dims: Vec<usize>,
    pub values: Vec<f32>,
    pub sform: Option<[[f32; 4]; 3]>,
    /// `qfac` and the quaternion's `b`, `c` and `d`.
    qform: Option<[f32; 4]>,
    /// Stores `i16` with this slope and intercept, in place of `f32`.
    scale: Option<[f32; 2]>,
    big_endian: bool,
    second_version: bool,
}

impl Volume {
    /// In RAS, with a `value` for each `[x, y, z]`.
    pub(super) fn new(
        [width, height, depth]: [usize; 3],
        value: impl Fn([usize; 3]) -> f32,
    ) -> Self {
        let place = |i| [i % width, i / width % height, i / width / height];
        Self {
            dims: vec![width, height, depth],
            values: (0..width * height * depth)
                .map(|i| value(place(i)))
                .collect(),
            sform: Some([
                [1.0, 0.0, 0.0, 0.0],
                [0.0, 1.0, 0.0, 0.0],
                [0.0, 0.0, 1.0, 0.0],
            ]),
            qform: None,
            scale: None,
            big_endian: false,
            second_version: false,
        }
    }

    /// The same thing in space, with axis `i` of the file along axis `order[i]` of RAS.
    pub(super) fn stored_as(&self, order: &[usize], reversed: [bool; 3]) -> Self {
        let dims = [0, 1, 2].map(|i| self.dims[order[i]]);
        let mut sform = [[0.0; 4]; 3];
        for i in 0..3 {
            sform[order[i]][i] = if reversed[i] { -1.0 } else { 1.0 };
            sform[order[i]][3] = if reversed[i] {
                dims[i] as f32 - 1.0
            } else {
                0.0
            };
        }
        let value = |[i, j, k]: [usize; 3]| {
            let [x, y, z] =
                sform.map(|[a, b, c, d]| (a * i as f32 + b * j as f32 + c * k as f32 + d) as usize);
            self.values[x + self.dims[0] * (y + self.dims[1] * z)]
        };
        Self {
            sform: Some(sform),
            ..Self::new(dims, value)
        }
    }

    fn bytes(&self) -> Vec<u8> {
        let second = self.second_version;
        let pick = |first: usize, other: usize| if second { other } else { first };
        let mut bytes = vec![0; pick(352, 544)];
        let ordered = |field: &[u8]| match self.big_endian {
            true => field.iter().rev().copied().collect(),
            false => field.to_vec(),
        };
        let integer = |value: usize, width: usize| ordered(&(value as u64).to_le_bytes()[..width]);
        let real = |&value: &f32| match second {
            true => ordered(&f64::from(value).to_le_bytes()),
            false => ordered(&value.to_le_bytes()),
        };
        let reals = |values: &[f32]| values.iter().flat_map(real).collect::<Vec<_>>();
        let mut put =
            |at: usize, field: Vec<u8>| bytes[at..at + field.len()].copy_from_slice(&field);
        put(0, integer(pick(348, 540), 4));
        put(
            pick(344, 4),
            if second {
                b"n+2\0\r\n\x1a\n".to_vec()
            } else {
                b"n+1\0".to_vec()
            },
        );
        let dim = [self.dims.len()].into_iter().chain(self.dims.clone());
        put(
            pick(40, 16),
            dim.flat_map(|dim| integer(dim, pick(2, 8))).collect(),
        );
        let (datatype, bits) = if self.scale.is_some() {
            (4, 16)
        } else {
            (16, 32)
        };
        put(
            pick(70, 12),
            [integer(datatype, 2), integer(bits, 2)].concat(),
        );
        let qform = self.qform.unwrap_or([1.0, 0.0, 0.0, 0.0]);
        put(pick(76, 104), reals(&[qform[0], 1.0, 1.0, 1.0]));
        put(
            pick(108, 168),
            if second {
                integer(544, 8)
            } else {
                real(&352.0)
            },
        );
        put(pick(112, 176), reals(&self.scale.unwrap_or([f32::NAN; 2])));
        let codes = [self.qform.is_some(), self.sform.is_some()];
        put(
            pick(252, 344),
            codes.map(|code| integer(code.into(), pick(2, 4))).concat(),
        );
        put(pick(256, 352), reals(&qform[1..]));
        put(
            pick(280, 400),
            reals(self.sform.unwrap_or_default().as_flattened()),
        );
        bytes.extend(self.values.iter().flat_map(|value| match self.scale {
            Some([slope, intercept]) => {
                ordered(&(((value - intercept) / slope) as i16).to_le_bytes())
            }
            None => ordered(&value.to_le_bytes()),
        }));
        bytes
    }

    pub(super) fn write(&self, path: &Path) {
        let mut bytes = self.bytes();
        if path.extension().is_some_and(|extension| extension == "gz") {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&bytes).unwrap();
            bytes = encoder.finish().unwrap();
        }
        write(path, bytes);
    }
}

pub(super) fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// A data set of images with their masks, named `c0`, `c1` and so on.
pub(super) fn decathlon(cases: impl IntoIterator<Item = [Volume; 2]>) -> TempDir {
    let root = tempdir().unwrap();
    for (index, [image, mask]) in cases.into_iter().enumerate() {
        image.write(&root.path().join(format!("imagesTr/c{index}.nii.gz")));
        mask.write(&root.path().join(format!("labelsTr/c{index}.nii.gz")));
    }
    root
}

pub(super) fn all(root: &Path) -> SegmentationData {
    SegmentationData::open_all(root, &SegmentationOptions::default()).unwrap()
}

fn image(salt: usize) -> Volume {
    Volume::new([4, 3, 2], |[x, y, z]| {
        ((x + 4 * y + 12 * z + salt).pow(2) % 101) as f32
    })
}

fn mask(labels: [f32; 3]) -> Volume {
    Volume::new([4, 3, 2], |[x, y, z]| labels[(x * x + y + z * x) % 3])
}

fn sound(count: usize) -> TempDir {
    decathlon((0..count).map(|salt| [image(salt), mask([0.0, 2.0, 7.0])]))
}

fn files(cases: &Cases) -> Vec<String> {
    let name = |index| {
        cases
            .get(index)
            .unwrap()
            .file()
            .file_name()
            .unwrap()
            .display()
            .to_string()
    };
    (0..cases.len()).map(name).collect()
}

#[test]
fn a_case_is_normalised_by_channel_and_its_labels_become_classes() {
    let values = vec![1.0, 1.0, 5.0, 5.0, 0.1, 0.1, 0.1, 0.1, 3e6, -1e6, 3e6, -1e6];
    let image = Volume {
        dims: vec![2, 1, 2, 3],
        values,
        ..image(0)
    };
    let root = decathlon([[
        image,
        Volume::new([2, 1, 2], |[x, _, z]| [300.0, -1.0, 4.0, 4.0][x + 2 * z]),
    ]]);
    let data = all(root.path());
    assert_eq!(
        (data.axes, data.channels, &data.median_shape[..]),
        (2, 3, &[2, 2][..])
    );
    assert_eq!(data.labels, [-1, 4, 300]);
    assert_eq!(data.names, ["-1", "4", "300"]);
    let case = data.val.get(0).unwrap();
    assert_eq!(
        case.values(),
        [-1, -1, 1, 1, 0, 0, 0, 0, 1, -1, 1, -1].map(|value| value as f32)
    );
    assert_eq!(case.classes().unwrap(), [2, 0, 1, 1]);
}

#[test]
fn a_qform_orients_a_volume_that_has_no_sform() {
    // Half a turn about the third axis, a quarter turn, and a left-handed grid.
    let forms = [
        ([1.0, 0.0, 0.0, 1.0], [0, 1, 2], [true, true, false]),
        (
            [1.0, 0.0, 0.0, 0.5f32.sqrt()],
            [1, 0, 2],
            [false, true, false],
        ),
        ([-1.0, 0.0, 0.0, 0.0], [0, 1, 2], [false, false, true]),
    ];
    let plain = sound(1);
    let expected = all(plain.path()).val.get(0).unwrap();
    for (qform, order, reversed) in forms {
        let file = plain.path().join("lone.nii");
        Volume {
            sform: None,
            qform: Some(qform),
            ..image(0).stored_as(&order, reversed)
        }
        .write(&file);
        assert_eq!(Case::read(&file).unwrap().values(), expected.values());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn storage_changes_no_case_and_a_mask_goes_back_as_it_came(
        order in Just(vec![0, 1, 2]).prop_shuffle(),
        reversed: [bool; 3],
        [scaled, big_endian, second_version]: [bool; 3],
        highest in prop::sample::select(vec![7.0, 300.0, 70_000.0]),
    ) {
        let plain = [image(0), mask([0.0, 2.0, highest])];
        let stored = plain.clone().map(|volume| Volume {
            scale: (scaled && highest < 1e3).then_some([0.5, -3.0]),
            big_endian,
            second_version,
            ..volume.stored_as(&order, reversed)
        });
        let root = decathlon([plain, stored.clone()]);
        let data = all(root.path());
        let [plain, case] = [0, 1].map(|index| data.val.get(index).unwrap());
        prop_assert_eq!(case.shape(), [2, 3, 4]);
        prop_assert_eq!(case.values(), plain.values());
        prop_assert_eq!(case.classes(), plain.classes());

        let masks = root.path().join("labelsTr");
        fs::remove_file(Case::mask_path(case.file(), &masks)).unwrap();
        let file = case.write_mask(case.classes().unwrap(), &data.labels, &masks).unwrap();
        let again = all(root.path());
        prop_assert_eq!(again.labels, data.labels);
        let again = again.val.get(1).unwrap();
        prop_assert_eq!(again.classes(), plain.classes());
        if !second_version {
            let written = ReaderOptions::new().read_file(file).unwrap();
            let (header, [_, mask]) = (written.header(), stored);
            prop_assert_eq!(Some([header.srow_x, header.srow_y, header.srow_z]), mask.sform);
            let value = |[x, y, z]: [usize; 3]| written.volume().get_f32(&[x, y, z].map(|at| at as u16)).unwrap();
            prop_assert_eq!(Volume::new(mask.dims.try_into().unwrap(), value).values, mask.values);
        }
    }

    #[test]
    fn a_damaged_header_never_panics(second_version: bool, changes in prop::collection::vec((0..544usize, any::<u8>()), 1..40)) {
        let root = tempdir().unwrap();
        let file = root.path().join("scan.nii");
        let mut bytes = Volume { second_version, ..image(0) }.bytes();
        let length = bytes.len();
        changes.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);
        write(&file, bytes);
        match Case::read(&file) {
            Ok(case) => prop_assert!(case.values().iter().all(|value| value.is_finite())),
            Err(error) => prop_assert!(error.to_string().contains("scan.nii")),
        }
    }
}

#[test]
fn a_mask_replaces_no_file() {
    let root = sound(1);
    let case = all(root.path()).val.get(0).unwrap();
    let before = fs::read(case.file()).unwrap();
    let write =
        |classes: &[u8], folder| case.write_mask(classes, &[0, 1], &root.path().join(folder));
    assert_fails(write(&[0; 24], "imagesTr"), &["c0.nii.gz", "exists"]);
    assert_eq!(fs::read(case.file()).unwrap(), before);
    assert_fails(write(&[2; 24], "out"), &["do not fit"]);
    assert_fails(write(&[0; 23], "out"), &["do not fit"]);
}

#[test]
fn each_fault_is_named_skipped_and_found_in_one_pass() {
    let good = mask([0.0, 2.0, 7.0]);
    let cut = |bytes: Vec<u8>| bytes[..bytes.len() - 5].to_vec();
    let tilted = Some([
        [0.98, -0.2, 0.0, 0.0],
        [0.2, 0.98, 0.0, 0.0],
        [0.0, 0.0, 1.0, 0.0],
    ]);
    let twice = |volume: Volume| Volume {
        dims: vec![4, 3, 2, 2],
        values: volume.values.repeat(2),
        ..volume
    };
    let faults = [
        ("imagesTr", Vec::new(), "empty"),
        ("imagesTr", cut(image(0).bytes()), "truncated"),
        (
            "imagesTr",
            cut(fs::read(sound(1).path().join("imagesTr/c0.nii.gz")).unwrap()),
            "truncated",
        ),
        ("imagesTr", vec![b'a'; 999], "not a NIfTI"),
        (
            "imagesTr",
            Volume {
                dims: vec![30_000; 3],
                ..image(0)
            }
            .bytes(),
            "1000 million",
        ),
        (
            "imagesTr",
            Volume {
                dims: vec![1 << 40; 3],
                second_version: true,
                ..image(0)
            }
            .bytes(),
            "1000 million",
        ),
        ("imagesTr", mask([f32::NAN; 3]).bytes(), "NaN"),
        ("imagesTr", twice(image(0)).bytes(), "2 channel"),
        ("labelsTr", twice(good.clone()).bytes(), "one channel"),
        (
            "labelsTr",
            mask([0.0, 1.5, 2.0]).bytes(),
            "1.5 is no whole number",
        ),
        (
            "labelsTr",
            mask([0.0, f32::NAN, 2.0]).bytes(),
            "NaN is no whole number",
        ),
        (
            "labelsTr",
            Volume::new([3, 4, 2], |_| 0.0).bytes(),
            "3×4×2, but its image's is 4×3×2",
        ),
        (
            "labelsTr",
            good.stored_as(&[0, 1, 2], [true, true, false]).bytes(),
            "LPS, but its image's is RAS",
        ),
        (
            "labelsTr",
            Volume {
                sform: tilted,
                ..good
            }
            .bytes(),
            "tilted",
        ),
    ];
    let strict = SegmentationOptions::default();
    let skipping = SegmentationOptions {
        skip_bad: true,
        ..strict.clone()
    };
    let every = sound(faults.len() + 3);
    for (index, (folder, bytes, words)) in faults.iter().enumerate() {
        let root = sound(4);
        let name = format!("{folder}/c1.nii.gz");
        write(&root.path().join(&name), bytes);
        assert_fails(
            SegmentationData::open(root.path(), &strict),
            &[&name, words],
        );
        let data = SegmentationData::open(root.path(), &skipping).unwrap();
        assert_eq!(
            (data.train.len(), data.val.len(), data.skipped.len()),
            (2, 1, 1)
        );
        assert!(data.skipped[0].file.ends_with(name));
        write(
            &every.path().join(format!("{folder}/c{index}.nii.gz")),
            bytes,
        );
    }
    image(0).write(&every.path().join("imagesTr/alone.nii"));
    image(0).write(&every.path().join("labelsTr/orphan.nii"));
    write(&every.path().join("labelsTr/c0.nii.gz"), "");

    let report = check_segmentation(every.path(), 0).unwrap();
    assert_eq!(
        (report.train, report.val, report.per_class),
        (2, 1, vec![[2, 1]; 3])
    );
    assert_eq!(report.problems.len(), faults.len() + 3);
    let named = faults
        .iter()
        .enumerate()
        .map(|(index, (folder, _, words))| (format!("{folder}/c{index}.nii.gz"), *words));
    let others = [
        ("alone.nii", "no mask"),
        ("orphan.nii", "no image"),
        ("labelsTr/c0.nii.gz", "empty"),
    ];
    for (name, words) in named.chain(others.map(|(name, words)| (name.to_owned(), words))) {
        let mut problems = report.problems.iter();
        assert!(
            problems.any(|p| p.fatal && p.file.ends_with(&name) && p.message.contains(words)),
            "{name}"
        );
    }
}

#[test]
fn the_split_follows_the_seed_and_ignores_litter() {
    let root = sound(20);
    let val = |seed| {
        let options = SegmentationOptions {
            seed,
            ..SegmentationOptions::default()
        };
        files(&SegmentationData::open(root.path(), &options).unwrap().val)
    };
    let first = val(0);
    assert_eq!(first.len(), 4);
    assert_ne!(first, val(1));
    for litter in [
        "imagesTr/._c1.nii.gz",
        "labelsTr/.DS_Store",
        "imagesTr/notes.txt",
        "imagesTs/t.nii.gz",
    ] {
        write(&root.path().join(litter), "litter");
    }
    assert_eq!(val(0), first);
    for folder in ["imagesTr", "labelsTr"] {
        fs::remove_file(root.path().join(folder).join(&first[0])).unwrap();
    }
    assert!(first[1..].iter().all(|name| val(0).contains(name)));
    assert!(is_segmentation(root.path()));
    assert_fails(
        SegmentationData::open(sound(1).path(), &SegmentationOptions::default()),
        &["no case for validation"],
    );
}

#[test]
fn labels_come_from_the_description_or_a_stored_run() {
    let root = sound(3);
    let descriptions = [
        r#"{"labels": {"0": "background", "2": "left", "5": "rare"}}"#,
        "\u{feff}{\"labels\":\r\n{\"background\": 0, \"left\": 2, \"rare\": \"5\", \"both\": [2, 5]}}",
    ];
    for description in descriptions {
        write(&root.path().join("dataset.json"), description);
        assert_eq!(all(root.path()).names, ["background", "left", "rare", "7"]);
        let problems = check_segmentation(root.path(), 0).unwrap().problems;
        assert!(matches!(&problems[..], [only] if !only.fatal && only.message.contains("label 7")));
    }
    let open = |labels: &[i64]| {
        let options = SegmentationOptions {
            labels: Some(labels.to_vec()),
            ..SegmentationOptions::default()
        };
        SegmentationData::open_all(root.path(), &options)
    };
    let case = open(&[0, 1, 2, 7]).unwrap().val.get(0).unwrap();
    assert_eq!(case.classes().unwrap()[4..7], [2, 3, 3]);
    assert_fails(open(&[0, 2]), &["labelsTr/c0.nii.gz", "label 7"]);
    write(&root.path().join("dataset.json"), "{");
    assert_fails(open(&[0, 2, 7]), &["dataset.json"]);
}

#[test]
fn a_validation_folder_adds_no_label_and_its_twins_are_reported() {
    let root = sound(2);
    image(1).write(&root.path().join("imagesVal/v_0000.nii"));
    image(2).write(&root.path().join("imagesVal/w.nii"));
    for name in ["labelsVal/v.nii.gz", "labelsVal/w.nii.gz"] {
        mask([0.0, 7.0, 7.0]).write(&root.path().join(name));
    }
    let report = check_segmentation(root.path(), 0).unwrap();
    assert_eq!(report.per_class, [[2, 1], [2, 0], [2, 1]]);
    assert!(
        matches!(&report.problems[..], [only] if !only.fatal && only.message.contains("c1.nii.gz"))
    );
    mask([0.0, 3.0, 7.0]).write(&root.path().join("labelsVal/v.nii.gz"));
    assert_fails(
        SegmentationData::open(root.path(), &SegmentationOptions::default()),
        &["labelsVal", "label 3"],
    );
}

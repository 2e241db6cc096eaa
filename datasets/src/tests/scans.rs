//! Intensity normalization, cropping and resampling of scans.

use burn_dataset::Dataset;
use proptest::prelude::*;
use rand::RngExt;
use serde_json::json;

use super::volumes::{Volume, all, decathlon, write};
use super::{assert_fails, rng, seeded};
use crate::{
    Case, CaseFormat, Dice, Intensity, PatchAugment, PatchLoader, ScanPreprocessing, Windows,
};

/// The side of a phantom's field of view, in millimeters.
const EXTENT: usize = 24;

fn with_spacing(volume: Volume, [x, y, z]: [f32; 3]) -> Volume {
    let mut volume = volume;
    volume.sform = Some([[x, 0.0, 0.0, 0.0], [0.0, y, 0.0, 0.0], [0.0, 0.0, z, 0.0]]);
    volume
}

/// Samples a body of radius 9 mm with an organ of radius 5 mm. `levels` are the values of the
/// background, the body and the organ, to which the last two add a smooth texture.
fn create_phantom(seed: u64, spacing: [f32; 3], levels: [f32; 3]) -> [Volume; 2] {
    let mut rng = rng(seed);
    let center = [(); 3].map(|()| rng.random_range(10.5..13.5f32));
    let dims = spacing.map(|step| (EXTENT as f32 / step).round() as usize);
    let sample = |index: [usize; 3]| {
        let [x, y, z] = [0, 1, 2].map(|i| (index[i] as f32 + 0.5) * spacing[i] - center[i]);
        let tissue = [9.0, 5.0]
            .iter()
            .filter(|&&radius| x.hypot(y).hypot(z) < radius)
            .count();
        let texture = if tissue > 0 {
            8.0 * (0.4 * x + 0.3 * y - 0.2 * z).sin()
        } else {
            0.0
        };
        [levels[tissue] + texture, f32::from(tissue == 2)]
    };
    [0, 1].map(|part| with_spacing(Volume::new(dims, |index| sample(index)[part]), spacing))
}

const MRI_LEVELS: [f32; 3] = [0.0, 100.0, 200.0];
const CT_LEVELS: [f32; 3] = [-1000.0, 40.0, 240.0];

/// Adds `margins` of `fill` before and after each axis. A negative margin crops.
fn pad(volume: &Volume, margins: [[isize; 2]; 3], fill: f32) -> Volume {
    let dims = &volume.dims;
    let padded = [0, 1, 2].map(|i| dims[i].strict_add_signed(margins[i][0] + margins[i][1]));
    Volume::new(padded, |index| {
        let [x, y, z] = [0, 1, 2].map(|i| index[i].wrapping_add_signed(-margins[i][0]));
        match x < dims[0] && y < dims[1] && z < dims[2] {
            true => volume.values[x + dims[0] * (y + dims[1] * z)],
            false => fill,
        }
    })
}

fn estimate(cases: impl IntoIterator<Item = [Volume; 2]>) -> ScanPreprocessing {
    all(decathlon(cases).path()).estimate_preprocessing()
}

fn read_case(image: &Volume, preprocessing: &ScanPreprocessing) -> Result<Case, crate::Error> {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("scan.nii");
    image.write(&file);
    Case::read_with(&file, &CaseFormat::default(), preprocessing)
}

/// Predicts with a model that takes normalized values over `threshold` for the organ. The threshold
/// varies within a window, so the result also depends on where the windows are.
fn predict(image: &Volume, preprocessing: &ScanPreprocessing, threshold: f32) -> Volume {
    let case = read_case(image, preprocessing).unwrap();
    let windows = Windows::new(&case, [6, 8, 10], 1.try_into().unwrap()).unwrap();
    let mut blend = windows.blend(2).unwrap();
    for values in windows.batches() {
        let mut logits: Vec<_> = (0..480)
            .map(|i| threshold + (i % 7) as f32 / 20.0)
            .collect();
        logits.extend(values);
        blend.add(&logits).unwrap();
    }
    let classes = blend.finish().unwrap().classes;
    let [depth, height, width] = case.input_shape().try_into().unwrap();
    Volume::new([width, height, depth], |[x, y, z]| {
        classes[x + width * (y + height * z)].into()
    })
}

fn compute_dice(predicted: &Volume, truth: &Volume) -> f64 {
    assert_eq!(predicted.dims, truth.dims);
    let [predicted, truth] =
        [predicted, truth].map(|mask| Vec::from_iter(mask.values.iter().map(|&value| value as u8)));
    let mut dice = Dice::new(2);
    dice.add(&predicted, &truth);
    dice.mean().unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn padding_cropping_and_reorienting_change_no_prediction(
        seed in 0..1000u64,
        is_ct: bool,
        margins in [[-1..6isize, -1..6], [-1..6, -1..6], [-1..6, -1..6]],
        fill in prop::sample::select(vec![0.0, f32::NAN, -3024.0, -32768.0]),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
        reversed: [bool; 3],
    ) {
        let (levels, threshold) = if is_ct { (CT_LEVELS, -0.8) } else { (MRI_LEVELS, 1.0) };
        let [image, mask] = create_phantom(seed, [1.0; 3], levels);
        let preprocessing = estimate([[image.clone(), mask.clone()]]);
        prop_assert_eq!(matches!(preprocessing.intensities[0], Intensity::Ct { .. }), is_ct);
        let expected = predict(&image, &preprocessing, threshold);
        prop_assert!(compute_dice(&expected, &mask) > 0.7);

        let changed = pad(&image, margins, fill).stored_as(&order, reversed);
        let actual = predict(&changed, &preprocessing, threshold);
        prop_assert!(actual.values == pad(&expected, margins, 0.0).values);
    }

    #[test]
    fn resampling_barely_changes_a_prediction(
        seed in 0..1000u64,
        spacing in prop::array::uniform3(prop::sample::select(vec![0.6f32, 0.75, 1.2, 1.5, 2.0])),
    ) {
        let original = create_phantom(seed, [1.0; 3], MRI_LEVELS);
        let original_shape = read_case(&original[0], &estimate([original.clone()])).unwrap().shape().to_vec();
        let preprocessing = estimate([original]);
        let [image, mask] = create_phantom(seed, spacing, MRI_LEVELS);
        let case = read_case(&image, &preprocessing).unwrap();
        prop_assert!(case.shape().iter().zip(original_shape).all(|(a, b)| a.abs_diff(b) <= 2));
        let dice = compute_dice(&predict(&image, &preprocessing, 0.7), &mask);
        prop_assert!(dice > 0.9, "{dice}");
    }
}

#[test]
fn ct_has_the_window_of_its_labeled_voxels() {
    // The labeled voxels are uniform on 0 to 1999, with mean 999.5 and deviation 577.35.
    let get_index = |[x, y, z]: [usize; 3]| (x + 20 * (y + 20 * z)) as f32;
    let image = Volume::new([20, 20, 10], get_index);
    let mask = Volume::new([20, 20, 10], |index| f32::from(get_index(index) < 2000.0));
    let root = decathlon([[image, mask]]);
    let estimate_with = |description: serde_json::Value| {
        write(&root.path().join("dataset.json"), description.to_string());
        all(root.path()).estimate_preprocessing().intensities[0]
    };
    assert!(matches!(
        estimate_with(json!({})),
        Intensity::PerScan { .. }
    ));
    let intensity = estimate_with(json!({ "modality": { "0": "CT" } }));
    assert_eq!(
        intensity,
        estimate_with(json!({ "channel_names": { "0": "venous_ct" } }))
    );
    let Intensity::Ct {
        min,
        max,
        mean,
        std,
    } = intensity
    else {
        panic!("{intensity:?}");
    };
    for (actual, expected) in [(min, 10.0), (max, 1989.0), (mean, 999.5), (std, 577.3)] {
        assert!((actual - expected).abs() < 1.5, "{intensity:?}");
    }
}

#[test]
fn the_channel_name_zscore_overrides_hounsfield_units() {
    let root = decathlon([create_phantom(0, [1.0; 3], CT_LEVELS)]);
    write(
        &root.path().join("dataset.json"),
        r#"{"channel_names": {"0": "zscore"}}"#,
    );
    let intensity = all(root.path()).estimate_preprocessing().intensities[0];
    assert!(matches!(intensity, Intensity::PerScan { .. }));
}

#[test]
fn no_data_outliers_gain_and_noisy_air_leave_the_foreground_standardized() {
    let [image, mask] = create_phantom(0, [1.0; 3], MRI_LEVELS);
    let mut preprocessing = estimate([[image.clone(), mask]]);
    preprocessing.crops_margin = false;
    let changes: [&dyn Fn(usize, f32) -> f32; 6] = [
        &|_, value| value,
        &|_, value| 37.0 * value,
        &|_, value| if value == 0.0 { f32::NAN } else { value },
        &|_, value| if value == 0.0 { 65535.0 } else { value },
        &|index, value| if index == 5000 { 1e9 } else { value },
        &|index, value| {
            if value == 0.0 {
                (index % 9) as f32
            } else {
                value
            }
        },
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let mut changed = image.clone();
        for (index, value) in changed.values.iter_mut().enumerate() {
            *value = change(index, *value);
        }
        let case = read_case(&changed, &preprocessing).unwrap();
        assert!(case.values().iter().all(|value| value.abs() <= 10.0));
        let pairs = case.values().iter().zip(&image.values).enumerate();
        let body = pairs.filter(|(index, (_, original))| **original > 0.0 && *index != 5000);
        let body: Vec<_> = body.map(|(_, (value, _))| *value).collect();
        let [mean, variance] = [1, 2].map(|power| {
            body.iter().map(|value| value.powi(power)).sum::<f32>() / body.len() as f32
        });
        assert!(
            mean.abs() < 0.02 && (variance - 1.0).abs() < 0.03,
            "{number}: {mean} {variance}"
        );
        assert!(case.values()[0] < -2.5, "{number}");
    }
}

#[test]
fn labels_in_the_margin_prevent_cropping() {
    let [image, mask] = create_phantom(0, [1.0; 3], MRI_LEVELS);
    let cropping = estimate([[image.clone(), mask]]);
    let border = Volume::new([EXTENT; 3], |[x, ..]| f32::from(x == 0));
    let keeping = estimate([[image, border]]);
    assert!(cropping.crops_margin && !keeping.crops_margin);
    assert!(!cropping.adapt_to(&keeping).crops_margin);
}

#[test]
fn fine_tuning_keeps_a_ct_window_only_if_it_suits_the_data() {
    let [organ, similar, bone, mri] = [
        CT_LEVELS,
        [-1000.0, 40.0, 243.0],
        [-1000.0, 40.0, 900.0],
        MRI_LEVELS,
    ]
    .map(|levels| estimate([create_phantom(0, [1.0; 3], levels)]));
    assert_ne!(organ, similar);
    assert_eq!(organ.adapt_to(&similar), organ);
    assert_eq!(organ.adapt_to(&bone), bone);
    assert_eq!(organ.adapt_to(&mri), mri);
    assert_eq!(
        ScanPreprocessing::default().adapt_to(&mri),
        ScanPreprocessing::default()
    );
}

#[test]
fn the_spacing_is_the_median_or_the_tenth_percentile_of_thick_slices() {
    let estimate_spacing = |spacings: [[f32; 3]; 3]| {
        estimate(spacings.map(|spacing| create_phantom(0, spacing, MRI_LEVELS))).spacing
    };
    let thin = [[1.0, 2.0, 2.0], [1.5, 1.0, 3.0], [3.0, 1.5, 4.0]];
    assert_eq!(estimate_spacing(thin), [3.0, 1.5, 1.5]);
    let thick = [[1.0, 1.0, 1.5], [1.0, 1.0, 4.0], [1.0, 1.0, 6.0]];
    assert_eq!(estimate_spacing(thick), [2.0, 1.0, 1.0]);
}

#[test]
fn resampling_interpolates_a_ramp_and_invents_no_class() {
    let image = Volume::new([8, 2, 2], |[x, _, z]| (x + 10 * z) as f32);
    let mask = Volume::new([8, 2, 2], |[x, y, _]| [[0.0, 2.0], [1.0, 1.0]][y][x / 4]);
    let root = decathlon([[image, mask].map(|it| with_spacing(it, [2.0, 1.0, 8.0]))]);
    let original = all(root.path()).val.get(0).unwrap();
    let preprocessing = ScanPreprocessing {
        spacing: vec![4.0, 1.0, 1.0],
        ..ScanPreprocessing::default()
    };
    let data = all(root.path()).with_preprocessing(&preprocessing).unwrap();
    assert_eq!(data.median_shape, [4, 2, 16]);
    let case = data.val.get(0).unwrap();
    let (first, step) = (
        original.values()[0],
        original.values()[1] - original.values()[0],
    );
    for (z, x) in (0..4).flat_map(|z| (3..13).map(move |x| (z, x))) {
        // The thick slices are repeated, and not blended.
        let expected = first + step * (x as f32 / 2.0 - 0.25 + 10.0 * (z / 2) as f32);
        assert!(
            (case.values()[32 * z + x] - expected).abs() < 1e-5,
            "{z} {x}"
        );
    }
    assert_eq!(case.classes().unwrap()[..16], [[0; 8], [2; 8]].concat());
    assert_eq!(case.input_classes(), original.classes());

    let loader = PatchLoader::new(
        data.val,
        [4, 2, 8],
        2.try_into().unwrap(),
        PatchAugment::None,
        0,
    );
    let batches: Vec<_> = loader.unwrap().epoch(0).map(Result::unwrap).collect();
    assert_eq!((batches.len(), batches[0].classes.len()), (1, 2 * 64));
}

#[test]
fn stored_preprocessing_is_validated() {
    let preprocessing = estimate([create_phantom(0, [1.0; 3], CT_LEVELS)]);
    let text = preprocessing.to_json().unwrap().to_string();
    let parse = |json: serde_json::Value| ScanPreprocessing::from_json(Some(&json));
    assert_eq!(
        parse(serde_json::from_str(&text).unwrap()).unwrap(),
        preprocessing
    );
    assert_fails(
        parse(json!({ "spacing": [1, 0, 1] })),
        &["positive spacing"],
    );
    let window = json!({ "scheme": "ct", "min": 5, "max": 1, "mean": 3, "std": 1 });
    assert_fails(
        parse(json!({ "intensities": [window] })),
        &["min <= mean <= max"],
    );
}

#[test]
fn the_spacing_has_the_unit_of_the_header() {
    const XYZT_UNITS_OFFSET: usize = 123;
    let [image, mask] = create_phantom(0, [1.0; 3], MRI_LEVELS);
    let preprocessing = estimate([[image.clone(), mask]]);
    let expected = read_case(&image, &preprocessing).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("scan.nii");
    let read = || Case::read_with(&file, &CaseFormat::default(), &preprocessing);
    for (code, step) in [(1, 1e-3), (3, 1e3)] {
        with_spacing(image.clone(), [step; 3]).write(&file);
        assert_fails(read(), &["scan.nii", "a factor of over 50"]);
        let mut bytes = std::fs::read(&file).unwrap();
        bytes[XYZT_UNITS_OFFSET] = code;
        write(&file, bytes);
        assert_eq!(read().unwrap().values(), expected.values());
    }
    with_spacing(image, [1e6, 1e6, 1.0]).write(&file);
    assert_fails(read(), &["scan.nii", "exceeds"]);
}

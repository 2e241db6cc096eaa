//! Sliding windows, blending and Dice.

use burn_dataset::Dataset;
use proptest::prelude::*;
use rand::RngExt;

use super::volumes::{Volume, all, decathlon};
use super::{assert_fails, rng, seeded};
use crate::{Dice, Windows};

proptest! {
    #![proptest_config(seeded())]

    /// The reference finds each window's voxels from their values, which are all different.
    #[test]
    fn blending_matches_a_weighted_mean_for_each_voxel(dims in [3..12usize, 2..12, 2..12], side in 1..9usize, batch_size in 1..5usize) {
        let index = |[x, y, z]: [usize; 3]| x + dims[0] * (y + dims[1] * z);
        let image = Volume::new(dims, |place| (index(place) as f32 + 0.3).powi(2));
        let root = decathlon([[image, Volume::new(dims, |place| (index(place) % 3) as f32)]]);
        let case = all(root.path()).val.get(0).unwrap();
        let windows = Windows::new(&case, side, batch_size.try_into().unwrap()).unwrap();
        let mut blend = windows.blend(3).unwrap();

        let (area, mut rng) = (side.pow(3), rng(0));
        let mut sums = vec![[0f64; 4]; case.values().len()];
        for values in windows.batches() {
            prop_assert_eq!(values.len(), batch_size * area);
            let logits: Vec<f32> = (0..3 * values.len()).map(|_| rng.random_range(-4.0..4.0)).collect();
            blend.add(&logits).unwrap();
            for (at, value) in values.iter().enumerate() {
                let Ok(voxel) = case.values().binary_search_by(|other| other.total_cmp(value)) else { continue };
                let (window, at) = (at / area, at % area);
                let offsets = [at % side, at / side % side, at / side / side].map(|at| at as f64 - (side - 1) as f64 / 2.0);
                let weight = (-offsets.map(|offset| offset * offset).iter().sum::<f64>() / (2.0 * (side as f64 / 8.0).powi(2))).exp();
                for class in 0..3 {
                    sums[voxel][class] += weight * f64::from(logits[(3 * window + class) * area + at]);
                }
                sums[voxel][3] += weight;
            }
        }
        let prediction = blend.finish().unwrap();
        let mut loss = 0.0;
        for (voxel, [a, b, c, weight]) in sums.iter().enumerate() {
            prop_assert!(*weight > 0.0);
            let logits = [a, b, c].map(|sum| sum / weight);
            prop_assert!(logits.iter().all(|&logit| logit < logits[usize::from(prediction.classes[voxel])] + 1e-5));
            loss += logits.map(f64::exp).iter().sum::<f64>().ln() - logits[voxel % 3];
        }
        prop_assert!((prediction.loss.unwrap() - loss / sums.len() as f64).abs() < 1e-5);
    }
}

#[test]
fn windows_overlap_by_half_and_each_batch_is_added_once() {
    let volume = Volume::new([8, 5, 3], |[x, ..]| (x % 2) as f32);
    let root = decathlon([[volume.clone(), volume]]);
    let case = all(root.path()).val.get(0).unwrap();
    let windows =
        |batch_size: usize| Windows::new(&case, 4, batch_size.try_into().unwrap()).unwrap();
    assert_eq!(windows(1).batches().len(), 3 * 2);

    let windows = windows(6);
    assert_fails(windows.blend(1), &["1 classes"]);
    assert_fails(windows.blend(2).unwrap().finish(), &["fewer batches"]);
    let mut blend = windows.blend(2).unwrap();
    assert_fails(blend.add(&[0.0; 64]), &["768 logits, not 64"]);
    blend.add(&[0.0; 768]).unwrap();
    assert_fails(blend.add(&[0.0; 768]), &["more batches"]);
}

#[test]
fn dice_is_a_mean_over_the_cases_that_have_or_predict_a_class() {
    let mut dice = Dice::new(4);
    assert_eq!(dice.mean(), None);
    dice.add(&[0, 1, 1, 1], &[0, 1, 0, 0]);
    dice.add(&[1, 1, 2, 0], &[1, 1, 0, 0]);
    dice.add(&[2, 2], &[2, 2]);
    assert_eq!(
        dice.per_class(),
        [Some((0.5 + 2.0 / 3.0) / 2.0), Some(0.75), Some(0.5), None]
    );
    assert_eq!(dice.mean(), Some(0.625));
}

//! Class weights give PyTorch's steps, in mixed batches and in parts too.

use std::ops::Range;

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor, TensorData};
use smolder_training::{Batch, Error, ImageClassification, Recompute, Step, StepConfig};

use super::{sgd, state, task};
use crate::support::{Target, assert_close, floats, on_each_device};

const WEIGHTS: [f32; 4] = [0.5, 3.0, 1.0, 0.1];
const LABELS: [u32; 6] = [1, 1, 0, 3, 2, 3];
const OTHERS: [i32; 6] = [3, 0, 1, 1, 3, 2];

/// Classifies a picture of one pixel.
#[derive(Module, Debug)]
struct Colours {
    matrix: Param<Tensor<2>>,
}

impl Colours {
    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        (images.reshape([-1, 3, 1]) * self.matrix.val().unsqueeze::<3>())
            .sum_dim(1)
            .reshape([-1, 4])
    }
}

fn step(
    target: &Target,
    weights: &[f32],
    smoothing: f32,
    parts: usize,
    recompute: Recompute,
) -> Step<Colours, ImageClassification<Colours>> {
    let values = (0..12).map(|at| (at * 5 % 7 - 3) as f32 / 8.0).collect();
    let matrix = Tensor::from_data(TensorData::new(values, [3, 4]), &Device::flex());
    let task = ImageClassification {
        class_weights: weights.to_vec(),
        label_smoothing: smoothing,
        ..task(Colours::forward, 1)
    };
    let config = StepConfig {
        precision: target.precision,
        optimizer: sgd().with_beta1(0.0).with_weight_decay(0.0),
        accumulate: parts.try_into().unwrap(),
        recompute,
        ..StepConfig::default()
    };
    let matrix = Param::from_tensor(matrix);
    Step::new(Colours { matrix }, task, config, &target.device).unwrap()
}

fn part(rows: Range<usize>, share: f32) -> Batch {
    let pixels = (3 * rows.start..3 * rows.end).map(|at| (at * 53) as u8);
    let mut batch = ImageClassification::<()>::batch(pixels.collect(), &LABELS[rows.clone()]);
    if share > 0.0 {
        let mix = [TensorData::from([share]), TensorData::from(&OTHERS[rows])];
        batch.splice(1..1, mix);
    }
    batch
}

#[test]
fn weighted_steps_are_pytorchs() {
    let cases: serde_json::Map<String, serde_json::Value> =
        serde_json::from_str(include_str!("../reference/class_weights.json")).unwrap();
    on_each_device(|target| {
        for case in cases.values() {
            let [smoothing, share] =
                ["smoothing", "share"].map(|key| case[key].as_f64().unwrap() as f32);
            for (cuts, recompute) in [
                (&[0, 6][..], Recompute::Auto),
                (&[0, 4, 6], Recompute::Auto),
                (&[0, 4, 6], Recompute::Elementwise),
            ] {
                let mut step = step(target, &WEIGHTS, smoothing, cuts.len() - 1, recompute);
                let losses = [(); 3].map(|()| {
                    let parts = cuts.windows(2).map(|cut| part(cut[0]..cut[1], share));
                    let loss = step.train_parts(parts.collect(), 0.5).unwrap();
                    loss.wait().unwrap()
                });
                let what = format!("{smoothing}, {share}, {cuts:?} on {}", target.name);
                assert_close(&losses, &floats(&case["losses"]), 1e-5, &what);
                let matrix = state(&step.model().unwrap());
                assert_close(&matrix, &floats(&case["matrix"]), 1e-5, &what);
            }
        }
    });
}

#[test]
fn evaluation_is_not_weighted() {
    on_each_device(|target| {
        let [weighted, plain] = [&WEIGHTS[..], &[]].map(|weights| {
            let batches = [Ok::<_, Error>(part(0..6, 0.0))];
            step(target, weights, 0.0, 1, Recompute::Auto)
                .evaluate(batches)
                .unwrap()
        });
        assert_eq!(weighted, plain);
    });
}

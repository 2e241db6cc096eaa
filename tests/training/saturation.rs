//! An f16 gradient that saturates at ±65504 counts as an overflow, as an infinite one does.
//!
//! The drivers under test convert to infinity, so a custom operation emulates the saturation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};
use smolder_layers::backend::{Op, Raw};
use smolder_layers::ranks::{Ranks, Transport};
use smolder_training::{Inputs, Outputs, Precision, Score, Step, StepConfig, Task};

use super::{sgd, state};
use crate::support::{Target, assert_close, on_paths_where};

const F16_MAX: f32 = 65_504.0;
const LEARNING_RATE: f64 = 0.125;
const ELEMENT_COUNT: usize = 8;

#[derive(Module, Debug)]
struct Matrix {
    weight: Param<Tensor<2>>,
}

/// The loss is `sum(weight * input_factor * batch)`. The gradient of `weight * input_factor` is
/// converted to f16 with saturation.
struct SaturatingLoss {
    /// `None` makes the saturated gradient the weight's own.
    input_factor: Option<f32>,
}

/// Converts to f32. The backward pass converts to f16 as Direct3D does.
fn widen_with_saturating_gradient(input: Tensor<2>) -> Tensor<2> {
    let mut op = Op::new();
    let (value, edge) = op.input(input);
    op.finish(value.dense(DType::F32), move |gradient, gradients| {
        let gradient: Tensor<2> = gradient.into_tensor();
        gradients.give(&edge, Raw::from(gradient.clamp(-F16_MAX, F16_MAX)));
    })
}

impl Task<Matrix> for SaturatingLoss {
    fn loss(&self, model: &Matrix, mut inputs: Inputs) -> Tensor<1> {
        let activation = match self.input_factor {
            Some(factor) => model.weight.val() * factor,
            None => model.weight.val(),
        };
        (widen_with_saturating_gradient(activation) * inputs.take::<2, _>()).sum()
    }

    fn evaluate(&self, _: &Matrix, _: Inputs) -> Outputs {
        Outputs::default()
    }

    fn score(&self, _: Vec<TensorData>) -> Score {
        Score::default()
    }
}

/// Trains on micro-batches whose last elements are `coefficients` and whose others are zero. The
/// first `skipped_step_count` steps must change no weight, and the next must apply the gradient.
fn assert_skips_steps(
    target: &Target,
    ranks: Ranks,
    input_factor: Option<f32>,
    coefficients: &[f32],
    skipped_step_count: usize,
) {
    let weight = Param::from_tensor(Tensor::zeros([1, ELEMENT_COUNT], &Device::flex()));
    let config = StepConfig {
        precision: Precision::F16,
        optimizer: sgd().with_beta1(0.0).with_weight_decay(0.0),
        accumulate: coefficients.len().try_into().unwrap(),
        ranks,
        ..StepConfig::default()
    };
    let task = SaturatingLoss { input_factor };
    let mut step = Step::new(Matrix { weight }, task, config, &target.device).unwrap();
    let with_last_element = |value| [vec![0.0; ELEMENT_COUNT - 1], vec![value]].concat();
    let mean = coefficients.iter().sum::<f32>() / coefficients.len() as f32;
    let update = -(LEARNING_RATE as f32) * mean * input_factor.unwrap_or(1.0);
    for index in 0..=skipped_step_count {
        let micro_batches = coefficients.iter().map(|&coefficient| {
            vec![TensorData::new(
                with_last_element(coefficient),
                [1, ELEMENT_COUNT],
            )]
        });
        let loss = step.train_parts(micro_batches.collect(), LEARNING_RATE);
        loss.unwrap().wait().unwrap();
        let expected = if index < skipped_step_count {
            0.0
        } else {
            update
        };
        assert_close(
            &state(&step.model().unwrap()),
            &with_last_element(expected),
            1e-6,
            &format!("step {index} of {coefficients:?} on {}", target.name),
        );
    }
}

fn on_wgpu_in_f16(test: impl Fn(&Target)) {
    on_paths_where(|target| target.is_wgpu() && target.is_f16(), test);
}

/// The scale starts at 65,536, so a gradient of 3 fits after two halvings.
#[test]
#[cfg_attr(not(test_wgpu), ignore = "requires wgpu in SMOLDER_TEST_DEVICES")]
fn saturated_weight_gradient_halves_the_loss_scale() {
    on_wgpu_in_f16(|target| {
        assert_skips_steps(target, Ranks::default(), None, &[3.0], 2);
        assert_skips_steps(target, Ranks::default(), None, &[-3.0], 2);
        // The largest value that is not saturated.
        assert_skips_steps(target, Ranks::default(), None, &[65_472.0 / 65_536.0], 0);
    });
}

#[test]
#[cfg_attr(not(test_wgpu), ignore = "requires wgpu in SMOLDER_TEST_DEVICES")]
fn saturated_activation_gradient_halves_the_loss_scale() {
    on_wgpu_in_f16(|target| assert_skips_steps(target, Ranks::default(), Some(0.25), &[3.0], 2));
}

/// Each micro-batch has half of the scale, and the sum of their gradients never saturates.
#[test]
#[cfg_attr(not(test_wgpu), ignore = "requires wgpu in SMOLDER_TEST_DEVICES")]
fn saturation_in_any_micro_batch_skips_the_step() {
    on_wgpu_in_f16(|target| {
        assert_skips_steps(target, Ranks::default(), None, &[6.0, -1.0], 2);
        assert_skips_steps(target, Ranks::default(), None, &[-1.0, 6.0], 2);
        // This sum exceeds the range of f16, but is held in f32.
        assert_skips_steps(target, Ranks::default(), None, &[1.5, 1.5], 0);
    });
}

/// Connects rank 0 to a simulated rank 1 with the same batches.
struct MirrorTransport {
    /// Whether rank 1 reports a saturated gradient in its next step.
    peer_saturates: AtomicBool,
}

impl Transport for MirrorTransport {
    fn rank(&self) -> usize {
        0
    }

    fn machines(&self) -> &[usize] {
        &[0, 1]
    }

    fn gather(&self, message: &[u8]) -> Vec<Vec<u8>> {
        vec![message.to_vec(); 2]
    }

    fn sum(&self, values: &mut [f32]) {
        values.iter_mut().for_each(|value| *value *= 2.0);
        if let [flag] = values
            && self.peer_saturates.swap(false, Ordering::Relaxed)
        {
            *flag = f32::INFINITY;
        }
    }

    fn broadcast(&self, _: &mut [u8], _: usize) {}
}

#[test]
#[cfg_attr(not(test_wgpu), ignore = "requires wgpu in SMOLDER_TEST_DEVICES")]
fn saturation_on_any_rank_skips_the_step() {
    let create_ranks = |peer_saturates: bool| {
        let peer_saturates = peer_saturates.into();
        Ranks::new(Arc::new(MirrorTransport { peer_saturates }))
    };
    on_wgpu_in_f16(|target| {
        assert_skips_steps(target, create_ranks(false), None, &[6.0], 2);
        assert_skips_steps(target, create_ranks(false), None, &[1.5], 0);
        assert_skips_steps(target, create_ranks(true), None, &[1.5], 1);
    });
}

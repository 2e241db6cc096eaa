//! The range and the precision of `linear_cross_entropy`'s gradients, against an f64 reference.

use burn::tensor::{DType, Tensor, TensorData};
use smolder_layers::backend::{Var, differentiate, place};
use smolder_layers::linear_cross_entropy;

use super::{assert_matches_reference, exact_noise};
use crate::support::{Target, on_each_path, on_paths_where, values};

const FEATURES: usize = 8;
/// The distinct rows of the input. No chunk is a multiple of it.
const PERIOD: usize = 3;
const LABELS: [usize; PERIOD] = [0, 2, 1];

/// A batch of `repeat_count` copies of [`PERIOD`] rows, whose mean loss is that of one copy.
struct Case {
    /// `[PERIOD, FEATURES]`
    input: Vec<f32>,
    /// `[classes, FEATURES]`
    weight: Vec<f32>,
    repeat_count: usize,
    loss_scale: f32,
}

fn create_noise(name: &str, row_count: usize, scale: f32) -> Vec<f32> {
    let noise = exact_noise(name, &[row_count, FEATURES]);
    noise.iter::<f32>().map(|value| value * scale).collect()
}

impl Case {
    /// Returns the gradients of the first copy of the input and of the weight, computed in f64.
    fn compute_reference(&self) -> [Vec<f32>; 2] {
        let mut gradients = [self.input.len(), self.weight.len()].map(|length| vec![0.0; length]);
        let [input_gradient, weight_gradient] = &mut gradients;
        for (row, input) in self.input.chunks(FEATURES).enumerate() {
            let compute_exponential = |weight: &[f32]| {
                let products = (input.iter().zip(weight)).map(|(&x, &w)| x as f64 * w as f64);
                products.sum::<f64>().exp()
            };
            let weights = self.weight.chunks(FEATURES);
            let total: f64 = weights.clone().map(compute_exponential).sum();
            for (class, weight) in weights.enumerate() {
                let error = compute_exponential(weight) / total - f64::from(class == LABELS[row]);
                let error = error * f64::from(self.loss_scale) / PERIOD as f64;
                for feature in 0..FEATURES {
                    input_gradient[row * FEATURES + feature] +=
                        error * f64::from(weight[feature]) / self.repeat_count as f64;
                    weight_gradient[class * FEATURES + feature] +=
                        error * f64::from(input[feature]);
                }
            }
        }
        gradients.map(|gradient| gradient.into_iter().map(|value| value as f32).collect())
    }

    /// Returns the same gradients as [`compute_reference`](Self::compute_reference), from `target`.
    fn compute_gradients(&self, target: &Target) -> [Vec<f32>; 2] {
        let (device, count) = (&target.device, self.repeat_count);
        let operands = [
            TensorData::new(self.input.repeat(count), [count, PERIOD, FEATURES]),
            TensorData::new(
                self.weight.clone(),
                [self.weight.len() / FEATURES, FEATURES],
            ),
        ];
        let operands = operands.map(|data| data.convert_dtype(target.dtype()));
        let operands = place(device, operands.into()).unwrap().into_iter();
        let leaves: Vec<_> = operands.map(|raw| Var::leaf(raw, device, true)).collect();
        let labels = LABELS.map(|label| label as i32).repeat(count);
        let labels = Tensor::from_data(TensorData::new(labels, [count, PERIOD]), device);
        let (input, weight) = (leaves[0].clone(), leaves[1].clone());
        let loss = linear_cross_entropy(input.into_tensor(), weight.into_tensor(), labels, 0.0);
        let seed = place(device, vec![TensorData::from([self.loss_scale])]);
        let gradients = differentiate(vec![(loss.into(), seed.unwrap().remove(0))], &leaves);
        let mut gradients = gradients.into_iter().flatten().map(values);
        [self.input.len(), self.weight.len()]
            .map(|length| gradients.next().unwrap()[..length].to_vec())
    }

    /// Each gradient is within `rounding_count` roundings to the target's type of the reference.
    /// The weight's rows for the labels are compared apart from its much smaller other rows.
    fn check(&self, target: &Target, rounding_count: f64) {
        let unit_roundoff = match target.dtype() {
            DType::BF16 => 2f64.powi(-8),
            DType::F16 => 2f64.powi(-11),
            // The order of a sum over the rows matters more than one rounding.
            _ => 3e-5,
        };
        let (actual, expected) = (self.compute_gradients(target), self.compute_reference());
        let label_rows_end = PERIOD * FEATURES;
        for (name, index, range) in [
            ("input", 0, 0..self.input.len()),
            ("weight of the labels", 1, 0..label_rows_end),
            (
                "weight of the other classes",
                1,
                label_rows_end..self.weight.len(),
            ),
        ] {
            assert_matches_reference(
                &actual[index][range.clone()],
                &expected[index][range],
                rounding_count * unit_roundoff,
                &format!("gradient of the {name} on {}", target.name),
            );
        }
    }
}

/// As in GPT-2, one feature is large in every row, so the sum over the rows is about 100,000.
#[test]
fn weight_gradient_is_finite_when_its_sum_exceeds_f16() {
    let mut input = create_noise("input", PERIOD, 1.0);
    input.chunks_mut(FEATURES).for_each(|row| row[0] = 128.0);
    let mut weight = create_noise("weight", 64, 0.25);
    weight.chunks_mut(FEATURES).for_each(|row| row[0] = 0.0);
    let case = Case {
        input,
        weight,
        repeat_count: 820,
        loss_scale: 64.0,
    };
    on_each_path(|target| case.check(target, 2.0));
}

/// Each label's logit is at least 16 above the others, whose probabilities of 3e-8 f16 rounds
/// to zero or to its smallest value.
#[test]
fn gradients_of_improbable_classes_do_not_underflow() {
    let class_count = 4096;
    let mut input = vec![0.0; PERIOD * FEATURES];
    let mut weight = vec![0.0; class_count * FEATURES];
    let other_classes = weight.chunks_mut(FEATURES).skip(PERIOD);
    other_classes.for_each(|row| row[0] = -16.0);
    for (row, label) in LABELS.into_iter().enumerate() {
        // The three labels share the probability, so that their own gradients do not cancel.
        input[row * FEATURES] = 1.0;
        input[row * FEATURES + 1 + row] = 0.5;
        weight[label * FEATURES + 1 + row] = 1.0;
    }
    let case = Case {
        input,
        weight,
        repeat_count: 1,
        loss_scale: 32_768.0,
    };
    on_each_path(|target| case.check(target, 4.0));
}

/// The weight is about 1e-5, so the input's gradient is subnormal in f16 until it is scaled.
#[test]
fn small_input_gradient_does_not_underflow_before_loss_scaling() {
    let weight = create_noise("weight", 64, 32.0).into_iter();
    let case = Case {
        input: create_noise("input", PERIOD, 1.0),
        weight: weight
            .map(|value| value.round() / (1 << 22) as f32)
            .collect(),
        repeat_count: 1,
        loss_scale: 4096.0,
    };
    on_each_path(|target| case.check(target, 2.0));
}

/// GPT-2's vocabulary makes a chunk of 1024 rows. These are 1, 8, 9 and 300 chunks.
#[test]
#[cfg_attr(not(test_cuda), ignore = "requires cuda in SMOLDER_TEST_DEVICES")]
fn weight_gradient_error_does_not_grow_with_the_chunk_count() {
    on_paths_where(
        |target| target.is_cuda() && target.is_16_bit(),
        |target| {
            for chunk_count in [1, 8, 9, 300] {
                let case = Case {
                    input: create_noise("input", PERIOD, 1.0),
                    weight: create_noise("weight", 50_257, 0.25),
                    repeat_count: chunk_count * 1024 / PERIOD,
                    loss_scale: 32_768.0,
                };
                case.check(target, 1.5);
            }
        },
    );
}

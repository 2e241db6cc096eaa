//! Compact state is small, and follows the exact optimiser though each of its values is rounded.

use burn::tensor::{DType, Shape, TensorData};
use smolder_layers::backend::{Coefficients, Controls, Format, Rule, Stream, place};

use super::moved;
use crate::support::formula::noise;
use crate::support::{Target, assert_close, on_each_path};

/// How far `steps` updates move the master weights.
fn walk(target: &Target, format: Format, shape: &[usize], rate: f64, steps: usize) -> Vec<f32> {
    let zeros = |(shape, dtype): (Shape, DType)| {
        TensorData::from_bytes(
            TensorData::zeros::<i32, _>(shape.clone()).into_bytes(),
            shape,
            dtype,
        )
    };
    let moments = format
        .moments(&shape.to_vec().into())
        .into_iter()
        .map(zeros);
    let tensors = format
        .encode(noise("weights", shape))
        .into_iter()
        .chain(moments);
    let mut slot = format.slot(
        &mut place(&target.device, tensors.collect())
            .unwrap()
            .into_iter(),
    );
    let start: Vec<f32> = slot.master().unwrap().try_into_vec().unwrap();
    let want: Vec<f32> = noise("weights", shape).try_into_vec().unwrap();
    assert_close(&start, &want, 2e-5, "the stored weights");
    for step in 1..=steps {
        let k = Coefficients {
            beta1: 0.9,
            gain1: 0.1,
            beta2: 0.999,
            gain2: 0.001,
            floor: 1e-16,
            keep: 1.0,
            along_moment: rate / (1.0 - 0.9f64.powi(step as i32)),
            root_scale: (1.0 - 0.999f64.powi(step as i32)).powf(-0.5),
            epsilon: 1e-16,
            unscale: 1.0,
            ..Coefficients::default()
        };
        // Neighbours differ a hundredfold, and all shrink, which the second moment must follow.
        let (drift, jitter) = (
            noise("drift", shape),
            noise(&format!("jitter {step}"), shape),
        );
        let terms = drift.iter::<f32>().zip(jitter.iter::<f32>()).enumerate();
        let size = |at: usize| 0.1f32.powi(at as i32 % 3) / (1.0 + step as f32 / 50.0);
        let gradient = terms.map(|(at, (drift, jitter))| (drift + jitter) * size(at));
        let data = vec![
            TensorData::new(gradient.collect(), shape.to_vec()),
            k.to_data(),
            Stream::words(1, step as u64),
        ];
        let [gradient, coefficients, key] =
            &place(&target.device, data).unwrap().try_into().unwrap();
        slot.update(
            gradient,
            Controls {
                coefficients,
                hold: None,
                key: Some(key),
                fault: None,
            },
            false,
        );
    }
    moved(&slot.master().unwrap().try_into_vec().unwrap(), &start)
}

#[test]
fn compact_updates_follow_exact_ones_also_far_below_the_weights_spacing() {
    on_each_path(|target| {
        if !target.cudnn {
            return;
        }
        for (rule, shape, rate) in [
            (Rule::Square, [24, 16], 1e-3),
            (Rule::Surprise, [13, 31], 2e-5),
            (Rule::Momentum, [11, 22], 1e-3),
        ] {
            let exact = walk(
                target,
                Format {
                    dtype: DType::F32,
                    rule,
                    compact: false,
                },
                &shape,
                rate,
                200,
            );
            let compact = walk(
                target,
                Format {
                    dtype: target.dtype(),
                    rule,
                    compact: true,
                },
                &shape,
                rate,
                200,
            );
            assert_close(
                &compact,
                &exact,
                0.1,
                &format!("{rule:?} on {}", target.name),
            );
            let total = |moved: &[f32]| [moved.iter().map(|value| value.abs()).sum::<f32>()];
            assert_close(
                &total(&compact),
                &total(&exact),
                0.02,
                &format!("the bias of {rule:?} on {}", target.name),
            );
        }
    });
}

#[test]
fn a_parameter_takes_under_seven_bytes_in_every_precision() {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let (format, shape) = (
            Format {
                dtype,
                rule: Rule::Surprise,
                compact: true,
            },
            Shape::from([31, 33]),
        );
        let tensors = [format.weights(&shape), format.moments(&shape)].concat();
        let bytes: usize = tensors
            .iter()
            .map(|(shape, dtype)| shape.num_elements() * dtype.size())
            .sum();
        assert!(bytes < 7 * shape.num_elements(), "{bytes} in {dtype:?}");
    }
}

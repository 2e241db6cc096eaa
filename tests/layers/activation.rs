use std::f64::consts::{FRAC_2_PI, SQRT_2};

use burn::tensor::activation::{relu, sigmoid};
use burn::tensor::{Tensor, module::conv2d, ops::ConvOptions};
use smolder_layers::Activation::{self, *};
use smolder_layers::{ConvConfig, LinearConfig, activate};

use super::{compare_on, compare_within, convolution_tolerance, linear};
use crate::support::{assert_within, on_each_device, on_each_path, values};

pub const ALL: [Activation; 9] = [
    Identity,
    Relu,
    Relu6,
    Sigmoid,
    Silu,
    HardSigmoid,
    HardSwish,
    Gelu,
    GeluTanh,
];

/// The plain definition.
pub fn activated<const D: usize>(x: Tensor<D>, activation: Activation) -> Tensor<D> {
    match activation {
        Identity => x,
        Relu => relu(x),
        Relu6 => x.clamp(0.0, 6.0),
        Sigmoid => sigmoid(x),
        Silu => x.clone() * sigmoid(x),
        HardSigmoid => (x + 3.0).clamp(0.0, 6.0) / 6.0,
        HardSwish => x.clone() * activated(x, HardSigmoid),
        Gelu => x.clone() * ((x / SQRT_2).erf() + 1.0) / 2.0,
        GeluTanh => {
            let cubic = x.clone() + x.clone().square() * x.clone() * 0.044715;
            x * ((cubic * FRAC_2_PI.sqrt()).tanh() + 1.0) / 2.0
        }
    }
}

/// From −8 to 8, past every kink and never on one.
fn between_kinks(value: f32) -> f32 {
    ((value * 64.0).floor().min(63.0) + 0.5) / 8.0
}

/// Whole inputs and weights have exact products, so rounding moves no sum across a kink.
fn exact_sums(index: usize, value: f32) -> f32 {
    if index < 2 {
        value.round()
    } else {
        between_kinks(value)
    }
}

#[test]
fn alone() {
    on_each_path(|target| {
        for activation in ALL {
            for shape in [[2, 12, 5, 7], [3, 5, 3, 3]] {
                compare_on(
                    target,
                    &format!("{activation:?}"),
                    &[&shape],
                    |_, value| between_kinks(value),
                    |a| activate(a.tensor::<4>(), activation),
                    |a| activated(a.tensor(), activation),
                );
            }
        }
    });
}

#[test]
fn far_from_zero() {
    on_each_device(|target| {
        for activation in ALL {
            let x = Tensor::<2>::from_data([[-1e4, -100.0, 100.0, 1e4]], &target.device);
            let want = match activation {
                Identity => [-1e4, -100.0, 100.0, 1e4],
                Relu6 => [0.0, 0.0, 6.0, 6.0],
                Sigmoid | HardSigmoid => [0.0, 0.0, 1.0, 1.0],
                _ => [0.0, 0.0, 100.0, 1e4],
            };
            let what = format!("{activation:?} on {}", target.name);
            assert_within(&values(activate(x, activation)), &want, 2e-3, &what);
        }
    });
}

#[test]
fn in_a_convolution() {
    on_each_path(|target| {
        for activation in ALL {
            compare_within(
                convolution_tolerance(target),
                target,
                &format!("conv {activation:?}"),
                &[&[2, 4, 7, 6], &[12, 4, 3, 3], &[12]],
                exact_sums,
                |a| {
                    let config = ConvConfig::new(4, 12, 3).with_activation(activation);
                    let (x, mut conv) = (a.tensor::<4>(), config.init(&target.device));
                    (conv.weight, conv.bias) = (a.param(), Some(a.param()));
                    conv.forward(x)
                },
                |a| {
                    let options = ConvOptions::new([1; 2], [0; 2], [1; 2], 1);
                    activated(
                        conv2d(a.tensor(), a.tensor(), Some(a.tensor()), options),
                        activation,
                    )
                },
            );
        }
    });
}

#[test]
fn in_a_linear_layer() {
    on_each_path(|target| {
        for activation in ALL {
            compare_on(
                target,
                &format!("linear {activation:?}"),
                &[&[3, 7, 13], &[19, 13], &[19]],
                exact_sums,
                |a| {
                    let x = a.tensor::<3>();
                    linear::layer(LinearConfig::new(13, 19).with_activation(activation), a)
                        .forward(x)
                },
                |a| activated(linear::plain(a.tensor::<3>(), a), activation),
            );
        }
    });
}

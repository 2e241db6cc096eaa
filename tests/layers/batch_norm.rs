use burn::module::{Module, RunningState};
use burn::tensor::module::conv2d;
use burn::tensor::{Device, Tensor, activation::relu, ops::ConvOptions};
use rand::RngExt;
use smolder_layers::{Activation, BatchNorm, BatchNormConfig, ConvConfig};

use super::activation::{ALL, activated};
use super::{Arguments, assert_matches_reference, cases, compare, compare_convolution};
use crate::support::formula::noise;
use crate::support::{Target, on_each_device, on_each_path, values};

fn layer(activation: Activation, arguments: &mut Arguments) -> BatchNorm {
    let weight = arguments.param();
    let config = BatchNormConfig::new(weight.dims()[0]).with_activation(activation);
    let mut norm = config.init(&weight.device());
    (norm.weight, norm.bias) = (weight, arguments.param());
    norm
}

fn moments(x: Tensor<4>) -> [Tensor<4>; 2] {
    let mean = x.clone().mean_dims(&[0, 2, 3]);
    [mean.clone(), (x - mean).square().mean_dims(&[0, 2, 3])]
}

fn normalise(x: Tensor<4>, [mean, variance]: [Tensor<4>; 2], a: &mut Arguments) -> Tensor<4> {
    let [weight, bias] = [a.tensor::<1>(), a.tensor()].map(|t| t.reshape([1, -1, 1, 1]));
    (x - mean) / (variance + 1e-5).sqrt() * weight + bias
}

fn check(target: &Target, shape: [usize; 4], activation: Activation, residual: bool) {
    let shapes: [&[usize]; 4] = [&shape, &[shape[1]], &[shape[1]], &shape];
    compare(
        target,
        &format!("norm {activation:?}"),
        &shapes[..3 + usize::from(residual)],
        |a| match (a.tensor::<4>(), layer(activation, a)) {
            (x, norm) if residual => norm.forward_add(x, a.tensor()),
            (x, norm) => norm.forward(x),
        },
        |a| {
            let x = a.tensor();
            let y = normalise(x.clone(), moments(x), a);
            let y = if residual { y + a.tensor() } else { y };
            activated(y, activation)
        },
    );
}

#[test]
fn every_form_in_training() {
    on_each_path(|target| {
        for shape in [[4, 64, 9, 7], [3, 5, 3, 1], [2, 520, 3, 3], [5, 6, 61, 67]] {
            for activation in [Activation::Identity, Activation::Relu] {
                check(target, shape, activation, false);
                check(target, shape, activation, true);
            }
        }
    });
}

#[test]
fn every_activation() {
    on_each_path(|target| {
        for activation in ALL {
            check(target, [3, 12, 5, 7], activation, false);
        }
        check(target, [3, 5, 5, 7], Activation::Silu, true);
    });
}

#[test]
fn odd_shapes() {
    on_each_path(|target| {
        let mut random = cases();
        for _ in 0..30 {
            let shape = [3..6, 1..300, 2..12, 1..12].map(|range| random.random_range(range));
            check(target, shape, Activation::Relu, random.random());
        }
    });
}

#[test]
fn a_frozen_norm_uses_its_running_statistics() {
    let statistics = |device: &Device| {
        let mean = Tensor::<1>::from_data(noise("mean", &[12]), device);
        [mean.clone(), mean + 1.5]
    };
    on_each_path(|target| {
        compare(
            target,
            "frozen norm",
            &[&[2, 12, 5, 3], &[12], &[12]],
            |a| {
                let x = a.tensor::<4>();
                let config = BatchNormConfig::new(12).with_activation(Activation::Relu);
                let mut norm = config.init(&x.device()).freeze();
                (norm.weight, norm.bias) = (a.param(), a.param());
                [norm.running_mean, norm.running_var] =
                    statistics(&x.device()).map(RunningState::new);
                norm.forward(x)
            },
            |a| {
                let x = a.tensor::<4>();
                let statistics = statistics(&x.device()).map(|t| t.reshape([1, 12, 1, 1]));
                relu(normalise(x, statistics, a))
            },
        );
    });
}

/// The convolution does not keep the norm's output, but rebuilds it.
#[test]
fn a_convolution_after_a_norm() {
    on_each_path(|target| {
        compare_convolution(
            target,
            "norm then conv",
            &[&[3, 16, 6, 5], &[16], &[16], &[8, 16, 3, 3]],
            |a| {
                let (x, norm) = (a.tensor::<4>(), layer(Activation::Relu, a));
                let mut conv = ConvConfig::new(16, 8, 3).init(&x.device());
                conv.weight = a.param();
                conv.forward(norm.forward(x))
            },
            |a| {
                let x = a.tensor();
                let y = relu(normalise(x.clone(), moments(x), a));
                conv2d(
                    y,
                    a.tensor(),
                    None,
                    ConvOptions::new([1, 1], [0, 0], [1, 1], 1),
                )
            },
        );
    });
}

#[test]
fn running_statistics_move_as_in_pytorch_even_far_from_zero() {
    on_each_device(|target| {
        let data = Tensor::<4>::from_data(noise("x", &[2, 4, 3, 2]), &Device::flex()) + 1000.0;
        let device = target.device.clone().autodiff();
        let norm = BatchNormConfig::new(4).init(&device);
        let before = norm.valid();
        norm.forward(Tensor::<4>::from_data(data.to_data(), &device));

        let [mean, variance] = moments(data);
        let unbiased = variance * (12.0 / 11.0);
        assert_matches_reference(
            &values(norm.running_mean.value()),
            &values(mean * 0.1),
            1e-5,
            &target.name,
        );
        assert_matches_reference(
            &values(norm.running_var.value()),
            &values(unbiased * 0.1 + 0.9),
            1e-5,
            &target.name,
        );
        assert_eq!(
            values(before.running_var.value()),
            [1.0; 4],
            "an earlier copy must not move"
        );
    });
}

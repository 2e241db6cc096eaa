use burn::tensor::Tensor;
use smolder_layers::{Activation, ConvConfig, add, add_repeated, scale_channels, squeeze_excite};

use super::{activation::activated, compare};
use crate::support::on_each_path;

#[test]
fn sums() {
    on_each_path(|target| {
        for shape in [[2, 16, 5, 7], [3, 5, 1, 3]] {
            compare(
                target,
                "add",
                &[&shape, &shape],
                |a| add(a.tensor::<4>(), a.tensor()),
                |a| a.tensor() + a.tensor(),
            );
        }
        compare(
            target,
            "add to itself",
            &[&[3, 7, 13]],
            |a| {
                let x = a.tensor::<3>();
                add(x.clone(), x)
            },
            |a| a.tensor() * 2.0,
        );
    });
}

#[test]
fn one_addend_for_every_sample() {
    on_each_path(|target| {
        for [batch, tokens, features] in [[3, 197, 64], [5, 7, 13], [1, 1, 8]] {
            compare(
                target,
                "add repeated",
                &[&[batch, tokens, features], &[1, tokens, features]],
                |a| add_repeated(a.tensor(), a.tensor::<3>()),
                |a| a.tensor() + a.tensor(),
            );
        }
    });
}

#[test]
fn a_scale_for_each_channel() {
    on_each_path(|target| {
        for shape in [[2, 24, 5, 7], [3, 5, 9, 3]] {
            compare(
                target,
                "layer scale",
                &[&shape, &[shape[1]], &shape],
                |a| {
                    scale_channels(
                        a.tensor::<4>(),
                        a.tensor::<1>(),
                        Some(a.tensor()),
                        Activation::Identity,
                    )
                },
                |a| a.tensor::<4>() * a.tensor::<1>().reshape([1, -1, 1, 1]) + a.tensor(),
            );
        }
    });
}

#[test]
fn a_scale_for_each_sample_and_channel() {
    on_each_path(|target| {
        for shape in [[2, 24, 33, 35], [3, 5, 9, 3]] {
            for activation in [Activation::Relu, Activation::Silu] {
                compare(
                    target,
                    &format!("scale {activation:?}"),
                    &[&shape, &shape[..2]],
                    |a| scale_channels(a.tensor::<4>(), a.tensor::<2>(), None, activation),
                    |a| {
                        activated(
                            a.tensor::<4>() * a.tensor::<2>().unsqueeze_dims(&[2, 3]),
                            activation,
                        )
                    },
                );
            }
        }
    });
}

#[test]
fn squeeze_and_excitation() {
    on_each_path(|target| {
        for (wide, narrow, residual) in [(24, 8, false), (13, 3, true)] {
            let x = [3, wide, 3, 5];
            let shapes: [&[usize]; 6] = [
                &x,
                &[narrow, wide, 1, 1],
                &[narrow],
                &[wide, narrow, 1, 1],
                &[wide],
                &x,
            ];
            let steps = [
                (wide, narrow, Activation::Silu),
                (narrow, wide, Activation::Sigmoid),
            ];
            let last = if residual {
                Activation::Silu
            } else {
                Activation::Identity
            };
            compare(
                target,
                "squeeze and excite",
                &shapes[..5 + usize::from(residual)],
                |a| {
                    let x = a.tensor();
                    let [reduce, expand] = steps.map(|(inputs, outputs, activation)| {
                        let config =
                            ConvConfig::new(inputs, outputs, 1).with_activation(activation);
                        let mut conv = config.init(&target.device);
                        (conv.weight, conv.bias) = (a.param(), Some(a.param()));
                        conv
                    });
                    squeeze_excite(x, [&reduce, &expand], residual.then(|| a.tensor()), last)
                },
                |a| {
                    let x = a.tensor::<4>();
                    let mut scale: Tensor<2> = x.clone().mean_dims(&[2, 3]).flatten(1, 3);
                    for (_, _, activation) in steps {
                        let product = scale.matmul(a.tensor::<4>().flatten::<2>(1, 3).transpose());
                        scale = activated(product + a.tensor::<1>().unsqueeze(), activation);
                    }
                    let y = x * scale.unsqueeze_dims(&[2, 3]);
                    activated(if residual { y + a.tensor() } else { y }, last)
                },
            );
        }
    });
}

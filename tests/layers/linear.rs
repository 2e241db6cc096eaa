use burn::tensor::Tensor;
use smolder_layers::{Activation, Channels, Linear, LinearConfig, Mlp};

use super::{Arguments, activation::activated, compare, compare_on, fill_mantissa, layer_norm};
use crate::support::{Target, on_devices_where, on_each_path};

pub fn layer(config: LinearConfig, a: &mut Arguments) -> Linear {
    let weight = a.param();
    let mut linear = config.init(&weight.device());
    (linear.weight, linear.bias) = (weight, Some(a.param()));
    linear
}

pub fn plain<const D: usize>(x: Tensor<D>, a: &mut Arguments) -> Tensor<D> {
    x.matmul(a.tensor::<2>().transpose().unsqueeze()) + a.tensor::<1>().unsqueeze()
}

fn mlp(config: LinearConfig, a: &mut Arguments) -> Mlp {
    let weight = a.param();
    let mut mlp = config
        .with_activation(Activation::Gelu)
        .init_mlp(&weight.device());
    (mlp.fc1.weight, mlp.fc1.bias) = (weight, Some(a.param()));
    (mlp.fc2.weight, mlp.fc2.bias) = (a.param(), Some(a.param()));
    mlp
}

fn plain_mlp<const D: usize>(x: Tensor<D>, a: &mut Arguments) -> Tensor<D> {
    plain(activated(plain(x, a), Activation::Gelu), a)
}

#[test]
fn linear_layers() {
    on_each_path(|target| {
        for [batch, tokens, inputs, outputs] in [
            [4, 1, 512, 5],
            [3, 7, 13, 67],
            [2, 70, 64, 128],
            [1, 1, 1, 1],
        ] {
            compare_on(
                target,
                "linear",
                &[&[batch, tokens, inputs], &[outputs, inputs], &[outputs]],
                fill_mantissa(target),
                |a| {
                    let x = a.tensor::<3>();
                    layer(LinearConfig::new(inputs, outputs), a).forward(x)
                },
                |a| plain(a.tensor(), a),
            );
        }
    });
}

#[test]
fn with_a_residual() {
    on_each_path(|target| {
        for (outputs, activation) in [(24, Activation::Identity), (19, Activation::Silu)] {
            compare(
                target,
                &format!("linear and add {activation:?}"),
                &[&[3, 7, 13], &[outputs, 13], &[outputs], &[3, 7, outputs]],
                |a| {
                    let config = LinearConfig::new(13, outputs).with_activation(activation);
                    let x = a.tensor::<3>();
                    layer(config, a).forward_add(x, a.tensor())
                },
                |a| activated(plain(a.tensor::<3>(), a) + a.tensor(), activation),
            );
        }
    });
}

/// Each size is just past a whole number of waves of tiles on some cards, which then take its rows in
/// two parts if that is faster.
#[test]
#[cfg_attr(not(test_cuda), ignore = "requires cuda in SMOLDER_TEST_DEVICES")]
fn rows_past_a_wave_of_tiles() {
    on_devices_where(Target::is_cuda, |target| {
        for (rows, inputs, outputs) in [(5701, 1536, 768), (5701, 768, 1536), (1801, 768, 768)] {
            let config = LinearConfig::new(inputs, outputs);
            let shapes: [&[usize]; 4] = [
                &[rows, inputs],
                &[outputs, inputs],
                &[outputs],
                &[rows, outputs],
            ];
            compare(
                target,
                "many rows",
                &shapes[..3],
                |a| {
                    let x = a.tensor::<2>();
                    layer(config.clone(), a).forward(x)
                },
                |a| plain(a.tensor(), a),
            );
            compare(
                target,
                "many rows and a residual",
                &shapes,
                |a| {
                    let x = a.tensor::<2>();
                    layer(config.clone(), a).forward_add(x, a.tensor())
                },
                |a| plain(a.tensor::<2>(), a) + a.tensor(),
            );
        }
    });
}

/// The rank alone would suggest the other dimension.
#[test]
fn channels_where_the_config_says() {
    let config = LinearConfig::new(13, 19).with_activation(Activation::Silu);
    on_each_path(|target| {
        compare(
            target,
            "channels second",
            &[&[2, 13, 5], &[19, 13], &[19], &[2, 19, 5]],
            |a| {
                let x = a.tensor::<3>();
                layer(config.clone().with_channels(Channels::Second), a).forward_add(x, a.tensor())
            },
            |a| {
                let y = plain(a.tensor::<3>().transpose(), a).transpose();
                activated(y + a.tensor(), Activation::Silu)
            },
        );
        compare(
            target,
            "channels last",
            &[&[2, 3, 5, 13], &[19, 13], &[19]],
            |a| {
                let x = a.tensor::<4>();
                layer(config.clone(), a).forward(x)
            },
            |a| activated(plain(a.tensor(), a), Activation::Silu),
        );
    });
}

#[test]
fn an_mlp_on_pixels() {
    on_each_path(|target| {
        compare(
            target,
            "MLP",
            &[&[2, 12, 5, 3], &[40, 12], &[40], &[12, 40], &[12]],
            |a| {
                let x = a.tensor::<4>();
                mlp(LinearConfig::new(12, 40).with_channels(Channels::Second), a).forward(x)
            },
            |a| plain_mlp(a.tensor::<4>().swap_dims(1, 3), a).swap_dims(1, 3),
        );
    });
}

/// Neither the norm's output nor the activation's is kept: the backward pass rebuilds both.
#[test]
fn an_mlp_after_a_norm() {
    on_each_path(|target| {
        for (width, hidden) in [(24, 96), (13, 19)] {
            compare(
                target,
                "norm then MLP",
                &[
                    &[2, 35, width],
                    &[width],
                    &[width],
                    &[hidden, width],
                    &[hidden],
                    &[width, hidden],
                    &[width],
                ],
                |a| {
                    let x = a.tensor::<3>();
                    let y = layer_norm::layer(Channels::Last, a).forward(x.clone());
                    mlp(LinearConfig::new(width, hidden), a).forward_add(y, x)
                },
                |a| {
                    let x = a.tensor::<3>();
                    plain_mlp(layer_norm::plain(x.clone(), a), a) + x
                },
            );
        }
    });
}

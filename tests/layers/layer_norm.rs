use burn::tensor::Tensor;
use smolder_layers::{Channels, LayerNorm, LayerNormConfig};

use super::{Arguments, compare};
use crate::support::on_each_path;

pub fn layer(channels: Channels, a: &mut Arguments) -> LayerNorm {
    let weight = a.param();
    let config = LayerNormConfig::new(weight.dims()[0]).with_channels(channels);
    let mut norm = config.init(&weight.device());
    (norm.weight, norm.bias) = (weight, a.param());
    norm
}

pub fn plain<const D: usize>(x: Tensor<D>, a: &mut Arguments) -> Tensor<D> {
    let centred = x.clone() - x.mean_dim(D - 1);
    let deviation = (centred.clone().square().mean_dim(D - 1) + 1e-5).sqrt();
    centred / deviation * a.tensor::<1>().unsqueeze() + a.tensor::<1>().unsqueeze()
}

#[test]
fn on_tokens() {
    on_each_path(|target| {
        for shape in [
            [2, 35, 768],
            [3, 7, 13],
            [1, 1, 96],
            [3, 701, 6],
            [1, 3, 2051],
        ] {
            compare(
                target,
                "layer norm",
                &[&shape, &[shape[2]], &[shape[2]]],
                |a| {
                    let x = a.tensor::<3>();
                    layer(Channels::Last, a).forward(x)
                },
                |a| plain(a.tensor(), a),
            );
        }
    });
}

#[test]
fn on_pixels() {
    on_each_path(|target| {
        for shape in [[2, 96, 5, 7], [3, 13, 1, 1]] {
            compare(
                target,
                "layer norm",
                &[&shape, &[shape[1]], &[shape[1]]],
                |a| {
                    let x = a.tensor::<4>();
                    layer(Channels::Second, a).forward(x)
                },
                |a| plain(a.tensor::<4>().swap_dims(1, 3), a).swap_dims(1, 3),
            );
        }
    });
}

#[test]
fn the_sum_and_its_norm_both_carry_gradients() {
    on_each_path(|target| {
        for shape in [[2, 35, 96], [3, 7, 13]] {
            compare(
                target,
                "add and layer norm",
                &[&shape, &shape, &[shape[2]], &[shape[2]]],
                |a| {
                    let (x, residual) = (a.tensor::<3>(), a.tensor());
                    let (sum, y) = layer(Channels::Last, a).forward_add(x, residual);
                    smolder_layers::concat(vec![sum, y], 0)
                },
                |a| {
                    let sum = a.tensor::<3>() + a.tensor();
                    Tensor::cat(vec![sum.clone(), plain(sum, a)], 0)
                },
            );
        }
    });
}

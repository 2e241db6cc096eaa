use smolder_layers::{Activation, GroupNormConfig};

use super::{activation::activated, compare};
use crate::support::{Target, on_each_path};

fn check<const D: usize>(
    target: &Target,
    config: GroupNormConfig,
    shape: [usize; D],
    residual: bool,
) {
    let shapes: [&[usize]; 4] = [&shape, &[shape[1]], &[shape[1]], &shape];
    compare(
        target,
        &format!("{config:?}"),
        &shapes[..3 + usize::from(residual)],
        |a| {
            let (x, mut norm) = (a.tensor::<D>(), config.init(&target.device));
            (norm.weight, norm.bias) = (a.param(), a.param());
            if residual {
                norm.forward_add(x, a.tensor())
            } else {
                norm.forward(x)
            }
        },
        |a| {
            let x = a
                .tensor::<D>()
                .reshape([(shape[0] * config.groups) as i32, -1]);
            let centred = x.clone() - x.mean_dim(1);
            let y = centred.clone() / (centred.square().mean_dim(1) + 1e-5).sqrt();
            let mut per_channel = [1; D];
            per_channel[1] = shape[1];
            let [weight, bias] = [a.tensor::<1>(), a.tensor()].map(|t| t.reshape(per_channel));
            let y = y.reshape(shape) * weight + bias;
            activated(if residual { y + a.tensor() } else { y }, config.activation)
        },
    );
}

#[test]
fn groups() {
    on_each_path(|target| {
        for (groups, shape) in [(8, [3, 32, 9, 7]), (3, [2, 15, 33, 35]), (1, [1, 12, 1, 1])] {
            for activation in [Activation::Identity, Activation::Relu, Activation::Silu] {
                let config = GroupNormConfig::new(groups, shape[1]).with_activation(activation);
                check(target, config.clone(), shape, false);
                check(target, config, shape, true);
            }
        }
    });
}

#[test]
fn instances() {
    on_each_path(|target| {
        let config =
            |channels| GroupNormConfig::instance(channels).with_activation(Activation::Relu);
        check(target, config(16), [2, 16, 5, 6, 7], false);
        check(target, config(5), [3, 5, 3, 2, 3], true);
        check(target, config(5), [2, 5, 11], false);
    });
}

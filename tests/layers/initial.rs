//! The first values of large weights, against Burn's own initialisers.

use std::collections::HashSet;

use burn::module::Initializer;
use burn::tensor::{Device, Tensor};
use smolder_layers::{ConvConfig, EmbeddingConfig, LinearConfig};

use crate::support::{alone, assert_close, values};

/// The values below which each twentieth of them lies.
fn quantiles(mut values: Vec<f32>) -> Vec<f32> {
    values.sort_by(f32::total_cmp);
    (1..20).map(|at| values[at * values.len() / 20]).collect()
}

fn assert_alike<const D: usize>(
    got: Tensor<D>,
    initializer: &Initializer,
    [fan_in, fan_out]: [usize; 2],
) {
    let fans = (Some(fan_in), Some(fan_out));
    let want = initializer.init_with::<D, _>(got.dims(), fans.0, fans.1, &got.device());
    let [got, want] = [got, want.val()].map(|weight| quantiles(values(weight)));
    assert_close(&got, &want, 0.01, &format!("{initializer:?}"));
}

#[test]
fn large_weights_have_the_distribution_that_burn_gives_them() {
    let (device, gain) = (Device::flex(), 0.7);
    let (mean, std) = (0.01, 0.02);
    let kaiming = [false, true].into_iter().flat_map(|fan_out_only| {
        [
            Initializer::KaimingNormal { gain, fan_out_only },
            Initializer::KaimingUniform { gain, fan_out_only },
        ]
    });
    let others = [
        Initializer::Normal { mean, std },
        Initializer::XavierUniform { gain },
    ];
    alone(|| {
        device.seed(1);
        for initializer in kaiming.chain(others) {
            let linear = LinearConfig::new(301, 2003).with_initializer(initializer.clone());
            assert_alike(linear.init(&device).weight.val(), &initializer, [301, 2003]);
            let conv = ConvConfig::new(130, 1026, 3).with_groups(2);
            let conv = conv
                .with_initializer(initializer.clone())
                .init::<4>(&device);
            assert_alike(conv.weight.val(), &initializer, [65 * 9, 513 * 9]);
        }
    });
}

#[test]
fn the_seed_decides_a_large_weight_and_no_row_comes_twice() {
    let device = Device::flex().autodiff();
    let tables = |seed| {
        device.seed(seed);
        [(); 2].map(|()| {
            let table = EmbeddingConfig::new(9001, 64).init(&device).weight.val();
            assert!(table.is_require_grad());
            let values = values(table.inner()).into_iter();
            values.map(f32::to_bits).collect::<Vec<_>>()
        })
    };
    alone(|| {
        let [first, again, other] = [1, 1, 2].map(tables);
        assert!(first == again);
        let all = [first, other].concat().concat();
        let rows: HashSet<_> = all.chunks(64).collect();
        assert_eq!(rows.len(), 4 * 9001);
    });
}

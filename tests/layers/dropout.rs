use burn::module::Module;
use burn::tensor::{Tensor, TensorData};
use smolder_layers::Dropout;
use smolder_layers::backend::{Raw, Var, differentiate, place};

use crate::support::{Target, assert_close, on_each_path, values};

fn filled(target: &Target, shape: [usize; 4], value: f32) -> Raw {
    let data = TensorData::new(vec![value; shape.iter().product()], shape);
    place(&target.device, vec![data.convert_dtype(target.dtype())])
        .unwrap()
        .remove(0)
}

/// Which elements `dropout`, of rate 0.75, keeps. Checks their scale and both gradients.
fn kept(target: &Target, dropout: &Dropout, shape: [usize; 4], residual: bool) -> Vec<bool> {
    let leaves =
        [1.0, 0.5].map(|value| Var::leaf(filled(target, shape, value), &target.device, true));
    let [x, addend] = leaves.clone().map(Var::into_tensor::<4>);
    let (y, offset) = match residual {
        true => (dropout.forward_add(x, addend), 0.5),
        false => (dropout.forward(x), 0.0),
    };
    let got = values(y.clone());
    let kept: Vec<_> = got.iter().map(|&y| y != offset).collect();
    let masked = |gain: f32, offset: f32| -> Vec<f32> {
        kept.iter()
            .map(|&kept| f32::from(kept) * gain + offset)
            .collect()
    };
    assert_close(&got, &masked(4.0, offset), 0.0, &target.name);

    let mut gradients = differentiate(vec![(y.into(), filled(target, shape, 3.0))], &leaves);
    assert_close(
        &values(gradients.remove(0).unwrap()),
        &masked(12.0, 0.0),
        0.0,
        &target.name,
    );
    if residual {
        assert_close(
            &values(gradients.remove(0).unwrap()),
            &masked(0.0, 3.0),
            0.0,
            &target.name,
        );
    }
    kept
}

/// Within four standard deviations of `share`.
#[track_caller]
fn assert_share(draws: impl ExactSizeIterator<Item = bool>, share: f64, what: &str) {
    let count = draws.len() as f64;
    let got = draws.filter(|&draw| draw).count() as f64 / count;
    let deviation = (share * (1.0 - share) / count).sqrt();
    assert!(
        (got - share).abs() < 4.0 * deviation,
        "{what}: {got} for {share}"
    );
}

#[test]
fn elements_are_dropped_independently() {
    on_each_path(|target| {
        target.device.seed(1);
        for shape in [[4, 16, 15, 17], [3, 13, 19, 21]] {
            let [first, second] =
                [false, true].map(|residual| kept(target, &Dropout::new(0.75), shape, residual));
            assert_share(first.iter().copied(), 0.25, &target.name);
            assert_share(second.iter().copied(), 0.25, &target.name);
            // Neither two calls nor neighbouring channels share draws.
            for other in [&second[..], &first[shape[2] * shape[3]..]] {
                let both = first.iter().zip(other).map(|(a, b)| a & b);
                assert_share(both, 0.0625, &target.name);
            }
        }
    });
}

#[test]
fn stochastic_depth_drops_whole_samples() {
    on_each_path(|target| {
        target.device.seed(2);
        for (shape, residual) in [([1000, 8, 3, 2], true), ([1000, 3, 3, 1], false)] {
            let kept = kept(target, &Dropout::stochastic_depth(0.75), shape, residual);
            let samples = kept.chunks(kept.len() / shape[0]);
            let whole = |sample: &[bool]| sample.iter().all(|&kept| kept == sample[0]);
            assert!(samples.clone().all(whole), "{}", target.name);
            assert_share(samples.map(|sample| sample[0]), 0.25, &target.name);
        }
    });
}

#[test]
fn nothing_is_dropped_outside_training() {
    on_each_path(|target| {
        let ones = || filled(target, [8, 4, 3, 3], 1.0);
        let tracked = || Var::leaf(ones(), &target.device, true).into_tensor::<4>();
        for dropout in [Dropout::new(0.75), Dropout::stochastic_depth(0.75)] {
            let cases: [(_, Tensor<4>); 2] = [
                (dropout.valid(), tracked()),
                (dropout, ones().into_tensor()),
            ];
            for (dropout, x) in cases {
                assert_eq!(
                    values(dropout.forward(x.clone())),
                    [1.0; 288],
                    "{}",
                    target.name
                );
                assert_eq!(
                    values(dropout.forward_add(x.clone(), x)),
                    [2.0; 288],
                    "{}",
                    target.name
                );
            }
        }
    });
}

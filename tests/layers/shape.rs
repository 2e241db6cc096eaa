use burn::tensor::Tensor;
use smolder_layers::{Channels, LinearConfig, concat, narrow, pixels_to_tokens};

use super::{compare, linear};
use crate::support::{Target, on_each_path};

fn along_each_dimension<const D: usize>(target: &Target, shape: [usize; D]) {
    for dim in 0..D {
        let mut other = shape;
        other[dim] = 3;
        compare(
            target,
            &format!("concat along {dim}"),
            &[&shape, &other, &shape],
            |a| concat(vec![a.tensor::<D>(), a.tensor(), a.tensor()], dim),
            |a| Tensor::cat(vec![a.tensor(), a.tensor(), a.tensor()], dim),
        );
        // Where the two parts overlap, their gradients add up.
        let end = shape[dim];
        compare(
            target,
            &format!("narrow along {dim}"),
            &[&shape],
            |a| {
                let x = a.tensor::<D>();
                concat(
                    vec![narrow(x.clone(), dim, 1..end - 1), narrow(x, dim, 2..end)],
                    dim,
                )
            },
            |a| {
                let x = a.tensor::<D>();
                Tensor::cat(
                    vec![x.clone().narrow(dim, 1, end - 2), x.narrow(dim, 2, end - 2)],
                    dim,
                )
            },
        );
    }
}

#[test]
fn joining_and_narrowing() {
    on_each_path(|target| {
        along_each_dimension(target, [4, 16, 5, 7]);
        along_each_dimension(target, [4, 7, 13]);
    });
}

/// The reader keeps the parts, and joins them again in the backward pass.
#[test]
fn a_layer_after_two_joins() {
    on_each_path(|target| {
        compare(
            target,
            "concat then linear",
            &[
                &[2, 8, 5, 3],
                &[2, 4, 5, 3],
                &[2, 1, 5, 3],
                &[19, 13],
                &[19],
            ],
            |a| {
                let x = concat(
                    vec![concat(vec![a.tensor::<4>(), a.tensor()], 1), a.tensor()],
                    1,
                );
                linear::layer(LinearConfig::new(13, 19).with_channels(Channels::Second), a)
                    .forward(x)
            },
            |a| {
                let x = Tensor::cat(vec![a.tensor::<4>(), a.tensor(), a.tensor()], 1);
                linear::plain(x.swap_dims(1, 3), a).swap_dims(1, 3)
            },
        );
    });
}

#[test]
fn pixels_become_tokens() {
    on_each_path(|target| {
        for shape in [[2, 16, 5, 7], [3, 5, 1, 3]] {
            compare(
                target,
                "tokens",
                &[&shape],
                |a| pixels_to_tokens(a.tensor::<4>()),
                |a| a.tensor::<4>().flatten::<3>(2, 3).transpose(),
            );
            // A stock operation hands back a gradient that is not dense.
            compare(
                target,
                "transposed tokens",
                &[&shape],
                |a| pixels_to_tokens(a.tensor::<4>()).transpose(),
                |a| a.tensor::<4>().flatten::<3>(2, 3),
            );
        }
    });
}

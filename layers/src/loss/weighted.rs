//! Cross-entropy in which some classes count more than others.

use burn::tensor::{DType, Int, Tensor};
use cubecl::prelude::*;

use super::cross_entropy::{self, Target, total};
use super::projected::scaled;
use crate::autodiff::{Op, on_terms_of};
use crate::launch::{cube_dim, threads};
use crate::memory::watch;
use crate::raw::Raw;

/// The weights that one launch takes as its arguments.
const CHUNK: usize = 64;

/// [`cross_entropy`](fn@crate::cross_entropy) with a weight for each class, as in PyTorch: each
/// class's part of a smoothed target is multiplied by its weight, and the sum of the losses is
/// divided by the sum of the labels' weights. If that is zero, the loss is not finite.
pub fn weighted_cross_entropy<const D: usize, const L: usize>(
    logits: Tensor<D>,
    labels: Tensor<L, Int>,
    weights: &[f32],
    smoothing: f32,
) -> Tensor<1> {
    let mut op = Op::new();
    let (logits, edge) = op.input(logits);
    let (logits, labels) = super::aligned(logits, labels.into());
    let (classes, dtype) = (logits.shape()[D - 1], logits.dtype());
    assert_eq!(weights.len(), classes, "each class needs one weight");
    let target = Target {
        classes,
        stride: classes,
        smoothing,
    };
    let mut errors = logits.dense(DType::F32).into_writable();
    let [losses, shares] = forward(&mut errors, &labels, weights, target);
    let sum: Tensor<1> = op.finish(total(&losses, 1.0), move |gradient, gradients| {
        let d_logits = scaled(errors, &gradient.dense(DType::F32), 1.0);
        gradients.give(&edge, d_logits.dense(dtype).channels_first());
    });
    let whole: Tensor<1> = on_terms_of(&sum.device(), total(&shares, 1.0).into_tensor());
    sum / whole
}

/// Each row's weighted loss, and its label's weight. The logits become that loss's gradient.
fn forward(logits: &mut Raw, labels: &Raw, weights: &[f32], target: Target) -> [Raw; 2] {
    let rows = labels.count();
    let [mut losses, mut shares] = cross_entropy::forward(logits, labels, target);
    if !logits.is_gpu() {
        let (logits, labels) = (logits.slice_mut(), labels.slice());
        let (loss, share) = (losses.slice_mut(), shares.slice_mut());
        watch::kernel(|| {
            (0..rows).for_each(|row| weigh(logits, labels, weights, loss, share, &target, row))
        });
        return [losses, shares];
    }
    let weights = table(logits, weights);
    // SAFETY: there is a label and a result for each row of the logits, and a weight for each class.
    unsafe {
        weigh_kernel::launch_unchecked(
            logits.client(),
            threads(rows),
            cube_dim(),
            logits.arg(),
            labels.arg(),
            weights.arg(),
            losses.arg(),
            shares.arg(),
            target.launch(),
            rows,
        );
    }
    [losses, shares]
}

/// `shares` comes in with each row's normaliser.
#[cube]
fn weigh(
    logits: &mut [f32],
    labels: &[i32],
    weights: &[f32],
    losses: &mut [f32],
    shares: &mut [f32],
    target: &Target,
    row: usize,
) {
    let (start, label, normaliser) = (row * target.stride, labels[row], shares[row]);
    let mut mass = 0.0f32;
    let mut loss = 0.0f32;
    let mut share = 0.0f32;
    for class in 0..target.classes {
        let part = weights[class] * target.probability(class, label);
        mass += part;
        loss += part * (normaliser - logits[start + class]);
        share += select(class as i32 == label, weights[class], 0.0f32);
    }
    for class in 0..target.classes {
        let part = weights[class] * target.probability(class, label);
        logits[start + class] = mass * f32::exp(logits[start + class] - normaliser) - part;
    }
    losses[row] = target.loss(loss, 0.0f32, label);
    shares[row] = share;
}

#[cube(launch_unchecked)]
fn weigh_kernel(
    logits: &mut [f32],
    labels: &[i32],
    weights: &[f32],
    losses: &mut [f32],
    shares: &mut [f32],
    target: &Target,
    rows: usize,
) {
    if ABSOLUTE_POS < rows {
        weigh(
            logits,
            labels,
            weights,
            losses,
            shares,
            target,
            ABSOLUTE_POS,
        );
    }
}

/// `values` on the GPU of `like`. They go as arguments of kernels, which a graph records.
fn table(like: &Raw, values: &[f32]) -> Raw {
    let table = like.empty(&[values.len().next_multiple_of(CHUNK)], DType::F32);
    for start in (0..values.len()).step_by(CHUNK) {
        let chunk = (start..start + CHUNK).map(|at| values.get(at).copied().unwrap_or(0.0));
        // SAFETY: the table is a whole number of chunks long.
        unsafe {
            fill_kernel::launch_unchecked(
                like.client(),
                CubeCount::new_single(),
                CubeDim::new_single(),
                table.arg(),
                chunk.collect(),
                start,
            );
        }
    }
    table
}

#[cube(launch_unchecked)]
fn fill_kernel(table: &mut [f32], values: Sequence<f32>, start: usize) {
    #[unroll]
    for at in 0..values.len() {
        table[start + at] = values[at];
    }
}

//! A language model's last product and its loss, on a few rows at a time.

use burn::tensor::{DType, Int, Tensor as BurnTensor};
use cubecl::prelude::*;

use super::cross_entropy::{self, Target};
use crate::autodiff::Op;
use crate::block::Block;
use crate::conv::geometry::{Geometry, Pass};
use crate::conv::product::{common_dtype, run};
use crate::launch::{cube_dim, threads};
use crate::memory::{resident::ROUND, watch};
use crate::raw::Raw;

/// The most that the logits of one chunk take. More gains no speed, and some wgpu adapters bind no
/// more than 128 MiB.
const CHUNK_BYTES: usize = 100 << 20;

/// The maximum number of chunks whose weight gradients are accumulated in bf16. Each chunk is
/// summed in f32 and adds one rounding, so 8 chunks have about twice the error of a single
/// rounding. An f32 accumulator would double the gradient's size at the step's memory peak.
const MAX_BF16_CHUNKS: usize = 8;

/// Multiplies the f16 gradient of the logits, which lies in `[-1, 1]`. Without it, probabilities
/// under 6e-5 would be subnormal and those under 3e-8 would be zero.
const F16_LOGIT_GRADIENT_SCALE: f32 = 32_768.0;

/// The mean cross-entropy of the logits `input · weightᵀ`, which never exist whole. `input` is
/// `[batch, length, features]`, `weight` is `[classes, features]` and `labels` `[batch, length]`.
///
/// The gradients are computed along with the loss, and kept in place of the input.
pub fn linear_cross_entropy(
    input: BurnTensor<3>,
    weight: BurnTensor<2>,
    labels: BurnTensor<2, Int>,
    smoothing: f32,
) -> BurnTensor<1> {
    let (shape, [classes, features]) = (input.dims(), weight.dims());
    assert_eq!(
        shape[2], features,
        "the input and the weight differ in their features"
    );
    assert_eq!(labels.dims(), shape[..2], "each token needs one label");
    let (rows, mut op) = (shape[0] * shape[1], Op::new());
    let (x, x_edge) = op.input(input);
    let (w, w_edge) = op.input(weight);
    let dtype = common_dtype(&x, &w);
    let (x, labels) = (x.dense(dtype), Raw::from(labels).dense(DType::I32));

    let stride = if x.is_gpu() {
        classes.next_multiple_of(ROUND)
    } else {
        classes
    };
    let target = Target {
        classes,
        stride,
        smoothing,
    };
    let mut w = w.dense(dtype);
    if stride > classes {
        w = w.with_spare_rows().unwrap_or_else(|| {
            let mut padded = w.filled(&[stride, features], dtype, 0.0);
            Block::new(&[stride, features], 0, 0..classes).write(&w, &mut padded, false);
            padded
        });
    }
    let mut losses = x.empty(&[rows, 1], DType::F32);
    let step = 1 << (CHUNK_BYTES / (stride * dtype.size())).max(1).ilog2();
    // The loss scale is known only in the backward pass. Until then the gradients need the range
    // of f32, which bf16 has and f16 lacks.
    let (dx_dtype, dw_dtype, scale) = match dtype {
        DType::F16 => (DType::F32, DType::F32, F16_LOGIT_GRADIENT_SCALE),
        _ if rows > MAX_BF16_CHUNKS * step => (dtype, DType::F32, 1.0),
        _ => (dtype, dtype, 1.0),
    };
    let mut dx = x_edge.is_tracked().then(|| x.empty(&shape, dx_dtype));
    let mut dw = w_edge.is_tracked().then(|| x.empty(&w.shape(), dw_dtype));
    let one = x.filled(&[1], DType::F32, 1.0);

    for start in (0..rows).step_by(step) {
        let range = start..rows.min(start + step);
        let [wide, narrow] =
            [features, 1].map(|width| Block::new(&[rows, width], 0, range.clone()));
        let (x, labels) = (wide.read(&x), narrow.read(&labels));
        let g = Geometry::linear(range.len(), features, stride);
        let logits = run(
            Pass::Forward,
            g,
            [&x, &w],
            x.empty(&[range.len(), stride], dtype),
            false,
        );
        let [loss, normalisers] = cross_entropy::forward(&logits, &labels, target);
        narrow.write(&loss, &mut losses, false);
        if !op.is_tracked() {
            continue;
        }
        let errors = cross_entropy::backward(logits, &labels, &normalisers, &one, target, scale);
        dw = dw.map(|sum| run(Pass::Weight, g, [&errors, &x], sum, start > 0));
        if let Some(dx) = &mut dx {
            let output = match dx_dtype == dtype {
                true => x,
                false => x.empty(&x.shape(), dx_dtype),
            };
            let output = run(Pass::Input, g, [&errors, &w], output, false);
            wide.write(&output, dx, false);
        }
    }
    drop(w);
    let dw = dw.map(|dw| dw.leading(&[classes, features]));
    let share = 1.0 / rows as f32;
    op.finish(
        cross_entropy::total(&losses, share),
        move |gradient, gradients| {
            let gradient = gradient.dense(DType::F32);
            for (edge, sum) in [(x_edge, dx), (w_edge, dw)] {
                if let Some(sum) = sum {
                    gradients.give(&edge, scaled(sum, &gradient, share / scale));
                }
            }
        },
    )
}

/// Multiplies a tensor that nothing else holds by `share` and by the scalar `factor`.
pub(super) fn scaled(mut tensor: Raw, factor: &Raw, share: f32) -> Raw {
    if !tensor.is_gpu() {
        let factor = factor.slice::<f32>()[0] * share;
        watch::kernel(|| {
            tensor
                .slice_mut::<f32>()
                .iter_mut()
                .for_each(|value| *value *= factor)
        });
        return tensor;
    }
    let width = tensor.width(tensor.count());
    let count = tensor.count() / width;
    // SAFETY: the tensor has `count` vectors, and the factor an element.
    unsafe {
        scale_kernel::launch_unchecked(
            tensor.client(),
            threads(count),
            cube_dim(),
            width,
            tensor.arg(),
            factor.arg(),
            count,
            share,
            tensor.elem(),
        );
    }
    tensor
}

#[cube(launch_unchecked)]
fn scale_kernel<F: Float, N: Size>(
    tensor: &mut [Vector<F, N>],
    factor: &[f32],
    count: usize,
    share: f32,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < count {
        let value = Vector::<f32, N>::cast_from(tensor[ABSOLUTE_POS]);
        tensor[ABSOLUTE_POS] = Vector::cast_from(value * Vector::new(factor[0] * share));
    }
}

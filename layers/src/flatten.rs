//! Flattening without Burn's own copy, which a dry run on the CPU cannot skip.

use burn::tensor::Tensor;

use crate::autodiff::Op;

/// From `[batch, ..]` to `[batch, features]`, in row-major order: PyTorch's `flatten(1)`.
pub fn flatten<const D: usize>(input: Tensor<D>) -> Tensor<2> {
    let (shape, mut op) = (input.dims(), Op::new());
    let (values, edge) = op.input(input);
    let rows = values.reshape(&[shape[0], shape[1..].iter().product()]);
    op.finish(rows, move |gradient, gradients| {
        gradients.give(&edge, gradient.reshape(&shape));
    })
}

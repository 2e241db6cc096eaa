//! The mean over all pixels, or over a window.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use crate::Channels;
use crate::autodiff::Op;
use crate::columns::Columns;
use crate::launch::{cube_dim, threads};
use crate::memory::watch;
use crate::{conv, raw::Raw, window::Slide};

/// From `[batch, channels, ..]` to `[batch, channels]`. It keeps nothing.
pub fn global_avg_pool<const D: usize>(input: Tensor<D>) -> Tensor<2> {
    let mut op = Op::new();
    let (x, edge) = op.input(input);
    let x = Channels::Second.admit(x);
    let (shape, dtype) = (x.shape(), x.dtype());
    let columns = Columns::split(&x, shape[0]);
    let share = 1.0 / columns.rows as f32;
    let y = columns
        .moments(&x, false)
        .total(false, &[shape[0], columns.channels], share, dtype);
    op.finish(y, move |gradient, gradients| {
        let dy = gradient.dense(dtype);
        let dx = spread(&dy, dy.empty(&shape, dtype), columns, share);
        gradients.give(&edge, dx.channels_first());
    })
}

/// The mean of each block of `kernel` pixels to a side, of `[batch, channels, ..]`. Pixels that
/// fill no block are left out. It keeps nothing.
pub fn avg_pool<const D: usize>(input: Tensor<D>, kernel: usize) -> Tensor<D> {
    let (x, slide) = (
        input.dims(),
        Slide {
            stride: kernel,
            padding: 0,
            dilation: 1,
        },
    );
    let mut shape = [kernel; D];
    (shape[0], shape[D - 1]) = (x[1], 1);
    let beside = Raw::from(input.clone());
    let share = (kernel as f32).powi(2 - D as i32);
    let weight = beside.filled(&shape, beside.compute_dtype(beside.dtype()), share);
    drop(beside);
    conv::convolve(
        input,
        weight.channels_first().into_tensor(),
        slide,
        x[1],
        None,
    )
}

fn spread(dy: &Raw, mut dx: Raw, columns: Columns, share: f32) -> Raw {
    if !dx.is_gpu() {
        watch::kernel(|| {
            for (index, row) in dx
                .slice_mut::<f32>()
                .chunks_mut(columns.channels)
                .enumerate()
            {
                let source = &dy.slice::<f32>()[index / columns.rows * columns.channels..];
                row.iter_mut()
                    .zip(source)
                    .for_each(|(dx, dy)| *dx = dy * share);
            }
        });
        return dx;
    }
    let width = dx.width(columns.channels);
    // SAFETY: `dy` has a row for each segment of `dx`.
    unsafe {
        spread_kernel::launch_unchecked(
            dx.client(),
            threads(dx.count() / width),
            cube_dim(),
            width,
            dy.arg(),
            dx.arg(),
            dx.count() / width,
            columns.rows,
            columns.channels / width,
            share,
            dx.elem(),
        );
    }
    dx
}

#[cube(launch_unchecked)]
fn spread_kernel<F: Float, N: Size>(
    dy: &[Vector<F, N>],
    dx: &mut [Vector<F, N>],
    count: usize,
    rows: usize,
    vectors: usize,
    share: f32,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < count {
        let source = dy[ABSOLUTE_POS / vectors / rows * vectors + ABSOLUTE_POS % vectors];
        let shared = Vector::<f32, N>::cast_from(source) * Vector::new(share);
        dx[ABSOLUTE_POS] = Vector::cast_from(shared);
    }
}

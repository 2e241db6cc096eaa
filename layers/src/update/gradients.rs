//! What happens to gradients before an update: summing over parts, clipping, and tests for values
//! that are not finite.

use burn::tensor::DType;
use cubecl::prelude::*;
use rayon::prelude::*;

use super::{UNSCALE, flag_unless_finite};
use crate::launch::{UNITS, cube_dim, cubes, threads};
use crate::memory::watch;
use crate::raw::Raw;
use crate::rows::{Lanes, across_row};

/// Sets the f32 `sum` to `factors[0] · sum + factors[1] · term`. A first factor of zero forgets the
/// sum, even if that is not finite. Both tensors are contiguous.
pub fn blend(sum: &mut Raw, term: &Raw, factors: &Raw) {
    assert!(sum.count() == term.count() && sum.dtype() == DType::F32 && factors.count() == 2);
    if !sum.is_gpu() {
        let (keep, gain) = (factors.slice::<f32>()[0], factors.slice::<f32>()[1]);
        let pairs = sum
            .slice_mut::<f32>()
            .par_iter_mut()
            .zip(term.slice::<f32>());
        let add = |(sum, term): (&mut f32, &f32)| {
            *sum = select(keep != 0.0, keep * *sum, 0.0) + gain * term
        };
        return watch::kernel(|| pairs.with_min_len(0x4000).for_each(add));
    }
    let width = sum.width(sum.count());
    let count = sum.count() / width;
    // SAFETY: both tensors have `count` vectors, and there are two factors.
    unsafe {
        blend_kernel::launch_unchecked(
            sum.client(),
            threads(count),
            cube_dim(),
            width,
            term.arg(),
            factors.arg(),
            sum.arg(),
            count,
            term.elem(),
        );
    }
}

#[cube(launch_unchecked)]
fn blend_kernel<F: Float, N: Size>(
    term: &[Vector<F, N>],
    factors: &[f32],
    sum: &mut [Vector<f32, N>],
    count: usize,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < count {
        let mut total = Vector::<f32, N>::cast_from(term[ABSOLUTE_POS]) * Vector::new(factors[1]);
        if factors[0] != 0.0f32 {
            total += sum[ABSOLUTE_POS] * Vector::new(factors[0]);
        }
        sum[ABSOLUTE_POS] = total;
    }
}

/// Sets the i32 `flag` if the contiguous f32 `tensor` has an element that is not finite.
pub fn flag_not_finite(tensor: &Raw, flag: &mut Raw) {
    assert_eq!(tensor.dtype(), DType::F32);
    if !tensor.is_gpu() {
        let flag = &mut flag.slice_mut::<i32>()[0];
        let is_spoilt =
            |part: &[f32]| !part.iter().fold(true, |all, value| all & value.is_finite());
        return watch::kernel(|| {
            *flag |= i32::from(tensor.slice().par_chunks(0x8000).any(is_spoilt))
        });
    }
    // SAFETY: the tensor has as many elements as the kernel is told, and the flag is not empty.
    unsafe {
        finite_kernel::launch_unchecked(
            tensor.client(),
            threads(tensor.count()),
            cube_dim(),
            tensor.arg(),
            Some(flag.arg()).into(),
            tensor.count(),
        );
    }
}

#[cube(launch_unchecked)]
fn finite_kernel(tensor: &[f32], flag: ComptimeOption<&mut [i32]>, count: usize) {
    let mut flag = flag;
    if ABSOLUTE_POS < count {
        flag_unless_finite(tensor[ABSOLUTE_POS], &mut flag);
    }
}

/// The factor that brings a gradient down to a norm of `limit`, as PyTorch's `clip_grad_norm_`.
#[cube]
fn clipping(squares: f32, limit: f32) -> f32 {
    let norm = f32::sqrt(squares) + 1e-6f32;
    select(norm <= limit, 1.0f32, limit / norm)
}

/// Takes the norm of all the contiguous `gradients` together, and changes the
/// [`coefficients`](super::Coefficients) to clip it to `limit`. On a GPU it also sets the i32
/// `overflow`, if the norm is not finite.
pub fn inspect(gradients: &[&Raw], coefficients: &mut Raw, limit: f32, overflow: Option<&Raw>) {
    if !coefficients.is_gpu() {
        let unscale = &mut coefficients.slice_mut::<f32>()[UNSCALE];
        return watch::kernel(|| {
            let square = |&value: &f32| f64::from(value * *unscale).powi(2);
            let squares = gradients
                .par_iter()
                .map(|gradient| gradient.slice().iter().map(square).sum());
            *unscale *= clipping(
                squares.collect::<Vec<f64>>().iter().sum::<f64>() as f32,
                limit,
            );
        });
    }
    // Each cube has a sum of its own, so that they add up in one order.
    let parts = |gradient: &&Raw| gradient.count().div_ceil(16 * UNITS).min(1024);
    let sums = coefficients.empty(&[gradients.iter().map(parts).sum()], DType::F32);
    let (client, lanes, mut offset) = (sums.client(), Lanes::new(&sums, 4 * UNITS), 0);
    for gradient in gradients {
        let width = gradient.width(gradient.count());
        // SAFETY: the gradient has as many vectors as the kernel is told, and each cube a sum.
        unsafe {
            squares_kernel::launch_unchecked(
                client,
                cubes(parts(gradient)),
                cube_dim(),
                width,
                gradient.arg(),
                coefficients.arg(),
                sums.arg(),
                gradient.count() / width,
                offset,
                lanes,
                gradient.elem(),
            );
        }
        offset += parts(gradient);
    }
    // SAFETY: `offset` sums were written, and the flag is a buffer, so not empty.
    unsafe {
        verdict_kernel::launch_unchecked(
            client,
            cubes(1),
            cube_dim(),
            sums.arg(),
            coefficients.arg(),
            overflow.map(Raw::arg).into(),
            offset,
            limit,
            lanes,
        );
    }
}

#[cube(launch_unchecked)]
fn squares_kernel<F: Float, N: Size>(
    gradient: &[Vector<F, N>],
    coefficients: &[f32],
    sums: &mut [f32],
    count: usize,
    offset: usize,
    #[comptime] lanes: Lanes,
    #[define(F)] _type: ElemType,
) {
    let mut sum = 0.0f32;
    for at in range_stepped(ABSOLUTE_POS, count, CUBE_COUNT * UNITS) {
        let values = Vector::<f32, N>::cast_from(gradient[at]) * Vector::new(coefficients[UNSCALE]);
        #[unroll]
        for lane in 0..N::value() {
            sum += values.extract(lane) * values.extract(lane);
        }
    }
    let sum = across_row(sum, lanes, false);
    if UNIT_POS == 0 {
        sums[offset + CUBE_POS] = sum;
    }
}

#[cube(launch_unchecked)]
fn verdict_kernel(
    sums: &[f32],
    coefficients: &mut [f32],
    overflow: ComptimeOption<&mut [i32]>,
    count: usize,
    limit: f32,
    #[comptime] lanes: Lanes,
) {
    let mut overflow = overflow;
    let mut sum = 0.0f32;
    for at in range_stepped(ABSOLUTE_POS, count, UNITS) {
        sum += sums[at];
    }
    let sum = across_row(sum, lanes, false);
    if UNIT_POS == 0 {
        coefficients[UNSCALE] *= clipping(sum, limit);
        flag_unless_finite(sum, &mut overflow);
    }
}

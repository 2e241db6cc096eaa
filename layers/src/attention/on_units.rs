//! Self-attention on [matrix units](crate::units). A plane holds a square's worth of tokens, and
//! those that they meet pass through shared memory.
//!
//! Sums in a square cannot be rescaled row by row. So the divisors are found first, and each pass
//! after that is the same: scores, a function of them, and a product with what was met.

use burn::tensor::DType;
use cubecl::cmma::Matrix;
use cubecl::prelude::*;

use super::Heads;
use super::sizes::{Sizes, Strip, TOKENS, arguments};
use crate::launch::Given;
use crate::quick::{exp, trade};
use crate::raw::Raw;
use crate::units::{
    self, OCTET, Octet, PLANE, SQUARE, factor, own_column, own_row, scratch, staged_at, staging,
    unpack, zero_square, zero_squares,
};

const THREADS: usize = TOKENS / SQUARE * PLANE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Job {
    Divisors,
    Result,
    /// Their gradient, and the means that the next job needs.
    Queries,
    /// Their gradient, and that of the values.
    Keys,
}

pub(super) fn can_run(h: Heads, qkv: &Raw) -> bool {
    let fits = h.size.is_multiple_of(SQUARE) && h.size <= 128;
    fits && h.context_row == 3 * h.width() && units::can_multiply(qkv)
}

pub(super) fn forward(h: Heads, qkv: &Raw, out: &Raw, divisors: &Raw) {
    for job in [Job::Divisors, Job::Result] {
        launch(job, h, qkv, None, divisors, out);
    }
}

pub(super) fn backward(h: Heads, [qkv, out, divisors, d_out]: [&Raw; 4], d_qkv: &Raw) {
    let means = d_qkv.empty(&divisors.shape(), DType::F32);
    for job in [Job::Queries, Job::Keys] {
        launch(job, h, qkv, Some([out, d_out, &means]), divisors, d_qkv);
    }
}

fn launch(job: Job, h: Heads, qkv: &Raw, back: Option<[&Raw; 3]>, divisors: &Raw, target: &Raw) {
    let (grid, sizes) = arguments(h, OCTET, job == Job::Keys);
    let [out, d_out, means] = [0, 1, 2].map(|number| back.map(|tensors| tensors[number].arg()));
    let given = Given::of([out.is_some(), d_out.is_some(), means.is_some()]);
    // SAFETY: the tensors have the sizes of `h`, to which the kernel clamps every token.
    unsafe {
        attention_kernel::launch_unchecked(
            qkv.client(),
            grid,
            CubeDim::new_1d(THREADS as u32),
            qkv.read_arg(),
            out.into(),
            d_out.into(),
            means.into(),
            divisors.arg(),
            target.arg(),
            sizes,
            given,
            job,
            qkv.elem(),
        );
    }
}

/// Copies [`TOKENS`] tokens from number `first` on.
#[cube]
fn stage<F: Float>(
    tensor: &[Octet<F>],
    strip: &Strip,
    first: usize,
    staged: &mut Shared<[Octet<F>]>,
    sizes: &Sizes,
) {
    #[unroll]
    for round in 0..comptime![TOKENS * sizes.size / THREADS] {
        let at = round * THREADS + UNIT_POS as usize;
        let (token, octet) = (at / sizes.size, at % sizes.size);
        staged[staged_at(token, octet * OCTET, comptime![sizes.size * OCTET])] =
            tensor[strip.at(first + token) + octet];
    }
}

/// This plane's tokens of what is staged.
#[cube]
fn own_squares<F: Float>(
    staged: &Shared<[Octet<F>]>,
    #[comptime] length: usize,
) -> Sequence<Matrix<F>> {
    let mut squares = Sequence::<Matrix<F>>::new();
    #[unroll]
    for i in 0..comptime![length / SQUARE] {
        squares.push(factor::<F>(
            staged,
            UNIT_POS as usize / PLANE * SQUARE,
            i * SQUARE,
            length,
            true,
            false,
        ));
    }
    squares
}

/// The products of this plane's tokens with the staged ones from `first` on.
#[cube]
fn scores<F: Float>(
    own: &Sequence<Matrix<F>>,
    staged: &Shared<[Octet<F>]>,
    first: usize,
    #[comptime] length: usize,
) -> Matrix<f32> {
    let sum = zero_square();
    #[unroll]
    for i in 0..comptime![length / SQUARE] {
        cmma::execute(
            own.index(i),
            &factor::<F>(staged, first, i * SQUARE, length, false, true),
            &sum,
            &sum,
        );
    }
    sum
}

/// Adds the staged tokens from `first` on to `sums`, each times its weight. The threads of the plane
/// hold the `weights` of a square, and put them together in `packed`.
#[cube]
fn blend<F: Float>(
    sums: &Sequence<Matrix<f32>>,
    weights: Octet<f32>,
    packed: &mut Shared<[Octet<F>]>,
    staged: &Shared<[Octet<F>]>,
    first: usize,
    #[comptime] length: usize,
) {
    let corner = UNIT_POS as usize / PLANE * SQUARE;
    packed[staged_at(corner + own_row(), own_column(), SQUARE)] = Vector::cast_from(weights);
    sync_plane();
    let weights = factor::<F>(&*packed, corner, 0, SQUARE, true, false);
    sync_plane();
    #[unroll]
    for i in 0..comptime![length / SQUARE] {
        let others = factor::<F>(staged, first, i * SQUARE, length, false, false);
        cmma::execute(&weights, &others, sums.index(i), sums.index(i));
    }
}

#[cube(launch_unchecked)]
#[allow(
    clippy::collapsible_if,
    reason = "the outer tests are made at compile time"
)]
fn attention_kernel<F: Float>(
    qkv: &[Octet<F>],
    out: ComptimeOption<&[Octet<F>]>,
    d_out: ComptimeOption<&[Octet<F>]>,
    means: ComptimeOption<&mut [f32]>,
    divisors: &mut [f32],
    target: &mut [Octet<F>],
    sizes: &Sizes,
    #[comptime] _given: Given,
    #[comptime] job: Job,
    #[define(F)] _type: ElemType,
) {
    let (length, of_keys) = comptime![(sizes.size * OCTET, job == Job::Keys)];
    let mut means = means;
    // One pair gives the scores, and the other the gradients of their weights.
    let mut met = staging::<F>(TOKENS, length);
    let mut met_second = staging::<F>(TOKENS, length);
    let mut packed = staging::<F>(TOKENS, SQUARE);
    let mut scratch = scratch(comptime![THREADS / PLANE]);
    let (corner, row) = (sizes.first_token(), sizes.head() * sizes.queries);
    let token = corner + UNIT_POS as usize / PLANE * SQUARE + own_row();
    let own_strip = sizes.part(comptime![usize::from(of_keys)], 3);
    let (values, results) = (sizes.part(2, 3), sizes.part(0, 1));

    stage(qkv, &own_strip, corner, &mut met, sizes);
    let mut own_mean = 0.0f32;
    if of_keys {
        stage(qkv, &values, corner, &mut met_second, sizes);
    } else if comptime![job == Job::Queries] {
        stage(d_out.unwrap(), &results, corner, &mut met_second, sizes);
        let mut products = Octet::<f32>::new(0.0);
        #[unroll]
        for i in 0..comptime![sizes.size / 2] {
            let at = results.at(token) + 2 * i + own_column() / OCTET;
            products += Octet::<f32>::cast_from(out.unwrap()[at])
                * Octet::<f32>::cast_from(d_out.unwrap()[at]);
        }
        #[unroll]
        for lane in 0..OCTET {
            own_mean += products.extract(lane);
        }
        own_mean += trade(own_mean, 1u32);
    }
    sync_cube();
    let own = own_squares::<F>(&met, length);
    let own_second = own_squares::<F>(&met_second, length);
    let sums = zero_squares(comptime![length / SQUARE]);
    let value_sums = zero_squares(comptime![length / SQUARE]);
    let own_divisor = divisors[row + token.min(sizes.queries - 1)];
    let mut top = f32::MIN.runtime();
    let mut divisor = 0.0f32;

    let start = corner * comptime![usize::from(of_keys && sizes.causal)];
    let end = if of_keys {
        sizes.queries
    } else {
        sizes.horizon()
    };
    for first in range_stepped(start, end, TOKENS) {
        sync_cube();
        stage(
            qkv,
            &sizes.part(comptime![usize::from(!of_keys)], 3),
            first,
            &mut met,
            sizes,
        );
        if of_keys {
            stage(d_out.unwrap(), &results, first, &mut met_second, sizes);
        } else if comptime![job != Job::Divisors] {
            stage(qkv, &values, first, &mut met_second, sizes);
        }
        sync_cube();
        for near in range_stepped(0usize, TOKENS.runtime().min(end - first), SQUARE) {
            let mut weights = unpack(&scores::<F>(&own, &met, near, length), &mut scratch);
            let mut centres = Octet::<f32>::new(own_mean);
            let earlier = top;
            #[unroll]
            for lane in 0..OCTET {
                let other = first + near + own_column() + lane;
                let mut score = weights.extract(lane) * sizes.scale;
                let sees = if of_keys {
                    sizes.sees(other, token)
                } else {
                    sizes.sees(token, other)
                };
                if comptime![job == Job::Divisors] {
                    score = select(sees, score, f32::MIN);
                    top = f32::max(top, score);
                } else if of_keys {
                    let at = row + other.min(sizes.queries - 1);
                    #[comptime]
                    if let ComptimeOption::Some(means) = &mut means {
                        centres.insert(lane, means[at]);
                    }
                    score = select(sees, exp(score - divisors[at]), 0.0f32);
                } else {
                    score = select(sees, exp(score - own_divisor), 0.0f32);
                }
                weights.insert(lane, score);
            }
            if comptime![job == Job::Divisors] {
                divisor *= exp(earlier - top);
                #[unroll]
                for lane in 0..OCTET {
                    divisor += exp(weights.extract(lane) - top);
                }
            } else if comptime![job == Job::Result] {
                blend::<F>(&sums, weights, &mut packed, &met_second, near, length);
            } else {
                let d_weights = unpack(
                    &scores::<F>(&own_second, &met_second, near, length),
                    &mut scratch,
                );
                blend::<F>(
                    &sums,
                    weights * (d_weights - centres),
                    &mut packed,
                    &met,
                    near,
                    length,
                );
                if of_keys {
                    blend::<F>(&value_sums, weights, &mut packed, &met_second, near, length);
                }
            }
        }
    }

    let writes = sizes.owns(token);
    if comptime![job == Job::Divisors] {
        let highest = f32::max(top, trade(top, 1u32));
        divisor *= exp(top - highest);
        divisor += trade(divisor, 1u32);
        if writes && own_column() == 0 {
            divisors[row + token] = highest + f32::ln(divisor);
        }
    } else {
        let is_result = comptime![job == Job::Result];
        let first = if is_result {
            results.at(token)
        } else {
            own_strip.at(token)
        };
        let scale = Octet::<f32>::new(if is_result {
            1.0f32.runtime()
        } else {
            sizes.scale
        });
        #[unroll]
        for i in 0..comptime![length / SQUARE] {
            let (octet, found) = (
                2 * i + own_column() / OCTET,
                unpack(sums.index(i), &mut scratch),
            );
            if writes {
                target[first + octet] = Vector::cast_from(found * scale);
            }
            if of_keys {
                let found = unpack(value_sums.index(i), &mut scratch);
                if writes {
                    target[values.at(token) + octet] = Vector::cast_from(found);
                }
            }
        }
    }
    #[comptime]
    if let ComptimeOption::Some(means) = &mut means {
        if comptime![job == Job::Queries] {
            if writes && own_column() == 0 {
                means[row + token] = own_mean;
            }
        }
    }
}

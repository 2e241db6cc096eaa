//! Attention on any GPU, in f32. A few threads hold a few tokens of one head in registers,
//! and the tokens that those meet pass through shared memory a tile at a time.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::Heads;
use super::held::Held;
use super::sizes::{self, Sizes, SizesLaunch, Strip};
use super::split;
use super::team::{Team, is_busy, met_token, own_token, row_at};
use crate::quick::exp;
use crate::raw::Raw;
use crate::rows::gathered;

/// How far a score may pass the one that its weights are relative to.
const HEADROOM: f32 = 8.0;

/// `room` is how many features a thread can hold of each of its tensors.
fn arguments(
    h: Heads,
    qkv: &Raw,
    room: usize,
    of_keys: bool,
) -> (CubeCount, usize, SizesLaunch, Team) {
    let width = qkv.width(h.size).min(4);
    let team = match width == 4 && split::can_run(qkv, h.size) {
        true => Team::split(h.size),
        false => Team::new(qkv, h.size, width, room),
    };
    let (grid, sizes) = sizes::arguments(h, width, of_keys);
    (grid, width, sizes, team)
}

pub(super) fn forward(h: Heads, qkv: &Raw, context: &Raw, out: &Raw, divisors: &Raw) {
    let (grid, width, sizes, team) = arguments(h, qkv, 64, false);
    // SAFETY: the tensors have the sizes of `h`, to which the kernel clamps every token.
    unsafe {
        forward_kernel::launch_unchecked(
            qkv.client(),
            grid,
            CubeDim::new_1d(team.in_cube() as u32),
            width,
            qkv.read_arg(),
            context.read_arg(),
            out.arg(),
            divisors.arg(),
            sizes,
            team,
            qkv.elem(),
        );
    }
}

pub(super) fn backward(h: Heads, inputs: [&Raw; 4], d_qkv: &Raw) {
    let means = d_qkv.empty(&inputs[2].shape(), DType::F32);
    // The queries' pass comes first, since it leaves the means for that of the keys and values.
    for of_keys in [false, true] {
        let (grid, width, sizes, team) = arguments(h, d_qkv, 32, of_keys);
        let [qkv, out, divisors, d_out] = inputs.map(Raw::read_arg);
        // SAFETY: as in `forward`.
        unsafe {
            backward_kernel::launch_unchecked(
                d_qkv.client(),
                grid,
                CubeDim::new_1d(team.in_cube() as u32),
                width,
                qkv,
                out,
                divisors,
                d_out,
                means.arg(),
                d_qkv.arg(),
                sizes,
                team,
                d_qkv.elem(),
            );
        }
    }
}

#[cube]
fn stage<F: Float, N: Size>(
    tensor: &[Vector<F, N>],
    strip: &Strip,
    first: usize,
    tile: &mut Shared<[Vector<f32, N>]>,
    sizes: &Sizes,
    #[comptime] team: Team,
) {
    let (count, threads) = comptime![(sizes.tile * sizes.size, team.in_cube())];
    #[unroll]
    for round in 0..comptime![count.div_ceil(threads)] {
        let at = (round * threads + UNIT_POS as usize) % count;
        let value = tensor[strip.at(first + at / sizes.size) + at % sizes.size];
        if round * threads + (UNIT_POS as usize) < count {
            tile[row_at(at / sizes.size, team) + at % sizes.size] = Vector::cast_from(value);
        }
    }
}

#[cube(launch_unchecked)]
fn forward_kernel<F: Float, N: Size>(
    qkv: &[Vector<F, N>],
    context: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    divisors: &mut [f32],
    sizes: &Sizes,
    #[comptime] team: Team,
    #[define(F)] _type: ElemType,
) {
    let mut keys = Shared::<[Vector<f32, N>]>::new_slice(comptime![sizes.tile * team.row()]);
    let mut values = Shared::<[Vector<f32, N>]>::new_slice(comptime![sizes.tile * team.row()]);
    let queries = Held::<N>::load(qkv, &sizes.part(0, 3), sizes.scale, sizes, team);
    let mut sums = Held::<N>::zeros(team);
    let mut tops = Array::<f32>::new(team.tokens);
    let mut totals = Array::<f32>::new(team.tokens);
    #[unroll]
    for token in 0..team.tokens {
        tops[token] = -1e30f32;
        totals[token] = 0.0f32;
    }
    for first in range_stepped(0usize, sizes.horizon(), sizes.tile) {
        stage(context, &sizes.context(2), first, &mut keys, sizes, team);
        stage(context, &sizes.context(1), first, &mut values, sizes, team);
        sync_cube();
        let count = select(
            is_busy(sizes, team),
            (sizes.horizon() - first).min(sizes.tile),
            0,
        );
        for near in range_stepped(0usize, count, comptime![team.step()]) {
            let mut weights = queries.scores(&keys, near);
            // Before any branch, so that their sums overlap.
            let mut highest = Array::<f32>::new(team.tokens);
            #[unroll]
            for token in 0..team.tokens {
                let (query, mut top) = (own_token(token, sizes, team), -3e30f32.runtime());
                #[unroll]
                for column in 0..team.columns {
                    let at = token * team.columns + column;
                    let sees = sizes.sees(query, first + near + met_token(column, team));
                    weights[at] = select(sees, weights[at], -3e30f32);
                    top = top.max(weights[at]);
                }
                highest[token] = gathered(top, true, comptime![team.spread()]);
            }
            #[unroll]
            for token in 0..team.tokens {
                if highest[token] > tops[token] + HEADROOM {
                    let keep = exp(tops[token] - highest[token]);
                    sums.scale(token, keep);
                    totals[token] *= keep;
                    tops[token] = highest[token];
                }
            }
            #[unroll]
            for at in 0..comptime![team.tokens * team.columns] {
                weights[at] = exp(weights[at] - tops[at / team.columns]);
                totals[at / team.columns] += weights[at];
            }
            sums.blend(&weights, &values, near);
        }
        sync_cube();
    }
    #[unroll]
    for token in 0..team.tokens {
        let query = own_token(token, sizes, team);
        let total = gathered(totals[token], false, comptime![team.spread()]);
        if sizes.owns(query) {
            sums.store(token, out, sizes.part(0, 1).at(query), 1.0 / total);
            if (UNIT_POS as usize).is_multiple_of(team.threads) {
                divisors[sizes.head() * sizes.queries + query] = tops[token] + f32::ln(total);
            }
        }
    }
}

/// A team's tokens are queries that meet keys and values, or with `of_keys` the other way round.
#[cube(launch_unchecked)]
fn backward_kernel<F: Float, N: Size>(
    qkv: &[Vector<F, N>],
    out: &[Vector<F, N>],
    divisors: &[f32],
    d_out: &[Vector<F, N>],
    means: &mut [f32],
    d_qkv: &mut [Vector<F, N>],
    sizes: &Sizes,
    #[comptime] team: Team,
    #[define(F)] _type: ElemType,
) {
    let of_keys = comptime![sizes.of_keys];
    // One pair gives the scores, and the other the gradients of their weights.
    let mut tile = Shared::<[Vector<f32, N>]>::new_slice(comptime![sizes.tile * team.row()]);
    let mut second_tile = Shared::<[Vector<f32, N>]>::new_slice(comptime![sizes.tile * team.row()]);
    let own_part = sizes.part(comptime![usize::from(of_keys)], 3);
    let met_part = sizes.part(comptime![usize::from(!of_keys)], 3);
    let (values, results) = (sizes.part(2, 3), sizes.part(0, 1));
    let own = Held::<N>::load(qkv, &own_part, sizes.scale, sizes, team);
    let own_second = if of_keys {
        Held::<N>::load(qkv, &values, 1.0f32, sizes, team)
    } else {
        Held::<N>::load(d_out, &results, 1.0f32, sizes, team)
    };
    let (row, last) = (sizes.head() * sizes.queries, sizes.queries - 1);
    let mut own_means = Array::<f32>::new(team.tokens);
    let mut own_divisors = Array::<f32>::new(team.tokens);
    if comptime![!of_keys] {
        let outputs = Held::<N>::load(out, &results, 1.0f32, sizes, team);
        #[unroll]
        for token in 0..team.tokens {
            own_means[token] = own_second.dot(token, &outputs.of(token));
            own_divisors[token] = divisors[row + own_token(token, sizes, team).min(last)];
        }
    }
    let mut sums = Held::<N>::zeros(team);
    let mut value_sums = Held::<N>::zeros(team);
    let start = sizes.first_token() * comptime![usize::from(of_keys && sizes.causal)];
    let end = if of_keys {
        sizes.queries
    } else {
        sizes.horizon()
    };
    for first in range_stepped(start, end, sizes.tile) {
        stage(qkv, &met_part, first, &mut tile, sizes, team);
        if of_keys {
            stage(d_out, &results, first, &mut second_tile, sizes, team);
        } else {
            stage(qkv, &values, first, &mut second_tile, sizes, team);
        }
        sync_cube();
        let count = select(is_busy(sizes, team), (end - first).min(sizes.tile), 0);
        for near in range_stepped(0usize, count, comptime![team.step()]) {
            let mut weights = own.scores(&tile, near);
            let mut d_scores = own_second.scores(&second_tile, near);
            #[unroll]
            for at in 0..comptime![team.tokens * team.columns] {
                let token = at / team.columns;
                let mine = own_token(token, sizes, team);
                let theirs = first + near + met_token(at % team.columns, team);
                let (sees, divisor, mean) = if of_keys {
                    let query = row + theirs.min(last);
                    (sizes.sees(theirs, mine), divisors[query], means[query])
                } else {
                    (
                        sizes.sees(mine, theirs),
                        own_divisors[token],
                        own_means[token],
                    )
                };
                weights[at] = exp(select(sees, weights[at] - divisor, -1e30f32));
                d_scores[at] = weights[at] * (d_scores[at] - mean);
            }
            sums.blend(&d_scores, &tile, near);
            if of_keys {
                value_sums.blend(&weights, &second_tile, near);
            }
        }
        sync_cube();
    }
    #[unroll]
    for token in 0..team.tokens {
        let mine = own_token(token, sizes, team);
        if sizes.owns(mine) {
            sums.store(token, d_qkv, own_part.at(mine), sizes.scale);
            if of_keys {
                value_sums.store(token, d_qkv, values.at(mine), 1.0f32);
            } else if (UNIT_POS as usize).is_multiple_of(team.threads) {
                means[row + mine] = own_means[token];
            }
        }
    }
}

//! Products in f32 on the matrix units of NVIDIA's cards, which round their factors to TF32. Each
//! factor is split into its first 11 bits and the rest, and three products give it to within 2⁻²⁰
//! of its size. PyTorch's attention does the same.
//!
//! A warp holds 16 tokens, two in each team of four threads, and meets eight at a time. Which token
//! or feature stands in which row is free to choose, so one product's result lies in the registers
//! where the next wants its factor.

use burn::tensor::DType;
use cubecl::cmma::MmaDefinition;
use cubecl::ir::features::MmaConfig;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use cubecl_common::tf32;

use super::team::{Team, place, row_at};
use crate::raw::Raw;

/// For heads of `size` features.
pub(super) fn can_run(qkv: &Raw, size: usize) -> bool {
    let (properties, tf32) = (qkv.client().properties(), ElemType::Float(FloatKind::TF32));
    let config = MmaConfig {
        a_type: tf32,
        b_type: tf32,
        cd_type: ElemType::Float(FloatKind::F32),
        m: 16,
        n: 8,
        k: 8,
    };
    qkv.dtype() == DType::F32
        && size.is_multiple_of(32)
        && size <= 128
        && matches!(qkv.gpu().device, burn_cubecl::CubeDevice::Cuda(_))
        && properties.features.matmul.mma.contains(&config)
}

/// A thread's part of a result: its two columns, for each of its team's tokens.
type Sums = Array<Vector<f32, Const<2>>>;

/// A thread's registers of a factor, in the order of PTX's `mma.m16n8k8`.
#[derive(CubeType)]
struct Factor {
    /// The bits that TF32 has.
    first: Array<Vector<tf32, Const<1>>>,
    rest: Array<Vector<tf32, Const<1>>>,
}

#[cube]
impl Factor {
    fn new(#[comptime] registers: usize) -> Factor {
        Factor {
            first: Array::new(registers),
            rest: Array::new(registers),
        }
    }

    fn set(&mut self, #[comptime] register: usize, value: f32) {
        let first = f32::reinterpret(u32::reinterpret(value) & 0xffff_e000u32);
        self.first[register] = Vector::<tf32, Const<1>>::reinterpret(first);
        self.rest[register] = Vector::<tf32, Const<1>>::reinterpret(value - first);
    }

    /// From two columns, each of the first token and of the second.
    fn left(a: f32, b: f32, c: f32, d: f32) -> Factor {
        let mut factor = Factor::new(4usize);
        factor.set(0usize, a);
        factor.set(1usize, b);
        factor.set(2usize, c);
        factor.set(3usize, d);
        factor
    }

    /// From two rows of the column that this thread [supplies](supplied).
    fn right(upper: f32, lower: f32) -> Factor {
        let mut factor = Factor::new(2usize);
        factor.set(0usize, upper);
        factor.set(1usize, lower);
        factor
    }

    /// Adds the product with `right` to `sums`, the small terms first.
    fn multiply(&self, right: &Factor, sums: &mut Sums) {
        let units = MmaDefinition::<tf32, tf32, f32>::new(16usize, 8usize, 8usize);
        units.execute_inplace(&self.rest, &right.first, sums);
        units.execute_inplace(&self.first, &right.rest, sums);
        units.execute_inplace(&self.first, &right.first, sums);
    }
}

#[cube]
fn zeros(#[comptime] count: usize) -> Sequence<Sums> {
    let mut all = Sequence::<Sums>::new();
    #[unroll]
    for _ in 0..count {
        let mut sums = Sums::new(2usize);
        sums[0] = Vector::new(0.0);
        sums[1] = Vector::new(0.0);
        all.push(sums);
    }
    all
}

/// The column of the right factor that this thread supplies. In this order, thread `t` of a team gets
/// columns `t` and `t + 4` of the result, and no two threads read one bank at once.
#[cube]
fn supplied() -> usize {
    let team = UNIT_POS as usize % 32 / 4;
    team / 2 + team % 2 * 4
}

/// As [`Held::scores`](super::held::Held::scores).
#[cube]
pub(super) fn scores<N: Size>(
    held: &Array<Vector<f32, N>>,
    tile: &Shared<[Vector<f32, N>]>,
    near: usize,
    scores: &mut Array<f32>,
    #[comptime] team: Team,
) {
    // Each half of a vector has its own sums, so that their products need not wait for each other.
    let mut sums = zeros(team.columns);
    let start = row_at(near + supplied(), team) + place(0usize, team);
    #[unroll]
    for vector in 0..team.vectors {
        let (first, second) = (held[vector], held[team.vectors + vector]);
        #[unroll]
        for half in 0..2usize {
            let (a, b) = comptime![(2 * half, 2 * half + 1)];
            let left = Factor::left(
                first.extract(a),
                second.extract(a),
                first.extract(b),
                second.extract(b),
            );
            #[unroll]
            for eight in 0..comptime![team.columns / 2] {
                let met = tile[start + comptime![8 * eight * team.row() + 4 * vector]];
                let right = Factor::right(met.extract(a), met.extract(b));
                left.multiply(&right, sums.index_mut(comptime![2 * eight + half]));
            }
        }
    }
    #[unroll]
    for at in 0..comptime![team.tokens * team.columns / 2] {
        let (token, eight) = comptime![(at / (team.columns / 2), at % (team.columns / 2))];
        let pair = sums.index(2 * eight)[token] + sums.index(2 * eight + 1)[token];
        scores[2 * at] = pair.extract(0usize);
        scores[2 * at + 1] = pair.extract(1usize);
    }
}

/// As [`Held::blend`](super::held::Held::blend).
#[cube]
pub(super) fn blend<N: Size>(
    held: &mut Array<Vector<f32, N>>,
    weights: &Array<f32>,
    tile: &Shared<[Vector<f32, N>]>,
    near: usize,
    #[comptime] team: Team,
) {
    let mut lefts = Sequence::<Factor>::new();
    #[unroll]
    for eight in 0..comptime![team.columns / 2] {
        let (a, b) = comptime![(2 * eight, team.columns + 2 * eight)];
        lefts.push(Factor::left(
            weights[a],
            weights[b],
            weights[a + 1],
            weights[b + 1],
        ));
    }
    let start = row_at(near + place(0usize, team), team) + supplied();
    #[unroll]
    for pair in 0..comptime![team.vectors / 2] {
        // The units round towards zero, so a long sum must not stay in them.
        let mut sums = zeros(4usize);
        #[unroll]
        for eight in 0..comptime![team.columns / 2] {
            let upper = tile[start + comptime![8 * eight * team.row() + 8 * pair]];
            let lower = tile[start + comptime![(8 * eight + 4) * team.row() + 8 * pair]];
            #[unroll]
            for lane in 0..4usize {
                let right = Factor::right(upper.extract(lane), lower.extract(lane));
                lefts.index(eight).multiply(&right, sums.index_mut(lane));
            }
        }
        #[unroll]
        for at in 0..4usize {
            let (token, column) = comptime![(at / 2, at % 2)];
            let mut gain = Vector::<f32, N>::new(0.0);
            #[unroll]
            for lane in 0..4usize {
                gain.insert(lane, sums.index(lane)[token].extract(column));
            }
            held[token * team.vectors + 2 * pair + column] += gain;
        }
    }
}

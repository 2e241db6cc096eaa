//! Optimiser state in a byte for each value.
//!
//! Sixteen neighbours share a bf16 scale for each moment. The first moment's levels are spaced as
//! squares and the second's as fourth powers, so that small values keep their size. A 16-bit weight
//! has a byte that places its master between it and its neighbours. Every byte is rounded up or
//! down at random, in proportion, so that changes smaller than a level still add up.

use burn::tensor::{DType, Shape, TensorData};
use cubecl::prelude::*;
use rayon::prelude::*;

use super::{Controls, Rule, Slot, advance, flag_unless_finite, has_failed, is_held};
use crate::hash::{scramble, scramble_on_cpu};
use crate::launch::{Given, cube_dim, threads};
use crate::memory::watch;
use crate::raw::Raw;
use crate::simd::widened;

const BLOCK: usize = 16;
const WORDS: usize = BLOCK / 4;
const EXPONENT: u32 = 0x7f80_0000;

/// The tensor with a byte for each element of `shape`.
pub(super) fn bytes(shape: &Shape) -> (Shape, DType) {
    (
        [shape.num_elements().div_ceil(BLOCK) * WORDS].into(),
        DType::U32,
    )
}

/// The tensor with both scales of each block.
pub(super) fn scales(shape: &Shape) -> (Shape, DType) {
    ([shape.num_elements().div_ceil(BLOCK)].into(), DType::U32)
}

/// The share of the scale that `level` stands for.
#[cube]
#[inline(always)]
fn share(level: f32, #[comptime] second: bool) -> f32 {
    let root = level * comptime![if second { 1.0f32 / 255.0 } else { 1.0 / 127.0 }];
    let mut share = root * root;
    if second {
        share *= share;
    }
    share
}

/// A byte holds the second moment's level, or the first's and its sign.
#[cube]
#[inline(always)]
fn moment(byte: u32, scale: f32, #[comptime] second: bool) -> f32 {
    let level = byte & comptime![if second { 255u32 } else { 127 }];
    share(level as f32, second) * select(level == byte, scale, -scale)
}

/// Undoes [`moment`], as a whole number. `noise` is from 0 to below 1.
#[cube]
#[inline(always)]
fn code_of(value: f32, scale: f32, noise: f32, #[comptime] second: bool) -> f32 {
    let top = comptime![if second { 255.0f32 } else { 127.0 }];
    let wanted = f32::abs(value) / f32::max(scale, 1e-37f32);
    let mut root = f32::sqrt(wanted);
    if second {
        root = f32::sqrt(root);
    }
    let level = f32::min(f32::floor(root * top), top - 1.0f32);
    let (below, above) = (share(level, second), share(level + 1.0f32, second));
    let level = level + select(noise * (above - below) < wanted - below, 1.0f32, 0.0f32);
    // A second moment of zero beside a first that is not would make a step without bound.
    select(second && level == 0.0f32, 1.0f32, level) + select(value < 0.0f32, 128.0f32, 0.0f32)
}

#[cube]
fn byte_of(value: f32, scale: f32, noise: f32, #[comptime] second: bool) -> u32 {
    code_of(value, scale, noise, second) as u32
}

/// The bf16 that is no less than the f32 with these bits.
#[cube]
fn scale_of(bits: u32) -> u32 {
    (bits + 0xffff) >> 16
}

/// The distance between the 16-bit floats from `power` of two on.
#[cube]
fn spacing(power: f32, #[comptime] bf16: bool) -> f32 {
    let least = comptime![if bf16 {
        2f32.powi(-100)
    } else {
        2f32.powi(-14)
    }];
    f32::max(power, least) * comptime![if bf16 { 1.0f32 / 128.0 } else { 1.0 / 1024.0 }]
}

/// By arithmetic, since a shader compiler may drop a cast and its inverse.
#[cube]
fn nearest(master: f32, spacing: f32) -> f32 {
    f32::floor(master / spacing + 0.5f32) * spacing
}

#[cube]
fn correction(byte: u32, spacing: f32) -> f32 {
    (byte as f32 - 128.0f32) * (spacing / 256.0f32)
}

/// Undoes [`correction`].
#[cube]
fn byte_for(correction: f32, spacing: f32, noise: f32) -> u32 {
    f32::min(
        f32::floor(correction / spacing * 256.0f32 + 128.0f32 + noise),
        255.0f32,
    ) as u32
}

/// The lower half of `bits`, from 0 to below 1.
#[cube]
#[inline(always)]
fn noise(bits: u32) -> f32 {
    (bits & 0xffff) as f32 / 65536.0f32
}

#[cube]
fn spacing_at(value: f32, #[comptime] bf16: bool) -> f32 {
    spacing(f32::reinterpret(u32::reinterpret(value) & EXPONENT), bf16)
}

fn spacing_on_cpu(value: f32, dtype: DType) -> f32 {
    spacing(
        f32::from_bits(value.to_bits() & EXPONENT),
        dtype == DType::BF16,
    )
}

/// The 16-bit weights and their bytes.
pub(super) fn encode(master: &TensorData, dtype: DType) -> [TensorData; 2] {
    let words = bytes(master.shape()).0;
    let mut rest = vec![0u32; words.num_elements()];
    let pairs = super::format::floats(master)
        .par_iter()
        .zip(bytemuck::cast_slice_mut::<u32, u8>(&mut rest));
    let weights = pairs.map(|(&master, byte)| {
        let weight = nearest(master, spacing_on_cpu(master, dtype));
        *byte = byte_for(master - weight, spacing_on_cpu(weight, dtype), 0.5) as u8;
        weight
    });
    let weights = TensorData::new(weights.collect(), master.shape().clone());
    [weights.convert_dtype(dtype), TensorData::new(rest, words)]
}

/// Undoes [`encode`].
pub(super) fn decode(weights: &TensorData, rest: &TensorData) -> Vec<f32> {
    let pairs = weights.iter::<f32>().zip(rest.as_bytes());
    let spacing = |weight| spacing_on_cpu(weight, weights.dtype());
    pairs
        .map(|(weight, &byte)| weight + correction(byte.into(), spacing(weight)))
        .collect()
}

impl Slot {
    pub(super) fn update_compact(&mut self, gradient: &Raw, controls: Controls, decays: bool) {
        let key = controls.key.expect("a compact slot is given a key");
        let scales = self.scales.as_ref().expect("a compact slot has scales");
        let width = gradient.width(gradient.count()).min(4);
        // SAFETY: the gradient is as large as the weight, and `Format::slot` checked the rest.
        unsafe {
            update_kernel::launch_unchecked(
                gradient.client(),
                threads(scales.count()),
                cube_dim(),
                width,
                gradient.read_arg(),
                controls.coefficients.arg(),
                key.read_arg(),
                self.weight.arg(),
                self.first.arg(),
                scales.arg(),
                self.second.as_ref().map(Raw::arg).into(),
                self.rest.as_ref().map(Raw::arg).into(),
                controls.hold.map(Raw::arg).into(),
                controls.fault.as_deref().map(Raw::arg).into(),
                gradient.count(),
                u32::from(decays),
                self.given(&controls),
                self.format.dtype == DType::BF16,
                self.format.rule,
                [self.weight.elem(), gradient.elem()],
            );
        }
    }

    pub(super) fn update_compact_on_cpu(
        &mut self,
        gradient: &[f32],
        k: &[f32; 11],
        key: [u32; 2],
        decays: bool,
    ) {
        fn blocks(tensor: &mut Raw) -> &mut [[u8; BLOCK]] {
            bytemuck::cast_slice_mut(tensor.slice_mut::<u32>())
        }
        let (rule, scales) = (self.format.rule, self.scales.as_mut());
        let scales = scales
            .expect("a compact slot has scales")
            .slice_mut::<u32>();
        let (weights, firsts) = (self.weight.slice_mut::<f32>(), blocks(&mut self.first));
        let seconds = self.second.as_mut().map(blocks);
        watch::kernel(|| {
            let mut unused = vec![[0; BLOCK]; if seconds.is_some() { 0 } else { scales.len() }];
            let all = (
                weights.par_chunks_mut(BLOCK),
                gradient.par_chunks(BLOCK),
                firsts,
                seconds.unwrap_or(&mut unused),
                scales,
            );
            let all = all.into_par_iter().enumerate().with_min_len(256);
            all.for_each(|(block, (weights, gradient, firsts, seconds, scales))| {
                widened!({
                    let bytes = [firsts, seconds];
                    let moments =
                        advance_block(weights, gradient, &bytes, *scales, k, decays, rule);
                    *scales = round_block(moments, bytes, block, key);
                })
            });
        });
    }
}

#[inline(always)]
fn unpack(scales: u32) -> [f32; 2] {
    [scales << 16, scales & 0xffff_0000].map(f32::from_bits)
}

/// Updates a block's weights, and gives its moments. Loops over a whole block vectorise.
#[inline(always)]
fn advance_block(
    weights: &mut [f32],
    gradient: &[f32],
    [firsts, seconds]: &[&mut [u8; BLOCK]; 2],
    scales: u32,
    k: &[f32; 11],
    decays: bool,
    rule: Rule,
) -> [[f32; BLOCK]; 2] {
    let whole = |part: &[f32]| {
        let padded = || std::array::from_fn(|i| part.get(i).copied().unwrap_or(0.0));
        <[f32; BLOCK]>::try_from(part).unwrap_or_else(|_| padded())
    };
    let (mut w, g, old) = (whole(weights), whole(gradient), unpack(scales));
    let mut moments = [[0.0; BLOCK]; 2];
    for i in 0..BLOCK {
        let m = moment(firsts[i].into(), old[0], false);
        let s = moment(seconds[i].into(), old[1], true);
        (w[i], moments[0][i], moments[1][i]) = advance((w[i], m, s), g[i], k, decays, rule);
    }
    match <&mut [f32; BLOCK]>::try_from(&mut *weights) {
        Ok(weights) => *weights = w,
        Err(_) => {
            weights.copy_from_slice(&w[..weights.len()]);
            (moments.iter_mut()).for_each(|moment| moment[weights.len()..].fill(0.0));
        }
    }
    moments
}

/// Stores the moments of block number `block` as bytes, and gives their scales.
#[inline(always)]
fn round_block(
    moments: [[f32; BLOCK]; 2],
    [firsts, seconds]: [&mut [u8; BLOCK]; 2],
    block: usize,
    key: [u32; 2],
) -> u32 {
    // Sizes are in the order of their bits.
    let mut tops = [0; 2];
    for (top, moment) in tops.iter_mut().zip(&moments) {
        for value in moment {
            *top = value.abs().to_bits().max(*top);
        }
    }
    let scales = scale_of(tops[0]) | scale_of(tops[1]) << 16;
    // From 2²³ on, a float's last bits count whole numbers. A cast would not vectorise.
    let byte = |code: f32| (code + 8_388_608.0).to_bits() as u8;
    let (new, mut bytes) = (unpack(scales), [[0; BLOCK]; 2]);
    for i in 0..BLOCK {
        let bits = scramble_on_cpu(scramble_on_cpu((block * BLOCK + i) as u32 ^ key[0]) ^ key[1]);
        bytes[0][i] = byte(code_of(moments[0][i], new[0], noise(bits), false));
        bytes[1][i] = byte(code_of(moments[1][i], new[1], noise(bits >> 16), true));
    }
    [*firsts, *seconds] = bytes;
    scales
}

/// Byte number `i` of a block, from its word.
#[cube]
fn byte_at(word: u32, #[comptime] i: usize) -> u32 {
    (word >> comptime![8 * (i as u32 % 4)]) & 255
}

/// Each thread takes a block.
#[cube(launch_unchecked)]
fn update_kernel<F: Float, G: Float, N: Size>(
    gradient: &[Vector<G, N>],
    coefficients: &[f32],
    key: &[u32],
    weight: &mut [Vector<F, N>],
    first: &mut [u32],
    scales: &mut [u32],
    second: ComptimeOption<&mut [u32]>,
    rest: ComptimeOption<&mut [u32]>,
    hold: ComptimeOption<&[i32]>,
    fault: ComptimeOption<&mut [i32]>,
    count: usize,
    decays: u32,
    #[comptime] _given: Given,
    #[comptime] bf16: bool,
    #[comptime] rule: Rule,
    #[define(F, G)] _types: [ElemType; 2],
) {
    let start = ABSOLUTE_POS * BLOCK;
    let mut fault = fault;
    if start >= count || is_held(&hold) || has_failed(&mut fault) {
        terminate!();
    }
    let mut second = second;
    let mut rest = rest;
    let old = scales[ABSOLUTE_POS];
    let mut firsts = Array::<f32>::new(BLOCK);
    let mut seconds = Array::<f32>::new(BLOCK);
    let mut draws = Array::<u32>::new(BLOCK);
    let mut rests = Array::<u32>::new(BLOCK);
    let mut top_first = 0.0f32;
    let mut top_second = 0.0f32;
    #[unroll]
    for i in 0..BLOCK {
        firsts[i] = 0.0f32;
        seconds[i] = 0.0f32;
        rests[i] = 0u32;
        draws[i] = scramble(scramble((start + i) as u32 ^ key[0]) ^ key[1]);
    }
    let width = N::value();
    #[unroll]
    for vector in 0..comptime![BLOCK / width] {
        if start + vector * width < count {
            let at = start / width + vector;
            let g = Vector::<f32, N>::cast_from(gradient[at]);
            let mut w = Vector::<f32, N>::cast_from(weight[at]);
            #[unroll]
            for lane in 0..width {
                let i = comptime![vector * width + lane];
                let word = ABSOLUTE_POS * WORDS + comptime![i / 4];
                let mut master = w.extract(lane);
                let m = moment(byte_at(first[word], i), f32::reinterpret(old << 16), false);
                let mut s = 0.0f32;
                #[comptime]
                if let ComptimeOption::Some(second) = &mut second {
                    s = moment(
                        byte_at(second[word], i),
                        f32::reinterpret(old & 0xffff_0000),
                        true,
                    );
                }
                #[comptime]
                if let ComptimeOption::Some(rest) = &mut rest {
                    master += correction(byte_at(rest[word], i), spacing_at(master, bf16));
                }
                let (master, m, s) = advance(
                    (master, m, s),
                    g.extract(lane),
                    coefficients,
                    decays != 0,
                    rule,
                );
                flag_unless_finite(master + m + s, &mut fault);
                let mut stored = master;
                #[comptime]
                if let ComptimeOption::Some(_rest) = &mut rest {
                    stored = nearest(master, spacing_at(master, bf16));
                    rests[i] = byte_for(
                        master - stored,
                        spacing_at(stored, bf16),
                        noise(scramble(draws[i])),
                    );
                }
                w.insert(lane, stored);
                firsts[i] = m;
                seconds[i] = s;
                top_first = f32::max(top_first, f32::abs(m));
                top_second = f32::max(top_second, s);
            }
            weight[at] = Vector::cast_from(w);
        }
    }
    let low = scale_of(u32::reinterpret(top_first));
    let high = scale_of(u32::reinterpret(top_second));
    scales[ABSOLUTE_POS] = low | (high << 16);
    #[unroll]
    for word in 0..WORDS {
        let mut of_first = 0u32;
        let mut of_second = 0u32;
        let mut of_rest = 0u32;
        #[unroll]
        for byte in 0..4usize {
            let i = comptime![word * 4 + byte];
            let shift = comptime![8 * byte as u32];
            of_first |= byte_of(
                firsts[i],
                f32::reinterpret(low << 16),
                noise(draws[i]),
                false,
            ) << shift;
            of_second |= byte_of(
                seconds[i],
                f32::reinterpret(high << 16),
                noise(draws[i] >> 16),
                true,
            ) << shift;
            of_rest |= rests[i] << shift;
        }
        let at = ABSOLUTE_POS * WORDS + word;
        first[at] = of_first;
        #[comptime]
        if let ComptimeOption::Some(second) = &mut second {
            second[at] = of_second;
        }
        #[comptime]
        if let ComptimeOption::Some(rest) = &mut rest {
            rest[at] = of_rest;
        }
    }
}

//! Functions that may be off by a few units in the last place, which keeps them cheaper than the
//! memory traffic around them. NaNs still pass. Each serves the CPU and, through the module of its
//! name, kernels. CubeCL's own `fast_math` has no effect on CUDA.

use cubecl::frontend::comptime::device_properties;
use cubecl::prelude::*;

/// `eˣ` for `x` up to 88, and zero from about −87 down. On the CPU the standard one is a call, which
/// keeps a loop from being vectorised.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, which is then in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, of which the first times `power` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = x - power * LN_2[0] - power * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let result = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { result }
}

/// `1 / x`
#[inline(always)]
pub(crate) fn recip(x: f32) -> f32 {
    x.recip()
}

pub(crate) mod exp {
    pub(crate) use super::exp_on_gpu::expand;
}

pub(crate) mod recip {
    pub(crate) use super::recip_on_gpu::expand;
}

/// A mutable variable would be passed by its address.
#[cube]
fn as_operand(value: f32) -> u32 {
    u32::reinterpret(value)
}

#[cube]
fn is_cuda() -> comptime_type!(bool) {
    let properties = device_properties().comptime();
    comptime![properties.identity.fingerprint.starts_with("ptx_")]
}

#[cube]
#[allow(dead_code, reason = "only its expansion is used")]
pub(crate) fn exp_on_gpu(x: f32) -> f32 {
    if is_cuda() {
        let result: f32;
        let power = x * std::f32::consts::LOG2_E;
        gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) result, in(_) power, options(pure, nomem));
        result
    } else {
        f32::exp(x)
    }
}

#[cube]
#[allow(dead_code, reason = "only its expansion is used")]
pub(crate) fn recip_on_gpu(x: f32) -> f32 {
    if is_cuda() {
        let result: f32;
        gpu_asm!("rcp.approx.ftz.f32 {}, {};", out(_) result, in(_) as_operand(x), options(pure, nomem));
        result
    } else {
        f32::recip(x)
    }
}

/// The `value` of the thread whose number differs by these `bits`. On CUDA the whole warp must call
/// it: CubeCL's shuffle asks which threads do, and nothing can be scheduled across that.
#[cube]
pub(crate) fn trade(value: f32, #[comptime] bits: u32) -> f32 {
    if is_cuda() {
        let result: f32;
        gpu_asm!(
            "shfl.sync.bfly.b32 {}, {}, {bits}, 31, 0xffffffff;",
            out(_) result, in(_) as_operand(value), bits = const bits, options(nomem)
        );
        result
    } else {
        plane_shuffle_xor(value, bits)
    }
}

#[cfg(test)]
mod tests {
    use super::exp;
    use crate::simd::widened;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, ..crate::seeded() })]

        #[test]
        fn the_exponential_agrees_with_the_standard_one(x in -87f32..88.0) {
            let exact = f64::from(x).exp();
            let error = (f64::from(widened!(exp(x))) - exact).abs();
            prop_assert!(error <= 2.0 * f64::from(f32::EPSILON) * exact);
        }
    }

    #[test]
    fn the_exponential_vanishes_far_below_zero_and_keeps_a_nan() {
        assert_eq!([-88.0, -1e30, f32::NEG_INFINITY].map(exp), [0.0; 3]);
        assert!(exp(f32::NAN).is_nan());
    }
}

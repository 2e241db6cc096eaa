//! Lets the compiler vectorise the CPU's loops.

/// Evaluates `$body` with the widest vectors that this processor has. Functions that it calls gain
/// only if they are inlined. No product is fused with a sum, so the bits are the same everywhere.
macro_rules! widened {
    ($body:expr) => {
        $crate::simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use widened;

#[inline(always)]
pub(crate) fn dispatch<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = pulp::x86::V4::try_new() {
        return avx512.vectorize(work);
    } else if let Some(avx2) = pulp::x86::V3::try_new() {
        return avx2.vectorize(work);
    }
    work()
}

/// The running sums of [`sum`], each of every sixteenth term.
const LANES: usize = 16;

/// The sum of `term` over the pairs, in an order that vectorises and is always the same.
#[inline(always)]
pub(crate) fn sum(first: &[f32], second: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((firsts, first), (seconds, second)) = (first.as_chunks(), second.as_chunks());
    let mut sums = [0.0; LANES];
    for (first, second) in firsts.iter().zip(seconds) {
        let (first, second): (&[f32; LANES], &[f32; LANES]) = (first, second);
        for lane in 0..LANES {
            sums[lane] += term(first[lane], second[lane]);
        }
    }
    let rest = first.iter().zip(second).map(|(&a, &b)| term(a, b));
    sums.into_iter().chain(rest).sum()
}

/// The largest value, apart from NaNs.
#[inline(always)]
pub(crate) fn highest(values: &[f32]) -> f32 {
    let ((chunks, rest), mut tops) = (values.as_chunks::<LANES>(), [f32::MIN; LANES]);
    for chunk in chunks {
        for (top, &value) in tops.iter_mut().zip(chunk) {
            *top = if value > *top { value } else { *top };
        }
    }
    tops.iter().chain(rest).copied().fold(f32::MIN, f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, ..crate::seeded() })]

        #[test]
        fn sums_and_maxima_take_every_element(values in prop::collection::vec(-99..99i8, 1..70)) {
            let floats: Vec<f32> = values.iter().copied().map(f32::from).collect();
            let squares: i32 = values.iter().map(|&value| i32::from(value).pow(2)).sum();
            prop_assert_eq!(widened!(sum(&floats, &floats, |a, b| a * b)), squares as f32);
            prop_assert_eq!(Some(widened!(highest(&floats)) as i8), values.into_iter().max());
        }
    }
}

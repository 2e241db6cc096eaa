//! A weight's gradient for few channels, on matrix units that take 64 at a time. Two pixels side by
//! side lie in memory as one of twice the channels. The gradient of that wider convolution has twice
//! the products, yet takes half the time, and holds each wanted sum in two terms.

use cubecl::prelude::*;

use super::geometry::{Geometry, Pass};
use super::product;
use crate::launch::{cube_dim, threads};
use crate::window::Axis;
use crate::{cuda, raw::Raw};

/// With fewer products, the extra launch would take most of the gain. The shapes of the test
/// `few_channels_on_many_pixels` lie just above this.
const WORTHWHILE: usize = 1 << 31;
/// The pairs that a pair's taps reach: its own, and one on each side.
const REACH: usize = 3;

/// The convolution over pairs of pixels, if `g` is narrow and keeps an even width.
fn widened(mut g: Geometry) -> Option<Geometry> {
    let Axis { input, kernel, .. } = g.window.width;
    let keeping = |input, kernel| Axis {
        input,
        output: input,
        kernel,
        stride: 1,
        padding: kernel / 2,
        dilation: 1,
    };
    let is_narrow = |channels| matches!(channels, 8 | 16 | 24 | 32);
    let is_fit = g.window.width == keeping(input, kernel)
        && matches!(kernel, 3 | 5)
        && input.is_multiple_of(2)
        && g.groups == 1
        && is_narrow(g.in_channels)
        && is_narrow(g.out_channels);
    g.window.width = keeping(input / 2, REACH);
    (g.in_channels, g.out_channels) = (2 * g.in_channels, 2 * g.out_channels);
    is_fit.then_some(g)
}

/// Writes or adds the gradient to `out`. Returns false where this is no gain.
pub(super) fn run(g: Geometry, [dy, x]: [&Raw; 2], out: &Raw, accumulate: bool) -> bool {
    let gains = g.products() >= WORTHWHILE && cuda::has_wide_units(out);
    let Some(wide) = widened(g).filter(|_| gains) else {
        return false;
    };
    let terms = out.empty(&[wide.out_channels, wide.patch()], out.dtype());
    let terms = product::run(Pass::Weight, wide, [dy, x], terms, false);
    // SAFETY: `out` is the weight of `g`, and `terms` that of `wide`, inside which `term` stays.
    unsafe {
        fold_kernel::launch_unchecked(
            out.client(),
            threads(out.count()),
            cube_dim(),
            terms.read_arg(),
            out.arg(),
            out.count(),
            g.in_channels,
            g.window.width.kernel,
            accumulate,
            out.elem(),
        );
    }
    true
}

/// Where the wider gradient has the term for element `at` of the weight's `count` that comes from the
/// first or the second `pixel` of the output's pairs.
#[cube]
fn term(at: usize, pixel: usize, count: usize, inputs: usize, kernel: usize) -> usize {
    let (row, rows) = (at / (kernel * inputs), count / (kernel * inputs));
    // The input's pixel for the first tap, counted from the start of the pair before.
    let first = 2 + pixel - kernel / 2;
    ((pixel * rows + row) * 2 * REACH + first) * inputs + at % (kernel * inputs)
}

#[cube(launch_unchecked)]
fn fold_kernel<F: Float>(
    terms: &[F],
    out: &mut [F],
    count: usize,
    inputs: usize,
    kernel: usize,
    #[comptime] accumulate: bool,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < count {
        let mut sum = 0.0f32;
        #[unroll]
        for pixel in 0..2usize {
            sum += f32::cast_from(terms[term(ABSOLUTE_POS, pixel, count, inputs, kernel)]);
        }
        if accumulate {
            sum += f32::cast_from(out[ABSOLUTE_POS]);
        }
        out[ABSOLUTE_POS] = F::cast_from(sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conv::cpu;
    use crate::hash::scramble_on_cpu;
    use crate::window::{Slide, Window};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_two_terms_add_up_to_the_gradient(
            sides in prop::collection::vec(5..9usize, 2..=3),
            [in_channels, out_channels] in [(); 2].map(|()| prop::sample::select(vec![8, 9, 16])),
            kernel in 1..=5usize,
            (stride, padding) in prop_oneof![4 => Just((1, None)), 1 => (1..3usize, (0..3usize).prop_map(Some))],
        ) {
            let slide = Slide { stride, padding: padding.unwrap_or(kernel / 2), dilation: 1 };
            let window = Window::new(&sides, &vec![kernel; sides.len()], slide);
            let g = Geometry { batch: 2, in_channels, out_channels, groups: 1, window };
            prop_assume!(g.products() < 1 << 22);
            let keeps_width = stride == 1 && 2 * slide.padding + 1 == kernel;
            let is_even = window.width.input.is_multiple_of(2) && in_channels != 9 && out_channels != 9;
            let is_fit = keeps_width && kernel > 1 && is_even;
            prop_assert_eq!(widened(g).is_some(), is_fit);
            let Some(wide) = widened(g) else { return Ok(()) };

            // Small whole numbers, so that the sums are exact.
            let noise = |count: usize, seed: u32| -> Vec<f32> {
                (0..count as u32).map(|at| (scramble_on_cpu(at ^ seed) % 5) as f32 - 2.0).collect()
            };
            let dy = noise(g.out_pixels() * out_channels, 1 << 30);
            let x = noise(g.in_pixels() * in_channels, 0);
            let [want, terms] = [g, wide].map(|g| {
                let mut gradient = vec![0.0; g.out_channels * g.patch()];
                cpu::run(Pass::Weight, g, &dy, &x, &mut gradient, false);
                gradient
            });
            let both = |at| [0, 1].map(|pixel| terms[term(at, pixel, want.len(), in_channels, kernel)]);
            let got: Vec<f32> = (0..want.len()).map(|at| both(at).iter().sum()).collect();
            prop_assert_eq!(got, want);
        }
    }
}

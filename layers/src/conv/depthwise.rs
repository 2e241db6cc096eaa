//! Depthwise convolution, which has no matrix product in it: every pass runs along the channels.

use burn::tensor::DType;
use rayon::prelude::*;

use super::geometry::{Geometry, Pass};
use super::strips;
use crate::memory::watch;
use crate::simd::widened;
use crate::window::OUTSIDE;
use crate::{convert, raw::Raw};

pub(super) fn run(pass: Pass, g: Geometry, a: &Raw, b: &Raw, out: &mut Raw, accumulate: bool) {
    let (channels, taps) = (g.groups, g.window.taps());
    if pass == Pass::Weight {
        let sums = if a.is_gpu() {
            strips::correlate(g, a, b)
        } else {
            correlate_on_cpu(g, a, b)
        };
        let sums = sums.permute(&[1, 0]).reshape(&out.shape());
        match (out.is_gpu(), accumulate) {
            (true, _) => convert::transfer(&sums, out, accumulate),
            (false, true) => *out = convert::add(sums, out.clone()),
            (false, false) => *out = sums,
        }
        return;
    }

    let weight = b
        .clone()
        .reshape(&[channels, taps])
        .permute(&[1, 0])
        .dense(a.dtype());
    let forward = pass == Pass::Forward;
    if !out.is_gpu() {
        let out = out.slice_mut();
        return watch::kernel(|| {
            filter_on_cpu(g, a.slice(), weight.slice(), out, forward, accumulate)
        });
    }
    strips::filter(g, a, &weight, out, forward, accumulate);
}

#[inline(always)]
fn multiply_add(sums: &mut [f32], first: &[f32], second: &[f32]) {
    for ((sum, first), second) in sums.iter_mut().zip(first).zip(second) {
        *sum += first * second;
    }
}

/// Where in their rows a pixel, a tap, and the pixel that the two meet start, for all that meet one.
fn meetings(g: Geometry, forward: bool) -> Vec<[usize; 3]> {
    let (axis, channels) = (g.window.width, g.groups);
    let pairs = (0..axis.kernel).flat_map(|tap| match forward {
        true => Vec::from_iter((0..axis.output).map(|x| [x, tap, axis.source(x, tap)])),
        false => Vec::from_iter((0..axis.input).map(|x| [x, tap, axis.target(x, tap)])),
    });
    let inside = pairs.filter(|[.., other]| *other != OUTSIDE);
    inside
        .map(|places| places.map(|at| at * channels))
        .collect()
}

/// The output from the input, or the other way round for their gradients.
fn filter_on_cpu(
    g: Geometry,
    a: &[f32],
    weight: &[f32],
    out: &mut [f32],
    forward: bool,
    add: bool,
) {
    let (window, channels, meetings) = (g.window, g.groups, meetings(g, forward));
    let mut lengths = [window.width.output, window.width.input].map(|pixels| pixels * channels);
    lengths.rotate_left(usize::from(!forward));
    let rows = out.par_chunks_mut(lengths[0]).enumerate();
    rows.for_each(|(row, sums)| {
        if !add {
            sums.fill(0.0);
        }
        for (taps, weights) in weight.chunks(window.width.kernel * channels).enumerate() {
            let other = match forward {
                true => window.source_row(row, taps),
                false => window.target_row(row, taps),
            };
            if other != OUTSIDE {
                let values = &a[other * lengths[1]..];
                widened!(for &[own, tap, met] in &meetings {
                    multiply_add(
                        &mut sums[own..][..channels],
                        &weights[tap..],
                        &values[met..],
                    );
                });
            }
        }
    });
}

/// The weight's gradient as `[taps, channels]`.
fn correlate_on_cpu(g: Geometry, dy: &Raw, x: &Raw) -> Raw {
    /// The rows whose sums one thread adds up.
    const ROWS: usize = 32;
    let (window, channels, meetings) = (g.window, g.groups, meetings(g, true));
    let lengths = [window.width.output, window.width.input].map(|pixels| pixels * channels);
    let mut total = dy.empty(&[window.taps(), channels], DType::F32);
    let part = |(number, rows): (usize, &[f32])| {
        let mut sums = vec![0.0; window.taps() * channels];
        for (row, dy) in (number * ROWS..).zip(rows.chunks(lengths[0])) {
            for (taps, sums) in sums.chunks_mut(window.width.kernel * channels).enumerate() {
                let source = window.source_row(row, taps);
                if source != OUTSIDE {
                    let values = &x.slice()[source * lengths[1]..];
                    widened!(for &[own, tap, met] in &meetings {
                        multiply_add(&mut sums[tap..][..channels], &dy[own..], &values[met..]);
                    });
                }
            }
        }
        sums
    };
    watch::record_scratch(|| dy.count().div_ceil(ROWS * lengths[0]) * total.count());
    let sums = total.slice_mut::<f32>();
    watch::kernel(|| {
        let parts = dy.slice().par_chunks(ROWS * lengths[0]).enumerate();
        for part in parts.map(part).collect::<Vec<_>>() {
            sums.iter_mut()
                .zip(part)
                .for_each(|(sum, term)| *sum += term);
        }
    });
    total
}

//! Convolution on the CPU: the patches of some pixels at a time, times the weight.

use std::ops::Range;

use rayon::prelude::*;

use super::geometry::{Geometry, Pass};
use crate::matrix::{Matrix, estimate_packing};
use crate::window::{Axis, OUTSIDE, Window};

/// Elements in the patches that all threads multiply together. More gains no speed.
const CHUNK: usize = 1 << 21;
/// Elements in the patches of one thread, and in the largest weight that it multiplies alone. Both
/// then stay in its cache.
const OWN: usize = 1 << 17;
/// The sums that a weight's gradient is split into, whatever the number of threads.
const PARTS: usize = 32;

pub(super) fn run(pass: Pass, g: Geometry, a: &[f32], b: &[f32], out: &mut [f32], add: bool) {
    let (pixels, weights) = (g.out_pixels(), g.out_channels * g.patch());
    if g.window.is_pointwise() {
        return multiply(pass, g, 0..pixels, [a, b], out, add, &mut Vec::new());
    }
    let Tiling {
        thread_pixels: step,
        chunk_pixels,
        min_parallel_pixels,
    } = Tiling::new(g);
    let is_tall = pixels >= min_parallel_pixels;
    if let (Pass::Input, true, Some(mirror)) = (pass, is_tall, mirrored(g)) {
        return run(Pass::Forward, mirror, a, &turned(g, b), out, add);
    }
    match pass {
        Pass::Forward if is_tall => {
            let blocks = out.par_chunks_mut(step * g.out_channels).enumerate();
            blocks.for_each_init(Vec::new, |patches, (number, out)| {
                let own = number * step..pixels.min((number + 1) * step);
                multiply(pass, g, own, [a, b], out, add, patches);
            });
        }
        Pass::Weight if is_tall => {
            let share = pixels.div_ceil(PARTS).next_multiple_of(step);
            let part = |start| {
                let (own, mut sums) = (start..pixels.min(start + share), vec![0.0; weights]);
                in_turn(pass, g, own, step, [a, b], &mut sums, false);
                sums
            };
            if !add {
                out.fill(0.0);
            }
            let starts: Vec<_> = (0..pixels).step_by(share).collect();
            for starts in starts.chunks(max_live_parts()) {
                for part in starts.par_iter().copied().map(part).collect::<Vec<_>>() {
                    out.iter_mut()
                        .zip(part)
                        .for_each(|(sum, term)| *sum += term);
                }
            }
        }
        _ => in_turn(pass, g, 0..pixels, chunk_pixels, [a, b], out, add),
    }
}

/// Returns how many of a weight gradient's [`PARTS`] exist at once. They are added in order, so this
/// changes no bit.
fn max_live_parts() -> usize {
    PARTS.min(2 * rayon::current_num_threads())
}

/// How the output pixels of a convolution that is not pointwise are split into im2col tiles.
struct Tiling {
    /// The pixels of a tile that one thread multiplies alone.
    thread_pixels: usize,
    /// The pixels of a tile that all threads multiply together.
    chunk_pixels: usize,
    /// From so many output pixels on, each thread takes its own tiles.
    min_parallel_pixels: usize,
}

impl Tiling {
    fn new(g: Geometry) -> Self {
        let thread_pixels = (OWN / g.patch()).clamp(16, 512);
        Self {
            thread_pixels,
            chunk_pixels: (CHUNK / g.patch()).max(64),
            min_parallel_pixels: match g.out_channels * g.patch() <= 2 * OWN {
                true => 8 * thread_pixels,
                false => usize::MAX,
            },
        }
    }
}

/// Returns an upper bound on the f32 values that [`run`] allocates, for this batch or a smaller one.
pub(super) fn estimate_scratch(pass: Pass, g: Geometry) -> usize {
    let (pixels, patch, outputs) = (g.out_pixels(), g.patch(), g.group_outputs());
    let estimate_gemm = |rows| {
        estimate_packing(match pass {
            Pass::Forward => [rows, patch, outputs],
            Pass::Input => [rows, outputs, patch],
            Pass::Weight => [outputs, rows, patch],
        })
    };
    if g.window.is_pointwise() {
        return estimate_gemm(pixels);
    }
    // Each tap of an im2col tile also has a 64-bit source index.
    let estimate_tile = |rows| rows * (patch + 2 * g.window.taps()) + estimate_gemm(rows);
    let (tiling, weights) = (Tiling::new(g), g.out_channels * patch);
    let estimate_chunk = |pixels: usize| estimate_tile(pixels.min(tiling.chunk_pixels));
    let small_batch = estimate_chunk(pixels.min(tiling.min_parallel_pixels));
    if pixels < tiling.min_parallel_pixels {
        return small_batch;
    }
    let tile_count = pixels.div_ceil(tiling.thread_pixels);
    let tiles = tile_count.min(rayon::current_num_threads()) * estimate_tile(tiling.thread_pixels);
    small_batch.max(match (pass, mirrored(g)) {
        (Pass::Forward, _) => tiles,
        (Pass::Weight, _) => tiles + tile_count.min(max_live_parts()) * weights,
        (Pass::Input, Some(mirror)) => weights + estimate_scratch(Pass::Forward, mirror),
        (Pass::Input, None) => estimate_chunk(pixels),
    })
}

/// Without strides, the input's gradient is itself a convolution, of this geometry.
fn mirrored(g: Geometry) -> Option<Geometry> {
    let [depth, height, width] = g.window.axes().map(|axis| {
        let padding = ((axis.kernel - 1) * axis.dilation).checked_sub(axis.padding)?;
        let (input, output) = (axis.output, axis.input);
        (axis.stride == 1).then_some(Axis {
            input,
            output,
            padding,
            ..axis
        })
    });
    Some(Geometry {
        in_channels: g.out_channels,
        out_channels: g.in_channels,
        window: Window {
            depth: depth?,
            height: height?,
            width: width?,
        },
        ..g
    })
}

/// The weight of [`mirrored`]: its taps run backwards, and its inputs are the outputs.
fn turned(g: Geometry, weight: &[f32]) -> Vec<f32> {
    let (inputs, outputs, taps) = (g.group_inputs(), g.group_outputs(), g.window.taps());
    let mut turned = Vec::with_capacity(weight.len());
    for group in weight.chunks(outputs * g.patch()) {
        for (input, tap) in
            (0..inputs).flat_map(|input| (0..taps).rev().map(move |tap| (input, tap)))
        {
            turned.extend(group[tap * inputs + input..].iter().step_by(g.patch()));
        }
    }
    turned
}

/// Works through `pixels` of the output, so many at a time.
fn in_turn(
    pass: Pass,
    g: Geometry,
    pixels: Range<usize>,
    step: usize,
    operands: [&[f32]; 2],
    out: &mut [f32],
    add: bool,
) {
    if pass == Pass::Input && !add {
        out.fill(0.0);
    }
    let mut patches = Vec::new();
    for start in pixels.clone().step_by(step) {
        let (out, add) = match pass {
            Pass::Forward => (&mut out[start * g.out_channels..], add),
            _ => (&mut *out, add || start > pixels.start),
        };
        multiply(
            pass,
            g,
            start..pixels.end.min(start + step),
            operands,
            out,
            add,
            &mut patches,
        );
    }
}

/// The share of these `pixels` of the output in a pass. A forward pass's `out` starts at the first.
fn multiply(
    pass: Pass,
    g: Geometry,
    pixels: Range<usize>,
    [a, b]: [&[f32]; 2],
    out: &mut [f32],
    add: bool,
    buffer: &mut Vec<f32>,
) {
    let (patch, outputs, rows) = (g.patch(), g.group_outputs(), pixels.len());
    let sources = (!g.window.is_pointwise()).then(|| {
        buffer.resize(rows * patch, 0.0);
        sources(g.window, pixels.clone())
    });
    for group in 0..g.groups {
        let (channel, filter) = (group * g.group_inputs(), group * outputs * patch);
        let at = pixels.start * g.out_channels + group * outputs;
        let weight = || Matrix::rows(&b[filter..], [outputs, patch], patch);
        let dy = || Matrix::rows(&a[at..], [rows, outputs], g.out_channels);
        let x = if pass == Pass::Forward { a } else { b };
        let patches = match (pass, &sources) {
            (Pass::Input, None) => {
                dy().times(weight(), &mut out[channel..], g.in_channels, add);
                continue;
            }
            (Pass::Input, Some(sources)) => {
                dy().times(weight(), buffer, patch, false);
                scatter(&g, buffer, sources, channel, out);
                continue;
            }
            (_, None) => Matrix::rows(&x[channel..], [rows, patch], g.in_channels),
            (_, Some(sources)) => {
                gather(&g, &x[channel..], sources, buffer);
                Matrix::rows(buffer, [rows, patch], patch)
            }
        };
        match pass {
            Pass::Forward => patches.times(
                weight().transposed(),
                &mut out[group * outputs..],
                g.out_channels,
                add,
            ),
            _ => dy()
                .transposed()
                .times(patches, &mut out[filter..], patch, add),
        }
    }
}

/// The input pixel under each tap of each of the output pixels.
fn sources(window: Window, pixels: Range<usize>) -> Vec<usize> {
    let (axis, mut sources) = (
        window.width,
        Vec::with_capacity(pixels.len() * window.taps()),
    );
    for row in pixels.start / axis.output..pixels.end.div_ceil(axis.output) {
        let rows: Vec<_> = (0..window.tap_rows())
            .map(|taps| window.source_row(row, taps))
            .collect();
        let first = row * axis.output;
        for x in pixels.start.saturating_sub(first)..axis.output.min(pixels.end - first) {
            for &row in &rows {
                sources.extend(
                    (0..axis.kernel).map(|tap| match (row, axis.source(x, tap)) {
                        (OUTSIDE, _) | (_, OUTSIDE) => OUTSIDE,
                        (row, x) => row * axis.input + x,
                    }),
                );
            }
        }
    }
    sources
}

fn gather(g: &Geometry, x: &[f32], sources: &[usize], patches: &mut [f32]) {
    let width = g.group_inputs();
    let taps = patches
        .par_chunks_mut(width)
        .zip(sources)
        .with_min_len(OWN / width + 1);
    taps.for_each(|(tap, &source)| match source {
        OUTSIDE => tap.fill(0.0),
        _ => tap.copy_from_slice(&x[source * g.in_channels..][..width]),
    });
}

/// Undoes [`gather`], adding up. Each thread owns a range of pixels, so the order is fixed.
fn scatter(g: &Geometry, patches: &[f32], sources: &[usize], channel: usize, dx: &mut [f32]) {
    let inside = || sources.iter().copied().filter(|&source| source != OUTSIDE);
    let (Some(first), Some(last)) = (inside().min(), inside().max()) else {
        return;
    };
    let share = (last + 1 - first).div_ceil(rayon::current_num_threads());
    let touched = &mut dx[first * g.in_channels..(last + 1) * g.in_channels];
    let parts = touched.par_chunks_mut(share * g.in_channels).enumerate();
    parts.for_each(|(index, part)| {
        let own = first + index * share..first + (index + 1) * share;
        for (tap, source) in patches.chunks(g.group_inputs()).zip(sources) {
            if own.contains(source) {
                let sums = &mut part[(source - own.start) * g.in_channels + channel..];
                sums.iter_mut()
                    .zip(tap)
                    .for_each(|(sum, term)| *sum += term);
            }
        }
    });
}

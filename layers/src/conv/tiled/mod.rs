//! Convolution on any GPU: each pass as a tiled matrix product that gathers its own operands.

mod gather;
mod on_cores;
mod on_units;

use burn::tensor::DType;
use cubecl::prelude::*;

use super::geometry::{Geometry, Pass};
use crate::launch::{UNITS, cube_dim, cubes, threads};
use crate::window::{Axis, Window};
use crate::{raw::Raw, units};
use gather::{ProductLaunch, Shape};

/// Threads in a cube.
const THREADS: usize = 128;
/// A split is a whole number of either kernel's slices, and at least so long.
const SHARE: usize = 128;
/// Enough cubes to fill a large card. A product with fewer tiles is also split along its sum.
const BUSY: usize = 1024;
/// Fewer channels than this are known when a kernel is compiled.
const FEW: usize = 8;

/// Whether the matrix units do better here than the libraries, which want channels in eights: in a
/// stem, and in a 1 × 1 convolution between a few channels and up to 32.
pub(super) fn is_faster(pass: Pass, g: Geometry, out: &Raw) -> bool {
    let is_narrow = match g.window.is_pointwise() {
        true => {
            let has_few = g.in_channels.min(g.out_channels) < FEW;
            let is_small = has_few && g.in_channels.max(g.out_channels) <= 32;
            is_small && g.window != Window::POINT && pass != Pass::Weight
        }
        false => g.in_channels < FEW && pass != Pass::Input,
    };
    is_narrow && g.groups == 1 && units::can_multiply(out)
}

/// The rows and columns of a cube's results: the largest tile that is mostly used and fills a card.
fn tile(m: usize, n: usize, layers: usize) -> [usize; 2] {
    match (m, n) {
        (_, ..=32) => [128, 32],
        (..=32, _) => [32, 128],
        _ if m <= 64 || m.div_ceil(128) * n.div_ceil(64) * layers < BUSY / 4 => [64, 64],
        _ => [128, 64],
    }
}

pub(super) fn run(pass: Pass, g: Geometry, a: &Raw, b: &Raw, out: &Raw, accumulate: bool) {
    let (inputs, outputs, axes) = (g.group_inputs(), g.group_outputs(), g.window.axes());
    // Pixels a stride apart meet the same taps, so the input's gradient is a product for each such
    // class of pixels, over those taps alone.
    let step = |axis: &Axis| gather::step(pass, axis.stride, axis.dilation);
    let each = |of: &dyn Fn(&Axis) -> usize| axes.iter().map(of).product::<usize>();
    let [m, n, k] = match pass {
        Pass::Forward => [g.out_pixels(), outputs, g.patch()],
        Pass::Input => [
            g.batch * each(&|axis| axis.input.div_ceil(step(axis))),
            inputs,
            each(&|axis| axis.kernel.div_ceil(step(axis))) * outputs,
        ],
        Pass::Weight => [outputs, g.patch(), g.out_pixels()],
    };
    let (classes, most_splits) = match pass {
        Pass::Weight => (1, k.div_ceil(SHARE)),
        _ => (each(&step), 1),
    };
    let [rows, columns] = tile(m, n, g.groups * classes * most_splits);
    let tiles = m.div_ceil(rows) * n.div_ceil(columns) * g.groups;
    let share = k
        .div_ceil((BUSY / tiles).clamp(1, most_splits))
        .next_multiple_of(SHARE);
    let splits = k.div_ceil(share);
    let parts = (splits > 1).then(|| out.empty(&[splits, out.count()], DType::F32));
    let target = parts.as_ref().unwrap_or(out);

    let on_units = units::can_multiply(a);
    let widest = if on_units { units::OCTET } else { 4 };
    let [narrow, wide] = [inputs, outputs].map(|count| {
        if count.is_multiple_of(widest) {
            widest
        } else {
            1
        }
    });
    let widths = match pass {
        Pass::Forward => [narrow, narrow, wide],
        Pass::Input | Pass::Weight => [wide, narrow, narrow],
    };
    let shape = Shape {
        pass,
        rows,
        columns,
        few: (inputs < FEW).then_some(inputs),
        axes: match (
            g.window.is_pointwise(),
            g.window.depth == Window::POINT.depth,
        ) {
            (true, _) => 0,
            (_, true) => 2,
            _ => 3,
        },
        accumulates: accumulate && parts.is_none(),
    };
    let (window, layers) = (g.window.launch(), splits * classes);
    let product = ProductLaunch::new(
        m,
        n,
        k,
        g.groups,
        inputs,
        outputs,
        g.window.taps(),
        share,
        layers,
        window,
        shape,
    );
    let launch = match on_units {
        true => on_units::product_kernel::launch_unchecked,
        false => on_cores::product_kernel::launch_unchecked,
    };
    // SAFETY: the operands have the geometry's sizes, and a `Reader` refuses all outside them.
    unsafe {
        launch(
            out.client(),
            cubes(tiles * layers),
            CubeDim::new_1d(THREADS as u32),
            widths[0],
            widths[1],
            widths[2],
            a.read_arg(),
            b.read_arg(),
            target.arg(),
            product,
            [a.elem(), target.elem()],
        );
    }
    if let Some(parts) = parts {
        // SAFETY: `parts` has `splits` rows of the output's length.
        unsafe {
            sum_kernel::launch_unchecked(
                out.client(),
                threads(out.count() * ADDERS),
                cube_dim(),
                parts.arg(),
                out.arg(),
                splits,
                out.count(),
                accumulate,
                out.elem(),
            );
        }
    }
}

/// The threads that share the splits of one element.
const ADDERS: usize = 8;

#[cube(launch_unchecked)]
fn sum_kernel<O: Float>(
    parts: &[f32],
    out: &mut [O],
    splits: usize,
    count: usize,
    #[comptime] accumulate: bool,
    #[define(O)] _type: ElemType,
) {
    let (span, unit) = (comptime![UNITS / ADDERS], UNIT_POS as usize);
    let at = CUBE_POS * span + unit % span;
    let mut sum = 0.0f32;
    for split in range_stepped(unit / span, splits, ADDERS) {
        sum += parts[split * count + at.min(count - 1)];
    }
    let mut sums = Shared::<[f32]>::new_slice(UNITS);
    sums[unit] = sum;
    sync_cube();
    if unit < span && at < count {
        #[unroll]
        for adder in 1..ADDERS {
            sum += sums[adder * span + unit];
        }
        if accumulate {
            sum += f32::cast_from(out[at]);
        }
        out[at] = O::cast_from(sum);
    }
}

//! Two sums for each channel, still in the parts that the threads left. They are added up in a
//! fixed order, inside the kernel that needs them.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::Columns;
use crate::launch::{UNITS, cube_dim, cubes};
use crate::raw::Raw;

/// Channels that one cube adds up.
const SPAN: usize = 8;

pub(crate) struct Partial {
    /// `[segments, parts, 2, channels]`
    pub sums: Raw,
    columns: Columns,
    parts: usize,
}

#[derive(CubeType, CubeLaunch)]
pub(crate) struct Parts {
    pub segments: usize,
    pub parts: usize,
    pub channels: usize,
}

/// The sums of one channel of one segment.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Total {
    pub segment: usize,
    pub channel: usize,
    pub first: f32,
    pub second: f32,
    /// On a GPU, only one thread for each channel has the whole sums.
    pub complete: bool,
}

impl Partial {
    pub fn new(beside: &Raw, columns: Columns, parts: usize) -> Self {
        let sums = beside.empty(&[columns.segments, parts, 2, columns.channels], DType::F32);
        Self {
            sums,
            columns,
            parts,
        }
    }

    /// The grid for a kernel that calls [`add_up`].
    pub fn cubes(&self) -> CubeCount {
        cubes(self.columns.segments * self.columns.channels.div_ceil(SPAN))
    }

    pub fn launch(&self) -> PartsLaunch {
        PartsLaunch::new(self.columns.segments, self.parts, self.columns.channels)
    }

    /// The CPU's form of [`add_up`].
    pub fn totals(&self) -> impl Iterator<Item = Total> {
        let channels = self.columns.channels;
        let segments = self.sums.slice::<f32>().chunks(self.parts * 2 * channels);
        // A dry run has nothing to add up.
        let segments = segments.filter(|_| !crate::memory::paper::is_in_use());
        segments.enumerate().flat_map(move |(segment, sums)| {
            let sum = move |at| {
                let parts = sums[at..].iter().step_by(2 * channels);
                parts.map(|&part| f64::from(part)).sum::<f64>() as f32
            };
            (0..channels).map(move |channel| Total {
                segment,
                channel,
                first: sum(channel),
                second: sum(channels + channel),
                complete: true,
            })
        })
    }

    /// The first and the second sums, each `[segments, channels]`.
    pub fn both(&self) -> [Raw; 2] {
        [false, true].map(|second| self.total(second, &self.shape(), 1.0, DType::F32))
    }

    fn shape(&self) -> [usize; 2] {
        [self.columns.segments, self.columns.channels]
    }

    /// One of the sums times `factor`, as `[segments, channels]` under the name of `shape`.
    pub fn total(&self, second: bool, shape: &[usize], factor: f32, dtype: DType) -> Raw {
        let mut out = self.sums.empty(shape, dtype);
        assert_eq!(out.count(), self.columns.segments * self.columns.channels);
        if !out.is_gpu() {
            let totals = out.slice_mut::<f32>().iter_mut().zip(self.totals());
            totals
                .for_each(|(out, total)| *out = select(second, total.second, total.first) * factor);
            return out;
        }
        // SAFETY: the output has an element for each channel of each segment.
        unsafe {
            total_kernel::launch_unchecked(
                out.client(),
                self.cubes(),
                cube_dim(),
                self.sums.arg(),
                out.arg(),
                self.launch(),
                factor,
                u32::from(second),
                out.elem(),
            );
        }
        out
    }
}

/// Every thread of the cube must call this.
#[cube]
pub(crate) fn add_up(sums: &[f32], parts: &Parts) -> Total {
    let spans = parts.channels.div_ceil(SPAN);
    let (unit, segment) = (UNIT_POS as usize, CUBE_POS / spans);
    let channel = CUBE_POS % spans * SPAN + unit % SPAN;
    let inside = segment < parts.segments && channel < parts.channels;
    let mut first = 0.0f32;
    let mut second = 0.0f32;
    if inside {
        for part in range_stepped(unit / SPAN, parts.parts, comptime![UNITS / SPAN]) {
            let at = (segment * parts.parts + part) * 2 * parts.channels + channel;
            first += sums[at];
            second += sums[at + parts.channels];
        }
    }
    let mut shared = Shared::<[f32]>::new_slice(comptime![2 * UNITS]);
    shared[unit] = first;
    shared[unit + UNITS] = second;
    sync_cube();
    if unit < SPAN {
        #[unroll]
        for line in 1..comptime![UNITS / SPAN] {
            first += shared[line * SPAN + unit];
            second += shared[line * SPAN + unit + UNITS];
        }
    }
    Total {
        segment,
        channel,
        first,
        second,
        complete: inside && unit < SPAN,
    }
}

#[cube(launch_unchecked)]
fn total_kernel<O: Float>(
    sums: &[f32],
    out: &mut [O],
    parts: &Parts,
    factor: f32,
    second: u32,
    #[define(O)] _type: ElemType,
) {
    let total = add_up(sums, parts);
    if total.complete {
        out[total.segment * parts.channels + total.channel] =
            O::cast_from(select(second != 0, total.second, total.first) * factor);
    }
}

//! How the threads of a GPU share the rows of a tensor, for sums along each row.

use cubecl::ir::features::Plane;
use cubecl::prelude::*;

use crate::launch::{UNITS, cubes};
use crate::quick::trade;
use crate::raw::Raw;

/// The neighbouring threads that work on one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lanes {
    /// A power of two.
    pub count: usize,
    /// Whether they can trade values without shared memory.
    shuffle: bool,
}

/// Whether so many neighbouring threads can trade values without shared memory.
pub(crate) fn can_shuffle(tensor: &Raw, threads: usize) -> bool {
    let properties = tensor.client().properties();
    properties.features.plane.contains(Plane::Ops)
        && threads <= properties.hardware.plane_size_min as usize
}

impl Lanes {
    /// Gives each thread up to four of a row's `vectors`, unless the row is too long for that.
    pub fn new(tensor: &Raw, vectors: usize) -> Self {
        let count = vectors.div_ceil(4).next_power_of_two().min(UNITS);
        let shuffle = can_shuffle(tensor, count);
        Self { count, shuffle }
    }

    /// The rows that one cube works on at once.
    pub fn lines(self) -> usize {
        UNITS / self.count
    }

    /// The grid for a kernel that calls [`row_in_grid`].
    pub fn cubes(self, rows: usize) -> CubeCount {
        cubes(rows.div_ceil(self.lines()))
    }
}

#[cube]
pub(crate) fn lane(#[comptime] lanes: Lanes) -> usize {
    UNIT_POS as usize % lanes.count
}

#[cube]
pub(crate) fn row_in_grid(#[comptime] lanes: Lanes) -> usize {
    CUBE_POS * comptime![lanes.lines()] + UNIT_POS as usize / lanes.count
}

#[cube]
fn joined(value: f32, other: f32, #[comptime] maximum: bool) -> f32 {
    if maximum {
        f32::max(value, other)
    } else {
        value + other
    }
}

/// The sum or the maximum over so many neighbouring `threads`, which [can shuffle](can_shuffle).
/// The whole warp must call it.
#[cube]
pub(crate) fn gathered(value: f32, #[comptime] maximum: bool, #[comptime] threads: usize) -> f32 {
    let mut result = value;
    #[unroll]
    for level in 0..comptime![threads.ilog2()] {
        result = joined(result, trade(result, comptime![1u32 << level]), maximum);
    }
    result
}

/// The sum or the maximum over a row's threads, for all of them. The whole cube must call it.
#[cube]
pub(crate) fn across_row(value: f32, #[comptime] lanes: Lanes, #[comptime] maximum: bool) -> f32 {
    let mut result = value;
    if lanes.shuffle {
        result = gathered(value, maximum, lanes.count);
    } else {
        let mut shared = Shared::<[f32]>::new_slice(UNITS);
        #[unroll]
        for level in 0..comptime![lanes.count.ilog2()] {
            shared[UNIT_POS as usize] = result;
            sync_cube();
            let other = shared[(UNIT_POS ^ comptime![1u32 << level]) as usize];
            sync_cube();
            result = joined(result, other, maximum);
        }
    }
    result
}

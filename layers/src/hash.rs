//! Random bits from a counter: MurmurHash3's finaliser.

use cubecl::prelude::*;

/// A kernel has no `wrapping_mul`, so it has its own copy below.
#[inline(always)]
pub(crate) fn scramble_on_cpu(value: u32) -> u32 {
    let value = (value ^ (value >> 16)).wrapping_mul(0x85eb_ca6b);
    let value = (value ^ (value >> 13)).wrapping_mul(0xc2b2_ae35);
    value ^ (value >> 16)
}

#[cube]
pub(crate) fn scramble(value: u32) -> u32 {
    let value = (value ^ (value >> 16)) * 0x85eb_ca6bu32;
    let value = (value ^ (value >> 13)) * 0xc2b2_ae35u32;
    value ^ (value >> 16)
}

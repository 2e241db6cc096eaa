//! The CPU's dry run: meta tensors, which have a size but no memory, since no kernel touches them.
//!
//! Burn's own CPU operations cannot be skipped. They read zeros, and take real memory.

use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use cubecl_environment::bytes::{
    AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes,
};
use memmap2::{MmapOptions, MmapRaw};

use super::{host, watch};

thread_local!(static IN_USE: Cell<bool> = const { Cell::new(false) });

pub(crate) fn is_in_use() -> bool {
    IN_USE.get()
}

pub(crate) fn during<R>(work: impl FnOnce() -> R) -> R {
    crate::with_local(&IN_USE, true, work)
}

/// Returns whether a kernel's operand of `bytes` must be left unread, since it may be a meta tensor.
/// A smaller one has memory, so that a kernel's setup can read its scalars.
pub(crate) fn is_meta(bytes: u64) -> bool {
    is_in_use() && bytes >= watch::LEAST as u64
}

/// Zeros, or in a dry run a meta tensor's storage.
pub(crate) fn zeros(words: usize) -> Bytes {
    let length = 4 * words;
    match is_meta(length as u64) {
        // SAFETY: every access gives an anonymous mapping, which is initialized to zeros.
        true => unsafe { Bytes::from_controller(MetaAllocation::new(length), length) },
        false => Bytes::from_elems(host::zeros(words)),
    }
}

/// Counts as `length` bytes, but takes neither memory nor address space before its first access.
struct MetaAllocation {
    length: usize,
    mapping: OnceLock<io::Result<MmapRaw>>,
}

impl MetaAllocation {
    fn new(length: usize) -> Box<Self> {
        watch::change(length, 0);
        let mapping = OnceLock::new();
        Box::new(Self { length, mapping })
    }

    fn map_pages(&self) -> Result<*mut MaybeUninit<u8>, AccessError> {
        let map = || {
            let mapping = MmapOptions::new()
                .len(self.length)
                .no_reserve_swap()
                .map_anon();
            mapping.map(MmapRaw::from)
        };
        match self.mapping.get_or_init(map) {
            Ok(mapping) => Ok(mapping.as_mut_ptr().cast()),
            Err(cause) => Err(AccessError::Read(format!(
                "cannot map {} bytes for a dry run: {cause}",
                self.length
            ))),
        }
    }
}

impl Drop for MetaAllocation {
    fn drop(&mut self) {
        watch::change(0, self.length);
    }
}

impl AllocationController for MetaAllocation {
    fn alloc_align(&self) -> usize {
        align_of::<u128>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    fn capacity(&self) -> usize {
        self.length
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        // SAFETY: the mapping has this length, and the caller writes only initialised bytes.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.map_pages()?, self.length) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: the mapping has this length.
        Ok(unsafe { std::slice::from_raw_parts(self.map_pages()?, self.length) })
    }

    /// A dry run's values mean nothing, so a copy need not have them.
    fn duplicate(&self) -> Option<Box<dyn AllocationController>> {
        Some(Self::new(self.length))
    }
}

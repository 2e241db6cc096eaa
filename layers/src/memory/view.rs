//! Zero-copy reads of CPU tensors.

use std::mem::MaybeUninit;
use std::sync::Arc;

use burn::tensor::TensorData;
use cubecl_environment::bytes::{
    AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes,
};

use crate::{Error, raw::Raw};

impl Raw {
    /// Returns the values of a contiguous tensor. On the CPU they share its memory, until either is
    /// written.
    pub fn read_shared(&self) -> Result<TensorData, Error> {
        let storage = match self {
            Self::Cpu(tensor) if tensor.is_contiguous() => Some(tensor.data_arc()),
            _ => None,
        };
        let Some(storage) = storage.filter(|bytes| bytes.len() as u64 == self.bytes()) else {
            return self.read().wait();
        };
        let length = storage.len();
        // SAFETY: all `length` bytes of a `Bytes` are initialized.
        let bytes = unsafe { Bytes::from_controller(Box::new(CopyOnWrite(storage)), length) };
        Ok(TensorData::from_bytes(bytes, self.shape(), self.dtype()))
    }
}

struct CopyOnWrite(Arc<Bytes>);

impl AllocationController for CopyOnWrite {
    fn alloc_align(&self) -> usize {
        self.0.align()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Native
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let bytes: &mut [u8] = Arc::<Bytes>::make_mut(&mut self.0);
        // SAFETY: the types have one layout, and the caller writes only initialized bytes.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) })
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: the types have one layout.
        Ok(unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) })
    }
}

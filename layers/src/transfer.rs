//! Copies between the host and a tensor that stays where it is.

use std::task::{Context, Poll, Waker};

use burn::tensor::{Bytes, TensorData};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use burn_flex::FlexTensor;
use cubecl::future::{DynFut, block_on};
use rayon::prelude::*;

use crate::{Error, convert, cuda, raw::Raw};

/// The bytes that one thread copies at a time.
const PIECE: usize = 1 << 20;
/// From here on CubeCL pins nothing either.
const MOST_PINNED: usize = 100 << 20;

impl Raw {
    /// Replaces the values of a contiguous tensor. On a GPU its address stays the same, and the
    /// copy is queued behind the work that reads the old values.
    pub fn write(&mut self, data: TensorData) {
        assert_eq!(self.shape(), data.shape().to_vec());
        assert_eq!(self.dtype(), data.dtype());
        let has_padding_rows = self.with_spare_rows().is_some();
        match self {
            Self::Gpu(tensor) if has_padding_rows => write_prefix(tensor, data.into_bytes()),
            Self::Gpu(tensor) => tensor.client.write(&tensor.handle, data.into_bytes()),
            Self::Cpu(tensor) => *tensor = FlexTensor::from_data(data),
        }
    }

    /// As [`write`](Self::write), from a tensor on the same device.
    pub fn assign(&mut self, source: Raw) {
        match (&*self, &source) {
            (Self::Gpu(target), Self::Gpu(other)) => {
                let key = |tensor: &CubeTensor| tensor.handle.clone().binding().claim_key();
                if key(target) != key(other) {
                    convert::transfer(&source, self, false);
                }
            }
            _ => *self = source.dense(self.dtype()),
        }
    }

    /// The values of a contiguous tensor. On the CPU they are not copied unless they are shared.
    pub fn into_data(self) -> Result<TensorData, Error> {
        match self {
            Self::Cpu(tensor) => Ok(tensor.into_data()),
            Self::Gpu(_) => self.read().wait(),
        }
    }

    /// Queues a copy of a contiguous tensor to the host, and returns without waiting for it.
    pub fn read(&self) -> Readback {
        self.download(false)
    }

    /// As [`read`](Self::read), for values that are soon dropped. On CUDA, large ones then stay in
    /// the pinned memory that they arrive in, since fresh pages take longer than a forward pass.
    pub(crate) fn glance(&self) -> Readback {
        let length = self.bytes() as usize;
        self.download(matches!(self, Self::Gpu(tensor) if is_bulky(&tensor.device, length)))
    }

    fn download(&self, stays_pinned: bool) -> Readback {
        let (shape, dtype) = (self.shape(), self.dtype());
        Readback(Some(match self {
            Self::Gpu(tensor) => {
                let (tensor, length) = (tensor.clone(), self.count() * dtype.size());
                let mut future = Box::pin(async move {
                    let copy = tensor.client.read_async(vec![tensor.handle]);
                    pause().await;
                    let bytes = copy.await.map_err(Error::device)?.remove(0);
                    Ok(match stays_pinned && bytes.len() == length {
                        true => TensorData::from_bytes(bytes, shape, dtype),
                        false => TensorData::from_bytes_vec(bytes[..length].to_vec(), shape, dtype),
                    })
                });
                // The copy borrows the client, so it is queued inside the future that owns both.
                let _ = future
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()));
                future
            }
            Self::Cpu(tensor) => Box::pin(std::future::ready(Ok(tensor.clone().into_data()))),
        }))
    }
}

/// Writes `bytes` to the start of the tensor's memory, and preserves the zeros that follow. On wgpu,
/// CubeCL overwrites a whole handle, in 4-byte words, with a partly uninitialized staging buffer.
fn write_prefix(tensor: &CubeTensor, mut bytes: Bytes) {
    let length = bytes.len().next_multiple_of(4);
    if length > bytes.len() {
        let mut padded = bytes.to_vec();
        padded.resize(length, 0);
        bytes = Bytes::from_bytes_vec(padded);
    }
    let excess = tensor.handle.size_in_used() - length as u64;
    let prefix = tensor.handle.clone().offset_end(excess);
    tensor.client.write(&prefix, bytes);
}

/// Whether copying so many bytes would hold up a CUDA card.
pub(crate) fn is_bulky(device: &CubeDevice, length: usize) -> bool {
    matches!(device, CubeDevice::Cuda(_)) && length >= PIECE
}

/// CubeCL would copy a batch to pinned memory on one thread, which can take longer than a forward pass.
pub(crate) fn pinned(device: &CubeDevice, data: TensorData) -> TensorData {
    let bytes = data.as_bytes();
    let is_worthwhile = is_bulky(device, bytes.len()) && bytes.len() < MOST_PINNED;
    let Some(mut pinned) = is_worthwhile
        .then(|| cuda::pinned(device, bytes.len()))
        .flatten()
    else {
        return data;
    };
    let pieces = pinned.par_chunks_mut(PIECE).zip(bytes.par_chunks(PIECE));
    pieces.for_each(|(target, source)| target.copy_from_slice(source));
    TensorData::from_bytes(pinned, data.shape().clone(), data.dtype())
}

/// Pending once, then ready.
fn pause() -> impl Future<Output = ()> {
    let mut polls = [Poll::Pending].into_iter();
    std::future::poll_fn(move |_| polls.next().unwrap_or(Poll::Ready(())))
}

/// A tensor on its way to the host. The device goes on working meanwhile.
pub struct Readback(Option<DynFut<Result<TensorData, Error>>>);

impl Readback {
    /// Waits for the values. A failure of the work that computed them is reported here.
    pub fn wait(mut self) -> Result<TensorData, Error> {
        block_on(self.0.take().expect("only `wait` and `drop` take the copy"))
    }

    /// Waits now, which lets go of the tensor.
    pub(crate) fn completed(self) -> Self {
        Self(Some(Box::pin(std::future::ready(self.wait()))))
    }
}

/// Waits too: CubeCL would hand the host buffer to the next copy while the device still writes it.
impl Drop for Readback {
    fn drop(&mut self) {
        self.0.take().map(block_on);
    }
}

impl std::fmt::Debug for Readback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Readback")
    }
}

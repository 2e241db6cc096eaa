//! How much a device can give.

use burn::tensor::Device;
use burn_cubecl::CubeDevice;

use super::HostMemory;
use crate::device::gpu_of;

/// Left on a CUDA card for the kernels and graphs that are loaded later.
const DRIVER: u64 = 256 << 20;

/// What this process can count on, with what it holds on a GPU already. wgpu tells only an adapter's size, and
/// not on every platform.
pub fn free_bytes(device: &Device) -> Option<u64> {
    match gpu_of(device) {
        Some(gpu @ CubeDevice::Cuda(_)) => {
            let (free, _) = crate::cuda::free_and_total(&gpu)?;
            Some((free + super::usage(&gpu).bytes_reserved).saturating_sub(DRIVER))
        }
        Some(gpu) => {
            let size = gpu.client().properties().memory.max_memory()?;
            Some(size / 5 * 4)
        }
        None => HostMemory::query().map(|host| host.default_budget),
    }
}

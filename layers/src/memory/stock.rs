//! Puts the results of Burn's own operations in a step's [arena](super::arena) too.
//!
//! CubeCL asks a policy for the handle and the strides of each new tensor. A device's policy is fixed
//! when its server starts, so this starts the server, with a policy that asks the arena first.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex};

use burn::backend::DeviceOps;
use burn_cubecl::CubeDevice;
use cubecl::client::Client;
use cubecl::server::{Handle, MemoryLayout, MemoryLayoutDescriptor, MemoryLayoutPolicy, Server};
use cubecl::{cuda::CudaRuntime, wgpu::WgpuRuntime};
use cubecl_common::device::{Device, DeviceId, DeviceService, ServiceId};
use cubecl_environment::stream::StreamId;
use cubecl_runtime::runtime::Runtime;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;

use super::arena;

/// Smaller tensors waste little in the pool, and are so many that they would slow the layout down.
const LEAST: usize = 16 << 10;

struct Policy {
    device: CubeDevice,
    usual: Box<dyn MemoryLayoutPolicy>,
}

impl MemoryLayoutPolicy for Policy {
    fn apply(
        &self,
        service: ServiceId,
        stream: StreamId,
        tensors: &[MemoryLayoutDescriptor],
    ) -> (Handle, Vec<MemoryLayout>) {
        let (whole, mut layouts) = self.usual.apply(service, stream, tensors);
        // Without padding, so that a tensor and its copy fall on the same side.
        let sizes = tensors.iter().map(|t| t.shape.num_elements() * t.elem_size);
        let place =
            (sizes.sum::<usize>() >= LEAST).then(|| arena::lend(&self.device, whole.size()));
        let Some(place) = place.flatten() else {
            return (whole, layouts);
        };
        for MemoryLayout { memory, .. } in &mut layouts {
            let [start, end] = [memory.offset_start, memory.offset_end].map(|o| o.unwrap_or(0));
            *memory = place.clone().offset_start(start).offset_end(end);
        }
        // CubeCL allocates what is returned here, and nothing will use it.
        (Handle::new(service, stream, 4), layouts)
    }
}

/// Starts the server of `device`. If the program has used the device already, its server stays as it
/// is, and stock operations draw on the pool.
pub(crate) fn start(device: &CubeDevice) {
    static STARTED: LazyLock<Mutex<HashSet<DeviceId>>> = LazyLock::new(Mutex::default);
    let mut started = crate::lock(&STARTED);
    match device {
        _ if started.contains(&device.id()) => {}
        CubeDevice::Cuda(card) => start_server::<CudaRuntime>(device, card.to_id()),
        CubeDevice::Wgpu(adapter) => start_server::<WgpuRuntime>(device, adapter.to_id()),
        _ => {}
    }
    started.insert(device.id());
}

fn start_server<R: Runtime>(device: &CubeDevice, id: DeviceId) {
    let server = R::Server::init(id);
    let utilities = Server::utilities(&server);
    // The server's own reference and this one.
    if Arc::strong_count(&utilities) == 2 {
        // SAFETY: no thread but this one has seen the server, and it is not called meanwhile, so
        // nothing else borrows the utilities. That is the rule of `Arc::get_mut_unchecked`.
        let policy = unsafe { &mut (*Arc::as_ptr(&utilities).cast_mut()).layout_policy };
        let usual = std::mem::replace(policy, Box::new(ContiguousMemoryLayoutPolicy::new(1)));
        let device = device.clone();
        *policy = Box::new(Policy { device, usual });
    }
    let _ = Client::try_init(id, server);
}

//! How much memory is in use. On the CPU the figures need the [`CountingAllocator`].

pub(crate) mod arena;
mod free;
mod host;
mod host_limits;
mod layout;
pub(crate) mod ledger;
pub(crate) mod lives;
mod malloc;
pub(crate) mod meta;
pub(crate) mod paper;
pub(crate) mod resident;
pub(crate) mod slab;
pub(crate) mod stock;
mod view;
pub(crate) mod watch;

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, atomic::Ordering::Relaxed};

use burn::backend::DeviceId;
use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use cubecl::{MemoryScope, MemoryUsage};

use crate::device::gpu_of;
pub use free::free_bytes;
pub use host::CountingAllocator;
pub use host_limits::HostMemory;
pub use malloc::{limit_malloc_arenas, release_freed_memory};

#[derive(Default)]
struct Meter {
    held: u64,
    peak: u64,
}

static METERS: LazyLock<Mutex<HashMap<DeviceId, Meter>>> = LazyLock::new(Mutex::default);

fn with_meter<R>(device: &CubeDevice, read: impl FnOnce(&mut Meter) -> R) -> R {
    let id = device.client().service_id().device;
    read(crate::lock(&METERS).entry(id).or_default())
}

pub(crate) fn usage(device: &CubeDevice) -> MemoryUsage {
    let report = device.client().memory_report(MemoryScope::Device);
    let streams = report.streams.iter().map(|stream| stream.pools.usage());
    streams.fold(MemoryUsage::default(), |sum, usage| sum.combine(usage))
}

/// Notes what is held now. Pools keep their pages, so a sample after a run sees its peak.
pub(crate) fn sample(device: &CubeDevice) {
    let held = usage(device).bytes_reserved;
    with_meter(device, |meter| meter.held = held);
    note_transient(device, 0);
}

/// Notes `bytes` that were taken from the driver and given back, on top of the last sample.
pub(crate) fn note_transient(device: &CubeDevice, bytes: u64) {
    with_meter(device, |meter| {
        meter.peak = meter.peak.max(meter.held + bytes);
    });
}

/// The bytes of the tensors that exist now. A step's arena counts whole.
pub fn live_bytes(device: &Device) -> u64 {
    match gpu_of(device) {
        Some(gpu) => usage(&gpu).bytes_in_use,
        None => host::LIVE.load(Relaxed) as u64,
    }
}

/// The most that was held on the device since [`reset_peak`]: tensors, workspaces and the
/// allocator's slack.
pub fn peak_bytes(device: &Device) -> u64 {
    match gpu_of(device) {
        Some(gpu) => {
            sample(&gpu);
            with_meter(&gpu, |meter| meter.peak)
        }
        None => host::PEAK.load(Relaxed) as u64,
    }
}

/// Gives unused pages back to the driver, and starts a new measurement of the peak.
pub fn reset_peak(device: &Device) {
    match gpu_of(device) {
        Some(gpu) => {
            device.memory_cleanup();
            with_meter(&gpu, |meter| *meter = Meter::default());
            sample(&gpu);
        }
        None => host::PEAK.store(host::LIVE.load(Relaxed), Relaxed),
    }
}

/// The memory in use as the system sees it, libraries and context included: on CUDA all that is
/// taken on the card, and on the CPU under Linux the process's peak resident size.
pub fn process_bytes(device: &Device) -> Option<u64> {
    match gpu_of(device) {
        Some(gpu @ CubeDevice::Cuda(_)) => {
            crate::cuda::free_and_total(&gpu).map(|(free, total)| total - free)
        }
        Some(_) => None,
        None => host_limits::read_status_bytes("VmHWM:"),
    }
}

/// Bytes as MiB, to one decimal.
pub fn mib(bytes: u64) -> f64 {
    (bytes as f64 / f64::from(1 << 20) * 10.0).round() / 10.0
}

/// What the pools hold, without dedicated allocations.
pub(crate) fn pooled(device: &CubeDevice) -> u64 {
    let report = device.client().memory_report(MemoryScope::Device);
    let streams = report.streams.iter().map(|stream| &stream.pools);
    streams
        .map(|pools| pools.usage().bytes_reserved - pools.dedicated.usage.bytes_reserved)
        .sum()
}

/// Whether the program has installed the [`CountingAllocator`].
pub(crate) fn is_counting() -> bool {
    host::PEAK.load(Relaxed) > 0
}

//! Finds the devices of this machine, and chooses one without ever panicking.

pub(crate) mod cache;
mod choice;
mod precision;
mod survey;

use std::sync::Mutex;

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, TensorData};
use burn_cubecl::CubeDevice;

pub use crate::cuda::{headers::find_headers, tune::refusals};
use crate::memory::{resident::place, stock};
use crate::{Error, cuda};
pub use cache::cache_kernels;
pub use choice::Choice;
pub use precision::computes_in;
pub use survey::{Adapter, Survey};

/// Process-wide switches for the CUDA path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Whether to use cuDNN where it is installed.
    pub cudnn: bool,
    /// Whether f32 convolutions may round their operands to TF32, as PyTorch's do by default.
    pub tf32: bool,
}

static OPTIONS: Mutex<Options> = Mutex::new(Options {
    cudnn: true,
    tf32: true,
});

impl Options {
    /// The options in force. Both start as true.
    pub fn current() -> Self {
        *crate::lock(&OPTIONS)
    }

    /// Puts these in force. A step must not see them change between two of its runs.
    pub fn apply(self) {
        *crate::lock(&OPTIONS) = self;
    }
}

/// A device that has been seen to work.
#[derive(Clone, Debug)]
pub struct Selection {
    /// The device, without autodiff.
    pub device: Device,
    /// Its name, such as `cuda:0 (NVIDIA T4)`.
    pub name: String,
    /// What does the convolutions there.
    pub kernels: &'static str,
    /// Whether it computes in bf16.
    pub bf16: bool,
    /// Whether it computes in f16.
    pub f16: bool,
    /// Whether its kernels can be [profiled](crate::backend::profile).
    pub profiles: bool,
    /// One line on what to install for a faster path, if anything.
    pub advice: Option<String>,
}

/// Opens the device that `choice` names. [`Choice::Auto`] takes CUDA, then a hardware wgpu
/// adapter, then the CPU, and never fails.
pub fn select(choice: Choice) -> Result<Selection, Error> {
    select_for(choice, 0)
}

/// As [`select`], for a process of this [local rank](crate::ranks::Ranks::local_rank). Those of a
/// machine take its cards in turn, from the chosen one on, or the adapters of the best kind.
pub fn select_for(choice: Choice, local_rank: usize) -> Result<Selection, Error> {
    let cuda = |first: usize| {
        let from_there = cuda::libraries::found().cards.len().saturating_sub(first);
        open_cuda(first + local_rank % from_there.max(1))
    };
    let wgpu = |software_too: bool| {
        let adapters = survey::adapters().into_iter();
        let usable = adapters.filter(|(_, software)| software_too || !software);
        let usable: Vec<_> = usable.map(|(device, _)| device).collect();
        let best = usable
            .chunk_by(|a, b| survey::grade(a) == survey::grade(b))
            .next();
        let missing = || "no wgpu adapter was found: install the card's Vulkan driver".to_owned();
        let best = best.ok_or_else(missing)?;
        open(best[local_rank % best.len()].clone(), "wgpu")
    };
    let cpu = || Selection {
        device: Device::flex(),
        name: "cpu".into(),
        kernels: "CPU kernels",
        bf16: false,
        f16: false,
        profiles: true,
        advice: None,
    };
    match choice {
        Choice::Cpu => Ok(cpu()),
        Choice::Wgpu => wgpu(true).map_err(Error::Unavailable),
        Choice::Cuda(index) => cuda(index).map_err(Error::Unavailable),
        Choice::Auto => Ok(cuda(0).unwrap_or_else(|obstacle| Selection {
            advice: Some(obstacle),
            ..wgpu(false).unwrap_or_else(|_| cpu())
        })),
    }
}

fn open_cuda(index: usize) -> Result<Selection, String> {
    let libraries = cuda::libraries::found();
    if let Some(obstacle) = survey::cuda_obstacle(libraries, index) {
        return Err(obstacle);
    }
    let mut selection = open(Device::cuda(index), &format!("cuda:{index}"))?;
    let gpu = gpu_of(&selection.device).expect("a CUDA device is a GPU");
    let card = libraries.cards[index];
    // CubeCL reads its times with a function that older drivers lack.
    selection.profiles = libraries.driver >= Some(12080);
    if Options::current().cudnn {
        selection.advice = survey::cudnn_obstacle(libraries, card, || cuda::cudnn_starts(&gpu));
        if selection.advice.is_none() {
            selection.kernels = "cuDNN";
        }
    }
    Ok(selection)
}

/// Compiles and runs one kernel, which is the only proof that driver and compiler agree.
fn open(device: Device, label: &str) -> Result<Selection, String> {
    let trial = || {
        gpu_of(&device).inspect(stock::start);
        let ones = place(&device, vec![TensorData::from([1i32])])?.remove(0);
        ones.dense(DType::F32).read().wait()
    };
    let trial = std::panic::catch_unwind(std::panic::AssertUnwindSafe(trial));
    let cause = match trial {
        Ok(Ok(data)) if data == TensorData::from([1f32]) => {
            device.memory_cleanup();
            let card = device.identity().map(|identity| identity.name);
            return Ok(Selection {
                name: format!("{label} ({})", card.unwrap_or_default()),
                bf16: computes_in(&device, DType::BF16),
                f16: computes_in(&device, DType::F16),
                device,
                kernels: "portable kernels",
                profiles: true,
                advice: None,
            });
        }
        Ok(Ok(_)) => "a wrong result".to_owned(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "it did not start".to_owned(),
    };
    Err(format!(
        "{label} cannot run a kernel ({cause}): free its memory, or update its driver"
    ))
}

/// `None` for the CPU.
pub(crate) fn gpu_of(device: &Device) -> Option<CubeDevice> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(gpu) => Some(gpu.clone()),
        _ => None,
    }
}

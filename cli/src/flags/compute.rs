//! The flags that choose a device, a precision and a budget.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use clap::ValueEnum;
use smolder_datasets::MemoryLimit;
use smolder_layers::device::{self, Choice, Options, Selection};
use smolder_layers::memory::HostMemory;
use smolder_training::{Budget, Precision, Step, StepConfig, Task};

use super::values::{MOST_SAMPLES, within};
use crate::output::note;
use crate::ranks;

#[derive(clap::Args)]
pub struct DeviceFlags {
    /// auto, cuda, cuda:N, wgpu or cpu
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// On CUDA, do convolutions and attention with the portable kernels
    #[arg(long)]
    no_cudnn: bool,
    /// On CUDA, keep f32 convolutions from rounding to TF32
    #[arg(long)]
    no_tf32: bool,
}

impl DeviceFlags {
    pub fn select(&self) -> Result<Selection> {
        let (cudnn, tf32) = (!self.no_cudnn, !self.no_tf32);
        Options { cudnn, tf32 }.apply();
        device::select_for(self.device, ranks::current().local_rank()).context("--device")
    }
}

/// Says which path a command takes, and what would make it faster.
pub fn announce(selection: &Selection, precision: Precision) {
    note(format_args!(
        "device: {}, {}, {precision}",
        selection.name, selection.kernels
    ));
    selection.advice.iter().for_each(note);
}

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionFlag {
    /// bf16 where the card has it, and f32 elsewhere
    Auto,
    F32,
    Bf16,
    /// With dynamic loss scaling, for cards without bf16
    F16,
}

/// Where and how a model computes.
#[derive(clap::Args)]
pub(super) struct ComputeFlags {
    #[command(flatten)]
    device: DeviceFlags,
    /// The type of activations and working weights
    #[arg(long, default_value = "auto", ignore_case = true)]
    precision: PrecisionFlag,
    /// A ceiling on all that is held on the device, such as 4GiB; on the CPU, caches included
    /// [default: what it has free]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<Budget>,
    /// A ceiling on the host memory of a GPU run: caches, prefetched batches and saves
    /// [default: nine tenths of what is available]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    host_memory: Option<Budget>,
}

impl ComputeFlags {
    /// Until the device is chosen, `--memory` may turn out to be the host's budget.
    pub fn limit_loaders(&self) {
        let available = HostMemory::query().map(|host| Budget(host.default_budget));
        let budgets = [self.memory, self.host_memory, available];
        if let Some(Budget(bytes)) = budgets.into_iter().flatten().min() {
            MemoryLimit::global().set(usize::try_from(bytes).unwrap_or(usize::MAX));
        }
    }

    /// Opens the device and says so.
    pub fn open(&self) -> Result<(Selection, StepConfig)> {
        let selection = self.device.select()?;
        let (precision, supported) = match self.precision {
            PrecisionFlag::Auto => (Precision::auto(&selection), true),
            PrecisionFlag::F32 => (Precision::F32, true),
            PrecisionFlag::Bf16 => (Precision::Bf16, selection.bf16),
            PrecisionFlag::F16 => (Precision::F16, selection.f16),
        };
        ensure!(
            supported,
            "--precision {precision}: {} does not compute in it, so use f32",
            selection.name
        );
        announce(&selection, precision);
        Ok((
            selection,
            StepConfig {
                precision,
                memory: self.memory,
                host_memory: self.host_memory,
                loader_memory: Some(MemoryLimit::global()),
                ..StepConfig::default()
            },
        ))
    }
}

#[derive(clap::Args)]
pub struct InferenceFlags {
    #[command(flatten)]
    compute: ComputeFlags,
    /// Samples or patches in a batch [default: the run's]
    #[arg(long, value_name = "N", value_parser = within(1, MOST_SAMPLES))]
    batch_size: Option<usize>,
}

impl InferenceFlags {
    /// Bounds the loaders while the data is opened, before a step can.
    pub fn limit_loaders(&self) {
        self.compute.limit_loaders();
    }

    pub fn batch_size(&self, default: NonZeroUsize) -> Result<NonZeroUsize> {
        Ok(self
            .batch_size
            .map_or(Ok(default), NonZeroUsize::try_from)?)
    }

    pub fn step<M: Module, T: Task<M>>(&self, model: M, task: T) -> Result<Step<M, T>> {
        let (selection, config) = self.compute.open()?;
        Ok(Step::for_inference(model, task, config, &selection.device)?)
    }
}

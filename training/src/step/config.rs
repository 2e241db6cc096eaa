//! What a step is set up with.

use std::num::NonZeroUsize;

use burn::tensor::DType;
use serde::{Deserialize, Serialize};
use smolder_datasets::MemoryLimit;
use smolder_layers::{device::Selection, ranks::Ranks};

use crate::{Budget, OptimizerConfig, Recompute};

/// The type of activations and of the weights that the layers read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Works for any model on any device.
    #[default]
    F32,
    /// bf16 with exact f32 master weights. Biases, norms and statistics stay f32, so the model must
    /// be made of Smolder's layers, which mix the two. It needs CUDA and Ampere or later.
    Bf16,
    /// As `Bf16`, for GPUs without it. The loss is scaled so that small gradients survive, and a
    /// step whose gradients overflow is skipped and halves the scale.
    F16,
}

impl Precision {
    /// For a model of Smolder's layers: bf16 where the device has it, and f32 elsewhere.
    pub fn auto(selection: &Selection) -> Self {
        if selection.bf16 {
            Self::Bf16
        } else {
            Self::F32
        }
    }

    pub(super) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.dtype().name())
    }
}

/// Configures a [`Step`](crate::Step).
#[derive(Clone, Debug)]
pub struct StepConfig {
    /// f32 by default.
    pub precision: Precision,
    /// AdaBelief by default.
    pub optimizer: OptimizerConfig,
    /// By default, what the budget asks for.
    pub recompute: Recompute,
    /// A ceiling on all that is held on the device, or on the CPU on the step's tensors. By default
    /// it is what the device has free.
    pub memory: Option<Budget>,
    /// A ceiling on the [host memory](crate::Plan::host) of a step on a GPU, and on that of its
    /// [loaders](Self::loader_memory). On the CPU the lower of this and `memory` applies.
    pub host_memory: Option<Budget>,
    /// Makes the budgets cover the whole run, as in the `smolder` command. A plan on the CPU then
    /// includes the kernels' scratch memory and the batches in transit, and each plan sets this limit
    /// to the host memory that it leaves. If that is little, the step also calls
    /// [`release_freed_memory`](smolder_layers::memory::release_freed_memory).
    pub loader_memory: Option<MemoryLimit>,
    /// Rounds the moments, and what a 16-bit weight lacks of its master, to a byte each.
    pub compact_state: bool,
    /// The batches whose gradients are summed for one update. One by default.
    pub accumulate: NonZeroUsize,
    /// Scales the whole gradient down if its norm is larger.
    pub clip_norm: Option<f64>,
    /// Keeps an average of the weights and running statistics that forgets by this factor in each
    /// step, and faster at first. Evaluation and [`Step::model`](crate::Step::model) then use it.
    pub average: Option<f64>,
    /// The source of the model's random draws.
    pub seed: u64,
    /// Plan the step from dry runs, and on a GPU replay it in a fixed layout, as a CUDA graph where
    /// that is possible. Turn this off for a model that breaks the rules in [`Task`](crate::Task).
    pub replay: bool,
    /// The processes that train together, on the weights of rank 0. Each must make the same calls
    /// to its step, its losses and its trainer, in the same order. By default there is only this one.
    pub ranks: Ranks,
    /// Keeps each parameter's moments on one rank only, which sends the others its updates.
    pub shard_optimizer: bool,
}

impl StepConfig {
    /// Returns the lower of `memory` and `host_memory`, which on the CPU bound the same memory.
    pub(super) fn cpu_budget(&self) -> Option<Budget> {
        self.memory.into_iter().chain(self.host_memory).min()
    }
}

impl Default for StepConfig {
    fn default() -> Self {
        Self {
            precision: Precision::default(),
            optimizer: OptimizerConfig::new(),
            recompute: Recompute::default(),
            memory: None,
            host_memory: None,
            loader_memory: None,
            compact_state: false,
            accumulate: NonZeroUsize::MIN,
            clip_norm: None,
            average: None,
            seed: 0,
            replay: true,
            ranks: Ranks::default(),
            shard_optimizer: false,
        }
    }
}

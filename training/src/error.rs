//! What can end a run.

use std::path::PathBuf;

use crate::{Budget, Precision, Remedies};

/// A failure of training. Each message is complete, so none has a source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device failed, or has too little memory.
    #[error(transparent)]
    Device(#[from] smolder_layers::Error),
    /// The device cannot compute in this precision.
    #[error("this device cannot train in {0}: use f32")]
    Precision(Precision),
    /// The plan names a block that the model does not have.
    #[error("block {block} cannot be recomputed: the model has {blocks}, numbered from 0")]
    NoSuchBlock {
        /// The highest that was named.
        block: usize,
        /// The model's checkpoint calls.
        blocks: usize,
    },
    /// Burn panicked in a dry run with [`Recompute::Elementwise`](crate::Recompute::Elementwise).
    #[error("Burn cannot recompute this model's element-wise results: {0}")]
    Elementwise(String),
    /// No part of the model has this name.
    #[error("the model has no stage `{stage}`; it has {}", known.join(", "))]
    NoSuchStage {
        /// What was asked for.
        stage: String,
        /// The outermost parts that there are.
        known: Vec<String>,
    },
    /// A batch could not be had.
    #[error("{0}")]
    Data(Box<dyn std::error::Error + Send + Sync>),
    /// Training diverged.
    #[error("the loss or a gradient is not finite at step {step}: try a lower learning rate")]
    NotFinite {
        /// Counted from one.
        step: usize,
    },
    /// Training ended with a loss that is finite, but a million times the first or more.
    #[error(
        "training has diverged: the loss is {loss:.1e} after step {step}: try a lower learning rate"
    )]
    Diverged {
        /// The steps that were taken.
        step: usize,
        /// The training loss of the weights after them.
        loss: f32,
    },
    /// An evaluation gave NaN.
    #[error("the model's output is not a number: its training has diverged")]
    NotANumber,
    /// No plan fits.
    #[error("the step does not fit in {budget}: it needs {least}{remedies}")]
    OverBudget {
        /// What was given.
        budget: Budget,
        /// A budget that would do.
        least: Budget,
        /// What else would.
        remedies: Remedies,
    },
    /// The host memory that a plan needs exceeds [`host_memory`](crate::StepConfig::host_memory).
    #[error("the run needs {needed} of host memory, which exceeds the host budget of {budget}")]
    OverHostBudget {
        /// What was given.
        budget: Budget,
        /// A budget that would do.
        needed: Budget,
    },
    /// The host memory that a plan needs exceeds what the process can allocate, whatever the budget.
    #[error(
        "the run needs {needed} of host memory, and only {capacity} is available within this process's cgroup and ulimit: use a smaller batch or model, or free host memory"
    )]
    HostCapacity {
        /// Of the leanest plan.
        needed: Budget,
        /// What was available when the step was created.
        capacity: Budget,
    },
    /// The step has no values for its weights, and so can only plan.
    #[error(
        "the model's weights ({0}) were not initialized: they exceed the budget or the host's memory, or the step is for planning only"
    )]
    WeightsNotInitialized(Budget),
    /// A batch's tensor cannot be converted to f32 or i32 without loss.
    #[error("tensor {index} of the batch has dtype {dtype}, and {cause}: pass f32 or i32")]
    BatchDType {
        /// Counted from zero.
        index: usize,
        /// Its element type.
        dtype: &'static str,
        /// Why it cannot be converted.
        cause: String,
    },
    /// There is no dry run to plan from.
    #[error("a budget needs a step with `replay` on, and on the CPU the `CountingAllocator`")]
    NoForecast,
    /// The task does not tell the shapes of other batches.
    #[error("a search for a batch size needs a task that has `resized`")]
    NoResizing,
    /// A step was given too many parts, or none.
    #[error("a step was given {count} parts, and `accumulate` allows 1 to {most}")]
    Parts {
        /// What it was given.
        count: usize,
        /// What it was set up for.
        most: usize,
    },
    /// The ranks were not set up alike.
    #[error("the ranks differ in {what}: rank {rank} has {}, and rank 0 has {}", values[0], values[1])]
    Dissent {
        /// What was compared.
        what: &'static str,
        /// The first that differs from rank 0.
        rank: usize,
        /// Its value, and that of rank 0.
        values: [String; 2],
    },
    /// Ranks could take different paths through the model.
    #[error("several ranks need a step with `replay` on, which runs the same operations on each")]
    NotInStep,
    /// A run's folder was given to the wrong ranks.
    #[error("rank 0 must be given the run's folder, and no other rank")]
    NotLeading,
    /// No loss scale makes the f16 gradients finite.
    #[error("the gradients overflow f16 at every loss scale: use bf16 or f32")]
    Overflow,
    /// A run's folder holds something already.
    #[error("{} is not empty, and a run never overwrites: name another folder", .0.display())]
    Occupied(PathBuf),
    /// Another process has a run's folder open.
    #[error("another process is writing the run in {}", .0.display())]
    InUse(PathBuf),
    /// A saved state is of another model or optimiser.
    #[error("the saved state does not fit the model and its optimiser: {0}")]
    Changed(String),
    /// The run was asked to stop.
    #[error("interrupted after step {step}")]
    Interrupted {
        /// The steps that were taken.
        step: usize,
    },
    /// A run could not be opened.
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// The reason.
        cause: String,
    },
    /// A file could not be written.
    #[error("cannot write to {}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: std::io::Error,
    },
}

impl From<smolder_datasets::Error> for Error {
    fn from(error: smolder_datasets::Error) -> Self {
        Self::Data(error.into())
    }
}

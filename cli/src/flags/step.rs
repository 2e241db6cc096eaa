//! The flags that describe a training step.

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use burn::tensor::Device;
use clap::ValueEnum;
use smolder_training::{Algorithm, OptimizerConfig, Recompute, StepConfig};
use smolder_zoo::{Entry, Sizes, Task};

use super::Setup;
use super::compute::ComputeFlags;
use super::shape::{Shape, format_shape, parse_shape};
use super::values::{BatchSize, MOST_SAMPLES, batch_size, positive, share, within};
use crate::ranks;

/// Kernels index with 32 bits, and the zoo's widest layers have 64 values for a pixel or a voxel.
const MOST_PIXELS: usize = 1 << 26;
/// Likewise, with up to 4096 values for a token.
const MOST_TOKENS: usize = 1 << 20;

#[derive(Clone, Copy, ValueEnum)]
enum OptimizerFlag {
    Adabelief,
    /// AdaBelief with Nesterov momentum
    AdabeliefNesterov,
    /// SGD with Nesterov momentum
    Nesterov,
    Adamw,
}

#[derive(clap::Args)]
pub struct StepFlags {
    /// A name from `smolder models`, such as resnet50
    #[arg(long, value_parser = smolder_zoo::find)]
    pub model: &'static Entry,
    #[command(flatten)]
    compute: ComputeFlags,
    /// Samples in a batch, on each rank, or auto [default: by the task]
    #[arg(long, value_name = "N", value_parser = batch_size)]
    batch_size: Option<BatchSize>,
    /// Batches whose gradients are summed for one step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1, 4096))]
    accumulate: usize,
    /// The side of a square image, or its height and width [default: the model's]
    #[arg(long, value_name = "N|HxW", value_parser = parse_shape, group = "size")]
    image_size: Option<Shape>,
    /// The side of the square or cube that a U-Net sees, or that of each axis [default: from the data]
    #[arg(long, value_name = "N|HxW|DxHxW", value_parser = parse_shape, group = "size")]
    patch_size: Option<Shape>,
    /// The tokens that a language model sees [default: the model's]
    #[arg(long, value_name = "N", value_parser = within(1, 65_535), group = "size")]
    context: Option<usize>,
    /// Leave out the dropout and stochastic depth of the model's paper
    #[arg(long)]
    no_dropout: bool,
    /// Blocks to run again in the backward pass: all, none, or a list such as 0-3,7
    /// [default: auto, the fastest choice that fits]
    #[arg(long, value_name = "BLOCKS")]
    recompute: Option<Recompute>,
    /// Round the optimiser's state to a byte for each value
    #[arg(long)]
    compact_state: bool,
    /// Under mpirun, keep each parameter's moments on one rank only
    #[arg(long)]
    shard_optimizer: bool,
    /// Scale the gradient down where its norm is above this
    #[arg(long, value_name = "X", value_parser = positive, allow_negative_numbers = true)]
    clip_norm: Option<f64>,
    /// Evaluate and save an average of the weights that forgets by this factor, such as 0.999
    #[arg(long, value_name = "X", value_parser = share, allow_negative_numbers = true)]
    ema: Option<f64>,
    /// The optimiser
    #[arg(long, default_value = "adabelief", ignore_case = true)]
    optimizer: OptimizerFlag,
    /// The source of all randomness
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

/// The name of the flag that sizes a task's input.
pub fn size_flag(task: Task) -> &'static str {
    match task {
        Task::Classification => "image-size",
        Task::Segmentation => "patch-size",
        Task::Language => "context",
    }
}

impl StepFlags {
    /// Opens the device and says so. The arguments are the command's own defaults.
    pub fn resolve(&self, batch_size: usize, sizes: Sizes) -> Result<Setup> {
        self.resolve_with_shape(batch_size, sizes, &vec![sizes.size; self.model.axes])
    }

    /// As [`Self::resolve`], with `default_shape` in place of `sizes.size`.
    pub fn resolve_with_shape(
        &self,
        batch_size: usize,
        sizes: Sizes,
        default_shape: &[usize],
    ) -> Result<Setup> {
        let given = match self.batch_size {
            Some(BatchSize::Samples(samples)) => samples,
            _ => 1,
        };
        let (shape, most_samples) = self.resolve_shape(given, default_shape)?;
        let batch_size = match self.batch_size {
            Some(BatchSize::Samples(samples)) => NonZeroUsize::new(samples),
            Some(BatchSize::Auto) => None,
            None => NonZeroUsize::new(batch_size.min(most_samples)),
        };
        let (selection, config) = self.compute.open()?;
        let algorithm = match self.optimizer {
            OptimizerFlag::Adabelief => Algorithm::AdaBelief,
            OptimizerFlag::AdabeliefNesterov => Algorithm::AdaBeliefNesterov,
            OptimizerFlag::Nesterov => Algorithm::Nesterov,
            OptimizerFlag::Adamw => Algorithm::AdamW,
        };
        Ok(Setup {
            selection,
            config: StepConfig {
                optimizer: OptimizerConfig::new().with_algorithm(algorithm),
                recompute: self.recompute.clone().unwrap_or_default(),
                compact_state: self.compact_state,
                accumulate: self.accumulate.try_into()?,
                clip_norm: self.clip_norm,
                average: self.ema,
                seed: self.seed,
                ranks: ranks::current(),
                shard_optimizer: self.shard_optimizer,
                ..config
            },
            sizes: Sizes {
                size: shape.iter().copied().fold(1, usize::max),
                dropout: !self.no_dropout,
                ..sizes
            },
            shape,
            batch_size,
            least_useful: match self.model.task {
                Task::Classification => 16,
                Task::Language => 8,
                Task::Segmentation => 2,
            },
            most_samples,
        })
    }

    /// Returns whether a flag sets the shape of a sample.
    pub fn has_shape(&self) -> bool {
        self.image_size.is_some() || self.patch_size.is_some() || self.context.is_some()
    }

    /// Returns the shape of a sample, and the maximum batch size at that shape.
    fn resolve_shape(&self, batch_size: usize, default: &[usize]) -> Result<(Vec<usize>, usize)> {
        let Entry {
            name,
            task,
            least_size,
            axes,
            ..
        } = *self.model;
        let flag = format!("--{}", size_flag(task));
        let context = self.context.map(|length| Shape(vec![length]));
        let (given, limit, unit) = match task {
            Task::Classification => (&self.image_size, MOST_PIXELS, "pixels"),
            Task::Segmentation => (&self.patch_size, MOST_PIXELS, "pixels or voxels"),
            Task::Language => (&context, MOST_TOKENS, "tokens"),
        };
        if given.is_none() && self.has_shape() {
            bail!("{name} is a {task} model, whose input is sized by {flag}");
        }
        let shape = match given.as_ref().map_or(default, |shape| &shape.0) {
            &[side] => vec![side; axes],
            sides => sides.to_vec(),
        };
        ensure!(
            shape.len() == axes,
            "{flag} has {} sides, but {name} takes one number or {}",
            shape.len(),
            if axes == 3 { "DxHxW" } else { "HxW" }
        );
        let size = format_shape(&shape);
        ensure!(
            shape.iter().all(|&side| side >= least_size),
            "{flag} {size}: {name} needs {least_size} or more"
        );
        let max_batch_size = MOST_SAMPLES.min((limit - 1) / shape.iter().product::<usize>());
        ensure!(
            batch_size <= max_batch_size,
            "--batch-size {batch_size} at {flag} {size}: a batch must have fewer than {limit} {unit}"
        );
        Ok((shape, max_batch_size))
    }

    /// The tokens that a language model sees: `--context`, or else `default`.
    pub fn context(&self, default: usize) -> usize {
        self.context.unwrap_or(default)
    }

    /// Bounds the loaders while the data is opened, before a step can.
    pub fn limit_loaders(&self) {
        self.compute.limit_loaders();
    }

    /// Where to create a model, so that a seed gives the same weights on every device.
    pub fn seeded_cpu(&self) -> Device {
        let cpu = Device::flex();
        cpu.seed(self.seed);
        cpu
    }
}

//! `smolder train`

mod batch;
mod class_weights;
mod course;
mod data;
mod images;
mod preprocessing;
mod record;
mod session;
mod settings;
mod signals;
mod start;
mod stored_path;
mod text;
mod volumes;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, ValueEnum};
use smolder_training::RunFolder;
use smolder_zoo::Task;

use crate::flags::{DataFlags, StepFlags, non_negative, share};
use crate::output::Output;
use crate::ranks;
use crate::weights::WeightFlags;
use session::{Job, Session};
pub use settings::lenient;
pub use signals::{STOPPED, Stopped};
pub use stored_path::parse_stored_path;

/// Train a model, and write its weights and metrics to a folder
#[derive(clap::Args)]
#[command(
    override_usage = "smolder train [OPTIONS] ((--model MODEL | --weights RUN) --data DATA --out RUN | --resume RUN)",
    after_help = "Examples:\n  \
    smolder train --model resnet50 --pretrained --data photos --epochs 10 --out runs/photos\n  \
    smolder train --resume runs/photos"
)]
pub struct Flags {
    #[command(flatten)]
    step: StepFlags,
    /// Class folders, a CSV, MNIST or CIFAR; images with masks; text; or builtin:shapes
    #[arg(long)]
    data: PathBuf,
    #[command(flatten)]
    layout: DataFlags,
    /// Pass over files that cannot be read, and list them
    #[arg(long)]
    skip_bad: bool,
    /// A tokenizer.json, or hf:OWNER/NAME [default: that of the weights, or else by character]
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// A new or empty folder for the run
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    /// Go on from a run's last save, with its own flags
    #[arg(long, value_name = "RUN")]
    resume: Option<PathBuf>,
    /// A TOML file with flags as its keys. The command line wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    start: WeightFlags,
    /// Train the head alone, or from a stage such as layer4 or blocks.10 on
    #[arg(long, value_name = "STAGE", requires = "start")]
    #[allow(
        clippy::option_option,
        reason = "clap's form of a flag whose value is optional"
    )]
    freeze: Option<Option<String>>,
    /// Passes over the data [default: 40, or from loaded weights 10, and 3 for a GPT]
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    epochs: Option<NonZeroUsize>,
    /// Steps to take, in place of --epochs
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroUsize>,
    /// Stop once so many evaluations in a row are no better than the best
    #[arg(long, value_name = "N")]
    patience: Option<NonZeroUsize>,
    /// Save every so many steps, besides every epoch and every ten minutes
    #[arg(long, value_name = "STEPS")]
    save_every: Option<NonZeroUsize>,
    /// The full learning rate [default: 0.001, or 0.02 for nesterov; a tenth of that to fine-tune
    /// the body of a model without BatchNorm]
    #[arg(long, value_name = "X", value_parser = non_negative, allow_negative_numbers = true)]
    lr: Option<f64>,
    /// Decoupled weight decay, not applied to norms and biases [default: 0.01]
    #[arg(long, value_name = "X", value_parser = non_negative, allow_negative_numbers = true)]
    weight_decay: Option<f64>,
    /// The shape of the learning rate
    #[arg(long, default_value = "cosine", ignore_case = true)]
    schedule: ScheduleFlag,
    /// The share of each target that is spread over all classes
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = share, allow_negative_numbers = true)]
    label_smoothing: f64,
    /// How much each class counts in the training loss; balanced evens out their sizes
    #[arg(long, value_name = "balanced|W1,W2,...", allow_hyphen_values = true)]
    class_weights: Option<class_weights::ClassWeights>,
    /// Show a dashboard with plots in place of the progress bar
    #[arg(long)]
    tui: bool,
    /// How training pictures and patches are varied [default: basic]
    #[arg(long, ignore_case = true)]
    augment: Option<Augment>,
    /// Mirror half of the training images
    #[arg(long)]
    flip: bool,
    /// The values that become black and white in 16-bit and float images [default: the range of
    /// the training images]
    #[arg(long, value_name = "MIN,MAX|per-image", value_parser = preprocessing::parse_pixel_range, allow_hyphen_values = true)]
    pixel_range: Option<smolder_zoo::PixelRange>,
    #[command(flatten)]
    output: Output,
    /// A resumed run's batch, on all ranks together.
    #[arg(skip)]
    whole_batch: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum ScheduleFlag {
    /// A short warm-up, then a cosine towards zero
    Cosine,
    /// A short warm-up, then a tenth of the rate at a half and again at three quarters
    Step,
    /// The full rate throughout
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Augment {
    /// A plain resize
    None,
    /// A random crop; for patches, a rotation, a zoom and another contrast
    Basic,
    /// Also mirroring, RandAugment, mixup, cutmix and erasing; for patches, mirroring
    Strong,
}

impl Flags {
    /// The folder of the run to resume. A new run's must be free.
    fn open_run(&self) -> Result<Option<RunFolder>> {
        if let Some(run) = &self.resume {
            return Ok(Some(RunFolder::resume(run).context("--resume")?));
        }
        let advice = || match RunFolder::settings::<serde::de::IgnoredAny>(&self.out) {
            Ok(_) => format!(
                "--out (`smolder train --resume {}` goes on with that run)",
                self.out.display()
            ),
            Err(_) => "--out".to_owned(),
        };
        RunFolder::check_free(&self.out).with_context(advice)?;
        Ok(None)
    }

    /// Refuses the flags that the model's task has no use for.
    fn check_task(&self) -> Result<()> {
        let (name, task) = (self.step.model.name, self.step.model.task);
        for (flag, is_given, applies) in [
            (
                "--tokenizer",
                self.tokenizer.is_some(),
                task == Task::Language,
            ),
            (
                "--augment",
                self.augment.is_some_and(|augment| augment != Augment::None),
                task != Task::Language,
            ),
            ("--flip", self.flip, task != Task::Language),
            (
                "--label-smoothing",
                self.label_smoothing > 0.0,
                task == Task::Classification,
            ),
            (
                "--pixel-range",
                self.pixel_range.is_some(),
                task == Task::Classification,
            ),
            (
                "--class-weights",
                self.class_weights.is_some(),
                task == Task::Classification,
            ),
        ] {
            ensure!(
                applies || !is_given,
                "{flag} does not apply to {name}, a {task} model"
            );
        }
        self.layout.check_model(self.step.model, &self.data)
    }
}

pub fn run(matches: &ArgMatches, start: Instant) -> Result<()> {
    let (flags, settings) = &settings::resolve(matches)?;
    flags.step.limit_loaders();
    let ranks = ranks::current();
    ensure!(
        !flags.tui || ranks.count() == 1,
        "--tui needs the terminal to itself, so not several ranks"
    );
    flags
        .tui
        .then(crate::progress::check_terminal)
        .transpose()?;
    let resumed = ranks::on_the_lead(|| flags.open_run())?.flatten();
    flags.check_task()?;
    let session = Session {
        has_state: ranks.any(resumed.as_ref().is_some_and(RunFolder::has_state)),
        flags,
        settings: settings.clone(),
        resumed,
        start,
    };
    let outcome = match flags.step.model.task {
        Task::Classification => images::run(session),
        Task::Segmentation => volumes::run(session),
        Task::Language => text::run(session),
    };
    outcome.map_err(|error| crate::check::explain(error, &flags.data, flags.step.model))
}

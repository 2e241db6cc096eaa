//! `smolder predict`

mod classes;
mod masks;
mod results;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use burn::tensor::Device;
use smolder_datasets::{pictures_among, scans_among};
use smolder_zoo::{Model, Task};

use crate::flags::InferenceFlags;
use crate::output::Output;
use crate::weights::TrainedFlags;
use results::Results;

/// Print the likeliest classes of pictures, or write the masks of pictures or volumes
#[derive(clap::Args)]
#[command(
    override_usage = "smolder predict [OPTIONS] (RUN | --weights FILE | --model MODEL --pretrained) FILE...",
    after_help = "Examples:\n  smolder predict --model resnet50 --pretrained photo.jpg\n  \
        smolder predict runs/brain scan.nii.gz --out masks"
)]
pub struct Flags {
    /// A run directory, unless --model or --weights is given, and then files or directories of them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    trained: TrainedFlags,
    /// The folder for a U-Net's masks. No file in it is replaced
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Exit with status 0 even if some inputs cannot be read
    #[arg(long)]
    skip_bad: bool,
    #[command(flatten)]
    inference: InferenceFlags,
    #[command(flatten)]
    output: Output,
}

pub fn run(flags: &Flags) -> Result<()> {
    flags.inference.limit_loaders();
    let (run, files) = flags.paths.split_at(usize::from(flags.trained.needs_run()));
    let refuse_language = |name| format!("{name} is a language model: use `smolder generate`");
    if let Some(entry) = flags
        .trained
        .model
        .filter(|entry| entry.task == Task::Language)
    {
        bail!("--model: {}", refuse_language(entry.name));
    }
    ensure!(
        !files.is_empty(),
        "name a run and then pictures, or pictures and --model"
    );
    let trained = flags.trained.find(run.first())?;
    let model = trained.load(&Device::flex())?;
    let (files, problems) = match model {
        Model::Classifier(_) => pictures_among(files),
        _ => scans_among(files),
    };
    let mut results = Results::new(problems);
    let outcome = match model {
        Model::Classifier(model) => classes::run(flags, &trained, model, &files, &mut results),
        Model::UNet2d(model) => masks::run::<4, 3>(flags, &trained, model, &files, &mut results),
        Model::UNet3d(model) => masks::run::<5, 4>(flags, &trained, model, &files, &mut results),
        Model::Gpt(_) => bail!(refuse_language(trained.entry.name)),
    };
    results.print(flags, outcome)
}

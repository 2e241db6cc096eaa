//! `smolder generate`

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use smolder_layers::catch_kernel_failure;
use smolder_training::{Precision, Sampler};
use smolder_zoo::{Model, Task};

use crate::flags::{DeviceFlags, announce, non_negative, within};
use crate::output::Output;
use crate::weights::TrainedFlags;

/// Continue a text with a language model
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  smolder generate --model gpt2 --pretrained --prompt \"Once upon a time\""
)]
pub struct Flags {
    /// A run directory
    #[arg(required_unless_present_any = ["model", "start"], conflicts_with_all = ["model", "start"])]
    run: Option<PathBuf>,
    #[command(flatten)]
    trained: TrainedFlags,
    /// The text to go on from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The tokens to add
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = within(0, 1_000_000))]
    tokens: usize,
    /// 0 takes the likeliest token, and more than 1 gives unlikely ones a better chance
    #[arg(long, value_name = "T", default_value_t = 0.8, value_parser = non_negative, allow_negative_numbers = true)]
    temperature: f64,
    /// Draw from the K likeliest tokens only
    #[arg(long, value_name = "K", value_parser = within(1, 1_000_000))]
    top_k: Option<usize>,
    /// The source of the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    output: Output,
}

pub fn run(flags: &Flags) -> Result<()> {
    let trained = flags.trained.find(flags.run.as_ref())?;
    let (name, task) = (trained.entry.name, trained.entry.task);
    ensure!(
        task == Task::Language,
        "{name} is a {task} model: use `smolder predict`"
    );
    let tokenizer = trained.tokenizer()?;
    let prompt = tokenizer.encode(&flags.prompt).context("--prompt")?;
    ensure!(!prompt.is_empty(), "--prompt: give some text to go on from");
    let selection = flags.device.select()?;
    announce(&selection, Precision::F32);
    let device = &selection.device;
    let Model::Gpt(model) = catch_kernel_failure(device, || trained.load(device))?? else {
        bail!("{name} is no GPT");
    };

    let mut sampler = Sampler::new(flags.temperature as f32, flags.top_k, flags.seed);
    let tokens: Vec<_> = model
        .try_generate(&prompt, |logits| sampler.draw(logits))
        .take(flags.tokens)
        .collect::<Result<_, _>>()?;
    ensure!(
        tokens.len() == flags.tokens,
        "the model's output is not finite: its weights are damaged"
    );
    // Some tokenizers decode a token differently at the start of a text.
    let text = tokenizer.decode(&[prompt, tokens.clone()].concat())?;
    flags.output.print(
        &json!({ "prompt": flags.prompt, "text": text, "tokens": tokens }),
        &text,
    )
}

//! `smolder export`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use burn::tensor::Device;
use serde_json::json;

use crate::output::Output;
use crate::weights::TrainedFlags;

/// Write weights that timm, or transformers for GPT-2, loads with strict=True, with their metadata
#[derive(clap::Args)]
#[command(after_help = "Example:\n  smolder export runs/photos --out photos.safetensors")]
pub struct Flags {
    /// A run directory
    #[arg(required_unless_present_any = ["model", "start"], conflicts_with_all = ["model", "start"])]
    run: Option<PathBuf>,
    #[command(flatten)]
    trained: TrainedFlags,
    /// A safetensors file that does not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    output: Output,
}

/// A file under one of these names would fail only later, in another program.
const OTHER_FORMATS: [&str; 9] = [
    "onnx", "pt", "pth", "ckpt", "h5", "npz", "gguf", "tflite", "bpk",
];

pub fn run(flags: &Flags) -> Result<()> {
    let out = flags.out.display();
    ensure!(
        flags.out.symlink_metadata().is_err(),
        "--out: {out} exists, and an export never overwrites"
    );
    let extension = flags.out.extension().unwrap_or_default();
    ensure!(
        !OTHER_FORMATS
            .iter()
            .any(|other| extension.eq_ignore_ascii_case(other)),
        "--out {out}: an export is in safetensors format, so name it {}",
        flags.out.with_extension("safetensors").display()
    );
    let trained = flags.trained.find(flags.run.as_ref())?;
    let (weights, metadata) = (trained.load(&Device::flex())?, trained.collect_metadata()?);
    (trained.entry).export_with_metadata(&weights, &metadata, &flags.out)?;
    let model = trained.entry.name;
    let result = json!({ "model": model, "file": out.to_string() });
    flags
        .output
        .print_lines(&result, [format!("{model} saved in {out}")])
}

//! Where a model's weights come from: the hub, a file or a run.

mod description;
mod source;
mod trained;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use smolder_zoo::Entry;

pub use description::Description;
pub use source::{Weights, open_tokenizer};
pub use trained::{Trained, TrainedFlags};

/// The file that holds a language run's tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";

#[derive(clap::Args)]
#[group(id = "start", multiple = false)]
pub struct WeightFlags {
    /// Take the model's published weights, through the Hugging Face cache
    #[arg(long)]
    pub pretrained: bool,
    /// Take the weights of a run, a safetensors or PyTorch file, or hf:OWNER/NAME, with their
    /// input size, preprocessing and classes
    #[arg(long, value_name = "RUN|FILE")]
    pub weights: Option<PathBuf>,
}

impl WeightFlags {
    pub fn is_given(&self) -> bool {
        self.pretrained || self.weights.is_some()
    }

    /// Returns the weights that the flags name, downloaded if necessary. Without `entry`, the
    /// weights must name their model.
    pub fn open(&self, entry: Option<&'static Entry>) -> Result<Option<Weights>> {
        let weights = match &self.weights {
            Some(path) => Weights::open(path, entry).context("--weights")?,
            None if self.pretrained => {
                Weights::open_pretrained(entry.context("--pretrained needs --model")?)
                    .context("--pretrained (--weights FILE takes a file that you have)")?
            }
            None => return Ok(None),
        };
        Ok(Some(weights))
    }
}

/// Returns the model that the value of `--weights` names.
pub fn identify_model(path: &Path) -> Result<&'static Entry> {
    Ok(Weights::open(path, None).context("--weights")?.entry)
}

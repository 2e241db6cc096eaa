//! A trained model, as the commands that use one find and load it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::tensor::Device;
use smolder_datasets::Tokenizer;
use smolder_training::RunFolder;
use smolder_zoo::{Entry, Head, Metadata, Model, Preprocessing, Task};

use super::{Description, TOKENIZER, WeightFlags, Weights};

/// With as many, the widest activation fits the 128 MiB that every wgpu adapter can bind.
const BATCH_PIXELS: usize = 1 << 18;

/// A trained model: a run's, or one of the zoo with weights.
#[derive(clap::Args)]
pub struct TrainedFlags {
    /// A model of the zoo, in place of a run [default: the one that --weights names]
    #[arg(long, value_parser = smolder_zoo::find, requires = "start")]
    pub model: Option<&'static Entry>,
    #[command(flatten)]
    weights: WeightFlags,
    /// Take the run's best weights, and not its latest
    #[arg(long, conflicts_with_all = ["model", "weights"])]
    best: bool,
}

pub struct Trained {
    pub entry: &'static Entry,
    pub description: Description,
    source: Source,
}

#[allow(clippy::large_enum_variant, reason = "a command holds one")]
enum Source {
    Run {
        file: PathBuf,
        tokenizer: Option<Tokenizer>,
    },
    Weights(Weights),
}

impl TrainedFlags {
    /// Whether the model must come from a run directory among the positional arguments.
    pub fn needs_run(&self) -> bool {
        self.model.is_none() && !self.weights.is_given()
    }

    pub fn find(&self, run: Option<&PathBuf>) -> Result<Trained> {
        if let Some(mut weights) = self.weights.open(self.model)? {
            if self.weights.pretrained && weights.entry.task == Task::Classification {
                let preprocessing = weights.entry.preprocessing(weights.metadata.sizes);
                weights.metadata.preprocessing = Some(preprocessing.with_adaptive_decoding());
            }
            return Trained::from_weights(weights);
        }
        let run = run.context("name a run, or pass --weights, or --model and --pretrained")?;
        ensure!(
            run.is_dir(),
            "{} is not a run directory: name one, or pass --weights, or --model and --pretrained",
            run.display()
        );
        Trained::of_run(run, self.best)
    }
}

impl Trained {
    pub fn of_run(run: &Path, best: bool) -> Result<Self> {
        let (entry, description) = Description::read(run)?;
        let file = run.join(match best {
            true => RunFolder::BEST,
            false => RunFolder::LATEST,
        });
        let tokenizer = (entry.task == Task::Language)
            .then(|| Tokenizer::open(&run.join(TOKENIZER)))
            .transpose()?;
        Ok(Self {
            entry,
            description,
            source: Source::Run { file, tokenizer },
        })
    }

    fn from_weights(weights: Weights) -> Result<Self> {
        let (entry, metadata) = (weights.entry, &weights.metadata);
        let (sizes, mut labels) = (metadata.sizes, metadata.labels.clone());
        if entry.task == Task::Segmentation && labels.is_empty() {
            labels.extend(0..sizes.classes as i64);
        }
        let pixel_count: usize = metadata.input_shape(entry.axes).iter().product();
        let description = Description {
            model: entry.name.to_owned(),
            sizes,
            shape: metadata.shape.clone(),
            flip: None,
            classes: metadata.classes.clone(),
            labels,
            preprocessing: metadata.preprocessing.clone(),
            unet: metadata.unet,
            scan_preprocessing: metadata.scan_preprocessing.clone(),
            case_format: match metadata.case_format.clone() {
                Some(json) => serde_json::from_value(json)
                    .context("invalid `case_format` in the weights' metadata")?,
                None => smolder_datasets::CaseFormat::format_1(),
            },
            position_count: None,
            batch_size: NonZeroUsize::new(BATCH_PIXELS / pixel_count).unwrap_or(NonZeroUsize::MIN),
            seed: 0,
            fingerprints: [0; 2],
            spot_checks: Vec::new(),
            skipped: 0,
            samples: [0; 2],
        };
        Ok(Self {
            entry,
            description,
            source: Source::Weights(weights),
        })
    }

    /// Returns what an export of the model stores.
    pub fn collect_metadata(&self) -> Result<Metadata> {
        let weights = match &self.source {
            Source::Run { file, tokenizer } => {
                return Ok(Metadata {
                    split: self.entry.read_metadata(file)?.split,
                    ..self.description.to_metadata(tokenizer.as_ref())
                });
            }
            Source::Weights(weights) => weights,
        };
        let tokenizer = match self.entry.task {
            Task::Language => weights.find_own_tokenizer()?,
            _ => None,
        };
        Ok(Metadata {
            preprocessing: (self.entry.task == Task::Classification).then(|| self.preprocessing()),
            // Not the description's, which numbers unknown labels from zero.
            labels: weights.metadata.labels.clone(),
            split: weights.metadata.split.clone(),
            ..self.description.to_metadata(tokenizer.as_ref())
        })
    }

    /// Returns the side of each axis of the model's input.
    pub fn input_shape(&self) -> Vec<usize> {
        self.description.input_shape(self.entry.axes)
    }

    pub fn preprocessing(&self) -> Preprocessing {
        let own = self.description.preprocessing.clone();
        own.unwrap_or_else(|| self.entry.preprocessing(self.description.sizes))
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = match &self.source {
            Source::Run { tokenizer, .. } => {
                tokenizer.clone().context("the model has no tokenizer")?
            }
            Source::Weights(weights) => weights.load_tokenizer()?,
        };
        let tokens = self.description.sizes.classes;
        ensure!(
            tokenizer.len() == tokens,
            "the tokenizer has {} tokens, and the model {tokens}",
            tokenizer.len()
        );
        Ok(tokenizer)
    }

    pub fn load(&self, device: &Device) -> Result<Model> {
        let (entry, sizes) = (self.entry, self.description.sizes);
        let model = entry.create_from_metadata(&self.description.to_metadata(None), device)?;
        let (file, (model, head)) = match &self.source {
            // Unlike other files, a run's must have a checksum.
            Source::Run { file, .. } => {
                let bytes = RunFolder::read_weights(file)?;
                (file, entry.load_bytes(model, bytes, file)?)
            }
            Source::Weights(Weights { file, .. }) => (file, entry.load(model, file)?),
        };
        ensure!(
            head == Head::Loaded,
            "{} has no head (`{}.weight`) for {} classes: train one with `smolder train --weights`",
            file.display(),
            entry.head,
            sizes.classes
        );
        Ok(model.valid())
    }
}

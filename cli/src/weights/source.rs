//! Resolves `--weights` and `--pretrained` to a local file and its metadata.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use smolder_datasets::Tokenizer;
use smolder_training::RunFolder;
use smolder_zoo::{Entry, Error, Metadata, Task, hub};

use super::TOKENIZER;

const CONFIG: &str = "config.json";

/// A weights file whose header has been read. Loading it verifies the rest.
pub struct Weights {
    pub entry: &'static Entry,
    pub file: PathBuf,
    pub metadata: Metadata,
    /// From `hf:OWNER/NAME`.
    repository: Option<String>,
}

fn parse_repository(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("hf:")
}

/// Opens a `tokenizer.json`, or that of `hf:OWNER/NAME`.
pub fn open_tokenizer(path: &Path) -> Result<Tokenizer> {
    let file = parse_repository(path).map_or_else(|| Ok(path.to_owned()), hub::tokenizer)?;
    Ok(Tokenizer::open(&file)?)
}

/// Downloads a repository's weights and, into the same directory, the files that describe them.
fn download_weights(repository: &str) -> Result<PathBuf> {
    let fetch_weights = || hub::weights(repository, std::io::stderr().is_terminal());
    let file = fetch_weights()?;
    let has_own_metadata =
        !file.with_file_name(CONFIG).exists() && smolder_zoo::identify_model(&file).is_ok();
    if has_own_metadata {
        return Ok(file);
    }
    if let Some(config) = hub::fetch_optional(repository, CONFIG)? {
        // A malformed file is reported when the metadata is read.
        let config = serde_json::from_slice::<serde_json::Value>(&std::fs::read(config)?);
        if config.is_ok_and(|config| config["model_type"] == "vit") {
            hub::fetch_optional(repository, "preprocessor_config.json")?;
        }
    }
    // A cache hit, unless those downloads found a newer revision.
    Ok(fetch_weights()?)
}

impl Weights {
    /// Opens a file, the `model.safetensors` of a directory, or that of `hf:OWNER/NAME`.
    pub(super) fn open(path: &Path, entry: Option<&'static Entry>) -> Result<Self> {
        let repository = parse_repository(path);
        let file = match repository {
            Some(repository) => download_weights(repository)?,
            None if path.is_dir() => path.join(RunFolder::LATEST),
            None => path.to_owned(),
        };
        let entry = match entry.map_or_else(|| smolder_zoo::identify_model(&file), Ok) {
            Err(error @ (Error::UnnamedModel(_) | Error::UnknownModel(_))) => {
                bail!("pass --model: {error}")
            }
            result => result?,
        };
        let metadata = entry.read_metadata(&file)?;
        let channels = metadata.sizes.channels;
        ensure!(
            entry.task != Task::Classification || matches!(channels, 1 | 3),
            "{} has {channels} input channels, but images are loaded with 1 or 3",
            file.display()
        );
        Ok(Self {
            entry,
            file,
            metadata,
            repository: repository.map(str::to_owned),
        })
    }

    /// The registry describes published weights, so their `config.json` is not needed.
    pub(super) fn open_pretrained(entry: &'static Entry) -> Result<Self> {
        let file = entry.pretrained(std::io::stderr().is_terminal())?;
        Ok(Self {
            entry,
            metadata: Metadata::new(entry, entry.sizes_in(&file)?),
            file,
            repository: None,
        })
    }

    /// Returns the tokenizer in the file, beside it, or in its repository.
    pub fn find_own_tokenizer(&self) -> Result<Option<Tokenizer>> {
        if let Some(json) = &self.metadata.tokenizer {
            let tokenizer = Tokenizer::from_bytes(json.as_bytes());
            let describe = || format!("the {TOKENIZER} of {}", self.file.display());
            return tokenizer.map(Some).with_context(describe);
        }
        let Some(repository) = &self.repository else {
            return Ok(None);
        };
        let file = hub::fetch_optional(repository, TOKENIZER)?;
        Ok(file.as_deref().map(Tokenizer::open).transpose()?)
    }

    /// Returns the weights' own tokenizer, or for a local file that of the published weights.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        if let Some(tokenizer) = self.find_own_tokenizer()? {
            return Ok(tokenizer);
        }
        let repository = self.repository.as_deref().or(self.entry.repository);
        let repository = repository
            .with_context(|| format!("the weights need their {TOKENIZER} beside them"))?;
        Ok(Tokenizer::open(&hub::tokenizer(repository)?)?)
    }
}

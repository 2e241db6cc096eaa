//! Files of the Hugging Face hub, through the cache that Python's libraries share.

mod cache;
mod checksum;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod repository;
mod retry;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::Error;
use repository::Repository;

/// The file of a repository's weights, downloaded if it is not in the cache.
pub fn weights(repository: &str, show_progress: bool) -> Result<PathBuf, Error> {
    fetch(repository, "model.safetensors", show_progress)
}

/// A repository's `tokenizer.json`, from the cache or downloaded into it.
pub fn tokenizer(repository: &str) -> Result<PathBuf, Error> {
    fetch(repository, "tokenizer.json", false)
}

/// A file that a repository may lack, from the cache or downloaded into it. Returns `None` if the
/// hub has no such file, or if `HF_HUB_OFFLINE` is set and the file is not cached.
pub fn fetch_optional(repository: &str, file: &str) -> Result<Option<PathBuf>, Error> {
    Repository::from_environment(repository)?.fetch_optional(file)
}

/// The names of ImageNet's thousand classes, in the order of every pretrained classifier.
pub fn imagenet_classes() -> Result<Vec<String>, Error> {
    #[derive(serde::Deserialize)]
    struct Config {
        id2label: BTreeMap<usize, String>,
    }
    let file = fetch("google/vit-base-patch16-224", "config.json", false)?;
    let text = std::fs::read(&file).map_err(|cause| cause.to_string());
    let config = text.and_then(|text| {
        serde_json::from_slice::<Config>(&text).map_err(|cause| cause.to_string())
    });
    let config = config.map_err(|cause| Error::Unreadable { file, cause })?;
    Ok(config.id2label.into_values().collect())
}

fn fetch(repository: &str, file: &str, show_progress: bool) -> Result<PathBuf, Error> {
    Repository::from_environment(repository)?.fetch(file, show_progress)
}

//! Loads the split of a run, or reconstructs it for a run of format 1, which stored none.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::Value;
use smolder_datasets::{
    ImageData, ImageOptions, Recovery, SegmentationData, SegmentationOptions, Split,
    SplitChecksums, TextData, Tokenizer,
};
use smolder_training::RunFolder;
use smolder_zoo::Task;

use crate::output::note;
use crate::pictures;
use crate::train::parse_stored_path;
use crate::weights::{Description, TOKENIZER};

/// The file of a run that holds its [`Split`].
pub const SPLIT_FILE: &str = "split.json";

/// safetensors limits a header to 100 MB, and escaping the split for it nearly doubles its size.
const MAX_EMBEDDED_BYTES: usize = 32 << 20;

/// Returns the form of `split` for the metadata of a weights file, unless it is too large.
pub fn serialize_for_weights(split: &Split) -> Option<String> {
    let bytes = split.anonymize().to_bytes();
    String::from_utf8(bytes)
        .ok()
        .filter(|json| json.len() <= MAX_EMBEDDED_BYTES)
}

/// A run directory, as the source of a split.
pub struct SplitSource<'a> {
    run_directory: &'a Path,
    description: Description,
    task: Task,
    /// The run's `--data`.
    original_path: Option<PathBuf>,
}

impl<'a> SplitSource<'a> {
    pub fn open(run_directory: &'a Path) -> Result<Self> {
        let description: Description = RunFolder::settings(run_directory)?;
        let settings: Value = RunFolder::settings(run_directory)?;
        Ok(Self {
            run_directory,
            task: smolder_zoo::find(&description.model)?.task,
            description,
            original_path: parse_stored_path(&settings["flags"]["data"]),
        })
    }

    /// Returns the split with which the run resumes on the data at `data_path`.
    pub fn load_for_resume(&self, data_path: &Path) -> Result<Split> {
        match self.load(data_path)? {
            Recovery::Exact(split) => Ok(split),
            _ => bail!(
                "--resume: the data in {} has changed since the run started, and the run has no \
                 {SPLIT_FILE} to tell how. Restore the data, or start a new run with --weights {}",
                data_path.display(),
                self.run_directory.display()
            ),
        }
    }

    /// Returns a split that covers what the run trained on, or `None` if `data_path` or `val_data`
    /// holds training samples that cannot be identified.
    pub fn load_for_exclusion(
        &self,
        data_path: &Path,
        val_data: Option<&Path>,
    ) -> Result<Option<Split>> {
        let mut is_ambiguous = false;
        for path in std::iter::once(data_path).chain(val_data) {
            match self.load(path)? {
                Recovery::Exact(split) | Recovery::Partial(split) => return Ok(Some(split)),
                recovery => is_ambiguous |= recovery == Recovery::Ambiguous,
            }
        }
        let original_path = self.original_path.as_deref();
        let is_original = original_path
            .is_some_and(|path| path.canonicalize().ok() == data_path.canonicalize().ok());
        if let Some(path) = original_path.filter(|_| !is_original)
            && let Recovery::Exact(split) | Recovery::Partial(split) = self.load(path)?
        {
            return Ok(Some(split));
        }
        // Only the spot checks of images can show that the run's own path holds other data now.
        if is_ambiguous || (is_original && self.task != Task::Classification) {
            return Ok(None);
        }
        note(format_args!(
            "data: {} has no {SPLIT_FILE} and its data was not found, so every sample counts as new",
            self.run_directory.display()
        ));
        Ok(Some(Split::empty_format_1()))
    }

    fn load(&self, data_path: &Path) -> Result<Recovery> {
        let file = self.run_directory.join(SPLIT_FILE);
        if file.exists() {
            return Ok(Recovery::Exact(Split::open(&file)?));
        }
        if pictures::is_built_in(data_path) {
            return Ok(Recovery::Exact(Split::default()));
        }
        let run = &self.description;
        let checksums = SplitChecksums {
            fingerprints: run.fingerprints,
            sample_counts: run.samples,
            spot_checks: run.spot_checks.clone(),
            saved_at: (self.run_directory.join(RunFolder::LATEST).metadata())
                .and_then(|metadata| metadata.modified())
                .ok(),
        };
        let recovery = match self.task {
            Task::Classification => {
                let options = ImageOptions {
                    seed: run.seed,
                    classes: Some(run.classes.clone()),
                    skip_bad: true,
                    ..ImageOptions::default()
                };
                ImageData::recover_split(data_path, &options, &checksums)
            }
            Task::Segmentation => {
                let options = SegmentationOptions {
                    seed: run.seed,
                    labels: Some(run.labels.clone()),
                    skip_bad: true,
                    format: Some(run.case_format.clone()),
                    ..SegmentationOptions::default()
                };
                SegmentationData::recover_split(data_path, &options, &checksums)
            }
            Task::Language => {
                let tokenizer = Tokenizer::open(&self.run_directory.join(TOKENIZER))?;
                TextData::recover_split(data_path, &tokenizer, &checksums)
            }
        };
        // What cannot be opened as training data is not the data that the run trained on.
        Ok(recovery.unwrap_or(Recovery::Unrelated))
    }
}

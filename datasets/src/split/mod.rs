//! The training and validation split of a run, stored by sample identity.

mod anchors;
mod assignment;
mod content_hash;
mod names;
mod recovery;
mod resume;
mod thumbnails;
mod trained;

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::text::blocks::BlockIndex;
pub(crate) use anchors::Anchors;
pub(crate) use assignment::{Assignment, Inventory};
pub(crate) use content_hash::ContentHash;
pub(crate) use names::{SplitName, split_words};
pub use recovery::{Recovery, SplitChecksums};
pub(crate) use thumbnails::{Thumbnail, select_for_thumbnails};

/// The end of a message about a validation sample that repeats a training sample.
pub(crate) const NOT_SCORED: &str = ", so it is left out of validation";

/// The samples that a run trains on and validates on, each identified by a hash of its content.
///
/// Store it with the weights, and pass it back in a [`SplitMode`]: no sample that was trained on
/// then reaches a validation set, however the files have changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Split {
    /// In the order in which the loaders index them.
    pub(crate) samples: Vec<SampleRecord>,
    /// The names of the files that have been skipped as unreadable.
    pub(crate) skipped: Vec<String>,
    /// Trained contents that are not among `samples`, such as those of files before a repair.
    pub(crate) replaced: Vec<ContentHash>,
    /// Identifies passages of the training text.
    pub(crate) text_blocks: Option<BlockIndex>,
    /// The number of training tokens of a format-1 run, which split its text after tokenization.
    pub(crate) token_boundary: Option<usize>,
    /// The distinct splits of the runs that produced this run's initial weights, latest first.
    /// Their own lists are empty.
    pub(crate) ancestors: Vec<Split>,
    /// The rules by which the run reads its data.
    #[serde(default = "LayoutRules::get_absent_value")]
    pub(crate) rules: LayoutRules,
}

/// The version of the rules that turn files into samples, labels and splits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LayoutRules {
    /// Those of runs of format 1: exact split names, literal labels, and raw concatenated text.
    #[serde(rename = "format-1")]
    Format1,
    #[default]
    #[serde(rename = "format-2")]
    Current,
}

impl LayoutRules {
    fn get_absent_value() -> Self {
        Self::Format1
    }
}

impl SplitMode<'_> {
    /// Returns the rules of the run that is resumed or evaluated, or else the current ones.
    pub(crate) fn rules(self) -> LayoutRules {
        match self {
            Self::Resume(split) | Self::Evaluate(split) => split.rules,
            Self::New | Self::Inherit(_) => LayoutRules::Current,
        }
    }
}

/// How the samples of a data set are assigned to training and validation.
#[derive(Clone, Copy, Debug, Default)]
pub enum SplitMode<'a> {
    /// By the layout's own split, or else by the seed.
    #[default]
    New,
    /// As [`New`](Self::New), for fine-tuning: nothing that the given run trained on is in `val`.
    Inherit(&'a Split),
    /// As the given run assigned them. Opening another data set is an error.
    Resume(&'a Split),
    /// `val` is the layout's validation split, or else the whole data set, without what the given
    /// run trained on. `train` is empty.
    Evaluate(&'a Split),
}

/// What a validation set consists of, in images, cases or characters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SplitSummary {
    /// The run's own validation samples.
    #[serde(rename = "validation")]
    pub own_count: usize,
    /// Samples that are not in the run's split.
    #[serde(rename = "new")]
    pub new_count: usize,
    /// Samples that were left out because they were trained on.
    #[serde(rename = "excluded")]
    pub excluded_count: usize,
    /// On a resume, the names of the samples that were accepted as repaired.
    #[serde(skip)]
    pub repaired: Vec<String>,
}

/// The use that a run makes of a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    #[default]
    Train,
    Validation,
    /// Listed for validation, but unused because its content is trained on.
    Duplicate,
}

/// The identity of an image, a case or a text file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SampleRecord {
    /// The path relative to the data directory.
    pub name: String,
    pub content: ContentHash,
    /// The class index of an image, or a hash of the mask of a case.
    pub label: u32,
    pub role: Role,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mask_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<TextExtent>,
    /// A hash of the decoded values, if they were read. It also matches a copy in another file
    /// format, but unlike `content` it may change with the decoder's version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decoded: Option<ContentHash>,
    #[serde(default, skip_serializing_if = "Anchors::is_empty")]
    pub anchors: Anchors,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thumbnail: Option<Thumbnail>,
}

/// The length of a text file, and of the prefix of it that is trained on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TextExtent {
    pub character_count: usize,
    pub trained_count: usize,
}

impl SampleRecord {
    /// Returns the value that is equal for two copies of one sample.
    pub(crate) fn duplicate_key(&self) -> ContentHash {
        self.decoded.unwrap_or(self.content)
    }
}

impl Split {
    /// Returns the split of a format-1 run whose samples are unknown. It excludes nothing, and
    /// data is read as that run read it.
    pub fn empty_format_1() -> Self {
        Self {
            rules: LayoutRules::Format1,
            ..Self::default()
        }
    }

    /// Reads a file with the content of [`Split::to_bytes`].
    ///
    /// # Errors
    ///
    /// If the file is unreadable or damaged.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        serde_json::from_reader(BufReader::new(file)).map_err(|cause| Error::decode(path, cause))
    }

    /// Parses the result of [`Split::to_bytes`].
    ///
    /// # Errors
    ///
    /// If `bytes` are no split.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        serde_json::from_slice(bytes)
            .map_err(|cause| Error::Invalid(format!("not a split: {cause}")))
    }

    /// Returns a split with only hashes, and no names or thumbnails, which may ship with weights.
    /// It serves [`SplitMode::Inherit`] and [`SplitMode::Evaluate`] for unedited samples.
    #[must_use]
    pub fn anonymize(&self) -> Self {
        let (listed, trained): (Vec<_>, Vec<_>) = (self.samples.iter())
            .partition(|sample| sample.role == Role::Validation || sample.text.is_some());
        let anonymize_sample = |sample: &SampleRecord| SampleRecord {
            content: sample.content,
            role: sample.role,
            text: sample.text,
            ..SampleRecord::default()
        };
        let trained = trained.into_iter().map(|sample| sample.content);
        Self {
            samples: listed.into_iter().map(anonymize_sample).collect(),
            replaced: trained.chain(self.replaced.iter().copied()).collect(),
            text_blocks: self.text_blocks.clone(),
            ancestors: self.ancestors.iter().map(Self::anonymize).collect(),
            ..Self::default()
        }
    }

    /// Records `files` of the data at `data_path` as unreadable, so that a resume accepts their
    /// repair. Returns whether any of them was not recorded before.
    pub fn record_unreadable<'a>(
        &mut self,
        data_path: &Path,
        files: impl Iterator<Item = &'a Path>,
    ) -> bool {
        let (namer, previous_count) = (SampleNamer::new(data_path), self.skipped.len());
        (self.skipped).extend(files.map(|file| namer.name_file(file)));
        self.skipped.sort_unstable();
        self.skipped.dedup();
        self.skipped.len() > previous_count
    }

    /// Serializes the split as JSON.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a split has no map and no fallible field")
    }

    /// Iterates over this split and those of the runs that its weights descend from.
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.ancestors)
    }

    /// Returns the `ancestors` of a run that starts from this run's weights.
    fn collect_ancestors(&self) -> Vec<Self> {
        let mut parent = self.clone();
        let mut ancestors = std::mem::take(&mut parent.ancestors);
        ancestors.retain(|ancestor| *ancestor != parent);
        ancestors.insert(0, parent);
        ancestors
    }
}

/// Names files by their path relative to a data set, with `/` as the separator on every system.
#[derive(Clone, Copy)]
pub(crate) struct SampleNamer<'a> {
    directory: &'a Path,
    validation_directory: Option<&'a Path>,
}

impl<'a> SampleNamer<'a> {
    /// `data_path` is the data set's directory, or its table or text file.
    pub(crate) fn new(data_path: &'a Path) -> Self {
        let parent = data_path.parent().filter(|_| !data_path.is_dir());
        Self {
            directory: parent.unwrap_or(data_path),
            validation_directory: None,
        }
    }

    /// Names the files of separate validation data relative to it, after `val-data/`.
    pub(crate) fn with_validation(self, validation_path: Option<&'a Path>) -> Self {
        let directory = validation_path.map(|path| Self::new(path).directory);
        Self {
            validation_directory: directory,
            ..self
        }
    }

    pub(crate) fn name_file(self, file: &Path) -> String {
        let relative_path = file.strip_prefix(self.directory).unwrap_or(file);
        let in_validation = (self.validation_directory)
            .and_then(|directory| file.strip_prefix(directory).ok())
            .filter(|path| path.as_os_str().len() < relative_path.as_os_str().len());
        let name = match in_validation {
            Some(path) => format!("val-data/{}", path.display()).into(),
            None => relative_path.to_string_lossy(),
        };
        name.replace(std::path::MAIN_SEPARATOR, "/")
    }

    /// Names the file that each of `errors` is about.
    pub(crate) fn name_errors(self, errors: &[Error]) -> Vec<String> {
        let files = errors.iter().filter_map(Error::path);
        files.map(|file| self.name_file(file)).collect()
    }
}

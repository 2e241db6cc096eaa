//! Reconstructs the split of a format-1 run, which stored only checksums of it.

use std::path::Path;
use std::time::SystemTime;

use super::{Role, SampleRecord, Split};

/// What `run.json` holds about a run's split. Each pair is for training and for validation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SplitChecksums {
    /// The `fingerprint` of the images, cases or tokens.
    pub fingerprints: [u32; 2],
    /// The number of images, cases or tokens.
    pub sample_counts: [usize; 2],
    /// The [`spot_checks`](crate::Images::spot_checks) of the training images.
    pub spot_checks: Vec<u32>,
    /// When the run was last saved. Files that are newer may have been added since.
    pub saved_at: Option<SystemTime>,
}

/// How a data set relates to the [`SplitChecksums`] of a run.
#[derive(Clone, Debug, PartialEq)]
pub enum Recovery {
    /// It is the run's data, and this is the run's split.
    Exact(Split),
    /// It has changed, but this split covers all that the run trained on. The run cannot resume.
    Partial(Split),
    /// It holds training samples of the run, which cannot be told from the other samples.
    Ambiguous,
    /// Nothing identifies it as the run's data.
    Unrelated,
}

impl SplitChecksums {
    /// Returns whether `file` was modified after the run was last saved.
    pub(crate) fn predates(&self, file: &Path) -> bool {
        let modified_at = file.metadata().and_then(|metadata| metadata.modified());
        (self.saved_at.zip(modified_at.ok())).is_some_and(|(saved, modified)| saved < modified)
    }

    /// Returns whether the training and the validation part have these counts and fingerprints.
    pub(crate) fn compare(&self, parts: [(usize, u32); 2]) -> [bool; 2] {
        [0, 1].map(|part| parts[part] == (self.sample_counts[part], self.fingerprints[part]))
    }
}

impl Split {
    /// Makes a split of the training and the validation samples in `parts`.
    pub(crate) fn from_parts(parts: [Vec<SampleRecord>; 2], skipped: Vec<String>) -> Self {
        let samples =
            (parts.into_iter().zip([Role::Train, Role::Validation])).flat_map(|(samples, role)| {
                (samples.into_iter()).map(move |sample| SampleRecord { role, ..sample })
            });
        Self {
            samples: samples.collect(),
            skipped,
            ..Self::empty_format_1()
        }
    }
}

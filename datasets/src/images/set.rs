//! A list of labelled pictures, wherever they are kept.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn_dataset::Dataset;
use image::RgbImage;

use super::decode::{Decoding, read_image_with};
use super::layouts::records::Records;
use crate::fingerprint::fingerprint;
use crate::{Error, Problem};

/// A decoded picture, at its own size, and its class.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelledImage {
    /// The picture, upright.
    pub image: RgbImage,
    /// An index into [`ImageData::classes`](crate::ImageData::classes).
    pub label: u32,
}

/// Where a picture is kept.
#[derive(Clone)]
pub(super) enum Origin {
    File(PathBuf),
    Record(Arc<Records>, usize),
}

/// A picture that is not yet decoded, and its class.
#[derive(Clone)]
pub(super) struct Sample {
    pub origin: Origin,
    pub label: u32,
}

impl Sample {
    pub(super) fn file(&self) -> &Path {
        match &self.origin {
            Origin::File(file) => file,
            Origin::Record(records, _) => &records.file,
        }
    }

    pub(super) fn read(&self) -> Result<RgbImage, Error> {
        self.read_with(&Decoding::default())
    }

    fn read_with(&self, decoding: &Decoding) -> Result<RgbImage, Error> {
        match &self.origin {
            Origin::File(file) => read_image_with(file, decoding),
            Origin::Record(records, index) => Ok(records.picture(*index)),
        }
    }

    /// Returns the CRC-32 of the stored bytes. An unreadable file counts as empty.
    pub(super) fn checksum(&self) -> u32 {
        fingerprint([match &self.origin {
            Origin::File(file) => std::fs::read(file).unwrap_or_default(),
            Origin::Record(records, index) => records.picture(*index).into_raw(),
        }])
    }
}

/// Returns the CRC-32 of the file names and labels of `samples`, in order.
pub(super) fn compute_fingerprint<'a>(samples: impl ExactSizeIterator<Item = &'a Sample>) -> u32 {
    let sample_count = samples.len().to_string().into_bytes();
    let parts = samples.map(|sample| {
        let name = sample.file().file_name().unwrap_or_default();
        [name.as_encoded_bytes(), &sample.label.to_le_bytes()].concat()
    });
    fingerprint(parts.chain([sample_count]))
}

/// Selects up to 16 of `samples`, evenly spaced.
pub(super) fn select_spot_checks<T>(samples: &[T]) -> impl Iterator<Item = &T> {
    select_evenly(samples, 16)
}

fn select_evenly<T>(samples: &[T], max_count: usize) -> impl Iterator<Item = &T> {
    let count = samples.len().min(max_count);
    (0..count).map(move |spot| &samples[spot * samples.len() / count])
}

enum Source {
    Listed(Vec<Sample>),
    Other(Box<dyn Dataset<LabelledImage, Error>>),
}

/// One split of a data set. Clones share it.
#[derive(Clone)]
pub struct Images {
    source: Arc<Source>,
    skip_bad: bool,
    decoding: Decoding,
    skipped: Arc<Mutex<BTreeMap<usize, Problem>>>,
}

/// Pictures whose class is not known, in the given order. Each has the label 0.
pub fn image_files(files: Vec<PathBuf>) -> Images {
    let origins = files.into_iter().map(Origin::File);
    Images::listed(origins.map(|origin| Sample { origin, label: 0 }).collect())
}

impl Images {
    /// Any data set of pictures, for a [`Loader`](crate::Loader) to read.
    pub fn new(dataset: impl Dataset<LabelledImage, Error> + 'static) -> Self {
        Self::of(Source::Other(Box::new(dataset)))
    }

    pub(super) fn listed(samples: Vec<Sample>) -> Self {
        Self::of(Source::Listed(samples))
    }

    fn of(source: Source) -> Self {
        Self {
            source: Arc::new(source),
            skip_bad: false,
            decoding: Decoding::default(),
            skipped: Arc::default(),
        }
    }

    /// Whether a [`Loader`](crate::Loader) goes past a file that it cannot decode.
    #[must_use]
    pub fn with_skip_bad(self, skip_bad: bool) -> Self {
        Self { skip_bad, ..self }
    }

    /// Sets how transparent, 16-bit and float files become 8-bit RGB.
    #[must_use]
    pub fn with_decoding(self, decoding: Decoding) -> Self {
        Self { decoding, ..self }
    }

    /// Returns the image files and labels among up to `max_count` evenly spaced samples.
    pub(super) fn sample_files(&self, max_count: usize) -> Vec<(&Path, u32)> {
        let Source::Listed(samples) = &*self.source else {
            return Vec::new();
        };
        select_evenly(samples, max_count)
            .filter(|sample| matches!(sample.origin, Origin::File(_)))
            .map(|sample| (sample.file(), sample.label))
            .collect()
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        match &*self.source {
            Source::Listed(samples) => samples.len(),
            Source::Other(dataset) => dataset.len(),
        }
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Decodes a sample. Like a slice, this panics if `index` is out of range.
    ///
    /// # Errors
    ///
    /// If its file cannot be read or decoded.
    pub fn get(&self, index: usize) -> Result<LabelledImage, Error> {
        match &*self.source {
            Source::Listed(samples) => {
                let label = samples[index].label;
                (samples[index].read_with(&self.decoding))
                    .map(|image| LabelledImage { image, label })
            }
            Source::Other(dataset) => dataset.get(index),
        }
    }

    /// How many samples each of the first `classes` labels has. A data set given to [`Self::new`]
    /// is read for this, and a sample that it cannot give is not counted.
    pub fn class_counts(&self, classes: usize) -> Vec<usize> {
        let label = |index: usize| match &*self.source {
            Source::Listed(samples) => Some(samples[index].label),
            Source::Other(dataset) => dataset.get(index).ok().map(|sample| sample.label),
        };
        let mut counts = vec![0; classes];
        for label in (0..self.len()).filter_map(label) {
            if let Some(count) = counts.get_mut(label as usize) {
                *count += 1;
            }
        }
        counts
    }

    /// The file that holds a sample, if there is one.
    pub fn file(&self, index: usize) -> Option<&Path> {
        match &*self.source {
            Source::Listed(samples) => samples.get(index).map(Sample::file),
            Source::Other(_) => None,
        }
    }

    /// The files that loaders have gone past so far, each once, in the order of the samples.
    pub fn skipped(&self) -> Vec<Problem> {
        self.lock().values().cloned().collect()
    }

    /// [`Self::get`], or `None` for a bad file that is to be skipped.
    pub(crate) fn get_or_skip(&self, index: usize) -> Result<Option<LabelledImage>, Error> {
        if self.skip_bad && self.lock().contains_key(&index) {
            return Ok(None);
        }
        match self.get(index) {
            Err(error) if self.skip_bad && error.is_bad_file() => {
                self.lock().insert(index, Problem::skipped(error));
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<usize, Problem>> {
        self.skipped.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A checksum of the samples' file names and labels, in order.
    pub fn fingerprint(&self) -> u32 {
        match &*self.source {
            Source::Listed(samples) => compute_fingerprint(samples.iter()),
            Source::Other(dataset) => fingerprint([dataset.len().to_string()]),
        }
    }

    /// Checksums of the stored bytes of up to 16 samples, spread evenly over the set. Where most
    /// differ, the pictures are others under the same names. A file that cannot be read counts as
    /// empty.
    pub fn spot_checks(&self) -> Vec<u32> {
        let Source::Listed(samples) = &*self.source else {
            return Vec::new();
        };
        select_spot_checks(samples).map(Sample::checksum).collect()
    }
}

impl Dataset<LabelledImage, Error> for Images {
    fn get(&self, index: usize) -> Result<LabelledImage, Error> {
        Self::get(self, index)
    }

    fn len(&self) -> usize {
        Self::len(self)
    }
}

//! Segmentation data: NIfTI volumes, and pictures as volumes of one slice.

pub(crate) mod augment;
pub(crate) mod blend;
pub(crate) mod case;
pub(crate) mod cases;
pub(crate) mod cut;
mod description;
pub(crate) mod dice;
mod directories;
mod estimation;
mod foreground;
pub(crate) mod format;
mod geometry;
mod grid;
mod header;
pub(crate) mod intensity;
mod labels;
pub(crate) mod layout;
pub(crate) mod mask;
mod mask_image;
mod nifti;
pub(crate) mod pairing;
pub(crate) mod patches;
pub(crate) mod preprocessing;
mod raster;
mod recovery;
mod resample;
mod scan;
mod statistics;
mod survey;
mod tiff;
pub(crate) mod windows;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Cases, Error, Problem, Report, Split, SplitMode, SplitSummary};
use format::{CaseFormat, IgnoreLabel};
use survey::{Scope, Survey};

/// Voxels along each axis, slowest first. A picture's is `[1, height, width]`.
type Size = [usize; 3];

/// How to open a [`SegmentationData`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SegmentationOptions {
    /// Picks the validation cases of a set that has no split.
    pub seed: u64,
    /// The label values of a trained model. A mask with any other is then an error.
    pub labels: Option<Vec<i64>>,
    /// Leaves out the cases that cannot be used, and lists them, in place of failing.
    pub skip_bad: bool,
    /// A directory whose cases are the validation split, in place of the data set's own.
    pub val_data: Option<PathBuf>,
    /// The directory of the masks, if its name or position does not identify it.
    pub masks: Option<PathBuf>,
    /// The mask value that belongs to no class.
    pub ignore_label: IgnoreLabel,
    /// Reads masks as binary, with the foreground from this gray level.
    pub mask_threshold: Option<f64>,
    /// The [`SegmentationData::format`] of a run to resume or evaluate. It is inferred if `None`.
    pub format: Option<CaseFormat>,
}

/// A segmentation data set.
#[derive(Clone)]
pub struct SegmentationData {
    /// 3 for volumes and 2 for pictures.
    pub axes: usize,
    /// The channels of each image.
    pub channels: usize,
    /// The label values, sorted. A class is an index into this list, and class 0 the background.
    pub labels: Vec<i64>,
    /// The name of each label: from `dataset.json`, or else its value or color.
    pub names: Vec<String>,
    /// The name of each channel from `dataset.json`. It is empty if that has none.
    pub channel_names: Vec<String>,
    /// How the files are decoded, to store with a run.
    pub format: CaseFormat,
    /// The median length of each axis over all cases, in the order of [`Case::shape`](crate::Case::shape).
    pub median_shape: Vec<usize>,
    /// The training split.
    pub train: Cases,
    /// The validation split.
    pub val: Cases,
    /// Whether `val` was drawn from the cases, since they come with no split.
    pub held_out: bool,
    /// The files that [`SegmentationOptions::skip_bad`] left out.
    pub skipped: Vec<Problem>,
    /// The identity and the role of each case, to store with a run.
    pub split: Arc<Split>,
    /// What `val` consists of.
    pub summary: SplitSummary,
}

impl SegmentationData {
    /// Opens a folder of images with its folder of masks, and reads each file once to check it.
    /// Without split folders, the seed picks a fifth of the cases for validation. No image in
    /// `val` repeats one in `train`.
    ///
    /// # Errors
    ///
    /// If the folders do not form a data set, or if a case cannot be used and is not skipped.
    pub fn open(folder: &Path, options: &SegmentationOptions) -> Result<Self, Error> {
        Self::open_split(folder, options, SplitMode::New)
    }

    /// As [`SegmentationData::open`], with the split that `mode` specifies.
    ///
    /// # Errors
    ///
    /// As [`SegmentationData::open`], or if the data does not match the split to resume.
    pub fn open_split(
        directory: &Path,
        options: &SegmentationOptions,
        mode: SplitMode,
    ) -> Result<Self, Error> {
        let scope = match mode {
            SplitMode::Evaluate(_) => Scope::Validation,
            _ => Scope::BothSplits,
        };
        Self::from_survey(Survey::new(directory, options, scope, mode)?, options)
    }

    /// [`SegmentationData::open`] for evaluation alone: every case is in `val`, and none in `train`.
    ///
    /// # Errors
    ///
    /// As [`SegmentationData::open`].
    pub fn open_all(folder: &Path, options: &SegmentationOptions) -> Result<Self, Error> {
        let survey = Survey::new(folder, options, Scope::Everything, SplitMode::New)?;
        Self::from_survey(survey, options)
    }

    fn from_survey(mut survey: Survey, options: &SegmentationOptions) -> Result<Self, Error> {
        // What is left after skipping may be no data set, and then the bad files are the cause.
        if !survey.bad.is_empty() && (!options.skip_bad || survey.entries.is_empty()) {
            return Err(survey.bad.swap_remove(0));
        }
        if let Some(error) = survey.unusable.into_iter().next() {
            return Err(error);
        }
        let (axes, channels) = (survey.entries[0].axes, survey.entries[0].channels);
        let median = |axis: usize| {
            let mut lengths: Vec<_> = survey
                .entries
                .iter()
                .map(|entry| entry.size[axis])
                .collect();
            lengths.sort_unstable();
            lengths[lengths.len() / 2]
        };
        let median_shape = (3 - axes..3).map(median).collect();
        let [train, val] = Cases::split(survey.entries, &survey.labels, &survey.format);
        Ok(Self {
            axes,
            channels,
            labels: survey.labels,
            names: survey.names,
            channel_names: survey.channel_names,
            format: survey.format,
            median_shape,
            train,
            val,
            held_out: survey.held_out,
            skipped: survey.bad.into_iter().map(Problem::skipped).collect(),
            split: Arc::new(survey.split),
            summary: survey.summary,
        })
    }
}

/// Whether `path` holds images with masks, judging by the names of directories and files.
pub fn is_segmentation(path: &Path) -> bool {
    layout::is_segmentation(path)
}

/// Reads every file of a segmentation data set, and lists all that is wrong. The counts are those
/// of the cases that can be used, and a case counts for each label in its mask.
///
/// # Errors
///
/// If `path` cannot be listed, or holds no folders of images and masks.
pub fn check_segmentation(path: &Path, seed: u64) -> Result<Report, Error> {
    let options = SegmentationOptions {
        seed,
        ..SegmentationOptions::default()
    };
    check_segmentation_with(path, &options)
}

/// As [`check_segmentation`], with all `options`.
///
/// # Errors
///
/// As [`check_segmentation`].
pub fn check_segmentation_with(
    path: &Path,
    options: &SegmentationOptions,
) -> Result<Report, Error> {
    let survey = Survey::new(path, options, Scope::BothSplits, SplitMode::New)?;
    let count = |holds: &dyn Fn(&[i64]) -> bool| {
        let entries = survey.entries.iter().filter(|entry| holds(&entry.labels));
        [false, true].map(|val| {
            entries
                .clone()
                .filter(|entry| entry.pair.val == val)
                .count()
        })
    };
    let [train, val] = count(&|_| true);
    let per_class = survey
        .labels
        .iter()
        .map(|label| count(&|labels| labels.contains(label)))
        .collect();
    let errors = survey.bad.into_iter().chain(survey.unusable);
    Ok(Report {
        classes: survey.names,
        train,
        val,
        per_class,
        problems: errors.map(Problem::from).chain(survey.warnings).collect(),
    })
}

/// The places of a grid, with the last axis fastest.
fn places([depth, height, width]: Size) -> impl Iterator<Item = Size> {
    (0..depth).flat_map(move |z| (0..height).flat_map(move |y| (0..width).map(move |x| [z, y, x])))
}

/// Where `place` comes among the [`places`] of `size`.
fn offset([z, y, x]: Size, size: Size) -> usize {
    (z * size[1] + y) * size[2] + x
}

fn voxels(size: Size) -> usize {
    size.iter().product()
}

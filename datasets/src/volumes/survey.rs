//! One pass over all files of a data set: its labels, its split, and all that is wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rand::RngExt;
use rayon::prelude::*;

use super::case::SPOT_BYTES;
use super::cases::CACHE_BYTES;
use super::description::Description;
use super::format::CaseFormat;
use super::labels::{MaskSummary, create_format, infer_format};
use super::layout::Layout;
use super::mask::{IGNORED_LABEL, MAX_LABELS, to_classes};
use super::nifti::{is_nifti, read_header};
use super::pairing::Pair;
use super::scan::{Scan, check_mask, is_single_slice};
use super::statistics::CaseStatistics;
use super::{SegmentationOptions, Size, voxels};
use crate::random::Stream;
use crate::split::{Anchors, ContentHash, Inventory, NOT_SCORED, Role, SampleNamer, SampleRecord};
use crate::{Error, Problem, Split, SplitMode, SplitSummary};

/// What is known of a sound case without holding it.
#[derive(Clone)]
pub(super) struct Entry {
    pub pair: Pair,
    pub axes: usize,
    pub channels: usize,
    pub size: Size,
    pub mask: MaskSummary,
    /// The label of each value in its mask, or [`IGNORED_LABEL`].
    pub labels: Vec<i64>,
    pub statistics: CaseStatistics,
    /// Of a volume's voxels, which recompression leaves alone, or of a single 2D image's file.
    content: ContentHash,
    /// Of the image's size and values.
    decoded: ContentHash,
    anchors: Anchors,
    mask_hash: u32,
    misalignment: Option<String>,
}

impl Entry {
    /// A mask is read even when its image is bad, so that one pass names both.
    fn read(pair: Pair, format: &CaseFormat) -> Result<Self, Vec<Error>> {
        let scan = Scan::read_files(&pair.images, format).map_err(|error| {
            [error]
                .into_iter()
                .chain(check_mask(&pair.mask, format).err())
                .collect::<Vec<_>>()
        })?;
        let mask = scan
            .read_mask(&pair.mask, format)
            .map_err(|error| vec![error])?;
        let statistics = CaseStatistics::measure(&scan, mask.values.values.len(), &mask.indices);
        let size = scan.size.map(|length| (length as u64).to_le_bytes());
        let values = bytemuck::cast_slice(&scan.values);
        let decoded = ContentHash::from_parts(&[size.as_flattened(), values]);
        let (content, anchors) = match is_nifti(pair.image()) || pair.images.len() > 1 {
            true => (decoded, Anchors::from_bytes(values)),
            false => ContentHash::from_file(pair.image()).map_err(|error| vec![error])?,
        };
        let mask_parts = [bytemuck::cast_slice(&mask.values.values), &mask.indices[..]];
        Ok(Self {
            pair,
            axes: scan.axes(),
            channels: scan.channels(),
            size: scan.size,
            mask_hash: ContentHash::from_parts(&mask_parts).truncate(),
            mask: MaskSummary::new(&mask, scan.size),
            labels: Vec::new(),
            statistics,
            content,
            decoded,
            anchors,
            misalignment: mask.misalignment,
        })
    }

    /// Creates the entry of an unreadable case, of which only the size is known.
    pub(super) fn from_size(pair: Pair, size: Size) -> Self {
        Self {
            pair,
            axes: 0,
            channels: 0,
            size,
            mask: MaskSummary::default(),
            labels: Vec::new(),
            statistics: CaseStatistics::default(),
            content: ContentHash::default(),
            decoded: ContentHash::default(),
            anchors: Anchors::default(),
            mask_hash: 0,
            misalignment: None,
        }
    }

    pub(super) fn to_record(&self, namer: SampleNamer) -> SampleRecord {
        SampleRecord {
            name: namer.name_file(self.pair.image()),
            mask_name: Some(namer.name_file(&self.pair.mask)),
            content: self.content,
            decoded: Some(self.decoded),
            label: self.mask_hash,
            role: match self.pair.val {
                true => Role::Validation,
                false => Role::Train,
            },
            anchors: self.anchors,
            ..SampleRecord::default()
        }
    }

    /// What the case takes in memory.
    pub(super) fn bytes(&self) -> usize {
        voxels(self.size) * (size_of::<f32>() * self.channels + 1)
            + self.mask.values.values.len() * SPOT_BYTES
    }
}

/// Which cases of a layout are read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// All, for training and validation.
    BothSplits,
    /// The validation split if there is one, and else all, for validation.
    Validation,
    /// All, for validation.
    Everything,
}

#[derive(Default)]
pub(super) struct Survey {
    pub held_out: bool,
    pub entries: Vec<Entry>,
    /// The cases whose image or mask could not be read.
    pub unreadable: Vec<Pair>,
    pub labels: Vec<i64>,
    pub names: Vec<String>,
    pub channel_names: Vec<String>,
    pub format: CaseFormat,
    /// Why cases are not among the entries.
    pub bad: Vec<Error>,
    /// Why the entries form no data set.
    pub unusable: Vec<Error>,
    pub warnings: Vec<Problem>,
    pub split: Split,
    pub summary: SplitSummary,
}

impl Survey {
    /// Reads the cases in `scope`, and splits the usable ones as `mode` specifies.
    pub(super) fn new(
        root: &Path,
        options: &SegmentationOptions,
        scope: Scope,
        mode: SplitMode,
    ) -> Result<Self, Error> {
        let mut survey = Self::read(root, options, scope)?;
        survey.refuse(|entry| {
            Some(Error::layout(
                &entry.pair.mask,
                entry.misalignment.as_ref()?,
            ))
        });
        if let Err(error) = survey.split_entries(root, options, mode) {
            survey.unusable.push(error);
        }
        survey.check_whole(root, scope == Scope::BothSplits);
        Ok(survey)
    }

    /// Reads the cases in `scope`, and determines their labels.
    pub(super) fn read(
        root: &Path,
        options: &SegmentationOptions,
        scope: Scope,
    ) -> Result<Self, Error> {
        let mut layout = Layout::find(root, options)?;
        let training = scope == Scope::BothSplits;
        if scope == Scope::Validation && layout.has_val {
            layout.pairs.retain(|pair| pair.val);
        }
        (layout.pairs.iter_mut()).for_each(|pair| pair.val |= !training);
        let mut survey = Self {
            held_out: training && !layout.has_val,
            bad: layout.strays,
            ..Self::default()
        };
        let description = Description::read(root).unwrap_or_else(|error| {
            survey.unusable.push(error);
            Description::default()
        });
        survey.format = create_format(options, &description)?;
        let shapes = read_nifti_shapes(&layout.pairs);
        if options.format.is_none() {
            let volume_count = shapes
                .iter()
                .filter(|(_, size)| !is_single_slice(*size))
                .count();
            survey.format.has_nifti_volumes = 2 * volume_count > shapes.len();
        }
        for (result, pair) in read_all(layout.pairs.clone(), &shapes, &survey.format)?
            .into_iter()
            .zip(layout.pairs)
        {
            match result {
                Ok(entry) => survey.entries.push(entry),
                Err(errors) => {
                    survey.bad.extend(errors);
                    survey.unreadable.push(pair);
                }
            }
        }
        if survey.format.is_format_1 {
            survey.refuse(
                |Entry {
                     pair, statistics, ..
                 }| {
                    let problem = "NaN or infinite voxels, which a run of format 1 does not accept";
                    (statistics.has_non_finite).then(|| Error::decode(pair.image(), problem))
                },
            );
        }
        survey.keep_alike();
        survey.settle_channel_files(options.format.is_none());
        infer_format(&mut survey.format, &survey.entries, options, &description)?;
        survey.convert_values();
        survey.channel_names = description.channel_names;
        let names = survey.name_labels(description.label_names);
        survey.settle_labels(options.labels.as_deref(), names, training);
        Ok(survey)
    }

    /// Assigns each entry to training or validation, and drops those that are in neither.
    fn split_entries(
        &mut self,
        root: &Path,
        options: &SegmentationOptions,
        mode: SplitMode,
    ) -> Result<(), Error> {
        let namer = SampleNamer::new(root).with_validation(options.val_data.as_deref());
        let entries = &self.entries;
        let inventory = Inventory {
            data_path: root,
            samples: entries.iter().map(|entry| entry.to_record(namer)).collect(),
            skipped: namer.name_errors(&self.bad),
            has_validation: !self.held_out,
            is_decoded_lazily: false,
        };
        let assignment = inventory.assign(mode, |indices| {
            let names = indices.iter().map(|&i| entries[i].pair.name.as_str());
            hold_out(names.collect(), options.seed)
        })?;
        self.warnings
            .extend(assignment.list_duplicates().map(|indices| {
                let [duplicate, original] = indices.map(|index| entries[index].pair.image());
                let original = original.display();
                let message = format!("stands in both splits: {original} has the same content");
                Problem::warning(duplicate, message + NOT_SCORED)
            }));
        let parts = assignment.partition(std::mem::take(&mut self.entries));
        for (mut entries, val) in parts.into_iter().zip([false, true]) {
            entries.iter_mut().for_each(|entry| entry.pair.val = val);
            self.entries.append(&mut entries);
        }
        let checked = assignment.check_validation(root, "cases");
        (self.split, self.summary) = (assignment.split, assignment.summary);
        checked
    }

    /// Moves the entries that have a `problem` to the bad ones.
    fn refuse(&mut self, problem: impl Fn(&Entry) -> Option<Error>) {
        self.entries
            .retain(|entry| problem(entry).map(|error| self.bad.push(error)).is_none());
    }

    /// Keeps the cases that have the axes and channels of most.
    fn keep_alike(&mut self) {
        let shapes = self
            .entries
            .iter()
            .map(|entry| (entry.axes, entry.channels));
        let Some(usual) = find_most_common(shapes) else {
            return;
        };
        let describe = |(axes, channels)| format!("{axes} axes and {channels} channel(s)");
        self.refuse(
            |Entry {
                 axes,
                 channels,
                 pair,
                 ..
             }| {
                ((*axes, *channels) != usual).then(|| {
                    let (own, usual) = (describe((*axes, *channels)), describe(usual));
                    Error::layout(
                        pair.image(),
                        format!("this image has {own}, but most have {usual}"),
                    )
                })
            },
        );
    }

    /// Keeps the cases whose channel files have the suffixes of the run, or else those of most.
    fn settle_channel_files(&mut self, is_new: bool) {
        if is_new {
            let suffixes = self
                .entries
                .iter()
                .map(|entry| &entry.pair.channel_suffixes);
            self.format.channel_suffixes = find_most_common(suffixes).cloned().unwrap_or_default();
        }
        let expected = self.format.channel_suffixes.clone();
        self.refuse(|Entry { pair, .. }| {
            let actual = &pair.channel_suffixes;
            (!actual.is_empty() && !expected.is_empty() && *actual != expected).then(|| {
                let problem =
                    format!("this case has the channel files {actual:?}, expected {expected:?}");
                Error::layout(pair.image(), problem)
            })
        });
    }

    /// Converts the values of each mask to labels, and keeps the cases for which that succeeds.
    fn convert_values(&mut self) {
        self.entries.retain_mut(|entry| {
            let labels = entry.mask.values.to_labels(&self.format);
            (labels.map(|labels| entry.labels = labels))
                .map_err(|problem| self.bad.push(Error::layout(&entry.pair.mask, problem)))
                .is_ok()
        });
    }

    /// Returns the names of the labels: their colors, or those of `declared` that are classes.
    fn name_labels(&self, mut declared: BTreeMap<i64, String>) -> BTreeMap<i64, String> {
        let format = &self.format;
        declared.retain(|&label, _| Some(label) != format.ignore_label);
        if !format.colors.is_empty() {
            return (0..)
                .zip(format.colors.iter().map(|&color| format.name_value(color)))
                .collect();
        }
        match format.mask_threshold {
            Some(_) if declared.len() == 2 => {
                let labels = [0, format.get_foreground_label()];
                labels.into_iter().zip(declared.into_values()).collect()
            }
            Some(_) => BTreeMap::new(),
            None => declared,
        }
    }

    /// It comes before a seeded split, so that the labels do not depend on the seed.
    fn settle_labels(
        &mut self,
        given: Option<&[i64]>,
        names: BTreeMap<i64, String>,
        training: bool,
    ) {
        let sources = self
            .entries
            .iter()
            .filter(|entry| !training || !entry.pair.val);
        let labels: BTreeSet<&i64> = match given {
            Some(given) => given.iter().collect(),
            None => sources
                .flat_map(|entry| &entry.labels)
                .filter(|&&label| label != IGNORED_LABEL)
                .chain(names.keys())
                .collect(),
        };
        let labels: Vec<i64> = labels.into_iter().copied().collect();
        if !labels.is_empty() {
            self.refuse(|entry| {
                let problem = to_classes(&entry.labels, &labels).err()?;
                Some(Error::layout(&entry.pair.mask, problem))
            });
        }
        for label in labels
            .iter()
            .filter(|label| !names.is_empty() && !names.contains_key(label))
        {
            let first = self
                .entries
                .iter()
                .find(|entry| entry.labels.contains(label));
            let message = format!("the label {label} is not in dataset.json");
            self.warnings
                .extend(first.map(|entry| Problem::warning(&entry.pair.mask, message)));
        }
        let name = |label: &i64| {
            names
                .get(label)
                .cloned()
                .unwrap_or_else(|| label.to_string())
        };
        self.names = labels.iter().map(name).collect();
        self.labels = labels;
    }

    fn check_whole(&mut self, root: &Path, training: bool) {
        let has = |val| self.entries.iter().any(|entry| entry.pair.val == val);
        let labels = self.labels.len();
        let max_count = MAX_LABELS - usize::from(self.format.ignore_label.is_some());
        let problem = if training && !has(false) {
            "no case for training".to_owned()
        } else if !has(true) {
            "no case for validation".to_owned()
        } else if !(2..=max_count).contains(&labels) {
            format!("the masks hold {labels} label(s), and 2 to {max_count} are needed")
        } else {
            return;
        };
        self.unusable.push(Error::layout(root, problem));
    }
}

fn find_most_common<T: Ord>(items: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_insert(0) += 1);
    Some(counts.into_iter().max_by_key(|&(_, count)| count)?.0)
}

/// Returns whether each of the cases called `names` is among the fifth that `seed` selects for
/// validation. A case's rank depends on its name alone, so one case more moves at most one other.
pub(super) fn hold_out(names: Vec<&str>, seed: u64) -> Vec<bool> {
    let mut ranking: Vec<_> = (0..names.len()).collect();
    ranking.sort_by_cached_key(|&index| {
        let label = crate::fingerprint::fingerprint([names[index]]);
        Stream::Split { label }.rng(seed).random::<u64>()
    });
    let held_out_count = ((names.len() + 2) / 5).max(usize::from(names.len() > 1));
    let mut is_held_out = vec![false; names.len()];
    (ranking.into_iter().take(held_out_count)).for_each(|index| is_held_out[index] = true);
    is_held_out
}

/// Returns the channel count and the size of each NIfTI case whose header is readable.
fn read_nifti_shapes(pairs: &[Pair]) -> Vec<(usize, Size)> {
    let read_shape = |pair: &Pair| {
        let header = read_header(pair.image()).ok()?;
        Some((header.channels * pair.images.len(), header.geometry.size()))
    };
    let nifti_pairs = pairs.iter().filter(|pair| is_nifti(pair.image()));
    nifti_pairs.filter_map(read_shape).collect()
}

/// Reads on all cores, or on as many as can hold the largest volume within the cache's bound.
fn read_all(
    pairs: Vec<Pair>,
    nifti_shapes: &[(usize, Size)],
    format: &CaseFormat,
) -> Result<Vec<Result<Entry, Vec<Error>>>, Error> {
    // Reorienting a volume takes a copy of a channel.
    let bytes = (nifti_shapes.iter())
        .map(|&(channels, size)| size_of::<f32>() * (channels + 1) * voxels(size));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = match CACHE_BYTES / bytes.max().unwrap_or(1) {
        room if room < cores => room.max(1),
        _ => 0,
    };
    // Not the global pool, whose size is for the training kernels to set.
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .map_err(Error::worker)?;
    let limit = crate::MemoryLimit::global();
    let read_entry = |pair| {
        let _permit = limit.acquire_decoder();
        Entry::read(pair, format)
            .inspect(|entry| limit.record_sample(super::cases::decode_bytes(entry)))
    };
    Ok(pool.install(|| pairs.into_par_iter().map(read_entry).collect()))
}

//! The labelled and hashed samples of a layout, with every error that listing them finds.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::RgbImage;
use rayon::prelude::*;

use super::decode::check_image;
use super::hold_out::hold_out;
use super::layouts::{self, Found, Part, Request, gtsrb};
use super::set::{Origin, Sample};
use crate::split::{
    Anchors, Assignment, ContentHash, Inventory, LayoutRules, Role, SampleNamer, SampleRecord,
    Thumbnail, select_for_thumbnails,
};
use crate::{Error, ImageData, ImageOptions, Images, MemoryLimit, Problem, Split, SplitMode};

/// A sample as the layout lists it.
pub(super) struct ListedSample {
    pub sample: Sample,
    /// `None` if the file is unreadable.
    pub content: Option<ContentHash>,
    anchors: Anchors,
    pub role: Role,
}

/// A data set before its errors are acted on and its split is made.
pub(super) struct Catalogue {
    pub classes: Vec<String>,
    /// Those of a known class. Without a validation split they are sorted by label.
    pub samples: Vec<ListedSample>,
    pub errors: Vec<Error>,
    pub has_validation: bool,
    data_path: PathBuf,
    val_data: Option<PathBuf>,
    /// As [`ImageData::layout`].
    layout: String,
    /// The directory or file of the validation split, or else `data_path`.
    validation_path: PathBuf,
    seed: u64,
    flippable: bool,
    is_gtsrb: bool,
    /// Whether the samples listed for evaluation include the layout's training split.
    is_whole_set: bool,
}

impl ListedSample {
    pub(super) fn to_record(&self, namer: SampleNamer) -> SampleRecord {
        let file_name = namer.name_file(self.sample.file());
        SampleRecord {
            name: match self.sample.origin {
                Origin::File(_) => file_name,
                Origin::Record(_, index) => format!("{file_name}#{index}"),
            },
            content: self.content.unwrap_or_default(),
            label: self.sample.label,
            role: self.role,
            anchors: self.anchors,
            ..SampleRecord::default()
        }
    }
}

impl Catalogue {
    /// Lists the training split, and the validation split if there is one.
    pub(super) fn for_training(
        path: &Path,
        options: &ImageOptions,
        rules: LayoutRules,
    ) -> Result<Self, Error> {
        let request = Request::new(options, rules);
        let (layout_name, Found { train, mut val }) = layouts::find(path, request)?;
        let train = train.ok_or_else(|| {
            let found = val.as_ref().map_or(path, |val| &val.path).display();
            let problem = format!(
                "found {found}, but no `train` directory or file: pass the training data as \
                 --data and the validation data as --val-data"
            );
            Error::layout(path, problem)
        })?;
        if let (Some(column), None) = (&options.label_column, &train.label_column) {
            let problem = format!("--label-column {column}: found {layout_name}, and no table");
            return Err(Error::layout(path, problem));
        }
        let mut this = Self::new(path, &train, options);
        if let Some(val_data) = &options.val_data {
            let (_, found) = layouts::find(val_data, request.for_validation(&this.classes))?;
            val = found.val.or(found.train);
        }
        this.layout = describe_layout(layout_name, &train, val.as_ref());
        let (train_path, own_classes) = (train.path.clone(), train.classes.clone());
        this.add_part(train, Role::Train);
        if options.classes.is_none() {
            this.require_classes(&train_path, &own_classes);
        } else if this.samples.iter().all(|listed| listed.content.is_none()) {
            (this.errors).push(Error::layout(&train_path, "no training images"));
        }
        match val {
            Some(val) => this.add_part(val, Role::Validation),
            None => this.sort_by_label(),
        }
        Ok(this)
    }

    /// Lists the validation split if there is one, and else the whole data set.
    pub(super) fn for_evaluation(
        path: &Path,
        options: &ImageOptions,
        rules: LayoutRules,
    ) -> Result<Self, Error> {
        let request = Request::new(options, rules).for_validation(&[]);
        let scored_path = options.val_data.as_deref().unwrap_or(path);
        let (layout_name, Found { train, val }) = layouts::find(scored_path, request)?;
        let nothing = || Error::layout(scored_path, "no images");
        let labelling = train.as_ref().or(val.as_ref()).ok_or_else(nothing)?;
        let mut this = Self::new(path, labelling, options);
        this.layout = layout_name.to_owned();
        this.is_whole_set = val.is_none() && options.val_data.is_none();
        this.add_part(val.or(train).ok_or_else(nothing)?, Role::Validation);
        Ok(this)
    }

    /// Returns whether the seed selects each of `samples` for validation.
    pub(super) fn hold_out(&self, samples: &[&Sample]) -> Vec<bool> {
        hold_out(samples, self.seed, self.is_gtsrb)
    }

    /// Takes the readable samples out, as the training and the validation split.
    pub(super) fn split_samples(
        &mut self,
        mode: SplitMode,
    ) -> Result<(Assignment, [Vec<Sample>; 2]), Error> {
        if self.is_whole_set && matches!(mode, SplitMode::Evaluate(run) if !run.samples.is_empty())
        {
            // The order of the run's own evaluations, so that the losses add up to the same bits.
            self.sort_by_label();
        }
        if let SplitMode::Resume(stored) = mode {
            self.decode_modified_samples(stored);
        }
        let mut listed = std::mem::take(&mut self.samples);
        listed.retain(|listed| listed.content.is_some());
        let namer = SampleNamer::new(&self.data_path).with_validation(self.val_data.as_deref());
        let mut samples: Vec<_> = listed.iter().map(|item| item.to_record(namer)).collect();
        let thumbnails: Vec<_> = (select_for_thumbnails(&samples).into_par_iter())
            .map(|index| {
                (
                    index,
                    decode_within_limit(&listed[index].sample, Thumbnail::new).ok(),
                )
            })
            .collect();
        (thumbnails.into_iter())
            .for_each(|(index, thumbnail)| samples[index].thumbnail = thumbnail);
        let inventory = Inventory {
            data_path: &self.data_path,
            samples,
            skipped: namer.name_errors(&self.errors),
            has_validation: self.has_validation,
            is_decoded_lazily: true,
        };
        let assignment = inventory.assign(mode, |indices| {
            let samples: Vec<_> = indices.iter().map(|&i| &listed[i].sample).collect();
            self.hold_out(&samples)
        })?;
        let parts = assignment.partition(listed.into_iter().map(|item| item.sample).collect());
        if let Err(error) = assignment.check_validation(&self.validation_path, "images") {
            self.errors.push(error);
        } else if parts[1].is_empty() {
            let problem = match (self.has_validation, mode) {
                (false, SplitMode::New) => "no validation images: no class has two distinct images",
                (false, SplitMode::Inherit(_)) => {
                    "no validation images: no class has an image to spare that the initial \
                     weights were not trained on"
                }
                _ => "no validation images",
            };
            (self.errors).push(Error::layout(&self.validation_path, problem));
        }
        Ok((assignment, parts))
    }

    /// Returns the data set, or the first error that `options` do not excuse.
    pub(super) fn into_data(
        mut self,
        options: &ImageOptions,
        mode: SplitMode,
    ) -> Result<ImageData, Error> {
        let is_fatal = |error: &Error| !(options.skip_bad && error.is_bad_file());
        let split = self.split_samples(mode);
        if let Some(index) = self.errors.iter().position(is_fatal) {
            return Err(self.errors.swap_remove(index));
        }
        let (Assignment { split, summary, .. }, [train, val]) = split?;
        let native_size = match val.first().map(|sample| &sample.origin) {
            Some(Origin::Record(records, _)) => Some(records.side()),
            _ => None,
        };
        let create_images = |samples| Images::listed(samples).with_skip_bad(options.skip_bad);
        Ok(ImageData {
            classes: self.classes,
            train: create_images(train),
            val: create_images(val),
            held_out: !self.has_validation,
            flippable: self.flippable,
            auto_contrast: self.is_gtsrb,
            native_size,
            skipped: self.errors.into_iter().map(Problem::skipped).collect(),
            split: Arc::new(split),
            summary,
            layout: self.layout,
        })
    }

    /// An empty catalogue with the classes of `part`, unless `options` has others.
    fn new(data_path: &Path, part: &Part, options: &ImageOptions) -> Self {
        let classes = (options.classes.clone()).unwrap_or_else(|| part.list_class_names());
        let is_gtsrb = gtsrb::is_gtsrb(&part.samples);
        Self {
            classes,
            samples: Vec::new(),
            errors: Vec::new(),
            has_validation: false,
            data_path: data_path.to_owned(),
            val_data: options.val_data.clone(),
            layout: String::new(),
            validation_path: data_path.to_owned(),
            seed: options.seed,
            flippable: !(part.digits || is_gtsrb),
            is_gtsrb,
            is_whole_set: false,
        }
    }

    /// Marks the samples that have changed since `stored` as unreadable if they do not decode.
    fn decode_modified_samples(&mut self, stored: &Split) {
        let known: HashSet<_> = stored.samples.iter().map(|record| record.content).collect();
        let modified = (self.samples.par_iter_mut())
            .filter(|listed| listed.content.is_some_and(|hash| !known.contains(&hash)));
        self.errors.par_extend(modified.filter_map(|listed| {
            let error = decode_within_limit(&listed.sample, |_| ()).err()?;
            listed.content = None;
            Some(error)
        }));
    }

    fn sort_by_label(&mut self) {
        self.samples.sort_by_key(|listed| listed.sample.label);
    }

    fn require_classes(&mut self, path: &Path, classes: &[layouts::Class]) {
        let mut used = vec![false; self.classes.len()];
        for listed in &self.samples {
            used[listed.sample.label as usize] |= listed.content.is_some();
        }
        for class in classes {
            if (self.classes.binary_search(&class.name)).is_ok_and(|label| !used[label]) {
                let problem = format!("class `{}` has no pictures to train on", class.name);
                self.errors.push(Error::layout(&class.path, problem));
            }
        }
        let problem = match self.classes.as_slice() {
            [] => "no classes: expected a folder of pictures for each class, a CSV of file and \
                   label, or the files of MNIST or CIFAR"
                .to_owned(),
            [only] => format!("only one class, `{only}`; two or more are needed"),
            _ => return,
        };
        self.errors.push(Error::layout(path, problem));
    }

    /// Checks and hashes the samples of `part`, and adds those of a known class.
    fn add_part(&mut self, part: Part, role: Role) {
        if role == Role::Validation {
            (self.has_validation, self.validation_path) = (true, part.path);
        }
        self.errors.extend(part.errors);
        let known: HashMap<_, u32> = self.classes.iter().zip(0..).collect();
        let mut labels = Vec::new();
        for class in &part.classes {
            let label = known.get(&class.name).copied();
            if label.is_none() {
                let problem = format!("class `{}` is not among the training classes", class.name);
                self.errors.push(Error::layout(&class.path, problem));
            }
            labels.push(label);
        }
        // The error is boxed to keep a million results small.
        let contents: Vec<_> = (part.samples.par_iter())
            .map(|sample| check_and_hash(sample).map_err(Box::new))
            .collect();
        self.samples.reserve_exact(part.samples.len());
        for (sample, content) in part.samples.into_iter().zip(contents) {
            let hashes = content.map_err(|error| self.errors.push(*error)).ok();
            let (content, anchors) = hashes.unzip();
            self.samples
                .extend(labels[sample.label as usize].map(|label| ListedSample {
                    sample: Sample { label, ..sample },
                    content,
                    anchors: anchors.unwrap_or_default(),
                    role,
                }));
        }
    }
}

fn check_and_hash(sample: &Sample) -> Result<(ContentHash, Anchors), Error> {
    match &sample.origin {
        Origin::File(file) => check_image(file),
        Origin::Record(records, index) => Ok((
            ContentHash::from_bytes(records.get_pixels(*index)),
            Anchors::default(),
        )),
    }
}

/// Decodes `sample` once the loaders' memory limit allows, and passes the image to `inspect`.
fn decode_within_limit<T>(sample: &Sample, inspect: fn(&RgbImage) -> T) -> Result<T, Error> {
    let limit = MemoryLimit::global();
    let _permit = limit.acquire_decoder();
    let image = sample.read()?;
    // The file, the decoder's buffer and the image.
    limit.record_sample(3 * image.len());
    Ok(inspect(&image))
}

fn describe_layout(layout_name: &str, train: &Part, val: Option<&Part>) -> String {
    let column = train
        .label_column
        .as_deref()
        .filter(|name| !name.is_empty());
    let column = column.map_or(String::new(), |name| format!(" with labels in `{name}`"));
    let validation = match val {
        None => "a fifth of each class, selected by the seed".to_owned(),
        Some(val) if val.path == train.path => "the rows that its split column selects".to_owned(),
        Some(val) => val.path.display().to_string(),
    };
    let training = train.path.display();
    format!("{layout_name}{column}; training on {training}, validation on {validation}")
}

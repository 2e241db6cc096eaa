//! Everything that is wrong with a set of pictures, in one pass.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use rayon::prelude::*;

use super::catalogue::Catalogue;
use super::on_all_cores;
use super::set::{Origin, Sample};
use crate::split::{LayoutRules, NOT_SCORED};
use crate::{Error, ImageOptions, Problem, Report, SplitMode};

/// Decodes every picture of the set that [`ImageData::open`](crate::ImageData::open) would make
/// with `seed`. Pictures that stand in both splits are found by their pixels.
///
/// # Errors
///
/// If `path` does not exist. Anything else is a problem in the report.
pub fn check_images(path: &Path, seed: u64) -> Result<Report, Error> {
    let options = ImageOptions {
        seed,
        ..ImageOptions::default()
    };
    check_images_with(path, &options)
}

/// As [`check_images`], for the set that is opened with `options`.
///
/// # Errors
///
/// If `path` does not exist.
pub fn check_images_with(path: &Path, options: &ImageOptions) -> Result<Report, Error> {
    path.metadata().map_err(|cause| Error::io(path, cause))?;
    on_all_cores(|| {
        let catalogue = Catalogue::for_training(path, options, LayoutRules::Current);
        let report = catalogue.and_then(create_report);
        Ok(report.unwrap_or_else(|error| Report {
            problems: vec![error.into()],
            ..Report::default()
        }))
    })
}

fn create_report(mut catalogue: Catalogue) -> Result<Report, Error> {
    let readable: Vec<_> = (catalogue.samples.iter())
        .filter(|listed| listed.content.is_some())
        .map(|listed| listed.sample.clone())
        .collect();
    let (assignment, parts) = catalogue.split_samples(SplitMode::New)?;
    let mut problems: Vec<_> = catalogue.errors.into_iter().map(Problem::from).collect();
    problems.extend(assignment.list_duplicates().map(|[duplicate, original]| {
        describe_duplicate(&readable[duplicate], &readable[original], NOT_SCORED)
    }));
    let mut per_class = vec![[0; 2]; catalogue.classes.len()];
    let mut in_training = HashMap::new();
    for (split, samples) in parts.iter().enumerate() {
        let digests: Vec<_> = samples.par_iter().map(digest).collect();
        for (sample, digest) in samples.iter().zip(digests) {
            let Ok(digest) = digest.map_err(|problem| problems.push(*problem)) else {
                continue;
            };
            per_class[sample.label as usize][split] += 1;
            if split == 0 {
                in_training.entry(digest).or_insert(sample);
            } else if let Some(twin) = in_training.get(&digest) {
                problems.push(describe_duplicate(sample, twin, " in another encoding"));
            }
        }
    }

    let [train, val] = [0, 1].map(|split| per_class.iter().map(|counts| counts[split]).sum());
    Ok(Report {
        classes: catalogue.classes,
        train,
        val,
        per_class,
        problems,
    })
}

/// The problem is boxed to keep a million results small.
fn digest(sample: &Sample) -> Result<u64, Box<Problem>> {
    let image = sample.read().map_err(|error| Box::new(error.into()))?;
    let mut hasher = DefaultHasher::new();
    (image.dimensions(), image.as_raw()).hash(&mut hasher);
    Ok(hasher.finish())
}

fn describe_duplicate(val: &Sample, train: &Sample, remark: &str) -> Problem {
    let [this, that] = [val, train].map(|sample| match sample.origin {
        Origin::File(_) => String::new(),
        Origin::Record(_, index) => format!(" (record {index})"),
    });
    let twin = train.file().display();
    let message =
        format!("this image{this} is in both splits: training has it as {twin}{that}{remark}");
    Problem::warning(val.file(), message)
}

//! Reconstructs the split of a format-1 classifier run from its images.

use std::path::Path;

use rayon::prelude::*;

use super::catalogue::{Catalogue, ListedSample};
use super::set::{Sample, compute_fingerprint, select_spot_checks};
use super::{ImageData, on_all_cores};
use crate::split::{LayoutRules, Role, SampleNamer};
use crate::{Error, ImageOptions, Recovery, Split, SplitChecksums};

type SampleFilter<'a> = dyn Fn(&ListedSample) -> bool + 'a;

impl ImageData {
    /// Repeats the split of a run that stored no [`Split`], and verifies it against `checksums`.
    ///
    /// # Errors
    ///
    /// If `path` cannot be listed or has no training split.
    pub fn recover_split(
        path: &Path,
        options: &ImageOptions,
        checksums: &SplitChecksums,
    ) -> Result<Recovery, Error> {
        on_all_cores(|| {
            let catalogue = Catalogue::for_training(path, options, LayoutRules::Format1)?;
            Ok(recover(&catalogue, SampleNamer::new(path), checksums))
        })
    }
}

fn recover(catalogue: &Catalogue, namer: SampleNamer, checksums: &SplitChecksums) -> Recovery {
    let is_trained = |listed: &ListedSample| {
        listed.content.is_some() && (checksums.spot_checks).contains(&listed.sample.checksum())
    };
    let mut partial = None;
    // A file that is unreadable now was either skipped by the run, or has been damaged since.
    let is_readable = |listed: &ListedSample| listed.content.is_some();
    let is_old =
        |listed: &ListedSample| is_readable(listed) && !checksums.predates(listed.sample.file());
    let filters: [(&SampleFilter, bool); 3] =
        [(&is_readable, true), (&|_| true, true), (&is_old, false)];
    for (includes, is_complete) in filters {
        let listed = catalogue.samples.iter().filter(|l| includes(l)).collect();
        let parts = partition(catalogue, listed);
        let samples = parts.each_ref().map(|part| list_samples(part));
        let summarize =
            |part: &Vec<&Sample>| (part.len(), compute_fingerprint(part.iter().copied()));
        let create_split = || {
            let to_records =
                |part: &Vec<&ListedSample>| part.iter().map(|item| item.to_record(namer)).collect();
            Split::from_parts(
                parts.each_ref().map(to_records),
                namer.name_errors(&catalogue.errors),
            )
        };
        let spots = select_spot_checks(&parts[0]).filter(|listed| is_readable(listed));
        let (same, other): (Vec<&&ListedSample>, Vec<_>) = spots.partition(|l| is_trained(l));
        match checksums.compare(samples.each_ref().map(summarize)) {
            [true, true] if is_complete && same.len() >= other.len() => {
                return Recovery::Exact(create_split());
            }
            // With other bytes under the same names, the images may only have been re-encoded.
            [true, true] => return Recovery::Partial(create_split()),
            [false, true] | [true, false] if catalogue.has_validation => {
                partial.get_or_insert_with(create_split);
            }
            _ => {}
        }
    }
    match (catalogue.samples.par_iter().any(is_trained), partial) {
        (false, _) => Recovery::Unrelated,
        (true, Some(split)) => Recovery::Partial(split),
        (true, None) => Recovery::Ambiguous,
    }
}

fn list_samples<'a>(listed: &[&'a ListedSample]) -> Vec<&'a Sample> {
    listed.iter().map(|listed| &listed.sample).collect()
}

/// Splits as format 1 did, which did not look for duplicates.
fn partition<'a>(
    catalogue: &Catalogue,
    mut listed: Vec<&'a ListedSample>,
) -> [Vec<&'a ListedSample>; 2] {
    let is_validation = match catalogue.has_validation {
        true => listed.iter().map(|l| l.role == Role::Validation).collect(),
        false => catalogue.hold_out(&list_samples(&listed)),
    };
    let mut is_validation = is_validation.into_iter();
    let validation = listed.extract_if(.., |_| is_validation.next() == Some(true));
    let validation = validation.collect();
    [listed, validation]
}

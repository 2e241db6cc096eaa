//! Reconstructs the split of a format-1 segmentation run from its cases.

use std::path::Path;

use burn_dataset::Dataset;

use super::format::CaseFormat;
use super::scan::{Scan, check_mask};
use super::survey::{Entry, Scope, Survey, hold_out};
use crate::split::SampleNamer;
use crate::{Cases, Error, Recovery, SegmentationData, SegmentationOptions, Split, SplitChecksums};

impl SegmentationData {
    /// Repeats the split of a run that stored no [`Split`], and verifies it against `checksums`.
    ///
    /// # Errors
    ///
    /// If `directory` cannot be listed, or has no directories of images and masks.
    pub fn recover_split(
        directory: &Path,
        options: &SegmentationOptions,
        checksums: &SplitChecksums,
    ) -> Result<Recovery, Error> {
        let options = &SegmentationOptions {
            format: Some(CaseFormat::format_1()),
            ..options.clone()
        };
        let survey = Survey::read(directory, options, Scope::BothSplits)?;
        let namer = SampleNamer::new(directory);
        // A case that is unreadable now was either skipped by the run, or has been damaged since.
        // The fingerprint covers its size, which the intact file of the two gives.
        let damaged = survey.unreadable.iter().filter_map(|pair| {
            let size = Scan::read_files(&pair.images, &survey.format).map(|scan| scan.size);
            let size = size
                .or_else(|_| check_mask(&pair.mask, &survey.format))
                .ok()?;
            Some(Entry::from_size(pair.clone(), size))
        });
        let mut with_damaged: Vec<_> = survey.entries.iter().cloned().chain(damaged).collect();
        with_damaged.sort_by(|a, b| a.pair.name.cmp(&b.pair.name));

        let mut recovery = Recovery::Unrelated;
        let mut without_added = survey.entries.clone();
        without_added.retain(|entry| !checksums.predates(entry.pair.image()));
        let candidates = [
            (survey.entries, true),
            (with_damaged, true),
            (without_added, false),
        ];
        for (mut entries, is_complete) in candidates {
            if survey.held_out {
                let names = entries.iter().map(|entry| entry.pair.name.as_str());
                let is_held_out = hold_out(names.collect(), options.seed);
                (entries.iter_mut().zip(is_held_out)).for_each(|(entry, val)| entry.pair.val = val);
            }
            let parts = Cases::split(entries, &survey.labels, &survey.format);
            let to_records =
                |cases: &Cases| cases.entries.iter().map(|e| e.to_record(namer)).collect();
            let skipped = namer.name_errors(&survey.bad);
            let split = Split::from_parts(parts.each_ref().map(to_records), skipped);
            match checksums.compare(parts.map(|cases| (cases.len(), cases.fingerprint()))) {
                [true, true] if is_complete => return Ok(Recovery::Exact(split)),
                [false, true] if !survey.held_out => recovery = Recovery::Partial(split),
                [true, _] => recovery = Recovery::Partial(split),
                _ => {}
            }
        }
        Ok(recovery)
    }
}

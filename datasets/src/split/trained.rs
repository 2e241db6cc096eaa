//! Recognizes the images and cases that a run trained on.

use std::collections::{HashMap, HashSet};

use super::anchors::AnchorIndex;
use super::thumbnails::show_same_images;
use super::{Role, SampleRecord, Split};

/// Returns whether each of `samples` was trained on by one of `runs`.
pub(super) fn find_trained<'a>(
    samples: &[SampleRecord],
    runs: impl Iterator<Item = &'a Split>,
) -> Vec<bool> {
    let mut is_trained = vec![false; samples.len()];
    for run in runs {
        let recognized = recognize(samples, run);
        (is_trained.iter_mut().zip(recognized)).for_each(|(any, by_run)| *any |= by_run);
    }
    is_trained
}

/// Recognizes by content, then by anchors, and then by name. Unknown content under the name of a
/// training sample may be that sample, edited, unless this is another data set with the same names.
fn recognize(samples: &[SampleRecord], run: &Split) -> Vec<bool> {
    let is_trained = |record: &SampleRecord| record.role != Role::Validation;
    let mut by_content: HashMap<_, _> = run.replaced.iter().map(|&hash| (hash, true)).collect();
    for record in &run.samples {
        for hash in [record.content, record.duplicate_key()] {
            *by_content.entry(hash).or_default() |= is_trained(record);
        }
    }
    let anchors = std::cell::LazyCell::new(|| AnchorIndex::new(&run.samples));
    let verdicts: Vec<Option<bool>> = (samples.iter())
        .map(|sample| {
            let hashes = [sample.content, sample.duplicate_key()];
            let known = hashes
                .iter()
                .filter_map(|hash| by_content.get(hash).copied());
            (known.max()).or_else(|| anchors.find_original(sample).map(is_trained))
        })
        .collect();

    let names: HashSet<_> = run.samples.iter().map(|record| &record.name).collect();
    let namesakes = (samples.iter().zip(&verdicts)).filter(|(s, _)| names.contains(&s.name));
    let unknown_count = namesakes.clone().filter(|(_, v)| v.is_none()).count();
    let is_same_data_set =
        2 * unknown_count <= namesakes.count() || show_same_images(&run.samples, samples);
    let trained_names = run.samples.iter().filter(|record| is_trained(record));
    let trained_names: HashSet<_> = trained_names.map(|record| &record.name).collect();
    (samples.iter().zip(verdicts))
        .map(|(s, verdict)| verdict.unwrap_or(is_same_data_set && trained_names.contains(&s.name)))
        .collect()
}

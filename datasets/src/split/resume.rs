//! Matches the samples that were found against the split of a run that resumes.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use super::anchors::AnchorIndex;
use super::{Assignment, Inventory, Role, SampleRecord, Split};
use crate::Error;

/// A one-to-one matching between stored samples and found samples.
struct Matching<'a> {
    stored: &'a [SampleRecord],
    found: &'a [SampleRecord],
    /// For each stored sample, the index of its found sample.
    indices: Vec<Option<usize>>,
    /// The indices of the found samples that have no stored sample, in order.
    unmatched: Vec<usize>,
}

impl<'a> Matching<'a> {
    /// Matches by content before name, so that a role follows a renamed file.
    fn new(stored: &'a [SampleRecord], found: &'a [SampleRecord]) -> Self {
        let mut matching = Self {
            stored,
            found,
            indices: vec![None; stored.len()],
            unmatched: (0..found.len()).collect(),
        };
        matching.match_by(|sample| (sample.content, &sample.name));
        matching.match_by(|sample| (sample.content, sample.label));
        matching.match_by(|sample| sample.content);
        matching.match_by(|sample| &sample.name);
        matching
    }

    fn match_by<K: Eq + Hash>(&mut self, get_key: impl Fn(&'a SampleRecord) -> K) {
        let mut candidates: HashMap<K, Vec<usize>> = HashMap::new();
        for &index in self.unmatched.iter().rev() {
            (candidates.entry(get_key(&self.found[index])).or_default()).push(index);
        }
        for (sample, index) in self.stored.iter().zip(&mut self.indices) {
            *index = index.or_else(|| candidates.get_mut(&get_key(sample))?.pop());
        }
        self.unmatched = candidates.into_values().flatten().collect();
        self.unmatched.sort_unstable();
    }
}

fn is_among(sample: &SampleRecord, names: &HashSet<&String>) -> bool {
    names.contains(&sample.name) || sample.mask_name.iter().any(|name| names.contains(name))
}

impl Inventory<'_> {
    /// Gives each sample its stored role and index. A sample may be absent only while its file is
    /// skipped as unreadable, and new only if its file was skipped before.
    pub(crate) fn resume_split(self, stored: &Split) -> Result<Assignment, Error> {
        let Matching {
            mut indices,
            unmatched,
            ..
        } = Matching::new(&stored.samples, &self.samples);
        let skipped_before: HashSet<_> = stored.skipped.iter().collect();
        let skipped: HashSet<_> = stored.skipped.iter().chain(&self.skipped).collect();
        let mut split = stored.clone();
        let (mut missing, mut relabeled, mut edited) = (Vec::new(), Vec::new(), Vec::new());
        let (mut added, mut replaced, mut repaired) = (Vec::new(), Vec::new(), Vec::new());
        let anchors = std::cell::LazyCell::new(|| AnchorIndex::new(&stored.samples));
        for (sample, index) in split.samples.iter_mut().zip(&indices) {
            let Some(found) = index.map(|index| &self.samples[index]) else {
                missing.extend((!is_among(sample, &skipped)).then(|| sample.name.clone()));
                continue;
            };
            let is_modified = found.content != sample.content;
            if is_modified || found.label != sample.label {
                repaired.push(found.name.clone());
                let original = anchors.find_original(found).map(|record| record.content);
                let is_edited = self.is_decoded_lazily && original == Some(sample.content);
                match () {
                    () if is_among(sample, &skipped_before) => {}
                    () if is_modified && !is_edited => replaced.push(found.name.clone()),
                    () if found.label != sample.label => relabeled.push(found.name.clone()),
                    () => edited.push(found.name.clone()),
                }
            }
            if is_modified && sample.role == Role::Train {
                split.replaced.push(sample.content);
            }
            *sample = SampleRecord {
                role: sample.role,
                text: sample.text,
                thumbnail: sample.thumbnail.take(),
                ..found.clone()
            };
        }
        for index in unmatched {
            let found = &self.samples[index];
            match is_among(found, &skipped_before) {
                true => repaired.push(found.name.clone()),
                false => added.push(found.name.clone()),
            }
            split.samples.push(found.clone());
            indices.push(Some(index));
        }
        self.check_unchanged("are new", &added)?;
        self.check_unchanged("are missing", &missing)?;
        self.check_unchanged("have another label or mask", &relabeled)?;
        // Damage inside a few files may be repaired before the run has met it.
        if 2 * edited.len() > stored.samples.len() {
            replaced.append(&mut edited);
        }
        self.check_unchanged("have the same names but other contents", &replaced)?;
        split.skipped = skipped.into_iter().cloned().collect();
        split.skipped.sort_unstable();
        let mut assignment = Assignment::new(split, indices);
        assignment.summary.repaired = repaired;
        Ok(assignment)
    }

    /// Fails with `change` if it applies to any of the samples called `names`.
    fn check_unchanged(&self, change: &str, names: &[String]) -> Result<(), Error> {
        let Some(first) = names.first() else {
            return Ok(());
        };
        let problem = format!(
            "the data has changed since the run started: {} sample(s) {change}, such as {first}. \
             Restore the data, or start a new run from this run's weights",
            names.len()
        );
        Err(Error::layout(self.data_path, problem))
    }
}

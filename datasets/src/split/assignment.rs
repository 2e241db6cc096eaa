//! Assigns the samples that were found to training and validation.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::trained::find_trained;
use super::{ContentHash, Role, SampleRecord, Split, SplitMode, SplitSummary};
use crate::Error;

/// The readable samples of a data set, with the roles that its layout gives them.
pub(crate) struct Inventory<'a> {
    pub data_path: &'a Path,
    pub samples: Vec<SampleRecord>,
    /// The names of the unreadable files.
    pub skipped: Vec<String>,
    /// Whether the layout has a validation split.
    pub has_validation: bool,
    /// Whether a sample can be listed and still fail to decode, and so need a repair mid-run.
    pub is_decoded_lazily: bool,
}

/// The result of [`Inventory::assign`].
pub(crate) struct Assignment {
    /// For each sample of `split`, its index in the inventory, unless it is absent or not used.
    pub indices: Vec<Option<usize>>,
    pub split: Split,
    pub summary: SplitSummary,
}

impl Assignment {
    /// Counts the validation samples, after demoting those that repeat a training sample.
    pub(super) fn new(mut split: Split, indices: Vec<Option<usize>>) -> Self {
        let training = split.samples.iter().filter(|s| s.role == Role::Train);
        let trained_keys: HashSet<_> = training
            .flat_map(|sample| [sample.content, sample.duplicate_key()])
            .chain(split.replaced.iter().copied())
            .collect();
        let mut summary = SplitSummary::default();
        for (sample, index) in split.samples.iter_mut().zip(&indices) {
            let keys = [sample.content, sample.duplicate_key()];
            if sample.role == Role::Validation && keys.iter().any(|key| trained_keys.contains(key))
            {
                sample.role = Role::Duplicate;
            }
            match (sample.role, index) {
                (Role::Validation, Some(_)) => summary.own_count += 1,
                (Role::Duplicate, Some(_)) => summary.excluded_count += 1,
                _ => {}
            }
        }
        Self {
            indices,
            split,
            summary,
        }
    }

    /// Distributes `items`, one for each sample of the inventory, to training and validation.
    pub(crate) fn partition<T>(&self, items: Vec<T>) -> [Vec<T>; 2] {
        let mut items: Vec<_> = items.into_iter().map(Some).collect();
        [Role::Train, Role::Validation].map(|role| {
            let samples = self.split.samples.iter().zip(&self.indices);
            samples
                .filter(|(sample, _)| sample.role == role)
                .filter_map(|(_, &index)| items[index?].take())
                .collect()
        })
    }

    /// Iterates over the inventory indices of each unused validation sample and of the training
    /// sample that it repeats.
    pub(crate) fn list_duplicates(&self) -> impl Iterator<Item = [usize; 2]> {
        let list_keys = move |role| {
            let samples = self.split.samples.iter().zip(&self.indices);
            (samples.filter(move |(sample, _)| sample.role == role))
                .filter_map(|(sample, &index)| Some((sample.duplicate_key(), index?)))
        };
        let originals: HashMap<_, _> = list_keys(Role::Train).rev().collect();
        list_keys(Role::Duplicate)
            .filter_map(move |(key, index)| Some([index, *originals.get(&key)?]))
    }

    /// Explains an empty validation set, if the cause is that its samples were trained on.
    pub(crate) fn check_validation(&self, data_path: &Path, unit: &str) -> Result<(), Error> {
        let summary = &self.summary;
        if summary.own_count + summary.new_count > 0 || summary.excluded_count == 0 {
            return Ok(());
        }
        let problem = format!(
            "no validation {unit}: all {} candidates are training data of this run or of its \
             initial weights, and those are never scored. Add data that was not trained on",
            summary.excluded_count
        );
        Err(Error::layout(data_path, problem))
    }
}

impl Inventory<'_> {
    /// Assigns each sample a role. If the layout has no validation split, `hold_out` is given
    /// the indices of the distinct samples, and returns whether each is for validation.
    pub(crate) fn assign(
        self,
        mode: SplitMode,
        hold_out: impl FnOnce(&[usize]) -> Vec<bool>,
    ) -> Result<Assignment, Error> {
        match mode {
            SplitMode::New => Ok(self.create_split(None, hold_out)),
            SplitMode::Inherit(parent) => Ok(self.create_split(Some(parent), hold_out)),
            SplitMode::Resume(stored) => self.resume_split(stored),
            SplitMode::Evaluate(stored) => Ok(self.exclude_trained(stored)),
        }
    }

    /// Returns the index of the first copy of each sample.
    pub(crate) fn find_first_copies(&self) -> Vec<usize> {
        let mut first_copies = HashMap::new();
        let keys = self.samples.iter().map(SampleRecord::duplicate_key);
        (keys.enumerate())
            .map(|(index, key)| *first_copies.entry(key).or_insert(index))
            .collect()
    }

    fn create_split(
        mut self,
        parent: Option<&Split>,
        hold_out: impl FnOnce(&[usize]) -> Vec<bool>,
    ) -> Assignment {
        let is_trained = find_trained(&self.samples, parent.into_iter().flat_map(Split::lineage));
        if !self.has_validation {
            // A parent's validation samples stay in validation if its training samples are here too.
            let inherited = (parent.filter(|_| is_trained.contains(&true)))
                .map(Split::collect_validation_contents)
                .unwrap_or_default();
            let first_copies = self.find_first_copies();
            let mut distinct: Vec<_> = (0..self.samples.len()).collect();
            distinct.retain(|&index| first_copies[index] == index);
            for (&index, is_held_out) in distinct.iter().zip(hold_out(&distinct)) {
                let sample = &mut self.samples[index];
                if !is_trained[index] && (is_held_out || inherited.contains(&sample.content)) {
                    sample.role = Role::Validation;
                }
            }
            for (index, first_copy) in first_copies.into_iter().enumerate() {
                self.samples[index].role = self.samples[first_copy].role;
            }
        }
        for (sample, is_trained) in self.samples.iter_mut().zip(is_trained) {
            if is_trained && sample.role == Role::Validation {
                sample.role = Role::Duplicate;
            }
        }
        self.into_assignment(parent)
    }

    /// Makes a split of the samples with the roles that they have.
    pub(crate) fn into_assignment(self, parent: Option<&Split>) -> Assignment {
        let indices = (0..self.samples.len()).map(Some).collect();
        let split = Split {
            samples: self.samples,
            skipped: self.skipped,
            ancestors: parent.map(Split::collect_ancestors).unwrap_or_default(),
            ..Split::default()
        };
        Assignment::new(split, indices)
    }

    fn exclude_trained(mut self, stored: &Split) -> Assignment {
        let own_contents = stored.collect_validation_contents();
        let is_trained = find_trained(&self.samples, stored.lineage());
        let mut new_count = 0;
        for (sample, is_trained) in self.samples.iter_mut().zip(is_trained) {
            new_count += usize::from(!is_trained && !own_contents.contains(&sample.content));
            sample.role = match is_trained {
                true => Role::Duplicate,
                false => Role::Validation,
            };
        }
        let mut assignment = self.into_assignment(None);
        assignment.summary.own_count -= new_count;
        assignment.summary.new_count = new_count;
        assignment
    }
}

impl Split {
    fn collect_validation_contents(&self) -> HashSet<ContentHash> {
        let validation = self.samples.iter().filter(|s| s.role == Role::Validation);
        validation.map(|sample| sample.content).collect()
    }
}

//! The overlap of predictions with masks.

use serde::{Deserialize, Serialize};

use super::mask::{IGNORED_CLASS, MAX_LABELS};

/// The Dice score of each class, as a mean over cases.
///
/// A case does not count for a class that is in neither its mask nor its prediction. If the class
/// is in just one of them, the case scores 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dice {
    /// For each class, the sum of the scores and the cases that count.
    sums: Vec<(f64, usize)>,
}

impl Dice {
    /// No cases yet, for that many `classes`.
    pub fn new(classes: usize) -> Self {
        Self {
            sums: vec![(0.0, 0); classes],
        }
    }

    /// Scores one case, from the predicted and the true class of each voxel. Voxels whose true
    /// class is [`IGNORED_CLASS`] do not count.
    pub fn add(&mut self, predicted: &[u8], truth: &[u8]) {
        let (mut shared, mut sizes) = ([0usize; MAX_LABELS], [0usize; MAX_LABELS]);
        for (&predicted, &truth) in predicted.iter().zip(truth) {
            if truth == IGNORED_CLASS && self.sums.len() < MAX_LABELS {
                continue;
            }
            sizes[usize::from(predicted)] += 1;
            sizes[usize::from(truth)] += 1;
            shared[usize::from(truth)] += usize::from(predicted == truth);
        }
        for ((sum, cases), (shared, size)) in
            self.sums.iter_mut().zip(shared.into_iter().zip(sizes))
        {
            if size > 0 {
                *sum += 2.0 * shared as f64 / size as f64;
                *cases += 1;
            }
        }
    }

    /// Adds the cases of `other`, which has as many classes.
    pub fn merge(&mut self, other: &Self) {
        for (own, (sum, cases)) in self.sums.iter_mut().zip(&other.sums) {
            *own = (own.0 + sum, own.1 + cases);
        }
    }

    /// The score of each class, the background's first. A class for which no case counts has none.
    pub fn per_class(&self) -> Vec<Option<f64>> {
        self.sums
            .iter()
            .map(|&(sum, cases)| mean(sum, cases))
            .collect()
    }

    /// The mean over the classes after the first that have a score.
    pub fn mean(&self) -> Option<f64> {
        let scores: Vec<_> = self.per_class().into_iter().skip(1).flatten().collect();
        mean(scores.iter().sum(), scores.len())
    }
}

fn mean(sum: f64, count: usize) -> Option<f64> {
    (count > 0).then(|| sum / count as f64)
}

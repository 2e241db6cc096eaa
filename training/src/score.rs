//! What an evaluation finds.

use std::fmt;

use serde::{Deserialize, Serialize};
use smolder_datasets::Dice;
use smolder_layers::ranks::Ranks;

/// Sums over evaluated samples.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Score {
    /// How many there were: pictures, cases or tokens.
    pub samples: usize,
    /// The sum of their losses.
    pub loss_sum: f64,
    /// For a classifier, the counts of each class.
    pub classes: Vec<Hits>,
    /// For whole cases of a segmentation.
    pub dice: Option<Dice>,
    /// Further metrics by name: those of [`Task::score`](crate::Task::score), and the data's
    /// [own](crate::Data::with_metric). A task gives the mean over a batch, and the batches that
    /// have a metric are averaged, weighted by their `samples`.
    pub metrics: Vec<(String, f64)>,
}

/// The samples of one class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hits {
    /// How many there were.
    pub samples: usize,
    /// For how many the class was the likeliest.
    pub top1: usize,
    /// For how many it was among the five likeliest.
    pub top5: usize,
}

impl Score {
    /// The mean loss.
    pub fn loss(&self) -> f64 {
        self.loss_sum / self.samples as f64
    }

    /// A classifier's top-1 accuracy, from 0 to 1.
    pub fn accuracy(&self) -> Option<f64> {
        self.share(|hits| hits.top1)
    }

    /// A classifier's top-5 accuracy, from 0 to 1.
    pub fn top5(&self) -> Option<f64> {
        self.share(|hits| hits.top5)
    }

    /// The mean Dice of the foreground labels.
    pub fn mean_dice(&self) -> Option<f64> {
        self.dice.as_ref()?.mean()
    }

    fn share(&self, count: fn(&Hits) -> usize) -> Option<f64> {
        let hits = self
            .classes
            .iter()
            .map(count)
            .reduce(|sum, more| sum + more)?;
        Some(hits as f64 / self.samples as f64)
    }

    /// The scores of all ranks together. Collective.
    pub(crate) fn pooled(self, ranks: &Ranks) -> Self {
        // JSON has no infinity and no NaN, so floats travel as bits.
        let metrics = self.metrics.into_iter();
        let metrics: Vec<_> = metrics.map(|(name, mean)| (name, mean.to_bits())).collect();
        let loss_bits = self.loss_sum.to_bits();
        let own = (self.samples, loss_bits, self.classes, self.dice, metrics);
        let mut sum = ScoreSum::default();
        for (samples, loss_bits, classes, dice, metrics) in ranks.gather(own) {
            let metrics = metrics.into_iter();
            sum.add(Self {
                samples,
                loss_sum: f64::from_bits(loss_bits),
                classes,
                dice,
                metrics: metrics
                    .map(|(name, bits)| (name, f64::from_bits(bits)))
                    .collect(),
            });
        }
        sum.finish()
    }
}

/// Accumulates the scores of batches, or of ranks.
#[derive(Default)]
pub(crate) struct ScoreSum {
    total: Score,
    /// For each of `total.metrics`, the number of samples that its mean covers.
    metric_sample_counts: Vec<usize>,
}

impl ScoreSum {
    pub fn add(&mut self, score: Score) {
        let total = &mut self.total;
        total.samples += score.samples;
        total.loss_sum += score.loss_sum;
        let class_count = score.classes.len().max(total.classes.len());
        total.classes.resize(class_count, Hits::default());
        for (sum, hits) in total.classes.iter_mut().zip(score.classes) {
            sum.samples += hits.samples;
            sum.top1 += hits.top1;
            sum.top5 += hits.top5;
        }
        match (&mut total.dice, score.dice) {
            (Some(sum), Some(dice)) => sum.merge(&dice),
            (sum @ None, dice) => *sum = dice,
            _ => {}
        }
        for (name, mean) in score.metrics {
            self.add_metric(name, mean, score.samples);
        }
    }

    fn add_metric(&mut self, name: String, value: f64, sample_count: usize) {
        let metrics = &mut self.total.metrics;
        let Some(index) = metrics.iter().position(|(other, _)| *other == name) else {
            metrics.push((name, value));
            return self.metric_sample_counts.push(sample_count);
        };
        let (mean, count) = (&mut metrics[index].1, &mut self.metric_sample_counts[index]);
        if *count == 0 {
            *mean = value;
        } else if sample_count > 0 && *mean != value {
            let weighted_sum = *mean * *count as f64 + value * sample_count as f64;
            *mean = weighted_sum / (*count + sample_count) as f64;
        }
        *count += sample_count;
    }

    /// Makes each metric the mean over all ranks, which may have it for different fractions of
    /// their samples. Collective.
    pub fn all_reduce_metrics(&mut self, ranks: &Ranks) {
        let metrics = self.total.metrics.drain(..);
        let own: Vec<_> = metrics
            .zip(self.metric_sample_counts.drain(..))
            .map(|((name, mean), sample_count)| (name, mean.to_bits(), sample_count))
            .collect();
        for (name, bits, sample_count) in ranks.gather(own).concat() {
            self.add_metric(name, f64::from_bits(bits), sample_count);
        }
    }

    pub fn finish(self) -> Score {
        self.total
    }
}

/// A loss, with an accuracy or a Dice.
pub(crate) struct Figures(pub f64, pub Option<f64>, pub Option<f64>);

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(loss, Some(share), _) => {
                write!(f, "loss {loss:.3}, accuracy {:.1}%", 100.0 * share)
            }
            Self(loss, _, Some(dice)) => write!(f, "loss {loss:.3}, Dice {dice:.3}"),
            Self(loss, ..) => write!(f, "loss {loss:.3}"),
        }
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Figures(self.loss(), self.accuracy(), self.mean_dice()).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use smolder_layers::ranks::Transport;

    use super::*;

    /// Ranks that take turns in one thread, so that the last gathers the messages of all.
    #[derive(Default)]
    struct Sequential(Mutex<Vec<Vec<u8>>>);

    impl Transport for Sequential {
        fn rank(&self) -> usize {
            0
        }

        fn machines(&self) -> &[usize] {
            &[0; 3]
        }

        fn gather(&self, message: &[u8]) -> Vec<Vec<u8>> {
            let mut messages = self.0.lock().unwrap();
            messages.push(message.to_vec());
            messages.clone()
        }

        fn sum(&self, _: &mut [f32]) {
            unreachable!("scores are only gathered")
        }

        fn broadcast(&self, _: &mut [u8], _: usize) {
            unreachable!("scores are only gathered")
        }
    }

    fn create_score(samples: usize, metric: Option<f64>) -> Score {
        Score {
            samples,
            metrics: Vec::from_iter(metric.map(|value| ("error".to_owned(), value))),
            ..Score::default()
        }
    }

    #[test]
    fn metrics_of_ranks_are_weighted_by_their_samples() {
        let ranks = Ranks::new(Arc::new(Sequential::default()));
        let scores = [(0, f64::NAN), (3, 1.0), (1, 5.0)];
        let [.., total] =
            scores.map(|(count, value)| create_score(count, Some(value)).pooled(&ranks));
        assert_eq!(total, create_score(4, Some(2.0)));
    }

    #[test]
    fn a_batch_without_a_metric_does_not_weigh_on_it_across_ranks() {
        let ranks = Ranks::new(Arc::new(Sequential::default()));
        let [.., total] = [(3, 1.0), (1, 5.0)].map(|(sample_count, value)| {
            let mut sum = ScoreSum::default();
            sum.add(create_score(sample_count, Some(value)));
            sum.add(create_score(7, None));
            sum.all_reduce_metrics(&ranks);
            sum.finish()
        });
        assert_eq!(total, create_score(8, Some(2.0)));
    }
}

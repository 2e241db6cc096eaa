//! Searches over the size of the batch: the largest that fits, and the best to train with.

use std::ops::RangeInclusive;

use burn::module::Module;
use smolder_layers::Error::{TensorTooLarge, TooManySamples};
use smolder_layers::backend::Format;

use super::Question;
use crate::step::state::Storage;
use crate::tasks::{Shapes, Task, samples_of};
use crate::{Budget, Error, Step};

/// Twice the batch must be so much faster for each sample to be worth half the updates.
const WORTHWHILE: f64 = 1.05;

/// What would fit a budget that a step does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remedies {
    /// The largest batch, if the task can be [resized](Task::resized) and any fits.
    pub batch_size: Option<usize>,
    /// A batch size and a number of [parts](crate::StepConfig::accumulate) that together make no
    /// fewer samples for an update.
    pub accumulate: Option<(usize, usize)>,
    /// Whether [compact state](crate::StepConfig::compact_state) alone would do.
    pub compact_state: bool,
    /// The largest batch with compact state, if neither would do alone.
    pub compact_batch_size: Option<usize>,
    /// What [`host_memory`](crate::StepConfig::host_memory) must be raised to, beside the budget.
    pub host_memory: Option<Budget>,
}

impl std::fmt::Display for Remedies {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(size) = self.batch_size {
            write!(f, "; the largest batch that fits is {size}")?;
        }
        if let Some((size, parts)) = self.accumulate {
            write!(f, "; a batch of {size} with `accumulate` at {parts} fits")?;
        }
        if self.compact_state {
            write!(f, "; it fits with `compact_state`")?;
        }
        if let Some(size) = self.compact_batch_size {
            write!(f, "; a batch of {size} fits with `compact_state`")?;
        }
        Ok(())
    }
}

impl<M: Module, T: Task<M>> Step<M, T> {
    /// The largest batch, up to `most`, that some plan fits in `budget`, or 0. The search starts at
    /// a batch of these `shapes`.
    pub fn largest_batch(
        &mut self,
        budget: Budget,
        shapes: &Shapes,
        most: usize,
    ) -> Result<usize, Error> {
        self.largest_batch_with(budget, shapes, std::slice::from_ref(shapes), most)
    }

    /// As [`largest_batch`](Self::largest_batch), where the `evaluation` batches have other shapes.
    pub fn largest_batch_with(
        &mut self,
        budget: Budget,
        shapes: &Shapes,
        evaluation: &[Shapes],
        most: usize,
    ) -> Result<usize, Error> {
        let question = self.question(budget, std::slice::from_ref(shapes), evaluation)?;
        self.largest(question, samples_of(shapes), most)
    }

    /// What would help a batch of these `shapes` that does not fit in `budget`.
    pub fn remedies(&mut self, budget: Budget, shapes: &Shapes) -> Result<Remedies, Error> {
        self.remedies_with(budget, shapes, std::slice::from_ref(shapes))
    }

    /// As [`remedies`](Self::remedies), where the `evaluation` batches have other shapes.
    pub fn remedies_with(
        &mut self,
        budget: Budget,
        shapes: &Shapes,
        evaluation: &[Shapes],
    ) -> Result<Remedies, Error> {
        let question = self.question(budget, std::slice::from_ref(shapes), evaluation)?;
        self.remedies_for(Question {
            timed: false,
            ..question
        })
    }

    /// The largest batch in `sizes` that is estimated to be faster, for each sample, than half of
    /// it, where both are planned for the step's budget. It is the start of `sizes`, doubled a few
    /// times, or less if that does not fit, down to 0. `shapes` are those of any batch.
    pub fn best_batch(
        &mut self,
        shapes: &Shapes,
        sizes: RangeInclusive<usize>,
    ) -> Result<usize, Error> {
        let budget = self.budget().ok_or(Error::NoForecast)?;
        let shapes = std::slice::from_ref(shapes);
        let question = Question {
            timed: false,
            ..self.question(budget, shapes, shapes)?
        };
        let (least, most) = (*sizes.start().min(sizes.end()), *sizes.end());
        let fastest = |step: &mut Self, samples| {
            step.at(question, samples, Self::fastest)
                .map(Option::flatten)
        };
        let Some(first) = fastest(self, least)? else {
            return self.largest(question, least, least);
        };
        let Some(second) = (2 * least <= most)
            .then(|| fastest(self, 2 * least))
            .transpose()?
            .flatten()
        else {
            return Ok(least);
        };
        // Without recomputing, a step's work is a fixed part and a part for each sample.
        let each = second.work.saturating_sub(first.work) as f64 / least as f64;
        let plain =
            |samples: usize| each + (first.work as f64 - each * least as f64) / samples as f64;
        let mut samples = least;
        while 2 * samples <= most && plain(samples) > WORTHWHILE * plain(2 * samples) {
            samples *= 2;
        }
        let mut time = |samples| {
            Ok::<_, Error>(
                fastest(self, samples)?.map(|plan| (plain(samples) * (1.0 + plan.cost), plan.cost)),
            )
        };
        while samples > least {
            match time(samples)? {
                Some((_, 0.0)) => break,
                Some((whole, _))
                    if time(samples / 2)?.is_none_or(|(half, _)| half > WORTHWHILE * whole) =>
                {
                    break;
                }
                _ => samples /= 2,
            }
        }
        Ok(samples)
    }

    fn least_samples(&self) -> usize {
        self.work.task.least_samples(self.work.state.skeleton())
    }

    pub(super) fn remedies_for(&mut self, question: Question) -> Result<Remedies, Error> {
        let format = Format {
            compact: true,
            ..question.storage.format
        };
        let compact = Question {
            storage: Storage {
                format,
                ..question.storage
            },
            ..question
        };
        let (full, less) = (self.sizes(&question)?.total, self.sizes(&compact)?.total);
        let leanest = self.leanest(&question)?;
        let is_exceeded = |needed: &Budget| {
            self.work
                .config
                .host_memory
                .is_some_and(|budget| budget < *needed)
        };
        let mut remedies = Remedies {
            host_memory: Some(Budget(leanest.host)).filter(is_exceeded),
            compact_state: leanest.peak() + less <= question.budget.0 + full
                && self.leanest(&compact)?.fits,
            ..Remedies::default()
        };
        let shapes = if question.training.is_empty() {
            question.evaluation
        } else {
            question.training
        };
        let shapes = shapes.iter().max_by_key(|shapes| samples_of(shapes));
        let Some(shapes) = shapes.filter(|shapes| self.work.task.resized(shapes, 1).is_some())
        else {
            return Ok(remedies);
        };
        let samples = samples_of(shapes);
        let largest = self.largest(question, samples, samples)?;
        remedies.batch_size = Some(largest).filter(|&size| size > 0);
        if largest == 0 && !remedies.compact_state {
            let largest = self.largest(compact, samples, samples)?;
            remedies.compact_batch_size = Some(largest).filter(|&size| size > 0);
        }
        if largest > 0 && !question.training.is_empty() {
            let storage = Storage {
                accumulates: true,
                ..question.storage
            };
            let whole = samples * self.accumulate();
            let accumulating = Question {
                storage,
                total_samples: Some(whole),
                ..question
            };
            let part = self.largest(accumulating, largest, largest)?;
            // An even split keeps the samples of an update, and is worth up to twice the parts.
            let even = (part.div_ceil(2).max(self.least_samples())..=part)
                .rfind(|size| whole.is_multiple_of(*size));
            remedies.accumulate = even
                .or(Some(part))
                .filter(|&size| size > 0)
                .map(|size| (size, whole.div_ceil(size)));
        }
        Ok(remedies)
    }

    /// Asks the question for so many samples. `None` if no tensor can be so large.
    fn at<R>(
        &mut self,
        question: Question,
        samples: usize,
        ask: fn(&mut Self, &Question) -> Result<R, Error>,
    ) -> Result<Option<R>, Error> {
        // Evaluation may take other tensors than training, so each keeps its own shapes.
        let resize = |all: &[Shapes]| {
            let full_size = all.iter().map(samples_of).max();
            let full = all
                .iter()
                .filter(|shapes| Some(samples_of(shapes)) == full_size);
            let resized = full.map(|shapes| self.work.task.resized(shapes, samples));
            resized.collect::<Option<Vec<_>>>().ok_or(Error::NoResizing)
        };
        let (training, evaluation) = (resize(question.training)?, resize(question.evaluation)?);
        match ask(
            self,
            &Question {
                training: &training,
                evaluation: &evaluation,
                timed: false,
                ..question
            },
        ) {
            Err(Error::Device(TensorTooLarge { .. } | TooManySamples { .. })) => Ok(None),
            answer => answer.map(Some),
        }
    }

    fn largest(&mut self, question: Question, guess: usize, most: usize) -> Result<usize, Error> {
        let (budget, fixed) = (
            question.budget.0,
            question.others + self.sizes(&question)?.total,
        );
        // Memory is nearly affine in the batch, so a line through the last two points lands close.
        let (mut fitting, mut last, mut samples) = (0, (0.0, fixed as f64), guess);
        let mut too_many = if fixed < budget { most + 1 } else { 1 };
        while fitting + 1 < too_many {
            samples = samples.clamp(fitting + 1, too_many - 1);
            let peak = self
                .at(question, samples, Self::lean_enough)?
                .map(|plan| plan.peak());
            match peak.is_some_and(|peak| peak <= budget) {
                true => fitting = samples,
                false => too_many = samples,
            }
            let on_the_line = peak.and_then(|peak| {
                let point = (samples as f64, peak as f64);
                let (count, bytes) = std::mem::replace(&mut last, point);
                let slope = (point.1 - bytes) / (point.0 - count);
                (slope > 0.0).then(|| (point.0 + (budget as f64 - point.1) / slope) as usize)
            });
            let inside = on_the_line
                .map(|next| next.min(most))
                .filter(|next| (fitting..=too_many).contains(next));
            samples = inside.unwrap_or(fitting.midpoint(too_many).min(2 * samples));
        }
        let least = if question.training.is_empty() {
            1
        } else {
            self.least_samples()
        };
        Ok(if fitting < least { 0 } else { fitting })
    }
}

//! Where a trainer's batches come from.

use std::cell::RefCell;

use burn::module::Module;
use burn::tensor::TensorData;
use burn_train::metric::{Metric, Numeric};

use crate::meter::{Adapted, Meter, Reading};
use crate::monitor::Monitor;
use crate::score::ScoreSum;
use crate::step::check_same;
use crate::tasks::{Batch, Shapes, Task};
use crate::{Error, Score, Step};

type Batches = Box<dyn Iterator<Item = Result<Batch, Error>>>;

/// A source of batches. Each task makes one from its loader.
pub struct Data {
    pub(crate) count: usize,
    /// Each one once, in the order of their first batch.
    pub(crate) shapes: Vec<Shapes>,
    pub(crate) epoch: Box<dyn Fn(usize, usize) -> Batches>,
    /// The numbers of the batches that count for nothing.
    pub(crate) stand_ins: Vec<usize>,
    meters: RefCell<Vec<Box<dyn Meter>>>,
}

impl Data {
    /// `shapes` lists those of each batch of an epoch. `epoch` gives the batches of the epoch of
    /// that number, from the batch of that number on. Both count from zero.
    pub fn new<I, E>(
        shapes: impl IntoIterator<Item = Shapes>,
        epoch: impl Fn(usize, usize) -> I + 'static,
    ) -> Self
    where
        I: Iterator<Item = Result<Batch, E>> + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let mut data = Self {
            count: 0,
            shapes: Vec::new(),
            stand_ins: Vec::new(),
            meters: RefCell::default(),
            epoch: Box::new(move |number, first| {
                Box::new(
                    epoch(number, first)
                        .map(|batch| batch.map_err(|error| Error::Data(error.into()))),
                )
            }),
        };
        for batch in shapes {
            data.count += 1;
            if !data.shapes.contains(&batch) {
                data.shapes.push(batch);
            }
        }
        data
    }

    /// Makes the batches of these numbers count for nothing in training. All ranks need as many
    /// batches, so one that has run out of samples takes a [stand-in](smolder_datasets::Share).
    #[must_use]
    pub fn with_stand_ins(self, stand_ins: Vec<usize>) -> Self {
        Self { stand_ins, ..self }
    }

    /// The steps of an epoch, at `accumulate` batches for each.
    pub fn steps(&self, accumulate: usize) -> usize {
        self.count.div_ceil(accumulate)
    }

    /// Adds one of burn-train's metrics to each [`Score`] of this data, and so to a run's log.
    /// `input` makes what the metric takes from a batch's [outputs](Task::evaluate), on the host.
    /// It covers the samples of all ranks, which hold their outputs until the evaluation ends.
    #[must_use]
    pub fn with_metric<M: Metric + Numeric + 'static>(
        mut self,
        metric: M,
        input: impl Fn(&[TensorData]) -> M::Input + 'static,
    ) -> Self {
        self.meters.get_mut().push(Box::new(Adapted(metric, input)));
        self
    }
}

/// What a model is judged on.
pub trait Validation<M, T> {
    /// Those of the batches that [`score`](Self::score) evaluates.
    fn shapes(&self) -> Vec<Shapes>;

    /// Evaluates the step's model. Each of several ranks takes its own samples, and the
    /// [`Trainer`](crate::Trainer) adds up their scores.
    fn score(&self, step: &mut Step<M, T>) -> Result<Score, Error>;

    /// [`score`](Self::score) as a trainer calls it: `monitor` may interrupt it between batches.
    #[doc(hidden)]
    fn score_monitored(&self, step: &mut Step<M, T>, _: &mut Monitor) -> Result<Score, Error> {
        self.score(step)
    }
}

impl<M: Module, T: Task<M>> Validation<M, T> for Data {
    fn shapes(&self) -> Vec<Shapes> {
        self.shapes.clone()
    }

    fn score(&self, step: &mut Step<M, T>) -> Result<Score, Error> {
        self.score_monitored(step, &mut Monitor::default())
    }

    fn score_monitored(
        &self,
        step: &mut Step<M, T>,
        monitor: &mut Monitor,
    ) -> Result<Score, Error> {
        let (mut sum, mut meters) = (ScoreSum::default(), self.meters.borrow_mut());
        let mut reading = Reading::start(&mut meters, self.count, step.ranks());
        let outcome = step.infer((self.epoch)(0, 0), |task, outputs| {
            reading.add(&outputs)?;
            let score = task.score(outputs);
            let loss = score.loss();
            sum.add(score);
            monitor.observe_batch(|| loss)
        });
        let outcome = monitor.finish(outcome);
        sum.all_reduce_metrics(monitor.ranks());
        let metrics = reading.finish(outcome.is_err());
        let (metrics, mut score) = (outcome.and(metrics)?, sum.finish());
        let is_replaced = |name: &String| metrics.iter().any(|(other, _)| other == name);
        score.metrics.retain(|(name, _)| !is_replaced(name));
        score.metrics.extend(metrics);
        Ok(score)
    }
}

impl<M: Module, T: Task<M>> Step<M, T> {
    /// [Plans](Self::plan) for all the batches of a run.
    pub fn plan_for(
        &mut self,
        training: &Data,
        validation: &impl Validation<M, T>,
    ) -> Result<(), Error> {
        let (evaluated, ranks) = (validation.shapes(), self.ranks());
        check_same(ranks, "the batches of an epoch", training.count.to_string())?;
        if training.count == 0 || !ranks.any(!evaluated.is_empty()) {
            return Err(Error::Data(
                "the training or the validation data has no batch".into(),
            ));
        }
        self.plan(&training.shapes, &evaluated)
    }
}

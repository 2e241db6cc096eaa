//! The loop over epochs.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn_train::Interrupter;
use serde::{Deserialize, Serialize};
use smolder_layers::memory;

use crate::event::Record;
use crate::monitor::Monitor;
use crate::step::pool_errors;
use crate::{Batch, Data, Error, Event, Loss, RunFolder, Schedule, Score, Step, Task, Validation};

/// Leaves a minute of the ten for writing the checkpoint.
const MAX_UNSAVED_TIME: Duration = Duration::from_secs(9 * 60);

/// Whether to save now, `unsaved_time` after the last save. The next chance comes after the step
/// that the device is running and one more.
fn is_save_due(unsaved_time: Duration, step_time: Duration) -> bool {
    unsaved_time + 2 * step_time > MAX_UNSAVED_TIME
}

/// How long a run is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Length {
    /// Passes over the training data.
    Epochs(NonZeroUsize),
    /// Optimiser steps.
    Steps(NonZeroUsize),
}

impl Length {
    /// The steps that this makes on `data`, at `accumulate` batches for each.
    pub fn steps(self, data: &Data, accumulate: usize) -> usize {
        match self {
            Self::Epochs(epochs) => epochs.get().saturating_mul(data.steps(accumulate)),
            Self::Steps(steps) => steps.get(),
        }
    }
}

type Callback<'a, M, T> = Box<dyn FnMut(&Event, &Step<M, T>) -> Result<(), Error> + 'a>;

/// Runs a [`Step`] through the epochs, and evaluates after each.
///
/// With several [ranks](crate::StepConfig::ranks), each has a trainer, and all see the same events.
#[must_use = "a trainer does nothing before `fit`"]
pub struct Trainer<'a, M, T> {
    step: &'a mut Step<M, T>,
    length: Length,
    rate: f64,
    schedule: Schedule,
    scheduler: Option<ModuleLrScheduler>,
    patience: Option<NonZeroUsize>,
    interrupter: Interrupter,
    callbacks: Vec<Callback<'a, M, T>>,
    run: Option<RunFolder>,
    /// Whether rank 0 has a folder.
    saves: bool,
    save_every: Option<NonZeroUsize>,
    record: Record,
    /// When the run was last saved, and after which step.
    saved: (Instant, usize),
}

/// A step whose loss has not been read.
struct Queued {
    number: usize,
    rate: f64,
    loss: Loss,
}

impl<'a, M: Module, T: Task<M>> Trainer<'a, M, T> {
    /// A trainer with the cosine schedule, up to the learning rate `rate`.
    pub fn new(step: &'a mut Step<M, T>, length: Length, rate: f64) -> Self {
        Self {
            saved: (Instant::now(), step.steps()),
            step,
            length,
            rate,
            schedule: Schedule::default(),
            scheduler: None,
            patience: None,
            interrupter: Interrupter::new(),
            callbacks: Vec::new(),
            run: None,
            saves: false,
            save_every: None,
            record: Record::default(),
        }
    }

    /// The shape of the learning rate.
    pub fn with_schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// One of Burn's schedulers, at its start, in place of the rate and the schedule. Its base rate
    /// serves all parameters.
    pub fn with_scheduler(self, scheduler: impl Into<ModuleLrScheduler>) -> Self {
        Self {
            scheduler: Some(scheduler.into()),
            ..self
        }
    }

    /// Ends the run once so many evaluations in a row are no better than the best.
    pub fn with_patience(self, patience: Option<NonZeroUsize>) -> Self {
        Self { patience, ..self }
    }

    /// Lets another thread, or a callback, end the run with a save and [`Error::Interrupted`]. An
    /// evaluation stops after its current batch, and a resumed run repeats it.
    pub fn with_interrupter(self, interrupter: Interrupter) -> Self {
        Self {
            interrupter,
            ..self
        }
    }

    /// Goes on from the folder's last save, if it has one, and logs to it. It is saved before each
    /// evaluation, every `save_every` steps, and at least every ten minutes. Of several ranks, rank
    /// 0 passes the folder, and the others `None`.
    pub fn with_run(
        mut self,
        run: impl Into<Option<RunFolder>>,
        save_every: Option<NonZeroUsize>,
    ) -> Result<Self, Error> {
        let (run, ranks) = (run.into(), self.step.ranks());
        let holders = ranks.gather(run.is_some());
        if !holders[0] || holders[1..].contains(&true) {
            return Err(Error::NotLeading);
        }
        self.run = run;
        self.restore_checkpoint()?;
        if let Some(run) = self.run.as_ref().filter(|run| run.has_state()) {
            run.rewrite_weights(self.step)?;
        }
        Ok(Self {
            saves: true,
            save_every,
            saved: (Instant::now(), self.step.steps()),
            ..self
        })
    }

    /// Adds a callback. The step that comes with an evaluation holds the weights that were evaluated.
    pub fn on_event(
        mut self,
        callback: impl FnMut(&Event, &Step<M, T>) -> Result<(), Error> + 'a,
    ) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// The step that it drives.
    pub fn step(&mut self) -> &mut Step<M, T> {
        self.step
    }

    /// The folder that it writes to.
    pub fn run(&self) -> Option<&RunFolder> {
        self.run.as_ref()
    }

    /// Trains, and returns the last evaluation. A run that meets bad data is saved before it ends.
    /// One that diverges keeps the last checkpoint whose weights gave a finite forward pass.
    pub fn fit(
        mut self,
        training: &Data,
        validation: &impl Validation<M, T>,
    ) -> Result<Score, Error> {
        self.step.plan_for(training, validation)?;
        if let Some(scheduler) = &mut self.scheduler {
            (0..self.step.steps()).for_each(|_| _ = scheduler.step());
        }
        let mut outcome = self.run_to_the_end(training, validation);
        if let Ok(_) | Err(Error::Data(_) | Error::Interrupted { .. }) = outcome {
            outcome = self.save_and_verify(training, validation).and(outcome);
        }
        if let Err(Error::NotFinite { .. } | Error::Diverged { .. }) = outcome {
            self.on_root(RunFolder::discard_pending_checkpoint)?;
        }
        outcome
    }

    fn run_to_the_end(
        &mut self,
        training: &Data,
        validation: &impl Validation<M, T>,
    ) -> Result<Score, Error> {
        let parts = self.step.accumulate();
        let (per_epoch, steps) = (training.steps(parts), self.length.steps(training, parts));
        loop {
            let done = self.step.steps();
            let is_due =
                done > self.record.evaluated && (done.is_multiple_of(per_epoch) || done >= steps);
            let score = is_due
                .then(|| self.evaluate(validation, done.div_ceil(per_epoch)))
                .transpose()?;
            if done >= steps
                || self
                    .patience
                    .is_some_and(|patience| self.record.stale >= patience.get())
            {
                return score.map_or_else(|| self.score(validation, self.interrupter.clone()), Ok);
            }
            if self.should_stop() {
                return Err(Error::Interrupted { step: done });
            }
            self.train_epoch(training, steps)?;
        }
    }

    /// From the step's place in its epoch to the end of that, or of the run, or to an interruption.
    fn train_epoch(&mut self, training: &Data, steps: usize) -> Result<(), Error> {
        let (parts, done) = (self.step.accumulate(), self.step.steps());
        let per_epoch = training.steps(parts);
        let (epoch, first) = (done / per_epoch, done % per_epoch * parts);
        let end = steps.min((epoch + 1) * per_epoch);
        let mut batches = (training.epoch)(epoch, first);
        // A loss is read one step late, so that the device always has work queued.
        let mut pending = None;
        for (number, first) in (done + 1..=end).zip((first..).step_by(parts)) {
            let start = Instant::now();
            let batch = match self.take_batches(&mut batches, training.count - first) {
                Ok(batch) => batch,
                Err(error) => return self.finish(pending, epoch).and(Err(error)),
            };
            let scheduled = self
                .scheduler
                .as_mut()
                .map(|scheduler| scheduler.step().base());
            let rate = scheduled.unwrap_or_else(|| self.rate * self.schedule.factor(number, steps));
            let counts = |part| !training.stand_ins.contains(&(first + part));
            let loss = self.step.train_counting(batch, counts, rate)?;
            self.finish(pending.replace(Queued { number, rate, loss }), epoch)?;
            if self.should_stop() {
                break;
            }
            let is_round = self
                .save_every
                .is_some_and(|every| number.is_multiple_of(every.get()));
            let is_late = is_save_due(self.saved.0.elapsed(), start.elapsed());
            let is_late = self.step.ranks().any(is_late);
            if number < end && (is_round || is_late) {
                self.finish(pending.take(), epoch)?;
                self.save()?;
            }
        }
        self.finish(pending, epoch)
    }

    /// The micro-batches of one step, from an epoch that has `remaining_count` left. Collective.
    fn take_batches(
        &self,
        batches: &mut impl Iterator<Item = Result<Batch, Error>>,
        remaining_count: usize,
    ) -> Result<Vec<Batch>, Error> {
        let short = || Error::Data("an epoch had fewer batches than announced".into());
        let taken = (0..remaining_count.min(self.step.accumulate()))
            .map(|_| batches.next().ok_or_else(short)?);
        pool_errors(self.step.ranks(), taken.collect())
    }

    fn should_stop(&self) -> bool {
        self.step.ranks().any(self.interrupter.should_stop())
    }

    fn finish(&mut self, queued: Option<Queued>, epoch: usize) -> Result<(), Error> {
        let Some(Queued { number, rate, loss }) = queued else {
            return Ok(());
        };
        let loss = loss.wait()?;
        // This step started from the weights of the staged checkpoint, if there is one.
        self.commit_if_plausible(loss.into())?;
        self.report(&Event::Step {
            step: number,
            epoch: epoch + 1,
            loss,
            lr: rate,
        })
    }

    /// Scores the model on all ranks, unless `interrupter` stops that after a batch.
    fn score(
        &mut self,
        validation: &impl Validation<M, T>,
        interrupter: Interrupter,
    ) -> Result<Score, Error> {
        let (ranks, step) = (self.step.ranks().clone(), self.step.steps());
        let mut monitor = Monitor::new(ranks, interrupter, self.run.as_mut(), step);
        let score =
            (self.step).score_together(|step| validation.score_monitored(step, &mut monitor));
        score.map_err(|error| match error {
            Error::NotANumber => Error::NotFinite { step },
            other => other,
        })
    }

    fn evaluate(
        &mut self,
        validation: &impl Validation<M, T>,
        epoch: usize,
    ) -> Result<Score, Error> {
        let step = self.step.steps();
        self.save()?;
        let score = self.score(validation, self.interrupter.clone())?;
        if score.samples == 0 {
            return Err(Error::Data("no validation sample could be read".into()));
        }
        let event = Event::Evaluation {
            step,
            epoch,
            val_loss: Some(score.loss())
                .filter(|loss| loss.is_finite())
                .ok_or(Error::NotFinite { step })?,
            val_accuracy: score.accuracy(),
            val_top5: score.top5(),
            val_dice: score.mean_dice(),
            peak_mib: memory::mib(self.step.highest_peak()),
            // JSON has no other numbers.
            metrics: (score.metrics.iter())
                .filter(|(_, value)| value.is_finite())
                .cloned()
                .collect(),
        };
        self.commit_if_plausible(score.loss())?;
        self.report(&event)?;
        self.record.observe(&event);
        self.on_root(RunFolder::save_evaluation)?;
        self.saved.0 = Instant::now();
        Ok(score)
    }

    fn report(&mut self, event: &Event) -> Result<(), Error> {
        self.run.as_mut().map_or(Ok(()), |run| run.log(event))?;
        self.callbacks
            .iter_mut()
            .try_for_each(|callback| callback(event, self.step))
    }

    /// Stages a checkpoint, unless the latest step has one.
    fn save(&mut self) -> Result<(), Error> {
        if !self.saves || self.step.steps() == self.saved.1 {
            return Ok(());
        }
        let state = self.step.saved()?;
        self.saved = (Instant::now(), self.step.steps());
        if let Some(run) = &mut self.run {
            run.stage_checkpoint(self.step, state)?;
        }
        // A rank that went on to end the job would cut the save short.
        self.step.ranks().meet();
        Ok(())
    }

    /// Lets rank 0 `update` the run directory, while the other ranks wait.
    fn on_root(&mut self, update: fn(&mut RunFolder) -> Result<(), Error>) -> Result<(), Error> {
        self.run.as_mut().map_or(Ok(()), update)?;
        self.step.ranks().meet();
        Ok(())
    }

    fn restore_checkpoint(&mut self) -> Result<(), Error> {
        self.record = match &mut self.run {
            Some(run) => run.restore_on_root(self.step)?,
            None => RunFolder::restore_from_root(self.step)?,
        };
        Ok(())
    }

    fn commit_if_plausible(&mut self, loss: f64) -> Result<(), Error> {
        let run = self.run.as_mut();
        run.map_or(Ok(()), |run| run.commit_if_plausible(loss))
    }

    /// Collective.
    fn has_pending_checkpoint(&self) -> bool {
        let own = self.run.as_ref().map(RunFolder::has_pending_checkpoint);
        self.step.ranks().any(own == Some(true))
    }

    /// The last save of a run. No step follows to verify it, so one validation batch does, or if
    /// that is inconclusive, a training step that is undone. If neither has readable data, the
    /// checkpoint stays staged for a resume to verify.
    fn save_and_verify(
        &mut self,
        training: &Data,
        validation: &impl Validation<M, T>,
    ) -> Result<(), Error> {
        self.save()?;
        if self.has_pending_checkpoint() {
            let after_first_batch = Interrupter::new();
            after_first_batch.stop(None);
            match self.score(validation, after_first_batch) {
                Ok(score) => self.commit_if_plausible(score.loss())?,
                Err(Error::Interrupted { .. } | Error::Data(_)) => {}
                Err(error) => return Err(error),
            }
        }
        match self.has_pending_checkpoint() {
            true => self.verify_by_training_step(training),
            false => Ok(()),
        }
    }

    fn verify_by_training_step(&mut self, training: &Data) -> Result<(), Error> {
        let step = self.step.steps();
        let Ok(batches) = self.take_batches(&mut (training.epoch)(0, 0), training.count) else {
            return Ok(());
        };
        let loss = self.step.train_parts(batches, 0.0)?.wait();
        self.restore_checkpoint()?;
        self.step.plan(&[], &[])?;
        let loss = loss.map_err(|error| match error {
            Error::NotFinite { .. } => Error::NotFinite { step },
            other => other,
        })?;
        self.commit_if_plausible(loss.into())?;
        match self.has_pending_checkpoint() {
            true => Err(Error::Diverged { step, loss }),
            false => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a GPU a save completes only after the step that was queued last.
    #[test]
    fn saves_are_under_ten_minutes_apart_with_long_steps() {
        for step_seconds in [1, 45, 170, 250, 530] {
            let step_time = Duration::from_secs(step_seconds);
            let finished_count = (0..).find(|&count| is_save_due(step_time * count, step_time));
            let interval = step_seconds * u64::from(finished_count.unwrap() + 1);
            assert_eq!(interval, 540 / step_seconds * step_seconds);
        }
    }
}

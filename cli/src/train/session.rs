//! The training loop, as the command runs it for every task.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use burn::module::Module;
use serde_json::json;
use smolder_datasets::{Problem, Share, Split, Tokenizer};
use smolder_layers::memory;
use smolder_training::{
    Data, Error, Event, Length, RunFolder, Schedule, Step, StepConfig, Task, Trainer, Validation,
};
use smolder_zoo::Entry;

use super::settings::Settings;
use super::{Augment, Flags, ScheduleFlag, Stopped, signals};
use crate::escape::Lines;
use crate::flags::{Setup, naming_the_flag};
use crate::output::{Skipped, note};
use crate::progress::{self, Outlook, Progress};
use crate::ranks;
use crate::weights::Description;

pub(super) struct Session<'a> {
    pub flags: &'a Flags,
    pub settings: Settings,
    /// Only on rank 0.
    pub resumed: Option<RunFolder>,
    /// Whether the resumed run has a save.
    pub has_state: bool,
    pub start: Instant,
}

/// What a task has made ready.
pub(super) struct Job<'a, V> {
    pub training: Data,
    pub validation: V,
    pub description: Description,
    pub augment: Augment,
    /// What the default learning rate is multiplied by.
    pub rate_factor: f64,
    pub tokenizer: Option<Tokenizer>,
    pub split: Arc<Split>,
    /// The bad files that have been passed over so far.
    pub skipped: &'a dyn Fn() -> Vec<Problem>,
}

impl Session<'_> {
    pub fn entry(&self) -> &'static Entry {
        self.flags.step.model
    }

    pub fn data(&self) -> &Path {
        &self.flags.data
    }

    pub fn config(&self, setup: &Setup) -> StepConfig {
        let mut config = setup.config.clone();
        config.optimizer.weight_decay = self
            .flags
            .weight_decay
            .unwrap_or(config.optimizer.weight_decay);
        config
    }

    /// The batch that all ranks load together, at `batch_size` for each, and this rank's share of it.
    pub fn batches(&self, batch_size: NonZeroUsize) -> Result<(NonZeroUsize, Share)> {
        let ranks = ranks::current();
        let whole = batch_size.saturating_mul(ranks.count().try_into()?);
        let share = Share::new(ranks.rank(), ranks.count());
        Ok((self.flags.whole_batch.unwrap_or(whole), share))
    }

    fn default_epochs(&self) -> NonZeroUsize {
        let epochs = match (self.entry().task, self.flags.start.is_given()) {
            (smolder_zoo::Task::Language, true) => 3,
            (_, true) => 10,
            (_, false) => 40,
        };
        NonZeroUsize::new(epochs).expect("none is zero")
    }

    pub fn fit<M: Module, T: Task<M>>(
        mut self,
        mut step: Step<M, T>,
        mut job: Job<impl Validation<M, T>>,
    ) -> Result<()> {
        let (flags, run, mut skipped) = (self.flags, &self.flags.out, Skipped::default());
        let length = flags.steps.map_or(
            Length::Epochs(flags.epochs.unwrap_or(self.default_epochs())),
            Length::Steps,
        );
        let rate = flags
            .lr
            .unwrap_or(job.rate_factor * step.config().optimizer.algorithm.default_rate());
        let schedule = match flags.schedule {
            ScheduleFlag::Cosine => Schedule::Cosine,
            ScheduleFlag::Step => Schedule::Step,
            ScheduleFlag::Constant => Schedule::Constant,
        };
        skipped.list((job.skipped)());
        job.description.skipped = skipped.files().len();
        let (ranks, parts) = (step.ranks().clone(), step.accumulate());
        let steps = length.steps(&job.training, parts);
        let samples_per_step = self.batches(job.description.batch_size)?.0.get() * parts;
        let Description {
            fingerprints,
            spot_checks,
            samples,
            ..
        } = &job.description;
        let data = [
            format!("{samples:?} samples"),
            format!("data checksums {fingerprints:x?} {spot_checks:x?}"),
        ];
        ranks::check_same([self.settings.common(), data.into()].concat())?;
        // A run that does not fit leaves no folder behind.
        step.plan_for(&job.training, &job.validation)
            .map_err(naming_the_flag)?;
        let record = self.record(&step, &job, length, rate, samples_per_step)?;
        let bar = progress::bar(steps, flags.tui)?;
        let interrupter = signals::interrupter(flags.tui, bar.clone())?;
        let folder = ranks::on_the_lead(|| self.folder(&job, &record))?;

        let budget = step.budget();
        let mut trainer = Trainer::new(&mut step, length, rate)
            .with_schedule(schedule)
            .with_patience(flags.patience)
            .with_interrupter(interrupter.clone())
            .with_run(folder, flags.save_every)?;
        let first_step = trainer.step().steps();
        if flags.resume.is_some() {
            ensure!(
                first_step <= steps,
                "--epochs or --steps: that makes {steps} steps, and the run has taken {first_step}"
            );
            trainer
                .run()
                .map_or(Ok(()), |folder| folder.set_settings(&record))?;
            note(format_args!("resuming after step {first_step} of {steps}"));
            if let Some(lost @ 1..) = trainer.run().map(RunFolder::unlogged_steps) {
                note(format_args!(
                    "metrics.jsonl lacks {lost} of those steps, which only the curves will miss"
                ));
            }
        }
        let mut progress = Progress::new(
            bar,
            Outlook {
                steps,
                first_step,
                steps_per_epoch: job.training.steps(parts),
                samples_per_step,
                budget_mib: budget.map(|budget| memory::mib(budget.0)),
                start: self.start,
                tui: flags.tui,
                interrupter,
            },
        );
        let trainer = trainer.on_event(|event, step| {
            if let Event::Evaluation { .. } = event {
                progress.suspend(|| skipped.list((job.skipped)()));
            }
            progress.show(event, || memory::mib(step.peak_bytes()));
            Ok(())
        });
        let outcome = trainer.fit(&job.training, &job.validation);
        drop(progress);
        let mut unreadable: Vec<_> = (job.skipped)().into_iter().map(|it| it.file).collect();
        unreadable.extend(skipped.files().into_iter().map(PathBuf::from));
        if let Err(Error::Data(error)) = &outcome {
            let error = error.downcast_ref::<smolder_datasets::Error>();
            unreadable.extend(error.and_then(|error| error.path()).map(PathBuf::from));
        }
        self.record_unreadable(&job.split, &unreadable)?;
        let score = match outcome {
            Err(Error::Interrupted { step }) => bail!(Stopped {
                step,
                run: run.clone()
            }),
            Err(error @ Error::Data(_)) => {
                let (steps, run) = (step.steps(), run.display());
                let remedy = format!(
                    "the run is saved after step {steps}. Repair the file or pass --skip-bad, then run `smolder train --resume {run}`"
                );
                bail!(Lines(vec![error.to_string(), remedy]))
            }
            outcome => outcome.map_err(naming_the_flag)?,
        };
        if step.steps() < steps {
            note(format_args!(
                "stopped early: --best takes the best weights, and --resume with more --patience goes on"
            ));
        }

        let result = json!({
            "run": run.to_string_lossy(),
            "steps": step.steps(),
            "batch_size": job.description.batch_size,
            "ranks": ranks.count(),
            "val_loss": score.loss(),
            "val_accuracy": score.accuracy(),
            "val_dice": score.mean_dice(),
            "peak_mib": memory::mib(step.highest_peak()),
            "skipped": skipped.files(),
        });

        self.flags.output.print_lines(
            &result,
            [format!("validation {score}, saved in {}", run.display())],
        )
    }
}

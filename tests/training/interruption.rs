//! What a trainer leaves on disk when it is interrupted, is killed, or diverges.

use std::cell::Cell;
use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::rc::Rc;

use burn::tensor::{DType, Device, Tensor, TensorData};
use smolder_layers::{Linear, LinearConfig};
use smolder_training::{
    Data, Error, Event, Inputs, Interrupter, Length, Outputs, RunFolder, Schedule, Score, Step,
    StepConfig, Task, Trainer,
};

use crate::support::formula::{fill, noise};
use crate::support::{alone, on_each_device};

const STEPS_PER_EPOCH: usize = 4;
const VALIDATION_BATCH_COUNT: usize = 20;

/// Trains on the squared error and is scored by the absolute error, so that huge weights overflow
/// in training only. It holds the factor of the training loss.
struct Regression(f32);

impl Task<Linear> for Regression {
    fn loss(&self, model: &Linear, mut inputs: Inputs) -> Tensor<1> {
        let error = model.forward(inputs.take::<2, _>());
        (error.clone() * error).mean() * self.0
    }

    fn evaluate(&self, model: &Linear, mut inputs: Inputs) -> Outputs {
        Outputs::default().with(model.forward(inputs.take::<2, _>()).abs().mean())
    }

    /// The target differs from that of training, so each epoch scores worse than the last.
    fn score(&self, outputs: Vec<TensorData>) -> Score {
        Score {
            samples: 1,
            loss_sum: (10.0 - outputs[0].iter::<f64>().sum::<f64>()).abs(),
            ..Score::default()
        }
    }
}

/// `on_batch` is called as each batch is taken, with the number of those before it in all epochs.
fn create_data(batch_count: usize, on_batch: impl Fn(usize) + 'static) -> Data {
    let (on_batch, taken_count) = (Rc::new(on_batch), Rc::new(Cell::new(0)));
    let shapes = vec![vec![([3, 4].into(), DType::F32)]; batch_count];
    Data::new(shapes, move |_, first| {
        let (on_batch, taken_count) = (on_batch.clone(), taken_count.clone());
        (first..batch_count).map(move |index| {
            on_batch(taken_count.replace(taken_count.get() + 1));
            Ok::<_, Error>(vec![noise(&format!("x {index}"), &[3, 4])])
        })
    })
}

struct Run {
    step_count: usize,
    rate: f64,
    loss_factor: f32,
    save_every: Option<NonZeroUsize>,
    interrupter: Interrupter,
    training: Data,
    validation: Data,
}

impl Run {
    fn new(step_count: usize) -> Self {
        Self {
            step_count,
            rate: 1e-3,
            loss_factor: 1.0,
            save_every: None,
            interrupter: Interrupter::new(),
            training: create_data(STEPS_PER_EPOCH, drop),
            validation: create_data(VALIDATION_BATCH_COUNT, drop),
        }
    }

    /// Starts or resumes the run in `directory`, with a patience of 2.
    fn fit(self, directory: &Path) -> Result<Score, Error> {
        let (cpu, task) = (Device::flex(), Regression(self.loss_factor));
        let model = fill(LinearConfig::new(4, 4).init(&cpu));
        let mut step = Step::new(model, task, StepConfig::default(), &cpu)?;
        let run = RunFolder::resume(directory)
            .or_else(|_| RunFolder::create(directory, &serde_json::json!({})))?;
        let length = Length::Steps(self.step_count.try_into().unwrap());
        Trainer::new(&mut step, length, self.rate)
            .with_schedule(Schedule::Constant)
            .with_patience(NonZeroUsize::new(2))
            .with_interrupter(self.interrupter)
            .with_run(run, self.save_every)?
            .fit(&self.training, &self.validation)
    }
}

fn read_weights(directory: &Path) -> [Vec<u8>; 2] {
    [RunFolder::LATEST, RunFolder::BEST].map(|name| fs::read(directory.join(name)).unwrap())
}

/// The step and the loss of each logged evaluation.
fn read_evaluations(directory: &Path) -> Vec<(usize, f64)> {
    let log = fs::read_to_string(directory.join("metrics.jsonl")).unwrap();
    let events = log.lines().map(|line| serde_json::from_str(line).unwrap());
    let evaluations = events.filter_map(|event| match event {
        Event::Evaluation { step, val_loss, .. } => Some((step, val_loss)),
        Event::Step { .. } => None,
    });
    evaluations.collect()
}

/// What a SIGKILL at this moment would leave.
fn copy_directory(source: &Path, target: &Path) {
    fs::create_dir(target).unwrap();
    for entry in fs::read_dir(source).unwrap().flatten() {
        let (path, copy) = (entry.path(), target.join(entry.file_name()));
        if path.is_dir() {
            copy_directory(&path, &copy);
        } else if entry.file_name() != ".smolder.lock" {
            fs::copy(path, copy).unwrap();
        }
    }
}

#[test]
fn interrupted_or_killed_evaluation_resumes_with_the_same_best_weights_and_patience() {
    alone(|| {
        let root = tempfile::tempdir().unwrap();
        let unbroken = root.path().join("unbroken");
        Run::new(40).fit(&unbroken).unwrap();
        let expected = read_evaluations(&unbroken);
        let steps: Vec<_> = expected.iter().map(|(step, _)| *step).collect();
        assert_eq!(steps, [4, 8, 12]);

        for (epoch, batch_index) in [(1, 0), (1, 5), (2, 0), (3, 5)] {
            let [stopped, killed] = ["stopped", "killed"]
                .map(|name| root.path().join(format!("{name} {epoch} {batch_index}")));
            let (mut run, paths) = (Run::new(40), (stopped.clone(), killed.clone()));
            let stop_index = (epoch - 1) * VALIDATION_BATCH_COUNT + batch_index;
            let interrupter = run.interrupter.clone();
            run.validation = create_data(VALIDATION_BATCH_COUNT, move |index| {
                assert!(index <= stop_index + 1, "the evaluation did not stop");
                if index == stop_index {
                    copy_directory(&paths.0, &paths.1);
                    interrupter.stop(None);
                }
            });
            let finished_count = epoch * STEPS_PER_EPOCH;
            let outcome = run.fit(&stopped);
            assert!(matches!(outcome, Err(Error::Interrupted { step }) if step == finished_count));
            for directory in [stopped, killed] {
                assert_eq!(read_evaluations(&directory), expected[..epoch - 1]);
                let mut resumed = Run::new(40);
                resumed.training = create_data(STEPS_PER_EPOCH, move |index| {
                    assert!(finished_count + index < 12, "a finished step was repeated");
                });
                resumed.fit(&directory).unwrap();
                assert_eq!(read_evaluations(&directory), expected);
                assert!(read_weights(&directory) == read_weights(&unbroken));
            }
        }
    });
}

#[test]
fn an_epoch_writes_its_state_once_and_a_resume_does_not_evaluate_it_again() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let state = directory.path().join("state.safetensors");
        let read_modified_time = move || fs::metadata(&state).and_then(|file| file.modified()).ok();
        let during_evaluation = Rc::new(Cell::new(None));
        let (mut run, observed, read) = (
            Run::new(4),
            during_evaluation.clone(),
            read_modified_time.clone(),
        );
        run.validation = create_data(VALIDATION_BATCH_COUNT, move |_| observed.set(read()));
        run.fit(directory.path()).unwrap();
        assert!(during_evaluation.get().is_some());
        assert_eq!(read_modified_time(), during_evaluation.get());

        let mut resumed = Run::new(8);
        resumed.validation = create_data(VALIDATION_BATCH_COUNT, |index| {
            assert!(index < VALIDATION_BATCH_COUNT, "two evaluations ran");
        });
        resumed.fit(directory.path()).unwrap();
        assert_eq!(read_evaluations(directory.path()).len(), 2);
    });
}

#[test]
fn finite_but_diverged_weights_never_replace_the_last_usable_checkpoint() {
    // The usable steps, the run's length, `save_every`, and whether the first step is interrupted.
    let cases = [
        (4, 40, 1, false),
        (3, 40, 0, false),
        (4, 5, 0, false),
        (4, 40, 0, true),
    ];
    alone(|| {
        // The training loss overflows after a step at the first rate, and is about 1e16 at the second.
        for rate in [1e20, 1e8] {
            for (usable_count, step_count, save_every, is_interrupted) in cases {
                let directory = tempfile::tempdir().unwrap();
                let directory = directory.path();
                Run::new(usable_count).fit(directory).unwrap();
                let read_state = || fs::read(directory.join("state.safetensors")).unwrap();
                let expected = (read_state(), read_weights(directory));

                let mut run = Run::new(step_count);
                (run.rate, run.save_every) = (rate, NonZeroUsize::new(save_every));
                if is_interrupted {
                    let interrupter = run.interrupter.clone();
                    run.training = create_data(STEPS_PER_EPOCH, move |_| interrupter.stop(None));
                }
                let outcome = run.fit(directory);
                let case = format!("{rate} {usable_count} {step_count} {save_every}: {outcome:?}");
                let has_diverged = matches!(
                    outcome,
                    Err(Error::NotFinite { .. } | Error::Diverged { .. })
                );
                assert!(has_diverged, "{case}");
                assert!(
                    (read_state(), read_weights(directory)) == expected,
                    "{case}"
                );
                assert!(Run::new(6).fit(directory).unwrap().loss() < 10.0, "{case}");
            }
        }
    });
}

#[test]
fn a_task_whose_losses_are_large_from_the_start_is_saved() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let (mut run, latest) = (Run::new(4), directory.path().join(RunFolder::LATEST));
        (run.loss_factor, run.save_every) = (1e12, NonZeroUsize::new(1));
        run.training = create_data(STEPS_PER_EPOCH, move |index| {
            assert_eq!(latest.exists(), index >= 2);
        });
        run.fit(directory.path()).unwrap();
    });
}

/// As with stale BatchNorm statistics, the validation loss is huge while training is healthy.
#[test]
fn a_huge_validation_loss_is_checked_by_a_training_step_that_leaves_no_trace() {
    on_each_device(|target| {
        let directory = tempfile::tempdir().unwrap();
        let [expected, actual] = [None, Some(directory.path())].map(|directory| {
            let model = fill(LinearConfig::new(4, 4).init(&Device::flex()));
            let config = StepConfig::default();
            let mut step = Step::new(model, Regression(1.0), config, &target.device).unwrap();
            let validation = Data::new([vec![([3, 4].into(), DType::F32)]], |_, _| {
                [Ok::<_, Error>(vec![TensorData::full([3, 4], 1e12f32)])].into_iter()
            });
            let mut trainer = Trainer::new(&mut step, Length::Steps(6.try_into().unwrap()), 1e-3);
            if let Some(directory) = directory {
                let run = RunFolder::create(directory, &serde_json::json!({})).unwrap();
                trainer = trainer.with_run(run, None).unwrap();
            }
            let score = trainer.fit(&create_data(STEPS_PER_EPOCH, drop), &validation);
            assert!(score.unwrap().loss() > 1e9);
            step.train(vec![noise("next", &[3, 4])], 1e-3).unwrap();
            (step.steps(), super::state(&step.model().unwrap()))
        });
        assert_eq!(actual, expected, "{}", target.name);
        assert_eq!(read_evaluations(directory.path()).len(), 2);
        let [latest, best] = read_weights(directory.path());
        assert!(latest == best);
    });
}

#[test]
fn deleting_the_metrics_or_the_lock_file_admits_no_second_writer() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let _writer = RunFolder::create(directory, &serde_json::json!({})).unwrap();
    let names = ["metrics.jsonl", ".smolder.lock"];
    for name in &names[..if cfg!(unix) { 2 } else { 1 }] {
        fs::remove_file(directory.join(name)).unwrap();
        assert!(matches!(RunFolder::resume(directory), Err(Error::InUse(_))));
    }
}

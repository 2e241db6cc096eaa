//! A run goes on from its save as if it had never stopped, and no spoilt state is saved.

use std::num::NonZeroUsize;
use std::path::Path;

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::tensor::{Device, Tensor, TensorData};
use burn_train::Interrupter;
use smolder_layers::{Linear, LinearConfig};
use smolder_training::{
    Data, Error, Event, Inputs, Length, Outputs, RunFolder, Score, Step, StepConfig, Task, Trainer,
};

use super::{Net, batch, moved, sgd, state, task};
use crate::support::formula::{fill, noise};
use crate::support::{Target, assert_close, on_each_device, on_each_path};

const SIZE: usize = 6;

fn data(batches: usize) -> Data {
    let shapes = vec![task(Net::forward, SIZE).shapes(4); batches];
    Data::new(shapes, move |epoch, first| {
        (first..batches).map(move |number| Ok::<_, Error>(batch(10 * epoch + number, 4, SIZE)))
    })
}

/// The losses, and the weights if the run got to its end.
fn run(
    device: &Device,
    config: &StepConfig,
    folder: &Path,
    stop: usize,
) -> (Vec<f32>, Option<Vec<f32>>) {
    let mut step = Step::new(
        Net::new(&Device::flex()),
        task(Net::forward, SIZE),
        config.clone(),
        device,
    )
    .unwrap();
    let folder =
        RunFolder::resume(folder).or_else(|_| RunFolder::create(folder, &serde_json::json!({})));
    let (interrupter, mut losses, mut graphs) = (Interrupter::new(), Vec::new(), 0);
    let outcome = Trainer::new(
        &mut step,
        Length::Epochs(NonZeroUsize::new(2).unwrap()),
        0.0,
    )
    .with_scheduler(ExponentialLrSchedulerConfig::new(2e-3, 0.9).init().unwrap())
    .with_interrupter(interrupter.clone())
    .with_run(folder.unwrap(), None)
    .unwrap()
    .on_event(|event, driven| {
        if let Event::Step { step, loss, .. } = *event {
            losses.push(loss);
            graphs += usize::from(driven.has_graph());
            (step == stop).then(|| interrupter.stop(None));
        }
        Ok(())
    })
    .fit(&data(8), &data(1));
    let is_cuda = format!("{device:?}").contains("Cuda");
    assert_eq!(graphs > 0, is_cuda, "{device:?}");
    match outcome {
        Err(Error::Interrupted { .. }) => (losses, None),
        outcome => (
            losses,
            outcome
                .map(|_| Some(state(&step.model().unwrap())))
                .unwrap(),
        ),
    }
}

fn broken_and_whole(
    target: &Target,
    config: &StepConfig,
    second: (&Device, &StepConfig),
    tolerance: f64,
) {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (want, want_weights) = run(&target.device, config, folders[0].path(), 0);
    let (mut losses, none) = run(&target.device, config, folders[1].path(), 2);
    let (rest, weights) = run(second.0, second.1, folders[1].path(), 0);
    assert!(none.is_none() && losses.len() == 3, "{losses:?}");
    losses.extend(rest);
    let start = state(&Net::new(&Device::flex()));
    assert_close(&losses, &want, tolerance, &target.name);
    assert_close(
        &moved(&weights.unwrap(), &start),
        &moved(&want_weights.unwrap(), &start),
        tolerance,
        &target.name,
    );
}

#[test]
fn a_run_resumes_in_the_middle_of_an_epoch_with_all_its_state() {
    on_each_path(|target| {
        if !target.cudnn {
            return;
        }
        let plain = StepConfig {
            precision: target.precision,
            optimizer: sgd(),
            ..StepConfig::default()
        };
        let rich = StepConfig {
            compact_state: true,
            average: Some(0.9),
            accumulate: NonZeroUsize::new(2).unwrap(),
            ..plain.clone()
        };
        for config in [&plain, &rich] {
            broken_and_whole(
                target,
                config,
                (&target.device, config),
                if target.is_cpu() { 0.0 } else { 1e-3 },
            );
        }
        let in_f32 = StepConfig {
            precision: Default::default(),
            ..plain.clone()
        };
        broken_and_whole(target, &plain, (&Device::flex(), &in_f32), 0.1);
    });
}

/// A loss of zero, whose gradient grows with the cube of the input.
struct Cubic;

impl Task<Linear> for Cubic {
    fn loss(&self, model: &Linear, mut inputs: Inputs) -> Tensor<1> {
        let x = inputs.take::<2, _>();
        let y = model.forward(x.clone());
        ((y.clone() - y.detach()) * x.clone() * x).mean()
    }

    fn evaluate(&self, _: &Linear, _: Inputs) -> Outputs {
        Outputs::default()
    }

    fn score(&self, _: Vec<TensorData>) -> Score {
        Score::default()
    }
}

fn cubic(target: &Target, config: StepConfig) -> Step<Linear, Cubic> {
    let model = fill(
        LinearConfig::new(4, 4)
            .with_bias(false)
            .init(&Device::flex()),
    );
    Step::new(model, Cubic, config, &target.device).unwrap()
}

#[test]
fn a_loss_or_a_gradient_that_is_not_finite_blocks_later_updates_and_saves() {
    on_each_device(|target| {
        for (poison, compact_state) in [(1e20, false), (1e20, true), (f32::NAN, false)] {
            let mut step = cubic(
                target,
                StepConfig {
                    compact_state,
                    ..StepConfig::default()
                },
            );
            let folder = tempfile::tempdir().unwrap();
            let mut run = RunFolder::create(folder.path(), &serde_json::json!({})).unwrap();
            let sound = || vec![noise("x", &[3, 4])];
            step.train(sound(), 1e-2).unwrap().wait().unwrap();
            run.save(&mut step, true).unwrap();
            let saved = || std::fs::read(folder.path().join(RunFolder::LATEST)).unwrap();
            let (before, weights) = (saved(), state(&step.model().unwrap()));

            let spoilt = step
                .train(vec![TensorData::full([3, 4], poison)], 1e-2)
                .unwrap();
            let later = step.train(sound(), 1e-2).unwrap();
            assert!(
                matches!(spoilt.wait(), Err(Error::NotFinite { step: 2 })),
                "{poison} on {}",
                target.name
            );
            assert!(
                later.wait().is_err() && run.save(&mut step, true).is_err() && saved() == before
            );
            assert!(!poison.is_nan() || state(&step.model().unwrap()) == weights);
        }
    });
}

#[test]
fn the_average_follows_its_formula_and_is_counted_in_the_plan() {
    on_each_device(|target| {
        let [mut plain, mut averaged] = [None, Some(0.3)].map(|average| {
            cubic(
                target,
                StepConfig {
                    average,
                    ..StepConfig::default()
                },
            )
        });
        let mut want = state(&plain.model().unwrap());
        for number in 0..6 {
            for step in [&mut plain, &mut averaged] {
                step.train(vec![noise(&format!("x {number}"), &[3, 4])], 0.1)
                    .unwrap()
                    .wait()
                    .unwrap();
            }
            let decay = 0.3f32.min((1 + number) as f32 / (10 + number) as f32);
            let pairs = want.iter_mut().zip(state(&plain.model().unwrap()));
            pairs
                .for_each(|(average, weight)| *average = decay * *average + (1.0 - decay) * weight);
        }
        assert_close(
            &state(&averaged.model().unwrap()),
            &want,
            1e-5,
            &target.name,
        );
        let [plain, averaged] = [plain, averaged].map(|step| step.planned().unwrap().optimizer);
        assert_eq!(averaged, plain + 4 * 16);
    });
}

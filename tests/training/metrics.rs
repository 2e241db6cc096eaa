//! Scores, and burn-train's metrics, on validation data.

use std::ops::Range;

use burn::tensor::{Device, Tensor, TensorData};
use burn_train::metric::{AccuracyInput, AccuracyMetric};
use smolder_layers::{Conv2d, ConvConfig, dice_cross_entropy, ranks::Ranks};
use smolder_training::{
    Data, Error, Event, ImageClassification, Inputs, Length, Outputs, RunFolder, Score,
    Segmentation, Step, StepConfig, Task, Trainer, Validation,
};

use super::{Net, batch, task};
use crate::support::formula::{fill, integers, noise};
use crate::support::{alone, assert_close, on_each_device, scalar, threads::on_ranks};

const SIZES: [usize; 3] = [16, 16, 5];

/// The batches of these `numbers`, with Burn's accuracy. The fourth cannot be read.
fn data(numbers: Range<usize>) -> Data {
    let shapes = numbers
        .clone()
        .map(|number| task(Net::forward, 4).shapes(SIZES[number % 3]));
    let read = |number| match SIZES.get(number) {
        Some(&samples) => Ok(batch(number, samples, 4)),
        None => Err("a bad file"),
    };
    let data = Data::new(shapes, move |_, first| {
        numbers.clone().skip(first).map(read)
    });
    data.with_metric(AccuracyMetric::new(), |outputs| {
        AccuracyInput::new(
            Tensor::from_data(outputs[0].clone(), &Device::flex()),
            Tensor::from_data(outputs[1].clone(), &Device::flex()),
        )
    })
}

#[test]
fn burns_accuracy_is_the_scores_at_each_evaluation() {
    on_each_device(|target| {
        let (task, cpu, data) = (task(Net::forward, 4), Device::flex(), data(0..3));
        let config = StepConfig {
            precision: target.precision,
            ..StepConfig::default()
        };
        let mut step = Step::new(Net::new(&cpu), task, config, &target.device).unwrap();
        let [before, after] = [0, 30].map(|steps| {
            for _ in 0..steps {
                step.train(batch(0, 16, 4), 0.01).unwrap();
            }
            let score = data.score(&mut step).unwrap();
            let [(name, percent)] = &score.metrics[..] else {
                panic!("{:?}", score.metrics);
            };
            assert_eq!(name, "Accuracy");
            assert!((percent - 100.0 * score.accuracy().unwrap()).abs() < 1e-9);
            *percent
        });
        // Or else what was left of the first evaluation would not show in the second.
        assert_ne!(before, after);
    });
}

#[test]
fn a_metric_is_logged_and_is_still_there_after_a_resume() {
    alone(|| {
        let (folder, cpu) = (tempfile::tempdir().unwrap(), Device::flex());
        drop(RunFolder::create(folder.path(), &serde_json::json!({})).unwrap());
        let want = [1, 2].map(|epochs| {
            let (model, task) = (Net::new(&cpu), task(Net::forward, 4));
            let mut step = Step::new(model, task, StepConfig::default(), &cpu).unwrap();
            let trainer = Trainer::new(&mut step, Length::Epochs(epochs.try_into().unwrap()), 0.01);
            let trainer = trainer.with_run(RunFolder::resume(folder.path()).unwrap(), None);
            let score = trainer.unwrap().fit(&data(0..3), &data(0..3));
            score.unwrap().metrics[0].1
        });
        let log = std::fs::read_to_string(folder.path().join("metrics.jsonl")).unwrap();
        let logged = log
            .lines()
            .filter_map(|line| match serde_json::from_str(line).unwrap() {
                Event::Evaluation { metrics, .. } => Some(metrics["Accuracy"] as f32),
                Event::Step { .. } => None,
            });
        assert_eq!(
            logged.collect::<Vec<_>>(),
            want.map(|percent| percent as f32)
        );
        let files = std::fs::read_dir(&folder).unwrap().flatten();
        let mut boards =
            files.filter(|file| file.file_name().to_string_lossy().contains("tfevents"));
        let board = std::fs::read(boards.next().unwrap().path()).unwrap();
        let tags = board.windows(16).filter(|tag| tag == b"metrics/Accuracy");
        assert_eq!(tags.count(), 2);
    });
}

#[test]
fn a_metric_covers_the_samples_of_all_ranks_and_a_bad_file_on_one_hangs_none() {
    alone(|| {
        let score = |ranks: Ranks, numbers| {
            let (cpu, config) = (
                Device::flex(),
                StepConfig {
                    ranks,
                    ..StepConfig::default()
                },
            );
            let step = Step::for_inference(Net::new(&cpu), task(Net::forward, 4), config, &cpu);
            data(numbers).score(&mut step.unwrap())
        };
        let whole = score(Ranks::default(), 0..3).unwrap().metrics[0].1;
        let shared = |shares: [Range<usize>; 3]| {
            on_ranks(3, |ranks| {
                score(ranks.clone(), shares[ranks.rank()].clone())
            })
        };
        let scores: Vec<_> = shared([0..2, 2..3, 0..0])
            .into_iter()
            .map(Result::unwrap)
            .collect();
        assert!((100.0 * scores[0].accuracy().unwrap() - whole).abs() > 1e-3);
        assert!(
            scores
                .iter()
                .all(|score| (score.metrics[0].1 - whole).abs() < 1e-9)
        );
        let failed = shared([0..2, 2..4, 0..0]);
        assert!(matches!(failed[..], [Ok(_), Err(Error::Data(_)), Ok(_)]));
    });
}

#[test]
fn patches_are_scored_by_their_loss_and_each_batch_by_its_samples() {
    on_each_device(|target| {
        let cpu = Device::flex();
        let model: Conv2d = fill(ConvConfig::new(2, 3, 1).init(&cpu));
        let batches = [5, 5, 5, 2].map(|samples| {
            let classes = TensorData::new(integers("classes", 3, samples * 36), [samples, 6, 6]);
            vec![
                noise("scans", &[samples, 2, 6, 6]),
                classes.convert::<i32>(),
            ]
        });
        let sums = batches.iter().map(|batch| {
            let logits = model.forward(Tensor::from_data(batch[0].clone(), &cpu));
            let loss =
                dice_cross_entropy(logits, Tensor::<3, _>::from_data(batch[1].clone(), &cpu));
            scalar(loss) * batch[0].shape()[0] as f32
        });
        let want = sums.sum::<f32>() / 17.0;
        let task = Segmentation::<_, 4, 3> {
            forward: Conv2d::forward,
        };
        let mut step = Step::new(model, task, StepConfig::default(), &target.device).unwrap();
        let score = step.evaluate(batches.map(Ok::<_, Error>)).unwrap();
        assert_eq!(score.samples, 17);
        assert_close(&[score.loss() as f32], &[want], 1e-5, &target.name);
    });
}

/// Reports the batch size as a metric, and a second metric for full batches only.
struct WithMetrics(ImageClassification<Net>);

impl Task<Net> for WithMetrics {
    fn loss(&self, model: &Net, inputs: Inputs) -> Tensor<1> {
        self.0.loss(model, inputs)
    }

    fn evaluate(&self, model: &Net, inputs: Inputs) -> Outputs {
        self.0.evaluate(model, inputs)
    }

    fn score(&self, outputs: Vec<TensorData>) -> Score {
        let mut score = self.0.score(outputs);
        score.metrics.push(("size".into(), score.samples as f64));
        score
            .metrics
            .extend((score.samples == 16).then(|| ("full".into(), 0.5)));
        score
    }
}

#[test]
fn a_tasks_metrics_are_averaged_over_samples_and_logged() {
    alone(|| {
        let (directory, cpu) = (tempfile::tempdir().unwrap(), Device::flex());
        let task = WithMetrics(task(Net::forward, 4));
        let mut step = Step::new(Net::new(&cpu), task, StepConfig::default(), &cpu).unwrap();
        let mean_size = (16.0 * 16.0 + 16.0 * 16.0 + 5.0 * 5.0) / 37.0;
        let expected = [("size".to_owned(), mean_size), ("full".to_owned(), 0.5)];
        let batches = (0..3).map(|index| Ok::<_, Error>(batch(index, SIZES[index], 4)));
        assert_eq!(step.evaluate(batches).unwrap().metrics, expected);

        let run = RunFolder::create(directory.path(), &serde_json::json!({})).unwrap();
        let trainer = Trainer::new(&mut step, Length::Steps(1.try_into().unwrap()), 0.01);
        let trainer = trainer.with_run(run, None).unwrap();
        let score = trainer.fit(&data(0..3), &data(0..3)).unwrap();
        assert_eq!(score.metrics[..2], expected);
        assert_eq!(score.metrics[2].0, "Accuracy");
        let log = std::fs::read_to_string(directory.path().join("metrics.jsonl")).unwrap();
        assert!(
            log.contains(&format!("\"full\":0.5,\"size\":{mean_size}")),
            "{log}"
        );
    });
}

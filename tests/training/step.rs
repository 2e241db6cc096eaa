use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::Module;
use burn::nn;
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor, activation::relu};
use smolder_layers::{Conv2d, ConvConfig, cross_entropy, global_avg_pool};
use smolder_training::{
    Error, ImageClassification, Precision, Recompute, Step, StepConfig, checkpoint,
};

use super::{Net, batch, moved, sgd, state, task};
use crate::support::formula::fill;
use crate::support::{Target, alone, assert_close, on_each_device, on_each_path, scalar};

const SIZE: usize = 12;

/// Full batches long enough for a graph, with a short one between them.
fn batches(steps: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..steps).map(|number| (number, if number == 4 { 3 } else { 6 }))
}

fn rate(number: usize) -> f64 {
    0.002 * (1 + number % 3) as f64
}

/// Losses and final state from a `Step`.
fn stepped<M: Module>(
    target: &Target,
    model: M,
    task: ImageClassification<M>,
    config: StepConfig,
    steps: usize,
) -> [Vec<f32>; 2] {
    let graph = target.is_cuda() && config.replay;
    let mut step = Step::new(model, task, config, &target.device).unwrap();
    let losses = batches(steps).map(|(number, samples)| {
        step.train(batch(number, samples, SIZE), rate(number))
            .unwrap()
    });
    let losses: Vec<_> = losses.collect();
    assert_eq!(step.has_graph(), graph, "{}", target.name);
    [
        losses
            .into_iter()
            .map(|loss| loss.wait().unwrap())
            .collect(),
        state(&step.model().unwrap()),
    ]
}

/// The same from an ordinary Burn loop on the CPU.
fn looped<M: Module>(model: M, task: ImageClassification<M>, steps: usize) -> [Vec<f32>; 2] {
    let (mut model, device, mut optimizer) =
        (model.train(), Device::flex().autodiff(), sgd().init());
    let mut losses = Vec::new();
    for (number, samples) in batches(steps) {
        let [pixels, labels] = batch(number, samples, SIZE).try_into().unwrap();
        let (pixels, dtype) = (Tensor::from_data(pixels, &device), burn::tensor::DType::F32);
        let images = task
            .normalization
            .apply(pixels, [samples, SIZE, SIZE], dtype);
        let loss = cross_entropy(
            (task.forward)(&model, images),
            Tensor::<1, _>::from_data(labels, &device),
            0.0,
        );
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(rate(number), model, gradients);
        losses.push(scalar(loss));
    }
    [losses, state(&model)]
}

/// Compares the losses, and how far the weights and statistics have moved.
fn assert_follows(
    got: [Vec<f32>; 2],
    want: &[Vec<f32>; 2],
    start: &[f32],
    tolerance: f64,
    what: &str,
) {
    assert_close(&got[0], &want[0], tolerance, &format!("losses on {what}"));
    assert_close(
        &moved(&got[1], start),
        &moved(&want[1], start),
        tolerance,
        &format!("state on {what}"),
    );
}

#[test]
fn every_plan_trains_like_an_ordinary_loop() {
    on_each_path(|target| {
        let net = || Net::new(&Device::flex());
        let want = looped(net(), task(Net::forward, SIZE), 9);
        for (recompute, replay) in [("all", true), ("none", true), ("1-2", true), ("all", false)] {
            let config = StepConfig {
                precision: target.precision,
                optimizer: sgd(),
                recompute: recompute.parse().unwrap(),
                replay,
                ..StepConfig::default()
            };
            let got = stepped(target, net(), task(Net::forward, SIZE), config, 9);
            if target.is_cpu() {
                assert_eq!(got, want, "on the CPU a plan changes no bit");
            }
            let tolerance = if target.is_full_precision() {
                1e-3
            } else {
                3e-2
            };
            assert_follows(
                got,
                &want,
                &state(&net()),
                tolerance,
                &format!("{}, {recompute}", target.name),
            );
        }
    });
}

/// A user's model: stock layers, one of them used twice, around one of Smolder's.
#[derive(Module, Debug)]
struct Stock {
    widen: nn::Linear,
    norm: nn::BatchNorm,
    dropout: nn::Dropout,
    tied: (nn::Linear, nn::Linear),
}

impl Stock {
    fn new(dropout: f64) -> Self {
        let device = Device::flex();
        let square = fill(nn::LinearConfig::new(4, 4).init(&device));
        Self {
            widen: fill(nn::LinearConfig::new(3, 4).with_bias(false).init(&device)),
            norm: nn::BatchNormConfig::new(4).init(&device),
            dropout: nn::DropoutConfig::new(dropout).init(),
            tied: (square.clone(), square),
        }
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let x = checkpoint(self, global_avg_pool(images), |model, x| {
            let x = model.norm.forward(model.widen.forward(x));
            model.tied.0.forward(model.dropout.forward(x))
        });
        self.tied.0.forward(x.tanh())
    }
}

#[test]
fn stock_norms_accumulate_their_statistics_inside_a_graph() {
    on_each_device(|target| {
        let config = StepConfig {
            optimizer: sgd(),
            recompute: Recompute::All,
            ..StepConfig::default()
        };
        let got = stepped(
            target,
            Stock::new(0.0),
            task(Stock::forward, SIZE),
            config,
            20,
        );
        let want = looped(Stock::new(0.0), task(Stock::forward, SIZE), 20);
        // The ordinary loop leaves the unused twin behind, where a step keeps the two tied.
        let (shared, twin) = (got[1].len() - 20, got[1].len() - 40);
        assert_eq!(got[1][shared..], got[1][twin..shared]);
        let cut = |[losses, state]: [Vec<f32>; 2]| [losses, state[..shared].to_vec()];
        // Stock products use TF32 on CUDA.
        assert_follows(
            cut(got),
            &cut(want),
            &state(&Stock::new(0.0)),
            1e-2,
            &target.name,
        );
    });
}

#[test]
fn stock_dropout_changes_from_step_to_step_and_not_with_the_plan() {
    on_each_device(|target| {
        let losses = |recompute, seed| {
            let config = StepConfig {
                recompute,
                seed,
                ..StepConfig::default()
            };
            let mut step = Step::new(
                Stock::new(0.5),
                task(Stock::forward, SIZE),
                config,
                &target.device,
            )
            .unwrap();
            let losses =
                [(); 20].map(|()| step.train(batch(0, 8, SIZE), 0.0).unwrap().wait().unwrap());
            assert!(!step.has_graph(), "a graph would freeze the mask");
            losses
        };
        let recomputed = losses(Recompute::All, 1);
        assert!(
            recomputed.windows(2).all(|pair| pair[0] != pair[1]),
            "{recomputed:?} on {}",
            target.name
        );
        assert_close(
            &losses(Recompute::none(), 1),
            &recomputed,
            1e-6,
            &target.name,
        );
        assert_ne!(losses(Recompute::All, 2), recomputed);
    });
}

#[test]
fn planning_and_evaluating_change_nothing() {
    on_each_path(|target| {
        let net = Net::new(&Device::flex());
        let config = StepConfig {
            precision: target.precision,
            ..StepConfig::default()
        };
        let mut step = Step::new(
            net.clone(),
            task(Net::forward, SIZE),
            config,
            &target.device,
        )
        .unwrap();
        let shapes = [step.task().shapes(6)];
        step.plan(&shapes, &shapes).unwrap();
        let batches = || (0..4).map(|number| Ok::<_, Error>(batch(number, 6, SIZE)));
        let score = step.evaluate(batches()).unwrap();
        assert_eq!(
            state(&step.model().unwrap()),
            state(&net),
            "{}",
            target.name
        );

        let mut on_cpu = Step::new(
            net,
            task(Net::forward, SIZE),
            StepConfig::default(),
            &Device::flex(),
        )
        .unwrap();
        let want = on_cpu.evaluate(batches()).unwrap();
        assert!(
            score.samples == 24 && (score.loss() / want.loss() - 1.0).abs() < 0.02,
            "{score:?}"
        );
    });
}

#[test]
fn a_model_that_changes_its_control_flow_is_refused_on_a_gpu_unless_replay_is_off() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    fn fickle(net: &Net, images: Tensor<4>) -> Tensor<2> {
        let blocks = &net.blocks[..CALLS.fetch_add(1, Ordering::Relaxed) % 2];
        let features = blocks
            .iter()
            .fold(net.stem.forward(images), |x, block| block.forward(x));
        net.head.forward(global_avg_pool(features))
    }
    on_each_device(|target| {
        for replay in [true, false] {
            let config = StepConfig {
                replay,
                ..StepConfig::default()
            };
            let mut step = Step::new(
                Net::new(&Device::flex()),
                task(fickle, SIZE),
                config,
                &target.device,
            )
            .unwrap();
            let refusal = step
                .train(batch(0, 4, SIZE), 1e-3)
                .err()
                .map(|error| error.to_string());
            assert_eq!(
                refusal.is_some_and(|text| text.contains("`replay` off")),
                replay && !target.is_cpu()
            );
        }
    });
}

#[test]
fn bf16_is_refused_on_the_cpu() {
    alone(|| {
        let config = StepConfig {
            precision: Precision::Bf16,
            ..StepConfig::default()
        };
        let step = Step::new(
            Net::new(&Device::flex()),
            task(Net::forward, SIZE),
            config,
            &Device::flex(),
        );
        assert!(matches!(step, Err(Error::Precision(Precision::Bf16))));
    });
}

#[test]
fn stock_operations_between_layers_of_odd_width_replay_right() {
    type Convs = (Conv2d, Conv2d);
    fn forward((first, second): &Convs, images: Tensor<4>) -> Tensor<2> {
        let block = |conv: &Conv2d, x: Tensor<4>| relu(conv.forward(x)) * 0.5;
        global_avg_pool(second.forward(checkpoint(first, images, block)))
    }
    let model = || {
        let conv = |inputs, outputs| ConvConfig::new(inputs, outputs, 3).init(&Device::flex());
        fill((conv(3, 5), conv(5, 7)))
    };
    on_each_device(|target| {
        let config = StepConfig {
            optimizer: sgd(),
            recompute: Recompute::All,
            ..StepConfig::default()
        };
        let got = stepped(target, model(), task(forward, SIZE), config, 9);
        assert_follows(
            got,
            &looped(model(), task(forward, SIZE), 9),
            &state(&model()),
            1e-3,
            &target.name,
        );
    });
}

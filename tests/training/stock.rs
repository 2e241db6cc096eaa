//! Burn's own operations, with their results in the step's arena.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::{
    BatchNorm, BatchNormConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig, PaddingConfig2d,
};
use burn::tensor::activation::{gelu, relu, softmax};
use burn::tensor::{Device, Tensor};
use cubecl::dry_run::RealRun;
use smolder_layers::memory::reset_peak;
use smolder_training::{ImageClassification, Recompute, Step, StepConfig, checkpoint};

use super::{batch, moved, sgd, state, task};
use crate::support::formula::{fill, noise};
use crate::support::{Target, assert_close, on_devices_where, on_each_device};

const SIZE: usize = 14;
const TOKENS: usize = SIZE * SIZE / 4;
const WIDTH: usize = 24;

#[derive(Module, Debug)]
struct Block {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    /// Its results have many sizes, rows that CUDA pads, slices, and a constant from the host.
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let hidden = gelu(self.up.forward(self.norm.forward(x.clone())));
        let [queries, keys] = [0, 1].map(|part| hidden.clone().narrow(2, part * WIDTH, WIDTH));
        let bias = Tensor::from_data(noise("bias", &[x.dims()[0], TOKENS, TOKENS]), &x.device());
        let weights = softmax(queries.matmul(keys.transpose()) / 5.0 + bias, 2);
        let both = Tensor::cat(vec![weights.matmul(x.clone()), hidden], 2);
        x + self.down.forward(both)
    }
}

#[derive(Module, Debug)]
struct Stock {
    stem: Conv2d,
    norm: BatchNorm,
    blocks: Vec<Block>,
    head: Linear,
}

impl Stock {
    fn new() -> Self {
        let device = &Device::flex();
        let block = |hidden: usize| Block {
            norm: LayerNormConfig::new(WIDTH).init(device),
            up: LinearConfig::new(WIDTH, hidden).init(device),
            down: LinearConfig::new(WIDTH + hidden, WIDTH).init(device),
        };
        let stem = Conv2dConfig::new([3, WIDTH], [3, 3]).with_padding(PaddingConfig2d::Same);
        fill(Self {
            stem: stem.init(device),
            norm: BatchNormConfig::new(WIDTH).init(device),
            blocks: [50, 72, 96].map(block).into(),
            head: LinearConfig::new(WIDTH, 4).init(device),
        })
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let pool = MaxPool2dConfig::new([2, 2]).init();
        let pixels = pool.forward(relu(self.norm.forward(self.stem.forward(images))));
        let tokens = pixels.flatten::<3>(2, 3).swap_dims(1, 2);
        let run = |x, block| checkpoint(block, x, Block::forward);
        let tokens = self.blocks.iter().fold(tokens, run);
        self.head.forward(tokens.mean_dim(1).squeeze_dim(1))
    }
}

fn step(
    target: &Target,
    forward: fn(&Stock, Tensor<4>) -> Tensor<2>,
    recompute: Recompute,
    replay: bool,
) -> Step<Stock, ImageClassification<Stock>> {
    reset_peak(&target.device);
    let config = StepConfig {
        optimizer: sgd(),
        recompute,
        replay,
        ..StepConfig::default()
    };
    let task = task(forward, SIZE);
    Step::new(Stock::new(), task, config, &target.device).unwrap()
}

/// Takes a step on a batch of each of these sizes.
fn train_on<M: Module>(step: &mut Step<M, ImageClassification<M>>, sizes: &[usize]) {
    for (number, &samples) in sizes.iter().enumerate() {
        let loss = step.train(batch(number, samples, SIZE), 1e-2).unwrap();
        loss.wait().unwrap();
    }
}

#[test]
fn stock_operations_compute_in_the_arena_what_they_do_outside() {
    on_each_device(|target| {
        let train = |recompute, replay| {
            let mut step = step(target, Stock::forward, recompute, replay);
            train_on(&mut step, &[8, 8, 8, 8, 5, 8]);
            moved(&state(&step.model().unwrap()), &state(&Stock::new()))
        };
        let outside = train(Recompute::none(), false);
        for recompute in [Recompute::none(), Recompute::All, Recompute::Elementwise] {
            assert_close(&train(recompute, true), &outside, 1e-4, &target.name);
        }
    });
}

#[test]
fn recomputing_element_wise_results_saves_memory_as_planned() {
    on_each_device(|target| {
        let [none, some] = [Recompute::none(), Recompute::Elementwise].map(|recompute| {
            let mut step = step(target, Stock::forward, recompute, true);
            train_on(&mut step, &[32; 3]);
            let plan = step.planned().unwrap();
            assert!(step.peak_bytes() <= plan.peak(), "{plan:?}");
            plan.activations
        });
        assert!(some < none / 10 * 9, "{some} of {none} on {}", target.name);
    });
}

/// Burn's `cat` assigns one input after another, and copies its whole result each time that is shared.
#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn stock_operations_write_over_what_nothing_else_reads() {
    on_devices_where(Target::is_gpu, |target| {
        let forward = |head: &Linear, images: Tensor<4>| {
            let rows = images.flatten::<2>(1, 3);
            head.forward(Tensor::cat(vec![rows.clone(); 10], 1) * 0.5)
        };
        let head = LinearConfig::new(10 * 3 * SIZE * SIZE, 4).init(&Device::flex());
        let (task, config) = (task(forward, SIZE), StepConfig::default());
        let mut step = Step::new(head, task, config, &target.device).unwrap();
        train_on(&mut step, &[64; 3]);
        let joined = (64 * 10 * 3 * SIZE * SIZE * 4) as u64;
        let held = step.planned().unwrap().activations;
        assert!(
            (joined..joined * 3 / 2).contains(&held),
            "{held} for {joined}"
        );
    });
}

/// As Burn's `autotune` does, the model runs kernels of its own when it meets a new size.
#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn kernels_that_are_timed_at_their_first_use_leave_no_mark_on_the_plan() {
    static MET: AtomicUsize = AtomicUsize::new(0);
    let tuned = |model: &Stock, images: Tensor<4>| {
        let size = 1 << images.dims()[0];
        if MET.fetch_or(size, Ordering::Relaxed) & size == 0 {
            let _real = RealRun::new();
            drop(Tensor::<1>::ones([1 << 22], &images.device()).exp());
        }
        model.forward(images)
    };
    on_devices_where(Target::is_gpu, |target| {
        MET.store(0, Ordering::Relaxed);
        let [plain, tuned] = [Stock::forward, tuned].map(|forward| {
            let mut step = step(target, forward, Recompute::Auto, true);
            train_on(&mut step, &[8, 8, 8, 5]);
            let moved = moved(&state(&step.model().unwrap()), &state(&Stock::new()));
            (step.planned().unwrap().activations, moved)
        });
        assert_eq!(tuned.0, plain.0, "{}", target.name);
        assert_close(&tuned.1, &plain.1, 1e-4, &target.name);
    });
}

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn stock_operations_leave_little_slack() {
    on_devices_where(Target::is_gpu, |target| {
        for recompute in [Recompute::none(), Recompute::All] {
            let mut step = step(target, Stock::forward, recompute, true);
            // Earlier tests may leave a page of the pool on the device, which a plan counts as slack.
            let others = step.peak_bytes();
            train_on(&mut step, &[128; 3]);
            let (plan, peak) = (step.planned().unwrap(), step.peak_bytes());
            let what = format!("{peak} for {} with {} of slack", plan.peak(), plan.slack);
            println!("{what} on {}", target.name);
            assert!(
                peak <= plan.peak() && plan.slack < others + (peak - others) / 20,
                "{what}"
            );
        }
    });
}

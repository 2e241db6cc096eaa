//! Random graphs of blocks, with skips, shared weights and frozen parts, train alike under every
//! budget, and as an ordinary Burn loop does.

use burn::module::Module;
use burn::nn;
use burn::optim::GradientsParams;
use burn::tensor::{Device, Int, Tensor, TensorData};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use smolder_layers::memory::reset_peak;
use smolder_layers::{Activation, LinearConfig, Mlp, add, cross_entropy};
use smolder_training::{
    Batch, Budget, Inputs, Outputs, Recompute, Score, Step, StepConfig, Task, checkpoint,
};

use super::{moved, sgd, state};
use crate::support::formula::{fill, integers, noise};
use crate::support::{assert_close, on_each_device};

const WIDTH: usize = 16;
const SAMPLES: usize = 256;
const STEPS: usize = 3;
const RATE: f64 = 0.3;

#[derive(Module, Debug)]
struct Block {
    mlp: Mlp,
    stock: nn::Linear,
}

#[derive(Clone, Copy, Debug)]
struct Node {
    /// Several nodes may call one block.
    block: usize,
    /// Earlier results.
    inputs: [usize; 2],
    with_stock: bool,
    is_wrapped: bool,
}

#[derive(Clone, Debug)]
struct Graph(Vec<Node>);

impl Graph {
    fn forward(&self, blocks: &[Block], input: Tensor<2>) -> Tensor<2> {
        let mut results = vec![input];
        for &node in &self.0 {
            let run = move |block: &Block, (x, skip): (Tensor<2>, Tensor<2>)| match node.with_stock
            {
                // No gradient reaches this use of the weight, but its value is read to the end.
                true => {
                    block
                        .mlp
                        .forward(x * block.stock.weight.val().detach().mean_dim(0).exp())
                        .sin()
                        + skip * block.stock.bias.as_ref().unwrap().val().unsqueeze()
                }
                false => add(
                    block.mlp.forward(x),
                    skip * block.stock.weight.val().detach().narrow(0, 0, 1),
                ),
            };
            let (block, inputs) = (
                &blocks[node.block],
                node.inputs.map(|at| results[at].clone()).into(),
            );
            let result = if node.is_wrapped {
                checkpoint(block, inputs, run)
            } else {
                run(block, inputs)
            };
            results.push(result);
        }
        // A weight that is used outside its block too.
        results.pop().unwrap() * blocks[0].stock.weight.val().sum_dim(0)
    }
}

impl Task<Vec<Block>> for Graph {
    fn loss(&self, blocks: &Vec<Block>, mut inputs: Inputs) -> Tensor<1> {
        cross_entropy(
            self.forward(blocks, inputs.take()),
            inputs.take::<1, Int>(),
            0.0,
        )
    }

    fn evaluate(&self, _: &Vec<Block>, _: Inputs) -> Outputs {
        Outputs::default()
    }

    fn score(&self, _: Vec<TensorData>) -> Score {
        Score::default()
    }
}

fn random_case(seed: u64) -> (Graph, impl Fn() -> Vec<Block>) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let count = random.random_range(2..5);
    let nodes = (0..random.random_range(3..8)).map(|number| Node {
        block: random.random_range(0..count),
        inputs: [number, random.random_range(0..=number)],
        with_stock: random.random_bool(0.4),
        is_wrapped: random.random_bool(0.85),
    });
    let graph = Graph(nodes.collect());
    let traits: Vec<_> = (0..count)
        .map(|block| {
            (
                16 << random.random_range(0..3),
                block > 0 && random.random_bool(0.3),
            )
        })
        .collect();
    let blocks = move || {
        let device = Device::flex();
        let blocks = traits.iter().map(|&(hidden, _)| Block {
            mlp: LinearConfig::new(WIDTH, hidden)
                .with_activation(Activation::Gelu)
                .init_mlp(&device),
            stock: nn::LinearConfig::new(WIDTH, WIDTH).init(&device),
        });
        let blocks = fill(blocks.collect::<Vec<_>>()).into_iter().zip(&traits);
        blocks
            .map(|(block, &(_, is_frozen))| if is_frozen { block.no_grad() } else { block })
            .collect()
    };
    (graph, blocks)
}

fn batch(number: usize) -> Batch {
    let labels = integers(&format!("labels {number}"), WIDTH, SAMPLES);
    vec![
        noise(&format!("x {number}"), &[SAMPLES, WIDTH]),
        TensorData::new(labels, [SAMPLES]).convert::<i32>(),
    ]
}

/// Without a checkpoint, and with each update after the whole backward pass.
fn plainly(graph: &Graph, blocks: Vec<Block>) -> Vec<f32> {
    let graph = Graph(
        graph
            .0
            .iter()
            .map(|&node| Node {
                is_wrapped: false,
                ..node
            })
            .collect(),
    );
    let (mut blocks, device, mut optimizer) =
        (blocks.train(), Device::flex().autodiff(), sgd().init());
    for number in 0..STEPS {
        let [x, labels] = batch(number).try_into().unwrap();
        let logits = graph.forward(&blocks, Tensor::from_data(x, &device));
        let loss = cross_entropy(logits, Tensor::<1, Int>::from_data(labels, &device), 0.0);
        let gradients = GradientsParams::from_grads(loss.backward(), &blocks);
        blocks = optimizer.step(RATE, blocks, gradients);
    }
    state(&blocks)
}

#[test]
fn every_budget_trains_a_random_graph_as_an_ordinary_loop_does() {
    on_each_device(|target| {
        let mut partly_recomputed = 0;
        for seed in 0..if target.is_software_gpu() { 5 } else { 30 } {
            let (graph, blocks) = random_case(seed);
            let start = state(&blocks());
            let want = moved(&plainly(&graph, blocks()), &start);
            let step = |memory, recompute| {
                reset_peak(&target.device);
                let config = StepConfig {
                    optimizer: sgd(),
                    memory,
                    recompute,
                    ..StepConfig::default()
                };
                Step::new(blocks(), graph.clone(), config, &target.device).unwrap()
            };
            let shapes = [batch(0)
                .iter()
                .map(|data| (data.shape().clone(), data.dtype()))
                .collect()];
            let (ample, Budget(least)) = step(None, Recompute::Auto)
                .forecast(Budget(1 << 40), &shapes, &[])
                .unwrap();
            let budgets = [ample.peak(), ample.peak().midpoint(least), least];
            let budgets = budgets.map(|bytes| (Some(Budget(bytes + bytes / 100)), Recompute::Auto));
            let given = [Recompute::All, Recompute::Elementwise].map(|given| (None, given));
            for (memory, recompute) in budgets.into_iter().chain(given) {
                let mut step = step(memory, recompute);
                for number in 0..STEPS {
                    step.train(batch(number), RATE).unwrap().wait().unwrap();
                }
                let what = format!(
                    "{graph:?} of seed {seed}, recomputing {} on {}",
                    step.recompute(),
                    target.name
                );
                assert!(
                    memory.is_none_or(|budget| step.peak_bytes() <= budget.0),
                    "{} for {memory:?}: {what}",
                    step.peak_bytes()
                );
                assert_close(
                    &moved(&state(&step.model().unwrap()), &start),
                    &want,
                    1e-5,
                    &what,
                );
                let is_all_or_none = [Recompute::All, Recompute::none()].contains(step.recompute());
                partly_recomputed += usize::from(memory.is_some() && !is_all_or_none);
            }
        }
        assert!(
            partly_recomputed > 2,
            "{partly_recomputed} on {}",
            target.name
        );
    });
}

#[test]
fn gradients_are_let_go_of_in_the_backward_pass_unless_they_are_clipped() {
    type Layers = (Vec<Mlp>, Vec<nn::Linear>);
    struct Deep;
    impl Task<Layers> for Deep {
        fn loss(&self, (own, stock): &Layers, mut inputs: Inputs) -> Tensor<1> {
            let x = own
                .iter()
                .fold(inputs.take::<2, _>(), |x, mlp| mlp.forward(x));
            let x = stock
                .iter()
                .fold(x, |x, layer| checkpoint(layer, x, nn::Linear::forward));
            x.mean()
        }

        fn evaluate(&self, _: &Layers, _: Inputs) -> Outputs {
            Outputs::default()
        }

        fn score(&self, _: Vec<TensorData>) -> Score {
            Score::default()
        }
    }
    const LAYER: u64 = 4 * 128 * 128;
    on_each_device(|target| {
        let peak = |clip_norm| {
            let device = Device::flex();
            let own = (0..8).map(|_| LinearConfig::new(128, 128).init_mlp(&device));
            let stock = (0..16).map(|_| nn::LinearConfig::new(128, 128).init(&device));
            let config = StepConfig {
                clip_norm,
                ..StepConfig::default()
            };
            reset_peak(&target.device);
            // Earlier tests may leave a page of the pool on a GPU, whose peak counts it.
            let before = match target.is_cpu() {
                true => 0,
                false => smolder_layers::memory::peak_bytes(&target.device),
            };
            let mut step = Step::new(
                (own.collect(), stock.collect()),
                Deep,
                config,
                &target.device,
            )
            .unwrap();
            step.train(vec![noise("x", &[2, 128])], 1e-3)
                .unwrap()
                .wait()
                .unwrap();
            (step.peak_bytes() - before) / LAYER
        };
        // The 32 layers have a weight and two moments each.
        let (early, late) = (peak(None), peak(Some(1.0)));
        assert!(
            early < 96 + 10 && late >= 96 + 32,
            "{early} and {late} on {}",
            target.name
        );
    });
}

//! When the planner has Burn recompute its element-wise results, and that this changes no result.

use burn::module::{Module, RunningState};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{
    Linear, LinearConfig, Lstm, LstmConfig, PositionalEncoding, PositionalEncodingConfig,
};
use burn::tensor::activation::gelu;
use burn::tensor::{Device, Tensor};
use smolder_layers::memory::{live_bytes, reset_peak};
use smolder_training::{
    Budget, Error, ImageClassification, Precision, Recompute, Step, StepConfig, checkpoint,
};

use super::{batch, moved, sgd, state, task};
use crate::support::formula::{fill, noise};
use crate::support::{Target, assert_close, on_each_device};

const SAMPLES: usize = 32;
/// A picture's rows are its tokens.
const SIZE: usize = 12;
const WIDTH: usize = 32;

type Forward = fn(&Reader, Tensor<4>) -> Tensor<2>;

/// Each forward pass below uses some of these.
#[derive(Module, Debug)]
struct Reader {
    /// One of Smolder's, whose backward pass holds its weights.
    embed: smolder_layers::Linear,
    places: PositionalEncoding,
    level: RunningState<Tensor<1>>,
    encoder: TransformerEncoder,
    mix: Linear,
    lstm: Lstm,
    head: Linear,
}

impl Reader {
    fn new() -> Self {
        let device = &Device::flex();
        let places = PositionalEncodingConfig::new(WIDTH).with_max_sequence_size(SIZE);
        let encoder = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 2, 1);
        fill(Self {
            embed: smolder_layers::LinearConfig::new(3 * SIZE, WIDTH).init(device),
            places: places.init(device),
            level: RunningState::new(Tensor::ones([WIDTH], device)),
            encoder: encoder.init(device),
            mix: LinearConfig::new(WIDTH, WIDTH).init(device),
            lstm: LstmConfig::new(WIDTH, WIDTH, true).init(device),
            head: LinearConfig::new(WIDTH, 4).init(device),
        })
    }

    fn tokens(&self, images: Tensor<4>) -> Tensor<3> {
        self.embed.forward(images.swap_dims(1, 2).flatten(2, 3))
    }

    /// With dropout.
    fn attend(&self, tokens: Tensor<3>) -> Tensor<3> {
        self.encoder.forward(TransformerEncoderInput::new(tokens))
    }

    fn encode(&self, tokens: Tensor<3>) -> Tensor<3> {
        self.stir(self.attend(tokens), 10)
    }

    fn stir(&self, tokens: Tensor<3>, rounds: usize) -> Tensor<3> {
        let round = |x, _| self.mix.forward((0..8).fold(x, |x: Tensor<3>, _| x.sin()));
        (0..rounds).fold(tokens, round)
    }

    fn classify(&self, tokens: Tensor<3>) -> Tensor<2> {
        self.head.forward(tokens.mean_dim(1).squeeze_dim(1))
    }

    fn plain(&self, images: Tensor<4>) -> Tensor<2> {
        self.classify(self.encode(self.tokens(images)))
    }

    fn wrapped(&self, images: Tensor<4>) -> Tensor<2> {
        self.classify(checkpoint(self, self.tokens(images), Self::encode))
    }

    fn recurrent(&self, images: Tensor<4>) -> Tensor<2> {
        let (tokens, _) = self.lstm.forward(self.tokens(images), None);
        self.classify(self.encode(tokens))
    }

    /// Its backward pass needs the running state as it was before the update.
    fn adapting(&self, images: Tensor<4>) -> Tensor<2> {
        let (tokens, level) = (self.tokens(images), self.level.value_sync());
        self.level.update(level.clone() * -1.5);
        let level = level.unsqueeze::<3>();
        self.classify(self.encode(gelu(tokens * level.clone() - level)))
    }

    fn with_little_to_save(&self, images: Tensor<4>) -> Tensor<2> {
        self.classify(self.attend(self.tokens(images)))
    }

    fn with_a_constant(&self, images: Tensor<4>) -> Tensor<2> {
        self.classify(self.places.forward(self.encode(self.tokens(images))))
    }

    fn with_a_constant_in_a_block(&self, images: Tensor<4>) -> Tensor<2> {
        let block = |model: &Self, tokens| model.places.forward(model.encode(tokens));
        self.classify(checkpoint(self, self.tokens(images), block))
    }

    fn with_its_own_autodiff(&self, images: Tensor<4>) -> Tensor<2> {
        let values = noise("shift", &[1, SIZE, WIDTH]);
        let shift = Tensor::from_data(values, &images.device());
        self.classify(self.encode(self.tokens(images)) + shift.without_autodiff().autodiff())
    }

    fn endless(&self, images: Tensor<4>) -> Tensor<2> {
        self.classify(self.stir(self.tokens(images).mean_dim(1), 2600))
    }
}

fn step(
    target: &Target,
    forward: Forward,
    config: StepConfig,
) -> Step<Reader, ImageClassification<Reader>> {
    reset_peak(&target.device);
    let config = StepConfig {
        optimizer: sgd(),
        ..config
    };
    Step::new(Reader::new(), task(forward, SIZE), config, &target.device).unwrap()
}

fn given(recompute: Recompute) -> StepConfig {
    StepConfig {
        recompute,
        ..StepConfig::default()
    }
}

/// What was recomputed in three steps, and how far they moved the weights.
fn train(target: &Target, forward: Forward, config: StepConfig) -> (Recompute, Vec<f32>) {
    let mut step = step(target, forward, config);
    for number in 0..3 {
        let loss = step.train(batch(number, SAMPLES, SIZE), 1e-2).unwrap();
        loss.wait().unwrap();
    }
    let (peak, plan) = (step.peak_bytes(), step.planned().unwrap());
    assert!(peak <= plan.peak(), "{peak} for {plan:?}");
    let recompute = plan.recompute.clone();
    let end = state(&step.model().unwrap().embed);
    (recompute, moved(&end, &state(&Reader::new().embed)))
}

#[test]
fn stock_layers_recompute_element_wise_results_where_burn_can_and_it_pays() {
    let taken: [Forward; _] = [
        Reader::plain,
        Reader::wrapped,
        Reader::recurrent,
        Reader::adapting,
    ];
    let others: [Forward; _] = [
        Reader::with_little_to_save,
        Reader::with_a_constant,
        Reader::with_a_constant_in_a_block,
        Reader::with_its_own_autodiff,
    ];
    let taken = taken.map(|forward| (forward, Recompute::Elementwise));
    let others = others.map(|forward| (forward, Recompute::none()));
    on_each_device(|target| {
        for (number, (forward, wanted)) in others.iter().chain(&taken).enumerate() {
            let what = format!("model {number} on {}", target.name);
            let (chosen, change) = train(target, *forward, StepConfig::default());
            assert_eq!(&chosen, wanted, "{what}");
            let (_, kept) = train(target, *forward, given(Recompute::none()));
            assert_close(&change, &kept, 1e-4, &what);
        }
    });
}

#[test]
fn a_model_that_burn_refuses_is_an_error_where_the_choice_is_given() {
    on_each_device(|target| {
        let config = given(Recompute::Elementwise);
        let mut step = step(target, Reader::with_a_constant, config);
        let refusal = step.train(batch(0, SAMPLES, SIZE), 1e-2).map(drop);
        std::assert_matches!(refusal, Err(Error::Elementwise(cause)) if cause.contains("mismatch"));
    });
}

#[test]
fn a_refusal_leaves_no_memory_behind() {
    on_each_device(|target| {
        let shapes = [task(Reader::plain, SIZE).shapes(SAMPLES)];
        for forward in [Reader::with_a_constant, Reader::with_a_constant_in_a_block] {
            let mut step = step(target, forward, StepConfig::default());
            let mut ask = || {
                let (plan, _) = step.forecast(Budget(1 << 40), &shapes, &[]).unwrap();
                (live_bytes(&target.device), plan.activations)
            };
            let ((before, activations), (after, _)) = (ask(), ask());
            let what = format!("{before}, then {after} on {}", target.name);
            assert!(after < before + activations / 20, "{what}");
        }
    });
}

#[test]
fn the_least_budget_of_a_model_without_blocks_counts_on_it() {
    on_each_device(|target| {
        let shapes = [task(Reader::plain, SIZE).shapes(SAMPLES)];
        let [(kept, _), (plan, least)] = [Recompute::none(), Recompute::Auto].map(|recompute| {
            let mut step = step(target, Reader::plain, given(recompute));
            step.forecast(Budget(1 << 40), &shapes, &[]).unwrap()
        });
        let saved = kept.peak() - least.0;
        assert!(saved > kept.activations / 5, "{saved} of {kept:?}");
        assert!((0.01..0.5).contains(&plan.cost), "{plan:?}");
        let config = StepConfig {
            memory: Some(Budget(least.0 + saved / 10)),
            ..StepConfig::default()
        };
        let (chosen, _) = train(target, Reader::plain, config);
        assert_eq!(chosen, Recompute::Elementwise);
    });
}

#[test]
fn a_step_of_very_many_operations_keeps_its_results() {
    on_each_device(|target| {
        let shapes = [task(Reader::endless, SIZE).shapes(SAMPLES)];
        let mut step = step(target, Reader::endless, StepConfig::default());
        step.plan(&shapes, &[]).unwrap();
        assert_eq!(step.recompute(), &Recompute::none(), "{}", target.name);
    });
}

/// A GPU writes the new state over the old one, where the CPU takes another tensor.
#[test]
fn the_backward_pass_sees_the_running_state_that_the_forward_pass_read() {
    let without_dropout: Forward = |model, images| {
        let level = model.level.value_sync();
        model.level.update(level.clone() * -1.5);
        let level = level.unsqueeze::<3>();
        model.classify(gelu(model.tokens(images) * level.clone() - level))
    };
    let cpu = Target {
        name: "cpu".into(),
        device: Device::flex(),
        precision: Precision::F32,
        cudnn: true,
        tf32: false,
    };
    on_each_device(|target| {
        let (_, on_cpu) = train(&cpu, without_dropout, given(Recompute::none()));
        for recompute in [Recompute::none(), Recompute::Elementwise] {
            let (_, change) = train(target, without_dropout, given(recompute));
            assert_close(&change, &on_cpu, 1e-2, &target.name);
        }
    });
}

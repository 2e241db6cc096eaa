//! Batch normalisation, fused with a residual and an activation.

use burn::config::Config;
use burn::module::{Flag, Initializer, Module, ModuleVisitor, Param, RunningState};
use burn::tensor::{DType, Device, Tensor};

use super::{Normaliser, batch_table};
use crate::activation::Activation;
use crate::autodiff::Op;
use crate::columns::{Columns, partial::Partial};
use crate::raw::Raw;
use crate::statistics::Statistics;

/// Configures a [`BatchNorm`].
#[derive(Config, Debug)]
pub struct BatchNormConfig {
    /// Channels of the input.
    pub channels: usize,
    /// Applied last.
    #[config(default = "Activation::Identity")]
    pub activation: Activation,
    /// Added to the variance.
    #[config(default = 1e-5)]
    pub epsilon: f64,
    /// The share of each batch in the running statistics.
    #[config(default = 0.1)]
    pub momentum: f64,
    /// What the weight starts at. Zero makes a residual branch start as nothing.
    #[config(default = 1.0)]
    pub gain: f64,
}

/// `activation(norm(x) + residual)`, with PyTorch's statistics: the running variance is unbiased.
///
/// It keeps `x` for the backward pass, and with a residual a bit or so for each element. Without a
/// residual, a Smolder layer that reads the result rebuilds it from `x` rather than keep it.
#[derive(Module, Debug)]
pub struct BatchNorm {
    /// `[channels]`
    pub weight: Param<Tensor<1>>,
    /// `[channels]`
    pub bias: Param<Tensor<1>>,
    /// Used off the autodiff device, and when the layer is frozen.
    pub running_mean: RunningState<Tensor<1>>,
    /// As `running_mean`.
    pub running_var: RunningState<Tensor<1>>,
    training: Param<Flag>,
    #[module(skip)]
    activation: Activation,
    epsilon: f64,
    momentum: f64,
}

impl BatchNormConfig {
    /// Creates the layer.
    pub fn init(&self, device: &Device) -> BatchNorm {
        let shape = [self.channels];
        BatchNorm {
            weight: Initializer::Constant { value: self.gain }.init(shape, device),
            bias: Initializer::Zeros.init(shape, device),
            running_mean: RunningState::new(Tensor::zeros(shape, device)),
            running_var: RunningState::new(Tensor::ones(shape, device)),
            training: Param::from_bool(true),
            activation: self.activation,
            epsilon: self.epsilon,
            momentum: self.momentum,
        }
    }
}

impl BatchNorm {
    /// Normalises `[batch, channels, ..]`, then applies the activation.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.normalise(input, None)
    }

    /// As [`forward`](Self::forward), with `residual` added before the activation.
    pub fn forward_add<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> Tensor<D> {
        self.normalise(input, Some(residual))
    }

    /// The scale and shift of each channel. This is also where the running statistics move.
    fn coefficients(&self, x: &Raw, affine: [Raw; 2], from_batch: bool) -> Raw {
        let states = [&self.running_mean, &self.running_var];
        let mut running = states.map(|state| Raw::from(state.value_sync()).dense(DType::F32));
        let epsilon = self.epsilon as f32;
        if !from_batch {
            return batch_table::from_running(&affine, &running, epsilon);
        }
        let rule = match Statistics::current() {
            Statistics::Overwrite if !x.is_gpu() => Statistics::Replace,
            rule => rule,
        };
        if rule == Statistics::Replace {
            running = running.map(Raw::into_writable);
        }
        let momentum = if rule == Statistics::Keep {
            0.0
        } else {
            self.momentum as f32
        };
        let table = batch_table::from_batch(x, &affine, &mut running, epsilon, momentum);
        if rule == Statistics::Replace {
            for (state, value) in states.into_iter().zip(running) {
                let mut op = Op::new();
                op.input(state.value());
                state.update(op.constant(value).into_tensor());
                // Until it is read this way, a save would still see the old value.
                state.value_sync();
            }
        }
        table
    }
}

impl Normaliser for BatchNorm {
    fn parts(&self) -> ([Tensor<1>; 2], Activation) {
        ([self.weight.val(), self.bias.val()], self.activation)
    }

    fn table(
        &self,
        x: &Raw,
        affine: [Raw; 2],
        training: bool,
    ) -> (
        Columns,
        Raw,
        impl FnOnce(Partial, &Raw) -> [Raw; 3] + Send + 'static,
    ) {
        let (columns, from_batch) = (Columns::whole(x), training && self.training.is_enabled());
        let backward =
            move |sums, table: &Raw| batch_table::backward(sums, table, columns, from_batch);
        (columns, self.coefficients(x, affine, from_batch), backward)
    }
}

/// Whether `model` has a BatchNorm, this crate's or Burn's, that learns from its batches.
pub fn trains_batch_norm(model: &impl Module) -> bool {
    #[derive(Default)]
    struct Search {
        in_norm: bool,
        found: bool,
    }
    impl ModuleVisitor for Search {
        fn enter_module(&mut self, _: &str, container: &str) {
            self.in_norm = container.ends_with(":BatchNorm");
        }

        fn visit_flag(&mut self, training: &Param<Flag>) {
            self.found |= self.in_norm && training.is_enabled();
        }
    }
    let mut search = Search::default();
    model.visit(&mut search);
    search.found
}

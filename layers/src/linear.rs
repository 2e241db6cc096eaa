//! The fully connected layer, and the perceptron of two.

use burn::config::Config;
use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};

use crate::conv::{geometry::Geometry, product::Product};
use crate::{Activation, Channels, affine, initial};

/// Configures a [`Linear`].
#[derive(Config, Debug)]
pub struct LinearConfig {
    /// Features of the input.
    pub inputs: usize,
    /// Features of the output.
    pub outputs: usize,
    /// Whether to add a bias, which starts at zero.
    #[config(default = true)]
    pub bias: bool,
    /// Applied after the bias. Only its argument is kept: a Smolder layer that reads the result
    /// rebuilds it.
    #[config(default = "Activation::Identity")]
    pub activation: Activation,
    /// Which dimension holds the features.
    #[config(default = "Channels::Last")]
    pub channels: Channels,
    /// How the weights start.
    #[config(
        default = "Initializer::KaimingUniform { gain: 3f64.powf(-0.5), fan_out_only: false }"
    )]
    pub initializer: Initializer,
}

/// `x · weightᵀ + bias`. In f32 the product is exact to f32, never TF32.
#[derive(Module, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`
    pub weight: Param<Tensor<2>>,
    /// `[outputs]`
    pub bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    activation: Activation,
    #[module(skip)]
    channels: Channels,
}

impl LinearConfig {
    /// Creates an [`Mlp`] with this as its first layer, and a second that leads back.
    pub fn init_mlp(&self, device: &Device) -> Mlp {
        let back = Self {
            inputs: self.outputs,
            outputs: self.inputs,
            activation: Activation::Identity,
            ..self.clone()
        };
        Mlp {
            fc1: self.init(device),
            fc2: back.init(device),
        }
    }

    /// Creates the layer.
    pub fn init(&self, device: &Device) -> Linear {
        let Self {
            inputs, outputs, ..
        } = *self;
        let fans = [inputs, outputs].map(Some);
        Linear {
            weight: initial::weight(&self.initializer, [outputs, inputs], fans, device),
            bias: self
                .bias
                .then(|| Initializer::Zeros.init([outputs], device)),
            activation: self.activation,
            channels: self.channels,
        }
    }
}

impl Linear {
    /// From `inputs` features to `outputs`.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.apply(input, None)
    }

    /// As [`forward`](Self::forward), with `residual` added in the pass that adds the bias.
    pub fn forward_add<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> Tensor<D> {
        self.apply(input, Some(residual))
    }

    fn apply<const D: usize>(&self, input: Tensor<D>, residual: Option<Tensor<D>>) -> Tensor<D> {
        let ([outputs, inputs], mut shape) =
            (self.weight.dims(), self.channels.shape(&input.dims()));
        assert_eq!(
            std::mem::replace(&mut shape[D - 1], outputs),
            inputs,
            "an input of shape {:?} has the wrong number of features for this linear layer",
            input.dims()
        );
        let product = Product {
            geometry: Geometry::linear(shape[..D - 1].iter().product(), inputs, outputs),
            channels: self.channels,
            transposed: false,
        };
        let (weight, bias) = (self.weight.val(), self.bias.as_ref().map(Param::val));
        // An activation's pass takes the bias along for nothing, forwards and backwards.
        if self.activation == Activation::Identity {
            assert!(
                residual
                    .iter()
                    .all(|residual| self.channels.shape(&residual.dims()) == shape),
                "the residual has another shape"
            );
            return product.apply(input, weight, &shape, bias, residual);
        }
        let output = product.apply(input, weight, &shape, None, None);
        affine::shift(output, self.channels, bias, residual, self.activation)
    }
}

/// Two linear layers around an activation, of whose wide tensors only one is kept.
#[derive(Module, Debug)]
pub struct Mlp {
    /// The widening layer, with the activation.
    pub fc1: Linear,
    /// The narrowing layer.
    pub fc2: Linear,
}

impl Mlp {
    /// The result has the input's shape.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.fc2.forward(self.fc1.forward(input))
    }

    /// As [`forward`](Self::forward), plus `residual`.
    pub fn forward_add<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> Tensor<D> {
        self.fc2.forward_add(self.fc1.forward(input), residual)
    }
}

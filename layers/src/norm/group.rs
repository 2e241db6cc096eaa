//! Group and instance normalisation, whose statistics are each sample's own.

use burn::config::Config;
use burn::module::{Initializer, Module, Param};
use burn::tensor::{DType, Device, Tensor};

use super::{Normaliser, group_table::Groups};
use crate::columns::{Columns, partial::Partial};
use crate::{Activation, block::Block, raw::Raw};

/// Configures a [`GroupNorm`].
#[derive(Config, Debug)]
pub struct GroupNormConfig {
    /// Groups of channels that share their statistics.
    pub groups: usize,
    /// Channels of the input.
    pub channels: usize,
    /// Applied last.
    #[config(default = "Activation::Identity")]
    pub activation: Activation,
    /// Added to the variance.
    #[config(default = 1e-5)]
    pub epsilon: f64,
}

/// `activation(norm(x) + residual)`, for batches too small for [`BatchNorm`](super::BatchNorm). It
/// keeps what that keeps.
#[derive(Module, Debug)]
pub struct GroupNorm {
    /// `[channels]`
    pub weight: Param<Tensor<1>>,
    /// `[channels]`
    pub bias: Param<Tensor<1>>,
    groups: usize,
    #[module(skip)]
    activation: Activation,
    epsilon: f64,
}

impl GroupNormConfig {
    /// Instance normalisation: a group for each channel.
    pub fn instance(channels: usize) -> Self {
        Self::new(channels, channels)
    }

    /// Creates the layer.
    pub fn init(&self, device: &Device) -> GroupNorm {
        let Self {
            groups, channels, ..
        } = *self;
        assert!(
            channels.is_multiple_of(groups),
            "{groups} groups do not divide {channels} channels"
        );
        GroupNorm {
            weight: Initializer::Ones.init([channels], device),
            bias: Initializer::Zeros.init([channels], device),
            groups,
            activation: self.activation,
            epsilon: self.epsilon,
        }
    }
}

impl GroupNorm {
    /// Normalises `[batch, channels, ..]`, then applies the activation.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.normalise(input, None)
    }

    /// As [`forward`](Self::forward), with `residual` added before the activation.
    pub fn forward_add<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> Tensor<D> {
        self.normalise(input, Some(residual))
    }
}

impl Normaliser for GroupNorm {
    fn parts(&self) -> ([Tensor<1>; 2], Activation) {
        ([self.weight.val(), self.bias.val()], self.activation)
    }

    fn table(
        &self,
        x: &Raw,
        [weight, bias]: [Raw; 2],
        _: bool,
    ) -> (
        Columns,
        Raw,
        impl FnOnce(Partial, &Raw) -> [Raw; 3] + Send + 'static,
    ) {
        let columns = Columns::split(x, x.shape()[0]);
        let Columns {
            segments,
            rows,
            channels,
        } = columns;
        let groups = Groups {
            samples: segments,
            channels,
            size: channels / self.groups,
            rows: rows as f32,
            epsilon: self.epsilon as f32,
        };
        let [sums, squares] = columns.moments(x, true).both();
        let pivots = Block::new(
            &[segments, rows, channels],
            1,
            columns.pivot()..columns.pivot() + 1,
        );
        let pivots = pivots.read(x).dense(DType::F32);
        let table = groups.table([&sums, &squares, &pivots, &weight, &bias]);
        (columns, table, move |sums: Partial, table: &Raw| {
            groups.backward(sums.both(), &weight, table)
        })
    }
}

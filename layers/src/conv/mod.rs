//! Convolution in two and three dimensions.

mod cpu;
mod depthwise;
pub(crate) mod geometry;
mod pairs;
pub(crate) mod product;
mod strips;
mod tiled;
mod transposed;

use burn::config::Config;
use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};

use crate::activation::Activation;
use crate::autodiff::Op;
use crate::window::{Slide, Window};
use crate::{Channels, affine, initial, shape};
use geometry::Geometry;
use product::Product;
pub use transposed::{ConvTranspose, ConvTransposeConfig};

/// Configures a [`Conv`]. Its sizes are the same along each spatial dimension, unless `strides` is set.
#[derive(Config, Debug)]
pub struct ConvConfig {
    /// Channels of the input.
    pub in_channels: usize,
    /// Channels of the output.
    pub out_channels: usize,
    /// The side of the kernel.
    pub kernel: usize,
    /// The step between two outputs.
    #[config(default = 1)]
    pub stride: usize,
    /// The stride of each spatial dimension, outermost first, in place of `stride`.
    pub strides: Option<Vec<usize>>,
    /// Zeros added on each side.
    #[config(default = 0)]
    pub padding: usize,
    /// The step between two taps of the kernel.
    #[config(default = 1)]
    pub dilation: usize,
    /// Groups of channels that are convolved apart.
    #[config(default = 1)]
    pub groups: usize,
    /// Whether to add a bias, which starts at zero.
    #[config(default = false)]
    pub bias: bool,
    /// Applied after the bias.
    #[config(default = "Activation::Identity")]
    pub activation: Activation,
    /// How the weights start.
    #[config(default = "Initializer::KaimingNormal { gain: 2f64.sqrt(), fan_out_only: true }")]
    pub initializer: Initializer,
}

/// A convolution over tensors of rank `D`. It keeps its input, or less where the layer before can
/// rebuild that.
#[derive(Module, Debug)]
pub struct Conv<const D: usize> {
    /// `[out_channels, in_channels / groups, kernel, ..]`
    pub weight: Param<Tensor<D>>,
    /// `[out_channels]`
    pub bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    strides: [usize; 3],
    padding: usize,
    dilation: usize,
    groups: usize,
    #[module(skip)]
    activation: Activation,
}

/// A convolution over `[batch, channels, height, width]`.
pub type Conv2d = Conv<4>;
/// A convolution over `[batch, channels, depth, height, width]`.
pub type Conv3d = Conv<5>;

impl ConvConfig {
    /// Creates the layer.
    pub fn init<const D: usize>(&self, device: &Device) -> Conv<D> {
        let Self { groups, .. } = *self;
        let channels = [self.out_channels, self.in_channels];
        assert!(
            channels.iter().all(|count| count.is_multiple_of(groups)),
            "{groups} groups do not divide {} and {} channels",
            self.in_channels,
            self.out_channels
        );
        let mut shape = [self.kernel; D];
        shape[..2].copy_from_slice(&[self.out_channels, self.in_channels / groups]);
        let taps = self.kernel.pow(D as u32 - 2);
        let [fan_out, fan_in] = channels.map(|count| Some(count / groups * taps));
        let weight = initial::weight(&self.initializer, shape, [fan_in, fan_out], device);
        let bias = || Initializer::Zeros.init([self.out_channels], device);
        Conv {
            weight: weight.init_mapper(relayout).load_mapper(relayout),
            bias: self.bias.then(bias),
            strides: expand_sizes::<D>("strides", self.strides.as_deref(), self.stride),
            padding: self.padding,
            dilation: self.dilation,
            groups,
            activation: self.activation,
        }
    }
}

/// Returns the `sizes` of the spatial dimensions of rank `D`, filled up with `default`.
fn expand_sizes<const D: usize>(name: &str, sizes: Option<&[usize]>, default: usize) -> [usize; 3] {
    let mut expanded = [default; 3];
    if let Some(sizes) = sizes {
        assert!(
            sizes.len() == D - 2,
            "expected `{name}` for {} spatial dimensions, got {sizes:?}",
            D - 2
        );
        expanded[..D - 2].copy_from_slice(sizes);
    }
    expanded
}

/// Stores a weight channels-last, which saves a copy in each pass.
fn relayout<const D: usize>(weight: Tensor<D>) -> Tensor<D> {
    let (mut op, require_grad) = (Op::new(), weight.is_require_grad());
    let (weight, _) = op.input(weight);
    let dtype = weight.dtype();
    let weight = op.constant(weight.channels_last(dtype).channels_first());
    weight.into_tensor().set_require_grad(require_grad)
}

impl<const D: usize> Conv<D> {
    /// From `[batch, in_channels, ..]` to `[batch, out_channels, ..]`.
    pub fn forward(&self, input: Tensor<D>) -> Tensor<D> {
        self.finish(convolve(
            input,
            self.weight.val(),
            self.slides(),
            self.groups,
            None,
        ))
    }

    /// As [`forward`](Self::forward) on the two inputs joined along their channels, without the
    /// joined copy: each meets its own part of the weight.
    ///
    /// # Panics
    /// If the convolution has groups.
    pub fn forward_joined(&self, first: Tensor<D>, second: Tensor<D>) -> Tensor<D> {
        assert_eq!(
            self.groups, 1,
            "a grouped convolution needs its input in one piece"
        );
        let (split, channels) = (first.dims()[1], self.weight.dims()[1]);
        let part = |input, range, addend| {
            convolve(
                input,
                shape::narrow(self.weight.val(), 1, range),
                self.slides(),
                1,
                addend,
            )
        };
        self.finish(part(
            second,
            split..channels,
            Some(part(first, 0..split, None)),
        ))
    }

    fn slides(&self) -> [Slide; 3] {
        self.strides.map(|stride| Slide {
            stride,
            padding: self.padding,
            dilation: self.dilation,
        })
    }

    fn finish(&self, output: Tensor<D>) -> Tensor<D> {
        let bias = self.bias.as_ref().map(Param::val);
        affine::shift(output, Channels::Second, bias, None, self.activation)
    }
}

pub(crate) fn convolve<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<D>,
    slides: impl Into<[Slide; 3]>,
    groups: usize,
    addend: Option<Tensor<D>>,
) -> Tensor<D> {
    let (x, w) = (input.dims(), weight.dims());
    assert_eq!(
        x[1],
        w[1] * groups,
        "an input of shape {x:?} has the wrong number of channels for this convolution"
    );
    let window = Window::new(&x[2..], &w[2..], slides);
    let geometry = Geometry {
        batch: x[0],
        in_channels: x[1],
        out_channels: w[0],
        groups,
        window,
    };
    let product = Product {
        geometry: geometry.simplified(),
        channels: Channels::Second,
        transposed: false,
    };
    product.apply(input, weight, &window.output_shape(&x, w[0]), None, addend)
}

//! Transposed convolution, which enlarges.

use burn::config::Config;
use burn::module::{Initializer, Module, Param};
use burn::tensor::{Device, Tensor};

use super::{expand_sizes, geometry::Geometry, product::Product, relayout};
use crate::window::{Slide, Window};
use crate::{Channels, initial};

/// Configures a [`ConvTranspose`]. Its sizes are the same along each spatial dimension, unless
/// `kernels` or `strides` is set.
#[derive(Config, Debug)]
pub struct ConvTransposeConfig {
    /// Channels of the input.
    pub in_channels: usize,
    /// Channels of the output.
    pub out_channels: usize,
    /// The side of the kernel.
    pub kernel: usize,
    /// The step in the output for one in the input.
    pub stride: usize,
    /// The kernel size of each spatial dimension, outermost first, in place of `kernel`.
    pub kernels: Option<Vec<usize>>,
    /// The stride of each spatial dimension, in place of `stride`.
    pub strides: Option<Vec<usize>>,
    /// Pixels taken off each side of the output.
    #[config(default = 0)]
    pub padding: usize,
    /// Whether to add a bias, which starts at zero.
    #[config(default = true)]
    pub bias: bool,
}

/// A transposed convolution over tensors of rank `D`.
#[derive(Module, Debug)]
pub struct ConvTranspose<const D: usize> {
    /// `[in_channels, out_channels, kernel, ..]`
    pub weight: Param<Tensor<D>>,
    /// `[out_channels]`
    pub bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    strides: [usize; 3],
    padding: usize,
}

impl ConvTransposeConfig {
    /// Creates the layer.
    pub fn init<const D: usize>(&self, device: &Device) -> ConvTranspose<D> {
        let kernels = expand_sizes::<D>("kernels", self.kernels.as_deref(), self.kernel);
        let strides = expand_sizes::<D>("strides", self.strides.as_deref(), self.stride);
        let mut shape = [0; D];
        shape[2..].copy_from_slice(&kernels[..D - 2]);
        shape[..2].copy_from_slice(&[self.in_channels, self.out_channels]);
        let taps = (0..D - 2).map(|axis| kernels[axis].div_ceil(strides[axis]));
        let reads = self.in_channels * taps.product::<usize>();
        let std = (reads as f64).powf(-0.5);
        let normal = Initializer::Normal { mean: 0.0, std };
        let weight = initial::weight(&normal, shape, [None; 2], device);
        ConvTranspose {
            weight: weight.init_mapper(relayout).load_mapper(relayout),
            bias: self
                .bias
                .then(|| Initializer::Zeros.init([self.out_channels], device)),
            strides,
            padding: self.padding,
        }
    }
}

impl<const D: usize> ConvTranspose<D> {
    /// A side of `n` becomes `(n − 1) · stride + kernel − 2 · padding`.
    pub fn forward(&self, input: Tensor<D>) -> Tensor<D> {
        let (
            x,
            w,
            Self {
                strides, padding, ..
            },
        ) = (input.dims(), self.weight.dims(), self);
        assert_eq!(
            x[1], w[0],
            "an input of shape {x:?} has the wrong number of channels for this convolution"
        );
        let sides = (2..D)
            .map(|dim| ((x[dim] - 1) * strides[dim - 2] + w[dim]).saturating_sub(2 * padding));
        let sides: Vec<_> = sides.collect();
        let slides = strides.map(|stride| Slide {
            stride,
            padding: *padding,
            dilation: 1,
        });
        let product = Product {
            geometry: Geometry {
                batch: x[0],
                in_channels: w[1],
                out_channels: w[0],
                groups: 1,
                window: Window::new(&sides, &w[2..], slides),
            },
            channels: Channels::Second,
            transposed: true,
        };
        let shape = [&[x[0]], &sides[..], &[w[1]]].concat();
        let bias = self.bias.as_ref().map(Param::val);
        product.apply(input, self.weight.val(), &shape, bias, None)
    }
}

//! Which input pixel a sliding window reads, for convolutions and pools on every device.
//!
//! There are always three axes; an image has a depth of one. Pixels are numbered through the whole
//! batch, in memory order.

use cubecl::prelude::*;

/// Stands for a position in the padding, or between two strides.
pub(crate) const OUTSIDE: usize = u32::MAX as usize;

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    pub input: usize,
    pub output: usize,
    #[cube(comptime)]
    pub kernel: usize,
    #[cube(comptime)]
    pub stride: usize,
    #[cube(comptime)]
    pub padding: usize,
    #[cube(comptime)]
    pub dilation: usize,
}

#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub depth: Axis,
    pub height: Axis,
    pub width: Axis,
}

#[cube]
impl Axis {
    /// The input position that `tap` reads for `output`.
    pub fn source(&self, output: usize, tap: usize) -> usize {
        let padded = output * self.stride + tap * self.dilation;
        let mut source = OUTSIDE.runtime();
        if padded >= self.padding && padded < self.input + self.padding {
            source = padded - self.padding;
        }
        source
    }

    /// The output position for which `tap` reads `input`.
    pub fn target(&self, input: usize, tap: usize) -> usize {
        let mut target = OUTSIDE.runtime();
        if input + self.padding >= tap * self.dilation {
            let start = input + self.padding - tap * self.dilation;
            let output = start / self.stride;
            if output * self.stride == start && output < self.output {
                target = output;
            }
        }
        target
    }
}

#[cube]
impl Window {
    /// The input pixel that `tap` reads for the output pixel.
    pub fn source(&self, pixel: usize, tap: usize) -> usize {
        let x = self
            .width
            .source(pixel % self.width.output, tap % self.width.kernel);
        let row = self.source_row(pixel / self.width.output, tap / self.width.kernel);
        let mut source = OUTSIDE.runtime();
        if x != OUTSIDE && row != OUTSIDE {
            source = row * self.width.input + x;
        }
        source
    }

    /// The same for whole rows of pixels and of taps.
    pub fn source_row(&self, row: usize, tap_row: usize) -> usize {
        let plane = row / self.height.output;
        let y = self
            .height
            .source(row % self.height.output, tap_row % self.height.kernel);
        let z = self
            .depth
            .source(plane % self.depth.output, tap_row / self.height.kernel);
        let mut source = OUTSIDE.runtime();
        if y != OUTSIDE && z != OUTSIDE {
            source = (plane / self.depth.output * self.depth.input + z) * self.height.input + y;
        }
        source
    }

    /// The output pixel for which `tap` reads the input pixel.
    pub fn target(&self, pixel: usize, tap: usize) -> usize {
        let x = self
            .width
            .target(pixel % self.width.input, tap % self.width.kernel);
        let row = self.target_row(pixel / self.width.input, tap / self.width.kernel);
        let mut target = OUTSIDE.runtime();
        if x != OUTSIDE && row != OUTSIDE {
            target = row * self.width.output + x;
        }
        target
    }

    /// The same for whole rows of pixels and of taps.
    pub fn target_row(&self, row: usize, tap_row: usize) -> usize {
        let plane = row / self.height.input;
        let y = self
            .height
            .target(row % self.height.input, tap_row % self.height.kernel);
        let z = self
            .depth
            .target(plane % self.depth.input, tap_row / self.height.kernel);
        let mut target = OUTSIDE.runtime();
        if y != OUTSIDE && z != OUTSIDE {
            target = (plane / self.depth.input * self.depth.output + z) * self.height.output + y;
        }
        target
    }

    pub fn tap_rows(&self) -> usize {
        comptime![self.depth.kernel * self.height.kernel].runtime()
    }
}

/// How a window moves along an axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slide {
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl From<Slide> for [Slide; 3] {
    fn from(slide: Slide) -> Self {
        [slide; 3]
    }
}

impl Window {
    /// A single pixel that reads itself.
    pub const POINT: Self = {
        let axis = Axis {
            input: 1,
            output: 1,
            kernel: 1,
            stride: 1,
            padding: 0,
            dilation: 1,
        };
        Self {
            depth: axis,
            height: axis,
            width: axis,
        }
    };

    /// A window over one to three spatial dimensions, with one slide for all or one for each.
    pub fn new(input: &[usize], kernel: &[usize], slides: impl Into<[Slide; 3]>) -> Self {
        assert!(
            (1..=3).contains(&input.len()),
            "expected 1 to 3 spatial dimensions"
        );
        let mut axes = Self::POINT.axes();
        let given = input.iter().zip(kernel).zip(slides.into());
        let given = given.map(|((&size, &taps), slide)| {
            assert!(slide.stride > 0 && slide.dilation > 0 && taps > 0);
            let reach = (taps - 1) * slide.dilation + 1;
            let room = (size + 2 * slide.padding).checked_sub(reach);
            let room = room.unwrap_or_else(|| {
                panic!("an input of size {input:?} is smaller than its window of {kernel:?}")
            });
            Axis {
                input: size,
                output: room / slide.stride + 1,
                kernel: taps,
                stride: slide.stride,
                padding: slide.padding,
                dilation: slide.dilation,
            }
        });
        for (slot, axis) in axes[3 - input.len()..].iter_mut().zip(given) {
            *slot = axis;
        }
        let [depth, height, width] = axes;
        Self {
            depth,
            height,
            width,
        }
    }

    pub fn axes(&self) -> [Axis; 3] {
        [self.depth, self.height, self.width]
    }

    fn product(&self, of: fn(&Axis) -> usize) -> usize {
        self.axes().iter().map(of).product()
    }

    pub fn taps(&self) -> usize {
        self.product(|axis| axis.kernel)
    }

    /// Pixels in one input sample.
    pub fn inputs(&self) -> usize {
        self.product(|axis| axis.input)
    }

    /// Pixels in one output sample.
    pub fn outputs(&self) -> usize {
        self.product(|axis| axis.output)
    }

    /// Whether each output pixel reads just the input pixel of the same number.
    pub fn is_pointwise(&self) -> bool {
        let plain = |axis: &Axis| (axis.kernel, axis.stride, axis.padding) == (1, 1, 0);
        self.axes().iter().all(plain)
    }

    /// Whether its one place reads each pixel of a sample, in order.
    pub fn covers_input(&self) -> bool {
        let covers = |axis: &Axis| (axis.kernel, axis.padding) == (axis.input, 0);
        self.axes().iter().all(covers)
    }

    /// The channels-last shape of the output, given that of the input.
    pub fn output_shape(&self, input: &[usize], channels: usize) -> Vec<usize> {
        let spatial = self.axes().into_iter().skip(5 - input.len());
        let spatial = spatial.map(|axis| axis.output);
        [input[0]]
            .into_iter()
            .chain(spatial)
            .chain([channels])
            .collect()
    }

    pub fn launch(&self) -> WindowLaunch {
        let [depth, height, width] = self
            .axes()
            .map(|a| AxisLaunch::new(a.input, a.output, a.kernel, a.stride, a.padding, a.dilation));
        WindowLaunch::new(depth, height, width)
    }
}

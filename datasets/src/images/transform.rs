//! Pictures of any size to images of one size.

use fast_image_resize::FilterType;
use image::RgbImage;
use rand::{Rng, RngExt};

use super::resize::{resize, resize_like_pillow, resize_with_margins};
use super::window;
use crate::Error;

const MAX_SIZE: usize = 8192;

/// The resampling filter. Both antialias, as Pillow's do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interpolation {
    /// A triangle filter.
    Bilinear,
    /// A Catmull-Rom filter.
    Bicubic,
}

/// Which part of a picture is kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Crop {
    /// All of it, squeezed into the result.
    Whole,
    /// timm's evaluation transform: resize the shorter side to `floor(size / fraction)`, and cut
    /// out the middle.
    Center {
        /// The share of the shorter side that is kept (timm's `crop_pct`): above 0, at most 1.
        fraction: f32,
    },
    /// 80% to 100% of the area, squeezed as [`Whole`](Self::Whole) is, for pictures that frame their
    /// subject closely.
    Jitter,
    /// 35% to 100% of the area, at an aspect ratio from 3:4 to 4:3.
    Random {
        /// Whether to mirror half of the results. See [`ImageData::flippable`](crate::ImageData).
        flip: bool,
    },
}

/// The size of an image: the side of a square as a `usize`, or `[height, width]`.
pub trait ImageSize: Copy + Send + Sync + 'static {
    /// Returns `[height, width]`.
    fn to_shape(self) -> [usize; 2];
}

impl ImageSize for usize {
    fn to_shape(self) -> [usize; 2] {
        [self; 2]
    }
}

impl ImageSize for [usize; 2] {
    fn to_shape(self) -> [usize; 2] {
        self
    }
}

/// How a picture becomes a model's input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transform<S = usize> {
    /// The [size](ImageSize) of the result, with sides from 1 to 8192 pixels.
    pub size: S,
    /// Which part of the picture is kept.
    pub crop: Crop,
    /// How that part is resized.
    pub interpolation: Interpolation,
}

impl<S: ImageSize> Transform<S> {
    pub(crate) fn with_explicit_shape(self) -> Transform<[usize; 2]> {
        Transform {
            size: self.size.to_shape(),
            crop: self.crop,
            interpolation: self.interpolation,
        }
    }

    /// Fails if a field is out of range. The other methods count on this.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let mut sides = self.size.to_shape().into_iter();
        if let Some(side) = sides.find(|side| !(1..=MAX_SIZE).contains(side)) {
            let problem = format!("the size must be 1 to {MAX_SIZE}, not {side}");
            return Err(Error::Transform(problem));
        }
        match self.crop {
            Crop::Center { fraction } if !(fraction > 0.0 && fraction <= 1.0) => {
                let problem = format!("the crop fraction must be in (0, 1], not {fraction}");
                Err(Error::Transform(problem))
            }
            _ => Ok(()),
        }
    }

    /// The length of one result.
    pub(crate) fn bytes(&self) -> usize {
        3 * self.size.to_shape().iter().product::<usize>()
    }

    /// Returns the width and height of a result.
    pub(crate) fn dimensions(&self) -> [u32; 2] {
        let [height, width] = self.size.to_shape();
        [width as u32, height as u32]
    }

    /// Writes the transformed `image` to `out`, which is [`Self::bytes`] long. With
    /// `keep_elongated`, an elongated image is not cropped.
    pub(crate) fn apply(
        &self,
        image: &RgbImage,
        keep_elongated: bool,
        rng: &mut impl Rng,
        out: &mut [u8],
    ) -> Result<(), Error> {
        let (width, height) = image.dimensions();
        if width == 0 || height == 0 {
            return Err(Error::transform("a picture has no pixels"));
        }
        let sides = [width, height].map(f64::from);
        let filter = match self.interpolation {
            Interpolation::Bilinear => FilterType::Bilinear,
            Interpolation::Bicubic => FilterType::CatmullRom,
        };
        let dimensions = self.dimensions();
        let output = dimensions.map(f64::from);
        let keeps_whole = keep_elongated && window::is_elongated(sides, output);
        match (self.crop, keeps_whole) {
            (Crop::Whole, _) | (Crop::Center { .. }, true) => {
                resize(image, window::whole(sides), filter, dimensions, out)
            }
            (Crop::Jitter | Crop::Random { .. }, true) => {
                let margins = dimensions.map(|side| window::sample_margins(side, rng));
                resize_with_margins(image, margins, filter, dimensions, out)
            }
            (Crop::Center { fraction }, false) => {
                let window = window::center(sides, output, fraction);
                resize_like_pillow(image, window, filter, dimensions, out)
            }
            (Crop::Jitter, false) => {
                resize(image, window::jitter(sides, rng), filter, dimensions, out)
            }
            (Crop::Random { .. }, false) => {
                let window = window::random(sides, output[0] / output[1], rng);
                resize(image, window, filter, dimensions, out)
            }
        }?;
        if self.crop == (Crop::Random { flip: true }) {
            self.flip_randomly(rng, out);
        }
        Ok(())
    }

    /// Mirrors a result horizontally, with probability 0.5.
    pub(crate) fn flip_randomly(&self, rng: &mut impl Rng, result: &mut [u8]) {
        if rng.random() {
            let ([_, width], (pixels, _)) = (self.size.to_shape(), result.as_chunks_mut::<3>());
            pixels.chunks_exact_mut(width).for_each(<[_]>::reverse);
        }
    }
}

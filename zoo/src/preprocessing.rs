//! How a model expects its pictures.

use serde::{Deserialize, Serialize};
use smolder_layers::Normalization;

use crate::Sizes;

pub(crate) const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
pub(crate) const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];

/// How pictures are resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interpolation {
    /// Linear along each axis.
    Bilinear,
    /// Cubic along each axis.
    Bicubic,
}

/// The values that become 0 and 255 in an image of more than 8 bits a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PixelRange {
    /// 0 to 65535 for unsigned 16-bit samples, and 0 to 1 for all others.
    #[default]
    Nominal,
    /// The smallest bit depth that holds the image's values, or else their own range.
    PerImage,
    /// One `[min, max]` for each sample type, and [`Self::PerImage`] for a type that has none.
    Fixed {
        /// For unsigned 16-bit samples.
        uint16: Option<[f32; 2]>,
        /// For floats, and for signed or wider integers.
        float: Option<[f32; 2]>,
    },
}

/// From a picture to a model's input, as its pretrained weights were evaluated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    /// The longest side of the input. See [`Metadata::shape`](crate::Metadata::shape).
    pub size: usize,
    /// The share of the shorter side that is kept, or `None` to squeeze in the whole picture.
    pub crop: Option<f32>,
    /// The filter for resizing.
    pub interpolation: Interpolation,
    /// From bytes to the input's values.
    pub normalization: Normalization,
    /// Whether the middle of each picture is first given the same brightness and contrast.
    pub auto_contrast: bool,
    /// Whether an image with an aspect ratio over 1.6 is resized whole, despite `crop`.
    #[serde(default)]
    pub keep_elongated: bool,
    /// Whether a transparent image is composited on a contrasting background. If not, alpha is
    /// dropped.
    #[serde(default)]
    pub composite_alpha: bool,
    /// How samples of more than 8 bits are scaled.
    #[serde(default)]
    pub pixel_range: PixelRange,
}

impl Preprocessing {
    /// Composites alpha, and scales each image by its own bit depth. That suits weights whose
    /// training images were all opaque and 8-bit, such as published ones.
    #[must_use]
    pub fn with_adaptive_decoding(self) -> Self {
        Self {
            composite_alpha: true,
            pixel_range: PixelRange::PerImage,
            ..self
        }
    }

    /// Checks that the fields are in range, and agree with the model's `sizes`.
    pub(crate) fn validate(&self, Sizes { size, channels, .. }: Sizes) -> Result<(), String> {
        let Normalization { mean, deviation } = &self.normalization;
        if self.size != size {
            return Err(format!(
                "the preprocessing has size {}, but the model has {size}",
                self.size
            ));
        }
        if let Some(crop) = self.crop.filter(|&crop| !(crop > 0.0 && crop <= 1.0)) {
            return Err(format!(
                "the crop fraction is {crop}, expected above 0 and at most 1"
            ));
        }
        if let PixelRange::Fixed { uint16, float } = self.pixel_range
            && let Some([min, max]) = uint16
                .into_iter()
                .chain(float)
                .find(|[min, max]| min >= max)
        {
            return Err(format!(
                "the pixel range is {min} to {max}, expected a minimum below the maximum"
            ));
        }
        let is_valid = [mean.len(), deviation.len()] == [channels; 2]
            && mean.iter().all(|value| value.is_finite())
            && deviation.iter().all(|value| value.is_normal());
        is_valid.then_some(()).ok_or_else(|| {
            format!(
                "the mean {mean:?} and standard deviation {deviation:?} must have a finite value \
                 for each of {channels} channels, and no deviation of zero"
            )
        })
    }
}

/// A [`Preprocessing`] as a table's row has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipe {
    pub crop: Option<f32>,
    pub interpolation: Interpolation,
    /// Whether values go from −1 to 1, rather than by ImageNet's statistics.
    pub symmetric: bool,
}

impl Recipe {
    pub const fn bicubic(crop: f32) -> Self {
        Self {
            crop: Some(crop),
            interpolation: Interpolation::Bicubic,
            symmetric: false,
        }
    }

    pub const TORCHVISION: Self = Self {
        interpolation: Interpolation::Bilinear,
        ..Self::bicubic(0.875)
    };

    pub const SYMMETRIC: Self = Self {
        symmetric: true,
        ..Self::bicubic(0.9)
    };

    pub fn at(self, size: usize, channels: usize) -> Preprocessing {
        let (mean, deviation) = match self.symmetric || channels != 3 {
            true => (vec![0.5; channels], vec![0.5; channels]),
            false => (IMAGENET_MEAN.into(), IMAGENET_STD.into()),
        };
        Preprocessing {
            size,
            crop: self.crop,
            interpolation: self.interpolation,
            normalization: Normalization { mean, deviation },
            auto_contrast: false,
            keep_elongated: false,
            composite_alpha: false,
            pixel_range: PixelRange::Nominal,
        }
    }
}

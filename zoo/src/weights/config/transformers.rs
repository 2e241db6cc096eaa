//! The `config.json` and `preprocessor_config.json` of transformers' ViT and GPT-2.

use std::path::Path;

use serde::Deserialize;

use super::{ChannelValues, ClassNames, build_normalization, read_json, require_square};
use crate::weights::file::unreadable;
use crate::{Error, Interpolation, Metadata, PixelRange, Preprocessing};

/// The zoo's name for a `model_type` with these layers, hidden size and attention heads. The head
/// count does not show in any tensor's shape, so only the configuration can reveal a mismatch.
const MODELS: [(&str, [usize; 3], &str); 6] = [
    ("vit", [12, 192, 3], "vit_tiny_patch16_224"),
    ("vit", [12, 384, 6], "vit_small_patch16_224"),
    ("vit", [12, 768, 12], "vit_base_patch16_224"),
    ("gpt2", [12, 768, 12], "gpt2"),
    ("gpt2", [6, 768, 12], "distilgpt2"),
    ("gpt2", [4, 128, 4], "gpt_nano"),
];
/// The defaults of `ViTConfig` and `GPT2Config`.
const DEFAULT_DIMENSIONS: [usize; 3] = [12, 768, 12];

/// Pillow's codes for `resample`.
const BILINEAR: u8 = 2;
const BICUBIC: u8 = 3;

#[derive(Deserialize)]
pub(super) struct Config {
    model_type: String,
    #[serde(alias = "n_layer")]
    num_hidden_layers: Option<usize>,
    #[serde(alias = "n_embd")]
    hidden_size: Option<usize>,
    #[serde(alias = "n_head")]
    num_attention_heads: Option<usize>,
    image_size: Option<ImageSize>,
    id2label: Option<ClassNames>,
}

/// An absent field has the default of `ViTImageProcessor`.
#[derive(Default, Deserialize)]
struct ProcessorConfig {
    size: Option<ImageSize>,
    resample: Option<u8>,
    do_center_crop: Option<bool>,
    crop_size: Option<ImageSize>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<ChannelValues>,
    image_std: Option<ChannelValues>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum ImageSize {
    Square(usize),
    Rectangle { height: usize, width: usize },
    ShortestEdge { shortest_edge: usize },
}

impl ImageSize {
    fn to_side(self, field: &str) -> Result<usize, String> {
        match self {
            Self::Square(side)
            | Self::ShortestEdge {
                shortest_edge: side,
            } => Ok(side),
            Self::Rectangle { height, width } => require_square(field, height, width),
        }
    }
}

impl Config {
    /// Returns the zoo's name for the model, or else a description of it.
    pub fn find_model_name(&self) -> String {
        let given = [
            self.num_hidden_layers,
            self.hidden_size,
            self.num_attention_heads,
        ];
        let dimensions = std::array::from_fn(|i| given[i].unwrap_or(DEFAULT_DIMENSIONS[i]));
        let ([layers, hidden_size, heads], model_type) = (dimensions, self.model_type.as_str());
        let mut models = MODELS.iter().filter(|row| row.0 == model_type).peekable();
        if models.peek().is_none() {
            return format!("transformers' {model_type}");
        }
        match models.find(|row| row.1 == dimensions) {
            Some(row) => row.2.to_owned(),
            None => {
                format!("{model_type} ({layers} layers, hidden size {hidden_size}, {heads} heads)")
            }
        }
    }

    /// `file` is the path of this configuration.
    pub fn apply(self, metadata: &mut Metadata, file: &Path) -> Result<(), Error> {
        metadata.model = self.find_model_name();
        if self.model_type != "vit" {
            return Ok(());
        }
        if let Some(names) = self.id2label {
            metadata.classes = names.into_list(metadata.sizes.classes);
        }
        let size = self
            .image_size
            .map_or(Ok(224), |it| it.to_side("image_size"));
        let size = size.map_err(|cause| unreadable(file, cause))?;
        let file = file.with_file_name("preprocessor_config.json");
        let processor: ProcessorConfig = read_json(&file)?.unwrap_or_default();
        let preprocessing = processor.into_preprocessing(size, metadata.sizes.channels);
        let preprocessing = preprocessing.map_err(|cause| unreadable(&file, cause))?;
        metadata.sizes.size = preprocessing.size;
        metadata.preprocessing = Some(preprocessing);
        Ok(())
    }
}

impl ProcessorConfig {
    fn into_preprocessing(
        self,
        default_size: usize,
        channels: usize,
    ) -> Result<Preprocessing, String> {
        let resize = self.size.unwrap_or(ImageSize::Square(default_size));
        let side = resize.to_side("size")?;
        let crop_size = self.crop_size.filter(|_| self.do_center_crop == Some(true));
        let size = crop_size.map_or(Ok(side), |it| it.to_side("crop_size"))?;
        let crop = match resize {
            ImageSize::ShortestEdge { .. } if side >= size => Some(size as f32 / side as f32),
            _ if side == size => None,
            _ => {
                return Err(format!(
                    "a `crop_size` of {size} after a `size` of {side}x{side} is not supported: \
                     expected equal sizes, or a larger `shortest_edge`"
                ));
            }
        };
        let interpolation = match self.resample.unwrap_or(BILINEAR) {
            BILINEAR => Interpolation::Bilinear,
            BICUBIC => Interpolation::Bicubic,
            other => {
                return Err(format!(
                    "`resample` is {other}, expected {BILINEAR} (bilinear) or {BICUBIC} (bicubic)"
                ));
            }
        };
        let [mean, std] = match self.do_normalize {
            Some(false) => [0.0, 1.0].map(ChannelValues::Scalar),
            _ => {
                [self.image_mean, self.image_std].map(|it| it.unwrap_or(ChannelValues::Scalar(0.5)))
            }
        };
        let mut normalization = build_normalization(mean, std, channels);
        // `Normalization` always divides by 255, so another factor is folded into its values.
        let scale = match self.do_rescale {
            Some(false) => 255.0,
            _ => self
                .rescale_factor
                .map_or(1.0, |factor| (255.0 * factor) as f32),
        };
        for value in (normalization.mean.iter_mut()).chain(&mut normalization.deviation) {
            *value /= scale;
        }
        Ok(Preprocessing {
            size,
            crop,
            interpolation,
            normalization,
            auto_contrast: false,
            keep_elongated: false,
            composite_alpha: true,
            pixel_range: PixelRange::PerImage,
        })
    }
}

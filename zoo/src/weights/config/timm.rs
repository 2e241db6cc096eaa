//! timm's `config.json`, as `timm.models._hub.save_config_for_hf` writes it.

use serde::Deserialize;
use serde_json::Value;

use super::{ChannelValues, ClassNames, build_normalization, require_square};
use crate::preprocessing::{IMAGENET_MEAN, IMAGENET_STD};
use crate::{Interpolation, Metadata, PixelRange, Preprocessing};

#[derive(Deserialize)]
pub(super) struct Config {
    pub architecture: String,
    #[serde(alias = "labels")]
    label_names: Option<ClassNames>,
    #[serde(default)]
    model_args: Value,
    pretrained_cfg: Option<PretrainedConfig>,
}

/// An absent field has the default of timm's `PretrainedCfg`.
#[derive(Deserialize)]
struct PretrainedConfig {
    input_size: Option<[usize; 3]>,
    interpolation: Option<Interpolation>,
    crop_pct: Option<f32>,
    crop_mode: Option<String>,
    mean: Option<ChannelValues>,
    std: Option<ChannelValues>,
    label_names: Option<ClassNames>,
}

impl Config {
    pub fn parse(json: &Value) -> serde_json::Result<Self> {
        let mut config = Self::deserialize(json)?;
        // Early versions of timm wrote these fields at the top level.
        if config.pretrained_cfg.is_none() && json.get("input_size").is_some() {
            config.pretrained_cfg = Some(PretrainedConfig::deserialize(json)?);
        }
        Ok(config)
    }

    pub fn apply(self, metadata: &mut Metadata) -> Result<(), String> {
        // A name outside the zoo may be a variant with the same tensors, such as a ViT at 384 pixels.
        if let Ok(entry) = crate::find(&self.architecture) {
            entry.name.clone_into(&mut metadata.model);
        }
        let (mut config, sizes) = (self.pretrained_cfg, &mut metadata.sizes);
        if let Some(names) = (self.label_names).or_else(|| config.as_mut()?.label_names.take()) {
            metadata.classes = names.into_list(sizes.classes);
        }
        let Some(config) = config else {
            return Ok(());
        };
        let image_size = &self.model_args["img_size"];
        sizes.size = match (
            usize::deserialize(image_size),
            <[usize; 2]>::deserialize(image_size),
            config.input_size,
        ) {
            (Ok(size), ..) => size,
            (_, Ok([height, width]), _) => require_square("img_size", height, width)?,
            (.., Some([_, height, width])) => require_square("input_size", height, width)?,
            _ => 224,
        };
        let crop_pct = config.crop_pct.unwrap_or(0.875);
        let crop = match config.crop_mode.as_deref().unwrap_or("center") {
            "center" => Some(crop_pct),
            "squash" if crop_pct == 1.0 => None,
            mode => {
                return Err(format!(
                    "`crop_mode` {mode} with `crop_pct` {crop_pct} is not supported: \
                     expected center, or squash with 1.0"
                ));
            }
        };
        metadata.preprocessing = Some(Preprocessing {
            size: sizes.size,
            crop,
            interpolation: config.interpolation.unwrap_or(Interpolation::Bicubic),
            normalization: build_normalization(
                (config.mean).unwrap_or(ChannelValues::List(IMAGENET_MEAN.into())),
                (config.std).unwrap_or(ChannelValues::List(IMAGENET_STD.into())),
                sizes.channels,
            ),
            auto_contrast: false,
            keep_elongated: false,
            composite_alpha: true,
            pixel_range: PixelRange::PerImage,
        });
        Ok(())
    }
}

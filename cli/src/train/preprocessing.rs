//! Chooses the input shape and the preprocessing of a classifier's run, and describes them.

use anyhow::{Result, anyhow};
use smolder_datasets::{ImageData, ImageStatistics};
use smolder_zoo::{Entry, PixelRange, Preprocessing};

use super::start::Start;
use super::{Augment, Flags};
use crate::flags::format_shape;
use crate::pictures::to_loader_range;

/// A default shape is at most this many times longer than it is wide.
const MAX_ASPECT_RATIO: f64 = 16.0;

/// Parses the value of `--pixel-range`.
pub(super) fn parse_pixel_range(text: &str) -> Result<PixelRange, &'static str> {
    if text.eq_ignore_ascii_case("per-image") {
        return Ok(PixelRange::PerImage);
    }
    let parse = |text: &str| text.trim().parse().ok().filter(|it: &f32| it.is_finite());
    match text.split_once(',').map(|(min, max)| [min, max].map(parse)) {
        Some([Some(min), Some(max)]) if min < max => Ok(PixelRange::Fixed {
            uint16: Some([min, max]),
            float: Some([min, max]),
        }),
        _ => Err("expected per-image, or MIN,MAX with MIN below MAX, such as 0,4095"),
    }
}

/// Returns the input shape that applies without `--image-size`.
pub(super) fn choose_default_shape(
    flags: &Flags,
    start: &Start,
    images: &ImageData,
    statistics: &ImageStatistics,
) -> Vec<usize> {
    let entry = flags.step.model;
    if flags.start.weights.is_some() {
        return start.metadata.input_shape(entry.axes);
    }
    let native_size = images.native_size.filter(|_| !flags.start.is_given());
    let side = native_size.unwrap_or(start.metadata.sizes.size);
    match statistics.elongated_aspect_ratio() {
        Some(aspect_ratio) => fit_shape(entry, side, aspect_ratio),
        None => vec![side.max(entry.least_size); 2],
    }
}

/// Returns a shape with about the area of a square of `side`, and `aspect_ratio` (width / height).
fn fit_shape(entry: &Entry, side: usize, aspect_ratio: f64) -> Vec<usize> {
    // A ViT's patches and TrafficNet's pools ignore the remainder of a side.
    let multiple = if side < 64 { 8 } else { 16 };
    let stretch = (aspect_ratio.clamp(1.0 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO)).sqrt();
    let round = |length: f64| (length / multiple as f64).round().max(1.0) as usize * multiple;
    let lengths = [side as f64 / stretch, side as f64 * stretch];
    lengths.map(|it| round(it).max(entry.least_size)).into()
}

/// Returns a resumed run's own preprocessing. A new run takes that of its initial weights or else
/// `default`, and adapts it to the data.
pub(super) fn choose_preprocessing(
    flags: &Flags,
    start: &Start,
    default: Preprocessing,
    statistics: &ImageStatistics,
) -> Result<Preprocessing> {
    if let Some(stored) = start
        .resumed
        .as_ref()
        .and_then(|run| run.preprocessing.clone())
    {
        return Ok(stored);
    }
    let size = default.size;
    let inherited = start.metadata.preprocessing.clone();
    let inherited = inherited.unwrap_or_else(|| default.with_adaptive_decoding());
    let pixel_range = match flags.pixel_range {
        Some(range) => range,
        None => measure_range(statistics, inherited.pixel_range)?,
    };
    Ok(Preprocessing {
        size,
        crop: (inherited.crop).filter(|_| flags.augment != Some(Augment::None)),
        keep_elongated: true,
        composite_alpha: true,
        pixel_range,
        ..inherited
    })
}

fn measure_range(statistics: &ImageStatistics, inherited: PixelRange) -> Result<PixelRange> {
    let measured = statistics.measure_range(to_loader_range(inherited));
    let measured = measured.map_err(|error| {
        anyhow!(
            "{error}: pass --pixel-range per-image if the set mixes bit depths, or \
             --pixel-range MIN,MAX to choose one range"
        )
    })?;
    Ok(match measured {
        smolder_datasets::PixelRange::Fixed { uint16, float } => {
            PixelRange::Fixed { uint16, float }
        }
        _ => PixelRange::PerImage,
    })
}

/// Returns the line that `train` prints.
pub(super) fn describe_preprocessing(
    preprocessing: &Preprocessing,
    shape: &[usize],
    flip: bool,
) -> String {
    let is_gray = preprocessing.normalization.mean.len() == 1;
    let color = if is_gray { "gray" } else { "RGB" };
    let mut parts = vec![format!("image size {} in {color}", format_shape(shape))];
    parts.push(match (preprocessing.crop, preprocessing.keep_elongated) {
        (None, _) => "whole images".to_owned(),
        (Some(fraction), false) => format!("center crop {fraction}"),
        (Some(fraction), true) => format!("center crop {fraction} (elongated images whole)"),
    });
    if let PixelRange::Fixed { uint16, float } = preprocessing.pixel_range {
        for (name, range) in [("16-bit", uint16), ("float", float)] {
            parts.extend(range.map(|[min, max]| format!("{name} values from {min} to {max}")));
        }
    }
    parts.extend((preprocessing.auto_contrast).then(|| "auto-contrast".to_owned()));
    parts.push(
        if flip {
            "mirrored at random"
        } else {
            "not mirrored"
        }
        .to_owned(),
    );
    format!("preprocessing: {}", parts.join(", "))
}

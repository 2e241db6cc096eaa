//! Pictures, loaded as a model's preprocessing asks.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, ensure};
use burn::tensor::TensorData;
use smolder_datasets::{
    Crop, Decoding, ImageData, ImageOptions, Images, Interpolation, Loader, Order, PixelRange,
    SplitMode, Transform,
};
use smolder_training::ImageClassification;
use smolder_zoo::{Classifier, Preprocessing};

use crate::flags::{InferenceFlags, naming_the_flag};
use crate::weights::Trained;

const SHAPES: &str = "builtin:shapes";

pub fn is_built_in(path: &Path) -> bool {
    path.to_string_lossy().starts_with("builtin:")
}

/// The data set at `path`, or the built-in one.
pub fn open(path: &Path, options: &ImageOptions, mode: SplitMode) -> Result<ImageData> {
    if !is_built_in(path) {
        return Ok(ImageData::open_split(path, options, mode)?);
    }
    ensure!(
        path == Path::new(SHAPES),
        "--data: the only built-in data set is {SHAPES}"
    );
    let shapes = ImageData::shapes(options.seed);
    ensure!(
        options
            .classes
            .iter()
            .all(|classes| *classes == shapes.classes),
        "--data: {SHAPES} has other classes than the run"
    );
    Ok(shapes)
}

/// Converts the shape of a classifier's input, which has two axes.
fn to_image_shape(shape: &[usize]) -> [usize; 2] {
    [shape[0], shape[1]]
}

/// Converts the zoo's stored range to the loader's.
pub fn to_loader_range(range: smolder_zoo::PixelRange) -> PixelRange {
    match range {
        smolder_zoo::PixelRange::Nominal => PixelRange::Nominal,
        smolder_zoo::PixelRange::PerImage => PixelRange::PerImage,
        smolder_zoo::PixelRange::Fixed { uint16, float } => PixelRange::Fixed { uint16, float },
    }
}

pub fn task(
    preprocessing: &Preprocessing,
    shape: &[usize],
) -> ImageClassification<Classifier, [usize; 2]> {
    ImageClassification::new(
        Classifier::forward,
        to_image_shape(shape),
        preprocessing.normalization.clone(),
    )
}

/// In order, and with the crop that the model is evaluated with.
pub fn for_evaluation(
    images: &Images,
    preprocessing: &Preprocessing,
    shape: &[usize],
    batch_size: NonZeroUsize,
) -> Loader {
    let crop = preprocessing
        .crop
        .map_or(Crop::Whole, |fraction| Crop::Center { fraction });
    loader(
        images,
        preprocessing,
        shape,
        crop,
        batch_size,
        Order::Sequential,
    )
}

pub fn loader(
    images: &Images,
    preprocessing: &Preprocessing,
    shape: &[usize],
    crop: Crop,
    batch_size: NonZeroUsize,
    order: Order,
) -> Loader {
    let interpolation = match preprocessing.interpolation {
        smolder_zoo::Interpolation::Bilinear => Interpolation::Bilinear,
        smolder_zoo::Interpolation::Bicubic => Interpolation::Bicubic,
    };
    let transform = Transform {
        size: to_image_shape(shape),
        crop,
        interpolation,
    };
    let grey = preprocessing.normalization.mean.len() == 1;
    let images = images.clone().with_decoding(Decoding {
        composite_alpha: preprocessing.composite_alpha,
        range: to_loader_range(preprocessing.pixel_range),
    });
    Loader::new(images, transform, batch_size, order)
        .with_keep_elongated(preprocessing.keep_elongated)
        .with_grey(grey)
        .with_auto_contrast(preprocessing.auto_contrast)
}

/// Hands each batch's logits and labels to `receive`, and returns the indices of the pictures that
/// they are for. Skipped files leave gaps among those.
pub fn classify(
    flags: &InferenceFlags,
    trained: &Trained,
    model: Classifier,
    images: &Images,
    mut receive: impl FnMut(Vec<TensorData>) -> Result<(), smolder_training::Error>,
) -> Result<Vec<usize>> {
    let (preprocessing, mut samples) = (trained.preprocessing(), Vec::new());
    let batch_size = flags.batch_size(trained.description.batch_size)?;
    let shape = trained.input_shape();
    let loader = for_evaluation(images, &preprocessing, &shape, batch_size).with_cache(0);
    let batches = loader.epoch(0).map(|batch| {
        let batch = batch?;
        samples.extend(batch.samples);
        Ok(ImageClassification::<Classifier>::batch(
            batch.pixels,
            &batch.labels,
        ))
    });
    let mut step = flags.step(model, task(&preprocessing, &shape))?;
    let done = step.infer(batches, |_, outputs| receive(outputs));
    done.map(|()| samples).map_err(naming_the_flag)
}

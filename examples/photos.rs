//! Fine-tunes ResNet-50 or ConvNeXt-tiny on two classes of photos at 224², in f32 and batches of
//! 128, inside 10 GiB: an 11 GB card, less what its driver takes.
//!
//! `cargo run --release --example photos -- FOLDER [resnet50|convnext_tiny] [WEIGHTS]`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use burn::tensor::Device;
use smolder_datasets::{Crop, ImageData, ImageOptions, Interpolation, Loader, Order, Transform};
use smolder_layers::device::{Choice, select};
use smolder_layers::memory::CountingAllocator;
use smolder_training::{
    Event, ImageClassification, Length, OptimizerConfig, Step, StepConfig, Trainer,
};
use smolder_zoo::{Classifier, Metadata, Sizes};

const BUDGET: &str = "10GiB";
const BATCH_SIZE: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const EPOCHS: NonZeroUsize = NonZeroUsize::new(10).unwrap();

/// Lets a run on the CPU be planned.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).context("name the data")?);
    let entry = smolder_zoo::find(&std::env::args().nth(2).unwrap_or("resnet50".into()))?;
    let weights = std::env::args_os()
        .nth(3)
        .map_or_else(|| entry.pretrained(true), |file| Ok(file.into()))?;
    let images = ImageData::open(&folder, &ImageOptions::default())?;
    let stored = entry.read_metadata(&weights)?;
    let sizes = Sizes {
        classes: images.classes.len(),
        size: stored.sizes.size,
        ..entry.sizes
    };
    let target = Metadata {
        classes: images.classes.clone(),
        ..Metadata::new(entry, sizes)
    };
    let model = entry.classifier(sizes, &Device::flex())?;
    let (model, _) = entry.load_for(model, &weights, &target)?;

    let preprocessing = (stored.preprocessing).filter(|_| stored.sizes.channels == sizes.channels);
    let preprocessing = preprocessing.unwrap_or_else(|| entry.preprocessing(sizes));
    let task =
        ImageClassification::new(Classifier::forward, sizes.size, preprocessing.normalization);
    let transform = |crop| Transform {
        size: sizes.size,
        crop,
        interpolation: Interpolation::Bicubic,
    };
    let (random, centre) = (Crop::Random { flip: true }, Crop::Center { fraction: 0.95 });
    let training = task.data(Loader::new(
        images.train,
        transform(random),
        BATCH_SIZE,
        Order::Shuffled { seed: 0 },
    ));
    let validation = task.data(Loader::new(
        images.val,
        transform(centre),
        BATCH_SIZE,
        Order::Sequential,
    ));

    // AdaBelief and f32 are the defaults.
    let config = StepConfig {
        memory: Some(BUDGET.parse()?),
        optimizer: OptimizerConfig::new().with_weight_decay(1e-6),
        ..StepConfig::default()
    };
    let mut step = Step::new(model, task, config, &select(Choice::Auto)?.device)?;
    Trainer::new(&mut step, Length::Epochs(EPOCHS), 3e-4)
        .on_event(|event, _| {
            if let Event::Evaluation { .. } = event {
                println!("{event}");
            }
            Ok(())
        })
        .fit(&training, &validation)?;
    Ok(())
}

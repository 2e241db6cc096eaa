//! Trains the 3D U-Net on 96³ patches with Nesterov momentum, in f32 and batches of two, inside
//! 3.25 GiB: a 4 GB card, less what its driver takes.
//!
//! `cargo run --release --example volumes -- FOLDER`, where it holds imagesTr/ and labelsTr/.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use smolder_datasets::{PatchAugment, PatchLoader, SegmentationData, SegmentationOptions};
use smolder_layers::device::{Choice, select};
use smolder_layers::memory::CountingAllocator;
use smolder_training::{
    Algorithm, Event, Length, OptimizerConfig, Segmentation, SlidingWindow, Step, StepConfig,
    Trainer,
};
use smolder_zoo::{UNet, UNetConfig};

const BUDGET: &str = "3.25GiB";
const SIDE: usize = 96;
const BATCH_SIZE: NonZeroUsize = NonZeroUsize::new(2).unwrap();
const EPOCHS: NonZeroUsize = NonZeroUsize::new(20).unwrap();

/// Lets a run on the CPU be planned.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).context("name the data")?);
    let data = SegmentationData::open(&folder, &SegmentationOptions::default())?;
    let preprocessing = data.estimate_preprocessing();
    println!("{preprocessing}");
    let data = data.with_preprocessing(&preprocessing)?;
    let (channels, classes) = (data.channels, data.labels.len());
    ensure!(data.axes == 3, "these are pictures, and not volumes");
    let model = UNetConfig::new(channels, classes).init(&Device::flex());

    let task = Segmentation::<_, 5, 4> {
        forward: UNet::forward,
    };
    let training = task.data(PatchLoader::new(
        data.train,
        SIDE,
        BATCH_SIZE,
        PatchAugment::Basic,
        0,
    )?);
    let validation = SlidingWindow {
        side: SIDE,
        batch_size: BATCH_SIZE,
        channels,
        classes,
    }
    .over(data.val);

    let config = StepConfig {
        memory: Some(BUDGET.parse()?),
        optimizer: OptimizerConfig::new().with_algorithm(Algorithm::Nesterov),
        ..StepConfig::default()
    };
    let mut step = Step::new(model, task, config, &select(Choice::Auto)?.device)?;
    Trainer::new(&mut step, Length::Epochs(EPOCHS), 0.02)
        .on_event(|event, _| {
            if let Event::Evaluation { .. } = event {
                println!("{event}");
            }
            Ok(())
        })
        .fit(&training, &validation)?;
    Ok(())
}

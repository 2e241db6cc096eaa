//! A generated data set, so that a first run needs no download.

use std::ops::Range;
use std::sync::Arc;

use burn_dataset::Dataset;
use image::{Rgb, RgbImage};
use rand::RngExt;

use crate::random::Stream;
use crate::{Error, ImageData, Images, LabelledImage, SplitSummary};

const SIDE: u32 = 32;
const TRAIN: usize = 1024;
const VAL: usize = 256;

/// Whether a shape covers a point, measured from its middle in units of its radius.
type Covers = fn(f32, f32) -> bool;

/// Each is its own mirror image, so that a flip keeps the label true.
const CLASSES: [(&str, Covers); 4] = [
    ("circle", |x, y| x.hypot(y) < 1.0),
    ("cross", |x, y| {
        x.abs().max(y.abs()) < 1.0 && x.abs().min(y.abs()) < 0.3
    }),
    ("square", |x, y| x.abs().max(y.abs()) < 1.0),
    ("triangle", |x, y| y < 1.0 && 2.0 * x.abs() < y + 1.0),
];

pub(super) fn generate(seed: u64) -> ImageData {
    let split = |samples| Images::new(Shapes { seed, samples });
    ImageData {
        classes: CLASSES.map(|(name, _)| name.to_owned()).into(),
        train: split(0..TRAIN),
        val: split(TRAIN..TRAIN + VAL),
        held_out: false,
        layout: "generated images".to_owned(),
        flippable: true,
        auto_contrast: false,
        native_size: Some(SIDE as usize),
        skipped: Vec::new(),
        split: Arc::default(),
        summary: SplitSummary {
            own_count: VAL,
            ..SplitSummary::default()
        },
    }
}

struct Shapes {
    seed: u64,
    samples: Range<usize>,
}

impl Dataset<LabelledImage, Error> for Shapes {
    fn get(&self, index: usize) -> Result<LabelledImage, Error> {
        assert!(index < self.len(), "no sample {index} in {}", self.len());
        let sample = self.samples.start + index;
        let label = sample % CLASSES.len();
        let (_, covers) = CLASSES[label];

        let mut rng = Stream::Shape { sample }.rng(self.seed);
        // Large and near the middle, so that a random crop shows enough of the outline.
        let radius: f32 = rng.random_range(7.0..11.0);
        let middle = [(); 2].map(|()| SIDE as f32 / 2.0 + rng.random_range(-3.0..3.0));
        let colour = [(); 3].map(|()| rng.random_range(96..192));
        let image = RgbImage::from_fn(SIDE, SIDE, |x, y| {
            let offset = |pixel: u32, middle: f32| (pixel as f32 + 0.5 - middle) / radius;
            let inside = covers(offset(x, middle[0]), offset(y, middle[1]));
            let base: [u8; 3] = if inside { colour } else { [0; 3] };
            Rgb(base.map(|level| level + rng.random_range(0..64)))
        });
        let label = label as u32;
        Ok(LabelledImage { image, label })
    }

    fn len(&self) -> usize {
        self.samples.len()
    }
}

//! The task of naming the class of a picture.

use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use smolder_datasets::{ImageBatch, ImageSize, Loader, Mix};
use smolder_layers::{Normalization, cross_entropy, trains_batch_norm, weighted_cross_entropy};

use super::{Batch, Inputs, Outputs, Shapes, Task};
use crate::{Data, Hits, Score};

/// Cross-entropy on images, which are uploaded as bytes and normalised on the device.
#[derive(Debug)]
pub struct ImageClassification<M, S = usize> {
    /// From `[batch, channels, height, width]` to `[batch, classes]` logits.
    pub forward: fn(&M, Tensor<4>) -> Tensor<2>,
    /// The [size](ImageSize) of an image: the side of a square, or `[height, width]`.
    pub size: S,
    /// From bytes to the model's input. It also gives the number of channels.
    pub normalization: Normalization,
    /// The share of a training target that is spread over all classes.
    pub label_smoothing: f32,
    /// How much each class counts in training, as in [`weighted_cross_entropy`], or empty for all
    /// alike. One that occurs as a label must weigh more than zero. Evaluation is not weighted.
    pub class_weights: Vec<f32>,
}

impl<M> ImageClassification<M> {
    /// A batch of `[samples, height, width, channels]` bytes and their classes.
    pub fn batch(pixels: Vec<u8>, labels: &[u32]) -> Batch {
        vec![Normalization::pack(pixels), classes(labels)]
    }
}

impl<M, S: ImageSize> ImageClassification<M, S> {
    /// With no label smoothing, and all classes alike.
    pub fn new(
        forward: fn(&M, Tensor<4>) -> Tensor<2>,
        size: S,
        normalization: Normalization,
    ) -> Self {
        Self {
            forward,
            size,
            normalization,
            label_smoothing: 0.0,
            class_weights: Vec::new(),
        }
    }

    /// The bytes of one picture.
    pub fn sample_bytes(&self) -> usize {
        let [height, width] = self.size.to_shape();
        height * width * self.normalization.mean.len()
    }

    /// Those of a [`batch`](ImageClassification::batch) of `samples`.
    pub fn shapes(&self, samples: usize) -> Shapes {
        let words = (samples * self.sample_bytes()).div_ceil(4);
        vec![([words].into(), DType::I32), ([samples].into(), DType::I32)]
    }

    /// The loader's pictures, which must be of this task's size and channels.
    pub fn data(&self, loader: Loader) -> Data {
        let sizes = loader.batch_sizes().into_iter();
        let shapes: Vec<_> = sizes
            .map(|samples| self.mixed_shapes(samples, loader.is_strong()))
            .collect();
        let pack = |ImageBatch {
                        pixels,
                        labels,
                        mixed,
                        ..
                    }| {
            let mut batch = ImageClassification::<()>::batch(pixels, &labels);
            if let Some(Mix { labels, share }) = mixed {
                batch.splice(1..1, [TensorData::from([share]), classes(&labels)]);
            }
            batch
        };
        let pack: fn(ImageBatch) -> Batch = pack;
        let stand_ins = loader.stand_ins();
        Data::new(shapes, move |epoch, first| {
            loader
                .epoch_from(epoch, first)
                .map(move |batch| batch.map(pack))
        })
        .with_stand_ins(stand_ins)
    }

    /// As [`shapes`](Self::shapes), or if `is_mixed` for a batch under mixup or cutmix, which has
    /// the weight and the labels of its second images before its own labels.
    pub fn mixed_shapes(&self, samples: usize, is_mixed: bool) -> Shapes {
        let mut shapes = self.shapes(samples);
        if is_mixed {
            shapes.splice(
                1..1,
                [([1].into(), DType::F32), ([samples].into(), DType::I32)],
            );
        }
        shapes
    }

    fn logits(&self, model: &M, pixels: Tensor<1, Int>, samples: usize, dtype: DType) -> Tensor<2> {
        let [height, width] = self.size.to_shape();
        (self.forward)(
            model,
            self.normalization
                .apply(pixels, [samples, height, width], dtype),
        )
    }
}

fn classes(labels: &[u32]) -> TensorData {
    TensorData::new(
        labels.iter().map(|&label| label as i32).collect(),
        [labels.len()],
    )
}

type Integers = Tensor<1, Int>;

/// Returns the packed pixels, the weight and the second labels of a mixed batch, and the labels.
fn take_inputs(inputs: &mut Inputs) -> (Integers, Option<(Tensor<1>, Integers)>, Integers) {
    let pixels = inputs.take();
    let mixed = (inputs.remaining() > 1).then(|| (inputs.take(), inputs.take()));
    (pixels, mixed, inputs.take())
}

impl<M: Module, S: ImageSize> Task<M> for ImageClassification<M, S> {
    fn loss(&self, model: &M, mut inputs: Inputs) -> Tensor<1> {
        let (pixels, mixed, labels) = take_inputs(&mut inputs);
        let logits = self.logits(model, pixels, labels.dims()[0], inputs.dtype());
        let loss = |logits, labels: Tensor<1, Int>| match &self.class_weights[..] {
            [] => cross_entropy(logits, labels, self.label_smoothing),
            weights => weighted_cross_entropy(logits, labels, weights, self.label_smoothing),
        };
        let Some((share, others)) = mixed else {
            return loss(logits, labels);
        };
        let own = loss(logits.clone(), labels);
        own.clone() + (loss(logits, others) - own) * share
    }

    /// A mixed batch is scored against its own labels.
    fn evaluate(&self, model: &M, mut inputs: Inputs) -> Outputs {
        let (pixels, _, labels) = take_inputs(&mut inputs);
        let logits = self.logits(model, pixels, labels.dims()[0], inputs.dtype());
        Outputs::default().with(logits).with(labels)
    }

    /// A mixed batch's second labels are its own in another order, so they weigh the same.
    fn weight(&self, batch: &Batch) -> f64 {
        let labels = batch.last().into_iter().flat_map(TensorData::iter::<i32>);
        let weight = |label| self.class_weights.get(label as usize).copied();
        labels
            .map(|label| weight(label).map_or(1.0, f64::from))
            .sum()
    }

    fn resized(&self, shapes: &Shapes, samples: usize) -> Option<Shapes> {
        Some(self.mixed_shapes(samples, shapes.len() > 2))
    }

    fn least_samples(&self, model: &M) -> usize {
        1 + usize::from(trains_batch_norm(model))
    }

    fn score(&self, outputs: Vec<TensorData>) -> Score {
        let [logits, labels] = outputs.try_into().expect("`evaluate` gives two tensors");
        let (values, samples) = (
            logits.iter::<f32>().collect::<Vec<_>>(),
            labels.num_elements(),
        );
        let mut classes = vec![Hits::default(); logits.shape()[1]];
        for (row, label) in values.chunks(classes.len()).zip(labels.iter::<i32>()) {
            // An unknown label makes the loss NaN.
            let Some(hits) = classes.get_mut(label as usize) else {
                continue;
            };
            let (before, rest) = row.split_at(label as usize);
            // A tie goes to the first class, as with an argmax.
            let rank = before.iter().filter(|&&other| other >= rest[0]).count()
                + rest.iter().filter(|&&other| other > rest[0]).count();
            hits.samples += 1;
            hits.top1 += usize::from(rank == 0);
            hits.top5 += usize::from(rank < 5);
        }
        let cpu = Device::flex();
        let logits = Tensor::<2>::from_data(logits.convert::<f32>(), &cpu);
        let loss = cross_entropy(logits, Tensor::<1, Int>::from_data(labels, &cpu), 0.0);
        Score {
            samples,
            loss_sum: loss.into_scalar::<f64>() * samples as f64,
            classes,
            ..Score::default()
        }
    }
}

//! The task of naming the class of each pixel or voxel.

use std::num::NonZeroUsize;

use burn::module::Module;
use burn::tensor::{DType, Int, Tensor, TensorData};
use smolder_datasets::{Case, Cases, Dataset, Dice, PatchLoader, PatchSize, Prediction, Windows};
use smolder_layers::dice_cross_entropy;

use super::{Inputs, Outputs, Shapes, Task, with_samples};
use crate::monitor::Monitor;
use crate::{Data, Error, Score, Step, Validation};

/// Dice loss plus cross-entropy. A batch is `[batch, channels, ..]` f32 of rank `D`, and
/// `[batch, ..]` i32 classes of rank `L`.
#[derive(Debug)]
pub struct Segmentation<M, const D: usize, const L: usize> {
    /// To `[batch, classes, ..]` logits.
    pub forward: fn(&M, Tensor<D>) -> Tensor<D>,
}

/// Returns the shape of rank `N` that has the `leading` dimensions, and then the sides of `patch`.
fn append_sides<const N: usize>(leading: &[usize], patch: PatchSize) -> [usize; N] {
    std::array::from_fn(|dim| {
        leading
            .get(dim)
            .copied()
            .unwrap_or_else(|| patch.0[3 + dim - N])
    })
}

impl<M, const D: usize, const L: usize> Segmentation<M, D, L> {
    /// Returns the shapes of a batch of patches of size `patch`.
    pub fn shapes(&self, samples: usize, channels: usize, patch: impl Into<PatchSize>) -> Shapes {
        let patch = patch.into();
        let values = append_sides::<D>(&[samples, channels], patch);
        let classes = append_sides::<L>(&[samples], patch);
        vec![(values.into(), DType::F32), (classes.into(), DType::I32)]
    }

    /// The loader's patches.
    pub fn data(&self, loader: PatchLoader) -> Data {
        let one = self.shapes(1, loader.channels(), loader.patch_size());
        let sizes = loader.batch_sizes().into_iter();
        let shapes: Vec<_> = sizes.map(|samples| with_samples(&one, samples)).collect();
        let stand_ins = loader.stand_ins();
        Data::new(shapes, move |epoch, first| {
            let one = one.clone();
            loader.epoch_from(epoch, first).map(move |batch| {
                let batch = batch?;
                let shapes = with_samples(&one, batch.samples);
                Ok::<_, smolder_datasets::Error>(vec![
                    TensorData::new(batch.values, shapes[0].0.clone()),
                    TensorData::new(batch.classes, shapes[1].0.clone()),
                ])
            })
        })
        .with_stand_ins(stand_ins)
    }
}

impl<M, const D: usize, const L: usize> Task<M> for Segmentation<M, D, L> {
    fn loss(&self, model: &M, mut inputs: Inputs) -> Tensor<1> {
        let logits = (self.forward)(model, inputs.take());
        dice_cross_entropy(logits, inputs.take::<L, Int>())
    }

    /// The loss, once for each sample. A sliding window comes without classes, and gets the logits.
    fn evaluate(&self, model: &M, mut inputs: Inputs) -> Outputs {
        let logits = (self.forward)(model, inputs.take());
        if inputs.remaining() == 0 {
            return Outputs::default().with(logits);
        }
        let samples = logits.dims()[0];
        let loss = dice_cross_entropy(logits, inputs.take::<L, Int>());
        Outputs::default().with(loss.expand([samples]))
    }

    fn resized(&self, shapes: &Shapes, samples: usize) -> Option<Shapes> {
        Some(with_samples(shapes, samples))
    }

    /// The training loss on patches. [`SlidingWindow`] judges whole cases.
    fn score(&self, outputs: Vec<TensorData>) -> Score {
        Score {
            samples: outputs[0].num_elements(),
            loss_sum: outputs[0].iter::<f64>().sum(),
            ..Score::default()
        }
    }
}

/// Segments a case of any size with overlapping patches. They are blended on the host, so the
/// device's memory does not grow with the case.
#[derive(Clone, Copy, Debug)]
pub struct SlidingWindow<S = usize> {
    /// The side of a patch, or anything else that converts to a [`PatchSize`].
    pub side: S,
    /// The patches in a batch.
    pub batch_size: NonZeroUsize,
    /// The model's input channels.
    pub channels: usize,
    /// The model's classes.
    pub classes: usize,
}

impl<S: Into<PatchSize> + Copy> SlidingWindow<S> {
    fn shapes<const D: usize>(&self) -> Shapes {
        let shape = append_sides::<D>(&[self.batch_size.get(), self.channels], self.side.into());
        vec![(shape.into(), DType::F32)]
    }

    /// Returns the class of each voxel of the case's file.
    pub fn predict<M: Module, const D: usize, const L: usize>(
        &self,
        step: &mut Step<M, Segmentation<M, D, L>>,
        case: &Case,
    ) -> Result<Prediction, Error> {
        self.predict_monitored(step, case, &mut Monitor::default())
    }

    fn predict_monitored<M: Module, const D: usize, const L: usize>(
        &self,
        step: &mut Step<M, Segmentation<M, D, L>>,
        case: &Case,
        monitor: &mut Monitor,
    ) -> Result<Prediction, Error> {
        let (found, wanted) = (
            [case.shape().len(), case.channels()],
            [D - 2, self.channels],
        );
        if found != wanted {
            let [found, wanted] = [found, wanted]
                .map(|[axes, channels]| format!("{axes} axes and {channels} channel(s)"));
            let file = case.file().display();
            return Err(Error::Data(
                format!("{file} has {found}, and the model takes {wanted}").into(),
            ));
        }
        let (windows, shape) = (
            Windows::new(case, self.side, self.batch_size)?,
            self.shapes::<D>().remove(0).0,
        );
        let mut blend = windows.blend(self.classes)?;
        let batches = windows
            .batches()
            .map(|values| Ok(vec![TensorData::new(values, shape.clone())]));
        step.infer::<Error>(batches, |_, mut outputs| {
            let logits = outputs.remove(0).convert::<f32>();
            let logits: &[f32] = logits.as_slice().expect("they were just made f32");
            let magnitudes = logits.iter().map(|logit| f64::from(logit.abs()));
            monitor.observe_batch(|| magnitudes.fold(0.0, f64::max))?;
            Ok(blend.add(logits)?)
        })?;
        Ok(blend.finish()?)
    }

    /// Judges a model by the Dice and the cross-entropy of each whole case.
    pub fn over(self, cases: Cases) -> WholeCases {
        let window = SlidingWindow {
            side: self.side.into(),
            batch_size: self.batch_size,
            channels: self.channels,
            classes: self.classes,
        };
        WholeCases(window, cases)
    }
}

/// A [`Validation`] from [`SlidingWindow::over`]. Several ranks take its cases in turn.
#[derive(Clone)]
pub struct WholeCases(SlidingWindow<PatchSize>, Cases);

impl<M: Module, const D: usize, const L: usize> Validation<M, Segmentation<M, D, L>>
    for WholeCases
{
    fn shapes(&self) -> Vec<Shapes> {
        vec![self.0.shapes::<D>()]
    }

    fn score(&self, step: &mut Step<M, Segmentation<M, D, L>>) -> Result<Score, Error> {
        self.score_monitored(step, &mut Monitor::default())
    }

    fn score_monitored(
        &self,
        step: &mut Step<M, Segmentation<M, D, L>>,
        monitor: &mut Monitor,
    ) -> Result<Score, Error> {
        let Self(window, cases) = self;
        let (mut dice, mut loss_sum) = (Dice::new(window.classes), 0.0);
        let own = (step.ranks().rank()..cases.len()).step_by(step.ranks().count());
        let outcome = own.clone().try_for_each(|number| {
            let case = cases.get(number)?;
            let prediction = window.predict_monitored(step, &case, monitor)?;
            dice.add(
                &prediction.classes,
                case.input_classes().unwrap_or_default(),
            );
            loss_sum += prediction.loss.unwrap_or_default();
            Ok(())
        });
        monitor.finish(outcome)?;
        Ok(Score {
            samples: own.len(),
            loss_sum,
            dice: Some(dice),
            ..Score::default()
        })
    }
}

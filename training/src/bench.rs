//! Times the step that training runs.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use burn::module::Module;
use burn::tensor::{DType, Device, Shape, TensorData};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};
use smolder_layers::backend::{KernelTime, profile};
use smolder_layers::ranks::Ranks;

use crate::tasks::{Batch, Shapes, Task, shared};
use crate::{Error, Step};

/// The steps that are timed together.
const ROUND: u32 = 5;
/// A step that takes longer is a round by itself.
const LONG: Duration = Duration::from_millis(100);

/// A batch of noise. Whole numbers in the shape of the last tensor are below `classes`, as labels and
/// tokens are. Others have any bits, as packed pixels do.
pub fn random_batch(shapes: &Shapes, classes: usize, seed: u64) -> Batch {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let tensor = |(shape, dtype): &(Shape, DType)| {
        let count = 0..shape.num_elements();
        if dtype.is_float() {
            let values = count.map(|_| random.random_range(-2.0..2.0f32));
            return TensorData::new(values.collect(), shape.clone());
        }
        let range = match shapes.last().is_some_and(|(last, _)| last == shape) {
            true => 0..classes as i32,
            false => i32::MIN..i32::MAX,
        };
        let values = count.map(|_| random.random_range(range.clone()));
        TensorData::new(values.collect(), shape.clone())
    };
    shapes.iter().map(tensor).collect()
}

/// A loader's threads would have each batch ready, so on a GPU a copy must cost nothing. On the CPU
/// the step frees its batch once it is read, as the plan expects, and so needs one of its own.
fn ready<'a>(batch: &'a Batch, device: &Device) -> Cow<'a, Batch> {
    match *device == Device::flex() {
        true => Cow::Borrowed(batch),
        false => Cow::Owned(batch.iter().cloned().map(shared).collect()),
    }
}

/// The median time of one step, where `take` takes so many.
fn median(
    ranks: &Ranks,
    rounds: usize,
    mut take: impl FnMut(u32) -> Result<(), Error>,
) -> Result<Duration, Error> {
    let mut time = |steps| {
        let start = Instant::now();
        take(steps).map(|()| start.elapsed() / steps)
    };
    // The first step may only be queued, and the second may record a graph.
    time(1)?;
    let steps = match ranks.any(time(1)? > LONG) && ranks.any(time(1)? > LONG) {
        true => 1,
        false => time(ROUND).map(|_| ROUND)?,
    };
    let times = (0..rounds.max(1)).map(|_| time(steps));
    let mut times = times.collect::<Result<Vec<_>, _>>()?;
    times.sort();
    Ok(times[(times.len() - 1) / 2])
}

/// The time of one step with `batch` as each of its parts, upload included: the median of `rounds`
/// rounds of five steps, or of one if it takes over 100 ms. As in a [`Trainer`](crate::Trainer), a
/// step is waited for once the next is queued.
pub fn time_steps<M: Module, T: Task<M>>(
    step: &mut Step<M, T>,
    batch: &Batch,
    rate: f64,
    rounds: usize,
) -> Result<Duration, Error> {
    let (batch, mut queued) = (ready(batch, step.device()), None);
    let time = median(&step.ranks().clone(), rounds, |steps| {
        (0..steps).try_for_each(|_| {
            let parts = vec![Batch::clone(&batch); step.accumulate()];
            let earlier = queued.replace(step.train_parts(parts, rate)?);
            earlier.map_or(Ok(()), |loss| loss.wait().map(drop))
        })
    })?;
    queued.map_or(Ok(time), |loss| loss.wait().map(|_| time))
}

/// As [`time_steps`], for the evaluation of `batch`, with the download of its outputs.
pub fn time_evaluation<M: Module, T: Task<M>>(
    step: &mut Step<M, T>,
    batch: &Batch,
    rounds: usize,
) -> Result<Duration, Error> {
    let batch = ready(batch, step.device());
    median(&step.ranks().clone(), rounds, |steps| {
        step.infer((0..steps).map(|_| Ok(Batch::clone(&batch))), |_, _| Ok(()))
    })
}

/// Takes one step with its kernels one after another, and gives the time of each kind, the longest
/// first. Their sum is more than a step takes as a CUDA graph, where they overlap.
pub fn profile_step<M: Module, T: Task<M>>(
    step: &mut Step<M, T>,
    batch: &Batch,
    rate: f64,
) -> Result<Vec<KernelTime>, Error> {
    let parts = vec![batch.clone(); step.accumulate()];
    let device = step.device().clone();
    let (loss, kernels) = profile(&device, || step.train_parts(parts, rate));
    loss?.wait().map(|_| kernels)
}

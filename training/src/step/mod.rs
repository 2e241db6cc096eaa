//! One training step: forward, loss, backward and update.

mod config;
mod dtypes;
mod host;
mod planner;
mod resident;
mod saved;
mod scaler;
mod shards;
mod state;
mod together;
mod work;

use burn::module::Module;
use burn::tensor::{Device, Element, TensorData, bf16, f16};
use smolder_layers::backend::{ParameterSizes, Readback, Runner, Stream};
use smolder_layers::{device::computes_in, memory, ranks::Ranks};

use crate::tasks::{Batch, Shapes, Task, shapes_of};
use crate::{Error, Recompute, Score};
pub use config::{Precision, StepConfig};
use dtypes::{convert_batch, convert_shapes};
use host::HostLimits;
use planner::Planner;
pub use planner::{Moment, Plan, Remedies};
use resident::Resident;
pub(crate) use saved::{Counters, Saved};
use scaler::Scaler;
pub(crate) use shards::receive;
use state::State;
pub(crate) use together::{check_same, pool_errors};
use work::{EVALUATE, TRAIN, Work};

/// A step's loss, on its way from the device. Dropping it waits for the step too.
#[derive(Debug)]
pub struct Loss {
    /// With the share of each.
    parts: Vec<(Readback, f64)>,
    fault: Readback,
    step: usize,
    ranks: Ranks,
}

impl Loss {
    /// Waits for the step. To keep the device busy, queue the next one first. With several ranks it
    /// is the mean over all their samples.
    ///
    /// # Errors
    /// If its loss or a gradient was not finite, or an earlier step's. No later step changes a
    /// weight.
    pub fn wait(self) -> Result<f32, Error> {
        let parts = self
            .parts
            .into_iter()
            .map(|(loss, share)| Ok(share * loss.wait()?.iter::<f64>().sum::<f64>()));
        let loss = self.ranks.sum(parts.sum::<Result<f64, Error>>()?);
        match self.ranks.any(is_set(self.fault)?) {
            true => Err(Error::NotFinite { step: self.step }),
            false => Ok(loss as f32),
        }
    }
}

fn is_set(flag: Readback) -> Result<bool, Error> {
    Ok(flag.wait()?.iter::<i32>().any(|flag| flag != 0))
}

fn has_nan(data: &TensorData) -> bool {
    // Without an early exit these loops are vectorised, and a volume has millions of logits.
    fn any<E: Element>(data: &TensorData, test: fn(E) -> bool) -> bool {
        let values = data.as_slice::<E>().unwrap_or_default();
        values.iter().fold(false, |any, &value| any | test(value))
    }
    any(data, f32::is_nan) || any(data, bf16::is_nan) || any(data, f16::is_nan)
}

/// What a step is created for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Training,
    Inference,
    Planning,
}

/// Trains a model, one batch at a time, in place and inside a memory budget.
pub struct Step<M, T> {
    runner: Runner,
    scaler: Scaler,
    planner: Planner,
    host: HostLimits,
    /// Once a plan fits.
    resident: Option<Resident>,
    /// Its bytes.
    placed: u64,
    /// Whether the ranks have yet to agree on a plan.
    must_agree: bool,
    steps: usize,
    work: Work<M, T>,
}

impl<M: Module, T: Task<M>> Step<M, T> {
    /// Takes `model` apart. It goes to `device` once a plan fits, so it is best made on the CPU,
    /// where a seed also gives the same weights for every device. Lazy weights that exceed a budget
    /// or the host's memory are never initialized, and the first plan reports what would fit.
    pub fn new(model: M, task: T, config: StepConfig, device: &Device) -> Result<Self, Error> {
        Self::adopt(model, task, config, device, Purpose::Training)
    }

    /// A step that only answers questions such as [`forecast`](Self::forecast). It initializes no
    /// lazy weight, so the model may be larger than the host's memory.
    pub fn for_planning(
        model: M,
        task: T,
        config: StepConfig,
        device: &Device,
    ) -> Result<Self, Error> {
        Self::adopt(model, task, config, device, Purpose::Planning)
    }

    /// A step that only evaluates. It holds no optimiser state, and its weights are rounded to its
    /// precision.
    pub fn for_inference(
        model: M,
        task: T,
        config: StepConfig,
        device: &Device,
    ) -> Result<Self, Error> {
        Self::adopt(model, task, config, device, Purpose::Inference)
    }

    fn adopt(
        model: M,
        task: T,
        config: StepConfig,
        device: &Device,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        let device = device.clone().without_autodiff();
        if !computes_in(&device, config.precision.dtype()) {
            return Err(Error::Precision(config.precision));
        }
        let weights = ParameterSizes::measure(&model);
        let host = HostLimits::query(&config, weights);
        let has_values = purpose != Purpose::Planning && host.can_initialize(&config, weights);
        let mut step = Self {
            runner: Runner::new(&device, config.replay),
            scaler: Scaler::new(),
            planner: Planner::new(config.recompute.clone()),
            host,
            resident: None,
            placed: 0,
            must_agree: config.ranks.count() > 1,
            steps: 0,
            work: Work {
                state: State::adopt(model, &device, purpose != Purpose::Inference, has_values)?,
                task,
                config,
                device,
                link: None,
                pass: 0,
            },
        };
        step.join()?;
        step.limit_loaders(None);
        Ok(step)
    }

    /// Chooses the blocks to recompute and lays out the memory for batches of these shapes, the
    /// most common first, or refuses them. Other shapes are planned for when they come.
    pub fn plan(&mut self, training: &[Shapes], evaluation: &[Shapes]) -> Result<(), Error> {
        let [training, evaluation] =
            [training, evaluation].map(|all| all.iter().map(convert_shapes).collect::<Vec<_>>());
        self.admit(&training, &evaluation)?;
        self.check_resident_size();
        if !training.is_empty() && std::mem::take(&mut self.must_agree) {
            self.agree()?;
        }
        if self.resident.is_none() {
            let Work {
                state,
                config,
                device,
                ..
            } = &mut self.work;
            self.resident = Some(state.place(config.storage(), device)?);
            self.placed = state.sizes(config.storage(), device)?.total;
        }
        Ok(())
    }

    /// Queues one step at learning rate `rate`.
    pub fn train(&mut self, batch: Batch, rate: f64) -> Result<Loss, Error> {
        self.train_parts(vec![batch], rate)
    }

    /// Queues one step on a batch that comes in up to [`accumulate`](StepConfig::accumulate) parts.
    /// Each counts by its [weight](Task::weight).
    pub fn train_parts(&mut self, parts: Vec<Batch>, rate: f64) -> Result<Loss, Error> {
        self.train_counting(parts, |_| true, rate)
    }

    /// As [`train_parts`](Self::train_parts), where only the parts of some numbers count.
    pub(crate) fn train_counting(
        &mut self,
        parts: Vec<Batch>,
        counts: impl Fn(usize) -> bool,
        rate: f64,
    ) -> Result<Loss, Error> {
        let (count, most) = (parts.len(), self.accumulate());
        if !(1..=most).contains(&count) {
            return Err(Error::Parts { count, most });
        }
        let parts = parts
            .into_iter()
            .map(convert_batch)
            .collect::<Result<Vec<_>, _>>()?;
        self.plan(&parts.iter().map(shapes_of).collect::<Vec<_>>(), &[])?;
        let scaler::Scale {
            factor, updates, ..
        } = self.scaler.settle()?;
        let (work, ranks) = (&self.work, self.ranks().clone());
        let mut coefficients = work.config.optimizer.coefficients(updates + 1, rate);
        let (scales, seed) = (work.config.precision == Precision::F16, work.config.seed);
        let scale = if scales { factor } else { 1.0 };
        coefficients.unscale = scale.recip();
        // The first steps would otherwise weigh on the average for long.
        let decay = work
            .config
            .average
            .map(|decay| decay.min((1 + updates) as f64 / (10 + updates) as f64) as f32);
        let is_whole = count * ranks.count() == 1;
        let weight = |(number, part)| match (is_whole, counts(number)) {
            (true, _) => 1.0,
            (_, true) => work.task.weight(part),
            (_, false) => 0.0,
        };
        let weights: Vec<_> = parts.iter().enumerate().map(weight).collect();
        let whole = ranks.sum(weights.iter().sum());
        let (mut losses, mut blocks) = (Vec::new(), None);
        for (number, part) in parts.into_iter().enumerate() {
            self.align_recording(|| shapes_of(&part));
            let (work, share) = (&mut self.work, weights[number] / whole);
            work.pass = (self.steps * most + number) as u64;
            let controls = &mut placed(self.resident.as_mut()).controls;
            controls.coefficients.write(coefficients.to_data());
            controls.key.write(Stream::words(seed, work.pass));
            if scales || most * ranks.count() > 1 {
                controls
                    .seed
                    .write(TensorData::from([(scale * share) as f32]));
                controls
                    .hold
                    .write(TensorData::from([i32::from(number + 1 < count)]));
                controls
                    .carry
                    .write(TensorData::from([f32::from(number > 0), 1.0]));
            }
            if let Some(decay) = decay.map(|decay| if number + 1 < count { 1.0 } else { decay }) {
                controls
                    .forgetting
                    .write(TensorData::from([decay, 1.0 - decay]));
            }
            let mut outputs = self.runner.run(TRAIN, part, &mut |inputs| {
                let trained = work.train(
                    placed(self.resident.take()),
                    &self.planner.recompute,
                    inputs,
                );
                (self.resident, blocks) = (Some(trained.resident), Some(trained.blocks));
                vec![trained.loss]
            })?;
            work.link.iter().try_for_each(|link| link.check())?;
            losses.push((outputs.remove(0), share));
        }
        self.steps += 1;
        let controls = &placed(self.resident.as_ref()).controls;
        self.scaler.watch(scales.then(|| controls.hold.read()));
        blocks.map_or(Ok(()), |blocks| self.check_blocks(blocks))?;
        Ok(Loss {
            parts: losses,
            fault: controls.fault.read(),
            step: self.steps,
            ranks,
        })
    }

    /// Queues [`Task::evaluate`] on each batch, in the memory that training holds already, and
    /// hands its outputs to `receive`, in order.
    pub fn infer<E: From<Error>>(
        &mut self,
        batches: impl IntoIterator<Item = Result<Batch, E>>,
        mut receive: impl FnMut(&T, Vec<TensorData>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut batches, mut pending) = (batches.into_iter(), None::<Vec<Readback>>);
        loop {
            let batch = batches.next().transpose()?;
            let queued = batch
                .map(|batch| self.queue_evaluation(batch))
                .transpose()?;
            if let Some(outputs) = std::mem::replace(&mut pending, queued) {
                let outputs: Result<Vec<_>, _> = outputs.into_iter().map(Readback::wait).collect();
                let outputs = outputs.map_err(Error::from)?;
                if outputs.iter().any(has_nan) {
                    return Err(Error::NotANumber.into());
                }
                receive(&self.work.task, outputs)?;
            }
            if pending.is_none() {
                return Ok(());
            }
        }
    }

    fn queue_evaluation(&mut self, batch: Batch) -> Result<Vec<Readback>, Error> {
        let batch = convert_batch(batch)?;
        self.plan(&[], &[shapes_of(&batch)])?;
        let resident = placed(self.resident.as_ref());
        Ok(self.runner.run(EVALUATE, batch, &mut |inputs| {
            self.work.evaluate(resident, inputs)
        })?)
    }

    /// Scores the model on `batches`.
    pub fn evaluate<E: From<Error>>(
        &mut self,
        batches: impl IntoIterator<Item = Result<Batch, E>>,
    ) -> Result<Score, E> {
        let mut sum = crate::score::ScoreSum::default();
        self.infer(batches, |task, outputs| {
            sum.add(task.score(outputs));
            Ok(())
        })?;
        Ok(sum.finish())
    }

    /// A copy of the model as it is now, or of its [average](StepConfig::average): on the CPU, in
    /// f32, and set for inference.
    pub fn model(&self) -> Result<M, Error> {
        self.work
            .state
            .snapshot(self.resident.as_ref(), self.work.config.storage())
    }

    /// What it was set up with.
    pub fn config(&self) -> &StepConfig {
        &self.work.config
    }

    /// The task.
    pub fn task(&self) -> &T {
        &self.work.task
    }

    /// The device, without autodiff.
    pub fn device(&self) -> &Device {
        &self.work.device
    }

    /// The steps taken so far.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The most parts that a step has.
    pub fn accumulate(&self) -> usize {
        self.work.config.accumulate.get()
    }

    /// Whether the next step of the same shapes will be one replay of a CUDA graph.
    pub fn has_graph(&self) -> bool {
        self.runner.has_graph()
    }

    /// The blocks that run twice: the configured ones, or those chosen for the budget.
    pub fn recompute(&self) -> &Recompute {
        &self.planner.recompute
    }

    /// The measured figure that the budget bounds. On a GPU it is the device's
    /// [peak](memory::peak_bytes), and on the CPU the most that this step's tensors took at once,
    /// plus what the plan reserves for [scratch memory and batches](StepConfig::loader_memory).
    pub fn peak_bytes(&self) -> u64 {
        match self.is_on_cpu() {
            true => {
                let reserved = self
                    .planned()
                    .map_or(0, |plan| plan.workspace + plan.loader);
                self.placed + self.runner.host_peak() + reserved
            }
            false => memory::peak_bytes(&self.work.device),
        }
    }

    fn check_blocks(&self, blocks: usize) -> Result<(), Error> {
        match self.work.config.recompute.last() {
            Some(block) if block >= blocks => Err(Error::NoSuchBlock { block, blocks }),
            _ => Ok(()),
        }
    }
}

fn placed<R>(resident: Option<R>) -> R {
    resident.expect("a step is planned before it runs")
}

/// Gives a property test the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}

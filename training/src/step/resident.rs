//! A model's tensors and the optimiser's, at fixed addresses on the device, and their update.

use burn::tensor::{Device, TensorData};
use smolder_layers::backend::{
    self, Coefficients, Format, Raw, SaturationFlag, Sink, Slot, Stream, Var, blend, inspect, place,
};
use smolder_layers::ranks::Link;

use super::{Precision, StepConfig};
use crate::{Error, OptimizerConfig};

/// Ranks exchange gradients once so many values are complete: each exchange has a fixed cost.
const BUCKET: usize = 2 << 20;

#[allow(clippy::large_enum_variant, reason = "most are trained")]
pub(super) enum Stored {
    Trained(Slot),
    /// The [weights](Format::weights) of a parameter that another rank updates.
    Mirrored(Format, Vec<Raw>),
    /// A running statistic or a frozen parameter.
    Fixed(Raw),
}

pub(super) struct Entry {
    pub stored: Stored,
    /// Of the gradients of the step's parts so far, if it has several.
    pub sum: Option<Raw>,
    /// The one rank that updates it, if not all do.
    pub owner: Option<usize>,
    /// The order of its dimensions in memory.
    pub order: Vec<usize>,
    /// Of its values over the steps, in f32.
    pub average: Option<Raw>,
    /// Whether a gradient has ever been added to its sum.
    pub has_summed: bool,
}

/// What the host tells a pass, outside its CUDA graph.
pub(super) struct Controls {
    pub coefficients: Raw,
    pub key: Raw,
    /// The loss's gradient.
    pub seed: Raw,
    /// Calls the update off: set by the host before a step's last part, and by an overflow.
    pub hold: Raw,
    /// Set by a loss or an update that is not finite, and never cleared.
    pub fault: Raw,
    /// The factors that [`blend`] a gradient into its sum.
    pub carry: Raw,
    /// Those that blend a weight into its average.
    pub forgetting: Raw,
    /// The sum of the step's [`SaturationFlag`]s over its micro-batches and ranks.
    pub saturation: Raw,
}

pub(super) struct Resident {
    pub entries: Vec<Entry>,
    pub controls: Controls,
}

impl Resident {
    /// For training if `device` has autodiff, or else for evaluation.
    pub fn leaves(&self, device: &Device) -> Vec<Var> {
        let entries = self.entries.iter();
        entries.map(|entry| entry.leaf(device)).collect()
    }
}

impl Controls {
    pub fn blank() -> [TensorData; 8] {
        let flag = || TensorData::from([0i32]);
        [
            Coefficients::default().to_data(),
            Stream::words(0, 0),
            TensorData::from([1f32]),
            flag(),
            flag(),
            TensorData::from([0f32, 1.0]),
            TensorData::from([1f32, 0.0]),
            TensorData::from([0f32]),
        ]
    }

    pub fn new(tensors: &mut impl Iterator<Item = Raw>) -> Self {
        let mut next = || tensors.next().expect("the controls come first");
        Self {
            coefficients: next(),
            key: next(),
            seed: next(),
            hold: next(),
            fault: next(),
            carry: next(),
            forgetting: next(),
            saturation: next(),
        }
    }
}

impl Entry {
    fn value(&self) -> &Raw {
        match &self.stored {
            Stored::Trained(slot) => slot.weight(),
            Stored::Mirrored(_, weights) => &weights[0],
            Stored::Fixed(value) => value,
        }
    }

    /// What an update changes, besides the moments.
    fn weights_mut(&mut self) -> Vec<&mut Raw> {
        match &mut self.stored {
            Stored::Trained(slot) => slot.weights_mut(),
            Stored::Mirrored(_, weights) => weights.iter_mut().collect(),
            Stored::Fixed(_) => Vec::new(),
        }
    }

    /// What each rank's own batches may have changed: a running statistic, and its average.
    pub fn statistics(&mut self) -> Vec<&mut Raw> {
        match (&mut self.stored, self.order.len()) {
            (Stored::Fixed(value), 1) => [value].into_iter().chain(&mut self.average).collect(),
            _ => Vec::new(),
        }
    }

    fn leaf(&self, device: &Device) -> Var {
        let (value, tracked) = (self.value(), !matches!(self.stored, Stored::Fixed(_)));
        let average = self.average.clone().filter(|_| !device.is_autodiff());
        let shown = average.map_or_else(|| value.clone(), |average| average.dense(value.dtype()));
        Var::leaf(shown.unpermute(&self.order), device, tracked)
    }

    /// In f32.
    pub fn master(&self) -> Result<TensorData, Error> {
        Ok(match &self.stored {
            // On the CPU a copy of the whole state would double the memory of a save.
            _ if matches!(self.value(), Raw::Cpu(_)) => self.value().read_shared()?,
            Stored::Trained(slot) => slot.master()?,
            Stored::Mirrored(format, weights) => format.decode(&weights[0], weights.get(1))?,
            Stored::Fixed(value) => value.read().wait()?.convert::<f32>(),
        })
    }

    /// Its master, the moments that this rank has, and its average.
    pub fn saved(&self) -> Result<Vec<TensorData>, Error> {
        let moments = match &self.stored {
            Stored::Trained(slot) => slot.moments().collect(),
            _ => Vec::new(),
        };
        let others = moments
            .into_iter()
            .chain(&self.average)
            .map(|tensor| Ok(tensor.read_shared()?));
        [self.master()].into_iter().chain(others).collect()
    }

    /// What evaluation sees, in f32 and on the CPU.
    pub fn result(&self) -> Result<Raw, Error> {
        let data = match (self.average.as_ref().unwrap_or(self.value()), &self.average) {
            // The next update copies whatever is still shared by then.
            (value @ Raw::Cpu(_), _) => return Ok(value.clone()),
            (average, Some(_)) => average.read().wait()?,
            (_, None) => self.master()?,
        };
        Ok(place(&Device::flex(), vec![data])?.remove(0))
    }
}

/// Takes the gradients of one backward pass, and lets go of each as soon as it can.
pub(super) struct Updater {
    resident: Resident,
    optimizer: OptimizerConfig,
    clip_norm: Option<f64>,
    scales_loss: bool,
    /// Present in f16 on a device whose conversions may saturate.
    saturation_flag: Option<SaturationFlag>,
    accumulates: bool,
    /// The entries whose update waits for the end of the pass, with a gradient unless they have a sum.
    waiting: Vec<(usize, Option<Raw>)>,
    link: Option<Link>,
    /// The gradients that have yet to be summed over the ranks.
    bucket: Vec<(usize, Raw)>,
}

impl Updater {
    pub fn new(resident: Resident, config: &StepConfig, link: Option<Link>) -> Self {
        let scales_loss = config.precision == Precision::F16;
        let create_flag = || SaturationFlag::for_device_of(&resident.controls.saturation);
        Self {
            saturation_flag: scales_loss.then(create_flag).flatten(),
            accumulates: resident.entries.iter().any(|entry| entry.sum.is_some()),
            resident,
            optimizer: config.optimizer,
            clip_norm: config.clip_norm,
            scales_loss,
            waiting: Vec::new(),
            link,
            bucket: Vec::new(),
        }
    }

    fn needs_all_gradients(&self) -> bool {
        self.scales_loss || self.clip_norm.is_some()
    }

    fn update(&mut self, number: usize, gradient: Option<Raw>) {
        let Resident { entries, controls } = &mut self.resident;
        let controls = backend::Controls {
            coefficients: &controls.coefficients,
            hold: (self.scales_loss || self.accumulates).then_some(&controls.hold),
            key: Some(&controls.key),
            fault: Some(&mut controls.fault),
        };
        let Entry {
            stored, order, sum, ..
        } = &mut entries[number];
        if let Stored::Trained(slot) = stored
            && let Some(gradient) = gradient.as_ref().or(sum.as_ref())
        {
            slot.update(gradient, controls, self.optimizer.decays(order.len()));
        }
    }

    /// Ends the pass, whose forward half left the [fixed](Stored::Fixed) entries with these values.
    pub fn finish(mut self, fixed: Vec<(usize, Raw)>) -> Resident {
        // Stock norms put their statistics in new tensors, which a graph's replay would not read. Until
        // now, the backward pass could have read the old ones.
        for (number, tensor) in fixed {
            let Entry { stored, order, .. } = &mut self.resident.entries[number];
            if let Stored::Fixed(home) = stored {
                home.assign(tensor.permute(order));
            }
        }
        self.exchange();
        // In a model whose control flow changes, a sum must count though this part added nothing.
        for number in 0..self.resident.entries.len() {
            let entry = &self.resident.entries[number];
            if entry.has_summed && self.waiting.iter().all(|(other, _)| *other != number) {
                let like = entry.value();
                self.apply(number, like.filled(&like.shape(), like.dtype(), 0.0));
            }
        }
        let saturation = self.accumulate_saturation();
        let waiting = std::mem::take(&mut self.waiting);
        if self.needs_all_gradients() && !waiting.is_empty() {
            let Resident { entries, controls } = &mut self.resident;
            let gradients = waiting.iter().filter_map(|(number, gradient)| {
                gradient.as_ref().or(entries[*number].sum.as_ref())
            });
            let limit = self.clip_norm.map_or(f32::MAX, |limit| limit as f32);
            let overflow = self.scales_loss.then_some(&controls.hold);
            inspect(
                &gradients.chain(&saturation).collect::<Vec<_>>(),
                &mut controls.coefficients,
                limit,
                overflow,
            );
        }
        for (number, gradient) in waiting {
            self.update(number, gradient);
        }
        if let Some(link) = &self.link {
            let sharded = self.resident.entries.iter_mut().flat_map(|entry| {
                let owner = entry.owner;
                let weights = entry.weights_mut().into_iter();
                weights.filter_map(move |weight| Some((weight, owner?)))
            });
            link.broadcast(sharded.collect());
        }
        for entry in &mut self.resident.entries {
            let value = entry.value().clone();
            if let Some(average) = &mut entry.average {
                blend(average, &value, &self.resident.controls.forgetting);
            }
        }
        self.resident
    }

    /// Sums this pass's saturation flag over the ranks and the step's earlier micro-batches. The
    /// result is zero or infinite, so as a term of the gradient norm it signals an overflow.
    fn accumulate_saturation(&mut self) -> Option<Raw> {
        let mut flag = self.saturation_flag.take()?.into_raw();
        if let Some(link) = &self.link {
            flag = link.sum(vec![flag]).remove(0);
        }
        let controls = &mut self.resident.controls;
        blend(&mut controls.saturation, &flag, &controls.carry);
        Some(controls.saturation.clone())
    }

    fn exchange(&mut self) {
        let Some(link) = &self.link else { return };
        let (numbers, gradients): (Vec<_>, _) = self.bucket.drain(..).unzip();
        for (number, gradient) in numbers.into_iter().zip(link.sum(gradients)) {
            self.apply(number, gradient);
        }
    }

    /// Takes the gradient of all ranks, laid out as its weight is.
    fn apply(&mut self, number: usize, gradient: Raw) {
        let waits = self.needs_all_gradients();
        let Entry {
            stored,
            sum,
            has_summed,
            ..
        } = &mut self.resident.entries[number];
        match (stored, sum) {
            (_, Some(sum)) => {
                blend(sum, &gradient, &self.resident.controls.carry);
                *has_summed = true;
                self.waiting.push((number, None));
            }
            (Stored::Mirrored(..), _) if !waits => {}
            // A model may still read a weight that it has detached.
            (Stored::Trained(slot), _) if !waits && slot.weight().is_unshared() => {
                self.update(number, Some(gradient));
            }
            _ => self.waiting.push((number, Some(gradient))),
        }
    }
}

impl Sink for Updater {
    fn take(&mut self, number: usize, gradient: Raw) {
        let (order, dtype) = (&self.resident.entries[number].order, gradient.dtype());
        let gradient = gradient.permute(order).dense(dtype);
        if self.link.is_none() {
            return self.apply(number, gradient);
        }
        self.bucket.push((number, gradient));
        let values = self.bucket.iter().map(|(_, gradient)| gradient.count());
        if values.sum::<usize>() >= BUCKET {
            self.exchange();
        }
    }

    fn saturation_flag(&self) -> Option<SaturationFlag> {
        self.saturation_flag.clone()
    }

    fn held_bytes(&self) -> u64 {
        let waiting = self.waiting.iter().flat_map(|(_, gradient)| gradient);
        let bucket = self.bucket.iter().map(|(_, gradient)| gradient);
        waiting.chain(bucket).map(Raw::bytes).sum()
    }
}

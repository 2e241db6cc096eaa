//! What one pass over a batch computes, for the runner to measure, record and run.

use burn::module::Module;
use burn::tensor::{DType, Device};
use smolder_layers::backend::{
    Format, Raw, Statistics, Stream, differentiate_into, flag_not_finite, forward_from,
};
use smolder_layers::ranks::Link;

use super::StepConfig;
use super::resident::{Resident, Stored, Updater};
use super::state::{State, Storage};
use crate::checkpoint::{Recompute, scope};
use crate::tasks::{Inputs, Task};

pub(super) const TRAIN: &str = "train";
pub(super) const EVALUATE: &str = "evaluate";

pub(super) struct Work<M, T> {
    pub state: State<M>,
    pub task: T,
    pub config: StepConfig,
    pub device: Device,
    /// To the other ranks.
    pub link: Option<Link>,
    /// Counts the parts of all steps, and keys their random draws.
    pub pass: u64,
}

/// What a training pass leaves.
pub(super) struct Trained {
    pub resident: Resident,
    pub loss: Raw,
    /// Its checkpoint calls.
    pub blocks: usize,
}

impl StepConfig {
    pub(super) fn storage(&self) -> Storage {
        Storage {
            format: Format {
                dtype: self.precision.dtype(),
                rule: self.optimizer.rule(),
                compact: self.compact_state,
            },
            accumulates: self.accumulate.get() > 1,
            averages: self.average.is_some(),
        }
    }
}

impl<M: Module, T: Task<M>> Work<M, T> {
    fn inputs(&self, tensors: Vec<Raw>, device: Device) -> Inputs {
        Inputs {
            tensors: tensors.into_iter(),
            device,
            dtype: self.config.precision.dtype(),
        }
    }

    pub fn train(&self, mut resident: Resident, plan: &Recompute, inputs: Vec<Raw>) -> Trained {
        let device = match plan {
            Recompute::Elementwise => self.device.clone().autodiff().gradient_checkpointing(),
            _ => self.device.clone().autodiff(),
        };
        let leaves = resident.leaves(&device);
        let (model, inputs) = (self.state.bind(&leaves), self.inputs(inputs, device));
        let stream = Stream::of_step(self.config.seed, self.pass, resident.controls.key.clone());
        let stream = stream.on_rank(self.config.ranks.rank());
        let forward = || Statistics::Overwrite.during(|| self.task.loss(&model, inputs));
        let schedule = plan.parts().map(|parts| parts.schedule.clone());
        let forward = || schedule.unwrap_or_default().during(forward);
        let forward = || stream.during(&self.device, || scope::step(plan.clone(), forward));
        let (loss, blocks) = forward_from(&leaves, forward);

        let is_fixed = |number: usize| matches!(resident.entries[number].stored, Stored::Fixed(_));
        let fixed = self.state.unbind(model);
        let fixed = fixed.filter(|(number, _)| is_fixed(*number)).collect();
        let (seed, value) = (
            resident.controls.seed.clone(),
            Raw::from(loss.clone()).dense(DType::F32),
        );
        flag_not_finite(&value, &mut resident.controls.fault);
        let updater = Updater::new(resident, &self.config, self.link.clone());
        let updater = differentiate_into(loss.into(), seed, leaves, updater);
        Trained {
            resident: updater.finish(fixed),
            loss: value,
            blocks,
        }
    }

    pub fn evaluate(&self, resident: &Resident, inputs: Vec<Raw>) -> Vec<Raw> {
        let leaves = resident.leaves(&self.device);
        let model = self.state.bind(&leaves).valid();
        self.task
            .evaluate(&model, self.inputs(inputs, self.device.clone()))
            .0
    }
}

//! What a step's flags come to, and the choice of its batch size.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use burn::module::Module;
use smolder_layers::device::Selection;
use smolder_training::{Budget, Shapes, Step, StepConfig, Task};
use smolder_zoo::Sizes;

use crate::output::note;
use crate::ranks;

/// What `--batch-size auto` leaves an epoch.
const LEAST_STEPS: usize = 20;

/// A step's settings, with every default filled in.
pub struct Setup {
    pub selection: Selection,
    pub config: StepConfig,
    /// Its `size` is the longest side of `shape`.
    pub sizes: Sizes,
    /// The side of each axis of a sample, outermost first.
    pub shape: Vec<usize>,
    /// `None` for auto.
    pub batch_size: Option<NonZeroUsize>,
    /// The largest batch that kernels can index.
    pub most_samples: usize,
    /// Where the search for a batch size starts. With fewer samples a model learns less well.
    pub(super) least_useful: usize,
}

pub fn known_budget<M: Module, T: Task<M>>(step: &mut Step<M, T>) -> Result<Budget> {
    step.budget()
        .context("this adapter does not tell its size: give --memory, such as 4GiB")
}

impl Setup {
    /// Returns the shape as a run stores it: `None` for a square or a cube.
    pub fn stored_shape(&self) -> Option<Vec<usize>> {
        (!super::is_isotropic(&self.shape)).then(|| self.shape.clone())
    }

    /// Settles `--batch-size auto` for an epoch of so many `samples`, if there is one. `shapes` are
    /// those of any batch.
    pub fn choose_batch<M: Module, T: Task<M>>(
        &self,
        step: &mut Step<M, T>,
        shapes: &Shapes,
        samples: Option<usize>,
    ) -> Result<NonZeroUsize> {
        step.link().into_iter().for_each(ranks::announce);
        if let Some(given) = self.batch_size {
            return Ok(given);
        }
        let for_steps = samples.map_or(usize::MAX, |samples| {
            samples / (LEAST_STEPS * step.accumulate() * step.ranks().count())
        });
        let most = for_steps
            .max(self.least_useful / 2)
            .max(2)
            .min(self.most_samples);
        known_budget(step)?;
        let size = step
            .best_batch(shapes, self.least_useful..=most)
            .context("--batch-size auto")?;
        let size = step.ranks().gather(size).into_iter().fold(size, usize::min);
        // Planning the smallest batch then says what it needs.
        let Some(chosen) = NonZeroUsize::new(size) else {
            return Ok(most.min(2).try_into()?);
        };
        let reason = match (size < self.least_useful.min(most), 2 * size > most) {
            (true, _) => "the largest that fits".to_owned(),
            (_, true) if most < self.most_samples => {
                format!("twice as many would leave an epoch fewer than {LEAST_STEPS} steps")
            }
            _ => "twice as many would not fit, or add no speed".to_owned(),
        };
        note(format_args!("batch size: {size} ({reason})"));
        Ok(chosen)
    }
}

//! The weights that a run starts from, and those of them that it trains.

use anyhow::{Context, Result};
use burn::module::Module;
use smolder_layers::trains_batch_norm;
use smolder_training::freeze_before;
use smolder_zoo::{Metadata, Task};

use super::Session;
use crate::output::note;
use crate::ranks;
use crate::weights::{Description, Weights};

/// What a run inherits from `--weights` or `--pretrained`.
pub(super) struct Start {
    /// `None` for random weights, and when a saved state replaces the initial weights.
    pub weights: Option<Weights>,
    /// That of the initial weights, or else the model's defaults.
    pub metadata: Metadata,
    /// The rows of the position table in a resumed GPT's saved state.
    pub position_count: Option<usize>,
    /// What a resumed run has stored.
    pub resumed: Option<Description>,
}

impl Session<'_> {
    fn first_trained(&self) -> Option<&str> {
        Some(
            self.flags
                .freeze
                .as_ref()?
                .as_deref()
                .unwrap_or(self.entry().head),
        )
    }

    pub fn open_start(&self) -> Result<Start> {
        let (entry, flags) = (self.entry(), &self.flags.start);
        let resumed = self.flags.resume.as_deref().map(Description::read);
        let mut resumed = resumed.transpose().context("--resume")?.map(|(_, run)| run);
        // The initial weights may be gone by now, so a resumed run uses what it recorded of them.
        if let Some(run) = resumed.take_if(|_| self.has_state && flags.is_given()) {
            return Ok(Start {
                weights: None,
                metadata: run.to_metadata(None),
                position_count: run.position_count,
                resumed: Some(run),
            });
        }
        let weights = match flags.is_given() {
            true => ranks::in_turns(|| flags.open(Some(entry)))?,
            false => None,
        };
        let metadata = weights.as_ref().map(|weights| weights.metadata.clone());
        Ok(Start {
            weights,
            metadata: metadata.unwrap_or_else(|| Metadata::new(entry, entry.sizes)),
            position_count: None,
            resumed,
        })
    }

    /// Loads `start` into a `model` with the classes of `target`, and freezes what the flags ask
    /// for. Also returns the factor of the default learning rate.
    pub fn start_from<M: Module>(
        &self,
        mut model: M,
        start: &Start,
        target: &Metadata,
    ) -> Result<(M, f64)> {
        let entry = self.entry();
        if !self.flags.start.is_given() {
            return Ok((model, 1.0));
        }
        if let Some(weights) = &start.weights {
            let loaded_count;
            (model, loaded_count) = entry.load_for(model, &weights.file, target)?;
            let class_count = target.sizes.classes;
            if loaded_count == 0 {
                note("weights: loaded, with a new head for the data's classes");
            } else if loaded_count < class_count {
                let criterion = match entry.task {
                    Task::Segmentation => "label",
                    _ => "name",
                };
                note(format_args!(
                    "weights: loaded; {loaded_count} of {class_count} classes match by {criterion}, \
                     and the others get new head rows"
                ));
            }
        }
        // Without BatchNorm, the usual learning rate destroys what pretrained layers have learned.
        let needs_lower_lr = !trains_batch_norm(&model) && self.first_trained() != Some(entry.head);
        let model = match self.first_trained() {
            Some(stage) => freeze_before(model, stage).context("--freeze")?,
            None => model,
        };
        Ok((model, if needs_lower_lr { 0.1 } else { 1.0 }))
    }
}

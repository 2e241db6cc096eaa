//! What a run reports.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Something that a run reports. Steps and epochs count from one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Event {
    /// A step is done.
    Step {
        /// Its number.
        step: usize,
        /// The epoch that it is part of.
        epoch: usize,
        /// The mean over its samples, on all ranks.
        loss: f32,
        /// Its learning rate.
        lr: f64,
    },
    /// An epoch, or the run, has ended with an evaluation.
    Evaluation {
        /// The steps taken before it.
        step: usize,
        /// The epoch of the last of them.
        epoch: usize,
        /// The mean over the validation data.
        val_loss: f64,
        /// A classifier's top-1 accuracy, from 0 to 1.
        #[serde(skip_serializing_if = "Option::is_none")]
        val_accuracy: Option<f64>,
        /// Its top-5 accuracy.
        #[serde(skip_serializing_if = "Option::is_none")]
        val_top5: Option<f64>,
        /// The mean Dice of a segmentation's foreground labels.
        #[serde(skip_serializing_if = "Option::is_none")]
        val_dice: Option<f64>,
        /// The highest [peak](crate::Step::peak_bytes) of any rank so far.
        peak_mib: f64,
        /// Those of the score's [metrics](crate::Score::metrics) that are finite.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        metrics: BTreeMap<String, f64>,
    },
}

impl std::fmt::Display for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Step { step, loss, .. } => write!(f, "step {step}: loss {loss:.3}"),
            Self::Evaluation {
                epoch,
                val_loss,
                val_accuracy,
                val_dice,
                peak_mib,
                ref metrics,
                ..
            } => {
                let figures = crate::score::Figures(val_loss, val_accuracy, val_dice);
                write!(f, "epoch {epoch}: validation {figures}")?;
                for (name, value) in metrics {
                    write!(f, ", {name} {value:.3}")?;
                }
                write!(f, ", peak {peak_mib:.0} MiB")
            }
        }
    }
}

/// A loss or a logit this many times the first training loss is a sign of divergence.
const MAX_LOSS_GROWTH: f64 = 1e6;

/// How the evaluations so far compare.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    best: Option<f64>,
    /// The evaluations since the best.
    pub stale: usize,
    /// The step of the latest.
    pub evaluated: usize,
    /// The first training loss, which gives the scale of the task's losses.
    first_loss: Option<f32>,
}

impl Record {
    /// Whether the weights after `step` are those of the best evaluation.
    pub fn is_best(&self, step: usize) -> bool {
        self.best.is_some() && self.stale == 0 && self.evaluated == step
    }

    /// Whether weights that gave `output`, a loss or a logit, have evidently not diverged.
    pub fn is_plausible(&self, output: f64) -> bool {
        let scale = self.first_loss.map_or(1.0, |loss| loss.abs().max(1.0));
        output.abs() < MAX_LOSS_GROWTH * f64::from(scale)
    }

    /// Judges an evaluation by its accuracy or Dice, or else by its loss.
    pub fn observe(&mut self, event: &Event) {
        if let Event::Step { loss, .. } = *event {
            self.first_loss.get_or_insert(loss);
        }
        let Event::Evaluation {
            step,
            val_loss,
            val_accuracy,
            val_dice,
            ..
        } = *event
        else {
            return;
        };
        let merit = val_accuracy.or(val_dice).unwrap_or(-val_loss);
        // A tie stays one, though a figure that is read back may be off in its last place.
        let is_best = self.best.is_none_or(|best| merit > best + 1e-12);
        self.evaluated = step;
        (self.best, self.stale) = if is_best {
            (Some(merit), 0)
        } else {
            (self.best, self.stale + 1)
        };
    }
}

//! Checkpointing, fused optimisers and the training loop, for any Burn module.
//!
//! A model needs only [`checkpoint`]. The rest is behind the default feature `trainer`: a `Step`
//! trains a model on one batch in a fixed amount of memory, and a `Trainer` drives it through the
//! epochs.

mod checkpoint;
mod parameters;
mod parse_error;

pub use checkpoint::{Parts, Recompute, Values, checkpoint};
pub use parse_error::ParseError;

macro_rules! trainer {
    ($($item:item)*) => { $(#[cfg(feature = "trainer")] $item)* };
}

#[cfg(feature = "trainer")]
mod bench;
#[cfg(feature = "trainer")]
mod budget;
#[cfg(feature = "trainer")]
mod data;
#[cfg(feature = "trainer")]
mod error;
#[cfg(feature = "trainer")]
mod event;
#[cfg(feature = "trainer")]
mod freeze;
#[cfg(feature = "trainer")]
mod meter;
#[cfg(feature = "trainer")]
mod monitor;
#[cfg(feature = "trainer")]
mod optimizer;
#[cfg(feature = "trainer")]
mod run;
#[cfg(feature = "trainer")]
mod sampler;
#[cfg(feature = "trainer")]
mod schedule;
#[cfg(feature = "trainer")]
mod score;
#[cfg(feature = "trainer")]
mod step;
#[cfg(feature = "trainer")]
mod tasks;
#[cfg(feature = "trainer")]
mod tensorboard;
#[cfg(feature = "trainer")]
mod trainer;

trainer! {
    pub use bench::{profile_step, random_batch, time_evaluation, time_steps};
    pub use budget::Budget;
    pub use burn_train::Interrupter;
    pub use data::{Data, Validation};
    pub use error::Error;
    pub use freeze::freeze_before;
    pub use optimizer::{Algorithm, FusedOptimizer, OptimizerConfig};
    pub use run::RunFolder;
    pub use sampler::Sampler;
    pub use schedule::Schedule;
    pub use score::{Hits, Score};
    pub use smolder_layers::backend::Phase;
    pub use step::{Loss, Moment, Plan, Precision, Remedies, Step, StepConfig};
    pub use tasks::classification::ImageClassification;
    pub use tasks::language::LanguageModelling;
    pub use tasks::segmentation::{Segmentation, SlidingWindow, WholeCases};
    pub use tasks::{Batch, Inputs, Outputs, Shapes, Task, with_samples};
    pub use trainer::{Length, Trainer};
    pub use event::Event;
}

//! The flags that several commands share.

mod compute;
mod data;
mod remedies;
mod setup;
mod shape;
mod step;
mod values;

pub use compute::{DeviceFlags, InferenceFlags, announce};
pub use data::{DataFlags, detect_task};
pub use remedies::{add_remedy, advice, format_flag, naming_the_flag};
pub use setup::{Setup, known_budget};
pub use shape::{format_shape, is_isotropic};
pub use step::{StepFlags, size_flag};
pub use values::{non_negative, share, within};

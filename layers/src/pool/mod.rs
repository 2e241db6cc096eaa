//! Pooling.

mod average;
mod max;

pub use average::{avg_pool, global_avg_pool};
pub use max::max_pool;

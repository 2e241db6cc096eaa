//! Whether and how a forward pass moves running statistics.

use std::cell::Cell;

/// What a training pass does to the running statistics of Smolder's norms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistics {
    /// Replaces them with new tensors, as stock layers do. The default.
    Replace,
    /// Writes over them on a GPU, so that a CUDA graph keeps moving them. Every copy of the module
    /// sees the change.
    Overwrite,
    /// Leaves them alone, for a pass that has run before.
    Keep,
}

thread_local!(static CURRENT: Cell<Statistics> = const { Cell::new(Statistics::Replace) });

impl Statistics {
    /// Runs `work` under this rule, on this thread.
    pub fn during<R>(self, work: impl FnOnce() -> R) -> R {
        crate::with_local(&CURRENT, self, work)
    }

    pub(crate) fn current() -> Self {
        CURRENT.get()
    }
}

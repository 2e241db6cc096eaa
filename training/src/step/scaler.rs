//! Dynamic loss scaling, which keeps f16 gradients between underflow and overflow.

use serde::{Deserialize, Serialize};
use smolder_layers::backend::Readback;

use crate::Error;

/// PyTorch's choices.
const FIRST_SCALE: f64 = 65_536.0;
const GROWTH_INTERVAL: usize = 2000;
/// Below this every gradient would round to zero, so the scale is not what overflows.
const LEAST_SCALE: f64 = 1.0 / FIRST_SCALE;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Scale {
    /// What f16 multiplies the loss by. Other precisions only pass it on.
    pub factor: f64,
    /// The steps that changed the weights.
    pub updates: usize,
    /// Those since the factor last changed.
    streak: usize,
}

pub(super) struct Scaler {
    scale: Scale,
    /// Whether the latest step overflowed.
    pending: Option<Readback>,
}

impl Scaler {
    pub fn new() -> Self {
        let scale = Scale {
            factor: FIRST_SCALE,
            updates: 0,
            streak: 0,
        };
        Self {
            scale,
            pending: None,
        }
    }

    pub fn restore(&mut self, scale: Scale) {
        *self = Self {
            scale,
            pending: None,
        };
    }

    /// Counts a step that was just queued, or if it may overflow, waits with that for its flag.
    pub fn watch(&mut self, overflow: Option<Readback>) {
        self.scale.updates += usize::from(overflow.is_none());
        self.pending = overflow;
    }

    /// The scale of the next step.
    pub fn settle(&mut self) -> Result<Scale, Error> {
        if let Some(flag) = self.pending.take() {
            self.observe(super::is_set(flag)?);
        }
        Some(self.scale)
            .filter(|scale| scale.factor >= LEAST_SCALE)
            .ok_or(Error::Overflow)
    }

    fn observe(&mut self, overflowed: bool) {
        let Scale {
            factor,
            updates,
            streak,
        } = &mut self.scale;
        *updates += usize::from(!overflowed);
        *streak += 1;
        if overflowed || *streak == GROWTH_INTERVAL {
            *factor *= if overflowed { 0.5 } else { 2.0 };
            *streak = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overflow_halves_the_scale_and_a_quiet_stretch_doubles_it() {
        let mut scaler = Scaler::new();
        [false, true, true]
            .into_iter()
            .for_each(|overflowed| scaler.observe(overflowed));
        (1..GROWTH_INTERVAL).for_each(|_| scaler.observe(false));
        assert_eq!(
            (scaler.scale.updates, scaler.scale.factor),
            (GROWTH_INTERVAL, FIRST_SCALE / 4.0)
        );
        scaler.observe(false);
        assert_eq!(
            (scaler.scale.updates, scaler.scale.factor),
            (GROWTH_INTERVAL + 1, FIRST_SCALE / 2.0)
        );
    }

    #[test]
    fn overflow_without_end_is_an_error() {
        let mut scaler = Scaler::new();
        let steps = (0..100).take_while(|_| {
            scaler.observe(true);
            scaler.settle().is_ok()
        });
        assert_eq!(steps.count(), 32);
    }
}

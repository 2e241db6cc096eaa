//! The learning rate over a run.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// The shape of the learning rate. It depends on the step alone, so it has no state to save.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// A linear warm-up over a twentieth of the steps, then half a cosine towards zero.
    #[default]
    Cosine,
    /// The same warm-up, then the full rate, cut to a tenth at a half and again at three quarters.
    Step,
    /// The full rate throughout.
    Constant,
}

impl Schedule {
    /// The share of the full rate at `step` of `steps`, counted from one.
    pub fn factor(self, step: usize, steps: usize) -> f64 {
        let warm_up = steps.div_ceil(20);
        match self {
            Self::Constant => 1.0,
            _ if step <= warm_up => step as f64 / warm_up as f64,
            Self::Step => [1.0, 1.0, 0.1, 0.01, 0.01][4 * (step - 1).min(steps) / steps],
            Self::Cosine => {
                let done = (step - warm_up) as f64 / (steps - warm_up + 1) as f64;
                (1.0 + (PI * done).cos()) / 2.0
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn step_warms_up_and_falls_twice() {
        let factors = [1, 5, 50, 51, 75, 76, 100].map(|step| Schedule::Step.factor(step, 100));
        assert_eq!(factors, [0.2, 1.0, 1.0, 0.1, 0.1, 0.01, 0.01]);
    }

    #[test]
    fn cosine_rises_to_one_then_falls_and_wastes_no_step() {
        for steps in 1..200 {
            let factors: Vec<_> = (1..=steps)
                .map(|step| Schedule::Cosine.factor(step, steps))
                .collect();
            let (rising, falling) = factors.split_at(steps.div_ceil(20));
            assert!(rising.is_sorted() && rising.last() == Some(&1.0));
            assert!(falling.iter().rev().is_sorted());
            assert!(factors.iter().all(|&factor| factor > 0.0 && factor <= 1.0));
        }
        assert!(Schedule::Cosine.factor(1000, 1000) < 1e-5);
    }
}

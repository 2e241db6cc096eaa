//! The optimisers. Each is a choice of numbers for one fused kernel.

mod adapter;

use burn::config::Config;
use serde::{Deserialize, Serialize};
use smolder_layers::backend::{Coefficients, Rule};

pub use adapter::FusedOptimizer;

/// How gradients become steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    /// AdaBelief (Zhuang et al., 2020).
    #[default]
    #[serde(rename = "adabelief")]
    AdaBelief,
    /// AdaBelief with Nesterov momentum, in the form of NAdam (Dozat, 2016).
    #[serde(rename = "adabelief-nesterov")]
    AdaBeliefNesterov,
    /// SGD with Nesterov momentum of `beta1`.
    Nesterov,
    /// AdamW (Loshchilov and Hutter, 2019).
    #[serde(rename = "adamw")]
    AdamW,
}

/// Configures an optimiser. Weight decay is decoupled: θ ← θ · (1 − lr · decay).
#[derive(Config, Debug, Copy)]
pub struct OptimizerConfig {
    /// The algorithm.
    #[config(default = "Algorithm::AdaBelief")]
    pub algorithm: Algorithm,
    /// The decay of the first moment.
    #[config(default = 0.9)]
    pub beta1: f64,
    /// The decay of the second moment.
    #[config(default = 0.999)]
    pub beta2: f64,
    /// By default 1e-16 for AdaBelief and 1e-8 for AdamW.
    pub epsilon: Option<f64>,
    /// The weight decay.
    #[config(default = 0.01)]
    pub weight_decay: f64,
    /// Whether parameters of one dimension decay too, which are the biases and those of norms.
    #[config(default = false)]
    pub decay_vectors: bool,
    /// Rectifies AdaBelief as RAdam does (Liu et al., 2020): plain momentum for the first steps,
    /// then a step size that grows as the second moment becomes reliable.
    #[config(default = false)]
    pub rectify: bool,
}

impl Algorithm {
    /// A learning rate that suits most fine-tuning.
    pub fn default_rate(self) -> f64 {
        if self == Self::Nesterov { 0.02 } else { 1e-3 }
    }
}

impl OptimizerConfig {
    pub(crate) fn rule(&self) -> Rule {
        match self.algorithm {
            Algorithm::AdaBelief | Algorithm::AdaBeliefNesterov => Rule::Surprise,
            Algorithm::Nesterov => Rule::Momentum,
            Algorithm::AdamW => Rule::Square,
        }
    }

    pub(crate) fn decays(&self, rank: usize) -> bool {
        rank > 1 || self.decay_vectors
    }

    /// The numbers of step `step`, counted from one.
    pub(crate) fn coefficients(&self, step: usize, rate: f64) -> Coefficients {
        let Self { beta1, beta2, .. } = *self;
        let keep = 1.0 - rate * self.weight_decay;
        if self.rule() == Rule::Momentum {
            return Coefficients {
                beta1,
                gain1: 1.0,
                keep,
                along_moment: rate * beta1,
                along_gradient: rate,
                unscale: 1.0,
                ..Coefficients::default()
            };
        }

        let believes = self.rule() == Rule::Surprise;
        let epsilon = self.epsilon.unwrap_or(if believes { 1e-16 } else { 1e-8 });
        let t = step as f64;
        let debias = |beta: f64, t: f64| 1.0 / (1.0 - beta.powf(t));
        let (along_moment, along_gradient) = match self.algorithm {
            Algorithm::AdaBeliefNesterov => (
                beta1 * debias(beta1, t + 1.0),
                (1.0 - beta1) * debias(beta1, t),
            ),
            _ => (debias(beta1, t), 0.0),
        };
        let root_debias = debias(beta2, t).sqrt();
        let (gain, root_scale, offset) =
            match (believes && self.rectify).then(|| rectifier(beta2, t)) {
                None => (1.0, root_debias, epsilon),
                Some(Some(rectifier)) => (rectifier / root_debias, 1.0, epsilon),
                Some(None) => (1.0, 0.0, 1.0),
            };
        Coefficients {
            beta1,
            gain1: 1.0 - beta1,
            beta2,
            gain2: 1.0 - beta2,
            floor: if believes { epsilon } else { 0.0 },
            keep,
            along_moment: rate * gain * along_moment,
            along_gradient: rate * gain * along_gradient,
            root_scale,
            epsilon: offset,
            unscale: 1.0,
        }
    }
}

/// RAdam's factor, or `None` while the second moment rests on fewer than five samples.
fn rectifier(beta2: f64, t: f64) -> Option<f64> {
    let limit = 2.0 / (1.0 - beta2) - 1.0;
    let samples = limit - 2.0 * t * beta2.powf(t) / (1.0 - beta2.powf(t));
    let spread = |n: f64| (n - 4.0) * (n - 2.0) / n;
    (samples >= 5.0).then(|| (spread(samples) / spread(limit)).sqrt())
}

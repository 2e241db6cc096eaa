//! 100 steps against timm, PyTorch and optax, on the problem of `reference/optimizers.py`.

use burn::module::{Module, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Tensor, TensorData};
use smolder_layers::backend::{Coefficients, Controls, Format, Rule, place};
use smolder_training::{
    Algorithm, Inputs, OptimizerConfig, Outputs, Score, Step, StepConfig, Task,
};

use super::state;
use crate::support::formula::noise;
use crate::support::{Target, assert_within, floats, on_each_device, on_paths_where};

#[derive(Module, Debug)]
struct Bowl {
    matrix: Param<Tensor<2>>,
    vector: Param<Tensor<1>>,
}

impl Bowl {
    fn new(device: &Device) -> Self {
        Self {
            matrix: Param::from_data(noise("matrix", &[3, 4]), device),
            vector: Param::from_data(noise("vector", &[5]), device),
        }
    }

    fn loss(&self, matrix: Tensor<2>, vector: Tensor<1>) -> Tensor<1> {
        let (matrix, vector) = (self.matrix.val() - matrix, self.vector.val() - vector);
        (matrix.square().sum() + vector.square().sum()) / 2.0
    }
}

struct Roll;

impl Task<Bowl> for Roll {
    fn loss(&self, bowl: &Bowl, mut centres: Inputs) -> Tensor<1> {
        bowl.loss(centres.take(), centres.take())
    }

    fn evaluate(&self, _: &Bowl, _: Inputs) -> Outputs {
        unreachable!("the bowl is only trained")
    }

    fn score(&self, _: Vec<TensorData>) -> Score {
        unreachable!("the bowl is only trained")
    }
}

/// `start` gives a function that takes one step and returns the weights.
fn follow<F: FnMut([TensorData; 2], f64) -> Vec<f32>>(
    device: &str,
    start: impl Fn(OptimizerConfig) -> F,
) {
    let references: serde_json::Value =
        serde_json::from_str(include_str!("../reference/optimizers.json")).unwrap();
    for (name, algorithm) in [
        ("adabelief", Algorithm::AdaBelief),
        ("adabelief rectified", Algorithm::AdaBelief),
        ("adabelief-nesterov", Algorithm::AdaBeliefNesterov),
        ("nesterov", Algorithm::Nesterov),
        ("adamw", Algorithm::AdamW),
    ] {
        let config = OptimizerConfig::new()
            .with_algorithm(algorithm)
            .with_weight_decay(0.1);
        let mut advance = start(config.with_rectify(name.ends_with("rectified")));
        for step in 1..=100 {
            let centre = |name, shape| noise(&format!("{name} centre {step}"), shape);
            let rate = 0.02 * (1.1 + (f64::from(step) / 7.0).cos());
            let weights = advance([centre("matrix", &[3, 4]), centre("vector", &[5])], rate);
            if [1, 6, 100].contains(&step) {
                let want = floats(&references[name][step.to_string()]);
                assert_within(
                    &weights,
                    &want,
                    1e-5,
                    &format!("{name} at step {step} on {device}"),
                );
            }
        }
    }
}

/// On CUDA this also shows that a graph follows a changing learning rate.
#[test]
fn inside_a_step() {
    on_each_device(|target| {
        follow(&target.name, |optimizer| {
            let config = StepConfig {
                optimizer,
                ..StepConfig::default()
            };
            let mut step =
                Step::new(Bowl::new(&Device::flex()), Roll, config, &target.device).unwrap();
            move |centres, rate| {
                step.train(centres.into(), rate).unwrap();
                assert_eq!(step.has_graph(), target.is_cuda() && step.steps() > 1);
                state(&step.model().unwrap())
            }
        });
    });
}

#[test]
fn as_burn_optimisers() {
    on_each_device(|target| {
        follow(&target.name, |config| {
            let device = target.device.clone().autodiff();
            let (mut bowl, mut optimizer) = (Bowl::new(&device), config.init());
            move |[matrix, vector], rate| {
                let loss = bowl.loss(
                    Tensor::from_data(matrix, &device),
                    Tensor::from_data(vector, &device),
                );
                let gradients = GradientsParams::from_grads(loss.backward(), &bowl);
                let (earlier, before) = (bowl.clone(), state(&bowl));
                bowl = optimizer.step(rate, earlier.clone(), gradients);
                assert_eq!(state(&earlier), before, "a clone must keep its weights");
                state(&bowl)
            }
        });
    });
}

#[test]
#[cfg_attr(not(test_gpu), ignore = "requires a GPU in SMOLDER_TEST_DEVICES")]
fn a_half_precision_weight_keeps_an_exact_master() {
    let coefficients = Coefficients {
        beta1: 0.9,
        gain1: 1.0,
        keep: 0.9999,
        along_moment: 1e-5,
        unscale: 1.0,
        ..Coefficients::default()
    };
    on_paths_where(Target::is_16_bit, |target| {
        let (master, zeros) = (
            noise("master", &[1000]),
            TensorData::zeros::<f32, _>([1000]),
        );
        let gradient = noise("gradient", &[1000]).convert_dtype(target.dtype());
        let [gradient, k] = place(&target.device, vec![gradient, coefficients.to_data()])
            .unwrap()
            .try_into()
            .unwrap();
        let [wide, split] = [DType::F32, target.dtype()].map(|dtype| {
            let format = Format {
                dtype,
                rule: Rule::Momentum,
                compact: false,
            };
            let tensors = place(
                &target.device,
                [format.encode(master.clone()), vec![zeros.clone()]].concat(),
            );
            let mut slot = format.slot(&mut tensors.unwrap().into_iter());
            // Each of these steps is far below the spacing of half precision.
            for _ in 0..50 {
                slot.update(
                    &gradient,
                    Controls {
                        coefficients: &k,
                        hold: None,
                        key: None,
                        fault: None,
                    },
                    true,
                );
            }
            slot.master().unwrap()
        });
        assert_eq!(split, wide);
        assert_ne!(split, master);
    });
}

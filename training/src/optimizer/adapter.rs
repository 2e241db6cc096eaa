//! The fused kernel as an ordinary Burn optimiser.

use burn::optim::{AdaptiveMomentumState, LearningRate, ModuleOptimizer, Optimizer};
use burn::tensor::{DType, Device, Tensor};
use smolder_layers::backend::{Controls, Format, Raw, Rule};

use super::OptimizerConfig;

impl OptimizerConfig {
    /// An optimiser for burn-train's `Learner`, or for a loop of your own.
    pub fn init(&self) -> ModuleOptimizer {
        FusedOptimizer(*self).into()
    }
}

/// Burn's [`Optimizer`] for an [`OptimizerConfig`], for use in parameter groups. It works in place
/// on each tensor that nothing else holds.
#[derive(Clone, Debug)]
pub struct FusedOptimizer(pub OptimizerConfig);

impl Optimizer for FusedOptimizer {
    type State<const D: usize> = AdaptiveMomentumState<D>;

    fn step<const D: usize>(
        &self,
        rate: LearningRate,
        tensor: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<Self::State<D>>,
    ) -> (Tensor<D>, Option<Self::State<D>>) {
        let (config, device, dtype) = (&self.0, tensor.device(), tensor.dtype());
        let has_second = config.rule() != Rule::Momentum;
        let zeros = |shape: [usize; D]| Tensor::zeros(shape, (&device, DType::F32));
        let mut state = state.unwrap_or_else(|| AdaptiveMomentumState {
            time: 0,
            moment_1: zeros(tensor.dims()),
            moment_2: zeros(if has_second { tensor.dims() } else { [1; D] }),
            max_moment_2: None,
        });
        state.time += 1;

        let weight = Raw::from(tensor);
        let order = weight.memory_order();
        let open = |tensor: Raw| tensor.permute(&order).dense(DType::F32).into_writable();
        let close = |tensor: Raw| tensor.unpermute(&order).into_tensor();
        let (second, unused) = match has_second {
            true => (Some(open(state.moment_2.into())), None),
            false => (None, Some(state.moment_2)),
        };
        let format = Format {
            dtype: DType::F32,
            rule: config.rule(),
            compact: false,
        };
        let tensors = [open(weight), open(state.moment_1.into())];
        let mut slot = format.slot(&mut tensors.into_iter().chain(second));
        let coefficients = config.coefficients(state.time, rate).to_data();
        let coefficients = Tensor::<1>::from_data(coefficients, (&device, DType::F32)).into();
        let gradient = Raw::from(gradient).permute(&order).dense(DType::F32);
        let controls = Controls {
            coefficients: &coefficients,
            hold: None,
            key: None,
            fault: None,
        };
        slot.update(&gradient, controls, config.decays(D));

        let mut tensors = slot.into_tensors();
        let mut next = || {
            tensors
                .next()
                .expect("the slot has the tensors that it was given")
        };
        let weight = close(next().dense(dtype));
        state.moment_1 = close(next());
        state.moment_2 = unused.unwrap_or_else(|| close(next()));
        (weight, Some(state))
    }

    fn to_device<const D: usize>(state: Self::State<D>, device: &Device) -> Self::State<D> {
        state.to_device(device)
    }
}
